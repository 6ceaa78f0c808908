"""Where the parts of a reply go: to its job, to the result block, to the restart log, and to recovery."""

from __future__ import annotations

from typing import Any

from vecenv.packing import Unsendable
from vecenv.runner.jobs import Job
from vecenv.runner.recovery import Recovery, noted
from vecenv.runner.restarts import RestartLog
from vecenv.workers.base import Worker
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import WRITES_ROWS, Reply, Request, Verb
from vecenv.workers.results import ResultBlock


class Replies:
    def __init__(self, log: RestartLog, recovery: Recovery) -> None:
        self._log, self._recovery = log, recovery
        self._block: Any = None
        self.arrived: list[Job] = []  # the finished jobs of TIMED_STEP requests, until the dispatcher takes them

    def watch(self, block: ResultBlock | None) -> None:
        """Put rows in this block. None lets it go."""
        self._block = block

    def digest(self, worker: Worker, job: Job, request: Request, reply: Reply, rows: Any) -> None:
        values, objects, failures, entries, job.finished = reply
        if entries and self._log.journal is not None:
            self._log.journal.follow(entries)
        if values:
            job.values.append((worker.ids.start, values))
        if request.verb is Verb.COLLECT:
            self._log.note_steps(values.stepped if values else [])
            for failure in failures:
                self._recovery.charge(failure)
            self._recovery.rebuild(worker, failures, [])
            return
        if request.verb not in WRITES_ROWS:
            for failure in failures:
                if request.verb is Verb.BUILD:
                    self._recovery.fail(failure)
                job.note_error(failure.env_ids[0], failure.exception())
            return
        if rows is not None:
            self._block.absorb(request.slot, request.ids or worker.rows, rows)
        if objects:
            try:
                self._block.absorb_objects(request.slot, request.ids or worker.ids, objects)
            except Unsendable as error:
                self._recovery.fail(Failure.unsendable(error, "reset" if request.verb is Verb.RESET else "step"))
        for failure in failures:
            if not failure.ours and (mistake := self._mistake(request, failure)):
                raise noted(failure.exception(), mistake)  # left as by an interrupt: a reset mends it
            self._recovery.charge(failure)
        if self._recovery.restarts:
            failed = [i for failure in failures for i in failure.env_ids]
            self._log.note_reply(request, [i for i in request.ids or worker.ids if i not in failed], values)
            if failed:
                self._recovery.rebuild(worker, failures, [(job, request._replace(ids=failed))])
        if request.verb is Verb.TIMED_STEP and not job.waiting:
            self.arrived.append(job)

    def _mistake(self, request: Request, failure: Failure) -> str | None:
        """What the caller did wrong, if that explains an env's exception. Some envs accept it, so it is let through."""
        if request.verb is Verb.RESET:
            return request.payload.doubt  # type: ignore[no-any-return]
        if self._log.never_reset(failure.env_ids):
            return "It was stepped before its first reset. Call reset() first"
        return None
