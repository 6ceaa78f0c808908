"""Waiting for frames: asleep on the sockets, and with `spins` first by polling the mailboxes, yielding in between."""

from __future__ import annotations

import threading
from time import perf_counter
from typing import Any

from vecenv.system import ORDERED_STORES, Poller, yield_core
from vecenv.workers.process.channel import LATEST, READ, WATCHING, Channel

# Seconds. Beside a longer wait a wake-up costs nothing, and an idle runner must use no CPU.
_LONGEST_SPIN = 5e-3


class Waiter:
    def __init__(self) -> None:
        self.spins = False
        self.returned = 0.0  # when the last wait ended, by `perf_counter`
        self.channels: list[Channel] = []  # in the order in which they are waited for
        self._poller = Poller()
        self._owners: dict[int, Any] = {}
        self._watched: bool | None = False  # whether every mailbox is, or none; None if that is not known

    def add(self, channel: Channel, owner: Any) -> None:
        self._owners[channel.fd], self._watched = owner, None
        self.channels.append(channel)
        self._poller.add(channel.fd)

    def remove(self, channel: Channel) -> None:
        self.channels = [other for other in self.channels if other is not channel]
        if self._owners.pop(channel.fd, None):
            self._poller.remove(channel.fd)

    def wake_on(self, fd: int, wake: bool) -> None:
        self._poller.add(fd) if wake else self._poller.remove(fd)

    def unread(self) -> list[Any]:
        """The owners of the channels whose mailboxes tell of a frame."""
        channels = self.channels if ORDERED_STORES else ()
        return [self._owners[one.fd] for one in channels if one.inbox[LATEST] > one.inbox[READ]]

    def wait(self, timeout: float | None) -> list[Any]:
        """The owners of the channels that have something to receive, as soon as there is one."""
        ready = self.unread()
        if not ready and self.spins and timeout != 0:
            self._watch(ORDERED_STORES)
            end = perf_counter() + min(_LONGEST_SPIN, timeout or _LONGEST_SPIN)
            while not (ready := self.unread() if ORDERED_STORES else self._readable(0)) and perf_counter() < end:
                yield_core()
        if not ready:
            self._watch(False)
            # A frame that was boxed while we watched does not show in the socket.
            ready = self.unread() or self._readable(None if timeout is None else timeout * 1000)
        self.returned = perf_counter()
        return ready

    def wait_for_all(self, timeout: float | None) -> None:
        """Until every channel has something to receive, which takes fewer wake-ups than hearing of each.

        Where there are no mailboxes, it ends at the first.
        """
        if not ORDERED_STORES:
            self.wait(timeout)
            return
        if not self._watched:
            self._watch(True)
        now = start = perf_counter()
        end = start + _LONGEST_SPIN * self.spins
        for channel in self.channels:
            inbox = channel.inbox
            while inbox[LATEST] <= inbox[READ]:
                if now >= end:
                    self._sleep(channel, None if timeout is None else max(0.0, start + timeout - now))
                    now = perf_counter()
                    break
                yield_core()
                now = perf_counter()
        self.returned = now

    def _sleep(self, channel: Channel, timeout: float | None) -> None:
        """On one socket. The other mailboxes stay watched, so that their frames cost no system call."""
        inbox, self._watched = channel.inbox, None
        inbox[WATCHING] = False
        with threading.Lock():  # a fence
            waiting = inbox[LATEST] <= inbox[READ]
        if waiting:
            channel.readable(None if timeout is None else timeout * 1000)

    def _readable(self, milliseconds: float | None) -> list[Any]:
        return [self._owners[fd] for fd, _ in self._poller.poll(milliseconds) if fd in self._owners]

    def _watch(self, watching: bool) -> None:
        if self._watched is not watching:
            self._watched = None  # first, so that an interrupt here leaves no flag set and forgotten
            for channel in self.channels:
                channel.inbox[WATCHING] = watching
            with threading.Lock():
                self._watched = watching
