"""Whether processes are working or only waiting. Their status does not tell: macOS and Windows call all running."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import psutil

from vecenv.system.features import LINUX

# Seconds: two ticks of the coarsest count of processor time.
_GLANCE = 0.032


class Work(NamedTuple):
    """What some processes have done in all, with the children that they have waited for."""

    seconds: float  # on a processor
    written: int  # bytes. macOS does not tell.


def work_of(processes: Iterable[psutil.Process]) -> Work:
    seconds, written = 0.0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
            if hasattr(process, "io_counters"):
                counters = process.io_counters()
                written += getattr(counters, "write_chars", counters.write_bytes)  # Linux's second leaves out tmpfs
    return Work(seconds, written)


def any_computing(processes: Sequence[psutil.Process]) -> bool:
    if LINUX:
        return any(map(_runnable, processes))
    before = work_of(processes).seconds
    time.sleep(_GLANCE)
    return work_of(processes).seconds > before


def count_sleeps() -> int:
    """On Linux: how often this thread has given up its core of its own accord."""
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def own_files() -> set[int]:
    """On Linux: this process's descriptors, but for those of our shared memory."""
    fds = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # that of the listing itself
            if not os.readlink(f"/proc/self/fd/{fd}").startswith("/memfd:vecenv"):
                fds.add(fd)
    return fds


def holds_lock_or_timer() -> bool:
    """On Linux: whether this process has one of those that a fork does not inherit."""
    if any(signal.getitimer(which)[0] for which in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)):
        return True
    for fd in own_files():
        with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{fd}", "rb") as info:
            if b" POSIX " in info.read():
                return True
    return False


def _runnable(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_RUNNING)
    except psutil.Error:
        return False
