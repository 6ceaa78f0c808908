"""One group in the caller's own process. Its requests run when the caller waits for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from vecenv.packing import pack_copy, pack_data
from vecenv.workers.base import Crew, Worker
from vecenv.workers.env_group import Group, Reply, Request
from vecenv.workers.failures import Failure
from vecenv.workers.results import Slots


class DummyWorker(Worker):
    """Holds envs 0 to `count - 1`."""

    def __init__(self, crew: Crew, count: int, refuser: str) -> None:
        if crew.options.env_timeout is not None:
            raise ValueError(
                f"env_timeout={crew.options.env_timeout} cannot be kept {refuser}: an env in your own process cannot "
                "be stopped. Use backend='shmem' at its defaults, or leave env_timeout out"
            )
        super().__init__(range(count))
        self.group = Group(self.ids, crew.factories.__getitem__, crew.rules, [0], remote=False)
        self.requests: deque[Request] = deque()
        self.replies: list[tuple[Reply, None]] = []  # to requests that were run at once

    def attach(self, slots: Slots) -> None:
        # Views of its own, so that the group's columns of objects are not the ones handed out.
        self.group.attach(Slots(slots.plan, slots.memory), self.rows)

    def run(self, request: Request) -> bool:
        """Answer a request now. True means that the reply was None; any other is left for `take`."""
        if (reply := self.group.handle(request)) is not None:
            self.replies = [(reply, None)]
        return reply is None

    def forget(self) -> None:
        self.requests.clear()
        self.replies = []

    def post(self, request: Request) -> None:
        self.requests.append(request)

    def take(self) -> Iterable[tuple[Reply, None]]:
        if self.replies:
            replies, self.replies = self.replies, []
            return replies
        return ((self.group.handle(self.requests.popleft()), None),) if self.requests else ()


class DummyCrew(Crew):
    in_process = True
    shares_memory = True
    seal = staticmethod(pack_copy)
    seal_argument = staticmethod(pack_data)

    def start(self) -> None:
        self.workers = [DummyWorker(self, len(self.factories), "by the dummy backend")]

    def attach(self, worker: DummyWorker, slots: Slots) -> None:
        worker.attach(slots)

    def broadcast(self, request: Request, timeout: float) -> bool:
        return self.workers[0].run(request)  # type: ignore[no-any-return]

    def wait(self, timeout: float) -> Iterable[Worker]:
        return self.workers

    def replace(self, worker: DummyWorker) -> None:
        worker.forget()

    def resync(self) -> list[Worker]:
        self.workers[0].forget()
        return []

    def stop(self, grace: float) -> tuple[list[Failure], list[str]]:
        return [failure for worker in self.workers for failure in worker.group.close()], []
