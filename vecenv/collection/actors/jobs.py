"""The calls that the parent makes of its actors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv.envs.arguments import Result
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job
from vecenv.workers.messages import Request
from vecenv.workers.pool import Worker


class _Asking(Job):
    phase = "policy"


def ask_each(dispatcher: Dispatcher, method: str, arguments: Sequence[Any]) -> list[Any]:
    """Call a method of every `Actor` with its own argument, and wait for the answers."""
    posts = [(worker, Request(method, (one,))) for worker, one in zip(dispatcher.workers, arguments, strict=True)]
    return dispatcher.run(_Asking(posts)).unpacked([worker.ids.start for worker in dispatcher.workers], "its answer")


class ChunkJob(Job):
    """One call of `Actor.collect`. An env that has failed is rebuilt for the next."""

    phase = "policy"

    def __init__(self, dispatcher: Dispatcher, worker: Worker, request: Any) -> None:
        super().__init__([(worker, Request("collect", (request,)))])
        self._dispatcher = dispatcher
        self.packed: bytes | None = None  # a `CollectResult`

    def receive(self, worker: Worker, request: Request, result: Result, rows: Any) -> None:
        stepped, self.packed = result.values or ([], None)
        self._dispatcher.restarts.note_steps(stepped)
        for failure in result.failures:
            self._dispatcher.charge(failure)
        self._dispatcher.restarts.rebuild(worker, result.failures, [])
