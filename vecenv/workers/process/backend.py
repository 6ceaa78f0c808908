"""Groups in child processes, with everything sent over a socket."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import secrets
import select
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from vecenv.errors import name_envs
from vecenv.machine import usable_cores
from vecenv.packing import pack_for_worker
from vecenv.workers.base import Crew, Worker
from vecenv.workers.env_group import Reply, Request
from vecenv.workers.failures import Failure
from vecenv.workers.process import launch as process
from vecenv.workers.process import openmp
from vecenv.workers.process.channel import ONE_EMPTY, Frame, frame
from vecenv.workers.process.child import Setup
from vecenv.workers.process.placement import core_finder, home_cores
from vecenv.workers.process.waiting import Waiter
from vecenv.workers.results import Slots
from vecenv.workers.shipping import ship

# The longest that a worker or the parent spins before it sleeps.
_SPIN = 1e-3
# After an interrupt, a worker has this long to finish what it was doing before it is replaced.
RESYNC_GRACE = 2.0
_NOTHING_TO_SAY = ((None, None),)


def attach_request(slots: Slots, rebuild_grace: float) -> Request:
    plan = slots.plan
    layouts = pack_for_worker((plan.observations, plan.actions))
    return "_attach", 0, None, (layouts, plan.num_envs, plan.count, rebuild_grace)


class Encoder:
    """Requests as frames. The last is kept, since it often goes to every worker, and again in the next step."""

    def __init__(self) -> None:
        self.last: tuple[Any, bytes] = (None, b"")

    def encode(self, request: Request) -> bytes:
        if request is not self.last[0]:
            self.last = (request, frame(pickle.dumps(request, pickle.HIGHEST_PROTOCOL)))
        return self.last[1]


class ProcessWorker(Worker):
    def __init__(self, ids: range, factories: Any, backlog: set[ProcessWorker], encoder: Encoder) -> None:
        super().__init__(ids)
        self.factories = factories
        self.child: Any = None
        # Frames read while a send was blocked. The socket no longer shows them, so the crew's backlog does.
        self._early: list[Frame] = []
        self._backlog = backlog
        self._encode = encoder.encode
        self._lost: Exception | None = None
        self._rebuild_grace = math.inf  # the first construction has no limit

    def adopt(self, child: process.Child | None) -> None:
        self.child, self._lost = child, None
        self.forget()

    def forget(self) -> None:
        self._early = []
        self._backlog.discard(self)

    def post(self, request: Request) -> None:
        if request[0] == "_attach":  # read here, since on Ray this object is the actor's
            self._rebuild_grace = request[3][3]
        try:
            self.child.channel.send(self._encode(request), self._blocked)
        except (ConnectionError, EOFError):
            self._backlog.add(self)

    def _blocked(self) -> None:
        # The worker may itself be blocked on a large reply.
        self.child.channel.wait(select.POLLIN | select.POLLOUT, 0.05)
        self._early += self.child.channel.receive()
        self._backlog.add(self)
        try:
            self.check()
        except RuntimeError as error:
            self._lost = error
            raise EOFError from None

    def take(self) -> Iterable[tuple[Reply, Any]]:
        if (frames := self.frames()) is ONE_EMPTY:
            return _NOTHING_TO_SAY
        return [(pickle.loads(body) if body else None, tail) for body, tail in frames]

    def frames(self) -> Sequence[Frame]:
        if self._early:
            frames, self._early = self._early, []
            return frames
        if self._lost:
            raise self._lost
        try:
            return self.child.channel.receive()  # type: ignore[no-any-return]
        except EOFError:
            raise self.child.death() from None

    def check(self) -> None:
        if self._lost:
            raise self._lost
        if self.child.exit_code() is not None:
            raise self.child.death()
        self.child.check_progress(self._rebuild_grace)


class SubprocCrew(Crew):
    _block_fd = -1
    _guard: Any = None
    _processes: Sequence[ProcessWorker] = ()

    def start(self) -> None:
        cores = usable_cores()
        slices = self.split(cores)
        if 2 * len(slices) > cores:
            self.slow_from = openmp.worth_it_from(cores)
        self._start_slices(slices, cores)

    def _start_slices(self, slices: list[range], cores: int) -> None:
        if self.options.context == "fork":
            self.open(slices, [self.factories[ids.start : ids.stop].__getitem__ for ids in slices], cores)
        else:
            self.open(slices, ship(self.factories, slices), cores)

    def open(self, slices: list[range], sources: list[Any], cores: int) -> None:
        """Start a worker for each slice of ids, with its source of factories, on `cores` cores of their own."""
        if os.name != "posix":
            raise OSError("worker processes need Linux or macOS. Use the dummy backend here")
        # With more workers than cores, a spin only takes time from one that has work.
        self._spin = _SPIN if len(slices) <= cores else 0.0
        self._waiter = Waiter(self._spin)
        self._backlog: set[ProcessWorker] = set()
        self._encoder = Encoder()
        pairs = zip(slices, sources, strict=True)
        self.workers = self._processes = [ProcessWorker(*pair, self._backlog, self._encoder) for pair in pairs]
        self._cores = dict(zip(self._processes, home_cores(len(slices)), strict=True))
        self._core = core_finder(any(core is not None for core in self._cores.values()))
        self._order: tuple[int | None, Sequence[Any]] = (None, self._processes)  # with the core that it is for
        self._guard = process.Guard()
        # All are launched before any is spoken to, so that they start side by side.
        for worker in self._processes:
            self._launch(worker)
        for worker in self._processes:
            self._set_up(worker)

    def _launch(self, worker: ProcessWorker) -> None:
        inherited = worker.factories if self.options.context == "fork" else None
        worker.adopt(process.Child(worker.ids, self.options, self._block_fd, inherited))
        self._guard.tell("+", worker.child)
        self._waiter.add(worker.child.channel, worker)

    def _set_up(self, worker: ProcessWorker) -> None:
        shipped = None if self.options.context == "fork" else worker.factories
        worker.post(
            ("_setup", 0, None, Setup(worker.ids, shipped, self.rules, sys.argv, self._spin, self._cores[worker]))
        )

    def attach(self, worker: ProcessWorker, slots: Slots) -> None:
        worker.post(attach_request(slots, self.rebuild_grace))

    def order(self) -> Sequence[Any]:
        # The worker on this core comes last, since waking it may take the core before the others have been asked.
        if (core := self._core()) != self._order[0]:
            self._order = (core, sorted(self._processes, key=lambda worker: self._cores[worker] == core))
        return self._order[1]

    def wait(self, timeout: float) -> Iterable[Worker]:
        if self._backlog:
            waiting = list(self._backlog)
            self._backlog.clear()
            return waiting
        return self._waiter.wait(timeout)

    def replace(self, worker: ProcessWorker) -> None:
        if worker.child is not None:
            # It stays the worker's child until it is gone, so that after an interrupt `stop` or a retry ends it.
            worker.child.channel.torn = True
            self._waiter.remove(worker.child.channel)
            self.abandon(worker)
            worker.child.release()
        self._launch(worker)
        self._set_up(worker)

    def resync(self) -> list[Worker]:
        token = secrets.token_bytes(16)
        deadline = time.monotonic() + RESYNC_GRACE
        waiting = [worker for worker in self._processes if worker.child and not worker.child.channel.torn]
        synced = []

        def give_up() -> None:
            raise EOFError

        for worker in waiting:
            worker.forget()
            with contextlib.suppress(ConnectionError, EOFError):
                worker.child.channel.write(frame(pickle.dumps(("_echo", 0, None, token))), give_up)
        while waiting and time.monotonic() < deadline:
            time.sleep(0.001)
            for worker in list(waiting):
                try:
                    if worker.child.channel.skip_to(token):
                        synced.append(worker)
                        waiting.remove(worker)
                except EOFError:
                    waiting.remove(worker)
        return [worker for worker in self._processes if worker not in synced]

    def stop(self, grace: float) -> tuple[list[Failure], list[str]]:
        children = [worker.child for worker in self._processes if worker.child]
        failures: list[Failure] = []
        complaints = []
        try:
            alive = [child for child in children if child.exit_code() is None]
            for child in alive:
                child.hang_up()
            deadline = time.monotonic() + grace
            for child in alive if grace else ():
                exited, report = child.wait(deadline), child.status.report()
                if report is not None:
                    failures += report
                elif exited:
                    complaints.append(str(child.death()))
                else:
                    ids, phase = child.doing()
                    complaints.append(
                        f"{name_envs(ids)} was still in {phase} {grace:g} s after close(), and was killed"
                    )
        finally:
            for worker in self._processes:
                worker.adopt(None)
            if self._guard:
                process.sweep(children, self._guard)
                for child in children:
                    child.release()
                self._guard.stop()
        return failures, complaints

    def abandon(self, worker: ProcessWorker) -> None:
        if worker.child:
            process.sweep([worker.child], self._guard)
