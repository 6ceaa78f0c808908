"""A job: the requests that one call makes of some workers, and what becomes of their replies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from vecenv.data.packing import Unsendable, unpack_of_env
from vecenv.envs.arguments import Result
from vecenv.failures import Failure
from vecenv.workers.messages import Request
from vecenv.workers.pool import Pool, Worker

Posts = Sequence[tuple[Worker, Request]]
Values = list[tuple[int, Any]]  # (a worker's first env, its packed infos or its values by env id)


class Job:
    """It gathers values by env id, and an exception harms nothing. Jobs that move the envs are subclasses."""

    phase = "call"  # in which errors place it
    tried_once = False  # should it end a worker, that is its error, since it would only end the next one too
    all_or_none = False  # after an interrupt, the next reset sees it through

    def __init__(self, posts: Posts, ids: Sequence[int] | None = None) -> None:
        self.posts, self.ids = posts, ids
        self.waiting = 0  # replies still to come
        self.values: Values = []
        self.error: tuple[int, BaseException] | None = None  # the lowest env's
        self.sent = 0.0  # when it was left in flight
        self.finished = 0.0  # when its last request did, if the workers were asked to say

    def post(self, pool: Pool, posts: Posts) -> None:
        if len(posts) == len(pool.workers) == len(requests := dict(posts)):
            posts = [(worker, requests[worker]) for worker in pool.order()]
        for worker, request in posts:
            pool.submit(worker, request, self)
            self.waiting += 1

    def receive(self, worker: Worker, request: Request, result: Result, rows: Any) -> None:
        """Take a reply in, whose values are in `values` already. `rows` come from a worker that shares no memory."""
        for failure in result.failures:
            self.note_error(failure.env_ids[0], failure.exception())

    def again(self, request: Request, culprits: list[int], spared: Sequence[int]) -> Request | None:
        """What to ask in place of an unanswered request, once its envs are rebuilt. The `spared` are as they were."""
        return request

    def note_error(self, env_id: int, error: BaseException) -> None:
        if self.error is None or env_id < self.error[0]:
            self.error = (env_id, error)

    def unpacked(self, ids: Iterable[int], what: str) -> list[Any]:
        """The values of these envs, or the error."""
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
            raise Failure.unsendable(error, self.phase).exception() from error.__cause__
