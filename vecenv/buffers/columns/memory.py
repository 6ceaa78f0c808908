"""Large zeroed arrays whose pages cost nothing until written, and go back to the system when dropped."""

from __future__ import annotations

import functools
import math
import mmap
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from vecenv import system

_HUGE_PAGE = 2 << 20
CHUNK_BYTES = 4 << 20  # the most that a pass over a whole buffer holds at a time
_CACHED_BYTES = 1 << 18  # temporaries up to this size stay in the cache and cost little


class Block:
    """An array that can gain rows. On Linux a large one is remapped, so growing needs no second copy."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.row_bytes = math.prod(shape) * self.dtype.itemsize
        self._rows = rows
        self._map, self.array = self._allocate(rows)

    @functools.cached_property
    def array(self) -> np.ndarray:
        """It is made anew after `grow` has dropped it, wherever an interrupt landed there."""
        return self._view(cast(mmap.mmap, self._map), self._rows)

    def grow(self, rows: int) -> None:
        if rows <= self._rows:
            return
        if self._map is not None:
            vars(self).pop("array", None)  # a mapping cannot move while an array points into it
            if system.grow_pages(self._map, self._map_bytes(rows)):
                self._rows = rows
                return
        mapping, array = self._allocate(rows)
        array[: self._rows] = self.array
        assign_together(self, array=array, _map=mapping, _rows=rows)

    def _allocate(self, rows: int) -> tuple[mmap.mmap | None, np.ndarray]:
        if self.dtype.hasobject:
            return None, np.empty((rows, *self.shape), self.dtype)
        if rows * self.row_bytes < _HUGE_PAGE // 8:
            return None, np.zeros((rows, *self.shape), self.dtype)
        try:
            mapping = system.private_pages(self._map_bytes(rows))
        except OSError as error:
            raise MemoryError(f"cannot reserve {rows * self.row_bytes} bytes for a buffer: {error}") from error
        return mapping, self._view(mapping, rows)

    def _map_bytes(self, rows: int) -> int:
        size = rows * self.row_bytes
        return size if size < 4 * _HUGE_PAGE else -(-size // _HUGE_PAGE) * _HUGE_PAGE

    def _view(self, mapping: mmap.mmap, rows: int) -> np.ndarray:
        return np.frombuffer(mapping, self.dtype, rows * math.prod(self.shape)).reshape(rows, *self.shape)


def zeros(rows: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros, or None for dtype object."""
    return Block(rows, shape, dtype).array


def extended(array: np.ndarray, rows: int) -> np.ndarray:
    longer = zeros(max(rows, len(array)), array.shape[1:], array.dtype)
    longer[: len(array)] = array
    return longer


def assign_together(target: object, **attributes: Any) -> None:
    """Set several attributes in one call, which an interrupt cannot split."""
    vars(target).update(attributes)


def pieces(count: int, column: np.ndarray) -> list[slice]:
    """Slices of `count` rows, each so few rows of `column` that a copy of them stays in the cache."""
    step = max(1, _CACHED_BYTES * len(column) // max(column.nbytes, 1))
    return [slice(low, low + step) for low in range(0, count, step)]


def spans(start: int, stop: int, row_bytes: int = 64) -> Iterator[tuple[int, int]]:
    """Cut a range of rows into pieces of about `CHUNK_BYTES`."""
    step = max(1, CHUNK_BYTES // max(row_bytes, 8))
    for low in range(start, stop, step):
        yield low, min(low + step, stop)
