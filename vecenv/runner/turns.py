"""One thread at a time at a runner, and none kept waiting by another's loop."""

from __future__ import annotations

import contextlib
import threading
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any

from vecenv.system.interrupts import new_lock


class Turns:
    """A plain lock goes straight back to a thread that releases it and asks again, so a stepping loop would keep it.

    Here a thread that did not have the last turn passes a gate, and holds it while it waits. Locks are held only by
    `with`, which no interrupt can part from its release.
    """

    def __init__(self) -> None:
        self._lock: Any = new_lock()
        self._gate = new_lock()
        self._last = get_ident()

    def take(self) -> AbstractContextManager[Any]:
        """For `with`. A thread that has the turn may take it again."""
        if self._last != get_ident() and not self._lock._is_owned():
            with self._gate:
                self._last = get_ident()
                with self._lock:
                    pass
        return self._lock  # type: ignore[no-any-return]

    def held(self) -> bool:
        """Whether this thread has the turn, as it does in a signal handler that runs within a call."""
        return bool(self._lock._is_owned())

    def wait_out(self, seconds: float) -> None:
        """Until another thread's turn is over, or the time is up."""
        if not self._lock._is_owned():
            try:
                self._lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX))
            finally:
                with contextlib.suppress(RuntimeError):  # it was not acquired
                    self._lock.release()
