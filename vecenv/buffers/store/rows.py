"""The ring of rows: everything about a step except its observations, which are indices into the frame pools.

Row `id` lies in slot `id % capacity`, and the rows from `oldest` up to `end` are stored. A write moves `oldest` first,
fills the slots, and moves `end` last, so an interrupt at any point leaves only whole rows in that range. Whatever is
derived from rows (forward links here; frame marks, the sum tree and the episode index elsewhere) is brought up to
date by its reader, from a cursor of its own. That keeps writes short, and makes each of those passes safe to repeat.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vecenv.buffers.columns.flat import Flat
from vecenv.buffers.columns.memory import assign_together, spans, zeros
from vecenv.buffers.store.sparse import SparseColumns, Tables
from vecenv.data.layout import Layout

MID_EPISODE = -2  # as `previous`: a cut, after which the segment is known to start in mid-episode


def record_dtype(stack_shapes: Sequence[tuple[int, ...]], reward_shape: tuple[int, ...]) -> np.dtype[Any]:
    """One record holds a row's small fields, so that drawing it touches one cache line, not one for each field."""
    return np.dtype(
        [
            *(
                (f"{side}{pool}", "i8", shape)
                for pool, shape in enumerate(stack_shapes)
                for side in ("obs", "next_obs")
            ),
            ("previous", "i8"),  # the id of the stream's row before, across episodes; negative after a cut
            ("following", "i8"),  # the reverse, valid below `Rows._linked`
            ("env_id", "i8"),
            ("version", "i8"),
            ("uses", "i8"),
            ("reward", "f4", reward_shape),
            ("terminated", "?"),
            ("truncated", "?"),
            ("first", "?"),  # starts an episode or segment
        ],
        align=True,
    )


def action_fields(actions: Layout) -> list[str]:
    return [f"action/{place}" for place in range(len(actions.leaves))]


def opaque(records: np.ndarray) -> np.ndarray:
    """The same records as plain bytes, which NumPy copies whole instead of field by field."""
    return records.view(f"V{records.itemsize}")  # given `np.void`, NumPy calls Python and swallows any Ctrl-C there


class Positions:
    """How far into its segment each row is. It is noted as rows come, since by a draw their first may have left."""

    def __init__(self, capacity: int) -> None:
        self.by_slot = zeros(capacity, (), np.int64)
        self._newest: dict[int, int] = {}  # by id, for rows whose segment may go on, and perhaps only after they leave

    def note(self, start: int, where: slice, records: np.ndarray) -> None:
        newest, positions, capacity = self._newest, [], len(self.by_slot)
        columns = records["previous"], records["first"], records["terminated"] | records["truncated"]
        for row, (previous, first, done) in enumerate(zip(*(each.tolist() for each in columns), strict=True), start):
            before = newest.pop(previous, None)
            if before is None and not first:  # it was loaded
                before = self.by_slot.item(previous % capacity)
            positions.append(0 if first or before is None else before + 1)
            if not done:
                newest[row] = positions[-1]
        self.by_slot[where] = positions


class Rows:
    positions: Positions | None = None  # kept only for a `stride`

    def __init__(
        self, capacity: int, stack_shapes: Sequence[tuple[int, ...]], actions: Layout, reward_shape: tuple[int, ...]
    ) -> None:
        self.capacity = capacity
        self.oldest = self.end = self._linked = 0
        self.version = 0
        self.ordered = True  # False once a row may have been written with a version below an earlier row's
        self.any_drawn = False
        self.evicted_uses = self.evicted_used = 0  # draws of evicted rows, and how many of them had any
        self.record = zeros(capacity, (), record_dtype(stack_shapes, reward_shape))
        self.actions = [zeros(capacity, leaf.shape, leaf.dtype) for leaf in actions.leaves]
        self._action_fields = action_fields(actions)
        self.sparse = Tables._make(SparseColumns(capacity, packs=name == "extras") for name in Tables._fields)
        self._bind()

    def _bind(self) -> None:
        # A record's fields are strided views: index them, as `take` would first copy the whole column.
        self.field = {name: self.record[name] for name in self.record.dtype.names or ()}
        self.field |= zip(self._action_fields, self.actions, strict=True)
        self.uses, self.raw = self.field["uses"], opaque(self.record)

    def __len__(self) -> int:
        return self.end - self.oldest

    @property
    def nbytes(self) -> int:
        positions = () if self.positions is None else (self.positions.by_slot,)
        return sum(part.nbytes for part in (self.record, *self.actions, *self.sparse, *positions))  # type: ignore[attr-defined]

    def write(self, records: np.ndarray, values: dict[str, np.ndarray], flats: Sequence[Flat]) -> None:
        """Add rows that fit before the end of the ring: opaque `records`, with `values` laid over their fields."""
        where = self.vacate(len(records))
        self.raw[where] = records
        for name, value in values.items():
            self.field[name][where] = value
        for table, flat in zip(self.sparse, flats, strict=False):
            table.write(where, flat)
        if self.positions is not None:
            self.positions.note(self.end, where, self.record[where])
        self.end += len(records)

    def vacate(self, count: int) -> slice:
        """Evict what lies in the slots of the next `count` rows, and return those."""
        slot, oldest = self.end % self.capacity, self.end + count - self.capacity
        if oldest > self.oldest:
            if self.any_drawn:
                self._evict(oldest, self.uses[slot + count - (oldest - self.oldest) : slot + count])
            else:
                self.oldest = oldest
        return slice(slot, slot + count)

    def evict(self, oldest: int) -> None:
        self._evict(
            oldest, np.concatenate([self.uses[low:high] for low, high in self.slot_ranges(self.oldest, oldest)])
        )

    def _evict(self, oldest: int, uses: np.ndarray) -> None:
        if len(uses) < 128:  # a list is quicker than two reductions
            listed = uses.tolist()
            total, used = sum(listed), len(listed) - listed.count(0)
        else:
            total, used = int(uses.sum()), int(np.count_nonzero(uses))
        self.oldest, self.evicted_uses, self.evicted_used = oldest, self.evicted_uses + total, self.evicted_used + used

    def stored_slots(self) -> list[slice]:
        return [slice(low, high) for low, high in self.slot_ranges(self.oldest, self.end)]

    def slot_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The slots of a range of ids: one run, or two where it wraps."""
        low = start % self.capacity
        high = low + stop - start
        return [(low, high)] if high <= self.capacity else [(low, self.capacity), (0, high - self.capacity)]

    def chunks(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and slots of a range of ids, a piece at a time."""
        for low, high in spans(start, stop):
            ids = np.arange(low, high, dtype=np.int64)
            yield ids, ids % self.capacity

    def grow(self, capacity: int) -> None:
        ids = np.arange(self.oldest, self.end, dtype=np.int64)
        old, new = ids % self.capacity, ids % capacity
        columns = []
        for column in (self.record, *self.actions):
            columns.append(zeros(capacity, column.shape[1:], column.dtype))
            columns[-1][new] = column[old]
        grown = object.__new__(Rows)
        vars(grown).update(vars(self), capacity=capacity, record=columns[0], actions=columns[1:])
        grown.sparse = Tables._make(table.moved(capacity, old, new) for table in self.sparse)
        grown._bind()
        assign_together(self, **vars(grown))

    def link(self) -> None:
        """Bring the forward links up to date."""
        following = self.field["following"]
        for ids, slots in self.chunks(max(self._linked, self.oldest), self.end):
            previous = self.field["previous"][slots]
            stored = previous >= self.oldest
            following[slots] = -1
            following[previous[stored] % self.capacity] = ids[stored]
        self._linked = self.end

    def walk(self, ids: np.ndarray, steps: int, *, backward: bool = False, cross: bool = False) -> np.ndarray:
        """Follow each row's stream for up to `steps` rows. Returns ids shaped `[time, len(ids)]`, `ids` first.

        A path is -1 from where it meets a cut, the newest or oldest row, or, unless `cross`, an episode's border.
        There may be fewer than `steps + 1` times if every path has ended.
        """
        if not backward:
            self.link()
        links = self.field["previous" if backward else "following"]
        path, check_at = [ids], 32
        for step in range(steps):
            # Past its end a path wanders through unrelated rows; masking once at the end is cheaper than at each step.
            path.append(links[path[-1] % self.capacity])
            if step == check_at:
                if self._trimmed(np.array(path), backward, cross)[-1].max(initial=-1) < 0:
                    break
                check_at *= 2
        return self._trimmed(np.array(path), backward, cross)

    def _trimmed(self, path: np.ndarray, backward: bool, cross: bool) -> np.ndarray:
        ended = path[1:] < self.oldest
        if not cross:
            ended |= self.field["first"][(path[:-1] if backward else path[1:]) % self.capacity]
        path[1:][np.logical_or.accumulate(ended, axis=0)] = -1
        return path
