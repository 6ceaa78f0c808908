"""Which rows are within `max_staleness` of the buffer's version.

Versions mostly rise with ids, and the stale rows are then the oldest. Chunks from several senders can arrive out of
version order. A row that is behind an earlier one is *late*, and can be stale among fresh ones.
Runs of late rows are noted.
"""

from __future__ import annotations

import bisect

import numpy as np

from vecenv.buffers.columns.memory import assign_together
from vecenv.buffers.store.rows import Rows

_NO_LIMIT = -(2**63)


class Staleness:
    def __init__(self, rows: Rows, most: int | None) -> None:
        self._rows, self._most = rows, most
        self.limit = _NO_LIMIT  # the lowest version that is fresh
        self._first = 0
        self._late = np.empty((3, 0), np.int64)  # each run's first id, the id after it, and its version
        self._newest = _NO_LIMIT  # the highest version among the rows that were searched for late ones
        self._followed = 0, _NO_LIMIT  # `rows.end` and `limit` at that search

    def set_version(self, version: int) -> None:
        rows, first, limit = self._rows, self._first, _NO_LIMIT
        if self._most is not None:
            if version < rows.version and len(rows):
                raise ValueError(
                    f"version cannot go back from {rows.version} to {version} while max_staleness applies to stored "
                    "rows; call clear() first"
                )
            limit, versions = max(version - self._most, _NO_LIMIT), rows.field["version"]
            if rows.ordered:
                first = bisect.bisect_left(
                    range(rows.end), limit, rows.oldest, key=lambda i: versions[i % len(versions)]
                )
            elif not len(rows):
                self._newest = _NO_LIMIT
        self._first, self.limit, rows.version = first, limit, version

    def first(self) -> int:
        """The id of the oldest row that is stored and fresh."""
        rows = self._rows
        if not rows.ordered and self._most is not None and self._followed != (rows.end, self.limit):
            self._follow()
        return max(self._first, rows.oldest)

    def holes(self, since: int = _NO_LIMIT) -> np.ndarray:
        """The stale runs after `first()`, of version `since` or later, as first ids and the ids after: shape [2, n]."""
        self.first()
        return self._late[:2, (self._late[2] >= since) & (self._late[2] < self.limit)]

    def fresh(self, start: int, stop: int) -> np.ndarray:
        """The runs of fresh rows in a range of ids, in that form. Some may be empty."""
        edges = np.concatenate([[start], self.holes().T.ravel(), [stop]])
        return edges.clip(min(max(start, self.first()), stop), stop).reshape(-1, 2).T

    def _follow(self) -> None:
        rows, versions, newest = self._rows, self._rows.field["version"], self._newest
        first, count = max(self._first, rows.oldest), 64
        while first < rows.end:
            fresh = versions[np.arange(first, min(first + count, rows.end)) % rows.capacity] >= self.limit
            first += int(fresh.argmax()) if fresh.any() else len(fresh)
            if fresh.any():
                break
            count = min(2 * count, 1 << 16)
        runs = [self._late[:, self._late[1].searchsorted(first, "right") :]]
        for ids, slots in rows.chunks(max(self._followed[0], first), rows.end):
            own = versions[slots]
            starts = np.append(0, np.flatnonzero(own[1:] != own[:-1]) + 1)
            found = np.stack([ids[starts], np.append(ids[starts[1:]], ids[-1] + 1), own[starts]])
            runs.append(found[:, found[2] < np.maximum(np.maximum.accumulate(found[2]), newest)])
            newest = max(newest, int(found[2].max()))
        late = np.concatenate(runs, axis=1)
        assign_together(self, _first=first, _late=late, _newest=newest, _followed=(rows.end, self.limit))


def size_of(runs: np.ndarray) -> int:
    return int((runs[1] - runs[0]).sum())


def nth(runs: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The members of some runs at these places, counting through the runs in turn."""
    ends = (runs[1] - runs[0]).cumsum()
    return np.asarray(places + (runs[1] - ends)[ends.searchsorted(places, "right")])
