"""What goes through an actor's chunks beside the steps, and what else takes a buffer's place."""

import time

import numpy as np
import pytest

import vecenv
from tests.collection.actors.support import fill
from tests.collection.policies import Pictured
from tests.collection.test_jobs import Walk, by_hand, played, policy
from tests.resuming.envs import carried
from tests.support import eventually, slow


def test_priorities_come_through_chunks(actors_of):
    def decide(obs):
        return vecenv.Decision(policy(obs), priority=obs[:, 1] + 1.0)

    actors = actors_of(lambda actor: decide, Walk, backend="dummy")
    buffer = fill(actors, sampler=vecenv.Prioritized())
    actors.collect(steps=40), actors.collect(steps=40)
    rows = buffer.get(buffer.ids(), fields=["obs", "priority"])
    assert np.allclose(rows.priority, rows.obs[:, 1] + 1, atol=1e-4)
    fill(actors)
    with pytest.raises(ValueError, match="Prioritized"):
        actors.collect(steps=4)


@pytest.mark.parametrize("backend", ["dummy", slow("shmem")])
def test_a_dataset_takes_the_buffers_place(actors_of, tmp_path, backend):
    actors = actors_of(lambda actor: policy, Walk, backend=backend, resumable=True)
    with vecenv.Dataset.create(tmp_path / "data", Walk.observation_space, Walk.action_space) as data:
        actors.buffer = data
        episodes = [*actors.collect(episodes=6).episodes, *played(actors, range(5))]
        for episode in episodes:
            rows = data.get(episode.ids)
            assert rows.action.tolist() == by_hand(int(rows.obs[0, 0])) and (rows.env_id == episode.env_id).all()
        before = len(data)
        with actors.running():
            assert eventually(lambda: len(vecenv.Dataset(tmp_path / "data")) > before)
        carried(actors.state_dict())
    rows = (data := vecenv.Dataset(tmp_path / "data")).get(data.ids())
    assert len(data) == before + actors.poll().steps and (rows.next_obs[:, 1] == rows.obs[:, 1] + 1).all()


def test_strides_and_extras_on_some_rows_come_through_chunks(actors_of):
    def decide(obs):
        due = obs[:, 1] % 3 == 0
        return vecenv.Decision(policy(obs), {"memory": np.repeat(obs[:, 1:2] + 1.0, 300, 1), "_memory": due})

    actors = actors_of(lambda actor: decide, Walk, backend="dummy")
    buffer = fill(actors, stride=3)
    for _ in range(20):  # so that episodes span chunks
        actors.collect(steps=8)
    rows, drawn = buffer.get(buffer.ids()), buffer.sample(500)
    assert (rows.extras["_memory"] == (rows.obs[:, 1] % 3 == 0)).all()
    assert {*drawn.obs[:, 1].tolist()} == {0, 3, 6} and (drawn.extras["memory"] == drawn.obs[:, 1:2] + 1).all()


@pytest.mark.slow
def test_take_holds_the_background_back_and_gets_each_frame_once(actors_of):
    actors, seen, last = actors_of(wrappers=[Pictured]), [0] * 4, {}
    actors.buffer = rollout = vecenv.RolloutBuffer(actors.single_observation_space, actors.single_action_space)
    with actors.running():
        while sum(seen) < 3000 or len(rollout) > 200:
            unrolls = rollout.take(4, 5)
            for small, frames in zip(unrolls.obs["small"], unrolls.obs["frame"], strict=True):
                env = small[0, 0]
                places = (small[:, 1] - 1) * (env + 3) + small[:, 2]
                assert (frames[:, :3] == small).all() and (places - places[0] == np.arange(5)).all()
                assert not seen[env] or places[0] == last[env] + 1
                seen[env], last[env] = seen[env] + 5, places[-1]
        time.sleep(0.3)
        assert len(rollout) <= 300
