"""Keeps workers on different cores when there is exactly one for each.

The parent then shares a core with one of them, and the scheduler sees nothing wrong with two workers on one core and
the parent alone on another, which halves the speed. Workers are nudged and not pinned: an env's threads and children
would inherit a pin.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable


def home_cores(workers: int) -> list[int | None]:
    """A core for each worker, or None for each where the scheduler is better left alone."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return [*allowed] if len(allowed) == workers > 1 else [None] * workers


def core_finder(homes: bool) -> Callable[[], int | None]:
    """A function that gives the calling thread's core, or None where workers have no cores of their own."""
    return ctypes.PyDLL(None).sched_getcpu if homes else type(None)


def go_home(core: int) -> None:
    """Move this thread to the core, and leave it free to be moved again."""
    if core in (allowed := os.sched_getaffinity(0)):
        with contextlib.suppress(OSError):  # the core has just been taken away
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)
