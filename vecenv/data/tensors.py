"""Other libraries' tensors as NumPy arrays, without importing those libraries."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

_PLAIN = {bool, int, float, str, type(None)}
_FOREIGN = 2  # `dtype.isbuiltin` of a dtype that another library has added to NumPy


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def to_numpy(value: Any) -> Any:
    """A torch or JAX tensor as an array, from any device and without its gradient; anything else as it is.

    A dtype that NumPy lacks, such as bfloat16, is widened to one that holds it exactly. Lists and tuples are converted
    item by item.
    """
    kind = type(value)
    if kind is np.ndarray or isinstance(value, (np.ndarray, np.generic)):
        return value if value.dtype.isbuiltin != _FOREIGN else _widened(value)
    if kind is list or kind is tuple:
        if _PLAIN.issuperset(map(type, value)):
            return value
        items = kind(map(to_numpy, value))
        return value if all(map(operator.is_, items, value)) else items
    if is_tensor(value):
        tensor = value.detach().cpu()
        narrow = str(tensor.dtype).startswith(("torch.bfloat16", "torch.float8"))
        return (tensor.float() if narrow else tensor).numpy(force=True)
    if hasattr(kind, "__array__") and hasattr(value, "dtype"):
        return to_numpy(np.asarray(value))
    return value


def _widened(value: Any) -> Any:
    """JAX's narrow numbers are those of ml_dtypes: bfloat16, float8_e4m3fn, int4 and the like."""
    if value.dtype.type.__module__ != "ml_dtypes":
        return value
    name = value.dtype.name
    return value.astype(np.int8 if "int" in name else np.complex64 if "complex" in name else np.float32)
