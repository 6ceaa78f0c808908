"""What a backend must provide. Everything above this knows no kind of worker from another."""

from __future__ import annotations

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vecenv.packing import Packer, pack_for_worker
from vecenv.workers.failures import Failure
from vecenv.workers.options import Options
from vecenv.workers.protocol import Attachment, Reply, Request, Verb
from vecenv.workers.results import BlockPlan, ResultBlock

# Beyond `env_timeout`, rebuilding an env may take this many times the runner's first start-up, and these seconds.
_REBUILD_FACTOR, _REBUILD_SECONDS = 10, 10.0
# After an interrupt, a worker has this long to finish what it was doing before it is replaced.
RESYNC_GRACE = 2.0
# Seconds that an env may show no sign of work while it closes, unless `close` is given a timeout.
PATIENCE = 3.0

Answer = tuple[Reply | None, Any]  # with the rows that a worker which shares no memory exported, or None
Report = tuple[list[Failure], list[str]]  # of closing: the envs' failures, and warnings


class Worker(ABC):
    """The parent's handle on one env group."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self.rows = slice(ids.start, ids.stop)

    @abstractmethod
    def post(self, request: Request) -> None:
        """Hand over a request. A dead worker is not reported here, but by `take` or `check`."""

    @abstractmethod
    def take(self) -> Iterable[Answer]:
        """The replies that have come. May raise as `check` does."""

    def check(self) -> None:  # noqa: B027
        """Raise `WorkerDied` or `EnvTimeout` if the worker is lost. Called every tick while it has work."""


class Backend(ABC):
    """All the workers of one runner, and what they share."""

    in_process = False  # whether every env lives in the caller's process
    shares_memory = False  # whether groups write to the parent's block themselves
    pack_actions: Packer = staticmethod(pack_for_worker)
    pack_argument: Packer = staticmethod(pack_for_worker)  # options, attributes and the arguments of calls

    def __init__(self, factories: Sequence[Callable[[], Any]], options: Options) -> None:
        self.factories, self.options = factories, options
        self.workers: list[Any] = []
        self._created = time.monotonic()

    def split(self, default_workers: int) -> list[range]:
        """Contiguous slices of env ids, as even as can be."""
        total = len(self.factories)
        count = min(self.options.num_workers or default_workers, total)
        size, larger = divmod(total, count)
        starts = [w * size + min(w, larger) for w in range(count + 1)]
        return [range(starts[w], starts[w + 1]) for w in range(count)]

    @abstractmethod
    def start(self) -> None:
        """Fill `workers`, ready for a BUILD request. `stop` is called even if this fails."""

    def allocate(self, plan: BlockPlan) -> ResultBlock:
        return ResultBlock(plan)

    def attach(self, worker: Any, block: ResultBlock) -> None:
        """Tell a group, in order with its requests, where its results go."""
        worker.post(Request(Verb.ATTACH, Attachment(pack_for_worker(block.plan), self._rebuild_grace)))

    @functools.cached_property
    def _rebuild_grace(self) -> float:
        """Fixed by the first `attach`, which ends the start-up."""
        return _REBUILD_FACTOR * (time.monotonic() - self._created) + _REBUILD_SECONDS

    def before_step(self, count: int) -> None:  # noqa: B027
        """Called before the requests that step `count` envs are posted."""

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

    def wait_for_all(self, timeout: float) -> None:  # noqa: B027
        """Every worker has a request. Perhaps wait until each has answered, which is cheaper than a `wait` for each."""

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
    def stop(self, grace: float | None) -> Report:
        """Give the envs `grace` seconds to close, or with None as long as they work, then end everything."""
