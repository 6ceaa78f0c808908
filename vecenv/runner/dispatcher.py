"""Requests out to a crew and replies back in, for any kind of worker: waiting, failures, restarts and interrupts."""

from __future__ import annotations

import operator
import os
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from vecenv import infos
from vecenv.errors import EnvError, EnvTimeout, VecEnvError, WorkerDied, name_envs
from vecenv.layout import Layout
from vecenv.packing import Unsendable, unpack
from vecenv.runner.restarts import Ledger
from vecenv.workers.base import Crew, Worker
from vecenv.workers.env_group import WRITES_ROWS, Reply, Request, unsendable
from vecenv.workers.failures import Failure
from vecenv.workers.results import Plan, Slots

# Seconds between checks for a worker that is dead or stuck with its channel still open.
_TICK = 0.05
# Seconds that envs get to close, unless `close` is given a timeout.
CLOSE_GRACE = 3.0

_FIRST = operator.itemgetter(0)
Posts = Sequence[tuple[Worker, Request]]


class Job:
    """One call of the runner's, or one env's step after `send`."""

    __slots__ = ("error", "finished", "ids", "slot", "values", "waiting")

    def __init__(self, slot: int = 0, ids: list[int] | None = None) -> None:
        self.slot, self.ids = slot, ids
        self.waiting = 0  # replies still to come
        self.values: list[tuple[int, Any]] = []  # (the worker's first env, its packed infos or values by env id)
        self.error: tuple[int, BaseException] | None = None  # of a call: the lowest env's
        self.finished = 0.0


class Pool:
    slots: Slots
    ledger: Ledger

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._owner = os.getpid()
        self._restarts = False  # not while the envs are first built
        self._next_check = 0.0
        self.merge_infos = infos.merge  # `infos.split` under an adapter that wants each env's own dict
        self.arrived: list[Job] = []  # the finished jobs of `send`
        # True while requests and replies are being moved. Found true afterwards, it tells of an interrupt.
        self.busy = False
        self.stopped = False
        self.slow_waits = 0  # in a row, of those longer than the crew's `slow_from`
        self.failure: tuple[type[VecEnvError], str, list[int], str] | None = None  # as text: no frames kept alive

    def build(self) -> list[tuple[Any, ...]]:
        """Start the workers and construct the envs. Returns what each env reports of itself."""
        self.crew.start()
        self.workers: list[Worker] = self.crew.workers
        self.worker_of = [worker for worker in self.workers for _ in worker.ids]
        job = self.submit(Job(), [(worker, ("build", 0, None, None)) for worker in self.workers])
        self.wait(job)
        reports = self.values(job, range(len(self.worker_of)), "its spaces or metadata", "construct")
        return [report or reports[worker.ids.start] for report, worker in zip(reports, self.worker_of, strict=True)]

    def attach(self, observations: Layout, actions: Layout) -> None:
        options = self.crew.options
        # Beside the slots: the copy handed to the caller, the ledger's, and those of a transport.
        copies = 1 + (options.max_restarts > 0) + 2 * (not self.crew.shares_memory)
        self.slots = self.crew.allocate(Plan.fit(observations, actions, len(self.worker_of), copies))
        self.ledger = Ledger(self.slots, options)
        for worker in self.workers:
            self.crew.attach(worker, self.slots)
        self._restarts = options.max_restarts > 0

    def divide(self, ids: Sequence[int] | None) -> list[tuple[Worker, list[int] | None, Any]]:
        """For each worker with a part in `ids`: itself, its ids (None for all), and their rows in `ids`."""
        if ids is None:
            return [(worker, None, worker.rows) for worker in self.workers]
        rows: dict[Worker, list[int]] = {}
        for row, i in enumerate(ids):
            rows.setdefault(self.worker_of[i], []).append(row)
        return [(worker, [ids[row] for row in own], own) for worker, own in rows.items()]

    def submit(self, job: Job, posts: Posts) -> Job:
        """Post the requests. The pool is then busy until a `wait` ends, or the caller has noted the job for later."""
        self.busy = True
        if len(posts) == len(self.workers):
            requests = dict(posts)
            posts = [(worker, requests[worker]) for worker in self.crew.order()]
        for worker, request in posts:
            worker.post(request)
            worker.unanswered.append((job, request))
            job.waiting += 1
        return job

    def step_all(self, request: Request) -> list[tuple[int, Any]]:
        """`submit` and `wait` for one request to all the workers, with less to do. Returns the job's values."""
        if self._restarts and any(worker.unanswered for worker in self.workers):
            self.drain()  # a call that killed its worker has raised without waiting for the new one
        self.busy, start = True, time.perf_counter()
        if self.crew.broadcast(request, _TICK):
            if self._restarts:
                self.ledger.note_results([*range(len(self.worker_of))], request[1], True, ())
            values = []
        else:
            job = Job(request[1])
            job.waiting, values = len(self.workers), job.values
            for worker in self.workers:
                worker.unanswered.append((job, request))
            while job.waiting:
                self._receive(_TICK)
        self.busy = False
        self.slow_waits = self.slow_waits + 1 if time.perf_counter() - start > self.crew.slow_from else 0
        return values

    def wait(self, job: Job, timeout: float | None = None) -> bool:
        """Say whether the job finished in time."""
        if timeout is None:
            self.busy, start = True, time.perf_counter()
            while job.waiting:
                self._receive(_TICK)
            self.busy = False
            self.slow_waits = self.slow_waits + 1 if time.perf_counter() - start > self.crew.slow_from else 0
            return True
        deadline = time.monotonic() + timeout
        while job.waiting and self.poll(deadline):
            pass
        self.busy = False
        return not job.waiting

    def poll(self, deadline: float) -> bool:
        """Take in replies, waiting for one until `deadline` at most. Says whether time is left."""
        self.busy = True
        self._receive(max(0.0, min(_TICK, deadline - time.monotonic())))
        self.busy = False
        return time.monotonic() < deadline

    def drain(self) -> None:
        """Wait out everything that is in flight, and forget it."""
        while any(worker.unanswered for worker in self.workers):
            self.poll(float("inf"))
        self.arrived.clear()

    def values(self, job: Job, ids: Iterable[int], what: str, phase: str) -> list[Any]:
        """The results of a finished "build" or "apply"."""
        if job.error:
            error, job.error = job.error[1], None
            try:
                raise error
            finally:
                del error  # the traceback holds this frame
        parcels = {i: parcel for _, some in job.values for i, parcel in some.items()}
        values = []
        for i in ids:
            try:
                values.append(unpack(parcels[i]))
            except Exception as cause:
                raise unsendable(Unsendable(i, what, cause), phase).exception() from cause
        return values

    def info(self, values: list[tuple[int, Any]], ids: list[int] | None, phase: str) -> dict[Any, Any]:
        """The vector info of finished steps or resets."""
        values.sort(key=_FIRST)
        row_of = None if ids is None else {i: row for row, i in enumerate(ids)}
        try:
            return self.merge_infos([pack for _, pack in values], len(self.worker_of if ids is None else ids), row_of)
        except Unsendable as error:
            self._fail(unsendable(error, phase))

    # Replies

    def _receive(self, timeout: float) -> None:
        for worker in self.crew.wait(timeout):
            try:
                replies = worker.take()
            except (WorkerDied, EnvTimeout) as error:
                self._lose(worker, error)
                continue
            for reply, rows in replies:
                job, request = worker.unanswered.popleft()
                job.waiting -= 1
                if reply is not None or rows is not None or self._restarts:
                    self._digest(worker, job, request, reply, rows)
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + _TICK
            for worker in self.workers:
                try:
                    if worker.unanswered:
                        worker.check()
                except (WorkerDied, EnvTimeout) as error:
                    self._lose(worker, error)

    def _digest(self, worker: Worker, job: Job, request: Request, reply: Reply, rows: Any) -> None:
        method, slot, ids, payload = request
        values, loose, failures, job.finished = reply or (None, None, [], 0.0)
        if values:
            job.values.append((worker.ids.start, values))
        if method not in WRITES_ROWS:
            for failure in failures:
                if method == "build":
                    self._fail(failure)
                self._note_error(job, failure.env_ids[0], failure.exception())
            return
        if rows is not None:
            self.slots.absorb(slot, worker.rows if ids is None else ids, rows)
        if loose:
            self._unseal_observations(slot, ids or worker.ids, loose, "reset" if method == "reset" else "step")
        for failure in failures:
            if failure.ours or not self._restarts or not self.ledger.charge(failure.env_ids, failure.phase):
                self._fail(failure)
        if self._restarts:
            failed = [i for failure in failures for i in failure.env_ids]
            good = [i for i in ids or worker.ids if i not in failed and (method != "reset" or i in payload[0])]
            restarted = infos.as_pack(values or {}).get("restarted", ((),))
            self.ledger.note_results(good, slot, method != "reset", restarted[0])
            if failed:
                self._restart(worker, failed, [(job, (method, slot, failed, payload))], failed)
            for failure in failures:
                self._warn(f"{failure.where}: {failure.summary}", failure.env_ids)
        if method == "step_timed" and not job.waiting:
            self.arrived.append(job)

    def _unseal_observations(self, slot: int, ids: Sequence[int], loose: dict[int, list[Any]], phase: str) -> None:
        for index, parcels in loose.items():
            column = self.slots.columns[slot][index]
            for i, parcel in zip(ids, parcels, strict=True):
                try:
                    column[i] = unpack(parcel)
                except Exception as error:
                    self._fail(unsendable(Unsendable(i, "the observation", error), phase))

    @staticmethod
    def _note_error(job: Job, env_id: int, error: BaseException) -> None:
        if job.error is None or env_id < job.error[0]:
            job.error = (env_id, error)

    # Failures

    def _fail(self, failure: Failure) -> NoReturn:
        self.failure = (EnvError, f"{failure.where}: {failure.summary}", failure.env_ids, failure.phase)
        raise failure.exception() if failure.ours else self._counted(failure.exception())

    def _counted(self, error: BaseException) -> BaseException:
        if self._restarts and isinstance(error, Exception):
            note = f"not restarted (max_restarts={self.crew.options.max_restarts} failures in a row)"
            error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), note]
        return error

    def _lose(self, worker: Worker, error: VecEnvError) -> None:
        """A worker is dead or stuck."""
        culprits = error.env_ids if error.phase != "idle" else []
        if not self._restarts or not self.ledger.charge(error.env_ids, error.phase):
            self.failure = (type(error), str(error).partition("\n")[0], error.env_ids, error.phase)
            self.crew.abandon(worker)
            raise self._counted(error)
        again = [(job, request) for job, request in worker.unanswered if request[0] != "revive"]
        for job, _ in worker.unanswered:
            job.waiting -= 1
        worker.unanswered.clear()
        if error.phase in ("call", "render"):  # it would only kill the next worker too
            fatal = next(entry for entry in again if entry[1][0] == "apply")
            again.remove(fatal)
            self._note_error(fatal[0], culprits[0], error)
        self._replace(worker)
        self._restart(worker, list(worker.ids), again, culprits)
        self._warn(str(error), worker.ids)

    def _replace(self, worker: Worker) -> None:
        try:
            self.crew.replace(worker)
        except (VecEnvError, OSError) as error:
            self.failure = (
                VecEnvError,
                f"{name_envs(worker.ids)} got no new worker: {error}",
                [*worker.ids],
                "construct",
            )
            raise
        self.crew.attach(worker, self.slots)

    def _restart(self, worker: Worker, ids: list[int], again: list[tuple[Job, Request]], culprits: list[int]) -> None:
        """Have these envs rebuilt, and ask again for what they still owe."""
        self._revive(worker, ids, announce=True)
        for job, (method, slot, subset, payload) in again:
            if method == "reset":  # the seed that it was given may be what breaks it
                payload = ({i: None if i in culprits else seed for i, seed in payload[0].items()}, payload[1])
            elif method in WRITES_ROWS:
                payload = None
            self.submit(job, [(worker, (method, slot, subset, payload))])

    def _revive(self, worker: Worker, ids: list[int], announce: bool) -> None:
        revivals = {i: self.ledger.revival(i, self.crew.seal, announce) for i in ids}
        self.submit(Job(), [(worker, ("revive", 0, ids, revivals))])

    @staticmethod
    def _warn(cause: str, ids: Iterable[int]) -> None:
        # With a registry of its own, since Python's would hide every repeat of the same text.
        warnings.warn_explicit(
            f"restarting {name_envs(ids)}. Cause: {cause}", RuntimeWarning, "vecenv", 0, __name__, {}
        )

    def refuse(self) -> NoReturn:
        """Raise the error for a pool that has failed, or was interrupted."""
        if self.failure is None:
            raise VecEnvError("an earlier call was interrupted, so the envs' state is unknown. Call reset() first")
        kind, text, ids, phase = self.failure
        raise kind(f"the runner failed earlier and can only be closed. The failure was: {text}", ids, phase)

    def recover(self) -> None:
        """After an interrupt, bring every worker back to having nothing in hand. A full reset must follow."""
        stuck = self.crew.resync()
        self.arrived.clear()
        for worker in self.workers:
            worker.unanswered.clear()
        for worker in stuck:
            self._replace(worker)
            self._revive(worker, list(worker.ids), announce=False)
        self.busy = False
        for worker in stuck:
            self._warn("its worker did not answer after an interrupt", worker.ids)

    def in_forked_child(self) -> bool:
        return os.getpid() != self._owner

    def stop(self, grace: float = CLOSE_GRACE, raising: bool = False) -> None:
        """End the workers. What an env's `close` raised is raised here if `raising`, and else is a warning."""
        if self.stopped:
            return
        self.stopped = True
        failures, complaints = self.crew.stop(grace)
        self.__dict__.pop("slots", None)  # the mapping goes with the last result that the caller holds
        self.__dict__.pop("ledger", None)
        first = failures.pop(0) if failures and raising else None
        for text in complaints + [f"{failure.where}: {failure.summary}" for failure in failures]:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        if first:
            raise first.exception()
