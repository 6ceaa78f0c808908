"""Periodic reports on a replay buffer."""

from __future__ import annotations

import dataclasses
import logging
import threading
import time
import weakref
from typing import Any

from vecenv.arguments import number
from vecenv.buffers.replay import ReplayBuffer
from vecenv.system.interrupts import new_lock

_LOG = logging.getLogger("vecenv.buffers")


class Monitor:
    """Reports `buffer.stats()` and the add and sample rates every `interval` seconds, from a thread of its own.

    `writer` is a `logging.Logger`, or anything with TensorBoard's `add_scalar(tag, value, step)`, where the step is
    the number of rows added. The default is the logger "vecenv.buffers", at level INFO. Reports go on until `close()`
    or the end of a `with` block, which make a last one, or until the buffer is dropped.

    Notes:
    - The rates are named "adds_per_second" and "samples_per_second".
    """

    def __init__(
        self, buffer: ReplayBuffer, writer: Any = None, *, interval: float = 10, prefix: str = "replay"
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(f"buffer must be a vecenv.ReplayBuffer, got {buffer!r}")
        self._writer = _LOG if writer is None else writer
        if not isinstance(self._writer, (logging.Logger, logging.LoggerAdapter)) and not hasattr(writer, "add_scalar"):
            raise TypeError(f"writer must be a logging.Logger or have add_scalar(tag, value, step), got {writer!r}")
        self._interval = number("interval", interval, 0, threading.TIMEOUT_MAX, above=True)
        self._buffer, self._prefix = weakref.ref(buffer), prefix
        self._last = time.perf_counter(), buffer.stats()
        self._lock, self._stop = new_lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="vecenv-monitor", daemon=True)
        self._thread.start()

    def report(self) -> dict[str, float]:
        """Report now, and return the figures. The rates are since the last report."""
        with self._lock:
            buffer = self._buffer()
            if buffer is None:
                return {}
            (then, before), (now, stats) = self._last, (time.perf_counter(), buffer.stats())
            self._last = now, stats
            figures = {name: float(value) for name, value in dataclasses.asdict(stats).items() if value is not None}
            figures["adds_per_second"] = (stats.added - before.added) / max(now - then, 1e-9)
            figures["samples_per_second"] = (stats.sampled - before.sampled) / max(now - then, 1e-9)
            if hasattr(self._writer, "add_scalar"):
                for name, value in figures.items():
                    self._writer.add_scalar(f"{self._prefix}/{name}", value, stats.added)
            else:
                line = " ".join(f"{name}={_short(value)}" for name, value in figures.items())
                self._writer.info("%s: %s", self._prefix, line)
            return figures

    def close(self) -> None:
        """Make a last report, and end the thread."""
        if not self._stop.is_set():
            self._stop.set()
            self._thread.join()
            self.report()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        while not self._stop.wait(self._interval) and self.report():
            pass


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"
