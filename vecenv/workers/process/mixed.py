"""Shared memory, with the first group in the caller's own process, so that no core switches between two processes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from vecenv.workers.base import Worker
from vecenv.workers.env_group import Request
from vecenv.workers.failures import Failure
from vecenv.workers.local import DummyWorker
from vecenv.workers.process.channel import take_if_all_empty
from vecenv.workers.process.shmem import ShmemCrew
from vecenv.workers.results import Slots


class MixedCrew(ShmemCrew):
    _own: Any = None

    def _start_slices(self, slices: list[range], cores: int) -> None:
        self._own = DummyWorker(self, len(slices[0]), "with caller_steps=True")
        super()._start_slices(slices[1:], cores - 1)
        self.workers = [self._own, *self._processes]

    def order(self) -> Sequence[Any]:
        return self.workers

    def attach(self, worker: Any, slots: Slots) -> None:
        if worker is self._own:
            worker.attach(slots)
        else:
            super().attach(worker, slots)

    def broadcast(self, request: Request, timeout: float) -> bool:
        if not self._ring(request):
            self._own.post(request)
            return False
        quiet = self._own.run(request)
        if self._processes:
            self._waiter.wait_for_all(timeout)
        if not quiet:
            return False
        if take_if_all_empty(self._waiter.channels):
            return True
        self._own.replies = [(None, None)]
        return False

    def wait(self, timeout: float) -> Iterable[Worker]:
        if self._own.requests or self._own.replies:
            yield self._own  # the others are looked at afterwards, since they work meanwhile
            timeout = 0
        yield from super().wait(timeout)

    def resync(self) -> list[Worker]:
        self._own.forget()
        return super().resync()

    def stop(self, grace: float) -> tuple[list[Failure], list[str]]:
        # The processes first: their end is bounded, and an env here may hang.
        try:
            failures, complaints = super().stop(grace)
        finally:
            # The group is let go, since it has views of the shared block.
            own = vars(self._own).pop("group").close() if self._own else []
        return own + failures, complaints
