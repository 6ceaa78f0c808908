"""A job's env, which takes the place of the runner's own in a live worker."""

import functools
import os

import gymnasium as gym
import numpy as np
import pytest

import vecenv


class Task(gym.Env):
    """It observes its task, how many of its resets there were, and its `level`. Action 1 ends its process."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, task=0, size=3):
        self.observation_space = gym.spaces.Box(-99, 99, (size,), np.int64)
        self.task, self.resets, self.level = task, 0, 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return np.array([self.task, self.resets, self.level]), {}

    def step(self, action):
        if action:
            os._exit(1)
        return np.array([self.task, self.resets, self.level]), 0.0, True, False, {}


def negated(env):
    return gym.wrappers.TransformObservation(env, np.negative, None)


def start(envs, env):
    envs.stepper.send_resets({0: vecenv.Job(env=env)})
    return envs.stepper.receive(None)[1][0][0].tolist()


@pytest.mark.parametrize("backend", ["dummy", "shmem"])
def test_an_env_is_built_only_when_it_differs_and_gets_wrappers_and_attributes(backend):
    seven = functools.partial(Task, 7)
    with vecenv.make(Task, 1, backend=backend, wrappers=[negated]) as envs:
        envs.set_attr("level", 5)
        starts = [start(envs, env) for env in (None, Task, seven, seven, None, seven)]
        assert starts == [[0, -1, -5], [0, -2, -5], [-7, -1, -5], [-7, -2, -5], [0, -1, -5], [-7, -1, -5]]
        assert envs.reset()[0].tolist() == [[0, -1, -5]]


@pytest.mark.parametrize(
    ("env", "text"),
    [(lambda: Task(size=4), "observation space"), (lambda: gym.wrappers.NormalizeReward(Task()), "Norm")],
)
def test_an_env_that_does_not_fit_is_refused_and_a_reset_mends_it(env, text):
    with vecenv.make(Task, 1, backend="dummy") as envs:
        with pytest.raises(vecenv.SpaceMismatch, match=text):
            start(envs, env)
        assert envs.reset()[0].tolist() == [[0, 1, 0]]


@pytest.mark.slow
def test_a_restart_rebuilds_the_swapped_env():
    with vecenv.make(Task, 1, max_restarts=1, autoreset_mode="SameStep") as envs:
        start(envs, functools.partial(Task, 7))
        with pytest.warns(RuntimeWarning, match="restarting env 0"):
            assert envs.step(np.array([1]))[0].tolist() == [[7, 1, 0]]
