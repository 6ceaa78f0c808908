"""The subproc and shmem backends: a set of processes, perhaps a shared block, and perhaps the caller as a worker."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from vecenv import interrupts, system
from vecenv.machine import available_memory, describe_bytes, usable_cores
from vecenv.system.thread_pools import Crowd
from vecenv.workers.base import Backend, Report, Worker
from vecenv.workers.local import LocalWorker
from vecenv.workers.options import Options
from vecenv.workers.process.chooser import Chooser
from vecenv.workers.process.placement import LOOK_EVERY
from vecenv.workers.process.processes import ProcessSet
from vecenv.workers.process.tactics import SLEEP, Repertoire, Tactic
from vecenv.workers.protocol import Request
from vecenv.workers.results import BlockPlan, ResultBlock
from vecenv.workers.shipping import ship


class ProcessBackend(Backend):
    """With `shared`, groups write to the parent's block, and the socket carries little more than a doorbell.

    With `caller_steps` as well, the first group is in the caller's process, so that no core switches between two.
    """

    def __init__(
        self, factories: Sequence[Callable[[], Any]], options: Options, shared: bool, caller_steps: bool = False
    ) -> None:
        super().__init__(factories, options)
        self.shares_memory, self._caller_steps = shared, caller_steps
        self._processes = ProcessSet(options)
        self._local: LocalWorker | None = None
        self._block_fd = -1
        self._tactic: Tactic | None = None  # the one that is in force
        self._next_look = 0.0
        self._crowd = Crowd()
        self._frees: Any = None  # the threads that the tactic keeps off the cores during a wait

    def start(self) -> None:
        if self.shares_memory:
            # Workers inherit the file while it is empty. It gets its size once they have reported their spaces.
            with interrupts.deferred():
                self._block_fd = system.anonymous_file()
        slices = self.split(usable_cores())
        if self._caller_steps:
            self._local = LocalWorker(self, len(slices.pop(0)), "with caller_steps=True")
        sources: list[Any]
        if self.options.context == "fork":
            sources = [self.factories[ids.start : ids.stop].__getitem__ for ids in slices]
        else:
            sources = ship(self.factories, slices)
        self._processes.start(slices, sources, self._block_fd)
        repertoire = Repertoire(len(slices), bool(self._processes.homes), len(system.allowed_cores()) > 1)
        self._chooser = Chooser(SLEEP, repertoire.offers if slices else lambda step: ())
        self.workers = [self._local, *self._processes.workers] if self._local else self._processes.workers

    def allocate(self, plan: BlockPlan) -> ResultBlock:
        if not self.shares_memory:
            return ResultBlock(plan)
        try:
            system.reserve(self._block_fd, plan.size)
        except OSError as error:
            raise MemoryError(
                f"the envs need {describe_bytes(plan.size)} of shared memory, which could not be reserved ({error}); "
                f"{describe_bytes(available_memory())} of memory is available. Use fewer envs, or backend='subproc'"
            ) from error
        return ResultBlock(plan, system.map_shared(self._block_fd, plan.size), shared=True)

    def attach(self, worker: Any, block: ResultBlock) -> None:
        if isinstance(worker, LocalWorker):
            worker.attach(block)
        else:
            super().attach(worker, block)

    def before_step(self, count: int) -> None:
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

    def broadcast(self, request: Request, timeout: float) -> bool:
        processes, local = self._processes, self._local
        if local is None:
            if not processes.post_to_all(request):
                return False
            wait = processes.wait_for_all
            return self._frees.without(wait, timeout) if self._frees else wait(timeout)  # type: ignore[no-any-return]
        if not processes.post_to_all(request):
            local.post(request)
            return False
        quiet = local.run(request)
        if not processes.workers or processes.wait_for_all(timeout, take=quiet):
            return quiet
        if quiet:
            local.leave_empty_reply()
        return False

    def wait_for_all(self, timeout: float) -> None:
        if not self._local:
            wait = functools.partial(self._processes.wait_for_all, take=False)
            self._frees.without(wait, timeout) if self._frees else wait(timeout)

    def wait(self, timeout: float) -> Iterable[Worker]:
        processes = self._processes
        if self._local and self._local.has_news():
            return self._local_first(self._local)
        if self._frees and timeout and not processes.waiter.unread():
            return self._frees.without(processes.wait, timeout)  # type: ignore[no-any-return]
        return processes.wait(timeout)

    def _local_first(self, local: Worker) -> Iterable[Worker]:
        yield local  # the others are looked at afterwards, since they work meanwhile
        yield from self._processes.wait(0)

    def replace(self, worker: Any) -> None:
        self._processes.replace(worker)

    def abandon(self, worker: Any) -> None:
        self._processes.abandon(worker)

    def resync(self) -> list[Worker]:
        if self._local:
            self._local.forget()
        return self._processes.resync()

    def stop(self, grace: float | None) -> Report:
        # The processes first: their end is bounded, and an env here may hang.
        try:
            failures, complaints = self._processes.stop(grace)
        finally:
            if self._block_fd >= 0:
                fd, self._block_fd = self._block_fd, -1  # a second `stop` finishes an interrupted one
                os.close(fd)
            self._crowd.dismiss()
            own = self._local.close() if self._local else []
        return own + failures, complaints
