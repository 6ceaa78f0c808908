"""A set of worker processes: posting to them, waiting for them, replacing and ending them."""

from __future__ import annotations

import contextlib
import math
import pickle
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vecenv import system
from vecenv.system import interrupts
from vecenv.system.thread_pools import OpenMP
from vecenv.workers.messages import ECHO, Reply, Request, Setup, decode_reply
from vecenv.workers.pool import RESYNC_GRACE, Host, PoolOptions, Report, Worker
from vecenv.workers.process.channel import ONE_EMPTY, Frame, frame, send_again, take_if_all_empty
from vecenv.workers.process.child import THREAD_VARIABLES
from vecenv.workers.process.closing import close_envs
from vecenv.workers.process.launch import Child
from vecenv.workers.process.origin import Origin
from vecenv.workers.process.placement import give_orders, home_cores
from vecenv.workers.process.tactics import Place, Tactic
from vecenv.workers.process.waiting import Waiter

_NOTHING_TO_SAY = ((0, None),)


class Encoder:
    """Requests as frames. The last is kept, since it often goes to every worker, and again in the next step."""

    def __init__(self) -> None:
        self.last: tuple[Any, bytes] = (None, b"")

    def encode(self, request: Request) -> bytes:
        if request is not self.last[0]:
            self.last = (request, frame(request.encode()))
        return self.last[1]


class ProcessWorker(Worker):
    def __init__(self, ids: range, host: Host | bytes, backlog: set[ProcessWorker], encoder: Encoder) -> None:
        super().__init__(ids)
        self.host = host
        self.child: Any = None
        self.variables: dict[str, str] = {}  # of its environment, beyond the parent's
        # Frames read while a send was blocked. The socket no longer shows them, so the set's backlog does.
        self._early: list[Frame] = []
        self._backlog = backlog
        self._encode = encoder.encode
        self._lost: Exception | None = None
        self.construction_grace = math.inf  # the first construction has no limit

    def adopt(self, child: Child | None) -> None:
        self.child, self._lost = child, None
        self.forget()

    def forget(self) -> None:
        self._early = []
        self._backlog.discard(self)

    def post(self, request: Request) -> None:
        self.send(self._encode(request))

    def post_all(self, requests: Iterable[Request]) -> None:
        self.send(*map(self._encode, requests))

    def send(self, *frames: bytes) -> None:
        try:
            self.child.channel.send_all(frames, self._blocked)
        except (ConnectionError, EOFError):
            self._backlog.add(self)

    def _blocked(self) -> None:
        # The worker may itself be blocked on a large reply.
        self.child.channel.wait(0.05, read=True, write=True)
        self._early += self.child.channel.receive()
        self._backlog.add(self)
        try:
            self.check()
        except RuntimeError as error:
            self._lost = error
            raise EOFError from None

    def take(self) -> Iterable[Reply]:
        if (frames := self.frames()) is ONE_EMPTY:
            return _NOTHING_TO_SAY
        return [decode_reply(body, tail) for body, tail in frames]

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
        self.child.check_progress(self.construction_grace)


class ProcessSet:
    """`replace`, `abandon`, `resync`, `order`, `wait` and `stop` are as in `Pool`.

    Until `steer` is called, everyone waits asleep and wherever the scheduler likes.
    """

    def __init__(self, options: PoolOptions) -> None:
        self._options, self._origin = options, Origin.here()
        self.workers: list[ProcessWorker] = []
        self._guard: Any = None
        self._backlog: set[ProcessWorker] = set()
        self._encoder = Encoder()
        self.waiter = Waiter()
        self._core = system.core_finder()
        self._steered: tuple[Tactic, int] | None = None  # what every worker has been told, with the caller's core

    def start(self, hosts: Mapping[range, Host | bytes]) -> None:
        """The hosts are pickled, unless the workers are forked."""
        OpenMP.end_before_forks()
        self._order = self.workers = [ProcessWorker(*pair, self._backlog, self._encoder) for pair in hosts.items()]
        self.homes = home_cores(len(hosts))
        with interrupts.deferred():
            self._guard = system.Guard(self._origin.path)
        alike: dict[Any, list[ProcessWorker]] = {}  # those that can be forks of one interpreter, which saves imports
        cloning = self._options.context is None and system.can_clone()
        for number, worker in enumerate(self.workers):
            worker.variables = self._variables(number)
            alike.setdefault(frozenset(worker.variables.items()) if cloning else number, []).append(worker)
        # All are launched before any is spoken to, so that they start side by side.
        for first, *others in alike.values():
            self._launch(first, bool(others))
        for first, *others in alike.values():
            if others:
                self._clone(first, others)
        for worker in self.workers:
            self._set_up(worker)

    def _variables(self, number: int) -> dict[str, str]:
        threads, own = self._options.threads, self._options.variables
        limits = {} if threads is None else dict.fromkeys(THREAD_VARIABLES, str(threads))
        return {**limits, **(own(number) if own else {})}

    def _launch(self, worker: ProcessWorker, cloning: bool = False) -> None:
        inherited = None if isinstance(worker.host, bytes) else worker.host
        self._steered = None
        with interrupts.deferred():  # no process may run that `stop` does not know of
            worker.adopt(Child(worker.ids, self._options.timeout))
            worker.child.launch(self._options, self._origin.for_worker(worker.variables), inherited, cloning)
            self._watch(worker)

    def _clone(self, first: ProcessWorker, others: list[ProcessWorker]) -> None:
        first.child.channel.wait(None, read=True)  # for its imports
        with interrupts.deferred():
            for worker in others:
                worker.adopt(Child(worker.ids, self._options.timeout))
            first.child.clone([worker.child for worker in others])
            for worker in others:
                self._watch(worker)

    def _watch(self, worker: ProcessWorker) -> None:
        self._guard.watch(worker.child.pid, worker.child.tag, self._options.nested)
        self.waiter.add(worker.child.channel, worker)

    def _set_up(self, worker: ProcessWorker) -> None:
        host = worker.host if isinstance(worker.host, bytes) else None
        worker.send(frame(pickle.dumps(Setup(worker.ids, host, self._origin.argv, worker.child.tag))))

    def steer(self, tactic: Tactic) -> None:
        """Have everyone wait in this way from now on. Call it again and again, since the caller's core may change."""
        if (steered := (tactic, self._core())) == self._steered:
            return
        self._steered, core = None, steered[1]
        cores: Sequence[int | None] = [core if tactic.place is Place.CALLERS else None] * len(self.workers)
        homes = dict(zip(self.workers, self.homes if self.homes and tactic.place is Place.OWN else cores, strict=True))
        for worker, home in homes.items():
            give_orders(worker.child.status.orders, tactic.spin, home)
        # The worker on this core comes last, since waking it may take the core before the others have been asked.
        self._order = sorted(self.workers, key=lambda worker: homes[worker] == core)
        self.waiter.spins, self._steered = tactic.spin, steered

    def order(self) -> Sequence[ProcessWorker]:
        return self._order

    def post_to_all(self, request: Request) -> bool:
        """False means that there is news already, which only `wait` will find."""
        last, data = self._encoder.last
        if request is last and send_again(self.waiter.channels, data):
            return True
        for worker in self.order():
            worker.post(request)
        return not self._backlog

    def wait_for_all(self, timeout: float, take: bool = True) -> bool:
        """Until each has answered. True means that every reply was None, and is taken; that needs `take`."""
        if self._backlog:
            return False
        self.waiter.wait_for_all(timeout)
        return take and take_if_all_empty(self.waiter.channels)

    def wait(self, timeout: float) -> Iterable[Worker]:
        if self._backlog:
            waiting = list(self._backlog)
            self._backlog.clear()
            return waiting
        return self.waiter.wait(timeout)

    def replace(self, worker: ProcessWorker) -> None:
        if worker.child is not None:
            # It stays the worker's child until it is gone, so that after an interrupt `stop` or a retry ends it.
            with interrupts.deferred():
                worker.child.channel.torn = True
                self.waiter.remove(worker.child.channel)
                self.abandon(worker)
                worker.child.release()
        self._launch(worker)
        self._set_up(worker)

    def abandon(self, worker: ProcessWorker) -> None:
        if worker.child:
            self._guard.end([worker.child.pid])

    def resync(self) -> list[Worker]:
        token = secrets.token_bytes(16)
        countdown = system.Countdown(RESYNC_GRACE)
        waiting = [worker for worker in self.workers if worker.child and not worker.child.channel.torn]
        synced = []

        def give_up() -> None:
            raise EOFError

        for worker in waiting:
            worker.forget()
            with contextlib.suppress(ConnectionError, EOFError):
                worker.child.channel.write(frame(Request(ECHO, (token,)).encode()), give_up)
        while waiting and not countdown.over():
            time.sleep(0.001)
            for worker in list(waiting):
                try:
                    if worker.child.channel.skip_to(token):
                        synced.append(worker)
                        waiting.remove(worker)
                except EOFError:
                    waiting.remove(worker)
        return [worker for worker in self.workers if worker not in synced]

    def stop(self, grace: float | None) -> Report:
        children = [worker.child for worker in self.workers if worker.child]
        try:
            return close_envs([child for child in children if child.exit_code() is None], self._guard, grace)
        finally:
            with interrupts.deferred():  # Ctrl-C cuts the envs' time short, but not this, which is bounded
                for child in children:
                    if not child.pid:  # first, since the start may have failed for want of descriptors
                        child.release()
                if self._guard:
                    self._guard.end([child.pid for child in children])
                    for child in children:
                        child.release()
                    self._guard.stop()
                for worker in self.workers:
                    worker.adopt(None)
