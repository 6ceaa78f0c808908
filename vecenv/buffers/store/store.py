"""The store under every buffer: a ring of rows, the pools of frames they point to, and the ways to write to them.

It has no lock and checks no arguments: the buffer's core does both.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from vecenv.buffers.columns.flat import Flat, sliced
from vecenv.buffers.columns.memory import pieces
from vecenv.buffers.columns.values import equal_rows
from vecenv.buffers.store.fast_append import FastAppend
from vecenv.buffers.store.frames import FramePool, StackedFramePool
from vecenv.buffers.store.groups import LeafGroup
from vecenv.buffers.store.lineage import OWN_STREAM, order_by_env
from vecenv.buffers.store.rows import MID_EPISODE, Rows, opaque
from vecenv.buffers.store.steps import Envs, Steps
from vecenv.buffers.store.storage import Storage
from vecenv.buffers.store.streams import Streams
from vecenv.data.layout import Layout
from vecenv.system.interrupts import deferred

Leaving = Callable[[np.ndarray], object] | None  # is told the ids of rows that are about to be evicted


class Store:
    def __init__(
        self,
        capacity: int,
        observations: Layout,
        actions: Layout,
        reward_shape: tuple[int, ...],
        groups: Sequence[LeafGroup],
        *,
        compress: bool = False,
        folder: str | None = None,
        grows: bool = False,
    ) -> None:
        self.observations, self.actions = observations, actions
        self._grows = grows
        self.split = [group for group in groups if group.axis is not None]  # stacks that are stored in another form
        self.rows = Rows(capacity, [group.stack for group in groups], self.actions, reward_shape)
        self.sources: weakref.WeakSet[Streams] = weakref.WeakSet()  # weak: a dropped writer pins no frames
        self.pools = [
            (StackedFramePool if group.stack else FramePool)(
                i, group, self.observations, self.rows, self.sources, compress, folder
            )
            for i, group in enumerate(groups)
        ]
        self.team = is_team(observations, reward_shape)
        plain = all(layout.fixed and not layout.nested for layout in (self.observations, self.actions))
        self.fast_append = FastAppend(self.rows, self.pools[0], grows) if plain and not groups[0].stack else None

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + sum(pool.nbytes for pool in self.pools)

    def replace_storage(self, pool: FramePool, place: int, storage: Storage) -> None:
        """Keep one leaf's frames in another storage, which holds them already."""
        with deferred():
            pool.storages[pool.places.index(place)] = storage
            pool.members[pool.places.index(place)] = (place, storage)
            if self.fast_append is not None:
                self.fast_append = FastAppend(self.rows, pool, self._grows)

    def new_streams(self) -> Streams:
        streams = Streams(self.rows.record.dtype)
        self.sources.add(streams)
        return streams

    def start(
        self, streams: Streams, envs: Envs, obs: list[np.ndarray], info: Flat, mid_episode: np.ndarray | None
    ) -> None:
        env_ids, listed = envs
        streams.steady = None
        streams.enrol(listed)
        places, drafted = streams.places(env_ids, listed), streams.field
        if np.count_nonzero(midway := streams.open[places]):
            streams.cut(env_ids[midway].tolist())
        for pool in self.pools:
            drafted[pool.obs_field][places] = pool.put(obs, len(listed))
        drafted["first"][places], drafted["env_id"][places] = True, env_ids
        if info or streams.info.columns:
            streams.info.write(places, streams.info.admit(info))
        if mid_episode is not None:
            streams.field["previous"][places] = np.where(mid_episode, MID_EPISODE, streams.field["previous"][places])
        streams.open[places] = True

    def resume(self, streams: Streams) -> None:
        """After a load, let `add` recognise the rest of an unfinished episode, so as not to take it for a whole one."""
        rows = self.rows
        newest: dict[int, int] = {}  # env id -> the slot of its last row
        for _, slots in rows.chunks(rows.oldest, rows.end):
            env_ids, places = np.unique(rows.field["env_id"][slots[::-1]], return_index=True)
            newest.update(zip(env_ids.tolist(), slots[::-1][places].tolist(), strict=True))
        records = rows.record.take(np.array(list(newest.values()), np.int64))
        records = records[~(records["terminated"] | records["truncated"])]
        if listed := records["env_id"].tolist():
            streams.enrol(listed)
            held = streams.places(records["env_id"], listed)
            for pool in self.pools:
                streams.field[pool.obs_field][held] = records[pool.next_field]
            streams.field["previous"][held] = MID_EPISODE
            streams.open[held] = True

    def append(self, streams: Streams, steps: Steps, leaving: Leaving) -> np.ndarray:
        """Store one step of each of some open streams."""
        rows, values, drafted = self.rows, steps.values, streams.field
        if steps.extras:
            rows.sparse.extras.require_shapes("extras", steps.extras)
        if streams.version != rows.version:
            streams.stamp(rows.version)
        places = streams.places(steps.env_ids, steps.listed)
        drafts = streams.raw[places]
        for pool in self.pools:
            values[pool.next_field] = pool.put(steps.next_obs, steps.count, drafts)
        has_info = steps.next_info or streams.info.columns
        ids = np.arange(rows.end, rows.end + steps.count, dtype=np.int64)
        try:
            info = streams.info.view(places) if has_info else {}
            self.commit(drafts, values, (info, steps.next_info, steps.extras), leaving)
            for pool in self.pools:
                drafted[pool.obs_field][places] = values[pool.next_field]
            if has_info:
                streams.info.write(places, streams.info.admit(steps.next_info))
            streams.advance(places, ids, steps.done)
        except BaseException:
            streams.cut(steps.listed)  # they may no longer match the rows, and must not be continued
            raise
        return ids

    def extend(self, streams: Streams, steps: Steps, leaving: Leaving) -> np.ndarray:
        """`add` for any number of steps of each env.

        A write stores its frames before it evicts, so what does not fit goes in pieces: a pool never shrinks.
        """
        room = steps.count if self._grows else self.rows.capacity - len(self.rows)
        piece = max(min(pool.spare for pool in self.pools) // 2, 8)
        cuts = [0, *range(max(room, piece), steps.count, piece), steps.count]
        start = self.rows.end
        for part in itertools.starmap(slice, itertools.pairwise(cuts)):
            self.add(streams, steps[part], leaving, True)
        return np.arange(start, self.rows.end, dtype=np.int64)

    def add(self, streams: Streams, steps: Steps, leaving: Leaving, repeats: bool = False) -> np.ndarray:
        """Store whole transitions, finding out which continue their env's last. With `repeats`, envs may recur."""
        rows, ids = self.rows, np.arange(self.rows.end, self.rows.end + steps.count, dtype=np.int64)
        rows.sparse.extras.require_shapes("extras", steps.extras)
        streams.enrol(steps.listed)
        places = np.asarray(streams.places(steps.env_ids, list(steps.listed)))
        done = np.zeros(steps.count, bool) if steps.done is None else steps.done
        earlier, newest = order_by_env(steps.env_ids) if repeats else (None, slice(None))
        drafts = streams.raw[places].view(rows.record.dtype)  # a copy
        expected = streams.open[places]
        if steps.links is not None:
            earlier = self._follow(steps.links.back, drafts, expected)
        source, previous = self._sources(drafts, expected, steps, done, earlier)
        values, records = steps.values, np.zeros(steps.count, rows.record.dtype)
        records["version"] = rows.version
        values.update(previous=previous, first=(source == -2) | (previous == MID_EPISODE), env_id=steps.env_ids)
        for pool in self.pools:
            held = drafts[pool.obs_field]
            values[pool.obs_field], values[pool.next_field] = pool.pairs(steps.obs, steps.next_obs, held, source)
        try:
            self.commit(opaque(records), values, (steps.info or {}, steps.next_info, steps.extras), leaving)
            places = places[newest]
            for pool in self.pools:
                streams.field[pool.obs_field][places] = values[pool.next_field][newest]
            streams.field["previous"][places] = ids[newest]
            streams.open[places] = ~done[newest]
        except BaseException:
            streams.cut(list(set(steps.listed)))
            raise
        return ids

    def _follow(self, back: np.ndarray, drafts: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """For rows that know their row before: which of them that is, or -1. Where it is stored, it makes the draft."""
        rows, own = self.rows, back == OWN_STREAM
        earlier = np.arange(len(back)) - back
        drafts["previous"][~own] = -1
        expected &= own
        stored = ((back > 0) & (earlier < 0) & (earlier >= -len(rows))).nonzero()[0]  # by an earlier piece of this call
        records = rows.record.take((rows.end + earlier[stored]) % rows.capacity)
        drafts["previous"][stored] = rows.end + earlier[stored]
        expected[stored] = ~(records["terminated"] | records["truncated"])
        for pool in self.pools:
            drafts[pool.obs_field][stored] = records[pool.next_field]
        return np.where((back > 0) & (earlier >= 0), earlier, -1)

    def _sources(
        self, drafts: np.ndarray, expected: np.ndarray, steps: Steps, done: np.ndarray, earlier: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each row, where its `obs` is already held (see `FramePool.pairs`), and the id that it links back to."""
        source, previous = np.full(steps.count, -2), drafts["previous"]
        waiting = (expected if earlier is None else expected & (earlier < 0)).nonzero()[0]
        same = np.ones(len(waiting), bool)
        for pool in self.pools:
            some = None if len(waiting) == steps.count else waiting
            same &= pool.holds(drafts[pool.obs_field][waiting], steps.obs, some)
        source[waiting[same]] = -1
        if earlier is not None:
            later = (earlier >= 0).nonzero()[0]
            previous[later], expected[later] = self.rows.end + earlier[later], ~done[earlier[later]]
            later = later[expected[later]]
            for before, after in zip(steps.next_obs, steps.obs, strict=True):
                parts = [later[part] for part in pieces(len(later), after)]
                later = np.concatenate([later[:0], *(p[equal_rows(before[earlier[p]], after[p])] for p in parts)])
            source[later] = earlier[later]
        previous[expected & (source == -2)] = -1  # a break in mid-episode is a cut
        if steps.links is not None:
            previous[steps.links.midway & (source == -2)] = MID_EPISODE
        return source, previous

    def commit(
        self, records: np.ndarray, values: dict[str, np.ndarray], flats: Sequence[Flat], leaving: Leaving
    ) -> None:
        """Add rows whose frames are in the pools. `flats` are their infos, next infos and extras."""
        rows, count = self.rows, len(records)
        if self._grows:
            self.make_room(count)
        infos, next_infos, extras = rows.sparse
        if any(flats) or infos.columns or next_infos.columns or extras.columns:
            in_use = rows.stored_slots
            flats = infos.admit(flats[0], in_use), next_infos.admit(flats[1], in_use), extras.admit(flats[2], in_use)
        else:
            flats = ()
        if leaving is None and rows.end % rows.capacity + count <= rows.capacity:
            rows.write(records, values, flats)
            return
        low = 0
        while low < count:
            size = min(count - low, rows.capacity - rows.end % rows.capacity)
            if leaving is not None and len(rows) + size > rows.capacity:
                leaving(np.arange(rows.oldest, rows.end + size - rows.capacity, dtype=np.int64))
            part = slice(low, low + size)
            some = {name: column[part] for name, column in values.items()}
            rows.write(records[part], some, [sliced(flat, part) for flat in flats])
            low += size

    def make_room(self, count: int) -> None:
        """In a store that grows, for this many more rows."""
        if len(rows := self.rows) + count > rows.capacity:
            rows.grow(max(2 * rows.capacity, len(rows) + count))
            for pool in self.pools:
                pool.reserve(rows.capacity)

    def clear(self) -> None:
        """Drop every row. Open streams go on from where they are."""
        self.rows.evict(self.rows.end)
        self.discard_unused()

    def discard_unused(self) -> None:
        for pool in self.pools:
            pool.discard_unused()

    def close(self) -> None:
        with deferred():
            for storage in (storage for pool in self.pools for storage in pool.storages):
                storage.close()


def is_team(observations: Layout, reward_shape: tuple[int, ...]) -> bool:
    """Whether there is a reward for each agent, and observations say which are in the game, as `Team`'s do."""
    flags = {leaf.path for leaf in observations.leaves if leaf.dtype == bool and leaf.shape == reward_shape[:1]}
    return bool(reward_shape) and flags >= {("alive",), ("terminated",), ("truncated",)}
