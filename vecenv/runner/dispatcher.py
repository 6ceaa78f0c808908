"""Requests out to a backend and replies back in: what is in flight, and the failures and interrupts that meet it.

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
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from vecenv import system
from vecenv.errors import EnvError, EnvTimeout, VecEnvError, WorkerDied, name_envs
from vecenv.packing import Unsendable, unpack_of_env
from vecenv.runner.restarts import RestartLog, announce_restart
from vecenv.runner.turns import Turns
from vecenv.workers.base import Backend, Worker
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import WRITES_ROWS, Reply, Request, Verb
from vecenv.workers.results import SPARE, ResultBlock

# Seconds between checks for a worker that is dead or stuck with its channel still open.
_TICK = 0.05
# Seconds that envs get to close, unless `close` is given a timeout.
CLOSE_GRACE = 3.0
# Seconds that `close` waits at least for another thread to notice it and leave.
_LEAVE_GRACE = 1.0
_EMPTY = Reply()
_T = TypeVar("_T")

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


class Dispatcher:
    def __init__(self, backend: Backend, owner: str) -> None:
        """`owner` is what errors call the object that this serves."""
        self.backend, self._owner, self._pid = backend, owner, os.getpid()
        self.num_envs = len(backend.factories)
        self.log = RestartLog(self.num_envs, backend.options)
        self.turns, self._stopping = Turns(), threading.RLock()
        self.closed = self._stopped = False
        self._block: Any = None
        self._restarts = False  # not while the envs are first built
        self._next_check = 0.0
        self._unanswered: dict[Worker, deque[tuple[Job, Request]]] = {}
        self._deferred: tuple[str, Job] | None = None  # the *_async call that has not been waited for
        self._timed_out = False  # whether a wait for it has run out
        self._in_flight: set[int] = set()  # sent, and not yet received
        self._arrived: list[Job] = []  # the finished jobs among those
        self._driver = 0  # the thread that last left something deferred or in flight
        self._setting: tuple[Posts, Callable[[Job], None]] | None = None  # what `change` has begun and not finished
        self._unfinished: set[Worker] = set()  # being replaced: it may run, and not know what its envs were
        # True while requests and replies are being moved. Found true afterwards, it tells of an interrupt.
        self._busy = False
        self._failure: tuple[type[VecEnvError], str, list[int], str] | None = None  # as text: no frames kept alive
        _dispatchers.add(self)

    # Starting

    def build(self) -> list[tuple[Any, ...]]:
        """Start the workers and construct the envs. Returns what each env reports of itself."""
        self.backend.start()
        self.workers: list[Worker] = self.backend.workers
        self.worker_of = [worker for worker in self.workers for _ in worker.ids]
        self._unanswered = {worker: deque() for worker in self.workers}
        job = self.submit(Job(), [(worker, Request(Verb.BUILD)) for worker in self.workers])
        self.wait(job)
        reports = job.unpacked(range(self.num_envs), "its spaces or metadata", "construct")
        return [report or reports[worker.ids.start] for report, worker in zip(reports, self.worker_of, strict=True)]

    def attach(self, block: ResultBlock) -> None:
        self._block = block
        self.log.watch(block)
        for worker in self.workers:
            self.backend.attach(worker, block)
        self._restarts = self.backend.options.max_restarts > 0

    # What may start

    def require_idle(self, verb: str, ids: Sequence[int] | None, queue: bool = False) -> None:
        """Raise unless `verb` can start in these envs now.

        With `queue`, it may go behind what another thread has left in flight. It must then write no rows.
        """
        if not (self.closed or self._failure or self._busy or self._deferred or self._in_flight):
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
        return self._busy and not (self.closed or self._failure)

    def unsound(self) -> bool:
        """Whether it is open, and the envs cannot be asked for anything."""
        return not self.closed and bool(self._busy or self._failure)

    def require_sound(self) -> None:
        """Raise if it is closed or has failed."""
        if self.closed or self._failure:
            self._require_usable()

    def _require_usable(self) -> None:
        if self.closed:
            forked = ", as it is in any forked child" if os.getpid() != self._pid else ""
            raise ClosedEnvironmentError(f"Trying to operate on `{self._owner}`, which is closed{forked}.")
        if self._failure:
            kind, text, ids, phase = self._failure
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
        self._arrived.clear()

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
        if len(posts) == len(self.workers):
            requests = dict(posts)
            posts = [(worker, requests[worker]) for worker in self.backend.order()]
        for worker, request in posts:
            worker.post(request)
            self._unanswered[worker].append((job, request))
            job.waiting += 1
        return job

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
        if self._restarts and any(self._unanswered.values()):
            self._drain()  # a call that killed its worker has raised without waiting for the new one
        self._busy = True
        if self.backend.broadcast(request, _TICK):
            if self._restarts:
                self.log.note_results([*range(self.num_envs)], request.slot, True, ())
            values = []
        else:
            job = Job(None, request.slot)
            job.waiting, values = len(self.workers), job.values
            for unanswered in self._unanswered.values():
                unanswered.append((job, request))
            while job.waiting:
                self._receive(_TICK)
        self._busy = False
        return values

    def wait(self, job: Job) -> Job:
        self._busy = True
        if job.waiting == len(self.workers) and all(self._unanswered.values()):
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
        self._arrived.remove(job)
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
        if len(self._arrived) < flying and len(self.workers) > 1:
            self._poll(0.0)  # an env that finished earlier may not have been heard yet
        while len(self._arrived) < wanted and any(self._unanswered.values()):
            if not self._poll(float("inf") if deadline is None else deadline):
                break
        self._busy = True
        self._arrived.sort(key=lambda job: job.finished)
        jobs, self._arrived = self._arrived[:wanted], self._arrived[wanted:]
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
        while any(self._unanswered.values()):
            self._receive(_TICK)

    def _receive(self, timeout: float) -> None:
        for worker in self.backend.wait(timeout):
            try:
                answers = worker.take()
            except (WorkerDied, EnvTimeout) as error:
                self._lose(worker, error)
                continue
            for reply, rows in answers:
                job, request = self._unanswered[worker].popleft()
                job.waiting -= 1
                if reply is not None or rows is not None or self._restarts:
                    self._digest(worker, job, request, reply or _EMPTY, rows)
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + _TICK
            if self.closed:  # by another thread, which waits for this one to leave
                self._require_usable()
            for worker in self.workers:
                try:
                    if self._unanswered[worker]:
                        worker.check()
                except (WorkerDied, EnvTimeout) as error:
                    self._lose(worker, error)

    def _digest(self, worker: Worker, job: Job, request: Request, reply: Reply, rows: Any) -> None:
        values, objects, failures, entries, job.finished = reply
        if entries and self.log.journal is not None:
            self.log.journal.follow(entries)
        if values:
            job.values.append((worker.ids.start, values))
        if request.verb is Verb.COLLECT:
            self.log.note_steps(values.stepped if values else [])
            for failure in failures:
                self._charge(failure)
            if failed := [i for failure in failures for i in failure.env_ids]:
                self._restart(worker, failed, [], failed)
            for failure in failures:
                announce_restart(failure.env_ids, str(failure))
            return
        if request.verb not in WRITES_ROWS:
            for failure in failures:
                if request.verb is Verb.BUILD:
                    self.fail(failure)
                job.note_error(failure.env_ids[0], failure.exception())
            return
        if rows is not None:
            self._block.absorb(request.slot, request.ids or worker.rows, rows)
        if objects:
            try:
                self._block.absorb_objects(request.slot, request.ids or worker.ids, objects)
            except Unsendable as error:
                self.fail(Failure.unsendable(error, "reset" if request.verb is Verb.RESET else "step"))
        for failure in failures:
            if not failure.ours and (mistake := self._mistake(request, failure)):
                raise _noted(failure.exception(), mistake)  # left as by an interrupt: a reset mends it
            self._charge(failure)
        if self._restarts:
            failed = [i for failure in failures for i in failure.env_ids]
            self.log.note_reply(request, [i for i in request.ids or worker.ids if i not in failed], values)
            if failed:
                self._restart(worker, failed, [(job, request._replace(ids=failed))], failed)
            for failure in failures:
                announce_restart(failure.env_ids, str(failure))
        if request.verb is Verb.TIMED_STEP and not job.waiting:
            self._arrived.append(job)

    # Failures

    def fail(self, failure: Failure) -> NoReturn:
        """Raise it, and refuse all later calls."""
        self._failure = (EnvError, str(failure), failure.env_ids, failure.phase)
        raise failure.exception() if failure.ours else self._counted(failure.exception())

    def _charge(self, failure: Failure) -> None:
        """`fail`, unless a restart may answer it."""
        if failure.ours or not self._restarts or not self.log.charge(failure.env_ids, failure.phase):
            self.fail(failure)

    def _mistake(self, request: Request, failure: Failure) -> str | None:
        """What the caller did wrong, if that explains an env's exception. Some envs accept it, so it is let through."""
        if request.verb is Verb.RESET:
            return request.payload.doubt  # type: ignore[no-any-return]
        if self.log.never_reset(failure.env_ids):
            return "It was stepped before its first reset. Call reset() first"
        return None

    def _counted(self, error: BaseException) -> BaseException:
        if self._restarts and isinstance(error, Exception):
            return _noted(error, f"not restarted (max_restarts={self.backend.options.max_restarts} failures in a row)")
        return error

    def _lose(self, worker: Worker, error: VecEnvError) -> None:
        """A worker is dead or stuck."""
        culprits, unanswered = error.env_ids if error.phase != "idle" else [], self._unanswered[worker]
        if not self._restarts or not self.log.charge(error.env_ids, error.phase):
            self._failure = (type(error), str(error).partition("\n")[0], error.env_ids, error.phase)
            self.backend.abandon(worker)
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
            self.backend.replace(worker)
        except (VecEnvError, OSError) as error:
            text = f"{name_envs(worker.ids)} got no new worker: {error}"
            self._failure = (VecEnvError, text, [*worker.ids], "construct")
            raise
        self.backend.attach(worker, self._block)

    def _restart(
        self, worker: Worker, ids: list[int], again: list[tuple[Job, Request]], culprits: list[int]
    ) -> list[int]:
        """Have these envs rebuilt, and ask again for what they still owe. Returns those that are played back."""
        spared = self.log.bystanders(ids, culprits)
        self.submit(Job(), [(worker, self.log.rebuild_request(ids, self.backend.pack_actions, True, spared))])
        for job, request in again:
            self.submit(job, [(worker, self.log.repeated(request, culprits, spared))])
        return spared

    def _recover(self) -> None:
        """After an interrupt, bring every worker back to having nothing in hand."""
        silent = self.backend.resync()
        stuck = [worker for worker in self.workers if worker in silent or worker in self._unfinished]
        for unanswered in self._unanswered.values():
            unanswered.clear()
        for worker in stuck:
            self._replace(worker)
            request = self.log.rebuild_request(list(worker.ids), self.backend.pack_actions, announce=False)
            self.submit(Job(), [(worker, request)])
            self._unfinished.discard(worker)
        if self._setting:
            # Tried once, and not where a worker hung: the setting itself may be what hangs.
            (posts, note), self._setting = self._setting, None
            self._change([post for post in posts if post[0] not in stuck], note)
        for worker in stuck:
            announce_restart(worker.ids, "its worker did not answer after an interrupt")

    # Stopping

    def close(self, grace: float) -> None:
        """`stop` at the caller's wish. What an env's `close` raised is raised, unless something had failed before."""
        if self._stopped:
            return
        self._shut(grace)
        sound = not (self._failure or self._busy)
        self.stop(grace, raising=sound)
        if sound and self._deferred and not self._timed_out:
            name = self._deferred[0]
            warnings.warn(f"Calling `close` while waiting for a pending call to `{name}` to complete.", stacklevel=4)

    def stop(self, grace: float = CLOSE_GRACE, raising: bool = False) -> None:
        """End the workers, or finish an interrupted `stop`.

        What an env's `close` raised is raised here if `raising`, and else is a warning.
        """
        self._shut(grace)
        with self._stopping:
            if self._stopped:
                return
            failures, complaints = self.backend.stop(grace)
            self._block = None  # the mapping goes with the last result that the caller holds
            self.log.watch(None)
            self._stopped = True
        first = failures.pop(0) if failures and raising else None
        for text in [*complaints, *map(str, failures)]:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        if first:
            raise first.exception()

    def _shut(self, grace: float) -> None:
        """Refuse new calls, and let another thread's end. One that waits for workers gives up within a tick."""
        if not self.closed:
            self.closed = True
            self.turns.wait_out(max(grace, _LEAVE_GRACE))

    def after_fork(self) -> None:
        """In the child. Workers stay the parent's. Envs in the process itself were copied with it, and go on."""
        self.turns, self._stopping = Turns(), threading.RLock()  # their holders may not have come along
        if not self.backend.in_process:
            self.closed = self._stopped = True


def _noted(error: BaseException, note: str) -> BaseException:
    error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), note]
    return error


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def _after_fork() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.after_fork()


system.at_fork(after_in_child=_after_fork)
