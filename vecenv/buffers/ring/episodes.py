"""An index of the whole episodes among the stored rows. It is made when episodes are first asked for."""

from __future__ import annotations

import numpy as np

from vecenv.buffers.memory import assign_together, zeros
from vecenv.buffers.ring.rows import MID_EPISODE, Rows
from vecenv.errors import NotEnoughData


class Episodes:
    """A whole episode is a segment that ended by termination or truncation, and whose first row is stored.

    So what comes before a cut is never one. What follows is, unless it is known to start in mid-episode.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._origin = zeros(rows.capacity, (), np.int64)  # the id of each row's first row; -1 if that is missing
        self._bounds = np.empty((2, 0), np.int64)  # each episode's first and last id, by the first
        self._indexed = 0

    @property
    def nbytes(self) -> int:
        return self._origin.nbytes + self._bounds.nbytes

    def whole(self, oldest: int) -> np.ndarray:
        """The first and last ids, shaped [2, episodes], of those that start at `oldest` or later."""
        rows = self._rows
        for ids, slots in rows.chunks(max(self._indexed, rows.oldest), rows.end):
            self._index(ids, slots)
        return self._bounds[:, self._bounds[0].searchsorted(oldest) :]

    def ids(self, first: int, last: int) -> np.ndarray:
        runs = [self._origin[low:high] == first for low, high in self._rows.slot_ranges(first, last + 1)]
        return first + np.flatnonzero(np.concatenate(runs))

    def choose(self, count: int, rng: np.random.Generator, oldest: int, max_uses: int | None) -> list[np.ndarray]:
        """The ids of `count` episodes, drawn uniformly with replacement from those whose rows are all eligible."""
        rows, bounds = self._rows, self.whole(oldest)
        if max_uses is None and bounds.size:
            picks = rng.integers(bounds.shape[1], size=count).tolist()
            return [self.ids(*bounds[:, pick].tolist()) for pick in picks]
        left = np.full(bounds.shape[1], max_uses or 0)
        if max_uses is not None and bounds.size:
            for _, slots in rows.chunks(int(bounds[0, 0]), rows.end):
                slots = slots[rows.uses[slots] > 0]
                places = bounds[0].searchsorted(self._origin[slots]).clip(max=len(left) - 1)
                inside = bounds[0, places] == self._origin[slots]
                np.minimum.at(left, places[inside], max_uses - rows.uses[slots[inside]])
        if left.clip(max=count).sum() < count:
            raise NotEnoughData(
                f"cannot draw {count} episodes: among {len(rows)} stored rows, {np.count_nonzero(left)} whole episodes "
                "are eligible. One needs its first and last step stored, no cut, and no row past max_uses or "
                "max_staleness"
            )
        picks = []
        for _ in range(count):
            picks.append(rng.choice(np.flatnonzero(left)))
            left[picks[-1]] -= 1
        return [self.ids(*bounds[:, pick].tolist()) for pick in picks]

    def _index(self, ids: np.ndarray, slots: np.ndarray) -> None:
        rows, start = self._rows, int(ids[0])
        records = rows.record.take(slots)
        previous, first = records["previous"], records["first"]
        tops, _ = climb(np.where(first | (previous < start), ids, previous) - start)
        inherited = np.where(previous >= rows.oldest, self._origin[previous % rows.capacity], -1)
        origins = np.where(first & (previous != MID_EPISODE), ids, inherited)[tops]
        self._origin[slots] = origins
        ends = (records["terminated"] | records["truncated"]) & (origins >= rows.oldest)
        bounds = self._bounds[:, self._bounds[0].searchsorted(rows.oldest) :]
        if ends.any():
            new = np.stack([origins[ends], ids[ends]])
            new = new[:, new[0].argsort()]
            bounds = np.insert(bounds, bounds[0].searchsorted(new[0]), new, axis=1)
        assign_together(self, _bounds=bounds, _indexed=int(ids[-1]) + 1)


def climb(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For chains given as each member's parent (itself at the top): each member's top, and its distance from there."""
    distances = (parents != np.arange(len(parents))).astype(np.int64)
    while distances[parents].any():  # each pass doubles the distance covered
        distances, parents = distances + distances[parents], parents[parents]
    return parents, distances
