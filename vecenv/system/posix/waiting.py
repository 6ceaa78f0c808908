"""Sockets and cores on Linux and macOS."""

from __future__ import annotations

import ctypes
import os
import select
import socket
from collections.abc import Callable
from typing import Any

from vecenv.system import sockets
from vecenv.system.features import LINUX
from vecenv.system.posix.files import past_stdio


class Poller:
    """Sockets that are waited on together, until one can be read."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self.remove, self.poll = self._poller.unregister, self._poller.poll  # poll(milliseconds) -> [(fd, events)]

    def add(self, fd: int) -> None:
        self._poller.register(fd, select.POLLIN)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    one, other = (socket.socket(fileno=past_stdio(end.detach())) for end in sockets.pair())
    return one, other


def wait_for_socket(fd: int, seconds: float | None, *, read: bool = False, write: bool = False) -> None:
    """Until the socket can be read or written, or the time is up."""
    poller = select.poll()
    poller.register(fd, read * select.POLLIN | write * select.POLLOUT)
    poller.poll(None if seconds is None else seconds * 1000)


yield_core = os.sched_yield


def allowed_cores() -> list[int]:
    """The cores that this thread may run on, or none where the system does not say."""
    return sorted(os.sched_getaffinity(0)) if LINUX else []


def core_finder() -> Callable[[], int]:
    """A quick function that gives the calling thread's core. It gives 0 where there are no `allowed_cores`."""
    return ctypes.PyDLL(None).sched_getcpu if allowed_cores() else int


def move_to_core(core: int) -> None:
    """Move this thread to the core, and leave it free to be moved again."""
    on_core(core, bool, None)


def on_core(core: int, function: Callable[[Any], Any], argument: Any) -> Any:
    """`function(argument)`, with this thread confined to the core. None, with no call, if it may not run there."""
    if core not in (allowed := os.sched_getaffinity(0)):
        return None
    try:
        os.sched_setaffinity(0, {core})
    except OSError:  # the core has just been taken away
        return None
    try:
        return function(argument)
    finally:
        if os.sched_getaffinity(0) == {core}:  # or else someone has set it meanwhile
            os.sched_setaffinity(0, allowed)
