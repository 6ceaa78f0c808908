"""One env group in the caller's own process. Its requests run when the caller waits for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from vecenv.packing import pack_copy, pack_data
from vecenv.workers.base import Answer, Backend, Report, Worker
from vecenv.workers.env_group import make_group
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import Request
from vecenv.workers.results import ResultBlock


class LocalWorker(Worker):
    """Holds envs 0 to `count - 1`."""

    def __init__(self, backend: Backend, count: int, refuser: str) -> None:
        if backend.options.env_timeout is not None:
            raise ValueError(
                f"env_timeout={backend.options.env_timeout} cannot be kept {refuser}: an env in your own process "
                "cannot be stopped. Use backend='shmem' at its defaults, or leave env_timeout out"
            )
        super().__init__(range(count))
        self.group = make_group(self.ids, backend.factories.__getitem__, backend.options.rules, [0, 0], remote=False)
        self._requests: deque[Request] = deque()
        self._answers: list[Answer] = []  # to requests that were run at once

    def attach(self, block: ResultBlock) -> None:
        # Views of its own, so that the group's columns of objects are not the ones handed out.
        self.group.attach(ResultBlock(block.plan, block.memory), self.rows)

    def run(self, request: Request) -> bool:
        """Answer a request now. True means that the reply was None; any other is left for `take`."""
        if (reply := self.group.handle(request)) is not None:
            self._answers = [(reply, None)]
        return reply is None

    def leave_empty_reply(self) -> None:
        """Have `take` give the None that `run` kept back."""
        self._answers = [(None, None)]

    def has_news(self) -> bool:
        return bool(self._requests or self._answers)

    def forget(self) -> None:
        self._requests.clear()
        self._answers = []

    def post(self, request: Request) -> None:
        self._requests.append(request)

    def take(self) -> Iterable[Answer]:
        if self._answers:
            answers, self._answers = self._answers, []
            return answers
        return ((self.group.handle(self._requests.popleft()), None),) if self._requests else ()

    def close(self) -> list[Failure]:
        """The group is let go, since it has views of a block that may be shared."""
        failures = self.group.close() if "group" in vars(self) else []
        vars(self).pop("group", None)  # last, so that a second call closes the envs that an interrupted one left
        return failures


class LocalBackend(Backend):
    in_process = True
    shares_memory = True
    pack_actions = staticmethod(pack_copy)
    pack_argument = staticmethod(pack_data)

    def start(self) -> None:
        self.workers = [LocalWorker(self, len(self.factories), "by the dummy backend")]
        self.envs = self.workers[0].group.envs

    def attach(self, worker: LocalWorker, block: ResultBlock) -> None:
        worker.attach(block)

    def broadcast(self, request: Request, timeout: float) -> bool:
        return self.workers[0].run(request)  # type: ignore[no-any-return]

    def wait(self, timeout: float) -> Iterable[Worker]:
        return self.workers

    def replace(self, worker: LocalWorker) -> None:
        worker.forget()

    def resync(self) -> list[Worker]:
        self.workers[0].forget()
        return []

    def stop(self, grace: float | None) -> Report:
        return [failure for worker in self.workers for failure in worker.close()], []
