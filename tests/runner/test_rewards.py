"""Rewards of any shape, on every backend."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Faulty, Scripted
from tests.support import assert_equals_loop, assert_same


class Vectored(Faulty):
    """Its reward is [env, episode, step] in each of two rows, in one array that it reuses."""

    reward_space = spaces.Box(0, 100, (2, 3), np.float32)

    def step(self, action):
        obs, _, *rest = super().step(action)
        reward = vars(self).setdefault("reward", np.zeros((2, 3), np.float32))
        reward[:] = obs
        return obs, reward, *rest


def declaring(shape):
    env = Scripted()
    env.reward_space, env.reward = spaces.Box(-9, 9, shape), np.zeros(shape)
    return env


def test_rows_come_whole_from_every_kind_of_step(build, backend):
    envs = build(backend, [partial(Vectored, i, length=2) for i in range(3)])
    assert envs.single_reward_space == Vectored.reward_space
    envs.reset()
    whole = envs.step([0] * 3)[1]
    some = envs.step([0, 0], env_ids=[2, 0])[1]
    envs.send([0] * 3)
    rows = [[0, 0, 1], [1, 0, 1], [2, 0, 1], [2, 0, 2], [0, 0, 2], [0, 0, 0], [1, 0, 2], [0, 0, 0]]
    assert_same(np.concatenate([whole, some, envs.recv()[1]]), np.array([[row] * 2 for row in rows], np.float64))


@pytest.mark.parametrize("fault", ["raise", "sigkill"])
def test_a_restart_gives_zeros(build, tmp_path, fault):
    (tmp_path / "token").touch()
    faulty = partial(Vectored, 1, "step", fault, tmp_path, at=1)
    envs = build("shmem", [partial(Vectored, 0), faulty], max_restarts=1, autoreset_mode="SameStep")
    envs.reset()
    with pytest.warns(RuntimeWarning, match="restarting env 1"):
        rewards = [envs.step([0, 0])[1][:, 1].tolist() for _ in range(3)]
    assert rewards == [[[0, 0, 1], [1, 0, 1]], [[0, 0, 2], [0, 0, 0]], [[0, 0, 3], [1, 0, 1]]]


def test_a_plain_env_has_a_space_of_numbers(build):
    assert build("dummy", [Scripted]).single_reward_space == spaces.Box(-np.inf, np.inf, (), np.float64)


def test_a_vector_may_come_in_any_form(build):
    envs = build("dummy", [partial(declaring, (2,))] * 3)
    envs.reset()
    envs.set_attr("reward", [[1, 2], np.array([True, False]), (0.5, np.float32(3))])
    assert envs.step([0] * 3)[1].tolist() == [[1, 2], [1, 0], [0.5, 3]]


@pytest.mark.parametrize(
    ("shape", "reward", "message"),
    [
        ((2,), 1.0, r"expected shape \(2,\), found shape \(\)"),
        ((2,), np.ones(1), r"found shape \(1,\)"),
        ((2,), np.array(["1", "2"]), "found array"),
        ((2,), [1, [2]], r"found \[1, \[2\]\]"),
        ((), np.ones(3), r"one number.*reward_space = gymnasium.spaces.Box\(-np.inf, np.inf, \(3,\)\)"),
    ],
)
def test_a_reward_is_never_broadcast_or_parsed(build, shape, reward, message):
    envs = build("dummy", [partial(declaring, shape)] * 2)
    envs.reset()
    envs.set_attr("reward", [reward], env_ids=[1])
    with pytest.raises(vecenv.SpaceMismatch, match=f"env 1, in step: the reward.*{message}"):
        envs.step([0, 0])


def test_envs_must_agree_on_the_shape(build):
    with pytest.raises(vecenv.SpaceMismatch, match="env 1.*all rewards must have one shape"):
        build("dummy", [partial(declaring, (2,)), partial(declaring, (3,))])


@pytest.mark.parametrize(("reward", "shape"), [(1.0, ()), (np.ones(1), (1,))])
def test_an_env_that_declares_one_value_has_the_shape_that_it_returns(build, reward, shape):
    def factory():
        env = declaring((1,))
        env.reward = reward
        return env

    envs = build("dummy", [factory])
    envs.reset()
    assert envs.single_reward_space.shape == envs.step([0])[1].shape[1:] == shape


def test_the_env_that_shows_a_wrappers_shape_is_not_the_one_that_runs(build):
    factories = [lambda: gym.wrappers.TransformReward(Vectored(0), np.sum)] * 2
    envs = build("dummy", factories)
    assert envs.get_attr("resets") == ([], [])
    assert_equals_loop(envs, factories, 8)


class Through(gym.Wrapper):
    """Counts its steps, and gives `function(wrapper, reward, info)` as the reward."""

    def __init__(self, env, function):
        super().__init__(env)
        self.function, self.draws = function, []

    def step(self, action):
        obs, reward, *flags, info = self.env.step(action)
        self.draws.append(np.random.random())
        return obs, self.function(self, reward, info), *flags, info


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda self, reward, info: reward.sum(), ()),
        (lambda self, reward, info: reward * self.unwrapped.reward_space.high, (2, 3)),
        (lambda self, reward, info: reward[0], (3,)),
        (lambda self, reward, info: len(self.unwrapped.resets), ()),  # which the stand-in lacks
    ],
)
def test_finding_a_wrappers_shape_leaves_no_trace(build, function, shape):
    made = [gym.wrappers.TimeLimit(Through(Vectored(i), function), 9) for i in range(2)]
    np.random.seed(0)
    envs = build("dummy", [iter(made).__next__] * 2)
    assert np.random.random() == np.random.RandomState(0).random()
    assert envs.get_attr("resets") == envs.get_attr("draws") == ([], [])
    envs.reset()
    assert envs.single_reward_space.shape == envs.step([0, 0])[1].shape[1:] == shape


def mo_env(name, wrapper=None, **options):
    import mo_gymnasium

    env = mo_gymnasium.make(name)
    return getattr(mo_gymnasium.wrappers, wrapper)(env, **options) if wrapper else env


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("factory", "shape"),
    [
        (partial(mo_env, "deep-sea-treasure-v0"), (2,)),
        (partial(mo_env, "fruit-tree-v0", "MOClipReward", idx=0, min_r=0, max_r=1), (6,)),
        (partial(mo_env, "deep-sea-treasure-v0", "LinearReward"), ()),
        (partial(mo_env, "deep-sea-treasure-v0", "MONormalizeReward", idx=0), (2,)),
        (partial(mo_env, "deep-sea-treasure-v0", "MOMaxAndSkipObservation"), (2,)),
    ],
)
def test_mo_gymnasium(build, factory, shape):
    envs = build("shmem", [factory] * 3, autoreset_mode="SameStep")
    assert envs.single_reward_space.shape == shape
    assert_equals_loop(envs, [factory] * 3, 40)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_mo_gymnasiums_statistics_keep_the_shape(build):
    envs = build("dummy", [partial(mo_env, "deep-sea-treasure-v0", "MORecordEpisodeStatistics")])
    assert envs.single_reward_space.shape == (2,)
