"""The small file that a worker shares with its parent, and that outlives the worker's death.

| three int64s | orders | mailbox to the worker | mailbox to the parent | stack dumps ... | closing report |
"""

from __future__ import annotations

import mmap
import os
import pickle

from vecenv import system
from vecenv.failures import Failure
from vecenv.workers.process.channel import MAILBOX_SIZE

# Written by the worker: the env and phase that its group is in, the requests it has begun, and where its report starts.
DOING, BEGUN, _REPORT = range(3)
# Written by the parent: how and where the worker waits. See `placement.py`.
SPINS, CORE = range(2)
_HEAD = 64
_MAPPED = _HEAD + 2 * MAILBOX_SIZE


class StatusFile:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._map = mmap.mmap(fd, _MAPPED)
        with memoryview(self._map) as view:
            self.words, self.orders = view[:24].cast("q"), view[24:40].cast("q")
            self.to_worker, self.to_parent = view[_HEAD : _HEAD + MAILBOX_SIZE], view[_HEAD + MAILBOX_SIZE :]

    @classmethod
    def create(cls) -> StatusFile:
        fd = system.anonymous_file()
        try:
            os.write(fd, bytes(_MAPPED))  # which also moves the shared offset to where dumps go
            return cls(fd)
        except OSError:
            os.close(fd)
            raise

    def dumps(self) -> str:
        return self._read(_MAPPED, self.words[_REPORT]).decode(errors="replace").strip()

    def write_report(self, failures: list[Failure]) -> None:
        start = os.lseek(self.fd, 0, os.SEEK_END)
        os.write(self.fd, pickle.dumps(failures))
        self.words[_REPORT] = start

    def report(self) -> list[Failure] | None:
        """What the envs' `close` raised, or None if the worker has not got through them."""
        return list(pickle.loads(self._read(self.words[_REPORT]))) if self.words[_REPORT] else None

    def _read(self, start: int, end: int = 0) -> bytes:
        return system.read_at(self.fd, (end or os.fstat(self.fd).st_size) - start, start)

    def close(self) -> None:
        for view in (self.words, self.orders, self.to_worker, self.to_parent):
            view.release()
        self._map.close()
        os.close(self.fd)
