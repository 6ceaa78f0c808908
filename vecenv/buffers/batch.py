"""What a buffer returns."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np

from vecenv.arguments import require
from vecenv.buffers.columns import pytrees
from vecenv.buffers.columns.fields import Fields, pruned
from vecenv.buffers.columns.flat import SPARSE, flatten, joined, nest
from vecenv.data.layout import Layout, object_array
from vecenv.data.tensors import is_tensor, to_numpy

T = TypeVar("T", bound="Columns")

_PER_SEQUENCE = ("id", "weight", "source")  # the fields that have no time axis in sequences
_FLAGS = ("terminated", "truncated", "first", "mask", "step_id", "env_id", "version", "steps")  # one value for a step

_joins: deque[Any] = deque(maxlen=32)  # the latest of several buffers' batches: origins, ids, and both for each part
_TELLING = 4  # ids in a row; fewer might match a join's by chance


class Items(tuple[Any, ...]):
    """The batch of a leaf of no fixed size: Gymnasium's tuple of items, told apart from a Tuple space's nesting."""

    __slots__ = ()


def map_nest(
    function: Callable[..., Any],
    first: Any,
    *others: Any,
    is_leaf: Callable[[tuple[Any, ...]], bool] = lambda part: type(part) is not tuple,
) -> Any:
    """`function` of the matching leaves of some nestings of dicts and tuples. `is_leaf` is asked of each tuple."""
    if isinstance(first, Mapping):
        if not all(isinstance(other, Mapping) and other.keys() == first.keys() for other in others):
            raise ValueError(f"are nested differently: not all have just the keys {list(first)}")
        return {key: map_nest(function, *(each[key] for each in (first, *others)), is_leaf=is_leaf) for key in first}
    if isinstance(first, tuple) and not is_leaf(first):
        if not all(isinstance(other, tuple) and len(other) == len(first) for other in others):
            raise ValueError(f"are nested differently: not all are tuples of {len(first)}")
        return tuple(map_nest(function, *parts, is_leaf=is_leaf) for parts in zip(first, *others, strict=True))
    return function(first, *others)


class Columns:
    """A dataclass whose fields are nestings of arrays with the same rows. A field that does not apply is None."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    __slots__ = ("_lineage", "extent", "origins")
    extent: Any  # where set, the shape of its rows and time, which the fields that it has may not show
    origins: Any  # where set, a number for each buffer that its ids are of

    def __post_init__(self, lineage: Any = None) -> None:
        self._lineage = lineage
        pytrees.register(Batch, Timesteps)

    @property
    def lineage(self) -> Any:
        """For `extend`: each row's id, `previous` and `first` in the ring. It is no field, and not in `vars`."""
        return getattr(self, "_lineage", None)

    @lineage.setter
    def lineage(self, value: Any) -> None:
        self._lineage = value

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return vars(self), {"lineage": self.lineage, "extent": getattr(self, "extent", None)}

    def __setstate__(self, state: Any) -> None:
        fields, hidden = state if isinstance(state, tuple) else (state, {})
        vars(self).update(fields)
        self.__post_init__(hidden.get("lineage"))
        self.extent = hidden.get("extent")

    def __len__(self) -> int:
        return self._shape()[0]

    def _shape(self) -> tuple[int, ...]:
        """Of its rows, with their time if any field that it has shows that."""
        for name in _FLAGS:
            if (flags := getattr(self, name, None)) is not None:
                return tuple(np.shape(flags))
        leaves: list[Any] = []
        map_nest(leaves.append, self.as_dict())
        extent = getattr(self, "extent", None) or (0,)
        return extent if not leaves or len(leaves[0]) == extent[0] else (len(leaves[0]),)

    def _like(self: T, fields: dict[str, Any]) -> T:
        other = dataclasses.replace(self, **fields)
        other.origins, other.extent = getattr(self, "origins", None), getattr(self, "extent", None)
        return other

    def __getitem__(self: T, index: Any) -> T:
        """Some rows, by a slice, a mask or indices, as in NumPy. Sequences take a second index, or a mask, for time."""
        axes, rows = max(len(self._shape()), 1), len(self)
        if type(index) is tuple and all(getattr(self, name, None) is None for name in _FLAGS):
            axes = 2  # only the caller knows
        index = _checked_index(index, axes)

        def pick(where: tuple[Any, ...], value: Any) -> Any:
            if isinstance(value, tuple):
                return _picked_items(value, tuple(map(to_numpy, where)), axes)
            if isinstance(value, (list, np.ndarray)):
                return np.asarray(value)[tuple(map(to_numpy, where))]
            return value[where]

        given, picked = self.as_dict(), {}
        if self.lineage is not None and len(self.lineage) == rows:
            given["lineage"] = self.lineage
        for name, value in given.items():
            where = index[: np.ndim(value)] if name in _PER_SEQUENCE else index
            picked[name] = map_nest(
                functools.partial(pick, where), value, is_leaf=lambda part: _holds_items(part, rows)
            )
        part = self._like(picked)
        if part.extent and len(index) <= len(part.extent):
            part.extent = np.broadcast_to(0, self._shape())[tuple(map(to_numpy, index))].shape
        return part

    def as_dict(self) -> dict[str, Any]:
        """The fields that are not None, by name. The arrays are not copied."""
        return {
            each.name: value for each in dataclasses.fields(self) if (value := getattr(self, each.name)) is not None
        }

    def map(self: T, function: Callable[[Any], Any]) -> T:
        """The same batch with `function(array)` in place of each numeric array. Text and other objects stay."""

        def apply(value: Any) -> Any:
            return function(value) if hasattr(value, "dtype") and not _is_text_or_objects(value) else value

        return self._like(map_nest(apply, self.as_dict()))

    def to_torch(self: T, device: Any = "cpu") -> T:
        """The same batch with each numeric array as a tensor of the same dtype: images stay uint8.

        On the CPU the tensors share memory with this batch. Text and other objects are left as they are.
        """
        torch = require("torch", "torch", "Batch.to_torch")

        def convert(value: Any) -> Any:
            if is_tensor(value):
                return value.to(device)
            return torch.from_numpy(np.require(to_numpy(value), requirements=("C", "W"))).to(device)

        return self.map(convert)

    @classmethod
    def concatenate(cls: type[T], batches: Iterable[T]) -> T:
        """Join batches of arrays along their first axis.

        An info or extras key that only some have is masked in the rest. Any other field that one lacks is None.
        """
        parts = [] if isinstance(batches, Columns) else list(batches)
        if not parts or not all(isinstance(part, cls) for part in parts):
            names = [type(part).__name__ for part in parts]
            raise ValueError(f"batches must be a list of one or more {cls.__name__}, got {names}")
        if any(is_tensor(value) for part in parts for value in vars(part).values()):
            raise TypeError("batches hold tensors; concatenate them first, then call to_torch")
        shapes = list(map(cls._shape, parts))
        fields: dict[str, Any] = {each.name: None for each in dataclasses.fields(cls)}
        for name in [*fields, "lineage"]:
            values = [getattr(part, name) for part in parts]
            if name in SPARSE and any(value is not None for value in values):
                flats = [flatten(name, tree or {}, shape) for tree, shape in zip(values, shapes, strict=True)]
                fields[name] = nest(joined(flats, shapes))
            elif all(value is not None for value in values):
                fields[name] = _join(name, values, shapes[0][0])
        batch, origins = cls(**fields), {each for part in parts if (each := getattr(part, "origins", None))}
        batch.origins = frozenset().union(*origins)
        batch.extent = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        if len(origins) > 1 and fields.get("id") is not None:
            given = [(getattr(part, "origins", None), np.array(vars(part)["id"], np.int64).ravel()) for part in parts]
            _joins.append((batch.origins, np.concatenate([ids for _, ids in given]), given))
        return batch


def require_own(ids: np.ndarray, origins: frozenset[int]) -> None:
    """Refuse the ids of a join with another buffer's batch: all in any order, or a slice. Their values tell."""
    for sources, every, parts in _joins.copy() if _joins else ():
        if not origins < sources:
            continue
        whole = len(ids) == len(every) and np.array_equal(np.sort(ids), np.sort(every))
        sliced = len(ids) >= _TELLING and ids.tobytes() in every.tobytes()
        if whole or (sliced and not any(ids.tobytes() in part.tobytes() for own, part in parts if own == origins)):
            raise ValueError(
                "ids are those of a Batch.concatenate of several buffers' batches, so some are not this buffer's and "
                "would change unrelated rows; give each buffer its own, or draw from a vecenv.Mix and update that"
            )


def narrowed(batch: T, fields: Fields) -> T:
    """The same batch, with None for all that is not among `fields`."""
    batch.extent = batch._shape()  # noqa: SLF001
    for name, value in vars(batch).items():
        setattr(batch, name, pruned(value, fields[name]) if name in fields else None)
    return batch


@dataclass(eq=False)
class Batch(Columns):
    """Transitions, one per row, or sequences of them, shaped `[batch, time, ...]`. The arrays are the holder's own.

    A one-step or n-step target is always `reward + discount * V(next_obs)`. `info` goes with `obs`, and `next_info`
    with `next_obs`. `reward`, `advantage` and `value_target` end in the axes of the buffer's `reward_space`.

    Only sequences have `step_id`, `mask`, `learn_mask` and `first`, only rollouts have `advantage` and `value_target`,
    only draws with hindsight have `relabelled`, and only a `Mix`'s have `source`. Each step's `version` and `priority`
    come when `fields=` names them. To build a batch for `extend`, give the first six fields.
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
    relabelled: Any = None
    version: Any = None
    priority: Any = None
    source: Any = None
    lineage: InitVar[Any] = None


del Batch.lineage  # the argument's default, which would hide the property


@dataclass(eq=False)
class Timesteps(Columns):
    """Runs of observations shaped `[batch, time, ...]`, each with the reward that led to it and the action from it.

    An episode's `first` entry has no reward. Its `last` is the final observation, which has no action or extras, and
    -1 for `step_id`; it is `terminal` unless the episode was only truncated. `id` and `weight` are of the first entry.
    """

    obs: Any
    action: Any
    reward: Any
    first: Any
    last: Any
    terminal: Any
    step_id: Any
    env_id: Any
    id: Any
    weight: Any
    info: dict[Any, Any]
    extras: dict[Any, Any]
    version: Any = None
    priority: Any = None
    source: Any = None


def _checked_index(index: Any, axes: int) -> tuple[Any, ...]:
    """One index for the rows, and for sequences perhaps one for time."""
    parts = index if type(index) is tuple else (index,)
    if not 0 < len(parts) <= axes or any(
        part is None or part is ... or isinstance(part, (str, bool)) for part in parts
    ):
        what = "rows" if axes == 1 else "rows and time"
        raise TypeError(
            f"a batch takes a slice, a mask or indices for its {what}, got {index!r}; for a field by name, use "
            "batch.as_dict()"
        )
    parts = tuple(
        np.array(part, None if part else np.int64) if isinstance(part, (list, range)) else part for part in parts
    )
    if len(parts) == 1 and getattr(parts[0], "ndim", 0) == axes == 2 and "bool" in str(parts[0].dtype):
        return tuple(to_numpy(parts[0]).nonzero())
    return parts


def _picked_items(items: Sequence[Any], index: tuple[Any, ...], axes: int) -> Any:
    column = object_array(items if axes == 1 else [item for row in items for item in row])
    if axes == 2:
        column = column.reshape(len(items), len(column) // max(len(items), 1))
    places = np.arange(column.size).reshape(column.shape)[index]
    return _items(column[index]) if np.ndim(places) else column[index]


def _is_text_or_objects(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "OSUmM"


def nested(layout: Layout, columns: list[Any]) -> Any:
    """Columns in their space's nesting."""
    if not layout.fixed:
        return layout.unflatten(
            [each if each is None or not each.dtype.hasobject else _items(each) for each in columns]
        )
    return layout.unflatten(columns) if layout.nested else columns[0]


def _items(column: np.ndarray) -> Items:
    return Items(column if column.ndim == 1 else map(tuple, column))


def _join(name: str, parts: Sequence[Any], rows: int) -> Any:
    """`rows` is the length of the first part."""
    try:
        return map_nest(_join_leaves, *parts, is_leaf=lambda part: _holds_items(part, rows))
    except ValueError as error:
        raise ValueError(f"the batches' {name} {error}") from None


def _join_leaves(*leaves: Any) -> Any:
    if isinstance(leaves[0], tuple) or any(isinstance(leaf, Items) for leaf in leaves):
        return Items(item for leaf in leaves for item in leaf)
    if any(isinstance(leaf, (Mapping, tuple)) for leaf in leaves):
        raise ValueError("are nested differently: not all are arrays")
    if len({np.shape(leaf)[1:] for leaf in leaves}) > 1:
        raise ValueError(f"differ past the first axis: shapes {[np.shape(leaf) for leaf in leaves]}")
    return np.concatenate(leaves)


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
    return (isinstance(part, list) or getattr(part, "ndim", 0) > 0) and len(part) == rows
