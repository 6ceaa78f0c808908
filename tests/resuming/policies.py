"""Policies for `Walk` envs that keep things between steps, each in another way. Workers import this."""

import functools
import random

import numpy as np

import vecenv

MEMORY = np.zeros(0)


class Recurrent:
    """Its action is its weight plus the sum of the episode's positions, which it reports."""

    def __init__(self, actor):
        self.sums, self.weights = np.zeros(len(actor.env_ids)), {"w": np.zeros(())}

    def load_state_dict(self, weights):
        self.weights = weights

    def __call__(self, obs, context):
        self.sums = np.where(context.first, 0, self.sums) + obs[:, 0]
        return decision(self.sums, self.weights["w"])


class Sealed(Recurrent):
    """It also holds what no snapshot can look into."""

    def __init__(self, actor):
        super().__init__(actor)
        self.noise = (0.0 for _ in iter(int, 1))


class Asked(Sealed):
    def state_dict(self):
        return self.weights


def decision(sums, weight=0.0, **more):
    action = np.sin(np.stack([sums, sums], 1) + weight).astype(np.float32)
    return vecenv.Decision(action, {"sums": sums.copy(), "w": np.full(len(sums), weight)}, **more)


def in_closure(actor):
    sums = np.zeros(len(actor.env_ids))

    def policy(obs, context):
        nonlocal sums
        sums = np.where(context.first, 0, sums) + obs[:, 0]
        return decision(sums)

    return policy


def in_global(actor):
    global MEMORY
    MEMORY = np.zeros(len(actor.env_ids))
    return lambda obs, context: decision(_add_to_global(obs, context.first))


def _add_to_global(obs, first):
    global MEMORY
    MEMORY = np.where(first, 0, MEMORY) + obs[:, 0]
    return MEMORY


class Stateless(Recurrent):
    """For `initial_state`."""

    def __call__(self, obs, context):
        sums = context.state + obs[:, 0]
        return decision(sums, self.weights["w"], state=sums)


class Drawing:
    """It has generators wherever release 0.2 looked for them, and draws from the global streams too."""

    def __init__(self, actor):
        self.parts = {"own": [np.random.default_rng(actor.seed)], "old": np.random.RandomState(actor.seed)}
        python = random.Random(actor.seed)
        self.more = functools.partial(lambda scale: scale * python.random(), 0.5)

    def __call__(self, obs):
        drawn = self.parts["own"][0].random((len(obs), 2)) - self.parts["old"].rand() + self.more()
        return (drawn * np.random.rand() * random.random()).astype(np.float32)
