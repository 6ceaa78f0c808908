"""Policies and envs for the actors' tests. Workers import this, so it imports no pytest."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import vecenv
from tests.envs import Faulty, strike


class Indexed(Faulty):
    """Actors have one factory for all envs, so this learns its index from its first seed, which must be 0 + index."""

    def __init__(self, culprit=None, **kwargs):
        self.culprit = culprit
        super().__init__(None, **kwargs)

    def reset(self, *, seed=None, options=None):
        self.index = seed if self.index is None else self.index
        self.length = 3 + self.index
        return super().reset(seed=seed, options=options)

    def maybe(self, phase):
        if self.index == self.culprit:
            super().maybe(phase)


class Pictured(gym.ObservationWrapper):
    """Adds large frames that repeat the observation: one alone, and a stack of the last three. And some text."""

    def __init__(self, env):
        super().__init__(env)
        frame, stack = (spaces.Box(0, 2**40, shape, np.int64) for shape in ((600,), (3, 600)))
        parts = {"frame": frame, "stack": stack, "small": env.observation_space, "text": spaces.Text(20)}
        self.observation_space = spaces.Dict(parts)

    def observation(self, obs):
        return pictured(obs)


def pictured(obs):
    stack = [np.resize([*obs[:2], max(obs[2] - back, 0)], 600) for back in (2, 1, 0)]
    return {"frame": np.resize(obs, 600), "stack": np.array(stack), "small": obs.copy(), "text": f"t{obs[2]}"}


class Marking:
    """Acts on what it sees, and notes its process and its weights. Actor 1 strikes, once for each file in `budget`."""

    def __init__(self, actor, fault=None, at=0, budget=None):
        self.actor, self.weights, self.calls = actor, {"a": np.zeros(1), "b": [np.zeros(1)]}, 0
        self.fault, self.at, self.budget = fault if actor.index == 1 else None, at, budget
        self.maybe()

    def maybe(self):
        if self.fault and self.calls == self.at:
            if self.budget and not (tokens := list(Path(self.budget).iterdir())):
                return
            if self.budget:
                tokens[0].unlink()
            strike(self.fault)

    def load_state_dict(self, weights):
        self.weights = {"a": weights["a"], "b": weights["b"]}

    def __call__(self, obs, context=None):
        self.calls += 1
        self.maybe()
        obs = obs["small"] if isinstance(obs, dict) else obs
        if context is not None and not (context.env_ids == obs[:, 0]).all() & (context.info["t"] == obs[:, 2]).all():
            raise AssertionError(context)
        a, b = self.weights["a"], self.weights["b"][0]
        seen = [a.min(), a.max(), b.min(), b.max()]
        extras = {"weights": np.tile(seen, (len(obs), 1)), "pid": np.full(len(obs), os.getpid())}
        return vecenv.Decision(obs[:, 0] * 10 + obs[:, 2], extras)


def weights_of(value, size=1):
    return {"a": np.full(size, value, np.float32), "b": [np.full(size, value)]}
