"""Threads that fill a buffer in the background, as the buffer sees them.

A feeder has no caller to hand a `RateLimited` to, so it waits with no timeout, and is let through once it is told to
stop. If it fails, a learner that would otherwise be told "not yet" gets that failure.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_thread = threading.local()


class Feeders:
    """Those of one buffer, which has this as its `feeders`. `wake` makes the calls that wait on it look again."""

    def __init__(self, wake: Callable[[], None] = lambda: None) -> None:
        self.wake = wake
        self._members: set[weakref.ref[Feeder]] = set()  # each use is one built-in call, so it needs no lock

    def add(self, feeder: Feeder) -> None:
        self._members.add(weakref.ref(feeder, self._members.discard))

    def discard(self, feeder: Feeder) -> None:
        self._members.discard(weakref.ref(feeder))

    def alive(self) -> bool:
        """Whether another thread will go on adding rows."""
        if not may_wait():
            return False
        others = [feeder for feeder in self._present() if feeder is not current_feeder()]
        return any(feeder.failure is None and not feeder.stopping for feeder in others)

    def require_fed(self) -> None:
        """Raise a failure if there are feeders, and all of them have failed."""
        feeders = self._present()
        if feeders and may_wait() and all(feeder.failure is not None for feeder in feeders):
            raise feeders[0].take_failure()

    def _present(self) -> list[Feeder]:
        """No thread comes along in a fork."""
        feeders = [member() for member in self._members.copy()]
        return [feeder for feeder in feeders if feeder is not None and feeder.pid == os.getpid()]


class Feeder:
    def __init__(self, buffer: Any) -> None:
        self.pid = os.getpid()
        self.wake_adding: Callable[[], None] = lambda: None  # of the limiter that it last waited at, in any buffer
        self.stopping = False
        self.failure: BaseException | None = None
        self.reported = False  # whether the failure has been raised to the user
        self._group: Feeders = getattr(buffer, "feeders", None) or Feeders()  # a collector may have no buffer
        self._group.add(self)

    def take_over_thread(self) -> None:
        _thread.feeder = self

    def stop(self) -> None:
        self.stopping = True
        self.wake_adding()
        self._group.wake()

    def fail(self, error: BaseException) -> None:
        self.failure = error
        self._group.wake()

    def take_failure(self) -> Any:
        self.reported = True
        return self.failure

    def leave(self) -> None:
        self._group.discard(self)


def current_feeder() -> Feeder | None:
    return getattr(_thread, "feeder", None)


def never_wait() -> None:
    """In this thread, a draw raises "not yet" where it would wait, and leaves a feeder's failure to the learner."""
    _thread.hasty = True


def may_wait() -> bool:
    return not getattr(_thread, "hasty", False)
