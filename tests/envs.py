"""Envs for the tests. Their data says which env made it, and when."""

import os
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.systems import KILL, SLEEPER, WINDOWS, crash, hang_with_gil


class Counter(gym.Env):
    """Observes [env, episode, step], tiled to `width`. Odd envs end by truncation. It reuses one array and one dict."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"

    def __init__(self, index=0, length=3, width=3, delay=0.0):
        self.index, self.length, self.delay = index, length, delay
        self.observation_space = spaces.Box(0, 2**40, (width,), np.int64)
        self.action_space = spaces.Discrete(100)
        self.episode, self.t = -1, 0
        self.obs, self.info = np.zeros(width, np.int64), {"trail": []}
        self.resets, self.actions = [], []

    def observe(self):
        self.obs[0::3], self.obs[1::3], self.obs[2::3] = self.index, self.episode, self.t
        self.info["t"], self.info["who"] = self.t, self.index
        self.info["trail"][:] = [self.episode, self.t]
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append((seed, options))
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), self.info

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.actions = [*self.actions[-9:], action]
        self.t += 1
        done = self.t >= self.length
        return (
            self.observe(),
            self.t + action / 100,
            done and self.index % 2 == 0,
            done and self.index % 2 == 1,
            self.info,
        )

    def render(self):
        return np.full((2, 2, 3), self.index, np.uint8)

    def pid(self):
        return os.getpid()

    def run(self, function):
        return function(self)


def counters(lengths, **kwargs):
    return [partial(Counter, i, length, **kwargs) for i, length in enumerate(lengths)]


class Sampler(gym.Env):
    """Observes seeded samples of any space, with dict keys reversed. It keeps the actions that it gets."""

    def __init__(self, space):
        import copy

        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return _reversed(self.observation_space.sample()), {}

    def step(self, action):
        self.actions.append(action)
        return _reversed(self.observation_space.sample()), 1.0, self.np_random.random() < 0.3, False, {}


def _reversed(value):
    if type(value) is dict:
        return {key: _reversed(value[key]) for key in reversed(value)}
    return tuple(map(_reversed, value)) if type(value) is tuple else value


class Scripted(gym.Env):
    """Steps to whatever its `obs`, `reward` and `info` attributes are set to."""

    def __init__(self, space=None):
        self.observation_space, self.action_space = space or spaces.Discrete(2), spaces.Discrete(2)
        self.obs, self.reward, self.info = self.observation_space.sample(), 0.0, {}

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.obs, self.reward, False, False, self.info


class Stubborn(Exception):
    """Neither pickles nor can be made from its `args`."""

    def __init__(self, code, detail):
        super().__init__(f"stubborn {code}: {detail}")
        self.code, self.lock = code, threading.Lock()


def strike(fault):
    if fault == "raise":
        raise ZeroDivisionError("the simulator broke")
    if fault == "stubborn":
        raise Stubborn(7, "no way")
    if fault == "sigkill":
        os.kill(os.getpid(), KILL)
    if fault == "segfault":
        crash()
    if fault == "os_exit":
        os._exit(3)
    if fault == "sys_exit":
        sys.exit(4)
    if fault == "fork_and_die":
        if WINDOWS:  # the nearest thing: a child that gets every handle that can be inherited
            subprocess.Popen(SLEEPER, close_fds=False)
        elif os.fork() == 0:
            time.sleep(60)
        os._exit(5)
    if fault == "hang":
        time.sleep(600)
    if fault == "hang_with_gil":
        hang_with_gil()


class Faulty(Counter):
    """Strikes in `phase`, from step `at` on. With a `budget` folder, it uses up one of the files there each time."""

    def __init__(self, index, phase=None, fault=None, budget=None, at=0, **kwargs):
        super().__init__(index, **kwargs)
        self.phase, self.fault, self.budget, self.at = phase, fault, budget, at
        self.maybe("construct")

    def maybe(self, phase):
        if phase != self.phase or self.t < self.at:
            return
        if self.budget:
            token = next(Path(self.budget).iterdir(), None)
            if token is None:
                return
            token.unlink()
        strike(self.fault)

    def reset(self, *, seed=None, options=None):
        self.maybe("autoreset" if self.t >= self.length else "reset")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.maybe("step")
        return super().step(action)

    def poke(self):
        self.maybe("call")

    def render(self):
        self.maybe("render")
        return super().render()

    def close(self):
        self.maybe("close")


def one_faulty(culprit=3, count=4, length=3, **fault):
    return [partial(Faulty, i, length=length, **(fault if i == culprit else {})) for i in range(count)]


class Parent(Faulty):
    """Starts two processes and never ends them. One is in a session of its own."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.children = [subprocess.Popen(SLEEPER, start_new_session=new) for new in (False, True)]

    def pids(self):
        return [os.getpid(), *(child.pid for child in self.children)]
