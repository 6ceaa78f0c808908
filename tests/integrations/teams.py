"""A PettingZoo env whose data says which agent it is for, and when."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Skirmish(ParallelEnv):
    """Agent i observes [i, episode, step], is there from step `births[i]`, and leaves at step `lifetimes[i]`.

    Even agents leave by termination, odd ones by truncation. With `differing`, each has spaces of another size.
    """

    metadata = {"name": "skirmish", "render_modes": ["ansi"]}
    render_mode = "ansi"

    def __init__(self, lifetimes=(2, 4, 3), births=None, nested=False, differing=False):
        self.possible_agents = [f"unit_{9 + i}" for i in range(len(lifetimes))]  # not in sorted order
        self.lifetimes, self.births = lifetimes, births or [0] * len(lifetimes)
        self.nested, self.differing = nested, differing
        self.state_space = spaces.Box(0, 99, (2,), np.int64)
        self.episode, self.actions = -1, []

    def observation_space(self, agent):
        box = spaces.Box(0, 99, (3 + self.differing * self.possible_agents.index(agent),), np.int64)
        return spaces.Dict(observation=box, action_mask=spaces.MultiBinary(3)) if self.nested else box

    def action_space(self, agent):
        return spaces.Discrete(3 + self.differing * self.possible_agents.index(agent))

    def state(self):
        return np.array([self.episode, self.t])

    def render(self):
        return f"step {self.t}"

    def mask(self, i):
        return (np.arange(3) != (i + self.t) % 3).astype(np.int8)

    def results(self):
        present = {a: i for i, a in enumerate(self.possible_agents) if self.births[i] <= self.t <= self.lifetimes[i]}
        self.agents = [agent for agent, i in present.items() if self.t < self.lifetimes[i]]
        obs = {a: np.array([i, self.episode, self.t] + [7] * i * self.differing) for a, i in present.items()}
        if self.nested:
            obs = {a: {"observation": obs[a], "action_mask": self.mask(i)} for a, i in present.items()}
        return present, obs, {a: {"t": self.t, "action_mask": self.mask(i)} for a, i in present.items()}

    def reset(self, seed=None, options=None):
        self.episode, self.t, self.reset_with = self.episode + 1, 0, (seed, options)
        return self.results()[1:]

    def step(self, actions):
        assert list(actions) == self.agents
        self.actions.append(actions)
        self.t += 1
        present, obs, infos = self.results()
        rewards = {a: 10 * i + self.t + int(actions.get(a, 0)) / 8 for a, i in present.items()}
        flags = ({a: a not in self.agents and i % 2 == odd for a, i in present.items()} for odd in (0, 1))
        return obs, rewards, *flags, infos
