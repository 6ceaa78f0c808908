"""Rate limiting: the settings that users give, and the gate that keeps one buffer to them."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

from vecenv import system
from vecenv.arguments import integer, number
from vecenv.buffers.limits.feeders import current_feeder, may_wait
from vecenv.errors import NotEnoughData, RateLimited

# Seconds of a rate that a late caller may make up, so that oversleeping does not lower it.
_CATCH_UP = 0.01 + 2 * system.TIMER_TICK


@dataclass(frozen=True)
class RateLimiter:
    """Makes whichever of adding and sampling is ahead wait. Everything is counted in steps.

    Sampling waits until `min_size` rows are stored. With s = `samples_per_insert`, `inserts * s - samples` is kept
    within `min_size * s` plus or minus `tolerance`. The default tolerance is the larger of a tenth of `min_size * s`
    and one add batch times s plus one sample batch. A sample that finds nothing to draw lets one add pass the ratio.
    A wait longer than `timeout` seconds (None: no limit) raises `RateLimited`, and the call has then changed nothing.

    Notes:
    - Under `max_adds_per_second` or `max_samples_per_second`, each call holds up the next until its steps are paid for.
    - A `tolerance` too narrow for one add batch and one sample batch is a `ValueError`, as is a `min_size` above the
      capacity, or `samples_per_insert` above `max_uses`.
    """

    samples_per_insert: float | None = None
    min_size: int = 1
    tolerance: float | None = None
    max_adds_per_second: float | None = None
    max_samples_per_second: float | None = None
    timeout: float | None = 60

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_size", integer("min_size", self.min_size))
        for name in ("samples_per_insert", "tolerance", "max_adds_per_second", "max_samples_per_second", "timeout"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, number(name, getattr(self, name), above=name != "timeout"))
        if self.samples_per_insert == math.inf:
            raise ValueError("samples_per_insert must be finite; pass None for no ratio")
        if self.tolerance is not None and self.samples_per_insert is None:
            raise ValueError(f"tolerance={self.tolerance:g} bounds a ratio, so it needs samples_per_insert")
        self._require_window(1, 1)

    def _fits(self, adds: int, samples: int) -> bool:
        return self.tolerance is None or adds * (self.samples_per_insert or 0) + samples <= 2 * self.tolerance

    def _require_window(self, adds: int, samples: int) -> None:
        if not self._fits(adds, samples):
            raise ValueError(
                f"tolerance={self.tolerance:g} is too narrow for adds of {adds} and samples of {samples} steps at "
                f"samples_per_insert={self.samples_per_insert:g}: both sides could wait for ever. Use smaller batches "
                f"or a tolerance of at least {(adds * (self.samples_per_insert or 0) + samples) / 2:g}"
            )


class Gate:
    """One buffer's counts. Every method is called with the buffer's lock held; waiting releases it."""

    def __init__(self, limiter: RateLimiter, lock: threading.RLock) -> None:
        self.limiter = limiter
        self.inserts = self.samples = 0
        self.add_batch = self.sample_batch = 1  # the latest of each side; the largest, under the default tolerance
        self._next_add = self._next_sample = -math.inf  # when each rate next admits a call
        self._lock, self._changed = lock, threading.Condition(lock)
        self._closed = False
        self._starved = False  # the latest sample was admitted, but found nothing to draw

    def wait_to_add(self, count: int, buffer: Sized, timeout: float | None = None) -> None:
        """`timeout` takes the place of the limiter's."""
        limiter, feeder = self.limiter, current_feeder()
        if feeder is not None:
            feeder.wake_adding = self.interrupt  # before it looks at `stopping`: a stop is either seen or wakes it
        if len(buffer) >= limiter.min_size:
            limiter._require_window(count, self.sample_batch)
            self._note("add_batch", count)
        elif limiter.tolerance is not None and limiter._fits(count, 1):  # a bulk load says nothing of later adds
            self._note("add_batch", count)

        def delay() -> float:
            if feeder is not None and feeder.stopping:
                return 0.0
            held = len(buffer) >= limiter.min_size and not self._starved
            if held and self._excess(count, 0) > self._tolerance(self.sample_batch):
                return math.inf
            return self._next_add - time.monotonic()

        self._wait("add", delay, buffer, timeout if feeder is None else math.inf)

    def wait_to_sample(
        self, count: Callable[[], int], buffer: Sized, require_fed: Callable[[], None] = lambda: None
    ) -> None:
        """`count` is asked anew after each wait, since the steps in a draw of episodes depend on what is stored."""

        def delay() -> float:
            steps = count()
            self.limiter._require_window(self.add_batch, steps)
            self._note("sample_batch", steps)
            if (seconds := self.sample_delay(steps, len(buffer))) == math.inf:
                require_fed()
            return seconds

        self._wait("sample", delay, buffer, None if may_wait() else 0.0)

    def sample_delay(self, count: int, stored: int) -> float:
        """Seconds until a sample is admitted: infinite if that takes more adds."""
        if stored < self.limiter.min_size or not self.limiter._fits(self.add_batch, count):
            return math.inf
        if -self._excess(0, count) > self._tolerance(max(count, self.sample_batch)):
            return math.inf
        return self._next_sample - time.monotonic()

    def added(self, count: int) -> None:
        self.inserts, self._starved = self.inserts + count, False
        self._next_add = _paced(self._next_add, count, self.limiter.max_adds_per_second)
        self._changed.notify_all()

    def sampled(self, count: int) -> None:
        self.samples, self._starved = self.samples + count, False
        self._next_sample = _paced(self._next_sample, count, self.limiter.max_samples_per_second)
        self._changed.notify_all()

    def refund(self, count: int) -> None:
        """These samples were counted, but not taken. The counts may have been reset since."""
        self.samples = max(self.samples - count, 0)
        self._changed.notify_all()

    def starve(self) -> None:
        """Admit one add, whatever the ratio: only new rows can help a sampler that has nothing to draw."""
        if not self._starved:  # else two such samplers would keep waking each other
            self._starved = True
            self._changed.notify_all()

    def wait_for_rows(self, since: float, lack: NotEnoughData) -> None:
        """Wait for any change, in a sample that was admitted and has had nothing to draw `since` that time."""
        timeout = math.inf if self.limiter.timeout is None else self.limiter.timeout
        left = since + timeout - time.monotonic()
        if left <= 0:
            raise RateLimited(f"waited timeout={timeout:g} seconds to sample, and changed nothing: {lack}") from None
        self._changed.wait(min(left, system.LONGEST_LOCK_WAIT))

    def wake(self) -> None:
        self._changed.notify_all()

    def interrupt(self) -> None:
        """`wake`, for a caller that does not hold the lock."""
        with self._lock:  # a condition's own `with` is written in Python, where Ctrl-C can keep the lock
            self.wake()

    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("inserts", "samples", "add_batch", "sample_batch")}

    def reset(self, inserts: int = 0, samples: int = 0, add_batch: int = 1, sample_batch: int = 1) -> None:
        self.inserts, self.samples, self.add_batch, self.sample_batch = inserts, samples, add_batch, sample_batch
        self._starved = False
        self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self._changed.notify_all()

    def _note(self, side: str, count: int) -> None:
        if self.limiter.tolerance is not None:
            setattr(self, side, count)
        elif count > getattr(self, side):
            setattr(self, side, count)
            self._changed.notify_all()  # the default tolerance has grown, which may admit the other side

    def _excess(self, adds: int, samples: int) -> float:
        """How far adding would be ahead of the ratio after these steps."""
        ratio = self.limiter.samples_per_insert
        return 0.0 if ratio is None else (self.inserts + adds - self.limiter.min_size) * ratio - self.samples - samples

    def _tolerance(self, sample_batch: int) -> float:
        ratio = self.limiter.samples_per_insert or 0.0
        default = max(self.limiter.min_size * ratio / 10, self.add_batch * ratio + sample_batch)
        return (self.limiter.tolerance or default) + 1e-9  # 0.1 * 30 is a little more than 3

    def _wait(self, side: str, delay: Callable[[], float], buffer: Sized, timeout: float | None = None) -> None:
        if timeout is None:
            timeout = math.inf if self.limiter.timeout is None else self.limiter.timeout
        deadline = time.monotonic() + timeout
        while True:
            if self._closed:
                raise RateLimited(f"the buffer is closed, so this {side} was not made")
            seconds = delay()
            if seconds <= 0:
                return
            left = deadline - time.monotonic()
            if left <= 0:
                cause = self._cause(side, seconds, len(buffer))
                raise RateLimited(f"waited timeout={timeout:g} seconds to {side}, and changed nothing: {cause}")
            self._changed.wait(min(seconds, left, system.LONGEST_LOCK_WAIT))

    def _cause(self, side: str, seconds: float, stored: int) -> str:
        if seconds < math.inf:
            return f"max_{side}s_per_second admits the next call in {seconds:.3g} seconds"
        if stored < self.limiter.min_size:
            return f"the buffer holds {stored} rows, fewer than min_size={self.limiter.min_size}"
        other = "sample" if side == "add" else "add"
        return (
            f"{self.inserts} steps were added and {self.samples} sampled, so at samples_per_insert="
            f"{self.limiter.samples_per_insert:g} another thread must {other} first"
        )


def require_compatible(limiter: Any, capacity: int, max_uses: int | None) -> None:
    if not isinstance(limiter, RateLimiter):
        raise TypeError(f"limiter must be a vecenv.RateLimiter or None, got {limiter!r}")
    if limiter.min_size > capacity:
        raise ValueError(f"min_size={limiter.min_size} is more than capacity={capacity}, so sampling could never start")
    if max_uses is not None and (limiter.samples_per_insert or 0) > max_uses:
        raise ValueError(
            f"samples_per_insert={limiter.samples_per_insert:g} is more than max_uses={max_uses}, so rows would run "
            "out while adding waits; lower the ratio or raise max_uses"
        )


def _paced(next_call: float, count: int, rate: float | None) -> float:
    return next_call if rate is None else max(next_call, time.monotonic() - _CATCH_UP) + count / rate
