"""A buffer's copy in another process has random draws of its own. A forked child gets it between two calls."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import numpy as np

from vecenv import system
from vecenv.data import packing
from vecenv.system.interrupts import new_lock


class Forkable(Protocol):
    lock: threading.RLock
    rng: np.random.Generator
    copies: int  # how many have gone to other processes


_cores: weakref.WeakSet[Forkable] = weakref.WeakSet()
_lock = new_lock()  # guards both that set and `_held`
_held: list[threading.RLock] = []


def watch(core: Forkable) -> None:
    with _lock:
        system.at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
        _cores.add(core)


def draw_apart(rng: np.random.Generator, copy: int | None) -> None:
    """Move a copy's generator to a stream of its own, which the same original and the same number repeat."""
    seed = None if copy is None else [rng.bit_generator.state["state"]["state"], copy]
    rng.bit_generator.state = np.random.PCG64(seed).state


def send_apart(kind: type) -> None:
    """Tell the picklers that only ever send to other processes. `kind` has a `core`, and a pickled state."""
    ForkingPickler.register(kind, _sent)
    packing.WorkerPickler.dispatch_table[kind] = _packed
    if hasattr(ray := sys.modules.get("ray"), "util"):  # it may give one pickle to many tasks, so no number is theirs
        received = functools.partial(_received, kind, copy=None)
        ray.util.register_serializer(kind, serializer=kind.__getstate__, deserializer=received)  # type: ignore


def _sent(buffer: Any) -> tuple[Any, ...]:
    with buffer.core.lock:
        buffer.core.copies += 1
        return _received, (type(buffer), buffer.__getstate__(), buffer.core.copies)


def _packed(buffer: Any) -> tuple[Any, ...]:
    return _unpacked, (type(buffer), buffer.__getstate__())


def _unpacked(kind: Any, state: Any) -> Any:
    """One pickle goes to many, and again after a restart, so the number comes from the receiver's name."""
    name = packing.receiver.get()
    return _rebuilt(kind, state) if name is None else _received(kind, state, int.from_bytes(name.encode(), "big"))


def _received(kind: Any, state: Any, copy: int | None) -> Any:
    buffer = _rebuilt(kind, state)
    draw_apart(buffer.core.rng, copy)
    return buffer


def _rebuilt(kind: Any, state: Any) -> Any:
    buffer = kind.__new__(kind)
    buffer.__setstate__(state)
    return buffer


def _before() -> None:
    """Take every lock. Only one is ever waited for at a time, as its holder may be waiting for another."""
    busy: threading.RLock | None = _lock
    while busy is not None:
        with busy:
            busy = _try_all()
    for core in _cores:
        core.copies += 1


def _try_all() -> threading.RLock | None:
    """Take all the locks, or else none and return one that another thread has."""
    if not _lock.acquire(blocking=False):
        return _lock
    _held.append(_lock)
    for core in list(_cores):
        if not core.lock.acquire(blocking=False):
            _release()
            return core.lock
        _held.append(core.lock)
    return None


def _release() -> None:
    held, _held[:] = _held[:], []
    for lock in held:
        lock.release()


def _in_child() -> None:
    for core in _cores:
        draw_apart(core.rng, core.copies)
    _release()
