import collections
import contextlib
import io
import json
import types
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import vector

import vecenv
from tests.envs import Sampler
from tests.resuming.envs import Fragile, Walk, Wild, carried
from tests.support import MODES, ROOT, assert_same, slow

NEXT, SAME, DISABLED = MODES
SPACES = Walk.observation_space, Walk.action_space
pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.filterwarnings("ignore:.*normalis")]


def steer(obs, context):
    action = np.sin(obs[:, :2] + context.info["at"][:, None] + context.first[:, None]).astype(np.float32)
    return vecenv.Decision(action, {"value": obs[:, 0].copy()})


def replay(capacity=500, **options):
    return vecenv.ReplayBuffer(capacity, *SPACES, seed=0, info_keys=["at"], **options)


def copy_of(buffer):
    if isinstance(buffer, vecenv.ReplayBuffer):
        other = replay(buffer.capacity, limiter=buffer.limiter)
        other.load_state_dict(buffer.state_dict())
    else:
        other = vecenv.RolloutBuffer(*SPACES, info_keys=["at"])
        other.load_state_dict(carried(buffer.state_dict()))
    return other


def rows(buffer, env=None):
    """Everything stored, with the links as three-step windows see them. For one env, whatever the others' order."""
    ids = buffer.ids()
    ids = ids if env is None else ids[buffer.get(ids).env_id == env]
    one, three = buffer.get(ids), buffer.get(ids, n_step=3)
    stored = buffer.core.store.rows
    previous, first = (stored.field[name][ids % stored.capacity] for name in ("previous", "first"))
    names = ("env_id", "obs", "action", "reward", "next_obs", "terminated", "truncated", "info", "next_info", "extras")
    links = previous if env is None else np.minimum(previous, 0)
    return {name: getattr(one, name) for name in names} | {"n": (three.reward, three.steps), "links": (links, first)}


def outcome(stats):
    return stats.steps, stats.episode_returns, stats.episode_lengths, stats.final_infos


def walkers(mode=NEXT, count=4, env=Walk, **options):
    return vecenv.make(env, count, **{"backend": "dummy", "resumable": True, "autoreset_mode": mode} | options)


def assert_unbroken(make, buffer, amounts):
    """Stopped before each of the amounts, into new envs, a new collector and a copy of the buffer."""
    unbroken, stopped = make(copy_of(buffer)), make(buffer)
    for amount in amounts:
        state, stopped = carried(stopped.state_dict()), make(copy_of(stopped.buffer))
        stopped.load_state_dict(state)
        assert_same(outcome(stopped.collect(**amount)), outcome(unbroken.collect(**amount)))
    assert_same(rows(stopped.buffer), rows(unbroken.buffer))
    return stopped, unbroken


AMOUNTS = [*[{"steps": 1}] * 9, {"episodes": 3}, *[{"steps": 13}] * 5]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"groups": 3}, {"wait_num": 4}, {"policy": steer, "pass_context": True}])
def test_a_resumed_run_is_the_unbroken_run(mode, options):
    def make(buffer):
        return vecenv.Collector(walkers(mode), buffer=buffer, seed=5, **options)

    stopped, unbroken = assert_unbroken(make, replay(100), AMOUNTS)
    assert_same(stopped.buffer.sample(9, n_step=4).reward, unbroken.buffer.sample(9, n_step=4).reward)


def test_a_lone_env_goes_on_from_an_episodes_end():
    assert_unbroken(lambda buffer: vecenv.Collector(walkers(count=1), None, buffer, seed=1), replay(), AMOUNTS[:9] * 2)


@pytest.mark.slow
def test_first_ready_gives_each_env_the_same_steps(build):
    unbroken = vecenv.Collector(walkers(), None, replay(), seed=0)
    unbroken.collect(steps=480)
    first = vecenv.Collector(build("shmem", [Walk] * 4, resumable=True), None, replay(), seed=0, wait_num=1)
    first.collect(steps=50)
    second = vecenv.Collector(walkers(), None, copy_of(first.buffer), wait_num=2)
    second.load_state_dict(first.state_dict())
    second.collect(steps=50)
    for env in range(4):
        ours, theirs = rows(second.buffer, env), rows(unbroken.buffer, env)
        assert_same(ours["next_obs"], theirs["next_obs"][: len(ours["obs"])])
        assert_same(ours["links"], tuple(part[: len(ours["obs"])] for part in theirs["links"]))


def test_random_actions_of_any_space_go_on():
    space = spaces.Dict(a=spaces.Discrete(9), b=spaces.Sequence(spaces.Box(0, 1)), c=spaces.Text(3))
    first, second = (vecenv.Collector(walkers(env=partial(Sampler, space)), seed=seed) for seed in (0, 1))
    first.collect(steps=20)
    second.load_state_dict(carried(first.state_dict()))
    assert_same(outcome(second.collect(steps=20)), outcome(first.collect(steps=20)))
    assert_same(*([own[-3:] for own in one.envs.get_attr("actions")] for one in (first, second)))


@pytest.mark.parametrize("buffer_first", [False, True])
@pytest.mark.parametrize(("mode", "groups"), [(NEXT, 1), (SAME, 2), (DISABLED, 2)])
def test_steps_that_a_limiter_held_back_are_in_the_state(mode, groups, buffer_first):
    def make(buffer):
        return vecenv.Collector(walkers(mode), steer, buffer, seed=2, pass_context=True, groups=groups)

    limiter = vecenv.RateLimiter(samples_per_insert=1, min_size=5, tolerance=12, timeout=0)
    unbroken, stopped = make(replay(limiter=limiter)), make(replay(limiter=limiter))
    for _ in range(12):
        for one in (unbroken, stopped):
            with pytest.raises(vecenv.RateLimited):
                one.collect(steps=99)
            one.buffer.sample(6)
        before, state, after = copy_of(stopped.buffer), carried(stopped.state_dict()), copy_of(stopped.buffer)
        stopped = make(before if buffer_first else after)
        stopped.load_state_dict(state)
    for one in (unbroken, stopped):
        while one.buffer.can_sample(6):
            one.buffer.sample(6)
    assert_same(outcome(stopped.collect(steps=1)), outcome(unbroken.collect(steps=1)))
    assert_same(rows(stopped.buffer), rows(unbroken.buffer))


def test_a_rollout_goes_on_in_its_middle_after_its_advantages_and_after_a_clear():
    def make(buffer):
        return vecenv.Collector(walkers(), steer, buffer, seed=0, pass_context=True)

    stopped, unbroken = assert_unbroken(make, vecenv.RolloutBuffer(*SPACES, info_keys=["at"]), [{"steps": 30}] * 3)
    for one in (stopped, unbroken):
        one.buffer.compute_advantages(lambda batch: batch.next_obs[:, 0])
    for ours, theirs in zip(copy_of(stopped.buffer).minibatches(2, 4), unbroken.buffer.minibatches(2, 4), strict=True):
        assert_same((ours.step_id, ours.advantage, ours.first), (theirs.step_id, theirs.advantage, theirs.first))
    state = stopped.state_dict()
    for one in (stopped, unbroken):
        one.buffer.clear()
    (stopped := make(copy_of(stopped.buffer))).load_state_dict(state)
    assert_same(outcome(stopped.collect(steps=20)), outcome(unbroken.collect(steps=20)))
    assert_same(rows(stopped.buffer), rows(unbroken.buffer))


def test_a_rollout_refuses_a_foreign_or_damaged_state():
    buffer = vecenv.RolloutBuffer(*SPACES)
    vecenv.Collector(walkers(), None, buffer, seed=0).collect(steps=8)
    before, other = buffer.state_dict(), vecenv.RolloutBuffer(SPACES[0], spaces.Discrete(2)).state_dict()
    for state, message in (other, "action_space=Discrete"), (before | {"rng": 1}, "damaged"), ({}, "no 'format'"):
        with pytest.raises(ValueError, match=message):
            buffer.load_state_dict(state)
    assert buffer.state_dict() == before


def test_a_collector_refuses_another_state_and_stays_as_it_was():
    receiver, twin = (vecenv.Collector(walkers(), None, replay(), seed=0) for _ in range(2))
    receiver.collect(steps=9), twin.collect(steps=9)
    for state, message in [
        (vecenv.Collector(walkers(count=3)).state_dict(), "num_envs=3"),
        (vecenv.Collector(walkers(env=Wild)).state_dict(), "state is of Wild"),
        (twin.envs.state_dict(), "is of a vecenv.VectorEnv, but this is a vecenv.Collector"),
        (twin.state_dict() | {"envs": walkers().state_dict()}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            receiver.load_state_dict(state)
    with twin.running(), pytest.raises(RuntimeError, match=r"Call stop\(\) first"):
        twin.state_dict()
    receiver.collect(steps=9)
    assert_same(receiver.buffer.get(np.arange(12)).obs, _unbroken_rows(12)["obs"][:12])
    assert rows(receiver.buffer)["links"][0].min() == -1


def _unbroken_rows(steps):
    (collector := vecenv.Collector(walkers(), None, replay(), seed=0)).collect(steps=steps)
    return rows(collector.buffer)


@pytest.mark.parametrize("seed", [0, 1])
def test_another_buffer_is_noticed_and_cut(seed):
    first, other = (vecenv.Collector(walkers(env=partial(Walk, 0)), None, replay(), seed=one) for one in (0, seed))
    first.collect(steps=20), other.collect(steps=20 if seed else 24)
    second = vecenv.Collector(walkers(env=partial(Walk, 0)), None, copy_of(other.buffer))
    with pytest.warns(UserWarning, match="not the one saved beside the state.*20 rows"):
        second.load_state_dict(first.state_dict())
    second.collect(steps=4), first.collect(steps=4)
    assert rows(second.buffer)["links"][0][-4:].tolist() == [-2] * 4
    assert_same(rows(second.buffer)["obs"][-4:], rows(first.buffer)["obs"][-4:])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda envs: envs,
        vector.RecordEpisodeStatistics,
        partial(vector.TransformReward, func=np.negative),
        vector.NormalizeReward,
    ],
)
def test_only_an_env_that_does_not_come_back_is_cut_unless_a_wrapper_ties_them(wrap):
    def make(buffer):
        envs = vecenv.DummyVectorEnv([partial(Walk, 0), partial(Wild, 0)], resumable=True)
        return vecenv.Collector(wrap(envs), None, buffer, seed=0)

    (first := make(replay())).collect(steps=6)
    second, tied = make(copy_of(first.buffer)), wrap is vector.NormalizeReward
    with pytest.warns(UserWarning) as caught:
        second.load_state_dict(first.state_dict())
    assert "env 1 cannot go on" in str(caught[-1 - tied].message)
    second.collect(steps=2)
    stored = rows(second.buffer)
    assert stored["links"][0][-2:].tolist() == [-1 if tied else 4, -1]
    assert stored["obs"][-2:, 1].tolist() == [0 if tied else 3, 0]


def sync():
    return gym.vector.SyncVectorEnv([Walk] * 4)


@pytest.mark.parametrize(
    "make", [partial(walkers, resumable=False), lambda: vector.ClipReward(walkers(resumable=False), 0, 1), sync]
)
def test_without_resumable_no_episode_is_stored_twice(make):
    collector = vecenv.Collector(make(), None, replay(), seed=0)
    for _ in range(4):
        collector.collect(steps=30)
        saver, collector = collector, vecenv.Collector(make(), None, copy_of(collector.buffer), seed=0)
        with pytest.warns(UserWarning, match="cannot be saved") if make is sync else contextlib.nullcontext():
            collector.load_state_dict(carried(saver.state_dict()))
    stored = rows(collector.buffer)
    starts = stored["obs"][stored["links"][1]]
    assert (starts[:, 1] == 0).all() and len(np.unique(starts[:, 2])) == len(starts)
    assert len(np.unique(stored["action"], axis=0)) == len(stored["action"]) and (stored["links"][0] == -1).sum() == 16


def test_vector_wrappers_statistics_are_saved():
    def make(buffer):
        envs = vector.NormalizeReward(vector.NormalizeObservation(walkers()))
        return vecenv.Collector(envs, None, buffer, seed=0)

    assert_unbroken(make, replay(), AMOUNTS)


class Bonus(gym.vector.VectorWrapper):
    """Pays by counts that it keeps deep within itself."""

    def __init__(self, env, opaque=False):
        super().__init__(env)
        self.deep = {"visits": collections.Counter(), "clock": types.SimpleNamespace(steps=np.zeros(1))}
        self.draws = (n for n in range(9)) if opaque else None

    def step(self, actions):
        obs, reward, *rest = self.env.step(actions)
        self.deep["visits"].update(obs[:, 1].tolist())
        self.deep["clock"].steps += 1
        return obs, reward + self.deep["visits"][1] / self.deep["clock"].steps, *rest


class Native(gym.vector.VectorEnv):
    """Another library's batch of envs, which saves itself."""

    metadata = {"autoreset_mode": NEXT}

    def __init__(self):
        self.runner, self.num_envs = walkers(), 4
        self.single_observation_space, self.single_action_space = SPACES

    def reset(self, **arguments):
        return self.runner.reset(**arguments)

    def step(self, actions):
        return self.runner.step(actions)

    def state_dict(self):
        return self.runner.state_dict()

    def load_state_dict(self, state):
        self.runner.load_state_dict(state)


def test_another_librarys_envs_go_on_if_they_save_themselves():
    assert_unbroken(lambda buffer: vecenv.Collector(Native(), None, buffer, seed=0), replay(), AMOUNTS)


def test_a_collector_under_vector_wrappers_goes_back_to_its_own_state():
    collector = vecenv.Collector(vector.NormalizeObservation(Bonus(walkers())), steer, seed=0, pass_context=True)
    collector.collect(steps=30)
    state, first = collector.state_dict(), collector.collect(steps=200)
    collector.load_state_dict(state)
    assert_same(outcome(collector.collect(steps=200)), outcome(first))


def test_a_vector_wrappers_state_is_saved_at_any_depth():
    assert_unbroken(lambda buffer: vecenv.Collector(Bonus(walkers()), None, buffer, seed=0), replay(), AMOUNTS)


@pytest.mark.parametrize(
    ("make", "message"), [(sync, "SyncVectorEnv cannot be saved"), (lambda: Bonus(walkers(), True), "Bonus.draws")]
)
def test_what_cannot_be_saved_is_named_at_once_and_costs_only_the_open_episodes(make, message):
    (first := vecenv.Collector(make(), seed=0)).collect(steps=9)
    with pytest.warns(UserWarning, match=message):
        state = first.state_dict()
    with pytest.warns(UserWarning, match=message):
        (second := vecenv.Collector(make())).load_state_dict(state)
    assert make is sync or second.envs.deep["visits"] == first.envs.deep["visits"]
    second.buffer = replay()
    second.collect(steps=1)
    assert not rows(second.buffer)["obs"][:, 1].any()


@pytest.mark.parametrize("seed", [3, 4, 1])
@pytest.mark.parametrize("late", [False, True])
def test_a_loaded_buffer_moves_on_to_seeds_that_it_has_not_seen(seed, late):
    def refilled(buffer):
        collector = vecenv.Collector(walkers(resumable=False), None, None if late else copy_of(buffer), seed=seed)
        if late:
            collector.reset()
            collector.buffer = copy_of(buffer)
        collector.collect(episodes=4)
        return collector.buffer

    vecenv.Collector(walkers(resumable=False), None, first := replay(), seed=3).collect(episodes=4)
    stored, again = (rows(refilled(refilled(first))) for _ in range(2))
    assert len(np.unique(stored["obs"][stored["links"][1]], axis=0)) == 12
    assert_same(stored, again)


def test_a_seed_repeats_a_run_in_a_buffer_that_was_not_loaded():
    collector = vecenv.Collector(walkers(resumable=False), None, replay(), seed=3)
    first = collector.collect(episodes=4)
    collector.reset(seed=3)
    assert_same(outcome(collector.collect(episodes=4)), outcome(first))


@pytest.mark.slow
def test_torch_carries_every_state_at_its_defaults():
    torch = pytest.importorskip("torch")
    rollout = vecenv.RolloutBuffer(*SPACES)
    for one in (collector := vecenv.Collector(walkers(), None, rollout), team := actors(None, noisy, backend="dummy")):
        one.collect(steps=20)
    states = [one.state_dict() for one in (collector, collector.envs, rollout, team)]
    torch.save(states, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == states


# Actors


def actors(buffer, make_policy=None, env=Walk, **options):
    return vecenv.Actors(env, 4, make_policy, buffer, **{"resumable": True, "seed": 0} | options)


def noisy(actor):
    rng = np.random.default_rng(actor.seed)
    return lambda obs: rng.normal(size=(len(obs), 2)).astype(np.float32)


def global_noise(actor):
    return lambda obs: np.random.normal(size=(len(obs), 2)).astype(np.float32)


@pytest.mark.parametrize(
    "options", [{}, {"make_policy": noisy}, {"make_policy": lambda actor: steer, "pass_context": True}]
)
def test_resumed_actors_are_the_unbroken_ones(options):
    assert_unbroken(lambda buffer: actors(buffer, backend="dummy", **options), replay(100), AMOUNTS)


@pytest.mark.parametrize("backend", ["shmem", pytest.param("ray", marks=pytest.mark.xdist_group("ray"))], indirect=True)
@pytest.mark.slow
def test_actors_go_on_with_another_number_of_workers(backend):
    with actors(replay(), backend=backend, num_workers=2) as first:
        first.collect(steps=50)
        first.set_attr("wind", [1.0, 2.0, 3.0, 4.0])
        second = actors(copy_of(first.buffer), backend="dummy", seed=None)
        second.load_state_dict(carried(first.state_dict()))
        ours, theirs = (sorted(one.collect(steps=99).episode_returns) for one in (second, first))
    assert ours == theirs
    for env in range(4):
        assert_same(rows(second.buffer, env), rows(first.buffer, env))


@pytest.mark.slow
def test_a_policys_global_stream_goes_on_or_is_named():
    with actors(replay(), global_noise, num_workers=2) as first:
        first.collect(steps=20)
        state, buffers = carried(first.state_dict()), [copy_of(first.buffer) for _ in range(2)]
        first.collect(steps=20)
    with actors(buffers[0], global_noise, num_workers=2) as second:
        second.load_state_dict(state)
        second.collect(steps=20)
    assert_same(rows(second.buffer), rows(first.buffer))
    with actors(buffers[1], global_noise, num_workers=1) as third:
        with pytest.warns(UserWarning, match="policies of envs 0, 1, 2, 3 are made anew.*num_workers=2"):
            third.load_state_dict(state)
        third.collect(steps=20)
    assert len(np.unique(rows(third.buffer)["action"])) == 80


@pytest.mark.parametrize("amount", [{"steps": 160}, slow({"episodes": 12})])
@pytest.mark.slow
def test_a_crashed_actor_brings_its_other_envs_back(tmp_path, amount):
    unbroken = actors(replay(2000), env=partial(Fragile, 0.05), backend="dummy")
    with actors(replay(2000), env=partial(Fragile, 0.05), num_workers=1, max_restarts=1) as team:
        team.collect(steps=20), unbroken.collect(steps=20)
        team.set_attr("trigger", str(tmp_path / "now"), env_ids=[2])
        (tmp_path / "now").write_text("7")
        with pytest.warns(RuntimeWarning, match="playing envs 0, 1, 3 back"):
            assert team.collect(**amount).restarts == 1
    unbroken.collect(**amount)
    for env in (0, 1, 3):
        ours, theirs = rows(team.buffer, env), rows(unbroken.buffer, env)
        count = len(theirs["obs"])
        assert_same([ours[name][:count] for name in ("obs", "action")], [theirs[name] for name in ("obs", "action")])
        assert_same(tuple(part[:count] for part in ours["links"]), theirs["links"])
    assert (rows(team.buffer, 2)["links"][0] < 0).sum() == 2 or "episodes" in amount


# The data promise


def version_1():
    """Makes what `tests/data/states-v1.json` was saved from, after 30 steps of each."""
    rollout = vecenv.RolloutBuffer(*SPACES, info_keys=["at"], seed=0)
    collector = vecenv.Collector(walkers(count=2), None, rollout, seed=0)
    return {"rollout": rollout, "collector": collector, "actors": actors(None, noisy, backend="dummy")}


def test_states_of_version_1_load():
    saved = json.loads((ROOT / "tests/data/states-v1.json").read_text())
    resumed, unbroken = version_1(), version_1()
    for name, part in resumed.items():
        part.load_state_dict(saved[name])
    for name in ("collector", "actors"):
        unbroken[name].collect(steps=30)
        assert_same(outcome(resumed[name].collect(steps=30)), outcome(unbroken[name].collect(steps=30)))
    assert_same(rows(resumed["rollout"]), rows(unbroken["rollout"]))


def version_1_in_hand():
    """Makes what `tests/data/collector-v1.json` and `.ckpt` were saved from, after its limiter had refused a step."""
    limiter = vecenv.RateLimiter(samples_per_insert=1, min_size=5, tolerance=30, timeout=0)
    envs = vector.NormalizeReward(vector.NormalizeObservation(walkers(count=2)))
    return vecenv.Collector(envs, steer, replay(99, limiter=limiter), seed=0, pass_context=True)


def test_a_state_of_version_1_with_vector_wrappers_and_steps_in_hand_loads():
    resumed, unbroken = version_1_in_hand(), version_1_in_hand()
    if resumed.envs.single_observation_space.dtype != np.float32:
        pytest.skip("this Gymnasium's NormalizeObservation has another space than the one that was saved")
    resumed.buffer = vecenv.ReplayBuffer.load(ROOT / "tests/data/collector-v1.ckpt")
    resumed.load_state_dict(json.loads((ROOT / "tests/data/collector-v1.json").read_text()))
    with pytest.raises(vecenv.RateLimited):
        unbroken.collect(steps=99)
    for one in (resumed, unbroken):
        one.buffer.sample(30)
        one.collect(steps=26)
    assert_same(rows(resumed.buffer), rows(unbroken.buffer))


@pytest.mark.parametrize("steps", [0, 20])
def test_actors_policies_are_made_from_the_saved_seed(steps):
    def make_policy(actor):
        rng = np.random.default_rng(actor.seed)
        bias = rng.uniform(-0.5, 0.5)
        return lambda obs: (bias + rng.uniform(-0.5, 0.5, (len(obs), 2))).astype(np.float32)

    first = actors(replay(), make_policy, backend="dummy")
    if steps:
        first.collect(steps=steps)
    state = first.state_dict()
    for seed in (98, 99):  # the second state is taken before the policy has been made again
        second = actors(copy_of(first.buffer), make_policy, backend="dummy", seed=seed)
        second.load_state_dict(carried(state))
        state = second.state_dict()
    assert_same(outcome(second.collect(steps=40)), outcome(first.collect(steps=40)))
    assert_same(rows(second.buffer), rows(first.buffer))


@pytest.mark.parametrize("kind", ["collector", "groups", "actors"])
@pytest.mark.slow
def test_a_state_taken_within_collect_warns_and_leaves_the_run_alone(kind):
    """As by a signal handler that saves at once."""

    def make(buffer):
        groups = 2 if kind == "groups" else 1
        return actors(buffer) if kind == "actors" else vecenv.Collector(walkers(), None, buffer, seed=0, groups=groups)

    def save(batch):
        if not saved:
            with pytest.warns(UserWarning, match="under way.*set a flag"):
                saved.append(first.state_dict())

    saved, unbroken = [], make(replay(20))
    first = make(replay(20, on_evict=save))
    assert_same(outcome(first.collect(steps=200)), outcome(unbroken.collect(steps=200)))
    assert_same(rows(first.buffer), rows(unbroken.buffer))
    with pytest.warns(UserWarning):
        (second := make(replay())).load_state_dict(carried(saved[0]))
    second.collect(steps=1)
    assert not second.buffer.get(second.buffer.ids()).obs[:, 1].any()
