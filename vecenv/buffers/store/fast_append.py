"""A short cut for `Writer.append` when the observation and the action are one plain array each.

On small batches more than a third of an append is the loops and calls that make it general. This does the same
writes in the same order without them. It never converts or refuses: for anything unusual it changes nothing and
returns None, and the general path takes over.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.buffers.store.frames import FramePool
from vecenv.buffers.store.rows import Rows
from vecenv.buffers.store.steps import Envs, surely_float32
from vecenv.buffers.store.streams import Steady, Streams


class FastAppend:
    def __init__(self, rows: Rows, pool: FramePool, grows: bool) -> None:
        self._rows, self._allocate, self._storage = rows, pool.allocate, pool.storages[0]
        self._grows = grows
        self._bind()
        self._ids_from, self._ids = 0, np.arange(0)  # ids to come, as a slice costs less than `arange`
        self._known: dict[int, tuple[Any, ...]] = {}  # by row count, the form of the last arguments that fitted

    def _bind(self) -> None:
        rows = self._rows
        self._frames, self._reward, self._action = (rows.field[name] for name in ("next_obs0", "reward", "action/0"))
        self._sparse = tuple(table.columns for table in rows.sparse)
        self._bound = rows.record  # last, so that an interrupted call is made again

    def append(
        self, streams: Streams, envs: Envs, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any
    ) -> np.ndarray | None:
        rows, count, steady = self._rows, len(envs[1]), streams.steady
        if not type(action) is type(reward) is type(next_obs) is type(terminated) is type(truncated) is np.ndarray:
            return None
        form = (
            action.shape, reward.shape, next_obs.shape, terminated.shape, truncated.shape,
            action.dtype, reward.dtype, next_obs.dtype, terminated.dtype, truncated.dtype,
        )  # fmt: skip
        if (form != self._known.get(count) and not self._fits(form, count)) or not surely_float32(reward):
            return None
        if self._grows:
            if len(rows) + count > rows.capacity:
                return None
            if self._bound is not rows.record:
                self._bind()
        end, ending = rows.end, (terminated.tobytes() + truncated.tobytes()).strip(b"\0")
        if end % rows.capacity + count > rows.capacity or streams.version != rows.version or any(self._sparse):
            return None
        if steady is None or steady.listed is not envs[1] or ending:
            if streams.info.columns or not streams.all_open(*envs):
                return None
            steady, places = None, streams.places(*envs)
        if not 0 <= (at := end - self._ids_from) <= len(self._ids) - count:
            self._ids_from, self._ids, at = end, np.arange(end, end + max(count, 1024), dtype=np.int64), 0
        frames, ids = self._allocate(count), self._ids[at : at + count]
        self._storage.put(frames, next_obs)
        try:
            where = rows.vacate(count)
            if steady is not None:
                rows.raw[where] = steady.raw
            else:
                rows.raw[where] = streams.raw[places] if type(places) is slice else streams.raw.take(places)
            self._frames[where], self._reward[where], self._action[where] = frames, reward, action
            if ending:
                rows.field["terminated"][where], rows.field["truncated"][where] = terminated, truncated
            rows.end = end + count
            if steady is not None:
                steady.obs[...], steady.previous[...] = frames, ids
                return ids
            obs = streams.field["obs0"]
            obs[places] = frames
            streams.advance(places, ids, terminated | truncated if ending else None)
            if type(places) is slice and not ending:
                streams.steady = Steady(envs[1], streams.raw[places], obs[places], streams.field["previous"][places])
        except BaseException:
            streams.cut(envs[1])
            raise
        return ids

    def _fits(self, form: tuple[Any, ...], count: int) -> bool:
        shapes = [
            (count, *row) for row in (self._action.shape[1:], self._reward.shape[1:], self._storage.shape, (), ())
        ]
        if form not in [(*shapes, self._action.dtype, reward, self._storage.dtype, bool, bool) for reward in "df"]:
            return False
        self._known[count] = form
        return True
