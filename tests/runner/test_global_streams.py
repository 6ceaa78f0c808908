import random

import gymnasium as gym
import numpy as np

from tests.envs import Scripted


class Careless(Scripted):
    def __init__(self):
        super().__init__(gym.spaces.Box(0, 1, (2,), np.float64))

    def reset(self, *, seed=None, options=None):
        return np.array([random.random(), np.random.random()]), {}

    def step(self, action):
        return self.reset()[0], 0.0, np.random.random() < 0.3, False, {}


def played(envs, seed):
    return np.array([envs.reset(seed=seed)[0], *(envs.step([0] * 4)[0] for _ in range(10))])


def test_a_seed_reproduces_envs_that_draw_from_global_streams(build):
    envs = build("shmem", [Careless] * 4)
    first = played(envs, 0)
    assert len(np.unique(first)) == first.size
    assert np.array_equal(played(envs, 0), first) and not np.isin(played(envs, 10), first).any()


def test_the_callers_own_streams_are_not_seeded(build):
    before = random.getstate(), np.random.get_state()[1].tolist()
    build("dummy", [lambda: gym.make("CartPole-v1")]).reset(seed=0)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
