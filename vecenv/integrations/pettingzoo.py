"""PettingZoo: `Team`, a parallel env's agents as one Gymnasium env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from vecenv import arguments
from vecenv.errors import SpaceMismatch
from vecenv.layout import Layout, Misfit
from vecenv.workers import foreign

arguments.require("pettingzoo", "pettingzoo", "vecenv.integrations.pettingzoo")

from pettingzoo import AECEnv, ParallelEnv  # noqa: E402

__all__ = ["Team"]


class Team(gym.Env[Any, Any]):
    """All the agents of a PettingZoo `ParallelEnv`, stacked on axis 0 in the order of `possible_agents`.

    An observation has "obs"; the flags "alive" (it acts in the next step), "terminated" and "truncated" (in this one);
    and with `state`, the env's "state". The reward has one value for each agent, and the info is PettingZoo's, by
    agent. An absent agent has zeros, and its action is dropped. Where the agents' spaces differ, "obs" and the action
    are dicts by agent. The episode ends when no agent is left, and is truncated if any of the last ones was.
    """

    def __init__(self, env: Any, state: bool = False) -> None:
        _check(env, state)
        self.env, self.possible_agents = env, list(env.possible_agents)
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        agents, count = self.possible_agents, len(self.possible_agents)
        observations = [_with_zero(env.observation_space(agent)) for agent in agents]
        actions = [env.action_space(agent) for agent in agents]
        self._stacked = all(space == each[0] for each in (observations, actions) for space in each)
        self._observations, self._actions = [Layout(space) for space in observations], Layout(actions[0])
        self._row_of = {agent: row for row, agent in enumerate(agents)}
        self._state = Layout(env.state_space) if state else None
        parts = [("obs", self._joined(observations))]
        parts += [(flag, spaces.Box(0, 1, (count,), np.bool_)) for flag in ("alive", "terminated", "truncated")]  # type: ignore[arg-type]
        self.observation_space = spaces.Dict(parts + ([("state", env.state_space)] if state else []))
        self.action_space = self._joined(actions)
        self.reward_space = spaces.Box(-np.inf, np.inf, (count,), np.float64)
        self._alive: list[Any] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[Any, Any]]:
        super().reset(seed=seed)
        obs, infos = self.env.reset(seed=seed, options=options)
        return self._observe(obs, {}, {}, "reset"), dict(infos)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[Any, Any]]:
        if not (acting := self._alive):
            raise gym.error.ResetNeeded("no agent is left to act: call reset() first")
        row_of = self._row_of
        if not self._stacked:
            actions = {agent: action[agent] for agent in acting}
        elif self._actions.nested:
            parts, unflatten = self._actions.flatten(action), self._actions.unflatten
            actions = {agent: unflatten([part[row_of[agent]] for part in parts]) for agent in acting}
        else:
            actions = {agent: action[row_of[agent]] for agent in acting}
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        observation = self._observe(obs, terminations, truncations, "step")
        reward = np.array([rewards.get(agent, 0.0) for agent in self.possible_agents], np.float64).reshape(-1)
        truncated = not self._alive and any(truncations.get(agent) for agent in acting)
        terminated = not self._alive and (not truncated or all(terminations.get(agent) for agent in acting))
        return observation, reward, terminated, truncated, dict(infos)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    # These let a runner's `call`, `get_attr` and `set_attr` reach the PettingZoo env.

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._holder(name), name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if done := force or self.has_wrapper_attr(name):
            setattr(self._holder(name), name, value)
        return done

    def _holder(self, name: str) -> Any:
        """The innermost before its wrappers, which pass reads on to it but keep what is written."""
        return next((one for one in (self, self.env.unwrapped, self.env) if hasattr(one, name)), self)

    def _joined(self, each: list[spaces.Space[Any]]) -> spaces.Space[Any]:
        if self._stacked:
            return batch_space(each[0], len(each))
        return spaces.Dict(list(zip(self.possible_agents, each, strict=True)))  # as pairs, since a dict is sorted

    def _observe(self, obs: Any, terminations: Any, truncations: Any, phase: str) -> dict[str, Any]:
        agents = self.possible_agents
        self._alive = [one for one in self.env.agents if not (terminations.get(one) or truncations.get(one))]
        if strangers := [agent for agent in self._alive if agent not in self._row_of or agent not in obs]:
            problem = f"the agents {strangers} are alive, but are not in possible_agents or have no observation"
            raise SpaceMismatch(f"in {phase}: {problem}", [], phase)
        observation = {
            "obs": self._gathered(obs, phase),
            "alive": np.array([agent in self._alive for agent in agents]),
            "terminated": np.array([terminations.get(agent, False) for agent in agents], bool),
            "truncated": np.array([truncations.get(agent, False) for agent in agents], bool),
        }
        if self._state is not None:
            observation["state"] = self._filled(self._state, {0: self.env.state()}, None, "state", phase)
        return observation

    def _gathered(self, obs: Mapping[Any, Any], phase: str) -> Any:
        agents = self.possible_agents
        if self._stacked:
            if (whole := _as_they_are(self._observations[0], [*map(obs.get, agents)])) is not None:
                return whole
            rows = {row: obs[agent] for row, agent in enumerate(agents) if agent in obs}
            return self._filled(self._observations[0], rows, len(agents), "observation of {agent!r}", phase)
        return {
            agent: self._filled(
                layout, {0: obs[agent]} if agent in obs else {}, None, f"observation of {agent!r}", phase
            )
            for agent, layout in zip(agents, self._observations, strict=True)
        }

    def _filled(self, layout: Layout, values: dict[int, Any], rows: int | None, what: str, phase: str) -> Any:
        """A new batch of zeros with checked `values` in some rows; or, with no `rows`, one such value."""
        columns = layout.empty(rows or 1)
        write = layout.writer(columns)
        for row, value in values.items():
            try:
                write(row, value)
            except Misfit as misfit:
                raise misfit.named(what.format(agent=self.possible_agents[row]) if rows else what, [], phase) from None
        return layout.batch(columns) if rows else layout.unflatten([column[0] for column in columns])


def _as_they_are(layout: Layout, values: list[Any]) -> np.ndarray | None:
    """The values stacked, in the usual case that each is one array that needs no converting."""
    if layout.nested or not layout.fixed:
        return None
    shape, dtype = layout.leaves[0].shape, layout.leaves[0].dtype
    for value in values:
        if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
            return None
    return np.array(values)


def _check(env: Any, state: Any) -> None:
    if isinstance(env, AECEnv):
        raise TypeError(f"Team takes a parallel env, but {type(env).__name__} is {foreign.AEC}")
    if not isinstance(env, ParallelEnv):
        raise TypeError(f"env must be a PettingZoo ParallelEnv, such as `module.parallel_env()` gives, got {env!r}")
    if not len(getattr(env, "possible_agents", ())):
        raise ValueError(f"{env} has no possible_agents, and a team has one row for each. Set that list on the env")
    if not isinstance(state, bool):
        raise TypeError(f"state must be True or False, got {state!r}")
    if state and not isinstance(getattr(env, "state_space", None), spaces.Space):
        raise ValueError(f"state=True needs state() and a state_space, and {env} has no state_space. Leave state out")


def _with_zero(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Widened where need be, to hold an absent agent's observation."""
    layout = Layout(space)
    return layout.rebuilt([_leaf_with_zero(leaf.space) for leaf in layout.leaves])


def _leaf_with_zero(space: Any) -> spaces.Space[Any]:
    if isinstance(space, spaces.Box) and ((space.low > 0) | (space.high < 0)).any():
        return spaces.Box(np.minimum(space.low, 0), np.maximum(space.high, 0), dtype=space.dtype.type)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and np.any(space.start):
        stop = np.maximum(space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec), 1)
        start: Any = np.minimum(space.start, 0)
        return type(space)(stop - start, start=start)
    return space  # type: ignore[no-any-return]
