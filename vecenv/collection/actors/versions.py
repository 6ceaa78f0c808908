"""How old the actors' weights are to each buffer that they have filled. Versions are each buffer's own."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vecenv.buffers.base import Buffer


@dataclass
class _Stamp:
    version: int  # of the rows that the newest weights make. Above `seen` while the buffer is owed a rise
    seen: int  # the buffer's own, when last looked at
    limited: bool  # by `max_staleness`
    taken: bool = False  # some weights were set at this version, or have acted at it


class Versions:
    def __init__(self) -> None:
        self._stamps: weakref.WeakKeyDictionary[Any, _Stamp] = weakref.WeakKeyDictionary()
        self._buffer: Any = None
        self._stamp: _Stamp | None = None

    @property
    def current(self) -> int | None:
        """That of the newest weights, in the buffer that is being filled."""
        return None if self._stamp is None else self._stamp.version

    def use(self, buffer: Any, limited: bool) -> None:
        """To a buffer that has not had them, the weights are as old as their arrival."""
        stamp = None
        if buffer is not None:
            now = _version_of(buffer)
            stamp = self._stamps.get(buffer)
            if stamp is None or now < stamp.seen:  # a load or a clear has begun the count anew
                stamp = self._stamps[buffer] = _Stamp(now, now, limited)
            _pay(buffer, stamp, now)
        self._buffer, self._stamp = buffer, stamp

    def note_acting(self) -> None:
        if self._stamp is not None:
            self._stamp.taken = True

    def note_new_weights(self) -> None:
        """Under `max_staleness` they get a version of their own, if the learner has not given them one."""
        for buffer, stamp in list(self._stamps.items()):
            if buffer is not self._buffer and not isinstance(buffer, Buffer):  # its processes may be gone
                del self._stamps[buffer]
                continue
            now = _version_of(buffer)
            forgotten = stamp.limited and stamp.taken and now == stamp.seen
            stamp.version, stamp.seen, stamp.taken = stamp.version + 1 if forgotten else now, now, True
            if buffer is self._buffer:
                _pay(buffer, stamp, now)

    def saved(self) -> dict[str, Any]:
        return {"first_version": self.current, "version_taken": self._stamp is not None and self._stamp.taken}

    def load(self, saved: Mapping[str, Any]) -> None:
        """From a state that was saved beside this buffer."""
        if self._stamp is not None and saved["first_version"] is not None:
            self._stamp.version = self._stamp.seen = min(saved["first_version"], _version_of(self._buffer))
            self._stamp.taken = saved.get("version_taken", False)


def _pay(buffer: Any, stamp: _Stamp, now: int) -> None:
    if stamp.version > now:
        buffer.version = stamp.version
    stamp.seen = stamp.version


def _version_of(buffer: Any) -> int:
    return getattr(buffer, "version", 0)  # a RolloutBuffer has none
