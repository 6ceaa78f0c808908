"""One rate limiter for all the shards, in an actor of its own.

A limiter in each shard could stop everything: priorities decide where draws go, so senders could wait on one shard
while the learner waits on another.
"""

from __future__ import annotations

import threading
from collections.abc import Sized
from typing import Any

from vecenv.buffers.limits import Gate, RateLimiter
from vecenv.errors import RateLimited
from vecenv.integrations.ray_fleet import ray

_WAITERS = 1000  # each has a thread of the actor while it waits


class _Keeper:
    def __init__(self, limiter: RateLimiter, counts: dict[str, int]) -> None:
        self._lock = threading.RLock()
        self._gate = Gate(limiter, self._lock)
        self.reset(counts)

    def __len__(self) -> int:
        return self._gate.inserts

    def add(self, count: int) -> None:
        with self._lock:
            self._gate.wait_to_add(count, self)
            self._gate.added(count)

    def sample(self, count: int) -> None:
        with self._lock:
            self._gate.wait_to_sample(lambda: count, self)
            self._gate.sampled(count)

    def can_sample(self, count: int) -> bool:
        with self._lock:
            return self._gate.sample_delay(count, len(self)) <= 0

    def starve(self, refund: int) -> None:
        """There was nothing to draw, so `refund` admitted samples were not taken."""
        with self._lock:
            self._gate.samples -= refund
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
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=True)
        remote = ray.remote(_Keeper).options(num_cpus=0, max_concurrency=_WAITERS, scheduling_strategy=here)
        self._actor = remote.remote(limiter, counts)

    def ask(self, method: str, *args: Any) -> Any:
        try:
            return ray.get(getattr(self._actor, method).remote(*args))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayActorError as error:
            raise RateLimited("the buffer is closed, or the actor of its limiter is lost") from error

    def wait_to_add(self, count: int, buffer: Sized) -> None:
        """With `added`, what a `Buffer` asks of its gate."""
        self.ask("add", count)

    def added(self, count: int) -> None:
        """They were counted when they were admitted, so that two senders cannot both take the last room."""

    def close(self) -> None:
        ray.kill(self._actor)
