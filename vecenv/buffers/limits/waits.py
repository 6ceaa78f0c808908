"""How long each thread has waited for limiters to admit its steps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any


class _Waited(threading.local):
    seconds = 0.0


_waited = _Waited()


def timed(wait: Callable[..., None], *arguments: Any) -> None:
    began = perf_counter()
    try:
        wait(*arguments)
    finally:
        _waited.seconds += perf_counter() - began


def seconds_waited() -> float:
    return _waited.seconds
