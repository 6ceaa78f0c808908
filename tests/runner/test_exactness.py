"""Every backend gives the bytes of a plain loop, and results stay as they were handed over."""

import gc
import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.envs import Counter, Sampler, Scripted, counters
from tests.support import MODES, assert_equals_loop, assert_same, every_backend, printed, slow
from tests.systems import FORK
from vecenv.data.layout import MAX_DEPTH
from vecenv.runner.backends import BACKENDS, env_factory

NEXT, SAME, _ = MODES
LARGE = 39_000  # int64s: enough for leases


@pytest.mark.parametrize(
    ("env_id", "mode", "workers"),
    [
        ("CartPole-v1", NEXT, 1),
        ("CartPole-v1", SAME, 3),
        ("Pendulum-v1", SAME, 2),
        slow("HalfCheetah-v5", NEXT, 2),
        slow("ALE/Pong-v5", SAME, 2),
    ],
)
def test_real_envs_equal_a_loop(build, backend, env_id, mode, workers):
    factories = [env_factory(env_id, env_kwargs={"max_episode_steps": 17})] * 3
    assert_equals_loop(build(backend, factories, autoreset_mode=mode, num_workers=workers), factories, 40)


class Words(gym.Space):
    """A custom space with no equality."""

    def sample(self):
        return ["word"] * int(self.np_random.integers(3))


FIXED = [
    spaces.Box(-1, 1, (2, 3), np.float16),
    spaces.Box(-1, 1, (), np.float32),
    spaces.Box(-1, 1, (0,), np.float64),
    spaces.Box(0, 1, (3,), bool),
    spaces.Box(0, 2**62, (2,), np.uint64),
    spaces.Box(0, 255, (120, 100, 3), np.uint8),
    spaces.Discrete(5, start=-2),
    spaces.MultiBinary((2, 3)),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
]
LOOSE = [
    spaces.Text(6),
    spaces.Sequence(spaces.Discrete(3)),
    spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    Words(),
]
NESTED = st.recursive(
    st.sampled_from(FIXED + LOOSE),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["z", "a", "a/b", "é"]), inner, min_size=1).map(lambda d: spaces.Dict(**d))
    ),
    max_leaves=6,
)


def check_space(runner, space, **options):
    factories = [partial(Sampler, space)] * 3
    with runner(factories, **options) as envs:
        loop = assert_equals_loop(envs, factories, 8)
        assert_same(list(envs.get_attr("actions")), [env.actions for env in loop.envs])


@pytest.mark.parametrize("space", [spaces.Dict(a=spaces.Tuple(FIXED), b=spaces.Tuple(LOOSE)), LOOSE[0], FIXED[1]])
def test_every_leaf_as_observation_and_action(build, backend, space):
    check_space(partial(build, backend), space, autoreset_mode=SAME)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["dummy", slow("subproc"), slow("shmem")])
@settings(max_examples=15)
@given(space=NESTED, mode=st.sampled_from([NEXT, SAME]), workers=st.integers(1, 3))
@pytest.mark.slow
def test_generated_spaces(name, space, mode, workers):
    check_space(BACKENDS[name], space, autoreset_mode=mode, num_workers=workers, context=FORK)


@pytest.mark.slow
def test_minigrid_has_image_and_mission(build, backend):
    factories = [env_factory("MiniGrid-Empty-5x5-v0")] * 2
    obs, _ = build(backend, factories).reset(seed=0)
    assert obs["mission"] == ("get to the green goal square",) * 2
    assert_same(obs["image"][1], factories[0]().reset(seed=1)[0]["image"])


def nest(depth):
    space = spaces.Discrete(2)
    for _ in range(depth):
        space = spaces.Dict(a=space)
    return space


@pytest.mark.slow
def test_depth_limit(build, backend):
    check_space(partial(build, backend), nest(MAX_DEPTH))
    with pytest.raises(ValueError, match=f"limit of {MAX_DEPTH}"):
        build(backend, [lambda: Scripted(nest(MAX_DEPTH + 1))])


@every_backend
def test_reused_array_and_dict_give_the_true_final_values(build, backend):
    envs = build(backend, counters([1, 2]), autoreset_mode=SAME)
    envs.reset()
    obs, _, _, _, info = envs.step([0, 0])
    envs.step([0, 0])
    assert obs.tolist() == [[0, 1, 0], [1, 0, 1]]
    assert info["final_obs"][0].tolist() == [0, 0, 1] and info["final_obs"][1] is None
    assert info["final_info"]["trail"].tolist() == [[0, 1], None]
    assert info["trail"].tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"a": np.zeros(1, np.uint8)}, r"expected shape \(4,\), found shape \(1,\)"),
        ({"a": np.full(4, 0.7)}, "expected dtype uint8, found dtype float64"),
        ({"a": [1, 2, 3, 300]}, "fit uint8.*found 300"),
        ({"b": np.zeros(4, np.uint8)}, "the key 'a'"),
    ],
)
def test_mismatch_is_named(build, backend, value, complaint):
    space = spaces.Dict(top=spaces.Dict(a=spaces.Box(0, 255, (4,), np.uint8)))
    envs = build(backend, [partial(Scripted, space)] * 3)
    envs.set_attr("obs", {"top": value}, env_ids=[1])
    with pytest.raises(vecenv.SpaceMismatch, match=f"env 1, in step.*'top/a'.*{complaint}") as caught:
        envs.step([0, 0, 0])
    assert (caught.value.env_ids, caught.value.phase) == ([1], "step")


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (spaces.Box(0, 1, (1,)), np.array([0.1]), np.float32([0.1])),
        (spaces.Box(0, 255, (1,), np.uint8), [255], np.uint8([255])),
        (spaces.Box(0, 2**62, (2,), np.uint64), [1, 2**64 - 1], np.uint64([1, 2**64 - 1])),
        (spaces.Discrete(3, start=-1), -1, np.int64(-1)),
        (spaces.Box(0, 1, (1,)), np.array([1e300]), None),
        (spaces.Box(0, 255, (), np.uint8), 256, None),
        (spaces.Box(0, 255, (1,), np.uint8), np.int8([-1]), None),
        (spaces.Box(0, 1, (1,), bool), [2], None),
        (spaces.Discrete(3), 1.0, None),
        (spaces.Box(0, 1, ()), None, None),
        (spaces.Box(0, 1, ()), "0.5", None),
    ],
)
def test_conversions(build, space, value, expected):
    envs = build("dummy", [partial(Scripted, space)])
    envs.set_attr("obs", [value])
    if expected is None:
        with pytest.raises(vecenv.SpaceMismatch):
            envs.step([0])
    else:
        assert_same(envs.step([0])[0][0], expected)


def test_rewards_are_numbers(build):
    envs = build("dummy", [Scripted] * 3)
    envs.set_attr("reward", [np.float32(0.5), np.array([2]), True])
    assert envs.step([0, 0, 0])[1].tolist() == [0.5, 2.0, 1.0]
    envs.set_attr("reward", None, env_ids=[2])
    with pytest.raises(vecenv.SpaceMismatch, match="env 2.*reward"):
        envs.step([0, 0, 0])


def test_actions_keep_their_dtype_and_belong_to_the_env(build, backend):
    envs = build(backend, [partial(Sampler, spaces.Box(-1, 1, (2,)))] * 3)
    envs.reset(seed=7)
    given = np.arange(6).reshape(3, 2) / 7
    for dtype in (np.float64, np.float16, np.int32, np.longdouble):
        actions = given.astype(dtype)
        envs.step(actions)
        actions[:] = 9
        envs.reset()
    envs.step(given.tolist())
    *arrays, plain = envs.get_attr("actions")[2]
    assert [a.dtype for a in arrays] == [np.float64, np.float16, np.int32, np.longdouble]
    assert all((a == given[2].astype(a.dtype)).all() for a in arrays)
    assert_same(plain, given[2].tolist())


def test_one_env_object_twice_is_refused(build, backend):
    env = Counter()
    with pytest.raises(ValueError, match="same env object") as caught:
        build(backend, [lambda: env, lambda: gym.Wrapper(env)], num_workers=1)
    assert "env 1, in construct" in printed(caught.value)


@every_backend
@pytest.mark.slow
def test_large_results_are_lent_and_never_change(build, backend):
    envs = build(backend, counters([99, 99], width=LARGE))
    envs.reset()
    addresses = set()
    for _ in range(6):
        obs = envs.step([0, 0])[0]
        addresses.add(obs.ctypes.data)
        assert not obs.flags.owndata and obs.flags.writeable
    assert len(addresses) == 2
    del obs
    holds = [lambda o: o[1, :3], lambda o: memoryview(o[1, :3]), lambda o: np.from_dlpack(o)[1, :3]] * 2
    held = [hold(envs.step([0, 0])[0]) for hold in holds]
    for _ in range(5):
        envs.step([0, 0])
    envs.close()
    del envs
    gc.collect()
    assert [view.tolist() for view in held] == [[1, 0, t] for t in range(7, 13)]


def test_writing_to_a_result_does_not_reach_a_masked_reset(build, backend):
    envs = build(backend, counters([9, 9], width=LARGE))
    envs.reset()
    envs.step([0, 0])[0][:] = -1
    obs, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    assert obs[:, -3:].tolist() == [[0, 1, 0], [1, 0, 1]]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix
def test_a_forked_child_keeps_its_result_and_leaves_the_workers(build):
    envs = build("shmem", counters([99, 99], width=LARGE))
    obs, _ = envs.reset()
    go_read, go_write = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(go_read, 1)
        envs.close()
        os._exit(int(obs[0, 2] != 0))
    del obs
    for _ in range(6):
        envs.step([0, 0])
    os.write(go_write, b"!")
    assert os.waitpid(pid, 0)[1] == 0
    assert envs.step([0, 0])[0][0, 2] == 7
    os.close(go_read), os.close(go_write)
