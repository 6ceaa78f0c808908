"""Users' objects on their way between an env and the caller, packed so that neither side can change the other's.

A packed value is `bytes` when it crosses a process border and a 1-tuple holding a copy when it does not. Packing values
one by one lets a failure name the value, and keeps the message around them down to plain types.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

Packed = bytes | tuple[Any]
Packer = Callable[[Any], Packed]

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})

receiver: contextvars.ContextVar[str | None] = contextvars.ContextVar("receiver", default=None)


class Bulk(NamedTuple):
    """A value for the parent, with buffers that are sent as they are. They arrive as one."""

    value: Any
    data: Any


class Unsendable(Exception):
    """A value of one env cannot be pickled or unpickled. The text says which value and why."""

    def __init__(self, env_id: int, what: str, error: BaseException, advice: str = "") -> None:
        super().__init__(f"{what} cannot be pickled between processes ({type(error).__name__}: {error}){advice}")
        self.env_id = env_id


class WorkerPickler(cloudpickle.Pickler):
    """A type whose copies must differ among workers puts a reducer in this table, and is rebuilt for the `receiver`."""

    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child()


@contextlib.contextmanager
def receiving_as(name: str) -> Iterator[None]:
    """Unpickle for this one of several that get the same value. Its name is the same in every run."""
    token = receiver.set(name)
    try:
        yield
    finally:
        receiver.reset(token)


def pack_for_worker(value: Any) -> bytes:
    """By cloudpickle, since a worker cannot import what the user's script defines."""
    WorkerPickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def pack_for_parent(value: Any) -> bytes:
    """By name where that works, so that under fork a class of the user's script comes back as itself."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(value))


def pack_copy(value: Any) -> Packed:
    return (snapshot(value),)


def pack_data(value: Any) -> Packed:
    return (copy_data(value),)


def pack_of_env(pack: Packer, value: Any, env_id: int, what: str, advice: str = "") -> Packed:
    """`pack`, with a failure that names the env and the value."""
    try:
        return pack(value)
    except Exception as error:
        raise Unsendable(env_id, what, error, advice) from error


def unpack_of_env(packed: Packed, env_id: int, what: str, advice: str = "") -> Any:
    try:
        return unpack(packed)
    except Exception as error:
        raise Unsendable(env_id, what, error, advice) from error


def unpack(packed: Packed) -> Any:
    if isinstance(packed, tuple):
        return packed[0]
    return _KeepClasses(io.BytesIO(packed)).load() if b"_class_setstate" in packed else pickle.loads(packed)


class _KeepClasses(pickle.Unpickler):
    """Leaves alone a class that this process has already.

    cloudpickle sends a class of the user's script by value, finds the original again when it comes back, and then
    overwrites its attributes and methods with the other process's copies.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_class_setstate" or not module.startswith("cloudpickle"):
            return found
        return lambda kind, state: kind if kind in self._known else found(kind, state)

    def load(self) -> Any:
        self._known = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)
        return super().load()


def snapshot(value: Any) -> Any:
    """A deep copy. Objects that refuse one, such as locks and handles, are shared instead."""
    return copy_data(value, _deep_copy)


def copy_data(value: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """Copy arrays and built-in containers. Other objects go through `other`, or are shared."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        return {key: copy_data(item, other) for key, item in value.items()}
    if kind in (list, tuple, set):
        return kind([copy_data(item, other) for item in value])
    return value if other is None else other(value)


def _deep_copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # classes refuse with errors of their own choosing
        return value
