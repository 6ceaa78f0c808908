"""The jobs that move envs. Their results lie in the block, and an env's failure costs a restart or the runner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv.data.packing import Unsendable
from vecenv.envs.arguments import Result
from vecenv.failures import Failure, noted
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job, Posts
from vecenv.workers.messages import Request
from vecenv.workers.pool import Worker


class Move(Job):
    """Its requests' arguments begin with the group's method, the env ids and the slot."""

    def __init__(
        self, dispatcher: Dispatcher, posts: Posts, ids: list[int] | None, slot: int, doubt: str | None = None
    ) -> None:
        """`doubt` says what is wrong with the caller's arguments, should an env fail on them."""
        super().__init__(posts, ids)
        self._dispatcher, self.slot, self._doubt = dispatcher, slot, doubt

    def receive(self, worker: Worker, request: Request, result: Result, rows: Any) -> None:
        dispatcher, restarts, ids = self._dispatcher, self._dispatcher.restarts, request.args[1]
        if rows is not None:
            dispatcher.block.absorb(self.slot, ids or worker.rows, rows)
        if result.objects:
            try:
                dispatcher.block.absorb_objects(self.slot, ids or worker.ids, result.objects)
            except Unsendable as error:
                dispatcher.fail(Failure.unsendable(error, self.phase))
        for failure in result.failures:
            if not failure.ours and (mistake := self._mistake(failure)):
                raise noted(failure.exception(), mistake)  # left as by an interrupt: a reset mends it
            dispatcher.charge(failure)
        if restarts.on:
            failed = [i for failure in result.failures for i in failure.env_ids]
            moved = self._moved(request, ids or worker.ids)
            restarts.note_results(sorted({*moved} - {*failed}) if failed else moved, self.slot)
            again = Request(request.method, (request.args[0], failed, *request.args[2:]))
            restarts.rebuild(worker, result.failures, [(self, again)])

    def _moved(self, request: Request, ids: Sequence[int]) -> Sequence[int]:
        return ids

    def _mistake(self, failure: Failure) -> str | None:
        """What the caller did wrong, if that explains an env's exception. Some envs accept it, so it is let through."""
        return self._doubt


class Resetting(Move):
    phase = "reset"

    def receive(self, worker: Worker, request: Request, result: Result, rows: Any) -> None:
        args = request.args[3]
        for failure in result.failures:
            if failure.phase == "construct" and failure.env_ids[0] in args.envs:
                raise failure.exception()  # a bad job costs no restart. Left as by an interrupt: a reset mends it
        self._dispatcher.restarts.note_envs(args)
        super().receive(worker, request, result, rows)

    def _moved(self, request: Request, ids: Sequence[int]) -> Sequence[int]:
        return [i for i in ids if i in request.args[3].seeds]

    def again(self, request: Request, culprits: list[int], spared: Sequence[int]) -> Request:
        *head, args = request.args
        seeds = {i: None if i in culprits else seed for i, seed in args.seeds.items()}  # it may be what breaks the env
        return Request(request.method, (*head, args._replace(seeds=seeds)))


class Stepping(Move):
    phase = "step"

    def _mistake(self, failure: Failure) -> str | None:
        if self._dispatcher.restarts.never_reset(failure.env_ids):
            return "It was stepped before its first reset. Call reset() first"
        return None

    def again(self, request: Request, culprits: list[int], spared: Sequence[int]) -> Request:
        head, actions, tail = request.args[:3], request.args[3], request.args[4:]
        return Request(request.method, (*head, actions if spared else None, *tail))  # a rebuilt env takes none
