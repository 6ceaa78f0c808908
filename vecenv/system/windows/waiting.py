"""Sockets and cores on Windows. `posix/waiting.py` says what each function is for."""

from __future__ import annotations

import contextlib
import os
import select
import time
from collections.abc import Callable
from typing import Any

import psutil

from vecenv.system import sockets
from vecenv.system.windows import kernel

_GROUP = 64  # cores that one affinity mask can name


class Poller:
    """For up to 512 sockets, the most that `select` takes."""

    def __init__(self) -> None:
        self._sockets: list[int] = []
        self.add, self.remove = self._sockets.append, self._sockets.remove

    def poll(self, milliseconds: float | None) -> list[tuple[int, int]]:
        seconds = None if milliseconds is None else milliseconds / 1000
        if not self._sockets:  # which `select` refuses
            time.sleep(seconds or 0)
            return []
        return [(fd, 0) for fd in select.select(self._sockets, (), (), seconds)[0]]


socket_pair = sockets.pair


def wait_for_socket(fd: int, seconds: float | None, *, read: bool = False, write: bool = False) -> None:
    select.select([fd] * read, [fd] * write, [fd], seconds)


yield_core = kernel.switch_to_thread


def allowed_cores() -> list[int]:
    return psutil.Process().cpu_affinity() if (os.cpu_count() or 1) <= _GROUP else []


def core_finder() -> Callable[[], int]:
    return kernel.current_core if allowed_cores() else int


def move_to_core(core: int) -> None:
    on_core(core, bool, None)


def on_core(core: int, function: Callable[[Any], Any], argument: Any) -> Any:
    thread = kernel.current_thread()
    try:
        allowed = kernel.set_thread_affinity(thread, 1 << core)
    except OSError:
        return None
    try:
        return function(argument)
    finally:
        with contextlib.suppress(OSError):  # someone has set the process's cores meanwhile, and so this thread's
            kernel.set_thread_affinity(thread, allowed)
