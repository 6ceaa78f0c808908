"""Ends workers and every process that they started.

`guard` is the small process that does so when the parent dies: a worker stuck in C code cannot. The parent
writes "+pid tag" and "-pid tag" lines to its standard input. It imports next to nothing until it is needed.
"""

from __future__ import annotations

import functools
import os
import select
import sys
import time

# After its parent's death, a worker has this long to close its envs.
ORPHAN_GRACE = 2.0
# Between SIGTERM and SIGKILL, and again after SIGKILL.
SIGNAL_GRACE = 0.5
# Linux has not enforced this limit since 2.4, but hands it down through every fork, exec and setsid.
_RLIMIT_LOCKS = 10


def brand(pid: int, tag: str) -> None:
    """On Linux, mark a worker in a way that all its offspring keep, whatever their session and environment."""
    if limits := _limits(pid):
        _limits(pid, (_brand_of(tag), limits[1]))


def _brand_of(tag: str) -> int:
    """A tag ends in random hex digits."""
    return 1 << 60 | int(tag[-15:], 16)


def _limits(pid: int, new: tuple[int, int] | None = None) -> tuple[int, int] | None:
    """A process's soft and hard limit, before `new` ones are set. None where it has gone, or the system has none."""
    if sys.platform != "linux":
        return None
    prlimit, pair = _prlimit()
    old = pair()
    return None if prlimit(pid, _RLIMIT_LOCKS, new and pair(*new), old) else (old[0], old[1])


@functools.cache
def _prlimit():  # type: ignore[no-untyped-def]
    """libc's, since a Python that was built for an older one, as conda-forge's is, lacks `resource.prlimit`."""
    import ctypes

    libc = ctypes.CDLL(None)
    return getattr(libc, "prlimit64", None) or libc.prlimit, ctypes.c_uint64 * 2  # musl has only the second


def sweep(workers: dict[int, str]) -> None:
    """End the workers (pid -> tag) and their offspring: SIGTERM, then SIGKILL."""
    for method in ("terminate", "kill"):
        found = family_of(workers) if workers else []
        if not found:
            return
        for process in found:
            _attempt(getattr(process, method))
        _wait(found, SIGNAL_GRACE)


def family_of(workers: dict[int, str]) -> list:  # type: ignore[type-arg]
    """A worker leads a process group. What leaves the group keeps the brand or the tag, or is a descendant."""
    import psutil

    tags, family = set(workers.values()), set()
    brands = set(map(_brand_of, tags))

    def marked(process: psutil.Process) -> bool:
        limits = _limits(process.pid)
        return bool((limits and limits[0] in brands) or tags & set(_attempt(process.environ) or ()))

    for pid in psutil.pids():
        group = _attempt(os.getpgid, pid)
        process = _attempt(psutil.Process, pid) if group and pid != os.getpid() else None
        if process and (pid in workers or group in workers or marked(process)):
            family.add(process)
    family = set(filter(_running, family))
    pids = {process.pid for process in family}
    for root in [process for process in family if _attempt(process.ppid) not in pids]:
        family.update(_attempt(root.children, True) or ())
    return list(filter(_running, family))


def _wait(processes: list, seconds: float) -> None:  # type: ignore[type-arg]
    deadline = time.monotonic() + seconds
    while any(map(_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)


def _running(process) -> bool:  # type: ignore[no-untyped-def]
    # A zombie whose other threads still run has not let go of anything yet.
    status = _attempt(process.status)
    return status is not None and (status != "zombie" or (_attempt(process.num_threads) or 1) > 1)


def _attempt(function, *args):  # type: ignore[no-untyped-def]
    """None where the process has gone meanwhile, or is another user's."""
    import psutil

    try:
        return function(*args)
    except (psutil.Error, OSError, ValueError, SystemError):  # the last is psutil's for some environments on macOS
        return None


def guard(parent: int) -> None:
    lines = b""
    # The pipe's end is the quick sign. A fork made in C can hold the pipe open, so the parent's pid is the sure one.
    while os.getppid() == parent or select.select([0], [], [], 0)[0]:
        if select.select([0], [], [], 1.0)[0]:
            data = os.read(0, 4096)
            if not data:
                break
            lines += data
    workers = {}
    for line in lines.decode().splitlines():
        pid, tag = line[1:].split()
        if line[0] == "+":
            workers[int(pid)] = tag
        else:
            workers.pop(int(pid), None)
    import psutil

    _wait([process for pid in workers if (process := _attempt(psutil.Process, pid))], ORPHAN_GRACE)
    sweep(workers)
