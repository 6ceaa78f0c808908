"""Stored infos and extras: columns that appear when their key first does, and go when it is long gone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from vecenv.buffers.columns.flat import Flat, Key, Listed, sliced, unified
from vecenv.buffers.columns.memory import Block, pieces, zeros
from vecenv.buffers.columns.values import blank, detached
from vecenv.data.layout import path_name

_KEPT = 64  # columns; up to this many, a key that is only rare stays in every batch
_ABSENT: Any = None, False
_WIDE = 32  # bytes; a narrower value would gain too little from being packed


class Packed:
    """Stands in for a column that only some rows have, and takes memory only for those that its `mask` has."""

    def __init__(self, like: np.ndarray, mask: np.ndarray) -> None:
        self.shape, self.dtype, self._mask = (len(mask), *like.shape[1:]), like.dtype, mask
        self._values, self._places = Block(1, like.shape[1:], like.dtype), zeros(len(mask), (), np.int64)
        self._free = np.empty(0, np.int64)

    @property
    def nbytes(self) -> int:
        return self._values.array.nbytes + self._places.nbytes

    def take(self, slots: np.ndarray, axis: int) -> np.ndarray:
        return self._values.array.take(self._places.take(slots), axis)

    def __getitem__(self, where: Any) -> np.ndarray:
        return self._values.array.take(self._places[where], 0)

    def __setitem__(self, where: Any, values: np.ndarray) -> None:
        """The mask is written first."""
        given = self._mask[where]
        if (count := int(np.count_nonzero(given))) > len(self._free):
            self._sweep(count)
        places = np.zeros(len(given), np.int64)
        places[given], self._free = self._free[:count], self._free[count:]
        self._values.array[places[given]] = values[given]
        self._places[where] = places

    def _sweep(self, count: int) -> None:
        """It leaves enough free that the next pass over all rows is far off."""
        used = np.unique(np.append(self._places[self._mask], 0))  # 0 stands for no value
        self._values.grow(len(used) + count + len(used) // 8 + len(self._mask) // 512)
        free = np.ones(len(self._values.array), bool)
        free[used] = False
        self._free = free.nonzero()[0]


def column_for(like: np.ndarray, mask: np.ndarray, gaps: bool) -> np.ndarray:
    """An empty column for values like these."""
    if gaps and _is_wide(like):
        return cast(np.ndarray, Packed(like, mask))
    return zeros(len(mask), like.shape[1:], like.dtype)


def _is_wide(values: np.ndarray) -> bool:
    return math.prod(values.shape[1:]) * values.dtype.itemsize >= _WIDE


class SparseColumns:
    """A table of `size` rows. What lies under a false mask is left over from older rows, and is blanked on reading."""

    def __init__(self, size: int, packs: bool = False) -> None:
        """One that `packs` makes a wide column `Packed` once a row lacks it."""
        self.size, self._packs = size, packs
        self.columns: Flat = {}
        self.listed: set[Key] = set()  # the columns that have been given as `Listed`
        self._dense: set[Key] = set()  # the wide columns that are still to be packed
        self._prune_at = _KEPT

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes + mask.nbytes for values, mask in self.columns.values())

    def require_shapes(self, name: str, flat: Flat) -> None:
        for key, (values, _) in flat.items():
            held = self.columns.get(key, (values,))[0]
            if held.shape[1:] == values.shape[1:]:
                continue
            if not (held.dtype.hasobject or values.dtype.hasobject or isinstance(values, Listed)):
                raise ValueError(
                    f"{name}[{path_name(key[0])!r}] has shape {values.shape[1:]} in each row, but earlier rows have "
                    f"{held.shape[1:]}; keep the shape, or give a list with an item for each row, which may vary"
                )

    def admit(self, flat: Flat, in_use: Callable[[], list[slice]] = lambda: [slice(None)]) -> Flat:
        """Add or widen columns to hold `flat`, and return it in the form that `write` takes."""
        if len(self.columns) > self._prune_at:
            self._prune(flat, in_use())
        fitted = flat
        for key, (values, mask) in flat.items():
            if isinstance(values, Listed):
                self.listed.add(key)
            if key not in self.columns:
                self.adopt(key, zeros(self.size, values.shape[1:], values.dtype), zeros(self.size, (), bool))
            held, present = self.columns[key]
            if held.dtype != values.dtype or held.shape[1:] != values.shape[1:]:
                held, values = unified([(held[:], present), (values, mask)])
                self.adopt(key, held, present)
                fitted = {**fitted, key: (values, mask)}
        return fitted

    def adopt(self, key: Key, values: np.ndarray, mask: np.ndarray) -> None:
        self._dense.discard(key)
        self.columns[key] = values, mask
        if self._packs and isinstance(values, np.ndarray) and _is_wide(values):
            self._dense.add(key)

    def _prune(self, coming: Flat, in_use: list[slice]) -> None:
        for key, (_, mask) in reversed(list(self.columns.items())):  # a dict's keys go before the dict does
            if key not in coming and not any(mask[part].any() for part in in_use):
                del self.columns[key]
                self.listed.discard(key)
        self._prune_at = max(_KEPT, 2 * len(self.columns))

    def write(self, where: slice | np.ndarray, flat: Flat) -> None:
        for key, (values, mask) in self.columns.items():
            given, present = flat.get(key, _ABSENT)
            if key in self._dense and (given is None or b"\0" in present.tobytes()):
                values = self._pack(key)
            mask[where] = present
            if given is not None:
                values[where] = given

    def _pack(self, key: Key) -> np.ndarray:
        values, mask = self.columns[key]
        packed, slots = column_for(values, mask, True), mask.nonzero()[0]
        for part in pieces(len(slots), values):
            packed[slots[part]] = values[slots[part]]
        self.adopt(key, packed, mask)
        return packed

    def update(self, slots: np.ndarray, flat: Flat) -> None:
        """Overwrite the keys of an admitted `flat`, where its masks say so. The rows keep their other keys."""
        for (path, is_dict), (values, mask) in flat.items():
            (held, present), where = self.columns[path, is_dict], slots[mask]
            present[where], held[where] = True, values[mask]
            for (other, other_is_dict), (_, outdated) in self.columns.items():
                # A value takes the place of a dict with all that is in it, and a dict that of a value.
                if (other == path and other_is_dict != is_dict) or (not is_dict and _is_under(other, path)):
                    outdated[where] = False

    def view(self, where: slice | np.ndarray) -> Flat:
        """Rows to pass on to another table, as they lie."""
        return sliced(self.columns, where)

    def read(self, slots: np.ndarray) -> Flat:
        return {key: self.read_column(key, slots) for key in self.columns}

    def read_column(
        self, key: Key, slots: np.ndarray, valid: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        values, mask = (array.take(slots, 0) for array in self.columns[key])
        if valid is not None:
            mask &= valid
        if not mask.all():
            blank(values, ~mask)
        return detached(values), mask

    def moved(self, size: int, old: np.ndarray, new: np.ndarray) -> SparseColumns:
        table = SparseColumns(size, self._packs)
        table.listed = self.listed.copy()
        table.write(new, table.admit(self.view(old)))
        return table


def _is_under(path: tuple[Any, ...], branch: tuple[Any, ...]) -> bool:
    return len(path) > len(branch) and path[: len(branch)] == branch


class Tables(NamedTuple):
    info: SparseColumns
    next_info: SparseColumns
    extras: SparseColumns
