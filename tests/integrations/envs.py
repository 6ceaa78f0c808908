"""Envs for the adapters' tests. Workers import this module, so it imports no learning library."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Tagged(gym.Env):
    """Observes [env, episode, step] as floats. Odd envs end by truncation, and infos differ in type between envs."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"

    def __init__(self, index=0, length=3, kind="box", continuous=False):
        self.index, self.length, self.kind, self.episode, self.level = index, length, kind, -1, 0
        box, image = spaces.Box(0, 1000, (3,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)
        nested = spaces.Dict({"where": box, "step": spaces.Discrete(100)})
        self.observation_space = {"box": box, "image": image, "dict": nested, "discrete": nested["step"]}[kind]
        self.action_space = spaces.Box(-2, 2, (2,)) if continuous else spaces.Discrete(4)

    def observe(self):
        where = np.array([self.index, self.episode, self.t], np.float32)
        if self.kind == "image":
            return np.tile(where.astype(np.uint8) + 1, (36, 36, 1))
        return {"box": where, "dict": {"where": where, "step": self.t}, "discrete": self.t}[self.kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t, self.given = self.episode + 1, 0, (seed, options)
        return self.observe(), {"episode_number": self.episode}

    def step(self, action):
        self.t += 1
        done, odd = self.t >= self.length, self.index % 2 == 1
        info = {"t": self.t, "mixed": [1, 0.5, "text", np.float16(2)][self.index % 4], "_own": {"a/b": np.ones(2)}}
        if odd:
            info["only odd"] = [self.index, None]
        return self.observe(), self.t + float(np.sum(action)) / 8, done and not odd, done and odd, info

    def render(self):
        return np.full((2, 2, 3), self.index, np.uint8)

    def scaled(self, factor, offset=0):
        return self.index * factor + offset


def tagged(count=4, **kwargs):
    return [partial(Tagged, i, 3 + i, **kwargs) for i in range(count)]


class Plain(Tagged):
    """With infos that Tianshou's buffer can hold."""

    def step(self, action):
        return *super().step(action)[:4], {"t": self.t}


def plain(**kwargs):
    return [partial(Plain, i, 3 + i, **kwargs) for i in range(4)]


class Gated(Tagged):
    """Its steps do not finish while the file `gate` exists."""

    def __init__(self, gate, *args):
        super().__init__(*args)
        self.gate = gate

    def step(self, action):
        while self.gate.exists():
            time.sleep(0.005)
        return super().step(action)
