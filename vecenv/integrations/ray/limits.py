"""One rate limiter for all the shards, in an actor of its own.

A limiter in each shard could stop everything: priorities decide where draws go, so senders could wait on one shard
while the learner waits on another.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from vecenv.buffers.limits.feeders import Feeders, current_feeder, may_wait
from vecenv.buffers.limits.rate import Gate, RateLimiter
from vecenv.errors import NotEnoughData, RateLimited
from vecenv.system.interrupts import new_lock
from vecenv.workers.ray import placement

_WAITERS = 1000  # each has a thread of the actor while it waits
_ARRIVAL_SECONDS = 10  # admitted steps that no shard has after this long were lost, with a sender or a shard
_LOOK_EVERY = 0.1  # seconds between a waiter's looks at the background's stop or failure


class _Keeper:
    def __init__(self, limiter: RateLimiter, counts: dict[str, int]) -> None:
        self._lock = new_lock()
        self._gate = Gate(limiter, self._lock)
        self._admitted, self._last_add = 0, -math.inf  # like the shards' `received`, never reset or saved
        self.reset(counts)

    def __len__(self) -> int:
        return self._gate.inserts

    def add(self, count: int) -> None:
        """Steps are counted as they are admitted, so that two senders cannot both take the last room."""
        with self._lock:
            self._gate.wait_to_add(count, self)
            self._admit(count)

    def offer(self, count: int, forced: bool) -> bool:
        """`add` for a feeder, which asks again and again. Says whether the steps were admitted."""
        with self._lock:
            try:
                self._gate.wait_to_add(count, self, 0.0 if forced else _LOOK_EVERY)
            except RateLimited:
                if not forced:
                    return False
            self._admit(count)
            return True

    def _admit(self, count: int) -> None:
        self._gate.added(count)
        self._admitted, self._last_add = self._admitted + count, time.monotonic()

    def sample(self, count: int, wait: bool = True) -> None:
        with self._lock:
            if not wait and not self.can_sample(count):
                raise RateLimited("the limiter does not admit a sample yet")
            self._gate.wait_to_sample(lambda: count, self)
            self._gate.sampled(count)

    def expects_more(self, received: int) -> bool:
        """A sample lacks rows, though the shards have had this many steps. Unless more are on their way, admit some."""
        with self._lock:
            if time.monotonic() > self._last_add + _ARRIVAL_SECONDS:
                self._admitted = received
            if received >= self._admitted:
                self._gate.starve()
            return received < self._admitted

    def refund(self, side: str, count: int) -> None:
        """These steps were admitted, but not taken. The counts may have been reset since."""
        with self._lock:
            if side == "add":
                self._gate.inserts, self._admitted = max(self._gate.inserts - count, 0), self._admitted - count
            else:
                self._gate.refund(count)
            self._gate.wake()

    def withdraw(self, side: str, count: int, calls: list[Any]) -> None:
        """Refund a call that nobody waits for any more, if it is admitted."""
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(calls)
            self.refund(side, count)

    def can_sample(self, count: int) -> bool:
        with self._lock:
            return self._gate.sample_delay(count, len(self)) <= 0

    def starve(self, refund: int) -> None:
        """There was nothing to draw, so `refund` admitted samples were not taken."""
        with self._lock:
            self.refund("sample", refund)
            self._gate.starve()

    def counts(self) -> dict[str, int]:
        with self._lock:
            return self._gate.counts()

    def reset(self, counts: dict[str, int]) -> None:
        with self._lock:
            self._gate.reset(**counts)


class SharedGate:
    """It runs on the node of the process that made the buffer, without which the shards end too."""

    def __init__(self, limiter: RateLimiter, counts: dict[str, int]) -> None:
        node = ray.get_runtime_context().get_node_id()
        remote = ray.remote(_Keeper).options(max_concurrency=_WAITERS, **placement.preferring(node, weightless=True))
        self._actor = remote.remote(limiter, counts)
        self._timeout = math.inf if limiter.timeout is None else limiter.timeout

    def ask(self, method: str, *args: Any, feeders: Feeders | None = None) -> Any:
        """While it waits, this raises the failure of any `feeders`."""
        call = getattr(self._actor, method).remote(*args)
        try:
            try:
                while feeders is not None and not ray.wait([call], timeout=_LOOK_EVERY)[0]:
                    feeders.require_fed()
            except Exception:
                self._actor.withdraw.remote(method, args[0], [call])
                raise
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayActorError as error:
            raise RateLimited("the buffer is closed, or the actor of its limiter is lost") from error
        except KeyboardInterrupt:
            if method in ("add", "sample"):  # it goes on waiting in the actor
                self._actor.withdraw.remote(method, args[0], [call])
            raise

    def admit(self, count: int) -> None:
        """Wait until this many steps may be added, and count them."""
        if (feeder := current_feeder()) is None:
            self.ask("add", count)
        while feeder is not None and not self.ask("offer", count, feeder.stopping):
            pass

    @contextlib.contextmanager
    def sampling(self, steps: int, feeders: Feeders) -> Iterator[Callable[[int], bool]]:
        """Wait until a sample is admitted, and count it unless the block fails.

        Adds are counted a moment before their steps reach the shards. This gives `worth_waiting(received)`: whether,
        when the shards have had that many steps, more will come and the limiter's timeout leaves time for them.
        """
        deadline = time.monotonic() + (self._timeout if may_wait() else 0)

        def worth_waiting(received: int) -> bool:
            return (self.ask("expects_more", received) or feeders.alive()) and time.monotonic() < deadline

        self.ask("sample", steps, may_wait(), feeders=feeders)
        try:
            yield worth_waiting
        except NotEnoughData as lack:
            self.ask("starve", steps)
            if feeders.alive():
                raise RateLimited(
                    f"waited timeout={self._timeout:g} seconds to sample, and changed nothing: {lack}"
                ) from None
            raise
        except BaseException:
            self._actor.refund.remote("sample", steps)
            raise

    def close(self) -> None:
        ray.kill(self._actor)
