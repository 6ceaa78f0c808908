"""A hosted object, from its worker's side."""

from __future__ import annotations

from typing import Any

from vecenv.failures import Failure, read_mark
from vecenv.workers.pool import Host


class Hosted:
    def __init__(self, host: Host, ids: range, status: Any, remote: bool) -> None:
        self.object, self._ids, self._status = host(status, remote), ids, status

    def run(self, request: tuple[str, tuple[Any, ...]]) -> Any:
        """The method's value, or its exception as a `Failure`."""
        method, args = request
        try:
            value = getattr(self.object, method)(*args)
        except Exception as error:
            value = self.failure(error)
        self._status[0] = 0  # not after an exit or an interrupt, which the mark is to explain
        return value

    def background(self) -> Any:
        """What must be driven, on this thread, for the object's futures to finish. Mostly None."""
        return getattr(self.object, "background", None)

    def failure(self, error: Exception) -> Failure:
        return Failure(error, [*self._ids], read_mark(self._status[0])[1].label)
