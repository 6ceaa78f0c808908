"""A pool of processes on this machine, which measures how best to share the cores with the caller."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any

from vecenv import system
from vecenv.data.packing import pack_for_worker
from vecenv.system.machine import available_memory, describe_bytes, usable_cores
from vecenv.system.thread_pools import Crowd
from vecenv.workers.local import LocalWorker
from vecenv.workers.messages import Request
from vecenv.workers.pool import TICK, Host, Pool, PoolOptions, Report, Worker
from vecenv.workers.process.chooser import Chooser
from vecenv.workers.process.placement import LOOK_EVERY
from vecenv.workers.process.processes import ProcessSet
from vecenv.workers.process.tactics import SLEEP, Repertoire, Tactic

_MANY, _LEAST_BYTES = 128, 8_000_000  # workers, and the memory of each


class ProcessPool(Pool):
    """With `caller_steps`, the first object is in the caller's process, so that no core switches between two."""

    def __init__(self, options: PoolOptions, caller_steps: bool = False) -> None:
        super().__init__(options)
        self._caller_steps = caller_steps
        self._processes = ProcessSet(options)
        self._local: LocalWorker | None = None
        self._tactic: Tactic | None = None  # the one that is in force
        self._next_look = 0.0
        self._crowd = Crowd()
        self._frees: Any = None  # the threads that the tactic keeps off the cores during a wait

    def _default_size(self) -> int:
        return usable_cores()

    def _start(self, hosts: dict[range, Host]) -> None:
        if len(hosts) > _MANY and (needed := len(hosts) * _LEAST_BYTES) > available_memory():
            raise MemoryError(
                f"{len(hosts)} workers need at least {describe_bytes(needed)} of memory, which is not available. Lower "
                "num_workers; for envs that wait, pass threaded=True"
            )
        if self._caller_steps:
            first = next(iter(hosts))
            self._local = LocalWorker(first, hosts.pop(first), self.options, "with caller_steps=True")
        forked = self.options.context == "fork"
        self._processes.start(hosts if forked else {ids: pack_for_worker(host) for ids, host in hosts.items()})
        repertoire = Repertoire(len(hosts), bool(self._processes.homes), len(system.allowed_cores()) > 1)
        self._chooser = Chooser(SLEEP, repertoire.offers if hosts else lambda step: ())
        self.workers = [self._local, *self._processes.workers] if self._local else self._processes.workers

    def limit_construction(self, seconds: float) -> None:
        for worker in self._processes.workers:
            worker.construction_grace = seconds

    def wake_on(self, fd: int, wake: bool) -> None:
        self._processes.waiter.wake_on(fd, wake)

    def before_work(self, count: int) -> None:
        processes, now = self._processes, perf_counter()
        tactic = self._chooser.choose(now, processes.waiter.returned, count)
        if tactic is not self._tactic or now > self._next_look:
            self._tactic = None
            processes.steer(tactic)
            self._crowd.keep() if tactic.crowd else self._crowd.dismiss()
            self._frees = None if self._local else tactic.frees
            self._tactic, self._next_look = tactic, now + LOOK_EVERY
        if self._local and tactic.frees:
            tactic.frees.end()  # the caller is about to step envs, and not to wait

    def order(self) -> Sequence[Any]:
        return self.workers if self._local else self._processes.order()

    def _broadcast(self, request: Request) -> bool:
        processes, local = self._processes, self._local
        if local is None:
            if not processes.post_to_all(request):
                return False
            wait = processes.wait_for_all
            return self._frees.without(wait, TICK) if self._frees else wait(TICK)  # type: ignore[no-any-return]
        if not processes.post_to_all(request):
            local.post(request)
            return False
        quiet = local.run(request)
        if not processes.workers or processes.wait_for_all(TICK, take=quiet):
            return quiet
        if quiet:
            local.leave_none()
        return False

    def wait_for_all(self) -> None:
        if not self._local:
            wait = functools.partial(self._processes.wait_for_all, take=False)
            self._frees.without(wait, TICK) if self._frees else wait(TICK)

    def _ready(self, timeout: float) -> Iterable[Worker]:
        processes = self._processes
        if self._local and self._local.has_news():
            return self._local_first(self._local)
        if self._local and self._local.unanswered:  # its envs go on only while it is asked for news
            timeout = min(timeout, LOOK_EVERY)
        if self._frees and timeout and not processes.waiter.unread():
            return self._frees.without(processes.wait, timeout)  # type: ignore[no-any-return]
        return processes.wait(timeout)

    def _local_first(self, local: Worker) -> Iterable[Worker]:
        yield local  # the others are looked at afterwards, since they work meanwhile
        yield from self._processes.wait(0)

    def _replace(self, worker: Any) -> None:
        self._processes.replace(worker)

    def abandon(self, worker: Any) -> None:
        self._processes.abandon(worker)

    def _resync(self) -> list[Worker]:
        if self._local:
            self._local.forget()
        return self._processes.resync()

    def stop(self, grace: float | None) -> Report:
        # The processes first: their end is bounded, and an env here may hang.
        try:
            failures, complaints = self._processes.stop(grace)
        finally:
            self._crowd.dismiss()
            own = self._local.close() if self._local else []
        return own + failures, complaints
