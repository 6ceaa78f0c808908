"""One group in the caller's own process. Its requests run when the caller waits for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from vecenv.parcels import seal_copy, seal_data
from vecenv.workers.base import Crew, Worker
from vecenv.workers.failures import Failure
from vecenv.workers.group import Group, Reply, Request
from vecenv.workers.slots import Slots


class DummyWorker(Worker):
    def __init__(self, group: Group) -> None:
        super().__init__(group.ids)
        self.group = group
        self.requests: deque[Request] = deque()

    def post(self, request: Request) -> None:
        self.requests.append(request)

    def take(self) -> Iterable[tuple[Reply, None]]:
        return ((self.group.handle(self.requests.popleft()), None),) if self.requests else ()


class DummyCrew(Crew):
    in_process = True
    shares_memory = True
    seal = staticmethod(seal_copy)
    seal_argument = staticmethod(seal_data)

    def start(self) -> None:
        if self.options.env_timeout is not None:
            raise ValueError(
                f"env_timeout={self.options.env_timeout} cannot be kept by the dummy backend, which has no process to "
                "stop. Use backend='shmem', or leave env_timeout out"
            )
        ids = range(len(self.factories))
        self.workers = [DummyWorker(Group(ids, self.factories.__getitem__, self.rules, [0], remote=False))]

    def attach(self, worker: DummyWorker, slots: Slots) -> None:
        # Views of its own, so that the group's columns of objects are not the ones handed out.
        worker.group.attach(Slots(slots.plan, slots.memory), worker.rows)

    def wait(self, timeout: float) -> Iterable[Worker]:
        return self.workers

    def replace(self, worker: DummyWorker) -> None:
        worker.requests.clear()

    def resync(self) -> list[Worker]:
        self.workers[0].requests.clear()
        return []

    def stop(self, grace: float) -> tuple[list[Failure], list[str]]:
        return [failure for worker in self.workers for failure in worker.group.close()], []
