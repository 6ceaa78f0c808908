"""Ties a dispatcher's workers to the object that users hold: a runner, or `Actors`."""

from __future__ import annotations

import multiprocessing.util
from collections.abc import Callable
from typing import Any

from vecenv import arguments
from vecenv.runner.dispatcher import Dispatcher

# Seconds that envs get to close after a failed start.
_FAILED_GRACE = 1.0


def start(owner: object, dispatcher: Dispatcher, connect: Callable[[], None]) -> Any:
    """Run `connect`, and end the workers if it fails. Returns the finalizer that ends them otherwise.

    That runs when `owner` is dropped and at exit, ahead of multiprocessing's own joins; never in a forked child.
    """
    finalizer = multiprocessing.util.Finalize(owner, dispatcher.stop, exitpriority=10)
    try:
        connect()
    except BaseException:
        dispatcher.stop(_FAILED_GRACE)
        finalizer.cancel()
        raise
    return finalizer


def grace_of(timeout: float | None, terminate: bool) -> float | None:
    """The seconds that these arguments of `close` give the envs, or None for as long as they work."""
    grace = None if timeout is None else arguments.number("timeout", timeout)
    return 0.0 if terminate else grace
