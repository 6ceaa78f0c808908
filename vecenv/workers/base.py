"""What a kind of worker must provide. Everything above this knows no kind from another."""

from __future__ import annotations

import functools
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from vecenv.packing import Packer, pack_for_worker
from vecenv.workers.env_group import Reply, Request, Rules
from vecenv.workers.failures import Failure
from vecenv.workers.options import Options
from vecenv.workers.results import Plan, Slots, private_memory

# Beyond `env_timeout`, rebuilding an env may take this many times the runner's first start-up, and these seconds.
_REBUILD_FACTOR, _REBUILD_SECONDS = 10, 10.0


class Worker(ABC):
    """The parent's handle on one group. Requests are answered in order, one reply each."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self.rows = slice(ids.start, ids.stop)
        self.unanswered: deque[tuple[Any, Request]] = deque()  # the pool's (job, request) pairs

    @abstractmethod
    def post(self, request: Request) -> None:
        """Hand over a request. A dead worker is not reported here, but by `take` or `check`."""

    @abstractmethod
    def take(self) -> Iterable[tuple[Reply, Any]]:
        """The replies that have come, each with its exported rows or None. May raise as `check` does."""

    def check(self) -> None:  # noqa: B027
        """Raise `WorkerDied` or `EnvTimeout` if the worker is lost. Called every tick while it has work."""


class Crew(ABC):
    """All the workers of one runner, and what they share."""

    in_process: ClassVar[bool] = False
    shares_memory: ClassVar[bool] = False  # whether groups write to the parent's slots themselves
    slow_from = math.inf  # seconds a step takes, from which the caller's idle OpenMP threads are released before it
    seal: Packer = staticmethod(pack_for_worker)  # for actions
    seal_argument: Packer = staticmethod(pack_for_worker)  # for options, attributes and the arguments of calls

    def __init__(self, factories: Sequence[Callable[[], Any]], options: Options) -> None:
        self.factories, self.options = factories, options
        self.rules = Rules(options.autoreset_mode, options.info_keys, keep_going=options.max_restarts > 0)
        self.workers: list[Any] = []
        self._created = time.monotonic()

    @functools.cached_property
    def rebuild_grace(self) -> float:
        """Fixed by the first `attach`, which ends the start-up."""
        return _REBUILD_FACTOR * (time.monotonic() - self._created) + _REBUILD_SECONDS

    def split(self, default_workers: int) -> list[range]:
        """Contiguous slices of env ids, as even as can be."""
        total = len(self.factories)
        count = min(self.options.num_workers or default_workers, total)
        size, larger = divmod(total, count)
        starts = [w * size + min(w, larger) for w in range(count + 1)]
        return [range(starts[w], starts[w + 1]) for w in range(count)]

    @abstractmethod
    def start(self) -> None:
        """Fill `workers`, ready for a "build" request. `stop` is called even if this fails."""

    def allocate(self, plan: Plan) -> Slots:
        return Slots(plan, private_memory(plan.size))

    @abstractmethod
    def attach(self, worker: Any, slots: Slots) -> None:
        """Tell a group, in order with its requests, where its results go. There is no reply."""

    def order(self) -> Sequence[Any]:
        """The workers, in the best order for posting to all of them now."""
        return self.workers

    def broadcast(self, request: Request, timeout: float) -> bool:
        """Post one request to all the workers, which have no other, and perhaps wait up to `timeout` for them.

        True means that each has answered None, and that those replies are taken. Otherwise none is.
        """
        for worker in self.order():
            worker.post(request)
        return False

    @abstractmethod
    def wait(self, timeout: float) -> Iterable[Worker]:
        """The workers that have something to `take`, as soon as there is one or after `timeout` seconds."""

    @abstractmethod
    def replace(self, worker: Any) -> None:
        """End a worker and put one with no envs in its place, behind the same handle."""

    def abandon(self, worker: Any) -> None:  # noqa: B027
        """End a worker that is lost for good, so that it burns no CPU and `stop` need not wait for it."""

    @abstractmethod
    def resync(self) -> list[Worker]:
        """After an interrupt, drop every reply that is still to come. Returns the workers that must be replaced."""

    @abstractmethod
    def stop(self, grace: float) -> tuple[list[Failure], list[str]]:
        """Give the envs `grace` seconds to close, then end everything. Returns their failures, and warnings."""
