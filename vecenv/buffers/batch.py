"""What a buffer returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecenv.arguments import require
from vecenv.buffers.flat import SPARSE, flatten, joined, nest
from vecenv.layout import Layout
from vecenv.tensors import is_tensor


class Items(tuple[Any, ...]):
    """The batch of a leaf of no fixed size: Gymnasium's tuple of items, told apart from a Tuple space's nesting."""

    __slots__ = ()


@dataclass(eq=False)
class Batch:
    """Transitions, one per row, or sequences of them, shaped `[batch, time, ...]`. The arrays are the holder's own.

    A one-step or n-step target is always `reward + discount * V(next_obs)`. `info` goes with `obs`, and `next_info`
    with `next_obs`. `reward`, `advantage` and `value_target` end in the axes of the buffer's `reward_space`.

    Only sequences have `step_id`, `mask`, `learn_mask` and `first`, and only rollouts have
    `advantage` and `value_target`. To build a batch for `extend`, give the first six fields.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    discount: Any = None
    steps: Any = None
    weight: Any = None
    id: Any = None
    env_id: Any = None
    info: dict[Any, Any] = field(default_factory=dict)
    next_info: dict[Any, Any] = field(default_factory=dict)
    extras: dict[Any, Any] = field(default_factory=dict)
    step_id: Any = None
    mask: Any = None
    learn_mask: Any = None
    first: Any = None
    advantage: Any = None
    value_target: Any = None

    def __len__(self) -> int:
        return len(self.reward)

    def to_torch(self, device: Any = "cpu") -> Batch:
        """The same batch with each numeric array as a tensor of the same dtype: images stay uint8.

        On the CPU the tensors share memory with this batch. Text and other objects are left as they are.
        """
        torch = require("torch", "torch", "Batch.to_torch")

        def convert(value: Any) -> Any:
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                return torch.from_numpy(np.require(value, requirements=("C", "W"))).to(device)
            return value.to(device) if is_tensor(value) else value

        return mapped(self, convert)

    @staticmethod
    def concatenate(batches: Iterable[Batch]) -> Batch:
        """Join batches of arrays along their first axis.

        An info or extras key that only some have is masked in the rest. Any other field that one lacks is None.
        """
        parts = list(batches)
        if not parts or not all(isinstance(part, Batch) for part in parts):
            raise ValueError(f"batches must be one or more Batch, got {[type(part).__name__ for part in parts]}")
        if any(is_tensor(part.reward) for part in parts):
            raise TypeError("batches hold tensors; concatenate them first, then call to_torch")
        shapes = [np.shape(part.terminated) for part in parts]
        fields: dict[str, Any] = {}
        for each in dataclasses.fields(Batch):
            name, values = each.name, [getattr(part, each.name) for part in parts]
            if name in SPARSE:
                flats = [flatten(name, tree or {}, shape) for tree, shape in zip(values, shapes, strict=True)]
                fields[name] = nest(joined(flats, shapes))
            elif all(value is not None for value in values):
                fields[name] = _join(name, values, [shape[0] for shape in shapes])
        return Batch(**fields)


def mapped(batch: Batch, change: Callable[[Any], Any]) -> Batch:
    """A batch with `change(column)` in place of each array, tensor or `Items`, however deep it lies."""

    def walk(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: walk(part) for key, part in value.items()}
        if type(value) is tuple:
            return tuple(map(walk, value))
        return None if value is None else change(value)

    return Batch(**{each.name: walk(getattr(batch, each.name)) for each in dataclasses.fields(Batch)})


def nested(layout: Layout, columns: list[np.ndarray]) -> Any:
    """Columns in their space's nesting."""
    if not layout.fixed:
        return layout.unflatten([_items(column) if column.dtype.hasobject else column for column in columns])
    return layout.unflatten(columns) if layout.nested else columns[0]


def _items(column: np.ndarray) -> Items:
    return Items(column if column.ndim == 1 else map(tuple, column))


def _join(name: str, parts: Sequence[Any], rows: Sequence[int]) -> Any:
    if any(map(_holds_items, parts, rows)):
        return Items(item for part in parts for item in part)
    branches = [_branches(part) for part in parts]
    if any(each != branches[0] for each in branches):
        raise ValueError(f"the batches' {name} are nested differently: {branches}")
    if isinstance(parts[0], Mapping):
        return {key: _join(f"{name}/{key}", [part[key] for part in parts], rows) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_join(f"{name}/{i}", each, rows) for i, each in enumerate(zip(*parts, strict=True)))
    if len({np.shape(part)[1:] for part in parts}) > 1:
        raise ValueError(f"the batches' {name} differ past the first axis: shapes {[np.shape(p) for p in parts]}")
    return np.concatenate(parts)


def _branches(part: Any) -> Any:
    return set(part) if isinstance(part, Mapping) else len(part) if isinstance(part, tuple) else None


def _holds_items(part: Any, rows: int) -> bool:
    """A batch built by hand has plain tuples for both meanings: it is nesting if each member is itself a batch."""
    if isinstance(part, Items):
        return True
    return isinstance(part, tuple) and not all(_is_batch(member, rows) for member in part)


def _is_batch(part: Any, rows: int) -> bool:
    if isinstance(part, Mapping):
        return all(_is_batch(member, rows) for member in part.values())
    if isinstance(part, tuple):
        return len(part) == rows or all(_is_batch(member, rows) for member in part)
    return isinstance(part, (np.ndarray, list)) and getattr(part, "ndim", 1) > 0 and len(part) == rows
