"""What `tests/data/runners-v1.json` was saved from, by release 0.2: two envs of each kind, after `prepare`."""

from collections import Counter

import gymnasium as gym
import numpy as np

import vecenv
from tests.resuming.envs import Lives, Saving, Simulated, Walk


class Visits(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.visits = Counter()

    def step(self, action):
        self.visits[bool(action[0] > 0)] += 1
        return self.env.step(action)


STATES = {
    "calls": Simulated,
    "wrappers": lambda: Visits(gym.wrappers.NormalizeReward(Walk())),
    "saving": lambda: gym.wrappers.TimeLimit(Saving(0), 7),
    "lives": lambda: Lives(Simulated(0.3)),
}


def prepare(envs, name):
    envs.reset(seed=1)
    envs.set_reset_options({"offset": 2})
    for step in range(31):
        if step % 10 == 9:
            envs.set_attr("wind", float(step))
            if name == "calls":
                envs.call("level_up")
                envs.call("push", 2)
        envs.step(np.full((2, 2), step % 3 - 1, np.float32))


def parts_of_a_run(envs):
    """What `tests/data/run-v1.run` was saved from, after 30 steps. It holds states of version 2."""
    buffer = vecenv.ReplayBuffer(200, envs.single_observation_space, envs.single_action_space, seed=0)
    return {
        "collector": vecenv.Collector(envs, None, buffer, seed=0),
        "buffer": buffer,
        "rng": np.random.default_rng(0),
    }


def visited_walk():
    return Visits(gym.wrappers.TimeLimit(Walk(), 5))


def visited_simulator():
    return Visits(Simulated())
