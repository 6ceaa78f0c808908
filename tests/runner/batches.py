"""Native batches for tests."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode


class Counters(gym.vector.VectorEnv):
    """An observation is (env id, episode, step). Env i's episodes last 2 + i % 3 steps, and a reward is the action."""

    def __init__(self, ids, mode="NextStep", masks=True, fault=None):
        self.num_envs, self.ids, self.masks, self.fault, self.bonus = len(ids), np.array(ids), masks, fault, 0
        self.metadata = {} if mode is None else {"autoreset_mode": AutoresetMode(mode)}
        self.single_observation_space = gym.spaces.Box(0, 2**20, (3,), np.int64)
        self.single_action_space = gym.spaces.Discrete(100)
        self.mode, self.episode, self.t = mode, np.zeros(len(ids), np.int64), np.zeros(len(ids), np.int64)
        self.ended = np.zeros(len(ids), bool)

    def _obs(self):
        return np.stack([self.ids, self.episode, self.t], 1)

    def _start(self, rows):
        self.episode[rows] += 1
        self.t[rows], self.ended[rows] = 0, False

    def _info(self):
        return {"t": self.t.copy(), "odd": {"id": self.ids}, "_odd": self.ids % 2 == 1, "name": "counters"}

    def reset(self, *, seed=None, options=None):
        self._start(options["reset_mask"] if options and self.masks else slice(None))
        return self._obs(), self._info()

    def step(self, actions):
        if self.fault and 99 in actions:
            {"raise": lambda: 1 / 0, "exit": lambda: os._exit(3), "hang": lambda: time.sleep(60)}[self.fault]()
        fillers = self.ended.copy()
        self.t += 1
        self._start(fillers)
        self.ended = self.t == 2 + self.ids % 3
        ended, final = self.ended.copy(), {}
        if self.mode == "SameStep" and ended.any():
            final = {"final_obs": self._obs(), "final_info": self._info(), "_final_info": ended}
            self._start(ended)
        reward = np.where(fillers, 0, actions + self.bonus)
        return self._obs(), reward, ended, np.zeros_like(ended), self._info() | final
