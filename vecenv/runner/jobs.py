"""A caller's job, and the requests that each worker has still to answer."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from vecenv.packing import Unsendable, unpack_of_env
from vecenv.workers.base import Backend, Worker
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import Request
from vecenv.workers.results import SPARE

Posts = Sequence[tuple[Worker, Request]]
Values = list[tuple[int, Any]]  # (a worker's first env, its packed infos or its values by env id)


class Job:
    """One call of the runner's, or one env's step after `send`."""

    __slots__ = ("error", "finished", "ids", "slot", "values", "waiting")

    def __init__(self, ids: list[int] | None = None, slot: int = SPARE) -> None:
        self.ids, self.slot = ids, slot
        self.waiting = 0  # replies still to come
        self.values: Values = []
        self.error: tuple[int, BaseException] | None = None  # of a call: the lowest env's
        self.finished = 0.0

    def note_error(self, env_id: int, error: BaseException) -> None:
        if self.error is None or env_id < self.error[0]:
            self.error = (env_id, error)

    def unpacked(self, ids: Iterable[int], what: str, phase: str) -> list[Any]:
        """The results of a finished BUILD or APPLY."""
        if self.error:
            error, self.error = self.error[1], None
            try:
                raise error
            finally:
                del error  # the traceback holds this frame
        packed = {i: one for _, some in self.values for i, one in some.items()}
        try:
            return [unpack_of_env(packed[i], i, what) for i in ids]
        except Unsendable as error:
            raise Failure.unsendable(error, phase).exception() from error.__cause__


class Queues(dict[Worker, deque[tuple[Job, Request]]]):
    """Each worker's unanswered requests with their jobs, in the order in which it answers."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def post(self, job: Job, posts: Posts) -> Job:
        if len(posts) == len(self):
            requests = dict(posts)
            posts = [(worker, requests[worker]) for worker in self._backend.order()]
        for worker, request in posts:
            worker.post(request)
            self[worker].append((job, request))
            job.waiting += 1
        return job
