"""Action masks: where envs give them, and how a random action is made legal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.data.layout import Layout, Leaf, path_name
from vecenv.errors import SpaceMismatch

KEY = "action_mask"

# The keys that lead from {"obs": ..., "info": ...} to a mask, and those that lead on within it to one leaf's part.
Place = tuple[tuple[Any, ...], tuple[Any, ...]]


def maskable(layout: Layout) -> dict[int, Choices]:
    """By the leaf's index. A `Team` names on its action space the agents that it stacks."""
    agents = getattr(layout.space, "stacked_agents", ())
    kinds = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {
        index: Choices(leaf, agents)
        for index, leaf in enumerate(layout.leaves)
        if isinstance(leaf.space, kinds) or (agents and leaf.dtype.kind in "iu")  # Gymnasium stacks some as a Box
    }


class Choices:
    """A leaf of the action space, as a row of choices. Its mask has their options end to end."""

    def __init__(self, leaf: Leaf, agents: Sequence[Any]) -> None:
        self._leaf = leaf
        self._lowest, self._sizes = (np.broadcast_to(one, leaf.shape).ravel().astype(np.int64) for one in _range(leaf))
        self._starts = self._sizes.cumsum() - self._sizes
        self._binary = not isinstance(leaf.space, (spaces.Discrete, spaces.MultiDiscrete)) and (self._sizes == 2).all()
        path = leaf.path
        # Each source is one place for the whole leaf, or one for each agent. The first that is there counts.
        self._sources: list[list[Place]] = [[(("obs", KEY), path)], [(("info", KEY), path)]]
        if agents:
            self._sources += [[(("obs", "obs", KEY), path)], [(("info", agent, KEY), path) for agent in agents]]
        elif path:  # a team's actions by name
            self._sources += [[((*holder, path[0], KEY), path[1:])] for holder in (("obs", "obs"), ("info",))]

    def info_keys(self) -> set[Any]:
        return {keys[1] for source in self._sources for keys, _ in source if keys[0] == "info"}

    def legal(self, seen: dict[str, Any], rows: np.ndarray | None) -> np.ndarray | None:
        """[row, option] for these rows of a batch, or None where the envs give no mask."""
        for source in self._sources:
            found = [_at(seen, keys) for keys, _ in source]
            if any(mask is not None for mask in found):
                width = int(self._sizes.sum()) // len(source)
                parts = [self._read(mask, place, width) for mask, place in zip(found, source, strict=True)]
                count = max((len(part) for part in parts if part is not None), default=0)
                if count:
                    legal = np.hstack([np.zeros((count, width), bool) if part is None else part for part in parts])
                    return legal if rows is None else legal[rows]
        return None

    def obey(self, actions: np.ndarray, legal: np.ndarray, pick: Callable[[int, int], int]) -> np.ndarray:
        """Replace each illegal choice by the `pick(row, count)`th legal one, so a uniform draw stays uniform.

        A choice with no legal option is left as it is: it is that of a player who waits.
        """
        chosen = actions.reshape(len(actions), -1).copy()
        allowed = np.take_along_axis(legal, chosen.astype(np.int64) - self._lowest + self._starts, 1)
        wrong = ~allowed & np.logical_or.reduceat(legal, self._starts, 1)
        for row, choice in np.argwhere(wrong).tolist():
            start = self._starts[choice]
            options = legal[row, start : start + self._sizes[choice]].nonzero()[0]
            chosen[row, choice] = self._lowest[choice] + options[pick(row, len(options))]
        return chosen.reshape(actions.shape)

    def _read(self, mask: Any, place: Place, width: int) -> np.ndarray | None:
        try:
            if (flat := _flattened(mask, place[1])) is None:
                return None
            if self._binary and 2 * flat.shape[1] == width:  # as `MultiBinary.sample` reads it: 0, 1, or 2 for either
                return np.stack([flat != 1, flat != 0], -1).reshape(len(flat), width)
            if flat.shape[1] != width:
                raise ValueError(f"it has {flat.shape[1]} entries")
            if flat.dtype != bool and ((flat != 0) & (flat != 1)).any():
                raise ValueError(f"it holds {np.unique(flat)[:5].tolist()}")
        except (TypeError, ValueError) as error:
            raise SpaceMismatch(
                f"random actions cannot obey {path_name(place[0])}: {self._leaf.space} needs a 0 or 1 for each of "
                f"{width} options, but {error}. Give the mask that form or another name, or pass a policy",
                [],
                "step",
            ) from None
        return flat != 0  # type: ignore[no-any-return]


def _range(leaf: Leaf) -> tuple[Any, Any]:
    """The lowest option of each choice, and how many it has."""
    space: Any = leaf.space
    if isinstance(space, spaces.MultiBinary):
        return 0, 2
    if isinstance(space, spaces.Box):
        return space.low, space.high.astype(np.int64) - space.low + 1
    return space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec


def _at(tree: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        if not isinstance(tree, dict):
            return None
        tree = tree.get(key)
    return tree


def _flattened(mask: Any, path: Sequence[Any]) -> np.ndarray | None:
    """A batch of masks, of the leaf at `path`, as [row, option]."""
    if isinstance(mask, np.ndarray) and mask.dtype == object:  # an info's column of lists or tuples
        rows = [_part(one, path) for one in mask]
        flat = {row: _joined(one).ravel() for row, one in enumerate(rows) if one is not None}
        if not flat:
            return None
        missing = np.zeros_like(next(iter(flat.values())))
        return np.stack([flat.get(row, missing) for row in range(len(rows))])
    if path and isinstance(mask, (dict, tuple)):
        return _flattened(_part(mask, path[:1]), path[1:])
    if (part := _part(mask, path)) is None:
        return None
    joined = _joined(part)
    return joined.reshape(len(joined), -1)


def _part(mask: Any, path: Sequence[Any]) -> Any:
    for key in path:
        if isinstance(mask, dict):
            mask = mask.get(key)
        elif isinstance(mask, (tuple, list)):
            mask = mask[key]
        elif mask is not None:
            raise ValueError("it is one array, where the action space is nested")
    return mask


def _joined(mask: Any) -> np.ndarray:
    """Gymnasium's mask of a MultiDiscrete is a tuple of one for each choice."""
    if isinstance(mask, (tuple, list)) and not all(map(np.isscalar, mask)):
        return np.concatenate([_joined(part) for part in mask], -1)
    if (array := np.asarray(mask)).dtype.kind not in "biuf":
        raise ValueError(f"it is a {type(mask).__name__}")
    return array
