"""A policy's weights, from the learner to the actors.

Each set is copied once, into a slot of memory that all actors on the machine can read. A request names the set to act
with, and a slot is not written again while a request that names it is unanswered. So no actor can see a mix of two.
"""

from __future__ import annotations

import dataclasses
import io
import math
import pickle
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from vecenv.data.layout import path_name
from vecenv.system.interrupts import new_lock
from vecenv.system.machine import MEMORY_VARIABLE, available_memory, describe_bytes
from vecenv.system.shared_array import SharedArray

_ALIGN = 64


class Shipped(NamedTuple):
    number: int
    skeleton: slice  # where in the data the pickle of the nesting is, which says where each array is
    handle: Any  # of the shared slot, or None
    data: bytes | None  # where there is no handle; None as well for an actor that was sent this set before

    def loadable(self) -> bool:
        return self.handle is not None or self.data is not None

    def load(self) -> Any:
        """The weights, as copies that the policy may keep. Tensors come as tensors, on the CPU."""
        memory: Any = SharedArray.open(self.handle).memory if self.data is None else self.data
        return _Unpickler(np.frombuffer(memory, np.uint8), self.skeleton).load()


class _Slot:
    def __init__(self, size: int, shared: bool) -> None:
        self.user: Any = lambda: None  # a weak reference to the set that is in it
        self._shared = SharedArray(size) if shared else None
        self.handle = self._shared.handle if self._shared else None
        self.memory = np.frombuffer(self._shared.memory, np.uint8) if self._shared else np.empty(size, np.uint8)


class WeightSet:
    """Its slot is kept for as long as anything refers to it."""

    def __init__(self, number: int, skeleton: slice, slot: _Slot, shapes: dict[str, Any]) -> None:
        self.number, self.shapes = number, shapes
        self.version: int | None = None  # of the rows that it makes
        self._skeleton, self._slot = skeleton, slot
        slot.user = weakref.ref(self)

    def load(self) -> Any:
        return _Unpickler(self._slot.memory, self._skeleton).load()

    def shipped(self, known: bool = False) -> Shipped:
        """`known` says that the actor was sent this set before."""
        slot = self._slot
        data = None if known or slot.handle is not None else slot.memory.tobytes()
        return Shipped(self.number, self._skeleton, slot.handle, data)


class WeightStore:
    def __init__(self, shared: bool, readers: int, wanted: bool) -> None:
        """`readers` are the actors on this machine, which each take a copy. `wanted`: their policies take weights."""
        self.wanted, self.withheld = wanted, False  # the second: a state had some that could not be loaded
        self._shared, self._readers, self._lock = shared, readers, new_lock()
        self._slots: list[_Slot] = []
        self._count = 0
        self.newest: WeightSet | None = None

    def publish(self, weights: WeightSet, version: int | None) -> None:
        """Have every later request name these."""
        weights.version = version
        self.newest, self.withheld = weights, False

    def stamp(self, version: int | None) -> None:
        if self.newest is not None:
            self.newest.version = version

    def require_present(self) -> None:
        if self.withheld:
            raise RuntimeError(
                "the weights in the state that was loaded had to be pickled, and unpickling can run any code. Call "
                "set_weights before collecting, or if you trust the state, load it with allow_pickle=True"
            )

    def write(self, weights: Any) -> WeightSet:
        shapes = dict(_shapes(weights, ()))
        if self.newest is not None and shapes != self.newest.shapes:
            raise ValueError(f"{_difference(self.newest.shapes, shapes)}. The actors keep the weights that they have")
        pickler = _Pickler()
        try:
            pickler.dump(weights)
        except Exception as error:
            raise TypeError(f"weights must be a nesting of arrays or tensors, which pickles ({error!r})") from error
        pickled = pickler.stream.getbuffer()
        skeleton = slice(pickler.size, pickler.size + len(pickled))
        with self._lock:
            self._slots = [slot for slot in self._slots if slot.user() or len(slot.memory) >= skeleton.stop]
            slot = next((slot for slot in self._slots if not slot.user()), None)
            if slot is None:
                self._require_room(skeleton.stop)
                self._slots.append(slot := _Slot(skeleton.stop, self._shared))
            self._count += 1
            written = WeightSet(self._count, skeleton, slot, shapes)
        slot.memory[skeleton] = pickled
        for offset, array in pickler.arrays:
            if isinstance(array, np.ndarray):
                np.ndarray(array.shape, array.dtype, slot.memory, offset)[...] = array
            else:
                _tensor_at(slot.memory[offset:], array.dtype, array.shape).copy_(array.detach())
        return written

    def _require_room(self, size: int) -> None:
        needed, available = size * (1 + self._readers), available_memory()
        if needed > available:
            raise MemoryError(
                f"weights of {describe_bytes(size)} need {describe_bytes(needed)} of memory, with a copy for each of "
                f"{self._readers} actors here, but {describe_bytes(available)} is available (if there is more, set the "
                f"environment variable {MEMORY_VARIABLE} to its bytes). Send only what the policy acts with, or lower "
                "num_workers. The actors keep the weights that they have"
            )

    def release(self) -> None:
        self._slots, self.newest = [], None


def _shapes(tree: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, part in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _shapes(part, (*path, key))
    elif dataclasses.is_dataclass(tree):
        yield from _shapes({one.name: getattr(tree, one.name, None) for one in dataclasses.fields(tree)}, path)
    elif getattr(tree, "is_nested", False):  # a tensor of tensors, which has no one shape
        yield from _shapes(tree.unbind(), path)
    else:
        yield path_name(path), tuple(getattr(tree, "shape", ()))


def _difference(before: dict[str, Any], now: dict[str, Any]) -> str:
    name = next(name for name in [*before, *now] if before.get(name) != now.get(name))
    where = f"weights[{name!r}]" if name else "weights"
    if name not in before or name not in now:
        return f"{where} is {'missing, but was' if name in before else 'new: it was not'} in the first set_weights"
    return f"{where} has shape {now[name]}, but had shape {before[name]} in the first set_weights"


class _Pickler(cloudpickle.Pickler):
    """Leaves the dense arrays out, and gives each an offset. Other kinds are pickled as their library has it."""

    def __init__(self) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream)
        self.arrays: list[tuple[int, Any]] = []
        self.size = _ALIGN

    def persistent_id(self, value: Any) -> Any:
        if _is_torch(value):
            if not _is_dense(value):
                return None
            size = value.numel() * value.element_size()
        else:
            if (value := _as_array(value)) is None:
                return None
            size = value.nbytes
        offset, self.size = self.size, self.size + -(-size // _ALIGN) * _ALIGN
        self.arrays.append((offset, value))
        return offset, size, value.dtype, tuple(value.shape)

    def reducer_override(self, value: Any) -> Any:
        if _is_torch(value):  # an actor has no use for the learner's device or graph
            tensor = value.detach().cpu()
            return (tensor.to_dense() if tensor.is_mkldnn else tensor).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_dense(tensor: Any) -> bool:
    """Whether its dtype, its shape and its elements' bytes are all that there is to it."""
    torch = sys.modules["torch"]
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _as_array(value: Any) -> np.ndarray | None:
    """None for what is no array of numbers, or is more than one: a masked array, or a random key of JAX's."""
    if isinstance(value, type | np.generic | np.ma.MaskedArray) or not hasattr(value, "__array__"):
        return None
    dtype = getattr(value, "dtype", None)
    return np.asarray(value) if isinstance(dtype, np.dtype) and not dtype.hasobject else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, memory: np.ndarray, skeleton: slice) -> None:
        super().__init__(io.BytesIO(memory[skeleton].tobytes()))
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
