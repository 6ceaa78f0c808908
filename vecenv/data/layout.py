"""A space as a flat list of leaves.

Other code takes nested spaces apart and rebuilds them only through this module. The exception is the checkpoint's
codec, which writes down a space of any kind, with what is inside its leaves.

A *value* is one env's observation or action. A *batch* is Gymnasium's form for several: the space's nesting, with an
array for each fixed-size leaf and a tuple of items for each other leaf. *Columns* are a batch as a flat list of
arrays, one for each leaf, where a leaf of no fixed size has dtype object.
"""

from __future__ import annotations

import contextvars
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.errors import SpaceMismatch, name_envs

# Gymnasium copies and pickles spaces recursively; this depth stays well inside Python's recursion limit.
MAX_DEPTH = 64

_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_OBJECT = np.dtype(object)


class Misfit(Exception):
    """A value does not fit its leaf. Whoever knows the env and the phase raises `named(...)` instead."""

    def __init__(self, path: tuple[Any, ...], expected: str, found: str, row: int | None = None) -> None:
        where = f" at {path_name(path)!r}" if path else ""
        super().__init__(f"does not fit its space{where}: expected {expected}, found {found}")
        self.row = row  # of the batch, where one row is at fault

    def named(self, what: str, env_ids: Iterable[int], phase: str) -> SpaceMismatch:
        ids = list(env_ids)
        if self.row is not None and self.row < len(ids):
            ids = [ids[self.row]]
        who = f"{name_envs(ids)}, " if ids else ""
        return SpaceMismatch(f"{who}in {phase}: the {what} {self}", ids, phase)


@dataclass(frozen=True, eq=False)
class Leaf:
    path: tuple[Any, ...]
    space: spaces.Space[Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fixed: bool  # False for Text, Sequence, Graph, OneOf and custom spaces: shape () and dtype object

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def conform(self, value: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """`value` as an array of shape `rows + self.shape` and this leaf's dtype; it is copied only to convert it.

        Floats may be rounded and integers may change width. Any other change of value is a `Misfit`.
        """
        shape = rows + self.shape
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise Misfit(self.path, f"an array of shape {shape}", f"{_describe(value)} ({error})") from None
        if array.shape != shape:
            found = f"shape {array.shape}" if array.dtype.kind in "biuf" else _describe(value)
            raise Misfit(self.path, f"shape {shape}", found)
        if array.dtype == self.dtype:
            return array
        if self.dtype.kind in "iu" and array.dtype.kind in "fO" and not isinstance(value, np.ndarray):
            # NumPy makes floats of a list that mixes small integers with ones past int64.
            exact = np.array(value, dtype=object)
            if all(isinstance(item, (int, np.integer)) for item in exact.flat):
                return self._as_integers(exact)
        if array.dtype.kind not in ("biuf" if self.dtype.kind == "f" else "biu") and array.size:
            raise Misfit(self.path, f"dtype {self.dtype}", f"dtype {array.dtype} ({_describe(array.ravel()[0])})")
        if self.dtype.kind != "f":
            return self._as_integers(array)
        try:
            # NumPy keeps its error mode in the context. In a copy of that, no interrupt can leave the user's changed.
            return contextvars.copy_context().run(_narrowed, array, self.dtype)
        except FloatingPointError:
            largest = np.abs(array[np.isfinite(array)]).max()
            raise Misfit(self.path, f"values that fit {self.dtype}", f"one of size {largest}") from None

    def _as_integers(self, array: np.ndarray) -> np.ndarray:
        if array.size and not np.can_cast(array.dtype, self.dtype):
            low, high = (0, 1) if self.dtype.kind == "b" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
            for extreme in (int(array.min()), int(array.max())):
                if not low <= extreme <= high:
                    raise Misfit(self.path, f"integers that fit {self.dtype} ({low} to {high})", str(extreme))
        return array.astype(self.dtype)

    def column(self, batch: Any, rows: int) -> np.ndarray:
        """This leaf's part of a batch as a checked array, which may share memory with `batch`."""
        if self.fixed:
            return self.conform(batch, (rows,))
        if not isinstance(batch, (tuple, list, np.ndarray)) or len(batch) != rows:
            raise Misfit(self.path, f"a tuple of {rows} items", _describe(batch))
        return object_array(batch)


class Layout:
    """The leaves of a space, in the space's own order, and the conversions between its nested and flat forms."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        if not isinstance(space, spaces.Space):
            raise TypeError(f"expected a gymnasium.Space, got {space!r}")
        self.space = space
        self.leaves: list[Leaf] = []
        self._tree = self._grow(space, ())
        self.nested = not isinstance(self._tree, int)
        self.fixed = all(leaf.fixed for leaf in self.leaves)
        self.nbytes = sum(leaf.nbytes for leaf in self.leaves if leaf.fixed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.space,)

    def _grow(self, space: spaces.Space[Any], path: tuple[Any, ...]) -> Any:
        """The space's nesting as dicts and tuples, with each leaf's index in its place."""
        if len(path) > MAX_DEPTH:
            raise ValueError(f"the space is nested deeper than the limit of {MAX_DEPTH} levels; flatten part of it")
        if isinstance(space, spaces.Dict):
            return {key: self._grow(part, (*path, key)) for key, part in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._grow(part, (*path, i)) for i, part in enumerate(space.spaces))
        if isinstance(space, _FIXED):
            dtype = np.dtype(np.dtype(space.dtype).str)  # NumPy's own instance, not an unpickled copy: `is` finds it
            self.leaves.append(Leaf(path, space, tuple(map(int, space.shape or ())), dtype, True))
        else:
            self.leaves.append(Leaf(path, space, (), _OBJECT, False))
        return len(self.leaves) - 1

    def rebuilt(
        self,
        leaves: Sequence[spaces.Space[Any]] | None = None,
        *,
        rename: Callable[[Any], Any] = lambda key: key,
        order: Any = None,
    ) -> spaces.Space[Any]:
        """A space of this nesting, with other `leaves`, other keys, or its keys in another order.

        `order` is any value of this nesting: its dicts give the order of the keys, before they are renamed.
        """
        parts = [leaf.space for leaf in self.leaves] if leaves is None else leaves

        def build(tree: Any, like: Any) -> spaces.Space[Any]:
            if type(tree) is dict:  # as pairs, since Gymnasium sorts a dict
                return spaces.Dict([(rename(key), build(tree[key], like[key])) for key in like])
            return spaces.Tuple(map(build, tree, like)) if type(tree) is tuple else parts[int(tree)]

        return build(self._tree, self._tree if order is None else order)

    def flatten(self, value: Any) -> list[Any]:
        """The parts of a value or batch, one for each leaf. Keys match by name; keys outside the space are left."""
        if not self.nested:
            return [value]
        parts: list[Any] = []
        _flatten(self._tree, value, (), parts)
        return parts

    def unflatten(self, parts: Sequence[Any]) -> Any:
        return _unflatten(self._tree, parts) if self.nested else parts[0]

    def columns(self, batch: Any, rows: int) -> list[np.ndarray]:
        """A batch of `rows` values as checked columns, which may share memory with it."""
        return [leaf.column(part, rows) for leaf, part in zip(self.leaves, self.flatten(batch), strict=True)]

    def batch(self, columns: Sequence[np.ndarray]) -> Any:
        if self.fixed:
            return self.unflatten(columns)
        return self.unflatten([c if leaf.fixed else tuple(c) for leaf, c in zip(self.leaves, columns, strict=True)])

    def empty(self, rows: int) -> list[np.ndarray]:
        """Columns of zeros, or of None for a leaf of no fixed size."""
        return [(np.zeros if leaf.fixed else np.empty)((rows, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def stack(self, values: Sequence[Any]) -> Any:
        """A new batch of the given values."""
        columns = self.empty(len(values))
        write = self.writer(columns)
        for row, value in enumerate(values):
            write(row, value)
        return self.batch(columns)

    def take(self, batch: Any, rows: np.ndarray | slice) -> Any:
        """Some rows of a batch: views for a slice, copies for an array of indices."""
        if not self.nested and type(batch) is np.ndarray:
            # For rows of a few numbers, `take` is several times as quick.
            return (
                batch.take(rows, 0)
                if type(rows) is np.ndarray and rows.dtype.kind == "i" and batch.flags.c_contiguous
                else batch[rows]
            )
        parts = zip(self.leaves, self.flatten(batch), strict=True)
        return self.batch([(np.asarray(part) if leaf.fixed else object_array(part))[rows] for leaf, part in parts])

    def values(self, parts: Sequence[Iterable[Any]], rows: int) -> Iterator[Any]:
        """Each row of flat `parts` as a nested value."""
        if not self.nested:
            return iter(parts[0])
        return map(self.unflatten, zip(*parts, strict=True) if parts else [()] * rows)

    def writer(self, columns: Sequence[np.ndarray]) -> Callable[[int, Any], None]:
        """`write(row, value)`, which checks one value and copies it into a row of `columns`.

        An item of no fixed size is stored by reference.
        """
        writes = [_leaf_writer(leaf, column) for leaf, column in zip(self.leaves, columns, strict=True)]
        if not self.nested:
            return writes[0]
        flatten = self.flatten

        def write(row: int, value: Any) -> None:
            for write_leaf, part in zip(writes, flatten(value), strict=True):
                write_leaf(row, part)

        return write


def path_name(path: Iterable[Any]) -> str:
    return "/".join(map(str, path))


def object_array(items: Sequence[Any] | np.ndarray) -> np.ndarray:
    """A one-dimensional object array of `items`, even where they are sequences themselves."""
    return np.fromiter(items, dtype=object, count=len(items))


def exact_dtype(arrays: Iterable[np.ndarray]) -> np.dtype[Any] | None:
    """The narrowest dtype of numbers that holds every value of these arrays unchanged, or None if there is none."""
    arrays = list(arrays)
    if any(array.dtype.kind not in "biufc" for array in arrays):
        return None
    widest = np.result_type(*sorted({array.dtype for array in arrays}, key=str))  # the order can change the result
    if widest.kind in "fc":
        # NumPy takes float64 to hold any integer, but it is exact only up to 2**53.
        integers = (array for array in arrays if array.dtype.kind in "iu" and array.itemsize == 8 and array.size)
        if any(max(-int(array.min()), int(array.max())) > 2**53 for array in integers):
            return None
    return widest


def _narrowed(array: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    with np.errstate(over="raise", under="ignore"):
        return array.astype(dtype)


def _leaf_writer(leaf: Leaf, column: np.ndarray) -> Callable[[int, Any], None]:
    if not leaf.fixed:
        return column.__setitem__
    shape, dtype, conform, ndarray = leaf.shape, leaf.dtype, leaf.conform, np.ndarray

    def write_array(row: int, value: Any) -> None:
        if type(value) is ndarray and value.shape == shape and (value.dtype is dtype or value.dtype == dtype):
            column[row] = value
        else:
            column[row] = conform(value)

    def write_scalar(row: int, value: Any) -> None:
        kind = type(value)
        column[row] = value if kind is dtype.type or (kind is int and 0 <= value <= largest) else conform(value)

    largest = int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1
    return write_array if shape else write_scalar


def _flatten(tree: Any, value: Any, path: tuple[Any, ...], parts: list[Any]) -> None:
    if type(tree) is dict:
        if type(value) is not dict and not isinstance(value, Mapping):
            raise Misfit(path, f"a dict with keys {list(tree)}", _describe(value))
        for key, branch in tree.items():
            if key not in value:
                raise Misfit((*path, key), f"the key {key!r}", f"it missing among {list(value)}")
            if type(branch) is int:
                parts.append(value[key])
            else:
                _flatten(branch, value[key], (*path, key), parts)
        return
    sized = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if not sized or len(value) != len(tree):
        raise Misfit(path, f"a tuple of {len(tree)}", _describe(value))
    for i, branch in enumerate(tree):
        if type(branch) is int:
            parts.append(value[i])
        else:
            _flatten(branch, value[i], (*path, i), parts)


def _unflatten(tree: Any, parts: Sequence[Any]) -> Any:
    if type(tree) is dict:
        return {key: parts[b] if type(b) is int else _unflatten(b, parts) for key, b in tree.items()}
    return tuple([parts[b] if type(b) is int else _unflatten(b, parts) for b in tree])


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    if isinstance(value, np.generic):
        return reprlib.repr(value.item())
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    return f"{type(value).__name__} {reprlib.repr(value)}"
