"""Converting, copying and comparing the values that users hand to a buffer, and warning about them."""

from __future__ import annotations

import copy
import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import cloudpickle
import numpy as np

from vecenv.data.layout import object_array
from vecenv.data.tensors import to_numpy

_IMMUTABLE = (str, bytes, int, float, bool, type(None))


def warn(message: str) -> None:
    """Warn at the line that called into this package, however deep the call is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("vecenv.buffers."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def per_row(name: str, value: Any, rows: int, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Float64s of `shape` for each row. A single number may also come as a network's (rows, 1)."""
    array = np.asarray(to_numpy(value))
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must be numbers, got dtype {array.dtype}")
    if array.shape != (rows, *shape):
        if shape:
            raise ValueError(
                f"{name} must have the reward's shape {shape} for each of the {rows} rows, got shape {array.shape}"
            )
        if array.shape != (rows, 1) and (array.shape, rows) != ((), 1):
            raise ValueError(f"{name} must have one number for each of the {rows} rows, got shape {array.shape}")
        array = array.reshape(rows)
    return np.ascontiguousarray(array, dtype=np.float64)


def spread(flags: np.ndarray, over: np.ndarray) -> np.ndarray:
    """`flags`, with axes of length 1 added at the end, so that it broadcasts from the left against `over`."""
    return flags.reshape(flags.shape + (1,) * (over.ndim - flags.ndim))


def extremes(array: np.ndarray) -> tuple[Any, Any]:
    """The smallest and largest of some numbers, or NaN. On a batch this is several times quicker than min and max."""
    return array.item(array.argmin()), array.item(array.argmax())


def id_array(ids: Any, copy: bool = True) -> np.ndarray:
    array = np.asarray(to_numpy(ids))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"ids must be a list of integers, such as batch.id, got {array.dtype} of shape {array.shape}")
    return array.astype(np.int64, copy=copy)


def detached(column: np.ndarray) -> np.ndarray:
    """An object column whose items share nothing mutable with the original's; any other column as it is."""
    if not column.dtype.hasobject:
        return column
    items = [item if type(item) in _IMMUTABLE else copy.deepcopy(item) for item in column.flat]
    return object_array(items).reshape(column.shape)


def blank(column: np.ndarray, where: Any) -> None:
    column[where] = None if column.dtype.hasobject else 0


def equal_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Which rows are the same byte for byte: NaN equals itself, and 0.0 differs from -0.0."""
    if left.dtype.hasobject:
        return np.fromiter(map(_identical, left, right), bool, len(left))
    if left.nbytes <= 16384 and left.tobytes() == right.tobytes():
        return np.ones(len(left), bool)
    return np.asarray((_words(left) == _words(right)).all(axis=1))


def _words(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    if rows.strides[1] != rows.itemsize:
        rows = rows.copy()
    return rows.view(np.uint8 if rows.shape[1] * rows.itemsize % 8 else np.uint64)


def _identical(left: Any, right: Any) -> bool:
    if isinstance(left, (np.ndarray, np.generic)) or isinstance(right, (np.ndarray, np.generic)):
        if not all(isinstance(side, (np.ndarray, np.generic, *_IMMUTABLE)) for side in (left, right)):
            return False
        left, right = np.asarray(left), np.asarray(right)
        alike = left.shape == right.shape and left.dtype == right.dtype
        return bool(alike and equal_rows(left.ravel(), right.ravel()).all())
    if type(left) is not type(right):
        return False
    if isinstance(left, (tuple, list)):
        return len(left) == len(right) and all(map(_identical, left, right))
    if isinstance(left, Mapping):
        return left.keys() == right.keys() and all(_identical(item, right[key]) for key, item in left.items())
    if isinstance(left, (str, bytes, int, set, frozenset)):
        return bool(left == right)
    # A class's own == may be missing, or may ignore part of what it holds.
    return bool(cloudpickle.dumps(copy.deepcopy(left)) == cloudpickle.dumps(copy.deepcopy(right)))
