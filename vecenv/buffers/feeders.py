"""Threads that fill a buffer in the background, as its rate limiter sees them.

A feeder has no caller to hand a `RateLimited` to, so it waits with no timeout, and is let through once it is told to
stop. If it fails, a sample that waits for its rows raises that failure.
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

from vecenv import system
from vecenv.interrupts import new_lock


class Feeder:
    def __init__(self, buffer: Any) -> None:
        self.gate = gate_of(buffer)
        self.waits_at = self.gate  # or at another buffer's, to which `on_evict` passes rows
        self.stopping = False
        self.failure: BaseException | None = None
        self.reported = False  # whether the failure has been raised to the user
        with _lock:
            _feeders.add(self)

    def take_over_thread(self) -> None:
        _thread.feeder = self

    def stop(self) -> None:
        self.stopping = True
        self._wake()

    def fail(self, error: BaseException) -> None:
        self.failure = error
        self._wake()

    def take_failure(self) -> Any:
        self.reported = True
        return self.failure

    def leave(self) -> None:
        with _lock:
            _feeders.discard(self)

    def _wake(self) -> None:
        for gate in {self.gate, self.waits_at} - {None}:
            gate.interrupt()


_feeders: weakref.WeakSet[Feeder] = weakref.WeakSet()
_lock = new_lock()
_thread = threading.local()


def _after_fork() -> None:
    """No feeder's thread comes along, and one may have held the lock."""
    global _feeders, _lock
    _feeders, _lock = weakref.WeakSet(), new_lock()


system.at_fork(after_in_child=_after_fork)


def current_feeder() -> Feeder | None:
    return getattr(_thread, "feeder", None)


def require_fed(gate: Any) -> None:
    """Raise a failure if the buffer of this gate has feeders, and all of them have failed."""
    if not _feeders:
        return
    with _lock:
        own = [feeder for feeder in _feeders if feeder.gate is gate]
    if own and all(feeder.failure is not None for feeder in own):
        raise own[0].take_failure()


@functools.singledispatch
def gate_of(buffer: Any) -> Any:
    """The gate of a buffer's limiter, or None. Each kind of buffer registers its own."""
    return None
