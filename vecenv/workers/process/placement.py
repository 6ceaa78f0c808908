"""Keeps workers on different cores when there is exactly one for each.

The parent then shares a core with one of them, and the scheduler sees nothing wrong with two workers on one core and
the parent alone on another, which halves the speed. Workers are nudged and not pinned: an env's threads and children
would inherit a pin.
"""

from __future__ import annotations

from collections.abc import Callable

from vecenv import system


def home_cores(workers: int) -> list[int | None]:
    """A core for each worker, or None for each where the scheduler is better left alone."""
    allowed = system.allowed_cores()
    return [*allowed] if len(allowed) == workers > 1 else [None] * workers


def core_finder(homes: bool) -> Callable[[], int | None]:
    """A function that gives the calling thread's core, or None where workers have no cores of their own."""
    return system.core_finder() if homes else type(None)
