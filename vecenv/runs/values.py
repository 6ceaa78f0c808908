"""Values as JSON, with the bytes of their arrays and tensors kept beside it, so that those are never held twice.

This adds tags to those of `vecenv.data.codec`, which gets every other value. They are part of the saved format.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from vecenv.arguments import require
from vecenv.buffers.checkpoint.containers import Array, Source, read_whole
from vecenv.buffers.columns.memory import spans
from vecenv.data import codec

_BYTE = np.dtype(np.uint8)
_SPARSE = ("torch.sparse_coo", "torch.sparse_csr", "torch.sparse_csc")


class Encoder:
    """The arrays must not change between `encode` and the end of `arrays`."""

    def __init__(self) -> None:
        self._held: list[Any] = []

    def encode(self, value: Any) -> Any:
        return codec.encode(value, self._special)

    def _special(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.dtype.type.__module__ == "ml_dtypes":
            return {"narrow": self._hold(value, value.dtype.name)}
        if kind is np.ndarray and value.dtype.kind in "biufc":
            return {"numpy": self._hold(value, value.dtype.str)}
        if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                return {"jax_key": self.encode([jax.random.key_data(value), str(jax.random.key_impl(value))])}
            return {"jax": self.encode(np.asarray(value))}
        if (torch := sys.modules.get("torch")) and kind in (torch.Tensor, torch.nn.Parameter):
            return self._tensor(value.detach())
        if hasattr(value, "load_state_dict") and not isinstance(value, type):
            raise TypeError(f"it holds a {kind.__name__}, which has a state of its own. Give that as a named part")
        return None

    def arrays(self) -> Iterator[Array]:
        for number, value in enumerate(self._held):
            yield Array(f"run/values/{number}", (value.nbytes,), _BYTE, _pieces(value))

    def _tensor(self, tensor: Any) -> Any:
        if (layout := str(tensor.layout)) in _SPARSE:
            entries = tensor.to_sparse_coo().coalesce()
            return {"sparse": self.encode([entries.indices(), entries.values(), list(tensor.shape), layout])}
        if layout != "torch.strided" or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            return None
        return {"torch": self._hold(tensor, str(tensor.dtype).removeprefix("torch."))}

    def _hold(self, value: Any, dtype: str) -> list[Any]:
        self._held.append(value)
        return [len(self._held) - 1, dtype, list(value.shape)]


def _pieces(value: Any) -> Iterator[np.ndarray]:
    """The bytes of an array or of a tensor on any device, in C order."""
    flat = value.reshape(-1)
    for low, high in spans(0, len(flat), flat.itemsize):
        if isinstance(flat, np.ndarray):
            yield np.ascontiguousarray(flat[low:high]).view(_BYTE)
        else:
            piece = flat.new_empty(high - low, device="cpu").copy_(flat[low:high])
            yield piece.view(sys.modules["torch"].uint8).numpy()


def decode(data: Any, source: Source, allow_pickle: bool) -> Any:
    def read(number: int, dtype: Any, shape: list[int]) -> np.ndarray:
        return read_whole(source, f"run/values/{number}", (math.prod(shape) * dtype.itemsize,), _BYTE)

    def array(number: int, dtype: Any, shape: list[int]) -> np.ndarray:
        return read(number, dtype, shape).view(dtype).reshape(shape)

    def tensor(number: int, name: str, shape: list[int]) -> Any:
        torch = require("torch", "torch", "a run that holds tensors")
        raw = read(number, dtype := vars(torch)[name], shape)
        return torch.from_numpy(raw).view(dtype).reshape(shape) if raw.size else torch.empty(shape, dtype=dtype)

    builders: dict[str, Any] = {
        "numpy": lambda parts: array(parts[0], codec.plain_dtype(parts[1]), parts[2]),
        "narrow": lambda parts: array(parts[0], np.dtype(getattr(import_module("ml_dtypes"), parts[1])), parts[2]),
        "torch": lambda parts: tensor(*parts),
        "sparse": _sparse,
        "jax": lambda values: import_module("jax.numpy").asarray(values),
        "jax_key": lambda parts: import_module("jax.random").wrap_key_data(parts[0], impl=parts[1]),
    }
    return codec.decode(data, allow_pickle, builders)


def _sparse(parts: list[Any]) -> Any:
    import torch

    indices, values, shape, layout = parts
    entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    return entries.to_sparse(layout=vars(torch)[layout.removeprefix("torch.")])
