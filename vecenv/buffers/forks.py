"""A forked child gets each buffer between two calls, and with random draws of its own."""

from __future__ import annotations

import threading
import weakref
from typing import Protocol

import numpy as np

from vecenv import system
from vecenv.interrupts import new_lock


class Forkable(Protocol):
    lock: threading.RLock
    rng: np.random.Generator


_forks: weakref.WeakKeyDictionary[Forkable, int] = weakref.WeakKeyDictionary()  # how many each has been through
_lock = new_lock()  # guards both that table and `_held`
_held: list[threading.RLock] = []


def watch(core: Forkable) -> None:
    with _lock:
        _forks[core] = 0


def _before() -> None:
    """Take every lock. Only one is ever waited for at a time, as its holder may be waiting for another."""
    busy = _lock
    while True:
        busy.acquire()
        held = [busy]
        busy = _lock
        if _lock.acquire(blocking=False):
            held.append(_lock)
            for core in list(_forks):
                if not (busy := core.lock).acquire(blocking=False):
                    break
                held.append(busy)
            else:
                _held.extend(held)
                _forks.update({core: count + 1 for core, count in _forks.items()})
                return
        for lock in held:
            lock.release()


def _release() -> None:
    held, _held[:] = _held[:], []
    for lock in held:
        lock.release()


def _in_child() -> None:
    for core, count in _forks.items():
        generator = core.rng.bit_generator
        generator.state = np.random.PCG64([generator.state["state"]["state"], count]).state
    _release()


system.at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
