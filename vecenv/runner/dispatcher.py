"""Jobs out to a pool of env groups and replies back in: what may start, what is in flight, and what follows a failure.

Whoever uses a dispatcher holds its `turns` from the first check to the reading of the results. Only `close` and `stop`
are called without.
"""

from __future__ import annotations

import contextlib
import enum
import math
import multiprocessing
import multiprocessing.util
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from vecenv import arguments, system
from vecenv.data.packing import Bulk
from vecenv.envs.arguments import Result
from vecenv.errors import EnvError, VecEnvError, name_envs
from vecenv.failures import Failure, noted
from vecenv.runner.jobs import Job
from vecenv.runner.options import Options
from vecenv.runner.restarts import Restarts, announce_restart
from vecenv.runner.turns import Turns
from vecenv.system.interrupts import new_lock
from vecenv.workers.messages import Request
from vecenv.workers.pool import PATIENCE, TICK, Pool, Worker

# Seconds that `close` waits at least for another thread to notice it and leave.
_LEAVE_GRACE = 1.0
# Seconds that envs get to close after a failed start.
_FAILED_GRACE = 1.0
_NOTHING_TO_SAY = Result()


class _State(enum.Enum):
    READY = enum.auto()
    MOVING = enum.auto()  # requests and replies. Found by a later call, it tells of an interrupt, and a reset is owed
    FAILED = enum.auto()


_READY, _MOVING, _FAILED = _State  # a global is quicker to read than a member


class Dispatcher:
    def __init__(self, pool: Pool, options: Options, num_envs: int, owner: str) -> None:
        """`owner` is what errors call the object that this serves."""
        self.pool, self.options, self.num_envs, self._owner, self._pid = pool, options, num_envs, owner, os.getpid()
        self.restarts = Restarts(pool, options, num_envs)
        self.turns, self._stopping = Turns(), new_lock()
        self.closed = self._stopped = False
        self._told: set[str] = set()  # the topics that the user has heard of
        self._state = _READY
        self._failure: tuple[type[VecEnvError], str, list[int], str]  # as text: no frames are kept alive
        self._unfinished: Job | None = None  # one that is to reach all of its envs or none
        self._deferred: tuple[str, Job] | None = None  # the *_async call that has not been waited for
        self._timed_out = False  # whether a wait for it has run out
        self._in_flight: dict[int, Job] = {}  # by env: sent, and not yet received
        self._arrived: list[Job] = []  # those of them that have finished
        self._driver = 0  # the thread that last left something deferred or in flight
        system.at_fork(after_in_child=_after_fork)
        _dispatchers.add(self)

    # Starting

    @contextlib.contextmanager
    def starting(self, owner: object) -> Iterator[None]:
        """End the workers if the block fails, and otherwise when `owner` is dropped, or at exit.

        That comes ahead of multiprocessing's own joins, and never in a forked child.
        """
        self._finalizer = multiprocessing.util.Finalize(owner, self.stop, exitpriority=10)
        try:
            yield
        except BaseException:
            self.stop(_FAILED_GRACE)
            self._finalizer.cancel()
            raise

    def build(self, host_of: Callable[[range], Any]) -> list[Any]:
        """Start the workers, which each get a `GroupHost`, and construct the envs. Returns their descriptions."""
        self.pool.start(self.num_envs, host_of)
        self.workers: list[Worker] = self.pool.workers
        self.worker_of = [worker for worker in self.workers for _ in worker.ids]
        job = self.run(_Starting(self, Request("build")))
        own = job.unpacked(range(self.num_envs), "its spaces or metadata")
        return [one or own[worker.ids.start] for one, worker in zip(own, self.worker_of, strict=True)]

    def attach(self, request: Request, block: Any = None) -> None:
        """End the start-up with a request that every new worker gets too. `block` is where results will be."""
        self.run(_Starting(self, request))
        self.block = block
        self.restarts.begin(request, block)

    # What may start

    def require_idle(self, verb: str, ids: Sequence[int] | None, queue: bool = False) -> None:
        """Raise unless `verb` can start in these envs now.

        With `queue`, it may go behind what another thread has left in flight. It must then write no rows.
        """
        if self._state is _READY and not (self.closed or self._deferred or self._in_flight):
            return
        self.require_ready()
        if queue and self._driver != threading.get_ident():
            return
        if self._deferred and self._timed_out and self._deferred[0] == "call":
            self.resume("call", None)  # the caller has given up on its values
        if self._deferred:
            name = self._deferred[0]
            raise AlreadyPendingCallError(
                f"Calling `{verb}_async` while waiting for a pending call to `{name}` to complete. "
                f"Call `{name}_wait` first.",
                name,
            )
        if flying := (self._in_flight.keys() if ids is None else self._in_flight.keys() & ids):
            raise AlreadyPendingCallError(
                f"cannot {verb} {name_envs(sorted(flying))}: in flight. Call `recv` first.", "step"
            )

    def awaited(self) -> bool:
        """Whether an `*_async` call stands that the caller has not given up on."""
        return bool(self._deferred) and not self._timed_out and self._state is _READY

    def interrupted(self) -> bool:
        return self._state is _MOVING and not self.closed

    def unsound(self) -> bool:
        """Whether it is open, and the envs cannot be asked for anything."""
        return self._state is not _READY and not self.closed

    def require_sound(self) -> None:
        """Raise if it is closed or has failed."""
        if self.closed:
            forked = ", as it is in any forked child" if os.getpid() != self._pid else ""
            raise ClosedEnvironmentError(f"Trying to operate on `{self._owner}`, which is closed{forked}.")
        if self._state is _FAILED:
            kind, text, ids, phase = self._failure
            raise kind(f"the runner failed earlier and can only be closed. The failure was: {text}", ids, phase)

    def require_ready(self) -> None:
        self.require_sound()
        if self._state is _MOVING:
            raise VecEnvError(
                "an earlier call was interrupted or went wrong, so the envs' state is unknown. Call reset() first"
            )

    def settle(self, reset_owed: bool = True) -> None:
        """Wait out and drop what is in flight, and recover from an interrupt. A full reset must follow, if owed."""
        self.require_sound()
        if self._state is _MOVING:
            self._recover()
        self._state = _MOVING
        self._deferred, self._timed_out, self._in_flight = None, False, {}
        self._wait(self.pool.idle)
        self._arrived = []
        if not reset_owed:
            self._state = _READY

    # Submitting and waiting

    def listen(self) -> None:
        """Take in replies, waiting a tick at most for one."""
        self.require_ready()
        with self._moving():
            self._receive(TICK)

    def divide(self, ids: Sequence[int] | None) -> list[tuple[Worker, list[int] | None, Any]]:
        """For each worker with a part in `ids`: itself, its ids (None for all), and their rows in `ids`."""
        if ids is None:
            return [(worker, None, worker.rows) for worker in self.workers]
        rows: dict[Worker, list[int]] = {}
        for row, i in enumerate(ids):
            rows.setdefault(self.worker_of[i], []).append(row)
        return [(worker, [ids[row] for row in own], own) for worker, own in rows.items()]

    def run(self, job: Job) -> Job:
        """Submit a job, and wait for it."""
        with self._moving():
            self._unfinished = job if job.all_or_none else None
            job.post(self.pool, job.posts)
            self._wait_for(job)
            self._unfinished = None
        return job

    def broadcast(self, job: Job, request: Request) -> bool:
        """The short way to `run` a job that is one request to every worker. True means that all answered None."""
        self._state = _MOVING
        if self.restarts.on:
            self._wait(self.pool.idle)  # a call that killed its worker has raised without waiting for the new one
        if not (quiet := self.pool.broadcast(request, job)):
            job.waiting, job.values = len(self.workers), []
            while job.waiting:
                self._receive(TICK)
        self._state = _READY
        return quiet

    def submit(self, job: Job) -> Job:
        """Leave a job with the workers. Any later wait may finish it."""
        self.require_ready()
        with self._moving():
            job.post(self.pool, job.posts)
        return job

    def defer(self, name: str, job: Job) -> None:
        """Submit a job for `resume`."""
        with self._moving():
            self._driver, self._deferred = threading.get_ident(), (name, job)
            job.post(self.pool, job.posts)

    def resume(self, name: str, timeout: float | None) -> Any:
        self.require_ready()
        if not self._deferred or self._deferred[0] != name:
            raise NoAsyncCallError(f"Calling `{name}_wait` without any prior call to `{name}_async`.", name)
        job = self._deferred[1]
        with self._moving():
            self._wait_for(job, math.inf if timeout is None else time.monotonic() + timeout)
        if job.waiting:
            self._timed_out = True
            raise multiprocessing.TimeoutError(f"The call to `{name}_wait` has timed out after {timeout} second(s).")
        self._deferred, self._timed_out = None, False
        return job

    def send(self, jobs: Sequence[Job]) -> None:
        """Submit jobs, of different envs, for `receive`."""
        with self._moving():
            self._driver = threading.get_ident()
            tagged: dict[Worker, list[tuple[Job, Request]]] = {worker: [] for worker in self.pool.order()}
            for job in jobs:
                self._in_flight.update(dict.fromkeys(job.ids or (), job))
                job.waiting, job.sent = len(job.posts), time.perf_counter()
                for worker, request in job.posts:
                    tagged[worker].append((job, request))
            for worker, own in tagged.items():
                if own:
                    self.pool.submit_all(worker, own)

    def receive(self, count: int | None, deadline: float = math.inf, only: Job | None = None) -> list[Job]:
        """The `count` jobs (None: all in flight) that finish first, or by the deadline; or `only` that one."""
        self.require_idle("step", ())
        flying = len(self._in_flight)
        if not flying and deadline == math.inf:
            raise NoAsyncCallError("Calling `recv` with no env in flight. Call `send` first.", "step")
        with self._moving():
            if only is not None:
                self._wait(lambda: not only.waiting)
            jobs = self._taken([only] if only else self._first(min(count or flying, flying), deadline))
        return jobs

    def receive_after(self, awaited: Sequence[Job], or_idle: bool) -> list[Job]:
        """All the jobs that have finished, at least one, by the time that these have, `or_idle` all of a worker's."""

        def enough() -> bool:
            idle = or_idle and any(not worker.unanswered for job in self._arrived for worker, _ in job.posts)
            return idle or not any(job.waiting for job in awaited)

        self.require_idle("step", ())
        with self._moving():
            self._wait(lambda: (self._arrived and enough()) or self.pool.idle())
            if not self.pool.idle() and not self.pool.in_process:
                self._receive(0.0)
            jobs = self._taken(sorted(self._arrived, key=lambda job: [*(job.ids or ())]))
        return jobs

    def _taken(self, jobs: list[Job]) -> list[Job]:
        for job in jobs:
            self._arrived.remove(job)
            for i in job.ids or ():
                del self._in_flight[i]
        return jobs

    def _first(self, count: int, deadline: float) -> list[Job]:
        arrived, flying = self._arrived, len(self._in_flight)
        if len(arrived) < flying and len(self.workers) > 1:
            self._receive(0.0)  # an env that finished earlier may not have been heard yet
        self._wait(lambda: len(arrived) >= count or self.pool.idle(), deadline)
        if count == flying:
            arrived.sort(key=lambda job: [*(job.ids or ())])  # the order says nothing here, so make it repeatable
        elif self.pool.one_clock:
            arrived.sort(key=lambda job: job.finished)
        return arrived[:count]

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        self._state = _MOVING
        yield
        self._state = _READY

    def _wait_for(self, job: Job, deadline: float = math.inf) -> None:
        if deadline == math.inf and job.waiting == len(self.workers) and all(one.unanswered for one in self.workers):
            self.pool.wait_for_all()
        self._wait(lambda: not job.waiting, deadline)

    def _wait(self, done: Callable[[], Any], deadline: float = math.inf) -> None:
        while not done():
            self._receive(max(0.0, min(TICK, deadline - time.monotonic())))
            if time.monotonic() >= deadline:
                return

    # Replies and failures

    def _receive(self, timeout: float) -> None:
        self.pool.wait(timeout, self._answered, self._lost)
        if self.closed:  # by another thread, which waits for this one to leave
            self.require_sound()

    def _answered(self, worker: Worker, job: Job, request: Request, reply: Any) -> None:
        job.waiting -= 1
        if reply is None and not self.restarts.on:
            return
        result, rows = reply if type(reply) is Bulk else (reply, None)
        if isinstance(result, Failure):  # outside any one env, as of an info's key that does not pickle
            problem = f"a request or its results cannot be passed on ({result.summary})"
            result = Result(failures=(Failure.named(problem, result.env_ids, job.phase, result.exception()),))
        result = result or _NOTHING_TO_SAY
        if result.journal:
            self.restarts.follow(result.journal)
        if result.advice:
            for topic in filter(self._is_news, result.advice):
                warnings.warn(result.advice[topic], RuntimeWarning, stacklevel=2)
        if result.values:
            job.values.append((worker.ids.start, result.values))
        job.receive(worker, request, result, rows)
        if self._in_flight and not job.waiting and job.ids and self._in_flight.get(job.ids[0]) is job:
            job.finished = result.finished
            self._arrived.append(job)

    def _is_news(self, topic: str) -> bool:
        """True once for each topic, and always for none."""
        news = not topic or topic not in self._told
        self._told.add(topic)
        return news

    def charge(self, failure: Failure) -> None:
        """`fail`, unless a restart may answer it."""
        if failure.ours or not self.restarts.charge(failure.env_ids, failure.phase):
            self.fail(failure)

    def fail(self, failure: Failure) -> NoReturn:
        """Raise it, and refuse all later calls."""
        self._told.add(failure.topic)
        self._failure, self._state = (EnvError, str(failure), failure.env_ids, failure.phase), _FAILED
        raise failure.exception() if failure.ours else self._counted(failure.exception())

    def _lost(self, worker: Worker, error: VecEnvError) -> None:
        if not self.restarts.charge(error.env_ids, error.phase):
            self._failure = type(error), str(error).partition("\n")[0], error.env_ids, error.phase
            self._state = _FAILED
            self.pool.abandon(worker)
            raise self._counted(error)
        with self._replacing(worker):
            spared = self.restarts.replace(worker, error)
        announce_restart(worker.ids, str(error), spared)

    def _counted(self, error: BaseException) -> BaseException:
        if self.restarts.on and isinstance(error, Exception):
            return noted(error, f"not restarted (max_restarts={self.options.max_restarts} failures in a row)")
        return error

    @contextlib.contextmanager
    def _replacing(self, worker: Worker) -> Iterator[None]:
        try:
            yield
        except (VecEnvError, OSError) as error:
            text = f"{name_envs(worker.ids)} got no new worker: {error}"
            self._failure, self._state = (VecEnvError, text, [*worker.ids], "construct"), _FAILED
            raise

    @contextlib.contextmanager
    def survivors(self) -> Iterator[list[Worker]]:
        """After a failure: the workers that can still be asked for their state, within the block."""
        try:
            stuck = self.restarts.stuck()
            yield [worker for worker in self.workers if worker not in stuck]
        finally:
            self._state = _FAILED

    def _recover(self) -> None:
        """After an interrupt, bring every worker back to having nothing in hand."""
        stuck = self.restarts.stuck()
        for worker in stuck:
            with self._replacing(worker):
                self.restarts.replace(worker, None)
        if job := self._unfinished:
            # Tried once, and not where a worker hung: the job itself may be what hangs.
            self._unfinished, job.waiting = None, 0
            job.post(self.pool, [post for post in job.posts if post[0] not in stuck])
            self._wait_for(job)
        for worker in stuck:
            announce_restart(worker.ids, "its worker did not answer after an interrupt")

    # Stopping

    def close(self, grace: float | None) -> None:
        """`stop` at the caller's wish. What an env's `close` raised is raised, unless something had failed before."""
        if not self._stopped:
            self._shut(grace)
            sound = self._state is _READY
            self.stop(grace, raising=sound)
            if sound and self._deferred and not self._timed_out:
                text = f"Calling `close` while waiting for a pending call to `{self._deferred[0]}` to complete."
                warnings.warn(text, stacklevel=4)
        self._finalizer.cancel()  # last, so that it finishes a close that was interrupted

    def stop(self, grace: float | None = None, raising: bool = False) -> None:
        """End the workers, or finish an interrupted `stop`.

        What an env's `close` raised is raised here if `raising`, and else is a warning.
        """
        self._shut(grace)
        with self._stopping:
            if self._stopped:
                return
            failures, complaints = self.pool.stop(grace)
            self._let_go()
            self._stopped = True
        failures = [failure for failure in failures if self._is_news(failure.topic)]
        first = next((failure for failure in failures if raising and not failure.mild), None)
        for text in [*complaints, *(str(failure) for failure in failures if failure is not first)]:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        if first:
            raise first.exception()

    def _shut(self, grace: float | None) -> None:
        """Refuse new calls, and let another thread's end. One that waits for workers gives up within a tick."""
        if not self.closed:
            self.closed = True
            self.turns.wait_out(PATIENCE if grace is None else max(grace, _LEAVE_GRACE))

    def _let_go(self) -> None:
        """Of the result block, whose mapping then goes with the last result that the caller holds."""
        self.block = None
        self.restarts.end()
        self._in_flight, self._arrived, self._unfinished = {}, [], None
        for worker in self.pool.workers:
            worker.unanswered.clear()

    def after_fork(self) -> None:
        """In the child. Workers stay the parent's. Envs in the process itself were copied with it, and go on."""
        self.turns, self._stopping = Turns(), new_lock()  # their holders may not have come along
        if not self.pool.in_process:
            self.closed = self._stopped = True


class _Starting(Job):
    """One request to every worker, whose first failure ends the start-up."""

    phase = "construct"

    def __init__(self, dispatcher: Dispatcher, request: Request) -> None:
        super().__init__([(worker, request) for worker in dispatcher.workers])
        self._dispatcher = dispatcher

    def receive(self, worker: Worker, request: Request, result: Result, rows: Any) -> None:
        for failure in result.failures:
            self._dispatcher.fail(failure)


def grace_of(timeout: float | None, terminate: bool) -> float | None:
    """The seconds that these arguments of `close` give the envs, or None for as long as they work."""
    grace = None if timeout is None else arguments.number("timeout", timeout)
    return 0.0 if terminate else grace


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


def _after_fork() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.after_fork()
