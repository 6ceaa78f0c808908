import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def length_of(seed):
    return 2 + (7 * seed) % 5


def shade(seed, step):
    return [20 * (seed % 12), 30 * step, 100]


class Errand(gym.Env):
    """Its length and frames follow from its seed. It succeeds where the seed is a multiple of the task."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        left=spaces.Box(0, 255, (16, 16, 3), np.uint8),
        right=spaces.Box(0, 255, (3, 16, 16), np.uint8),
        step=spaces.Box(0, 99, (), np.int64),
    )

    def __init__(self, render_mode=None, wage=1.0, crash_once=None):
        self.render_mode, self.wage, self.crash_once = render_mode, wage, crash_once

    def reset(self, *, seed=None, options=None):
        self.errand, self.task, self.steps = seed, (options or {}).get("task", 2), 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.crash_once and (self.errand, self.steps) == (2, 3) and not os.path.exists(self.crash_once):
            os.mkdir(self.crash_once)
            os._exit(1)
        info = {"is_success": self.errand % self.task == 0}
        return self.observe(), self.wage * action, self.steps == length_of(self.errand), False, info

    def observe(self):
        left = np.full((16, 16, 3), shade(self.errand, self.steps), np.uint8)
        return {"left": left, "right": np.moveaxis(255 - left, 2, 0), "step": np.array(self.steps)}

    def render(self):
        return np.full((20, 48, 3), shade(self.errand, self.steps), np.uint8)


def well_paid():
    return Errand(wage=10.0)


def act(obs):
    return np.ones(len(obs["step"]), np.int64)


def act_in_chunks(obs):
    return np.tile([2, 0], (len(obs["step"]), 1))
