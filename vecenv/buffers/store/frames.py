"""Pools of frames: each observation is stored once, and rows hold its index.

One pool serves all plain leaves, which share an index. A stacked leaf has a pool of its own, and k indices to an
observation, of which a step normally adds one.

A frame is in use while a stored row or an open stream points to it. Nothing is counted as rows come and go. When the
free list runs out, a sweep notes the newest row that needs each frame; as rows leave oldest first, a frame whose
newest row has left is free. So the frames of a write that fails, or of a writer that is dropped, need no clean-up.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from vecenv.buffers.columns.memory import extended, pieces, spans, zeros
from vecenv.buffers.columns.values import equal_rows, warn
from vecenv.buffers.store.groups import LeafGroup
from vecenv.buffers.store.rows import Rows
from vecenv.buffers.store.storage import Storage, make_storage
from vecenv.buffers.store.streams import Streams
from vecenv.data.layout import Layout


def pool_size(frames: int, frame_bytes: int) -> int:
    """Room for `frames`, and enough more that sweeps are rare."""
    return frames + max(frames // (32 if frame_bytes < 1024 else 64), min(32768 // max(frame_bytes, 1), 2048), 2)


class FramePool:
    """The frames of the plain leaves. Its methods take the columns of a whole observation, and pick their own."""

    def __init__(
        self,
        number: int,
        group: LeafGroup,
        layout: Layout,
        rows: Rows,
        streams: Iterable[Streams],
        compress: bool,
        folder: str | None,
    ) -> None:
        self.number, self.group, self.places, self.stack = number, group, group.places, group.stack
        self.obs_field, self.next_field = f"obs{number}", f"next_obs{number}"
        self._rows, self._streams = rows, streams
        self._leaves = [layout.leaves[place] for place in group.places]
        self._frame_bytes = sum(group.frame_bytes(layout))
        size = pool_size(rows.capacity, self._frame_bytes)
        self.spare = size - rows.capacity
        self.storages = [
            make_storage(size, group.frame_shape(leaf), leaf.dtype, compress, folder) for leaf in self._leaves
        ]
        self.members = list(zip(self.places, self.storages, strict=True))
        self._needed_until = zeros(size, (), np.int64)  # one more than the newest row that points to each frame
        self._marked = 0  # rows below this id are reflected in `_needed_until`
        self._free = np.empty(0, np.int64)

    @property
    def nbytes(self) -> int:
        return self._needed_until.nbytes + sum(storage.nbytes for storage in self.storages)

    def put(self, obs: Sequence[np.ndarray], count: int, drafts: np.ndarray | None = None) -> np.ndarray:
        """Store observations and return their indices. They come one step after the `obs` of `drafts`, if given."""
        indices = self.allocate(count)
        for place, storage in self.members:
            storage.put(indices, obs[place])
        return indices

    def pairs(
        self, obs: Sequence[np.ndarray], next_obs: Sequence[np.ndarray], held: np.ndarray, source: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Store both observations of some steps, and return the indices of each.

        `source[i]` says where `obs[i]` is already: in `next_obs` of that row of this call, at `held[i]` (-1), or
        nowhere (-2).
        """
        fresh, chained = (source == -2).nonzero()[0], (source >= 0).nonzero()[0]
        indices = self.allocate(len(fresh) + len(source))
        held[fresh], following = indices[: len(fresh)], indices[len(fresh) :]
        held[chained] = following[source[chained]]
        for place, storage in self.members:
            _put_some(storage, indices[: len(fresh)], obs[place], (fresh,))
            storage.put(following, next_obs[place])
        return held, following

    def holds(self, indices: np.ndarray, obs: Sequence[np.ndarray], rows: np.ndarray | None = None) -> np.ndarray:
        """Which of `obs`, or of its `rows`, are the stored observations at `indices`, byte for byte."""
        same = np.ones(len(indices), bool)
        for place, storage in self.members:
            for part in pieces(len(indices), obs[place]):
                same[part] &= equal_rows(storage.take(indices[part]), obs[place][part if rows is None else rows[part]])
        return same

    def allocate(self, count: int) -> np.ndarray:
        """Ascending free indices. They count as free until a row or stream has them, so a write allocates once."""
        if count > len(self._free):
            self._sweep(count)
        indices, self._free = self._free[:count], self._free[count:]
        return indices

    def in_rows(self) -> np.ndarray:
        """A mask of the frames that stored rows point to."""
        rows = self._rows
        for start, stop in spans(max(self._marked, rows.oldest), rows.end):
            for low, high in rows.slot_ranges(start, stop):
                until = np.arange(start + 1, start + 1 + high - low)
                until = until.repeat(self.stack[0]) if self.stack else until
                # Where an index repeats, the last value stays. A frame that a newer row has too is in that row's obs.
                for field in (self.next_field, self.obs_field):
                    self._needed_until[rows.field[field][low:high].ravel()] = until
                start += high - low
        self._marked = rows.end
        return self._needed_until > rows.oldest

    def discard_unused(self) -> None:
        unused = self._unused()
        for storage in self.storages:
            storage.discard(unused)

    def reserve(self, frames: int) -> None:
        size = pool_size(frames, self._frame_bytes)
        if size > len(self._needed_until):
            for storage in self.storages:
                storage.grow(size)
            self._needed_until = extended(self._needed_until, size)

    def in_use(self) -> np.ndarray:
        """A mask of the frames that stored rows, open streams or loans hold."""
        used = self.in_rows()
        for streams in self._streams:
            used[streams.pinned(self.obs_field)] = True
        return used

    def _unused(self) -> np.ndarray:
        used = self.in_use()
        return np.logical_not(used, out=used)

    def _sweep(self, count: int) -> None:
        unused = self._unused()
        size = len(unused)
        needed = size - int(np.count_nonzero(unused)) + count
        spare = pool_size(size, self._frame_bytes) - size
        if size - needed < spare // 2:
            self.reserve(needed)
            unused = np.concatenate([unused, np.ones(len(self._needed_until) - size, bool)])
        # The lowest indices come first, so pages that were never written stay unwritten for as long as possible.
        wanted = count + 2 * spare
        low = int(unused.argmax())
        free = unused[low : low + 2 * wanted].nonzero()[0]
        if len(free) < wanted:
            free = unused[low:].nonzero()[0]
        self._free = free[:wanted] + low


class StackedFramePool(FramePool):
    """The frames of one stacked leaf. Frames are shared only where their bytes were compared and found equal."""

    _warned = False

    def put(self, obs: Sequence[np.ndarray], count: int, drafts: np.ndarray | None = None) -> np.ndarray:
        stacks = obs[self.places[0]]
        if drafts is None:
            return self._put([(stacks, self._novel(stacks, np.arange(count)))])[0]
        kept = drafts.view(self._rows.record.dtype)[self.obs_field][:, 1:]
        shifted = self.holds(kept, [stacks[:, :-1]] * len(obs))
        if shifted.all():
            newest = self.allocate(count)
            self.storages[0].put(newest, stacks[:, -1])
            return np.column_stack([kept, newest])
        (indices,) = self._put([(stacks, self._novel_after_step(stacks, shifted))])
        indices[shifted, :-1] = kept[shifted]
        return indices

    def pairs(
        self, obs: Sequence[np.ndarray], next_obs: Sequence[np.ndarray], held: np.ndarray, source: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        before, after = obs[self.places[0]], next_obs[self.places[0]]
        fresh, chained = (source == -2).nonzero()[0], (source >= 0).nonzero()[0]
        shifted = np.concatenate([equal_rows(before[part, 1:], after[part, :-1]) for part in pieces(len(after), after)])
        novel = [(before, self._novel(before, fresh)), (after, self._novel_after_step(after, shifted))]
        started, following = self._put(novel)
        held[fresh] = started[fresh]
        # A frame enters at the last position and moves down by one each step, so resolve the positions in that order.
        for position in reversed(range(self.stack[0])):
            held[chained, position] = following[source[chained], position]
            if position:
                following[shifted, position - 1] = held[shifted, position]
        return held, following

    def _novel(self, stacks: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A mask of the frames to store for whole stacks: those that are not padding, a repeat of the one before."""
        novel = np.zeros(stacks.shape[:2], bool)
        novel[rows, 0] = True
        for part in pieces(len(rows), stacks):
            some = stacks[rows[part]]
            for position in range(1, self.stack[0]):
                novel[rows[part], position] = ~equal_rows(some[:, position], some[:, position - 1])
        return novel

    def _novel_after_step(self, stacks: np.ndarray, shifted: np.ndarray) -> np.ndarray:
        others = (~shifted).nonzero()[0]
        if len(others) and not self._warned:
            self._warned = True
            where, axis = f" at {self._leaves[0].name!r}" if self._leaves[0].path else "", self.group.axis or 0
            warn(
                f"frame_stack={self.stack[0]}{where}: a next_obs is not its obs moved along axis {axis} by one frame, "
                f"newest last. Such steps are stored exactly, but take up to {self.stack[0]} times the memory."
            )
        novel = self._novel(stacks, others)
        novel[shifted, -1] = True
        return novel

    def _put(self, requests: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
        """Store the masked frames of some stacks. Every other position gets the index of the last stored before it."""
        places = [novel.nonzero() for _, novel in requests]
        free = self.allocate(sum(len(rows) for rows, _ in places))
        results = []
        for (stacks, novel), where in zip(requests, places, strict=True):
            own, free = free[: len(where[0])], free[len(where[0]) :]
            _put_some(self.storages[0], own, stacks, where)
            indices = np.zeros(novel.shape, np.int64)
            indices[where] = own
            results.append(np.maximum.accumulate(indices, axis=1))
        return results


def _put_some(storage: Storage, indices: np.ndarray, column: np.ndarray, where: tuple[np.ndarray, ...]) -> None:
    """`storage.put(indices, column[where])`, without the temporary copy where frames are large."""
    if storage.frame_bytes >= 4096:
        for i, place in enumerate(zip(*(axis.tolist() for axis in where), strict=True)):
            storage.put(indices[i : i + 1], column[place][None])
    elif len(indices):
        storage.put(indices, column[where])
