"""The signals with which a scheduler warns every process of a job, and how workers sit them out."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vecenv.system.features import LINUX

_WARNINGS = frozenset({signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
_WHILE_STARTING = _WARNINGS | {signal.SIGINT}


@contextlib.contextmanager
def held_from_children() -> Iterator[None]:
    """A process started in this block gets none of them, nor Ctrl-C, until it calls `outlive_warnings`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _WHILE_STARTING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def outlive_warnings(owner: int) -> None:
    """In a worker: sit out those that the process `owner` handles, since it needs its envs in order to save.

    The others end the worker as usual. This takes a handler, since the envs' own children would inherit SIG_IGN.
    """
    handled_at_start = _handled_by(owner)  # the owner's handler may take itself off when the signal comes

    def handler(number: int, stack: Any) -> None:
        # An env's own handler may call the one that it replaced.
        if signal.getsignal(number) is handler and number not in handled_at_start | _handled_by(owner):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in _WARNINGS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)
            signal.siginterrupt(number, False)  # native code may not expect EINTR
    _spare_forks(handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _WHILE_STARTING)


def _handled_by(pid: int) -> frozenset[int]:
    """Those that do not end the process. Only Linux tells; elsewhere they are all taken to be handled."""
    if not LINUX:
        return _WARNINGS
    try:
        masks = re.findall(rb"^Sig(?:Ign|Cgt):\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    except OSError:
        return frozenset()
    return frozenset(number for number in _WARNINGS if any(int(mask, 16) >> (number - 1) & 1 for mask in masks))


def _spare_forks(handler: Any) -> None:
    """Give forked children the default actions. The signals wait meanwhile, or one that came at once would be lost."""
    thread = threading.local()

    def hold() -> None:
        thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WARNINGS)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, thread.mask)

    def restore() -> None:
        for number in _WARNINGS:
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)
