"""Values as JSON, with the bytes of their arrays and tensors kept beside it, so that those are never held twice.

This adds tags to those of `vecenv.data.codec`, which gets every other value. They are part of the saved format.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv.arguments import require
from vecenv.buffers.checkpoint.containers import Array, Source
from vecenv.buffers.columns.memory import spans
from vecenv.data import codec

_BYTE = np.dtype(np.uint8)
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
_SPARSE = ("torch.sparse_coo", "torch.sparse_csr", "torch.sparse_csc")


class Encoder:
    """The arrays must not change between `encode` and the end of `arrays`."""

    def __init__(self) -> None:
        self._held: list[Any] = []

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return [self.encode(item) for item in value]
        if kind is tuple:
            return {"tuple": self.encode(list(value))}
        if kind is deque:
            return {"deque": self.encode([list(value), value.maxlen])}
        if kind in (dict, Counter):
            return {kind.__name__: self._items(value)}
        if kind is OrderedDict:  # torch keeps its modules' versions in an attribute of it
            return {"ordered": [self._items(value), self._items(vars(value))]}
        if kind is np.random.Generator and type(value.bit_generator) in _BIT_GENERATORS.values():
            seeds = getattr(value.bit_generator, "seed_seq", None)
            return {"generator": self.encode([value.bit_generator.state, getattr(seeds, "state", None)])}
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
        return codec.encode(value)

    def arrays(self) -> Iterator[Array]:
        for number, value in enumerate(self._held):
            yield Array(f"run/values/{number}", (value.nbytes,), _BYTE, _pieces(value))

    def _items(self, mapping: Any) -> list[Any]:
        return [[self.encode(key), self.encode(item)] for key, item in mapping.items()]

    def _tensor(self, tensor: Any) -> Any:
        if (layout := str(tensor.layout)) in _SPARSE:
            entries = tensor.to_sparse_coo().coalesce()
            return {"sparse": self.encode([entries.indices(), entries.values(), list(tensor.shape), layout])}
        if layout != "torch.strided" or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            return codec.encode(tensor)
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


class Decoder:
    def __init__(self, source: Source, allow_pickle: bool) -> None:
        self._source, self._allow_pickle = source, allow_pickle

    def decode(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self.decode(item) for item in data]
        if not isinstance(data, dict):
            return data
        ((tag, content),) = data.items()
        builders: dict[str, Any] = {
            "tuple": tuple,
            "dict": dict,
            "Counter": lambda items: Counter(dict(items)),
            "deque": lambda parts: deque(*parts),
            "ordered": _ordered,
            "generator": _generator,
            "numpy": self._numpy,
            "narrow": self._narrow,
            "torch": self._torch,
            "sparse": _sparse,
            "jax": _jax_array,
            "jax_key": _jax_key,
        }
        if tag not in builders:
            return codec.decode(data, self._allow_pickle)
        return builders[tag](self.decode(content))

    def _numpy(self, parts: list[Any]) -> np.ndarray:
        number, name, shape = parts
        dtype = codec.plain_dtype(name)
        return self._bytes(number, shape, dtype.itemsize).view(dtype).reshape(shape)

    def _narrow(self, parts: list[Any]) -> np.ndarray:
        import ml_dtypes

        number, name, shape = parts
        dtype = np.dtype(getattr(ml_dtypes, name))
        return self._bytes(number, shape, dtype.itemsize).view(dtype).reshape(shape)

    def _torch(self, parts: list[Any]) -> Any:
        number, name, shape = parts
        torch = require("torch", "torch", "a run that holds tensors")
        dtype = vars(torch)[name]
        raw = self._bytes(number, shape, dtype.itemsize)
        return torch.from_numpy(raw).view(dtype).reshape(shape) if raw.size else torch.empty(shape, dtype=dtype)

    def _bytes(self, number: int, shape: list[int], itemsize: int) -> np.ndarray:
        name, size = f"run/values/{number}", math.prod(shape) * itemsize
        self._source.require(name, (size,), _BYTE)  # before any memory is taken for it
        raw = np.empty(size, _BYTE)
        for low, piece in self._source.read(name, (size,), _BYTE):
            raw[low : low + len(piece)] = piece
        return raw


def _ordered(parts: list[Any]) -> OrderedDict[Any, Any]:
    items, attributes = parts
    mapping = OrderedDict(items)
    vars(mapping).update(attributes)
    return mapping


def _generator(parts: list[Any]) -> np.random.Generator:
    state, seeds = parts
    bits = _BIT_GENERATORS[state["bit_generator"]](seeds and np.random.SeedSequence(**seeds))
    bits.state = state
    return np.random.Generator(bits)


def _sparse(parts: list[Any]) -> Any:
    import torch

    indices, values, shape, layout = parts
    entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    return entries.to_sparse(layout=vars(torch)[layout.removeprefix("torch.")])


def _jax_array(array: np.ndarray) -> Any:
    import jax

    return jax.numpy.asarray(array)


def _jax_key(parts: list[Any]) -> Any:
    import jax

    return jax.random.wrap_key_data(parts[0], impl=parts[1])
