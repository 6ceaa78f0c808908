"""The calls that the parent makes of its actors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vecenv.buffers.limits.feeders import current_feeder
from vecenv.envs.arguments import Result
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job
from vecenv.workers.messages import Request
from vecenv.workers.pool import Worker

_WATCH_SECONDS = 0.1


class _Asking(Job):
    phase = "policy"


def ask_each(dispatcher: Dispatcher, method: str, arguments: Sequence[Any]) -> list[Any]:
    """Call a method of every `Actor` with its index and its own argument, and wait for the answers."""
    posts = [(worker, Request(method, (i, arguments[i]))) for i, worker in enumerate(dispatcher.workers)]
    return dispatcher.run(_Asking(posts)).unpacked([worker.ids.start for worker in dispatcher.workers], "its answer")


class ChunkJob(_Asking):
    """One call of `Actor.collect`. An env that has failed is rebuilt for the next."""

    def __init__(self, dispatcher: Dispatcher, worker: Worker, request: Any) -> None:
        super().__init__([(worker, Request("collect", (request,)))])
        self._dispatcher = dispatcher
        self.packed: bytes | None = None  # a `CollectResult`
        self.failed: list[int] = []  # envs, by their own doing or their policy's

    def again(self, request: Request, culprits: list[int], spared: Sequence[int]) -> Request:
        """Of a new worker, which is to do nothing until it has been told where things now stand."""
        self.failed += culprits
        return Request("collect", (request.args[0]._replace(sink=None),))

    def receive(self, worker: Worker, request: Request, result: Result, rows: Any) -> None:
        stepped, self.packed = result.values or ([], None)
        self._dispatcher.restarts.note_steps(stepped)
        for failure in result.failures:
            self._dispatcher.charge(failure)
            self.failed += failure.env_ids
        self._dispatcher.restarts.rebuild(worker, result.failures, [])


@contextlib.contextmanager
def watching(dispatcher: Dispatcher, held: Callable[[], bool]) -> Iterator[None]:
    """A failure that comes while the background is `held` by a limiter lets it through, and is raised at the end."""
    ended, failures, feeder = threading.Event(), [], current_feeder()
    if feeder is None or dispatcher.pool.in_process:
        yield
        return

    def watch() -> None:
        try:
            while not ended.wait(_WATCH_SECONDS):
                if held():
                    _ping(dispatcher)
        except Exception as error:
            failures.append(error)
            feeder.stop()

    thread = threading.Thread(target=watch, name="vecenv-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        if failures:
            raise failures[0] from failures[0].__cause__  # the feeder itself has only heard that something failed


def _ping(dispatcher: Dispatcher) -> None:
    """Only a worker that owes an answer is seen to be lost."""
    with dispatcher.turns.take():
        if not (dispatcher.closed or dispatcher.interrupted()):
            dispatcher.submit(Job([(one, Request("ping")) for one in dispatcher.workers if not one.unanswered]))
            dispatcher.listen()
