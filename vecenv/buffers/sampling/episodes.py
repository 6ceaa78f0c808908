"""An index of the whole episodes among the stored rows. It is made when episodes are first asked for."""

from __future__ import annotations

from collections import Counter

import numpy as np

from vecenv.buffers.columns.memory import zeros
from vecenv.buffers.limits.staleness import nth, size_of
from vecenv.buffers.sampling.sumtree.tree import SumTree
from vecenv.buffers.store.lineage import climb
from vecenv.buffers.store.rows import MID_EPISODE, Rows
from vecenv.errors import NotEnoughData


class Episodes:
    """A whole episode is a segment that ended by termination or truncation, and whose first row is stored.

    So what comes before a cut is never one. What follows is, unless it is known to start in mid-episode.
    """

    def __init__(self, rows: Rows, max_uses: int | None) -> None:
        self._rows, self._max_uses = rows, max_uses
        self._origin = zeros(rows.capacity, (), np.int64)  # the id of each row's first row; -1 if that is missing
        self._reset()

    def _reset(self) -> None:
        self._bounds = np.empty((2, 0), np.int64)  # each episode's first and last id, by the first; with room for more
        self._count = self._indexed = 0
        # Under `max_uses`, by the slot of a segment's first row: whether any row is used up, and 1 if it can be drawn.
        size = 0 if self._max_uses is None else self._rows.capacity
        self._spent, self._drawable = zeros(size, (), bool), SumTree(max(size, 1))
        self._torn = False  # an update was interrupted

    @property
    def nbytes(self) -> int:
        return self._origin.nbytes + self._bounds.nbytes + self._spent.nbytes + self._drawable.nbytes

    def whole(self, oldest: int) -> np.ndarray:
        """The first and last ids, shaped [2, episodes], of those that start at `oldest` or later. It is a view."""
        rows = self._rows
        if self._torn:
            self._reset()
        self._torn = True
        for ids, slots in rows.chunks(max(self._indexed, rows.oldest), rows.end):
            self._index(ids, slots)
        self._indexed, self._torn = rows.end, False
        bounds = self._bounds[:, : self._count]
        return bounds[:, bounds[0].searchsorted(oldest) :]

    def ids(self, first: int, last: int) -> np.ndarray:
        runs = [self._origin[low:high] == first for low, high in self._rows.slot_ranges(first, last + 1)]
        return first + np.flatnonzero(np.concatenate(runs))

    def note_draw(self, slots: np.ndarray) -> None:
        """Under `max_uses`, this keeps draws the same as those of an index that is made afresh, as after a load."""
        if self._max_uses is not None and len(slots := slots[self._rows.uses[slots] >= self._max_uses]):
            self.whole(0)
            self._torn = True
            self._spend(self._origin[slots])
            self._torn = False

    def choose(self, count: int, rng: np.random.Generator, fresh: np.ndarray) -> list[np.ndarray]:
        """The ids of `count` eligible episodes, drawn uniformly with replacement. They start in the runs `fresh`."""
        bounds = self.whole(self._rows.oldest)
        if self._max_uses is not None:
            return self._choose_limited(count, rng, fresh, bounds, self._max_uses)
        runs = bounds[0].searchsorted(fresh)
        if not (size := size_of(runs)):
            raise self._too_few(count, 0)
        return [self.ids(*bounds[:, pick].tolist()) for pick in nth(runs, rng.integers(size, size=count)).tolist()]

    def _choose_limited(
        self, count: int, rng: np.random.Generator, fresh: np.ndarray, bounds: np.ndarray, max_uses: int
    ) -> list[np.ndarray]:
        """An episode leaves the tree while this draw has used it up. It returns, as the draw may not be made."""
        rows, tree, state = self._rows, self._drawable, rng.bit_generator.state
        cover = tree.cover(each for start, stop in fresh.T.tolist() for each in rows.slot_ranges(start, stop))
        picks: Counter[int] = Counter()
        episodes: list[np.ndarray] = []
        self._torn = True
        while len(episodes) < count and (size := int(tree.total_of(cover))):
            slot = tree.find(np.array([(rng.integers(size) + 0.5) / size]), cover)
            first = self._origin.item(slot[0])
            ids = self.ids(first, bounds.item(1, bounds[0].searchsorted(first)))
            left = max_uses - rows.uses[ids % rows.capacity].max() - picks[first]
            if left > 0:  # unless an interrupt came before `note_draw`
                episodes.append(ids)
                picks[first] += 1
            if left <= 1:
                tree.assign(slot, np.zeros(1))
        tree.assign(np.array(list(picks), np.int64) % rows.capacity, np.ones(len(picks)))
        self._torn = False
        if len(episodes) < count:
            rng.bit_generator.state = state
            raise self._too_few(count, len(picks))
        return episodes

    def _too_few(self, count: int, eligible: int) -> NotEnoughData:
        return NotEnoughData(
            f"cannot draw {count} episodes: among {len(self._rows)} stored rows, {eligible} whole episodes are "
            "eligible. One needs its first and last step stored, no cut, and no row past max_uses or max_staleness"
        )

    def _index(self, ids: np.ndarray, slots: np.ndarray) -> None:
        rows, start = self._rows, int(ids[0])
        records = rows.record.take(slots)
        previous, first = records["previous"], records["first"]
        tops, _ = climb(np.where(first | (previous < start), ids, previous) - start)
        inherited = np.where(previous >= rows.oldest, self._origin[previous % rows.capacity], -1)
        origins = np.where(first & (previous != MID_EPISODE), ids, inherited)[tops]
        self._origin[slots] = origins
        ends = (records["terminated"] | records["truncated"]) & (origins >= rows.oldest)
        if ends.any():
            self._insert(np.stack([origins[ends], ids[ends]]))
        if self._max_uses is not None:
            self._spent[slots] = False
            self._drawable.assign(slots, np.zeros(len(slots)))
            self._spend(origins[records["uses"] >= self._max_uses])
            ended = origins[ends] % rows.capacity
            self._drawable.assign(ended, 1.0 - self._spent[ended])

    def _spend(self, origins: np.ndarray) -> None:
        slots = origins[origins >= self._rows.oldest] % self._rows.capacity
        self._spent[slots] = True
        self._drawable.assign(slots, np.zeros(len(slots)))

    def _insert(self, new: np.ndarray) -> None:
        """Only the episodes that started after these move, so the cost follows their length and not the capacity."""
        bounds = self._bounds[:, : self._count]
        if self._count + new.shape[1] > self._bounds.shape[1]:
            bounds = bounds[:, bounds[0].searchsorted(self._rows.oldest) :]
            self._bounds = np.empty((2, (bounds.shape[1] + new.shape[1]) * 5 // 4 + 8), np.int64)
            self._bounds[:, : bounds.shape[1]] = bounds
        place = bounds[0].searchsorted(new[0].min())
        tail = np.concatenate([bounds[:, place:], new], axis=1)
        self._count = place + tail.shape[1]
        self._bounds[:, place : self._count] = tail[:, tail[0].argsort(kind="stable")]
