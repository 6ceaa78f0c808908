"""Requests out to a backend and replies back in: what may start, what is in flight, and waiting for it.

Whoever uses a dispatcher holds its `turns` from the first check to the reading of the results. Only `close` and `stop`
are called without.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from vecenv import system
from vecenv.errors import EnvTimeout, VecEnvError, WorkerDied, name_envs
from vecenv.interrupts import new_lock
from vecenv.runner.jobs import Job, Posts, Queues, Values
from vecenv.runner.recovery import Recovery
from vecenv.runner.replies import Replies
from vecenv.runner.restarts import RestartLog, announce_restart
from vecenv.runner.turns import Turns
from vecenv.workers.base import PATIENCE, Backend, Worker
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import Reply, Request, Verb
from vecenv.workers.results import ResultBlock

# Seconds between checks for a worker that is dead or stuck with its channel still open.
_TICK = 0.05
# Seconds that `close` waits at least for another thread to notice it and leave.
_LEAVE_GRACE = 1.0
_EMPTY = Reply()
_T = TypeVar("_T")


class Dispatcher:
    def __init__(self, backend: Backend, owner: str) -> None:
        """`owner` is what errors call the object that this serves."""
        self.backend, self._owner, self._pid = backend, owner, os.getpid()
        self.num_envs = len(backend.factories)
        self.log = RestartLog(self.num_envs, backend.options)
        self._queues = Queues(backend)
        self._recovery = Recovery(backend, self._queues, self.log)
        self._replies = Replies(self.log, self._recovery)
        self.turns, self._stopping = Turns(), new_lock()
        self.closed = self._stopped = False
        self._next_check = 0.0
        self._deferred: tuple[str, Job] | None = None  # the *_async call that has not been waited for
        self._timed_out = False  # whether a wait for it has run out
        self._in_flight: set[int] = set()  # sent, and not yet received
        self._driver = 0  # the thread that last left something deferred or in flight
        self._setting: tuple[Posts, Callable[[Job], None]] | None = None  # what `change` has begun and not finished
        # True while requests and replies are being moved. Found true afterwards, it tells of an interrupt.
        self._busy = False
        system.at_fork(after_in_child=_after_fork)
        _dispatchers.add(self)

    # Starting

    def build(self) -> list[tuple[Any, ...]]:
        """Start the workers and construct the envs. Returns what each env reports of itself."""
        self.backend.start()
        self.workers: list[Worker] = self.backend.workers
        self.worker_of = [worker for worker in self.workers for _ in worker.ids]
        self._queues.update({worker: deque() for worker in self.workers})
        job = self.submit(Job(), [(worker, Request(Verb.BUILD)) for worker in self.workers])
        self.wait(job)
        reports = job.unpacked(range(self.num_envs), "its spaces or metadata", "construct")
        return [report or reports[worker.ids.start] for report, worker in zip(reports, self.worker_of, strict=True)]

    def attach(self, block: ResultBlock) -> None:
        self._watch(block)
        for worker in self.workers:
            self.backend.attach(worker, block)
        self._recovery.restarts = self.backend.options.max_restarts > 0

    def _watch(self, block: ResultBlock | None) -> None:
        for part in (self.log, self._recovery, self._replies):
            part.watch(block)

    # What may start

    def require_idle(self, verb: str, ids: Sequence[int] | None, queue: bool = False) -> None:
        """Raise unless `verb` can start in these envs now.

        With `queue`, it may go behind what another thread has left in flight. It must then write no rows.
        """
        if not (self.closed or self._recovery.failure or self._busy or self._deferred or self._in_flight):
            return
        self._require_usable()
        if queue and self._driver != threading.get_ident():
            return
        if self._deferred and self._timed_out and self._deferred[0] == "call":
            self.wait(self._deferred[1])  # the caller has given up on its values
            self._deferred, self._timed_out = None, False
        if self._deferred:
            name = self._deferred[0]
            raise AlreadyPendingCallError(
                f"Calling `{verb}_async` while waiting for a pending call to `{name}` to complete. "
                f"Call `{name}_wait` first.",
                name,
            )
        if flying := (self._in_flight if ids is None else self._in_flight.intersection(ids)):
            raise AlreadyPendingCallError(
                f"cannot {verb} {name_envs(sorted(flying))}: in flight. Call `recv` first.", "step"
            )

    def awaited(self) -> bool:
        """Whether an `*_async` call stands that the caller has not given up on."""
        return bool(self._deferred) and not (self._timed_out or self._busy)

    def interrupted(self) -> bool:
        return self._busy and not (self.closed or self._recovery.failure)

    def unsound(self) -> bool:
        """Whether it is open, and the envs cannot be asked for anything."""
        return not self.closed and bool(self._busy or self._recovery.failure)

    def require_sound(self) -> None:
        """Raise if it is closed or has failed."""
        if self.closed or self._recovery.failure:
            self._require_usable()

    def _require_usable(self) -> None:
        if self.closed:
            forked = ", as it is in any forked child" if os.getpid() != self._pid else ""
            raise ClosedEnvironmentError(f"Trying to operate on `{self._owner}`, which is closed{forked}.")
        if self._recovery.failure:
            kind, text, ids, phase = self._recovery.failure
            raise kind(f"the runner failed earlier and can only be closed. The failure was: {text}", ids, phase)
        if self._busy:
            raise VecEnvError(
                "an earlier call was interrupted or went wrong, so the envs' state is unknown. Call reset() first"
            )

    def settle(self) -> None:
        """Wait out and drop what is in flight, and recover from an interrupt. A full reset must be submitted next."""
        self.require_sound()
        if self._busy:
            self._recover()
        self._busy = True  # and so it stays, until that reset is done
        self._deferred, self._timed_out = None, False
        self._in_flight.clear()
        self._drain()
        self._replies.arrived.clear()

    def mend(self) -> None:
        """`settle`, for workers that reset their envs themselves."""
        self.settle()
        self._busy = False

    # Requests

    def divide(self, ids: Sequence[int] | None) -> list[tuple[Worker, list[int] | None, Any]]:
        """For each worker with a part in `ids`: itself, its ids (None for all), and their rows in `ids`."""
        if ids is None:
            return [(worker, None, worker.rows) for worker in self.workers]
        rows: dict[Worker, list[int]] = {}
        for row, i in enumerate(ids):
            rows.setdefault(self.worker_of[i], []).append(row)
        return [(worker, [ids[row] for row in own], own) for worker, own in rows.items()]

    def submit(self, job: Job, posts: Posts) -> Job:
        """Post the requests. `wait` or `defer` must follow."""
        self._busy = True
        return self._queues.post(job, posts)

    def post(self, worker: Worker, request: Request) -> Job:
        """Leave one request with a worker. Any later `poll` or wait may finish its job."""
        self._require_usable()
        job, self._busy = self.submit(Job(), ((worker, request),)), False
        return job

    def poll(self) -> None:
        """Take in replies, waiting a tick at most for one."""
        self._require_usable()
        self._poll(float("inf"))

    def change(self, posts: Posts, note: Callable[[Job], None]) -> Job:
        """Change the envs, and have `note` log the change. After an interrupt, the next reset sees it through."""
        self._busy = True
        self._setting = (posts, note)
        job = self._change(posts, note)
        self._setting, self._busy = None, False
        return job

    def _change(self, posts: Posts, note: Callable[[Job], None]) -> Job:
        job = self.submit(Job(), posts)
        while job.waiting:
            self._receive(_TICK)
        note(job)
        return job

    def step_all(self, request: Request) -> Values:
        """`submit` and `wait` for one step of all the envs, with less to do. Returns the job's values."""
        if self._recovery.restarts and any(self._queues.values()):
            self._drain()  # a call that killed its worker has raised without waiting for the new one
        self._busy = True
        if self.backend.broadcast(request, _TICK):
            if self._recovery.restarts:
                self.log.note_results([*range(self.num_envs)], request.slot, True, ())
            values = []
        else:
            job = Job(None, request.slot)
            job.waiting, values = len(self.workers), job.values
            for unanswered in self._queues.values():
                unanswered.append((job, request))
            while job.waiting:
                self._receive(_TICK)
        self._busy = False
        return values

    def wait(self, job: Job) -> Job:
        self._busy = True
        if job.waiting == len(self.workers) and all(self._queues.values()):
            self.backend.wait_for_all(_TICK)
        while job.waiting:
            self._receive(_TICK)
        self._busy = False
        return job

    def defer(self, name: str, job: Job) -> None:
        """Leave a job that has been submitted to `resume`."""
        self._driver = threading.get_ident()
        self._deferred, self._busy = (name, job), False

    def resume(self, name: str, timeout: float | None) -> Job:
        self._require_usable()
        if not self._deferred or self._deferred[0] != name:
            raise NoAsyncCallError(f"Calling `{name}_wait` without any prior call to `{name}_async`.", name)
        job = self._deferred[1]
        if timeout is None:
            self.wait(job)
        else:
            deadline = time.monotonic() + timeout
            while job.waiting and self._poll(deadline):
                pass
        if job.waiting:
            self._timed_out = True
            raise multiprocessing.TimeoutError(f"The call to `{name}_wait` has timed out after {timeout} second(s).")
        self._deferred, self._timed_out = None, False
        return job

    def send(self, posts: Posts) -> None:
        """Post TIMED_STEP requests, each a job of its own, and leave them to `receive`."""
        self._driver = threading.get_ident()
        for worker, request in posts:
            self.submit(Job(request.ids), ((worker, request),))
            self._in_flight.update(request.ids or ())
        self._busy = False

    def send_together(self, ids: list[int], posts: Posts) -> Job:
        """Post TIMED_STEP requests as one job, for `receive_together`. If that never comes, `receive` takes it."""
        self._driver, job = threading.get_ident(), self.submit(Job(ids), posts)
        self._in_flight.update(ids)
        self._busy = False
        return job

    def receive_together(self, job: Job, read: Callable[..., _T]) -> _T:
        self._require_usable()
        self._busy = True
        while job.waiting:
            self._receive(_TICK)
        self._replies.arrived.remove(job)
        self._in_flight.difference_update(job.ids or ())
        result = read(job.ids, job.values)
        self._busy = False
        return result

    def receive(self, count: int | None, deadline: float | None, read: Callable[..., _T]) -> tuple[list[int], _T]:
        """The `count` envs (None: all in flight) that finish first, or by the deadline, and `read(ids, values)`."""
        self.require_idle("step", ())
        flying = len(self._in_flight)
        if not flying and deadline is None:
            raise NoAsyncCallError("Calling `recv` with no env in flight. Call `send` first.", "step")
        wanted = flying if count is None else min(count, flying)
        if len(self._replies.arrived) < flying and len(self.workers) > 1:
            self._poll(0.0)  # an env that finished earlier may not have been heard yet
        while len(self._replies.arrived) < wanted and any(self._queues.values()):
            if not self._poll(float("inf") if deadline is None else deadline):
                break
        self._busy = True
        self._replies.arrived.sort(key=lambda job: job.finished)
        jobs, self._replies.arrived = self._replies.arrived[:wanted], self._replies.arrived[wanted:]
        if wanted == flying:
            jobs.sort(key=lambda job: job.ids or [])  # the order says nothing here, so make it repeatable
        ids = [i for job in jobs for i in job.ids or ()]
        self._in_flight.difference_update(ids)
        result = read(ids, [value for job in jobs for value in job.values])
        self._busy = False
        return ids, result

    # Replies

    def _poll(self, deadline: float) -> bool:
        """Take in replies, waiting for one until `deadline` at most. Says whether time is left."""
        self._busy = True
        self._receive(max(0.0, min(_TICK, deadline - time.monotonic())))
        self._busy = False
        return time.monotonic() < deadline

    def _drain(self) -> None:
        """Wait for every reply that is still to come."""
        self._busy = True
        while any(self._queues.values()):
            self._receive(_TICK)

    def _receive(self, timeout: float) -> None:
        for worker in self.backend.wait(timeout):
            try:
                answers = worker.take()
            except (WorkerDied, EnvTimeout) as error:
                self._recovery.lose(worker, error)
                continue
            for reply, rows in answers:
                job, request = self._queues[worker].popleft()
                job.waiting -= 1
                if reply is not None or rows is not None or self._recovery.restarts:
                    self._replies.digest(worker, job, request, reply or _EMPTY, rows)
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + _TICK
            if self.closed:  # by another thread, which waits for this one to leave
                self._require_usable()
            for worker in self.workers:
                try:
                    if self._queues[worker]:
                        worker.check()
                except (WorkerDied, EnvTimeout) as error:
                    self._recovery.lose(worker, error)

    # Failures

    def fail(self, failure: Failure) -> NoReturn:
        """Raise it, and refuse all later calls."""
        self._recovery.fail(failure)

    def survivors(self) -> list[Worker]:
        """After a failure, drop every request. Returns the workers that can still be asked for their state."""
        return self._recovery.survivors()

    def _recover(self) -> None:
        """After an interrupt, bring every worker back to having nothing in hand."""
        stuck = self._recovery.replace_stuck()
        if self._setting:
            # Tried once, and not where a worker hung: the setting itself may be what hangs.
            (posts, note), self._setting = self._setting, None
            self._change([post for post in posts if post[0] not in stuck], note)
        for worker in stuck:
            announce_restart(worker.ids, "its worker did not answer after an interrupt")

    # Stopping

    def close(self, grace: float | None) -> None:
        """`stop` at the caller's wish. What an env's `close` raised is raised, unless something had failed before."""
        if self._stopped:
            return
        self._shut(grace)
        sound = not (self._recovery.failure or self._busy)
        self.stop(grace, raising=sound)
        if sound and self._deferred and not self._timed_out:
            name = self._deferred[0]
            warnings.warn(f"Calling `close` while waiting for a pending call to `{name}` to complete.", stacklevel=4)

    def stop(self, grace: float | None = None, raising: bool = False) -> None:
        """End the workers, or finish an interrupted `stop`.

        What an env's `close` raised is raised here if `raising`, and else is a warning.
        """
        self._shut(grace)
        with self._stopping:
            if self._stopped:
                return
            failures, complaints = self.backend.stop(grace)
            self._watch(None)  # the mapping goes with the last result that the caller holds
            self._stopped = True
        first = failures.pop(0) if failures and raising else None
        for text in [*complaints, *map(str, failures)]:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        if first:
            raise first.exception()

    def _shut(self, grace: float | None) -> None:
        """Refuse new calls, and let another thread's end. One that waits for workers gives up within a tick."""
        if not self.closed:
            self.closed = True
            self.turns.wait_out(PATIENCE if grace is None else max(grace, _LEAVE_GRACE))

    def after_fork(self) -> None:
        """In the child. Workers stay the parent's. Envs in the process itself were copied with it, and go on."""
        self.turns, self._stopping = Turns(), new_lock()  # their holders may not have come along
        if not self.backend.in_process:
            self.closed = self._stopped = True


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def _after_fork() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.after_fork()
