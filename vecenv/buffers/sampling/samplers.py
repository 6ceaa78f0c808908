"""Choosing rows: uniformly or by priority, among those that the limits leave eligible. Samplers hold no data."""

from __future__ import annotations

import bisect

import numpy as np

from vecenv.buffers.columns.memory import zeros
from vecenv.buffers.limits.staleness import Staleness, nth, size_of
from vecenv.buffers.sampling.priorities import (  # 0.1's pickles look for Prioritized here
    Annealing,
    Prioritized,
    masses_of,
)
from vecenv.buffers.sampling.sumtree.tree import Cover, SumTree
from vecenv.buffers.store.rows import Rows
from vecenv.errors import NotEnoughData


def nothing_to_draw(count: int, stored: int, eligible: int, within: slice | None = None) -> NotEnoughData:
    if not stored:
        return NotEnoughData("the buffer is empty; add steps first, and ask can_sample before sampling")
    where = "" if within is None else f" in sample_range={within}"
    return NotEnoughData(
        f"cannot draw {count} rows{where}: of {stored} stored, {eligible} are eligible. A row is not drawn past "
        "max_uses or max_staleness, between two strides, or with a priority and eps of 0"
    )


class Sampler:
    """Uniform draws."""

    annealing: Annealing | None = None

    def __init__(self, rows: Rows, rng: np.random.Generator, max_staleness: int | None) -> None:
        self.rows, self.rng = rows, rng
        self._max_staleness = max_staleness
        self._capacity = np.array(rows.capacity)  # NumPy takes this sooner than an int
        self.staleness = Staleness(rows, max_staleness)

    @property
    def nbytes(self) -> int:
        return 0

    def catch_up(self) -> None:
        """Bring what is derived from the rows up to date."""

    def eligible(self) -> int:
        return self._fresh_count(self._span(None))

    def mass(self) -> tuple[float, float, float]:
        """The eligible rows' total and smallest mass, and a new row's priority."""
        return float(self.eligible()), float(self.eligible() > 0), 1.0

    def can_draw(self, count: int, within: slice | None = None) -> bool:
        return self._fresh_count(self._span(within)) > 0

    def draw(self, count: int, within: slice | None) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The ids, slots and weights (None: all 1) of `count` rows, each now counted as used."""
        ids = self.propose(count, within)
        if not len(ids):
            raise self._nothing(count, within)
        slots = ids % self._capacity
        self.use(slots)
        return ids, slots, None

    def propose(self, count: int, within: slice | None) -> np.ndarray:
        """Independent draws that are not counted, or none if no row is eligible."""
        span = self._span(within)
        runs = None if self.rows.ordered or self._max_staleness is None else self._fresh(span)
        size = len(span) if runs is None else size_of(runs)
        if not size:
            return np.empty(0, np.int64)
        fractions = self.rng.random(count)
        fractions *= float(size)
        ids = fractions.astype(np.int64)  # several times quicker than `integers`, and as even for any real capacity
        if runs is not None:
            ids = nth(runs, ids)
        else:
            if span.step != 1:
                ids *= span.step
            ids += span.start
        return ids

    def candidates(self, within: slice | None) -> tuple[np.ndarray, np.ndarray]:
        """Every eligible row's id and mass."""
        ids = self._fresh_ids(self._span(within))
        return ids, np.ones(len(ids))

    def room(self, ids: np.ndarray, count: int) -> int:
        """How many of `count` draws these eligible rows can give."""
        return count if len(ids) else 0

    def unspent(self, ids: np.ndarray) -> np.ndarray:
        """Some draws, without those that would take a row past `max_uses`."""
        return ids

    def take(self, slots: np.ndarray) -> np.ndarray | None:
        """Count draws that were chosen elsewhere, and return their weights (None: all 1)."""
        self.use(slots)
        return None

    def use(self, slots: np.ndarray) -> None:
        self.rows.any_drawn = True
        np.add.at(self.rows.uses, slots, 1)

    def _span(self, within: slice | None) -> range:
        """The ids in a slice of `ids()` from the first fresh row on, ascending."""
        if within is None:
            return range(self.staleness.first(), self.rows.end)
        span = range(self.rows.oldest, self.rows.end)[within]
        span = span if span.step > 0 else span[::-1]
        return span[bisect.bisect_left(span, self.staleness.first()) :]

    def _fresh(self, span: range) -> np.ndarray:
        """The runs of fresh rows in a span."""
        if span.step == 1:
            return self.staleness.fresh(span.start, span.stop)
        ids = self._fresh_ids(span)
        return np.stack([ids, ids + 1])

    def _fresh_ids(self, span: range) -> np.ndarray:
        ids = np.arange(span.start, span.stop, span.step, dtype=np.int64)
        if self._max_staleness is None:
            return ids
        return np.asarray(ids[self.rows.field["version"][ids % self.rows.capacity] >= self.staleness.limit])

    def _fresh_count(self, span: range) -> int:
        return len(span) if self.rows.ordered else size_of(self._fresh(span))

    def _nothing(self, count: int, within: slice | None) -> NotEnoughData:
        return nothing_to_draw(count, len(self.rows), self.eligible(), within)


class TreeSampler(Sampler):
    """Draws through a sum tree, in which a row's mass is 0 unless it is eligible. For priorities, `max_uses`, `stride`.

    The rows and `priorities` are the truth. The tree follows them, and is rebuilt if an update was interrupted.
    """

    def __init__(
        self,
        rows: Rows,
        rng: np.random.Generator,
        max_staleness: int | None,
        max_uses: int | None,
        settings: Prioritized | None,
        stride: int,
    ) -> None:
        super().__init__(rows, rng, max_staleness)
        self._max_uses, self._settings, self._stride = max_uses, settings, stride
        self.annealing = None if settings is None else Annealing(settings)
        self.priorities = zeros(0 if settings is None else rows.capacity, (), np.float64)
        self.largest = 1.0
        self.prioritized_to = 0  # rows from this id on are still to get their first priority
        self.tree = SumTree(rows.capacity)
        self._shown = (0, 0, self.staleness.limit)  # the ids, and the lowest fresh version, that the tree reflects
        self._torn = False
        self._strata = np.arange(0.0)

    @property
    def nbytes(self) -> int:
        return self.tree.nbytes + self.priorities.nbytes

    def eligible(self) -> int:
        self.catch_up()
        return self.tree.count

    def mass(self) -> tuple[float, float, float]:
        self.catch_up()
        return self.tree.total, self.tree.lowest, self.largest

    def can_draw(self, count: int, within: slice | None = None) -> bool:
        self.catch_up()
        return self._has(count, self._cover(within))

    def draw(self, count: int, within: slice | None) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        self.catch_up()
        cover = self._cover(within)
        if not self._has(count, cover):
            raise self._nothing(count, within)
        lowest = self.tree.lowest
        if self._max_uses is None:
            slots = self._find(count, cover)
            masses = self.tree.sums.take(slots)
            self.use(slots)
        else:
            slots, masses = self._draw_limited(count, cover)
        return self._ids(slots), slots, None if self.annealing is None else self.annealing.weigh(masses, lowest)

    def propose(self, count: int, within: slice | None) -> np.ndarray:
        self.catch_up()
        cover = self._cover(within)
        if not self._has(1, cover):
            return np.empty(0, np.int64)
        return self._ids(self.tree.find(self.rng.random(count), cover))

    def candidates(self, within: slice | None) -> tuple[np.ndarray, np.ndarray]:
        self.catch_up()
        ids, _ = super().candidates(within)
        masses = self.tree.sums.take(ids % self.rows.capacity)
        return ids[masses > 0], masses[masses > 0]

    def room(self, ids: np.ndarray, count: int) -> int:
        if self._max_uses is None:
            return super().room(ids, count)
        ids = ids[:count]
        return min(count, self._max_uses * len(ids) - int(self.rows.uses[ids % self.rows.capacity].sum()))

    def unspent(self, ids: np.ndarray) -> np.ndarray:
        if self._max_uses is None:
            return ids
        return ids[self.rows.uses[ids % self.rows.capacity] + _repeats(ids) < self._max_uses]

    def take(self, slots: np.ndarray) -> np.ndarray | None:
        masses, lowest = self.tree.sums.take(slots), self.tree.lowest
        self.use(slots)
        return None if self.annealing is None else self.annealing.weigh(masses, lowest)

    def use(self, slots: np.ndarray) -> None:
        if self._max_uses is None:
            super().use(slots)
            return
        self.catch_up()
        self._torn = True
        super().use(slots)
        spent = slots[self.rows.uses[slots] >= self._max_uses]
        self.tree.assign(spent, np.zeros(len(spent)))
        self._torn = False

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of one or more stored rows. Where an id repeats, its last value stays."""
        self.catch_up()
        slots = ids % self.rows.capacity
        self._torn = True
        self.largest = max(self.largest, priorities.item(priorities.argmax()))
        self.priorities[slots] = priorities
        self.tree.assign(slots, self._masses(slots, priorities))
        self._torn = False

    def catch_up(self) -> None:
        """Give new rows their priority and mass, and take the mass of those that have left or gone stale."""
        rows, low, limit = self.rows, self.staleness.first(), self.staleness.limit
        if self._shown == (low, rows.end, limit) and not self._torn:
            return
        if self._torn:
            self.tree, self._shown = SumTree(rows.capacity), (low, low, limit)
        self._torn = True
        if self._settings is not None:
            for start, stop in rows.slot_ranges(max(self.prioritized_to, rows.oldest), rows.end):
                self.priorities[start:stop] = self.largest
        self.prioritized_to = rows.end
        old_low, old_end, old_limit = self._shown
        # The slot of a row more than a lap old belongs to a newer row, which one of these two loops reaches.
        for _, slots in rows.chunks(max(old_low, rows.end - rows.capacity), low):
            self.tree.assign(slots, np.zeros(len(slots)))
        if not rows.ordered:
            for start, stop in self.staleness.holes(old_limit).T.tolist():
                self.tree.assign(np.arange(start, stop, dtype=np.int64) % rows.capacity, np.zeros(stop - start))
        for _, slots in rows.chunks(max(old_end, low), rows.end):
            priorities = None if self._settings is None else self.priorities[slots]
            self.tree.assign(slots, self._masses(slots, priorities))
        self._shown, self._torn = (low, rows.end, limit), False

    def _masses(self, slots: np.ndarray, priorities: np.ndarray | None) -> np.ndarray:
        if self._settings is None or priorities is None:
            masses = np.ones(len(slots))
        else:
            masses = masses_of(priorities, self._settings)
        if self._max_uses is not None:
            masses[self.rows.uses[slots] >= self._max_uses] = 0
        if self._max_staleness is not None:
            masses[self.rows.field["version"][slots] < self.staleness.limit] = 0
        if self.rows.positions is not None:
            masses[self.rows.positions.by_slot[slots] % self._stride > 0] = 0
        return masses

    def _ids(self, slots: np.ndarray) -> np.ndarray:
        rows = self.rows
        ids = slots + (rows.oldest - rows.oldest % rows.capacity)
        return np.add(ids, rows.capacity, out=ids, where=ids < rows.oldest)

    def _cover(self, within: slice | None) -> Cover | None:
        if within is None:
            return None
        span = self._span(within)
        if span.step == 1 and span:
            return self.tree.cover(self.rows.slot_ranges(span.start, span.stop))
        return [(0, np.arange(span.start, span.stop, span.step, dtype=np.int64) % self.rows.capacity)]

    def _has(self, count: int, cover: Cover | None) -> bool:
        """Whether `count` draws are possible: rows may repeat, but not past `max_uses`."""
        needed = 1 if self._max_uses is None else count
        if cover is None and self.tree.count >= needed:
            return True
        slots = self.tree.occupied(needed, cover)
        if self._max_uses is None:
            return len(slots) > 0
        return self._max_uses * len(slots) - int(self.rows.uses[slots].sum()) >= count

    def _find(self, count: int, cover: Cover | None) -> np.ndarray:
        fractions = self.rng.random(count)
        if self._settings is not None:  # one draw from each of `count` equal strata of the mass
            if len(self._strata) != count:
                self._strata = np.arange(float(count))
            fractions += self._strata
            fractions /= count
        return self.tree.find(fractions, cover)

    def _draw_limited(self, count: int, cover: Cover | None) -> tuple[np.ndarray, np.ndarray]:
        """Draw again for each draw that would take its row past `max_uses` within this batch."""
        kept, masses = [], []
        while count:
            kept.append(self.unspent(self._find(count, cover)))
            masses.append(self.tree.sums.take(kept[-1]))
            self.use(kept[-1])
            count -= len(kept[-1])
        return np.concatenate(kept), np.concatenate(masses)


def _repeats(ids: np.ndarray) -> np.ndarray:
    """How often each has come before."""
    order, repeats = ids.argsort(kind="stable"), np.empty(len(ids), np.int64)
    repeats[order] = np.arange(len(ids)) - ids[order].searchsorted(ids[order])
    return repeats
