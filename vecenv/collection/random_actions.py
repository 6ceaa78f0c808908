"""The policy that acts at random. Each env has a stream of its own, so its actions do not depend on the others'."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from vecenv.collection import action_masks
from vecenv.data.layout import Layout, Misfit

# (env ids, a seed for each) -> what `sampled` gives for each of those envs' own action space
Draw = Callable[[list[int], list[int]], Sequence[Any]]


class RandomActions:
    """Uniform among the legal actions, where the observation or the info has an action mask."""

    def __init__(
        self, layout: Layout, num_envs: int, seed: int | None, first_env: int = 0, draw: Draw | None = None
    ) -> None:
        streams = np.random.SeedSequence(seed, n_children_spawned=first_env).spawn(num_envs)
        self._layout, self._maskable = layout, action_masks.maskable(layout)
        self._unmasked: _DrawnAhead | _DrawnInTime
        if has_own_sample(layout.space):
            self._unmasked = _DrawnInTime(layout, streams, draw or _from_copies(layout.space, num_envs), first_env)
        else:
            self._unmasked = _DrawnAhead(layout, streams)
        self._redraws = [np.random.default_rng(stream.spawn(1)[0]) for stream in streams]
        # The top-level keys of an info that may hold a mask, and so must reach this policy and be saved for it.
        self.info_keys = {key for choices in self._maskable.values() for key in choices.info_keys()}

    def __call__(self, env_ids: np.ndarray, obs: Any = None, info: Any = None, rows: np.ndarray | None = None) -> Any:
        """A batch of these envs' next actions. They are `rows` of `obs` and `info`, or all of them."""
        actions = self._unmasked(env_ids)
        if type(obs) is np.ndarray and (not info or self.info_keys.isdisjoint(info)):
            return actions

        def pick(row: int, count: int) -> int:
            return int(self._redraws[env_ids[row]].integers(count))

        parts, seen = self._layout.flatten(actions), {"obs": obs, "info": info}
        for index, choices in self._maskable.items():
            if (legal := choices.legal(seen, rows)) is not None:
                parts[index] = choices.obey(parts[index], legal, pick)
        return self._layout.unflatten(parts)

    def reseed(self, i: int, seed: int) -> None:
        """Start an env's stream anew, from a job's seed alone."""
        stream = np.random.SeedSequence(seed, spawn_key=(0,))
        self._unmasked.reseed(i, stream)
        self._redraws[i] = np.random.default_rng(stream.spawn(1)[0])

    def saved(self, i: int) -> dict[str, Any]:
        return self._unmasked.saved(i) | {"redraws": self._redraws[i].bit_generator.state}

    def load(self, i: int, saved: dict[str, Any]) -> None:
        self._unmasked.load(i, saved)
        if "redraws" in saved:  # 0.2 had none
            self._redraws[i].bit_generator.state = saved["redraws"]


def sampled(space: gym.Space[Any], seed: int) -> Any:
    """Seeded for each draw, so that it does not matter which envs share the space, or which were rebuilt."""
    space.seed(seed)
    return space.sample()


def sampled_by_env(env: gym.Env[Any, Any], seed: int) -> Any:
    return sampled(env.action_space, seed)


def has_own_sample(space: gym.Space[Any]) -> bool:
    if not (getattr(space.sample, "__module__", None) or "").startswith("gymnasium."):
        return True
    parts: Any = getattr(space, "spaces", ())
    return any(map(has_own_sample, parts.values() if isinstance(space, gym.spaces.Dict) else parts))


def _from_copies(space: gym.Space[Any], num_envs: int) -> Draw:
    spaces = [copy.deepcopy(space) for _ in range(num_envs)]
    return lambda ids, seeds: [sampled(spaces[i], seed) for i, seed in zip(ids, seeds, strict=True)]


class _DrawnAhead:
    """A call of Space.sample costs as much as several cheap steps, so each draws many actions."""

    def __init__(self, layout: Layout, streams: list[np.random.SeedSequence]) -> None:
        self._layout = layout
        self._ahead = max(1, min(512, 8192 // max(layout.nbytes, 1))) if layout.fixed else 1
        self._spaces = [batch_space(copy.deepcopy(layout.space), self._ahead) for _ in streams]
        self._drawn = layout.empty(len(streams) * self._ahead)
        self._next = np.arange(len(streams)) * self._ahead
        self._generators: dict[int, list[np.random.BitGenerator]] = {}
        self._before: list[Any] = [None] * len(streams)  # the generators' states before the last draw
        for i, stream in enumerate(streams):
            self.reseed(i, stream)

    def reseed(self, i: int, stream: np.random.SeedSequence) -> None:
        self._spaces[i].seed(int(stream.generate_state(1)[0]))
        self._generators[i], self._next[i] = _generators(self._spaces[i]), i * self._ahead

    def __call__(self, env_ids: np.ndarray) -> Any:
        at = self._next[env_ids]
        offset = at % self._ahead
        if np.count_nonzero(offset) < len(offset):
            for i in env_ids[offset == 0].tolist():
                self._draw(i)
            at = self._next[env_ids]
        self._next[env_ids] = at + 1
        return self._layout.batch([drawn[at] for drawn in self._drawn])

    def _draw(self, i: int) -> None:
        if self._ahead > 1:
            self._before[i] = [generator.state for generator in self._generators[i]]
        fresh = self._layout.columns(self._spaces[i].sample(), self._ahead)
        for drawn, column in zip(self._drawn, fresh, strict=True):
            drawn[i * self._ahead : (i + 1) * self._ahead] = column
        self._next[i] = i * self._ahead

    def saved(self, i: int) -> dict[str, Any]:
        used = int(self._next[i] % self._ahead)
        return {"used": used, "rng": self._before[i] if used else [one.state for one in self._generators[i]]}

    def load(self, i: int, saved: dict[str, Any]) -> None:
        for generator, state in zip(self._generators[i], saved["rng"], strict=True):
            generator.state = state
        if saved["used"]:
            self._draw(i)
        self._next[i] = i * self._ahead + saved["used"]


def _generators(space: Any) -> list[np.random.BitGenerator]:
    """Those of a seeded space and of every space within it."""
    parts = getattr(space, "spaces", ())
    inner = [getattr(space, name, None) for name in ("feature_space", "node_space", "edge_space")]
    inner += parts.values() if isinstance(parts, dict) else parts
    return [space.np_random.bit_generator, *(one for part in inner if part is not None for one in _generators(part))]


class _DrawnInTime:
    """A space's own `sample` may depend on its env's state, as one of legal moves does. So the env is asked, now."""

    def __init__(self, layout: Layout, streams: list[np.random.SeedSequence], draw: Draw, first_env: int) -> None:
        self._layout, self._draw, self._first_env = layout, draw, first_env
        self._generators = [np.random.default_rng(stream) for stream in streams]

    def __call__(self, env_ids: np.ndarray) -> Any:
        ids = env_ids.tolist()
        actions = self._draw(ids, [int(self._generators[i].integers(2**31)) for i in ids])
        try:
            return self._layout.stack(actions)
        except Misfit as misfit:
            raise misfit.named("sample of the action space", env_ids + self._first_env, "step") from None

    def reseed(self, i: int, stream: np.random.SeedSequence) -> None:
        self._generators[i] = np.random.default_rng(stream)

    def saved(self, i: int) -> dict[str, Any]:
        return {"used": 0, "rng": [self._generators[i].bit_generator.state]}

    def load(self, i: int, saved: dict[str, Any]) -> None:
        self._generators[i].bit_generator.state = saved["rng"][0]
