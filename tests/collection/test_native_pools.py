"""EnvPool and ALE, first ready or in actors, against the same envs in lockstep."""

import numpy as np
import pytest

import vecenv
from tests.collection.support import buffer_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*precision lowered")]


def pool(count, seed=3, **options):
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium("CartPole-v1", num_envs=count, seed=seed, max_episode_steps=11, **options)


def breakout(count, **options):
    small = {"img_height": 24, "img_width": 24, "life_loss_info": True, "max_num_frames_per_episode": 300}
    return pytest.importorskip("ale_py.vector_env").AtariVectorEnv("breakout", count, **small, **options)


def policy(obs):
    return (obs[:, 2] > 0).astype(int) if obs.ndim == 2 else np.ones(len(obs), int)


def rows_of(buffer, env_id):
    rows = buffer.get(buffer.ids())
    fields = zip(rows.obs, rows.action, rows.reward, rows.terminated, rows.truncated, rows.next_obs, strict=True)
    return [[x.tobytes() for x in row] for row, i in zip(fields, rows.env_id, strict=True) if i == env_id]


@pytest.mark.parametrize(
    ("make", "count", "options"),
    [(pool, 5, {}), (pool, 4, {}), (breakout, 4, {}), (breakout, 3, {"autoreset_mode": "SameStep"})],
)
def test_each_env_gives_the_rows_that_it_does_in_lockstep(make, count, options):
    buffers = []
    for envs, calls in ((make(count, batch_size=2, **options), [1, 150, 250]), (make(count, **options), [900])):
        buffers.append(buffer := vecenv.ReplayBuffer(1000, envs.single_observation_space, envs.single_action_space))
        collector = vecenv.Collector(envs, policy, buffer, seed=None if make is pool else 0)
        assert sum(collector.collect(steps=steps).steps for steps in calls) == len(buffer) >= sum(calls)
    assert buffers[0].get(buffers[0].ids()).truncated.any()
    for i in range(count):
        ours, theirs = rows_of(buffers[0], i), rows_of(buffers[1], i)
        assert ours and ours[: len(theirs)] == theirs[: len(ours)]


@pytest.mark.parametrize(("make", "count"), [(pool, 5), (pool, 6), (breakout, 6)])
def test_a_reset_drops_what_is_in_flight(make, count):
    envs, key = make(count, batch_size=2), "elapsed_step" if make is pool else "episode_frame_number"
    for _ in range(3):  # each collector resets them
        buffer = buffer_for(envs, info_keys=[key])
        vecenv.Collector(envs, policy, buffer).collect(steps=30)
        rows = buffer.get(buffer.ids())
        assert set(rows.next_info[key] - rows.info[key]) == {1 if make is pool else 4}


def test_what_cannot_be_first_ready_is_refused():
    collector = vecenv.Collector(breakout(3, batch_size=2), policy)
    collector.collect(steps=4)
    with pytest.raises(ValueError, match="divides num_envs"):
        collector.reset()
    with pytest.raises(ValueError, match="batch_size=2"):
        vecenv.make(vecenv.Batched(lambda ids: pool(len(ids), batch_size=2)), 4, backend="dummy")


@pytest.mark.parametrize("library", ["envpool", "ale"])
def test_actors_over_batches_give_the_rows_of_one_in_lockstep(library):
    if library == "ale":
        batch, whole, seed = vecenv.Batched(lambda ids: breakout(len(ids))), breakout(4), 0
    else:
        batch, whole, seed = vecenv.Batched(lambda ids: pool(len(ids), 3 + ids.start)), pool(4), None
    ours, theirs = (vecenv.ReplayBuffer(500, whole.single_observation_space, whole.single_action_space) for _ in "ab")
    with vecenv.Actors(batch, 4, lambda actor: policy, ours, seed=seed, num_workers=2) as actors:
        actors.collect(steps=360)
    vecenv.Collector(whole, policy, theirs, seed=seed).collect(steps=440)
    for i in range(4):
        own = rows_of(ours, i)
        assert len(own) > 80 and own == rows_of(theirs, i)[: len(own)]
