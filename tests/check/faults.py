"""Envs with one flaw each, for `vecenv check`."""

import asyncio
import functools
import os
import random
import threading
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.envs import strike


class Vectors(gym.Env):
    """It reuses its observation's array, which a runner copes with. `second` is its reward's second value."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    reward_space = spaces.Box(0, 1, (2,))

    def __init__(self, second=(0.0,)):
        self.obs, self.reward = np.zeros(1, np.float32), np.array([1, *second], float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.obs, {}

    def step(self, action):
        return self.obs, self.reward, False, False, {}


class Flawed(gym.Env):
    """Sound, but for `flaw`, which mostly shows only from its 30th step on."""

    steps_in_process = 0
    history = [{"x": float(i)} for i in range(5000)]

    def __init__(self, flaw=None, phase="step"):
        self.flaw, self.phase, self.steps, self.episodes = flaw, phase, 0, 0
        leaves = {"arm/left": spaces.Box(-1, 1, (3,)), "größe": spaces.Discrete(3)}
        self.observation_space = spaces.Dict(leaves | ({"mission": spaces.Text(5)} if flaw == "text" else {}))
        self.action_space = spaces.Discrete(2)
        print("an env that prints")
        self.strike("construct")

    def strike(self, phase):
        if phase == self.phase:
            strike(self.flaw)

    def observe(self):
        obs = {"arm/left": self.np_random.uniform(-1, 1, 3).astype(np.float32), "größe": 1}
        return obs | ({"mission": "go"} if self.flaw == "text" else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.strike("reset")
        self.t, self.episodes = 0, self.episodes + 1
        if seed is not None:
            self.steps = Flawed.steps_in_process = 0
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        Flawed.steps_in_process += self.flaw == "shared"
        obs, reward, terminated, info = self.observe(), float(action), self.t == 7, {"t": self.t}
        if self.flaw == "old_api":
            return obs, reward, terminated, info
        if self.flaw == "heavy_info":
            info["history"] = self.history
        if self.flaw == "nan_then_crash" and self.steps > 5:
            reward = np.nan
            strike("segfault" if self.steps > 9 else None)
        if self.steps >= 30:
            self.strike("step")
            reward = self.spoil(obs, info, reward)
        return obs, reward, terminated, False, info

    def spoil(self, obs, info, reward):
        if self.flaw in ("nan", "bounds"):
            obs["arm/left"][2] = np.nan if self.flaw == "nan" else 7
        if self.flaw == "shape":
            obs["arm/left"] = obs["arm/left"][:2]
        if self.flaw == "discrete":
            obs["größe"] = 3
        if self.flaw == "lock":
            info["guard"] = threading.Lock()
        rewards = {
            "vector_reward": lambda: np.ones(2),
            "pid": os.getpid,
            "numpy": np.random.random,
            "random": random.random,
            "leftover": lambda: self.episodes,
            "shared": lambda: Flawed.steps_in_process,
        }
        return rewards.get(self.flaw, lambda: reward)()

    def close(self):
        self.strike("close")


class OneConnection(Flawed):
    """The first env of a process to close takes the others' connection with it."""

    connected = True

    def close(self):
        if not OneConnection.connected:
            raise ConnectionError("not connected")
        OneConnection.connected = False


class Unseeded(Flawed):
    def reset(self, *, seed=None, options=None):
        return super().reset()


def _holding(lock):
    return Flawed()


holds_a_lock = functools.partial(_holding, threading.Lock())


class _OneWay:
    def __reduce__(self):
        return int, ("not a number",)


does_not_unpickle = functools.partial(_holding, _OneWay())
holds_its_env = functools.partial(gym.Wrapper, gym.make("CartPole-v1"))


@functools.cache
def singleton():
    return Flawed()


class Forgetful(gym.Env):
    """From its `late`-th episode on, it pays by its count of episodes, or if not `cleared` of all its resets."""

    observation_space = action_space = gym.spaces.Discrete(11)

    def __init__(self, cleared=True, late=0):
        self.cleared, self.late, self.time, self.resets = cleared, late, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        name = f"EPISODES_{id(self)}"  # outside Python, as a simulator's would be, so that no state can hold it
        os.environ[name] = str(0 if seed in (0, 123, 456) else int(os.getenv(name, "0")) + 1)
        self.time, self.resets = 0, self.resets + 1
        return 0, {}

    def step(self, action):
        self.time, episodes = self.time + 1, int(os.getenv(f"EPISODES_{id(self)}", "0"))
        pay = episodes if self.cleared else self.resets
        return self.time, float(pay * (episodes >= self.late)), self.time == 10, False, {}


class Sleepy(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        time.sleep(0.005)
        return int(action), 0.0, bool(self.np_random.random() < 0.2), False, {}


class Awaiting(Sleepy):
    async def reset(self, **arguments):
        return super().reset(**arguments)

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)
