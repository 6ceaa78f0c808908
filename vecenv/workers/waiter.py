"""Waiting for frames: by spinning while that pays, and else by sleeping.

Waking a sleeping core costs tens of microseconds, and far more in a busy virtual machine: as much as a batch of cheap
steps. So a wait first spins, yielding to whatever has work. But a spin that runs out has taken a core from a policy's
inference for nothing, and a yield to an unrelated busy process loses a whole time slice. Each waiter therefore keeps
an account, in seconds, of what spinning has saved and cost, and pauses when it is in debt.
"""

from __future__ import annotations

import math
import os
import platform
import select
import threading
from time import perf_counter
from typing import Any

from vecenv.workers.channel import LATEST, READ, WATCHING, Channel

# Mailboxes need memory barriers, which Python lacks. x86 keeps stores in order, and there a lock is a full fence.
_ORDERED = platform.machine() in ("x86_64", "AMD64")

_HIT = 300e-6  # saved by a spin that ends in a frame. One that runs out is charged its whole time.
_LONGEST_CHARGE = 4e-3
_FIRST_CREDIT, _MOST_CREDIT = 4e-3, 30e-3
# A debt pauses spinning, for twice as long each time until the account has been full again.
_FIRST_PAUSE, _LONGEST_PAUSE = 2e-3, 0.25


class Waiter:
    def __init__(self, spin: float) -> None:
        self.allow_spin(spin)
        self._poller = select.poll()
        self._owners: dict[int, Any] = {}
        self._inboxes: list[tuple[memoryview, Any]] = []
        self._credit, self._pause, self._watching = _FIRST_CREDIT, _FIRST_PAUSE, False

    def add(self, channel: Channel, owner: Any) -> None:
        self._owners[channel.fd] = owner
        self._inboxes.append((channel.inbox, owner))
        self._poller.register(channel.fd, select.POLLIN)

    def remove(self, channel: Channel) -> None:
        self._inboxes = [entry for entry in self._inboxes if entry[0] is not channel.inbox]
        if self._owners.pop(channel.fd, None):
            self._poller.unregister(channel.fd)

    def wait(self, timeout: float | None) -> list[Any]:
        """The owners of the channels that have something to receive."""
        start = perf_counter()
        if start > self._paused_until and timeout != 0:
            if not self._watching and _ORDERED:
                self._watch(True)
            while not (ready := self._unread() if _ORDERED else self._readable(0)):
                os.sched_yield()
                if (spent := perf_counter() - start) > self._spin:
                    self._charge(min(spent, _LONGEST_CHARGE))
                    break
            else:
                if self._credit < _MOST_CREDIT:
                    self._credit += _HIT
                else:
                    self._pause = _FIRST_PAUSE
                return ready
        if self._watching:
            self._watch(False)
            if ready := self._unread():
                return ready
        return self._readable(None if timeout is None else timeout * 1000)

    def allow_spin(self, seconds: float) -> None:
        self._spin, self._paused_until = seconds, 0.0 if seconds else math.inf

    def _charge(self, seconds: float) -> None:
        self._credit -= seconds
        if self._credit < 0:
            self._credit, self._paused_until = _FIRST_CREDIT, perf_counter() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _unread(self) -> list[Any]:
        ready = []
        for inbox, owner in self._inboxes:
            if inbox[LATEST] > inbox[READ]:
                ready.append(owner)
        return ready

    def _readable(self, milliseconds: float | None) -> list[Any]:
        return [self._owners[fd] for fd, _ in self._poller.poll(milliseconds)]

    def _watch(self, watching: bool) -> None:
        self._watching = True  # first, so that an interrupt here leaves no flag set and forgotten
        for inbox, _ in self._inboxes:
            inbox[WATCHING] = watching
        with threading.Lock():
            self._watching = watching
