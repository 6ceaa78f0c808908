"""Envs whose every result depends on all that has happened to them, so that any slip in resuming shows."""

import array
import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.envs import strike


class Walk(gym.Env):
    """Observes [position, step, first draw of the episode]. It changes its action in place, and reuses its array."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, ending=0.15):
        self.ending, self.wind, self.level, self.obs, self.steps = ending, 0.0, 0, np.zeros(3), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start = self.np_random.random()
        self.obs[:] = start + self.wind + self.level + (options or {}).get("offset", 0), 0, start
        return self.obs, {"at": self.obs[0]}

    def step(self, action):
        # Spelled out, since NumPy 1 and 2 widen scalars differently, and a saved state must play back under both.
        self.obs[:2] += sum(map(np.float32, (self.wind, self.level, self.noise())), action.sum()), 1
        action *= 0
        self.steps += 1
        draw = self.np_random.random()
        return self.obs, self.obs[0], draw < self.ending / 2, draw > 1 - self.ending / 2, {"at": self.obs[0]}

    def noise(self):
        return self.np_random.normal()

    def push(self, by):
        self.obs[0] += by
        return self.obs[0]

    def level_up(self):
        self.level += 1

    def pid(self):
        return os.getpid()


class Wild(Walk):
    """No seed governs it."""

    def noise(self):
        return np.random.default_rng().normal()


class Saving(Walk):
    """Its episodes depend on the ones before, so it cannot be played again; but it can save itself."""

    def noise(self):
        return self.steps

    def state_dict(self):
        return {"obs": self.obs, "steps": self.steps, "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state):
        self.obs, self.steps, self.np_random.bit_generator.state = state["obs"], state["steps"], state["rng"]


class Fragile(Walk):
    """Strikes in the first step after the file `trigger` has appeared, which it uses up."""

    trigger = fault = None

    def step(self, action):
        if self.trigger and Path(self.trigger).exists() and self.obs[1] >= int(Path(self.trigger).read_text() or 0):
            Path(self.trigger).unlink()
            strike(self.fault or "segfault")
        return super().step(action)


def carried(state):
    """As it comes back from a file."""
    return json.loads(json.dumps(state))


class Simulated(Walk):
    """Its position lies in an object that no snapshot can look into, as a physics engine's does."""

    def __init__(self, ending=0.15):
        super().__init__(ending)
        self.engine = array.array("d", [0])

    def reset(self, **arguments):
        self.engine[0] = 0
        return super().reset(**arguments)

    def noise(self):
        self.engine[0] += super().noise()
        return self.engine[0]

    def kick(self):
        self.engine[0] += 5


class Lives(gym.Wrapper):
    """Like Atari's usual wrapper, it ends an episode at each lost life, and resets only when the game is over."""

    over = True

    def reset(self, **arguments):
        if self.over:
            return self.env.reset(**arguments)
        obs, _, _, _, info = self.env.step(np.zeros(2, np.float32))
        return obs, info

    def step(self, action):
        obs, reward, self.over, lost, info = self.env.step(action)
        return obs, reward, self.over or lost, False, info
