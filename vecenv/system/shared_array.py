"""Bytes that several processes of one machine map. The system frees them with their last user, however that ends."""

from __future__ import annotations

import os
import weakref
from typing import Any

from vecenv import system
from vecenv.system import interrupts


class SharedArray:
    """Zeroed bytes over an anonymous file. `memory` is a ctypes array, which keeps its mapping for as long as it lives.

    Any process of this user on this machine can `open` the `handle`, until the array is closed or dropped here.
    A pickle holds only the handle, and unpickling opens it.
    """

    memory: Any

    def __init__(self, size: int, *, reserve: bool = True) -> None:
        """With `reserve` it takes its pages now, or raises `OSError`. Otherwise each is taken as it is written."""
        with interrupts.deferred():
            self._own(system.anonymous_file(), None)
        try:
            (system.reserve if reserve else system.extend_file)(self._fd, size)
            self.remap()
        except BaseException:
            self.close()  # or the traceback would hold the pages
            raise

    @classmethod
    def open(cls, handle: Any) -> SharedArray:
        """Raises `OSError` on another machine, and once the owner has let the array go."""
        array = cls.__new__(cls)
        array._own(system.open_offer(handle), handle)  # noqa: SLF001
        array.remap()
        return array

    def _own(self, fd: int, opened: Any) -> None:
        self._fd, self._opened = fd, opened
        self._close = weakref.finalize(self, os.close, fd)
        self._close.atexit = False  # other exit hooks may still use it
        self._offer: Any = system.Offer(fd)

    @property
    def handle(self) -> Any:
        """Small and picklable. Ask for it each time: it depends on what this process is allowed at the moment."""
        self._require_open()
        return self._opened or self._offer.handle()

    def grow(self, size: int) -> None:
        """Add zeros, unreserved. Earlier `memory` stays valid, and other processes see the new part after `remap`."""
        self._require_open()
        system.extend_file(self._fd, size)
        self.remap()

    def remap(self) -> None:
        """Make `memory` all of the array, as it is now."""
        self._require_open()
        self.memory = system.map_shared(self._fd, os.fstat(self._fd).st_size)

    def close(self) -> None:
        """Let go of it now. Views of `memory` stay valid."""
        self.memory = self._offer = None
        self._close()

    def _require_open(self) -> None:
        if not self._close.alive:
            raise ValueError("the shared array is closed")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArray.open, (self.handle,)
