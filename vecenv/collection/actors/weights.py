"""A policy's weights, from the learner to the actors.

Each set is copied once, into a slot of memory that all actors on the machine can read. A request names the set to act
with, and a slot is not written again while a request that names it is unanswered. So no actor can see a mix of two.
"""

from __future__ import annotations

import io
import math
import os
import pickle
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from vecenv import system
from vecenv.interrupts import new_lock
from vecenv.layout import path_name
from vecenv.tensors import is_tensor

_ALIGN = 64


class Shipped(NamedTuple):
    number: int
    skeleton: bytes  # a pickle of the nesting, which says where in the data each array is
    handle: Any  # of the shared slot, or None
    data: bytes | None  # where there is no handle; None as well for an actor that was sent this set before

    def loadable(self) -> bool:
        return self.handle is not None or self.data is not None

    def load(self) -> Any:
        """The weights, as copies that the policy may keep. Tensors come as tensors, on the CPU."""
        memory: Any = self.data
        if memory is None:
            file = system.open_shared(self.handle)
            try:
                memory = system.map_shared(file, os.fstat(file).st_size)
            finally:
                os.close(file)
        return _Unpickler(self.skeleton, np.frombuffer(memory, np.uint8)).load()


class _Slot:
    def __init__(self, size: int, shared: bool) -> None:
        self.handle: Any = None
        self.user: Any = lambda: None  # a weak reference to the set that is in it
        if not shared:
            self.memory = np.empty(size, np.uint8)
            return
        file = system.anonymous_file()
        weakref.finalize(self, os.close, file)
        system.reserve(file, size)
        self.memory, self.handle = np.frombuffer(system.map_shared(file, size), np.uint8), system.share_file(file)


class WeightSet:
    """Its slot is kept for as long as anything refers to it."""

    def __init__(self, number: int, skeleton: bytes, slot: _Slot, shapes: dict[str, Any], version: int | None) -> None:
        self.number, self.shapes, self.version = number, shapes, version
        self._skeleton, self._slot = skeleton, slot
        slot.user = weakref.ref(self)

    def shipped(self, known: bool = False) -> Shipped:
        """`known` says that the actor was sent this set before."""
        slot = self._slot
        data = None if known or slot.handle is not None else slot.memory.tobytes()
        return Shipped(self.number, self._skeleton, slot.handle, data)


class WeightStore:
    def __init__(self, shared: bool) -> None:
        self._shared, self._lock = shared, new_lock()
        self._slots: list[_Slot] = []
        self._count = 0
        self.newest: WeightSet | None = None  # set by the owner, once the set is accepted

    def write(self, weights: Any, version: int | None) -> WeightSet:
        shapes = dict(_shapes(weights, ()))
        if self.newest is not None and shapes != self.newest.shapes:
            raise ValueError(f"{_difference(self.newest.shapes, shapes)}. The actors keep the weights that they have")
        pickler = _Pickler()
        try:
            pickler.dump(weights)
        except Exception as error:
            raise TypeError(f"weights must be a nesting of arrays or tensors, which pickles ({error!r})") from error
        with self._lock:
            self._slots = [slot for slot in self._slots if slot.user() or len(slot.memory) >= pickler.size]
            slot = next((slot for slot in self._slots if not slot.user()), None)
            if slot is None:
                self._slots.append(slot := _Slot(pickler.size, self._shared))
            self._count += 1
            written = WeightSet(self._count, pickler.stream.getvalue(), slot, shapes, version)
        for offset, array in pickler.arrays:
            if is_tensor(array):
                _tensor_at(slot.memory[offset:], array.dtype, array.shape).copy_(array.detach())
            else:
                np.ndarray(array.shape, array.dtype, slot.memory, offset)[...] = array
        return written

    def release(self) -> None:
        self._slots, self.newest = [], None


def _shapes(tree: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _shapes(part, (*path, key))
    else:
        yield path_name(path), tuple(getattr(tree, "shape", ()))


def _difference(before: dict[str, Any], now: dict[str, Any]) -> str:
    name = next(name for name in [*before, *now] if before.get(name) != now.get(name))
    where = f"weights[{name!r}]" if name else "weights"
    if name not in before or name not in now:
        return f"{where} is {'missing, but was' if name in before else 'new: it was not'} in the first set_weights"
    return f"{where} has shape {now[name]}, but had shape {before[name]} in the first set_weights"


class _Pickler(cloudpickle.Pickler):
    """Leaves the arrays out, and gives each an offset."""

    def __init__(self) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream)
        self.arrays: list[tuple[int, Any]] = []
        self.size = _ALIGN

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type | np.generic) or not hasattr(value, "shape") or not hasattr(value, "__array__"):
            return None
        if is_tensor(value):
            size = value.numel() * value.element_size()
        else:
            value = np.asarray(value)
            if value.dtype.hasobject:
                return None
            size = value.nbytes
        offset, self.size = self.size, self.size + -(-size // _ALIGN) * _ALIGN
        self.arrays.append((offset, value))
        return offset, size, value.dtype, tuple(value.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, memory: np.ndarray) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._memory = memory

    def persistent_load(self, place: Any) -> Any:
        offset, size, dtype, shape = place
        own = self._memory[offset : offset + size].copy()
        return np.ndarray(shape, dtype, own) if isinstance(dtype, np.dtype) else _tensor_at(own, dtype, shape)


def _tensor_at(memory: np.ndarray, dtype: Any, shape: tuple[int, ...]) -> Any:
    torch = sys.modules["torch"]  # its dtype is here, so it has been imported
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(shape)
