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


def neighbour_finder(cores: list[int | None]) -> Callable[[], int] | None:
    """A function that gives the index of the worker whose core the caller is on, where workers have cores."""
    if cores[0] is None:
        return None
    index, current = {core: i for i, core in enumerate(cores)}, ctypes.PyDLL(None).sched_getcpu
    return lambda: index.get(current(), 0)


class Home:
    def __init__(self, core: int) -> None:
        self.core, self.current = core, ctypes.PyDLL(None).sched_getcpu

    def go(self) -> None:
        """Move this thread to the core, and leave it free to be moved again."""
        if self.core in (allowed := os.sched_getaffinity(0)):
            with contextlib.suppress(OSError):  # the core has just been taken away
                os.sched_setaffinity(0, {self.core})
                os.sched_setaffinity(0, allowed)
