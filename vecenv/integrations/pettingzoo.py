"""PettingZoo: `Team`, a parallel env's agents as one Gymnasium env."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from vecenv import arguments
from vecenv.collection.random_actions import has_own_sample, sampled
from vecenv.data.layout import Layout, Leaf, Misfit
from vecenv.envs import foreign
from vecenv.errors import SpaceMismatch

arguments.require("pettingzoo", "pettingzoo", "vecenv.integrations.pettingzoo")

from pettingzoo import AECEnv, ParallelEnv  # noqa: E402
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper  # noqa: E402

__all__ = ["Team"]

_NUMBER = spaces.Box(-np.inf, np.inf, (), np.float64)


class Team(gym.Env[Any, Any]):
    """All the agents of a PettingZoo `ParallelEnv`, stacked on axis 0 in the order of `possible_agents`.

    An observation has "obs"; the flags "alive" (it is in the game), "terminated" and "truncated" (it has just left);
    in a turn-based game "acts" (it moves next); and with `state`, the env's "state". The reward has a row for each
    agent, and the info is PettingZoo's, by agent. An absent agent has zeros, and its action is dropped. Where the
    agents' spaces differ, "obs" and the action are dicts by agent. The episode ends when no agent is left, and is
    truncated if any of the last ones was.

    `reward_space` is one agent's. By default it is the env's `reward_space(agent)`, or else a single number.

    Notes:
    - The space's bounds are widened to hold an absent agent's zeros. In a space of no fixed size, that agent has the
      shortest text, an empty sequence or one constant value. The actions of those who wait their turn are dropped.
    - Rewards that are nested, or differ in shape among the agents, are flattened and padded with zeros.
    - `call`, `get_attr` and `set_attr` reach the PettingZoo env. Random actions obey each agent's mask.
    """

    def __init__(self, env: Any, state: bool = False, *, reward_space: spaces.Space[Any] | None = None) -> None:
        _check(env, state)
        self.env, self.possible_agents = env, list(env.possible_agents)
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        agents, count = self.possible_agents, len(self.possible_agents)
        observations = [_with_zero(env.observation_space(agent)) for agent in agents]
        actions = [env.action_space(agent) for agent in agents]
        self._stacked = all(space == each[0] for each in (observations, actions) for space in each)
        self._observations = [_Column(space) for space in (observations[:1] if self._stacked else observations)]
        self._actions, self._rewards = Layout(actions[0]), _Rewards(env, reward_space)
        self._row_of = {agent: row for row, agent in enumerate(agents)}
        self._state = _Column(env.state_space) if state else None
        self._turns = _turn_based(env)
        self._present: list[Any] = []
        self._acts = np.ones(count, bool)  # changed in place, since the action space's `sample` reads it
        parts = [("obs", self._joined(observations))]
        flags = ["alive", "terminated", "truncated"] + ([] if self._turns is None else ["acts"])
        parts += [(flag, spaces.Box(0, 1, (count,), np.bool_)) for flag in flags]  # type: ignore[arg-type]
        self.observation_space = spaces.Dict(parts + ([("state", env.state_space)] if state else []))
        self.action_space, self.reward_space = self._joined(actions), self._rewards.space
        if self._stacked:  # random actions find each agent's mask in the info by this
            self.action_space.stacked_agents = tuple(agents)  # type: ignore[attr-defined]
        if any(map(has_own_sample, actions)):
            self.action_space.sample = _OwnSamples(self.action_space, actions, self._acts)  # type: ignore[method-assign]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[Any, Any]]:
        super().reset(seed=seed)
        self._present = []
        obs, infos = self.env.reset(seed=seed, options=options)
        return self._observe(obs, {}, {}, "reset"), dict(infos)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[Any, Any]]:
        if not (present := self._present):
            raise gym.error.ResetNeeded("no agent is left to act: call reset() first")
        row_of = self._row_of
        if not self._stacked:
            actions = {agent: action[agent] for agent in present}
        elif self._actions.nested:
            parts, unflatten = self._actions.flatten(action), self._actions.unflatten
            actions = {agent: unflatten([part[row_of[agent]] for part in parts]) for agent in present}
        else:
            actions = {agent: action[row_of[agent]] for agent in present}
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        observation = self._observe(obs, terminations, truncations, "step")
        truncated = not self._present and any(truncations.get(agent) for agent in present)
        terminated = not self._present and (not truncated or all(terminations.get(agent) for agent in present))
        return observation, self._rewards.stack(rewards), terminated, truncated, dict(infos)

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
        row_of, before = self._row_of, self._mask(self._present)
        self._present = [one for one in self.env.agents if not (terminations.get(one) or truncations.get(one))]
        if strangers := [agent for agent in self._present if agent not in row_of or agent not in obs]:
            problem = f"the agents {strangers} are alive, but are not in possible_agents or have no observation"
            raise SpaceMismatch(f"in {phase}: {problem}", [], phase)
        alive = self._mask(self._present)
        terminated, truncated = (
            np.array([flags.get(agent, False) for agent in row_of], bool) for flags in (terminations, truncations)
        )
        terminated |= before & ~alive & ~truncated  # it left with no flag
        observation = {
            "obs": self._gathered(obs, phase),
            "alive": alive,
            "terminated": terminated,
            "truncated": truncated,
        }
        self._acts[:] = alive
        if self._turns is not None:
            self._acts &= self._mask([self._turns.agent_selection] if self._present else [])
            observation["acts"] = self._acts.copy()
        if self._state is not None:
            observation["state"] = self._state.one({"state": self.env.state()}, "state", "{}", phase)
        return observation

    def _mask(self, agents: list[Any]) -> np.ndarray:
        mask = np.zeros(len(self._row_of), bool)
        mask[[self._row_of[agent] for agent in agents]] = True
        return mask

    def _gathered(self, obs: Mapping[Any, Any], phase: str) -> Any:
        agents, what = self.possible_agents, "observation of {!r}"
        if self._stacked:
            return self._observations[0].stack(obs, agents, what, phase)
        return {agent: own.one(obs, agent, what, phase) for agent, own in zip(agents, self._observations, strict=True)}


class _Column:
    """Checks and stacks the values of one space, with a blank for each that is absent."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._layout = layout = Layout(space)
        self._blank = layout.unflatten([_blank(leaf) for leaf in layout.leaves])

    def stack(self, values: Mapping[Any, Any], keys: list[Any], what: str, phase: str) -> Any:
        layout, rows = self._layout, [values.get(key, self._blank) for key in keys]
        if not layout.nested and layout.fixed:  # the usual case: arrays that need no converting
            shape, dtype = layout.leaves[0].shape, layout.leaves[0].dtype
            if all(type(row) is np.ndarray and row.shape == shape and row.dtype == dtype for row in rows):
                return np.array(rows)
        columns = layout.empty(len(rows))
        write = layout.writer(columns)
        for row, value in enumerate(rows):
            try:
                write(row, value)
            except Misfit as misfit:
                raise misfit.named(what.format(keys[row]), [], phase) from None
        return layout.batch(columns)

    def one(self, values: Mapping[Any, Any], key: Any, what: str, phase: str) -> Any:
        layout = self._layout
        return layout.unflatten([part[0] for part in layout.flatten(self.stack(values, [key], what, phase))])


class _Rewards:
    """A row for each agent. Where their shapes differ, or a space is nested, each is flattened and padded with 0."""

    def __init__(self, env: Any, given: spaces.Space[Any] | None) -> None:
        self._layouts = {agent: Layout(_reward_space(env, agent, given)) for agent in env.possible_agents}
        each = [[leaf.shape for leaf in layout.leaves] for layout in self._layouts.values()]
        self._width = max(sum(map(math.prod, shapes)) for shapes in each)
        alike = len(each[0]) == 1 and all(shapes == each[0] for shapes in each)
        self.space = spaces.Box(-np.inf, np.inf, (len(each), *(each[0][0] if alike else [self._width])), np.float64)
        self._scalar = alike and not each[0][0]

    def stack(self, rewards: Mapping[Any, Any]) -> np.ndarray:
        if self._scalar and all(isinstance(reward, (float, int, np.number)) for reward in rewards.values()):
            return np.array([rewards.get(agent, 0.0) for agent in self._layouts], np.float64)
        stacked = np.zeros((len(self._layouts), self._width))
        for row, (agent, layout) in enumerate(self._layouts.items()):
            if agent in rewards:
                flat = self._flat(agent, layout, rewards[agent])
                stacked[row, : len(flat)] = flat
        return stacked.reshape(self.space.shape)

    @staticmethod
    def _flat(agent: Any, layout: Layout, reward: Any) -> np.ndarray:
        try:
            parts = [np.asarray(part) for part in layout.flatten(reward)]
        except Misfit as misfit:
            raise misfit.named(f"reward of {agent!r}", [], "step") from None
        for leaf, part in zip(layout.leaves, parts, strict=True):
            one_number = part.size == 1 == math.prod(leaf.shape)
            if part.dtype.kind not in "biuf" or not (one_number or part.shape == leaf.shape):
                raise SpaceMismatch(
                    f"in step: the reward of {agent!r} is {reward!r}, but it must be numbers of shape {leaf.shape}. "
                    "Declare what one agent is paid, with Team(env, reward_space=...) or the env's reward_space(agent)",
                    [],
                    "step",
                )
        return np.concatenate([part.ravel() for part in parts])


class _OwnSamples:
    """The `sample` of a team's action space, where agents' spaces have their own. Only those who act are asked."""

    def __init__(self, joined: spaces.Space[Any], own: list[spaces.Space[Any]], acts: np.ndarray) -> None:
        self._joined, self._own, self._acts = joined, own, acts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        joined: Any = self._joined
        if args or kwargs:
            return type(joined).sample(joined, *args, **kwargs)
        seeds = joined.np_random.integers(2**31, size=len(self._own)).tolist()
        actions = [
            sampled(space, seed) if acts else _lowest(space)
            for space, seed, acts in zip(self._own, seeds, self._acts, strict=True)
        ]
        if hasattr(joined, "stacked_agents"):
            return Layout(self._own[0]).stack(actions)
        return dict(zip(joined.keys(), actions, strict=True))


def _lowest(space: spaces.Space[Any]) -> Any:
    """An action that is in the space, for an agent whose action is dropped."""
    layout, parts = Layout(space), []
    for leaf in layout.leaves:
        own: Any = leaf.space
        if isinstance(own, spaces.Box):
            parts.append(np.clip(_blank(leaf), own.low, own.high))
        else:
            parts.append(own.start if isinstance(own, (spaces.Discrete, spaces.MultiDiscrete)) else _blank(leaf))
    return layout.unflatten(parts)


def _blank(leaf: Leaf) -> Any:
    """Zeros, or what is nearest to nothing in a space of no fixed size."""
    space = leaf.space
    if leaf.fixed:
        return np.zeros(leaf.shape, leaf.dtype)
    if isinstance(space, spaces.Text):
        return min(space.character_set, default="") * space.min_length
    if isinstance(space, spaces.Sequence):
        feature = Layout(space.feature_space)
        return feature.batch(feature.empty(0)) if space.stack else ()
    return sampled(copy.deepcopy(space), 0)


def _reward_space(env: Any, agent: Any, given: spaces.Space[Any] | None) -> spaces.Space[Any]:
    space: Any = getattr(env, "reward_space", None) if given is None else given
    if callable(space):
        space = space(agent)
    elif space is None:
        space = getattr(env, "reward_spaces", {}).get(agent, _NUMBER)
    if not isinstance(space, spaces.Space) or not Layout(space).fixed:
        raise TypeError(f"reward_space must be a space of numbers, such as a Box, but {agent!r} has {space!r}")
    return space


def _turn_based(env: Any) -> Any:
    """The AEC env that knows whose turn it is, or None if all agents act at once."""
    while isinstance(env, ParallelEnv | AECEnv):  # SuperSuit's wrappers convert to and fro
        if isinstance(env, turn_based_aec_to_parallel_wrapper):
            return env.aec_env
        env = vars(env).get("env", vars(env).get("aec_env"))
    return None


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
        return spaces.Box(np.minimum(space.low, 0), np.maximum(space.high, 0), space.shape, dtype=space.dtype.type)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and np.any(space.start):
        stop = np.maximum(space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec), 1)
        start: Any = np.minimum(space.start, 0)
        if isinstance(space, spaces.Discrete) and space.dtype == np.int64:  # older releases of Gymnasium have no other
            return spaces.Discrete(stop - start, start=start)
        return type(space)(stop - start, start=start, dtype=space.dtype)
    return space  # type: ignore[no-any-return]
