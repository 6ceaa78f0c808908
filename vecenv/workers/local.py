"""An object in the caller's own process. Its requests run when the caller waits for them."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from vecenv.data.packing import pack_copy, pack_data
from vecenv.failures import Failure
from vecenv.workers.hosting import Hosted
from vecenv.workers.messages import Reply, Request
from vecenv.workers.pool import Host, Pool, PoolOptions, Report, Worker


class LocalWorker(Worker):
    def __init__(self, ids: range, host: Host, options: PoolOptions, refuser: str) -> None:
        if options.timeout is not None:
            raise ValueError(
                f"env_timeout={options.timeout} cannot be kept {refuser}: an env in your own process "
                "cannot be stopped. Use backend='shmem' at its defaults, or leave env_timeout out"
            )
        if options.variables is not None:
            raise ValueError(
                f"worker_env_vars cannot be set {refuser}: some envs are in your own process. Set os.environ yourself, "
                "or use backend='shmem' at its defaults"
            )
        super().__init__(ids)
        self.hosted: Any = Hosted(host, ids, [0, 0], remote=False)
        self._requests: deque[Request] = deque()
        self._values: list[Any] = []  # of the requests that have run and are unanswered, in their order

    def forget(self) -> None:
        self._requests, self._values = deque(), []
        if background := self.hosted.background():
            background.settle()

    def post(self, request: Request) -> None:
        self._requests.append(request)

    def run(self, request: Request) -> bool:
        """Run the only request now. True means that its value was None; any other is left for `take`."""
        if (value := self.hosted.run(request)) is not None:
            self._values = [value]
        return value is None

    def leave_none(self) -> None:
        """Have `take` give the None that `run` kept back."""
        self._values = [None]

    def has_news(self, timeout: float = 0.0) -> bool:
        if self._values and not self._requests and (background := self.hosted.background()):
            background.wait(0 if any(map(_done, self._values)) else timeout)
        return bool(self._requests) or any(map(_done, self._values))

    def take(self) -> Iterable[Reply]:
        while self._requests:
            self._values.append(value := self.hosted.run(self._requests.popleft()))
            if _done(value):
                break
        values, self._values, replies = self._values, [], []
        for value in values:
            if _done(value):
                replies.append((len(self._values), value.result() if isinstance(value, Future) else value))
            else:
                self._values.append(value)
        return replies

    def close(self) -> list[Failure]:
        """The object is let go, since it may have views of shared memory."""
        failures = self.hosted.object.close() if self.hosted else []
        self.hosted = None  # last, so that a second call closes what an interrupted one left
        return failures


def _done(value: Any) -> bool:
    return not isinstance(value, Future) or value.done()


class LocalPool(Pool):
    in_process = True
    pack_copy = staticmethod(pack_copy)
    pack = staticmethod(pack_data)

    def __init__(self, options: PoolOptions) -> None:
        super().__init__(dataclasses.replace(options, num_workers=1))

    def _default_size(self) -> int:
        return 1

    def _start(self, hosts: dict[range, Host]) -> None:
        self.workers = [LocalWorker(ids, host, self.options, "by the dummy backend") for ids, host in hosts.items()]

    def _broadcast(self, request: Request) -> bool:
        return self.workers[0].run(request)  # type: ignore[no-any-return]

    def _ready(self, timeout: float) -> Iterable[Worker]:
        return self.workers if self.workers[0].has_news(timeout) else ()

    def _replace(self, worker: LocalWorker) -> None:
        worker.forget()

    def _resync(self) -> list[Worker]:
        self.workers[0].forget()
        return []

    def stop(self, grace: float | None) -> Report:
        return [failure for worker in self.workers for failure in worker.close()], []
