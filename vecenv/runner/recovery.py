"""What answers a failure: envs are rebuilt, a worker is replaced, or the runner is marked as failed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from vecenv.errors import EnvError, VecEnvError, name_envs
from vecenv.runner.jobs import Job, Queues
from vecenv.runner.restarts import RestartLog, announce_restart
from vecenv.workers.base import Backend, Worker
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import Request, Verb
from vecenv.workers.results import ResultBlock


class Recovery:
    """A part of the dispatcher, which is busy whenever this posts a request."""

    def __init__(self, backend: Backend, queues: Queues, log: RestartLog) -> None:
        self._backend, self._queues, self._log = backend, queues, log
        self.restarts = False  # not while the envs are first built
        self.failure: tuple[type[VecEnvError], str, list[int], str] | None = None  # as text: no frames kept alive
        self._block: Any = None
        self._unfinished: set[Worker] = set()  # being replaced: it may run, and not know what its envs were

    def watch(self, block: ResultBlock | None) -> None:
        """Attach new workers to this block. None lets it go."""
        self._block = block

    def fail(self, failure: Failure) -> NoReturn:
        """Raise it, and refuse all later calls."""
        self.failure = (EnvError, str(failure), failure.env_ids, failure.phase)
        raise failure.exception() if failure.ours else self._counted(failure.exception())

    def charge(self, failure: Failure) -> None:
        """`fail`, unless a restart may answer it."""
        if failure.ours or not self.restarts or not self._log.charge(failure.env_ids, failure.phase):
            self.fail(failure)

    def rebuild(self, worker: Worker, failures: Sequence[Failure], again: list[tuple[Job, Request]]) -> None:
        """Answer failures that have been charged, and that left their worker alive."""
        if failed := [i for failure in failures for i in failure.env_ids]:
            self._restart(worker, failed, again, failed)
        for failure in failures:
            announce_restart(failure.env_ids, str(failure))

    def _counted(self, error: BaseException) -> BaseException:
        if self.restarts and isinstance(error, Exception):
            return noted(error, f"not restarted (max_restarts={self._backend.options.max_restarts} failures in a row)")
        return error

    def lose(self, worker: Worker, error: VecEnvError) -> None:
        """A worker is dead or stuck."""
        culprits, unanswered = error.env_ids if error.phase != "idle" else [], self._queues[worker]
        if not self.restarts or not self._log.charge(error.env_ids, error.phase):
            self.failure = (type(error), str(error).partition("\n")[0], error.env_ids, error.phase)
            self._backend.abandon(worker)
            raise self._counted(error)
        again = [(job, request) for job, request in unanswered if request.verb is not Verb.REBUILD]
        for job, _ in unanswered:
            job.waiting -= 1
        unanswered.clear()
        if error.phase in ("call", "render"):  # it would only kill the next worker too
            for fatal in [entry for entry in again if entry[1].verb in (Verb.APPLY, Verb.CAPTURE)][:1]:
                again.remove(fatal)
                fatal[0].note_error(culprits[0], error)
        self._replace(worker)
        spared = self._restart(worker, list(worker.ids), again, culprits)
        self._unfinished.discard(worker)
        announce_restart(worker.ids, str(error), spared)

    def _replace(self, worker: Worker) -> None:
        self._unfinished.add(worker)
        try:
            self._backend.replace(worker)
        except (VecEnvError, OSError) as error:
            text = f"{name_envs(worker.ids)} got no new worker: {error}"
            self.failure = (VecEnvError, text, [*worker.ids], "construct")
            raise
        self._backend.attach(worker, self._block)

    def _restart(
        self, worker: Worker, ids: list[int], again: list[tuple[Job, Request]], culprits: list[int]
    ) -> list[int]:
        """Have these envs rebuilt, and ask again for what they still owe. Returns those that are played back."""
        spared = self._log.bystanders(ids, culprits)
        self._queues.post(Job(), [(worker, self._log.rebuild_request(ids, self._backend.pack_actions, True, spared))])
        for job, request in again:
            self._queues.post(job, [(worker, self._log.repeated(request, culprits, spared))])
        return spared

    def survivors(self) -> list[Worker]:
        """After a failure, drop every request. Returns the workers that still answer."""
        silent = self._backend.resync()
        for unanswered in self._queues.values():
            unanswered.clear()
        return [worker for worker in self._queues if worker not in silent and worker not in self._unfinished]

    def replace_stuck(self) -> list[Worker]:
        """After an interrupt, drop every request. Returns the workers that had to be replaced for that."""
        silent = self._backend.resync()
        self._log.note_dropped_replies()
        stuck = [worker for worker in self._queues if worker in silent or worker in self._unfinished]
        for unanswered in self._queues.values():
            unanswered.clear()
        for worker in stuck:
            self._replace(worker)
            request = self._log.rebuild_request(list(worker.ids), self._backend.pack_actions, announce=False)
            self._queues.post(Job(), [(worker, request)])
            self._unfinished.discard(worker)
        return stuck


def noted(error: BaseException, note: str) -> BaseException:
    error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), note]
    return error
