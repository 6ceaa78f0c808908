"""Hindsight's chances, refusals and real envs. Its values are checked against the list, in test_model."""

import pickle
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import vecenv
from tests.buffers.support import CHOICE, POINT, assert_same, filled, points
from vecenv import Hindsight, ReplayBuffer

GOALS = spaces.Dict(achieved_goal=POINT, desired_goal=POINT)


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=1)


def reward(achieved, desired, info):
    return reached(achieved, desired, info) - 1.0


def goal_buffer(steps, capacity=100, envs=(0, 1, 2), length=10**9):
    def obs(t):
        return {"achieved_goal": points(t, envs), "desired_goal": points(-1, envs)}

    buffer, no = ReplayBuffer(capacity, GOALS, CHOICE, seed=0), np.zeros(len(envs), bool)
    for t in range(steps):
        buffer.add(obs(t), no * 0, no - 1.0, obs(t + 1), no, no | (t % length == length - 1))
    return buffer


@pytest.mark.parametrize(("strategy", "times"), [("future", [7, 8, 9]), ("final", [9]), ("episode", [5, 6, 7, 8, 9])])
def test_goals_are_uniform_over_what_is_stored_of_an_unfinished_episode(strategy, times):
    buffer = goal_buffer(9, capacity=15)
    before = buffer.get(buffer.ids())
    batch = buffer.sample(4000, sample_range=slice(7, 8), hindsight=Hindsight(reward, strategy=strategy, ratio=0.75))
    goals, counts = np.unique(batch.obs["desired_goal"][batch.relabelled], axis=0, return_counts=True)
    assert goals.tolist() == [[1, t] for t in times] and stats.binomtest(counts.sum(), 4000, 0.75).pvalue > 0.001
    assert len(times) == 1 or stats.chisquare(counts).pvalue > 0.001
    assert_same(buffer.get(buffer.ids()), before)


def test_a_failing_function_and_a_load_change_no_later_draw():
    buffer, her = goal_buffer(90, length=7), Hindsight(lambda *goals: reward(*goals), reached)
    with pytest.raises(ZeroDivisionError):
        buffer.sample(9, hindsight=Hindsight(lambda *_: 1 / 0))
    twin, same = pickle.loads(pickle.dumps((buffer, her)))
    assert_same(twin.sample(50, n_step=3, hindsight=same), buffer.sample(50, n_step=3, hindsight=her))
    assert not buffer.sample(9, hindsight=Hindsight(lambda *_: 1 / 0, ratio=0)).relabelled.any()


def test_goals_may_be_nested_or_text():
    goal = spaces.Dict(name=spaces.Text(4), at=spaces.Tuple([spaces.Discrete(9)]))
    buffer = ReplayBuffer(9, spaces.Dict(achieved_goal=goal, desired_goal=goal), CHOICE)

    def obs(t):
        return {"achieved_goal": {"name": (f"n{t}",), "at": ([t],)}, "desired_goal": {"name": ("far",), "at": ([8],)}}

    for t in range(3):
        buffer.add(obs(t), [0], [0], obs(t + 1), [False], [False])
    her = Hindsight(lambda got, goal, _: (np.array(got["name"]) == goal["name"]) * 1.0, strategy="final", ratio=1)
    batch = buffer.sample(9, hindsight=her)
    for obs in (batch.obs, batch.next_obs):
        assert obs["desired_goal"]["name"] == ("n3",) * 9 and obs["desired_goal"]["at"][0].tolist() == [3] * 9
    assert batch.reward.tolist() == (batch.id == 2).tolist()


def with_desired(space):
    return ReplayBuffer(3, spaces.Dict(achieved_goal=POINT, desired_goal=space), CHOICE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Hindsight(None), TypeError, "reward_fn must be a function.*compute_reward"),
        (lambda: Hindsight(reward, "final"), TypeError, "terminated_fn must be a function"),
        (lambda: Hindsight(reward, strategy="past"), ValueError, "strategy must be one of"),
        (lambda: Hindsight(reward, ratio=4), ValueError, "ratio must be"),
        (lambda: goal_buffer(2).sample(1, hindsight=reward), TypeError, "hindsight must be"),
        (
            lambda: filled(2).sample(1, hindsight=Hindsight(reward)),
            ValueError,
            "keys 'achieved_goal' and 'desired_goal'",
        ),
        (lambda: with_desired(CHOICE).sample(1, hindsight=Hindsight(reward)), ValueError, "that can hold"),
        (lambda: with_desired(spaces.MultiBinary(2)).sample(1, hindsight=Hindsight(reward)), ValueError, "can hold"),
        (lambda: goal_buffer(2).sample(9, hindsight=Hindsight(lambda *_: 0.0)), ValueError, "reward_fn must have one"),
        (
            lambda: goal_buffer(2).sample(9, hindsight=Hindsight(reward, lambda a, *_: a[:, 1] + 1)),
            ValueError,
            "True or False",
        ),
        (
            lambda: goal_buffer(9).sample(9, hindsight=Hindsight(reward, lambda a, b, _: bool((a == b).all()))),
            ValueError,
            "terminated_fn must return one True or False for each",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_fetch_with_its_own_functions(monkeypatch):
    pytest.importorskip("gymnasium_robotics")
    mujoco = pytest.importorskip("mujoco")
    # Gymnasium-Robotics 1.4 compares these with NumPy's integers, to which MuJoCo 4's are never equal.
    joints = {name: int(value) for name, value in mujoco.mjtJoint.__members__.items()}
    monkeypatch.setattr(mujoco, "mjtJoint", types.SimpleNamespace(**joints))
    name = "gymnasium_robotics:FetchReach-v4"
    with vecenv.make(name, 2, backend="dummy") as envs, gymnasium.make(name) as env:
        buffer = ReplayBuffer(200, envs.single_observation_space, envs.single_action_space, seed=0)
        vecenv.Collector(envs, buffer=buffer, seed=0).collect(steps=140)
        batch = buffer.sample(256, hindsight=Hindsight(env.unwrapped.compute_reward, env.unwrapped.compute_terminated))
    distance = np.linalg.norm(batch.next_obs["achieved_goal"] - batch.obs["desired_goal"], axis=1)
    assert batch.reward.tolist() == (-1.0 * (distance > 0.05)).tolist() and not batch.terminated.any()
    assert (batch.reward[batch.relabelled] == 0).mean() > (batch.reward[~batch.relabelled] == 0).mean()


def test_a_reward_may_be_bools_and_be_worked_out_in_place():
    def in_place(achieved, desired, info):
        achieved -= desired
        return ~achieved.any(axis=1)

    batch = goal_buffer(3, envs=[0]).sample(30, hindsight=Hindsight(in_place, reached, "final", ratio=1))
    assert set(batch.id) == {0, 1, 2}
    assert batch.reward.tolist() == batch.terminated.tolist() == (batch.id == 2).tolist()
