"""An index that lays each run of linked rows side by side, so that the row k steps on is one look-up and not a walk.

A run is a segment, or a stream from one cut to the next. Its ids lie in order in a stretch of `cells`, and move to a
stretch twice as long when they outgrow it. Nothing is freed: the index is made afresh after each lap of the ring, and
after an interrupt. What is drawn depends on the runs alone and not on where they lie, so a load changes no draw.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import numpy as np

from vecenv.buffers.columns.memory import Block, zeros
from vecenv.buffers.store.lineage import climb, order_by_env
from vecenv.buffers.store.rows import Rows


class Kind(Enum):
    SEGMENTS = "segments"
    STREAMS = "streams"
    TIMESTEPS = "timesteps"  # streams, with one more cell after each episode: `~id` of its last row


class Window(NamedTuple):
    """The cells that a draw needs around its row, which is the first of the `length`."""

    kind: Kind
    length: int
    burn_in: int = 0

    def explain(self) -> str:
        if self.kind is Kind.TIMESTEPS:
            return f"{self.length} timesteps of one env with no cut. Collect more, or ask for a shorter length"
        within = "segment" if self.kind is Kind.SEGMENTS else "env with no cut"
        return (
            f"a full sequence of {self.burn_in + self.length} steps of one {within}, as padding='none' asks. Collect "
            "more, ask for a shorter length, or allow padding"
        )


class Runs:
    """With `by_env`, a run goes on from an episode's end to the next episode of that env id, linked or not."""

    def __init__(self, rows: Rows, kind: Kind, by_env: bool = False) -> None:
        self._rows, self._kind, self._by_env = rows, kind, by_env and kind is not Kind.SEGMENTS
        self._where = zeros(rows.capacity, (2,), np.int64)  # each row's run, and its place in that
        self._reset()

    def _reset(self) -> None:
        self._torn = True
        self._cells = Block(1024, (), np.int64)
        self._table = Block(64, (3,), np.int64)  # for each run: its first cell, its length, and its room
        self._used = self._count = 0  # cells, and runs
        self._ended: dict[int, int] = {}  # env id -> its newest row, where that ended an episode
        self._since = self._indexed = self._rows.oldest
        self._torn = False

    @property
    def cells(self) -> np.ndarray:
        return self._cells.array

    @property
    def nbytes(self) -> int:
        return self._where.nbytes + self.cells.nbytes + self._table.array.nbytes

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For stored rows: their run's first cell, whose row may have left; their own; and the one past the run."""
        self._catch_up()
        run, place = self._where.take(ids % self._rows.capacity, 0).T
        start, length, _ = self._table.array.take(run, 0).T
        return start, start + place, start + length

    def first_stored(self, start: np.ndarray, cell: np.ndarray) -> np.ndarray:
        """The first cell from each `start` on whose row is stored, as that of `cell` is. Not for timesteps."""
        cells, oldest = self.cells, self._rows.oldest
        while (searching := cells[start] < oldest).any():
            middle = (start + cell) // 2
            gone = cells[middle] < oldest
            start, cell = np.where(searching & gone, middle + 1, start), np.where(gone, cell, middle)
        return start

    def fits(self, window: Window, ids: np.ndarray) -> np.ndarray:
        """Which rows have the whole window around them."""
        rows, (start, cell, stop) = self._rows, self.locate(ids)
        fit = (cell - window.burn_in >= start) & (cell + window.length <= stop)
        if window.burn_in:
            fit &= self.cells[np.where(fit, cell - window.burn_in, cell)] >= rows.oldest
        if self._kind is Kind.TIMESTEPS:  # the reward that led to an observation is in the row before
            slots = ids % rows.capacity
            fit &= rows.field["first"][slots] | (rows.field["previous"][slots] >= rows.oldest)
        return fit

    def _catch_up(self) -> None:
        rows = self._rows
        if self._indexed == rows.end and not self._torn:
            return
        if self._torn or rows.oldest - self._since >= rows.capacity:
            self._reset()
        self._torn = True
        for ids, slots in rows.chunks(max(self._indexed, rows.oldest), rows.end):
            self._index(ids, slots)
        self._indexed, self._torn = rows.end, False

    def _index(self, ids: np.ndarray, slots: np.ndarray) -> None:
        """Append new rows to their runs. Those of one run are a piece, whose first row is its head."""
        rows, records = self._rows, self._rows.record.take(slots)
        done = records["terminated"] | records["truncated"]
        parents = self._parents(ids, records, done)
        inner, piece = parents >= ids[0], np.arange(len(ids))
        if inner.any():
            tops, _ = climb(np.where(inner, parents - ids[0], piece))
            order = tops.argsort(kind="stable")
            ids, slots, done, parents = ids[order], slots[order], done[order], parents[~inner]
            piece = (~inner[order]).cumsum() - 1
        fresh = parents < rows.oldest
        runs = np.where(fresh, self._count + fresh.cumsum() - 1, self._where[parents % rows.capacity, 0])
        self._count += int(np.count_nonzero(fresh))
        _reserve(self._table, self._count)
        widths = np.where(done, 2, 1) if self._kind is Kind.TIMESTEPS else np.ones(len(done), np.int64)
        sizes = np.bincount(piece, widths).astype(np.int64)
        table = self._table.array
        lengths = table[runs, 1] + sizes
        places = widths.cumsum() - widths + (lengths - sizes.cumsum())[piece]
        if (short := lengths > table[runs, 2]).any():
            closed = (np.bincount(piece, done) > 0) & (self._kind is Kind.SEGMENTS)
            self._move(runs[short], np.where(closed, lengths, 2 * lengths)[short])
        table[runs, 1] = lengths
        self._where[slots, 0], self._where[slots, 1] = runs[piece], places
        cells = table[runs, 0][piece] + places
        self.cells[cells] = ids
        if self._kind is Kind.TIMESTEPS:
            self.cells[cells[done] + 1] = ~ids[done]

    def _parents(self, ids: np.ndarray, records: np.ndarray, done: np.ndarray) -> np.ndarray:
        """The id of the row before each in its run, or a negative number."""
        if self._kind is Kind.SEGMENTS:
            return np.where(records["first"], -1, records["previous"])
        parents, env_ids = records["previous"].copy(), records["env_id"]
        if self._by_env:
            (earlier, newest), ends = order_by_env(env_ids), np.where(done, ids, -1)
            before = ends[earlier]
            before[earlier < 0] = [self._ended.pop(env_id, -1) for env_id in env_ids[earlier < 0].tolist()]
            self._ended.update(zip(env_ids[newest].tolist(), ends[newest].tolist(), strict=True))
            parents = np.where(parents < 0, before, parents)
        return parents

    def _move(self, runs: np.ndarray, rooms: np.ndarray) -> None:
        table, starts = self._table.array, self._used + rooms.cumsum() - rooms
        self._used += int(rooms.sum())
        _reserve(self._cells, self._used)
        self.cells[stretches(starts, table[runs, 1])] = self.cells[stretches(table[runs, 0], table[runs, 1])]
        table[runs, 0], table[runs, 2] = starts, rooms


def stretches(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` of each, end to end."""
    ends = lengths.cumsum()
    return np.asarray((starts + lengths - ends).repeat(lengths) + np.arange(ends[-1] if len(ends) else 0))


def _reserve(block: Block, size: int) -> None:
    if size > len(block.array):
        block.grow(size + size // 4)
