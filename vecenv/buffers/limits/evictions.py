"""Rows that have left a buffer, until `on_evict` has taken them."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vecenv.buffers.batch import Batch
from vecenv.buffers.store import reading
from vecenv.buffers.store.rows import Rows
from vecenv.buffers.store.store import Store
from vecenv.errors import RateLimited


class _Held(NamedTuple):
    rows: Rows
    first: int
    batch: Batch
    refused: bool = False  # by a rate limiter behind the callback


class Evictions:
    """Rows are taken once the callback returns. If it fails, or is interrupted, they are offered again."""

    def __init__(self, on_evict: Callable[[Batch], object], lock: threading.RLock) -> None:
        self._on_evict, self._lock = on_evict, lock
        self._held: list[_Held] = []
        weakref.finalize(self, _warn_of_refused, self._held)

    @property
    def refused(self) -> bool:
        return any(held.refused for held in self._held[:1])

    def hold(self, store: Store, ids: np.ndarray) -> None:
        """Copy rows that the caller, who has the lock, is about to evict."""
        self._forget_unevicted()
        self._held.append(_Held(store.rows, int(ids[0]), reading.transitions(store, ids)))

    def report(self) -> None:
        """Called outside the lock, so the callback may use any buffer, this one included."""
        offered: list[_Held] = []
        returned: list[object] = []
        try:
            with self._lock:
                self._forget_unevicted()
                offered, self._held[:] = self._held[:], []
            if offered:
                batch = offered[0].batch if len(offered) == 1 else Batch.concatenate(held.batch for held in offered)
                returned.extend(map(self._on_evict, [batch]))  # no interrupt can part the return from this note of it
        except BaseException as error:
            if not returned:
                with self._lock:
                    self._held[:0] = [held._replace(refused=isinstance(error, RateLimited)) for held in offered]
            raise

    def _forget_unevicted(self) -> None:
        """An interrupt came between `hold` and the eviction."""
        if self._held and self._held[-1].first >= self._held[-1].rows.oldest:
            del self._held[-1]


def _warn_of_refused(waiting: list[_Held]) -> None:
    """Any other failure of the callback has been raised already."""
    if count := sum(len(held.batch) for held in waiting if held.refused):
        message = f"a buffer was dropped with {count} evicted rows that on_evict had refused; call its close() first"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
