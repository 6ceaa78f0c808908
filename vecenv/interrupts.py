"""Holding Ctrl-C back, where it would leave state half changed or a library would swallow it."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """A SIGINT during the block is handled as it ends, or when it calls the function that it is given.

    This costs about 10 microseconds. The block must not wait for long without calling that function.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: None  # no Python handler can run here
        return
    held: list[Any] = []

    def deliver() -> None:
        while held:
            handler(*held.pop())

    try:
        signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
        deliver()
