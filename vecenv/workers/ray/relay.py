"""What a Ray actor runs: one worker process, and a relay of its requests and replies.

The envs live in the actor's child and not in the actor, so that the actor outlives a crash or a hang of theirs and can
name it, with the signal and the stack, as a local parent does.
"""

from __future__ import annotations

import sys
import time
from concurrent import futures
from typing import Any

from vecenv.errors import EnvTimeout, WorkerDied
from vecenv.workers.pool import PoolOptions, Report
from vecenv.workers.process.channel import frame
from vecenv.workers.process.processes import ProcessSet

# An actor runs one call at a time, so none may wait for long: the next could be the one that closes it.
_PATIENCE = 0.1


class Relay:
    _stopping: futures.Future[Report] | None = None

    def open(self, ids: range, host: bytes, options: PoolOptions, import_path: list[str]) -> None:
        sys.path += [entry for entry in import_path if entry not in sys.path]
        self._processes = ProcessSet(options)
        self._processes.start({ids: host})
        self._worker = self._processes.workers[0]
        self._owed, self._silent = 0, False

    def placed(self) -> None:
        """Returns once the actor is running."""

    def exchange(self, messages: list[bytes]) -> list[tuple[bytes, Any]] | WorkerDied | EnvTimeout:
        """Pass on any requests. Returns the frames that come back soon, or why the worker is lost."""
        self._worker.send(*map(frame, messages))
        self._owed += len(messages)
        # Requests queued behind a slow env do not each wait for it.
        deadline = time.monotonic() + (0 if self._silent and messages else _PATIENCE)
        try:
            while self._owed:
                left = deadline - time.monotonic()
                if self._processes.wait(max(left, 0)) and (frames := self._worker.frames()):
                    self._owed, self._silent = self._owed - len(frames), False
                    return [(bytes(body), tail and bytes(tail)) for body, tail in frames]
                if left <= 0:
                    self._silent = True
                    self._worker.check()
                    break
        except (WorkerDied, EnvTimeout) as error:
            self._processes.abandon(self._worker)
            self._owed = 0
            return error
        return []

    def limit_construction(self, seconds: float) -> None:
        self._worker.construction_grace = seconds

    def replace(self) -> None:
        self._processes.replace(self._worker)
        self._owed = 0

    def resync(self) -> bool:
        self._owed = 0
        return not self._processes.resync()

    def stop(self, grace: float | None) -> Report | None:
        """None while the envs are still closing. Asking again and again tells a slow close from a frozen node."""
        if not hasattr(self, "_processes"):
            return [], []
        if self._stopping is None:
            self._stopping = futures.ThreadPoolExecutor(1).submit(self._processes.stop, grace)
        return self._stopping.result() if futures.wait([self._stopping], _PATIENCE).done else None
