"""Holding Ctrl-C back, where it would leave state half changed or a library would swallow it."""

from __future__ import annotations

import _thread
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class _RLock314(_thread.RLock):  # type: ignore[misc]
    """On Python 3.14, a signal's handler can raise just after a built-in `__enter__`, and `__exit__` is then skipped.

    None runs after an `__enter__` that is written in Python. `__exit__` stays built in, so none runs before that.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        taken: list[bool] = []
        try:
            taken.extend(map(self.acquire, (True,)))  # one built-in call takes it and notes that
        except BaseException:
            if taken:
                self.release()
            raise


def new_lock() -> threading.RLock:
    """A re-entrant lock that `with` releases wherever Ctrl-C lands."""
    return _RLock314() if sys.version_info[:2] == (3, 14) else threading.RLock()


@contextlib.contextmanager
def deferred() -> Iterator[Callable[..., Any]]:
    """A SIGINT during the block is handled as it ends. This costs about 10 microseconds.

    A block that takes long calls what it is given: `allow()` handles a SIGINT that is waiting, and
    `allow(function, *args)` also makes that call with none deferred.
    """
    handler: Any = signal.getsignal(signal.SIGINT)
    held: list[Any] = []
    allowed = False

    def hold(*arguments: Any) -> None:
        if allowed:
            handler(*arguments)
        else:
            held.append(arguments)

    def allow(function: Callable[..., Any] = lambda: None, *args: Any) -> Any:
        nonlocal allowed
        try:
            allowed = True
            while held:
                handler(*held.pop())
            return function(*args)
        finally:
            allowed = False

    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield allow  # no Python handler can run here
        return
    try:
        signal.signal(signal.SIGINT, hold)
        yield allow
    finally:
        signal.signal(signal.SIGINT, handler)
        allow()


def allowing(allow: Callable[..., Any], items: Iterable[T]) -> Iterator[T]:
    """Items that are not None, each made with no SIGINT deferred."""
    iterator = iter(items)
    while (item := allow(next, iterator, None)) is not None:
        yield item
