"""Waiting for frames: by spinning while that pays, and else by sleeping.

Waking a sleeping core costs tens of microseconds, and hundreds in a busy virtual machine: more than a batch of cheap
steps. So a wait first spins, yielding to whatever has work. But a spin that runs out has kept a core busy for nothing,
perhaps one that a policy's inference wanted. Each waiter therefore keeps an account of its spins, and pauses them when
more than one in four run out.
"""

from __future__ import annotations

import math
import threading
from time import perf_counter
from typing import Any

from vecenv.system import ORDERED_STORES, Poller, yield_core
from vecenv.workers.process.channel import LATEST, READ, WATCHING, Channel

# A spin that ends in a frame earns 1. Above `_RICH`, one that runs out is renewed: the peer was probably only delayed.
_CHARGE, _FIRST_CREDIT, _RICH, _MOST_CREDIT = 3, 9, 30, 90
_LONGEST_SPIN = 5e-3  # with its renewals
# A debt pauses spinning, for twice as long each time until the account has been full again.
_FIRST_PAUSE, _LONGEST_PAUSE = 2e-3, 0.1


class Waiter:
    def __init__(self, spin: float) -> None:
        self.allow_spin(spin)
        self._poller = Poller()
        self._owners: dict[int, Any] = {}
        self.channels: list[Channel] = []
        self._credit, self._pause, self._watching = _FIRST_CREDIT, _FIRST_PAUSE, False

    def add(self, channel: Channel, owner: Any) -> None:
        self._owners[channel.fd] = owner
        self.channels.append(channel)
        self._poller.add(channel.fd)

    def remove(self, channel: Channel) -> None:
        self.channels = [other for other in self.channels if other is not channel]
        if self._owners.pop(channel.fd, None):
            self._poller.remove(channel.fd)

    def allow_spin(self, seconds: float) -> None:
        self._spin, self._paused_until = seconds, 0.0 if seconds else math.inf

    def wait(self, timeout: float | None) -> list[Any]:
        """The owners of the channels that have something to receive, as soon as there is one."""
        start = perf_counter()
        if start > self._paused_until and timeout != 0:
            if not self._watching and ORDERED_STORES:
                self._watch(True)
            while not (ready := self._unread() if ORDERED_STORES else self._readable(0)):
                yield_core()
                if perf_counter() - start > self._spin:
                    self._charge()
                    break
            else:
                self._credit += self._credit < _MOST_CREDIT
                return ready
        if self._watching:
            self._watch(False)
        # A frame that was boxed while we watched does not show in the socket.
        ready = self._unread() if ORDERED_STORES else []
        return ready or self._readable(None if timeout is None else timeout * 1000)

    def wait_for_all(self, timeout: float | None) -> None:
        """Until every channel has something to receive, which takes fewer wake-ups than hearing of each.

        Where there are no mailboxes, it ends at the first.
        """
        if not ORDERED_STORES:
            self.wait(timeout)
            return
        start = perf_counter()
        if start > self._paused_until:
            if not self._watching:
                self._watch(True)
            now, end = start, start + self._spin
            for channel in self.channels:
                inbox = channel.inbox
                while inbox[LATEST] <= inbox[READ] and end:
                    yield_core()
                    last, now = now, perf_counter()
                    if now > end:
                        # While our last frame is unread, the peer is waiting for others or waking up, and no policy
                        # wants the core. But a long yield shows that some other process does.
                        free = now - last < self._spin / 2 and not channel.all_read()
                        end = now + self._spin if self._renew(now - start, free) else 0.0
            if end:
                self._credit += self._credit < _MOST_CREDIT
                return
        if self._watching:
            self._watch(False)
        for channel in self.channels:
            if channel.inbox[LATEST] <= channel.inbox[READ]:
                channel.wait(None if timeout is None else max(0.0, start + timeout - perf_counter()), read=True)

    def _renew(self, spent: float, free: bool) -> bool:
        """Whether a spin that has run out may go on."""
        if free and spent < _LONGEST_SPIN:
            return True
        self._charge()
        return spent < _LONGEST_SPIN and self._credit > _RICH

    def _charge(self) -> None:
        if self._credit == _MOST_CREDIT:
            self._pause = _FIRST_PAUSE
        self._credit -= _CHARGE
        if self._credit < 0:
            self._credit, self._paused_until = _FIRST_CREDIT, perf_counter() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _unread(self) -> list[Any]:
        return [self._owners[one.fd] for one in self.channels if one.inbox[LATEST] > one.inbox[READ]]

    def _readable(self, milliseconds: float | None) -> list[Any]:
        return [self._owners[fd] for fd, _ in self._poller.poll(milliseconds)]

    def _watch(self, watching: bool) -> None:
        self._watching = True  # first, so that an interrupt here leaves no flag set and forgotten
        for channel in self.channels:
            channel.inbox[WATCHING] = watching
        with threading.Lock():
            self._watching = watching
