"""The runners beside Gymnasium's `SyncVectorEnv`, and without its known bugs."""

import multiprocessing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.envs import Counter, Sampler, Scripted, counters
from tests.support import MODES, assert_same, every_backend, slow
from tests.systems import FORK
from vecenv.runner.backends import BACKENDS

NEXT, SAME, DISABLED = MODES
# Gymnasium batches Python ints as NumPy's default, which has 32 bits under NumPy 1 on Windows. Ours always have 64.
INT = int if np.dtype(int) == np.int64 else np.int64


class Fresh(gym.Wrapper):
    """Copies what `Counter` reuses, which SyncVectorEnv does not."""

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return obs.copy(), {"t": INT(info["t"]), "luck": self.np_random.random(2)}

    def step(self, action):
        obs, *outcome, info = self.env.step(action)
        return obs.copy(), *outcome, {"t": INT(info["t"]), "deep": {"odd": "yes"}} if info["who"] % 2 else {}


THREE = partial(st.lists, min_size=3, max_size=3)
CALLS = st.one_of(
    st.tuples(st.sampled_from(["step", "step", "step_array"]), THREE(st.integers(0, 99))),
    st.tuples(st.just("reset"), st.none() | st.integers(0, 99) | THREE(st.none() | st.integers(0, 99))),
    st.tuples(st.just("mask"), THREE(st.booleans()).filter(any)),
    st.tuples(st.just("set_attr"), st.integers(1, 3) | THREE(st.integers(1, 3))),
    st.tuples(st.just("get_attr"), st.sampled_from(["length", "resets", "actions", "render", "np_random_seed"])),
)


def perform(envs, name, argument):
    if name.startswith("step"):
        result = envs.step(np.array(argument) if name == "step_array" else argument)
        if envs.autoreset_mode is DISABLED and (done := result[2] | result[3]).any():
            return result, envs.reset(options={"reset_mask": done})
        return result
    if name == "reset":
        return envs.reset(seed=argument, options={"level": 1})
    if name == "mask":
        return envs.reset(seed=3, options={"reset_mask": np.array(argument), "level": 2})
    return envs.set_attr("length", argument) if name == "set_attr" else envs.get_attr(argument)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["dummy", slow("subproc"), slow("shmem")])
@settings(max_examples=15)
@given(calls=st.lists(CALLS, min_size=10, max_size=40), mode=st.sampled_from(MODES), workers=st.integers(1, 3))
def test_generated_calls_equal_sync_vector_env(name, calls, mode, workers):
    factories = [lambda i=i: Fresh(Counter(i, i + 1)) for i in range(3)]
    theirs = SyncVectorEnv(factories, autoreset_mode=mode)
    with BACKENDS[name](factories, autoreset_mode=mode, num_workers=workers, context=FORK) as ours:
        for call in [("reset", 0), *calls]:
            assert_same(perform(ours, *call), perform(theirs, *call), str(call))


WRAPPERS = [
    wrappers.ClipAction,
    partial(wrappers.RescaleAction, min_action=-1, max_action=1),
    partial(wrappers.TransformAction, func=lambda a: a / 2),
    partial(wrappers.ClipReward, min_reward=-1, max_reward=1),
    partial(wrappers.TransformReward, func=np.tanh),
    wrappers.NormalizeReward,
    wrappers.NormalizeObservation,
    wrappers.FlattenObservation,
    partial(wrappers.ReshapeObservation, shape=(3, 1)),
    partial(wrappers.RescaleObservation, min_obs=0, max_obs=1),
    partial(wrappers.DtypeObservation, dtype=np.float64),
    partial(wrappers.TransformObservation, func=np.negative),
    wrappers.DictInfoToList,
    wrappers.RecordEpisodeStatistics,
]


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_vector_wrappers(build, backend):
    factories = [lambda: gym.make("Pendulum-v1", max_episode_steps=4)] * 2
    base = build(backend, factories)
    # Kept, since before Gymnasium 1.3 a dropped wrapper closes what it wraps.
    for wrapper, ours in [(wrapper, wrapper(base)) for wrapper in WRAPPERS]:
        theirs = wrapper(SyncVectorEnv(factories))
        assert_same(ours.reset(seed=1), theirs.reset(seed=1))
        for _ in range(9):
            actions = theirs.action_space.sample()
            a, b = ours.step(actions), theirs.step(actions)
            assert_same(a[:4], b[:4], str(wrapper))
            assert len(a[4]) == len(b[4])


@every_backend
def test_attributes(build, backend):
    factories = [lambda: gym.make("CartPole-v1", render_mode="rgb_array")] * 2
    ours, theirs = build(backend, factories, autoreset_mode="SameStep"), SyncVectorEnv(factories, autoreset_mode=SAME)
    assert isinstance(ours, gym.vector.VectorEnv) and ours.unwrapped is ours
    for name in ("num_envs", "metadata", "render_mode", "observation_space", "action_space", "single_action_space"):
        assert getattr(ours, name) == getattr(theirs, name)
    ours.reset(seed=4), theirs.reset(seed=4)
    assert ours.np_random_seed == (4, 5)
    assert ours.np_random[1].random() == theirs.np_random[1].random()
    ours.set_attr("gravity", [1.0, 2.0])
    assert [env.gravity for env in ours.get_attr("unwrapped")] == [1.0, 2.0]
    assert_same(ours.render(), theirs.render())
    assert ours.has_attr("gravity") and not ours.has_attr("levity")


@pytest.mark.slow
def test_observation_modes(build, backend):
    factories = [partial(Scripted, spaces.Box(0, high, (2,))) for high in (1, 2)]
    with pytest.raises(RuntimeError, match="env 1.*not equivalent.*observation_mode='different'"):
        build(backend, factories)
    different = build(backend, factories, observation_mode="different")
    assert different.observation_space.high.tolist() == [[1, 1], [2, 2]]
    pair = (spaces.Box(0, 9, (2, 2)), spaces.Box(0, 9, (2,)))
    envs = build(backend, factories, observation_mode=pair)
    assert (envs.observation_space, envs.single_observation_space) == pair
    with pytest.raises(vecenv.SpaceMismatch, match="shape and dtype"):
        build(backend, [*factories, partial(Scripted, spaces.Box(0, 1, (3,)))], observation_mode="different")
    with pytest.raises(vecenv.SpaceMismatch, match="action space"):
        build(backend, [partial(Sampler, spaces.Discrete(n)) for n in (2, 3)], observation_mode="different")


def test_async_pairs_and_their_misuse(build, backend):
    envs = build(backend, counters([5, 5]))
    with pytest.raises(NoAsyncCallError, match="`step_wait` without any prior call to `step_async`"):
        envs.step_wait()
    envs.reset_async(seed=0)
    with pytest.raises(AlreadyPendingCallError, match="`step_async` while waiting for a pending call to `reset`"):
        envs.step([0, 0])
    assert envs.reset_wait()[0].tolist() == [[0, 0, 0], [1, 0, 0]]
    envs.call_async("index")
    assert envs.call_wait(timeout=30) == (0, 1)
    envs.step_async([1, 2])
    with pytest.raises(AlreadyPendingCallError):
        envs.reset_async()
    assert envs.step_wait()[1].tolist() == [1.01, 1.02]
    envs.step_async([1, 2])
    with pytest.warns(UserWarning, match="`close` while waiting for a pending call to `step`"):
        envs.close()
    envs.close()
    with pytest.raises(ClosedEnvironmentError):
        envs.step(np.array([1, 2]))


@pytest.mark.slow
def test_a_timeout_leaves_no_stale_reply(build, process_backend):
    envs = build(process_backend, counters([9, 9], delay=0.3))
    envs.reset()
    for follow_up, expected in ((lambda: envs.step_wait()[0], [0, 0, 1]), (lambda: envs.reset()[0], [0, 1, 0])):
        envs.step_async([0, 0])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.01)
        with pytest.raises(AlreadyPendingCallError):
            envs.step([0, 0])
        assert follow_up()[0].tolist() == expected
    assert envs.step([0, 0])[0][0].tolist() == [0, 1, 1]


def test_a_manual_reset_does_not_swallow_the_next_action(build, backend):
    envs = build(backend, counters([1, 1]))
    envs.reset()
    envs.step([0, 0])
    envs.reset()
    assert envs.step([5, 6])[1].tolist() == [1.05, 1.06]


def test_a_partial_reset_keeps_the_mask_and_others_statistics(build, backend):
    envs = wrappers.RecordEpisodeStatistics(build(backend, counters([1, 2]), autoreset_mode=DISABLED))
    envs.reset()
    options = {"reset_mask": envs.step([0, 0])[2]}
    envs.reset(options=options)
    assert envs.step([0, 0])[4]["episode"]["l"].tolist() == [1, 2]


def test_a_finished_env_is_not_stepped_with_autoreset_disabled(build, backend):
    envs = build(backend, counters([1, 3]), autoreset_mode=DISABLED)
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(ResetNeeded, match="env 0"):
        envs.step([0, 0])
    assert envs.step([0], env_ids=[1])[0].tolist() == [[1, 0, 2]]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"num_envs": 0}, ValueError, "num_envs"),
        ({"backend": "threads"}, ValueError, "backend.*'threads'"),
        ({"num_worker": 2}, TypeError, "num_worker=2.*num_workers"),
        ({"num_workers": 1.5}, TypeError, "num_workers.*1.5"),
        ({"autoreset_mode": "soon"}, ValueError, "autoreset_mode.*'soon'"),
        ({"observation_mode": "any"}, ValueError, "observation_mode"),
        ({"env_timeout": 0}, ValueError, "env_timeout"),
        ({"env_timeout": 1, "backend": "dummy"}, ValueError, "env_timeout.*dummy"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({"info_keys": "lives"}, ValueError, "info_keys.*'lives'"),
        ({"context": "thread"}, ValueError, "context.*'thread'"),
        ({"wrappers": gym.Wrapper}, TypeError, "wrappers"),
        ({"env": "CartPol-v1"}, gym.error.NameNotFound, "CartPole"),
        ({"env": Counter()}, TypeError, "env must be"),
        ({"env": lambda: 3, "backend": "dummy"}, TypeError, "gymnasium.Env"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        vecenv.make(**{"env": "CartPole-v1", **arguments})


def test_make_takes_a_spec_wrappers_and_gymnasiums_options():
    limit = partial(gym.wrappers.TimeLimit, max_episode_steps=1)
    options = {"copy": False, "daemon": False, "shared_memory": False, "max_concurrency": 1}
    with vecenv.make(gym.spec("Pendulum-v1"), 2, wrappers=[limit], env_kwargs={"g": 2.0}, **options) as envs:
        assert isinstance(envs, vecenv.ShmemVectorEnv) and envs.num_workers == 1
        envs.reset()
        assert envs.get_attr("g") == (2.0, 2.0) and envs.step(envs.action_space.sample())[3].all()
