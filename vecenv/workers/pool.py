"""A pool of workers that each host one object, and run its methods on request.

A method's value is its reply. One that returns a `concurrent.futures.Future` is answered when that is done, so replies
need not come in the order of requests. It must get its result on the thread that calls the methods. An exception comes
back as a `Failure`.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vecenv.data.packing import Packer, pack_for_worker
from vecenv.errors import EnvTimeout, VecEnvError, WorkerDied
from vecenv.failures import Failure
from vecenv.workers.messages import Reply, Request

# Seconds between checks for a worker that is dead or stuck with its channel still open.
TICK = 0.05
# After an interrupt, a worker has this long to finish what it was doing before it is replaced.
RESYNC_GRACE = 2.0
# Seconds that an env may show no sign of work while it closes, unless `close` is given a timeout.
PATIENCE = 3.0

# host(status, remote) makes a worker's object, whose `close()` returns a list of failures. It writes a `Phase`'s mark
# to `status[0]` and counts `status[1]` up as it works. `remote` says that it is not in the caller's process.
# An object that has work of its own to drive has a `background`, with the `wait` and `settle` of a `WaitingGroup`.
Host = Callable[[Any, bool], Any]
Report = tuple[list[Failure], list[str]]  # of closing: the objects' failures, and warnings


@dataclass(frozen=True)
class PoolOptions:
    num_workers: int | None = None  # None leaves the number to the pool
    timeout: float | None = None  # seconds for which a busy worker's status may stand still
    threads: int | None = 1
    context: str | None = None
    variables: Callable[[int], Mapping[str, str]] | None = None  # of the environment, by a worker's number
    nested: bool = False  # within a worker, whose own guard must still know these processes for its offspring


class Worker(ABC):
    """The caller's handle on one hosted object, which outlasts the process that holds it."""

    def __init__(self, ids: range) -> None:
        self.ids = ids  # the envs that it answers for, by which errors name it
        self.rows = slice(ids.start, ids.stop)
        self.unanswered: list[tuple[Any, Request]] = []  # with their tags, oldest first

    @abstractmethod
    def post(self, request: Request) -> None:
        """Hand over a request. A dead worker is not reported here, but by `take` or `check`."""

    def post_all(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.post(request)

    @abstractmethod
    def take(self) -> Iterable[Reply]:
        """The replies that have come. May raise as `check` does."""

    def check(self) -> None:  # noqa: B027
        """Raise `WorkerDied` or `EnvTimeout` if the worker is lost. Called every tick while it has work."""


class Pool(ABC):
    """Nothing above this knows one kind of worker from another."""

    in_process = False  # whether every object lives in the caller's process
    one_clock = True  # whether the workers' readings of `time.perf_counter` can be compared
    pack_copy: Packer = staticmethod(pack_for_worker)  # for users' values of which a worker must have its own
    pack: Packer = staticmethod(pack_for_worker)  # for those whose objects it may share, if it can

    def __init__(self, options: PoolOptions) -> None:
        self.options = options
        self.workers: list[Any] = []
        self._next_check = 0.0

    def start(self, count: int, host_of: Callable[[range], Host], first: int = 0) -> None:
        """Share `count` ids out in contiguous slices, as even as can be. Call `stop` even if this fails."""
        workers = min(self.options.num_workers or self._default_size(), count)
        size, larger = divmod(count, workers)
        starts = [first + w * size + min(w, larger) for w in range(workers + 1)]
        slices = [range(starts[w], starts[w + 1]) for w in range(workers)]
        self._start({ids: host_of(ids) for ids in slices})

    def submit(self, worker: Worker, request: Request, tag: Any) -> None:
        worker.post(request)
        worker.unanswered.append((tag, request))

    def submit_all(self, worker: Worker, tagged: list[tuple[Any, Request]]) -> None:
        worker.post_all([request for _, request in tagged])
        worker.unanswered += tagged

    def wait(
        self,
        timeout: float,
        answered: Callable[[Worker, Any, Request, Any], None],
        lost: Callable[[Worker, VecEnvError], None],
    ) -> None:
        """Wait up to `timeout` seconds for news, and pass on each reply, with its tag and request, and each loss."""
        for worker in self._ready(timeout):
            try:
                replies = worker.take()
            except (WorkerDied, EnvTimeout) as error:
                lost(worker, error)
                continue
            for place, value in replies:
                answered(worker, *worker.unanswered.pop(place), value)
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + TICK
            for worker in self.workers:
                try:
                    if worker.unanswered:
                        worker.check()
                except (WorkerDied, EnvTimeout) as error:
                    lost(worker, error)

    def broadcast(self, request: Request, tag: Any) -> bool:
        """The short way to `submit` one request to all the workers, which have no other, and wait a tick for them.

        True means that each has answered None. Otherwise every reply is left for `wait`.
        """
        if self._broadcast(request):
            return True
        for worker in self.workers:
            worker.unanswered.append((tag, request))
        return False

    def idle(self) -> bool:
        return not any(worker.unanswered for worker in self.workers)

    def replace(self, worker: Worker) -> None:
        """End a worker, and put one with a new object behind the same handle. Its requests are dropped."""
        worker.unanswered.clear()
        self._replace(worker)

    def resync(self) -> list[Worker]:
        """After an interrupt, drop every request and reply. Returns the workers that must be replaced."""
        for worker in self.workers:
            worker.unanswered.clear()
        return self._resync()

    @abstractmethod
    def stop(self, grace: float | None) -> Report:
        """Give the objects `grace` seconds to close, or with None as long as they work. Then end everything."""

    def abandon(self, worker: Any) -> None:  # noqa: B027
        """End a worker that is lost for good, so that it burns no CPU and `stop` need not wait for it."""

    def limit_construction(self, seconds: float) -> None:  # noqa: B027
        """From now on, a construction may take only this much longer than the timeout."""

    def wake_on(self, fd: int, wake: bool) -> None:
        """Have a `wait` also end, or no longer, when this socket can be read. For a pool within a worker."""
        raise NotImplementedError

    # Hints, which change no result

    def before_work(self, count: int) -> None:  # noqa: B027
        """A round of the caller's loop begins, with `count` units of work."""

    def order(self) -> Sequence[Any]:
        """The workers, in the best order for posting to all of them now."""
        return self.workers

    def wait_for_all(self) -> None:  # noqa: B027
        """Every worker has a request. Perhaps wait a tick for them all, which is cheaper than a `wait` for each."""

    # What each kind of pool provides

    @abstractmethod
    def _default_size(self) -> int: ...

    @abstractmethod
    def _start(self, hosts: dict[range, Host]) -> None:
        """Fill `workers`."""

    @abstractmethod
    def _ready(self, timeout: float) -> Iterable[Worker]:
        """The workers that have something to `take`, as soon as there is one or after `timeout` seconds."""

    @abstractmethod
    def _replace(self, worker: Any) -> None: ...

    @abstractmethod
    def _resync(self) -> list[Worker]: ...

    def _broadcast(self, request: Request) -> bool:
        for worker in self.order():
            worker.post(request)
        return False
