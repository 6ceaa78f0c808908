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
@pytest.mark.slow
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
        ((1,), 1.0, r"expected shape \(1,\), found shape \(\)"),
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


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_no_env_is_spent_on_finding_the_shape(build, shape):
    made = []

    def factory():
        made.append(env := Vectored(0))
        env.reward_space = spaces.Box(0, 1, shape)
        return gym.wrappers.TransformReward(env, made.append)

    assert build("dummy", [factory]).single_reward_space.shape == shape
    assert len(made) == 1 and not made[0].resets and not made[0].actions


def test_a_wrapper_that_changes_the_shape_is_told_what_to_declare(build):
    def summed(**declared):
        env = gym.wrappers.TransformReward(Vectored(0), np.sum)
        vars(env).update(declared)
        return env

    envs = build("dummy", [summed])
    envs.reset()
    with pytest.raises(vecenv.SpaceMismatch, match=r"reward_space = gymnasium.spaces.Box\(-np.inf, np.inf, \(\)\)"):
        envs.step([0])
    factories = [partial(summed, reward_space=spaces.Box(-np.inf, np.inf, ()))] * 2
    assert_equals_loop(build("dummy", factories), factories, 8)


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
@pytest.mark.slow
def test_mo_gymnasium(build, factory, shape):
    envs = build("shmem", [factory] * 3, autoreset_mode="SameStep")
    assert envs.single_reward_space.shape == shape
    assert_equals_loop(envs, [factory] * 3, 40)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_mo_gymnasiums_statistics_keep_the_shape(build):
    envs = build("dummy", [partial(mo_env, "deep-sea-treasure-v0", "MORecordEpisodeStatistics")])
    assert envs.single_reward_space.shape == (2,)
