"""Steps on their way to a buffer in another process: in time order, in chunks, and with each frame once.

    Collector -> ChunkSink.writer() -> take() -> Chunk -> any transport -> ChunkReceiver.add() -> the buffer

A row does not hold observations, but numbers in a table of frames. The table starts with the observations that earlier
chunks ended on, which do not travel again, and goes on with the chunk's own frames. The sink has already checked the
steps and found which frames they share, so the receiver copies each frame once and compares nothing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv.buffers.columns.flat import Flat, Key
from vecenv.buffers.columns.values import detached
from vecenv.buffers.config import Config
from vecenv.buffers.core import Core
from vecenv.buffers.store import sharing
from vecenv.buffers.store.rows import MID_EPISODE, action_fields, opaque
from vecenv.buffers.store.store import Leaving
from vecenv.buffers.writer import Writer

_EARLIER = -3  # as `previous`: the env's last row in an earlier chunk
_FIELDS = ("reward", "terminated", "truncated", "first")


@dataclass
class Chunk:
    number: int  # among those for one receiver, from 1
    env_id: np.ndarray
    previous: np.ndarray  # a row of this chunk, `_EARLIER`, or what the ring has after a cut
    values: dict[str, np.ndarray]  # by the rows' field names
    sparse: list[Flat]
    frames: dict[int, sharing.Exported]  # by leaf
    numbers: list[np.ndarray]  # for each group of leaves: [obs or next_obs, row, place in the stack]
    rejoins: tuple[int, ...] = ()  # envs whose first row here goes on from the receiver's last, of an earlier sink
    listed: tuple[Key, ...] = ()  # extras that were given as lists, whose rows may vary in shape
    priorities: np.ndarray | None = None  # NaN for a row that was given none

    def __len__(self) -> int:
        return len(self.env_id)


class Stamps:
    """The version of the weights that decided each env's next step, where that is not one for a whole chunk."""

    def __init__(self, num_envs: int) -> None:
        self.version: int | None = None  # of those in use
        self.of_env = np.zeros(num_envs, np.int64)

    def note(self, env_ids: np.ndarray) -> None:
        self.of_env[env_ids] = self.version or 0


class _StampingWriter(Writer):
    def __init__(self, core: Core, stamps: Stamps) -> None:
        super().__init__(core)
        self._stamps = stamps

    def append(self, *step: Any, env_ids: Any = None, **more: Any) -> np.ndarray:  # type: ignore[override]
        ids, rows = super().append(*step, env_ids=env_ids, **more), self._core.store.rows
        rows.field["version"][ids % rows.capacity] = self._stamps.of_env[... if env_ids is None else env_ids]
        return ids


class ChunkSink:
    """A small store that grows, which a `Collector` takes as its buffer. `config` is that of the rows' destination."""

    def __init__(self, config: Config, capacity: int = 16, *, compress: bool = False) -> None:
        """With `compress`, frames are compressed here, for a destination that then stores those same blocks."""
        self.core = Core(dataclasses.replace(config.bare(capacity), compress=compress), grows=True)
        self.observation_space, self.action_space = config.observation_space, config.action_space
        self.reward_space, self.info_keys = config.reward_space, config.info_keys
        self.stamps: Stamps | None = None
        self._taken = 0

    def __len__(self) -> int:
        return len(self.core.store.rows)

    def writer(self) -> Writer:
        """Chunks tell streams apart by env id alone, so a new writer takes over from the one before."""
        return Writer(self.core) if self.stamps is None else _StampingWriter(self.core, self.stamps)

    def take(self) -> Chunk:
        """Remove all the rows, of which there is at least one, as the next chunk for one receiver."""
        rows = self.core.store.rows
        chunk = self.pack(self._taken + 1, ids := np.arange(rows.oldest, rows.end, dtype=np.int64))
        chunk.priorities = self.core.take_priorities(ids)
        self._taken += 1
        rows.evict(rows.end)
        return chunk

    def pack(self, number: int, ids: np.ndarray, fresh: np.ndarray | None = None) -> Chunk:
        """Copy some rows, for a sender that has several receivers.

        `fresh` masks the rows whose env's row before did not go to this one. They start a segment there.
        """
        store, rows = self.core.store, self.core.store.rows
        slots = ids % rows.capacity
        records = rows.record.take(slots)
        previous, first = records["previous"], records["first"]
        if fresh is not None:
            previous[fresh] = np.where(first & (previous != MID_EPISODE), -1, MID_EPISODE)[fresh]
            first |= fresh
        within = previous - ids[0] if ids[-1] - ids[0] < len(ids) else ids.searchsorted(previous)
        previous = np.where(previous >= ids[0], within, np.where(previous < 0, previous, _EARLIER))
        carried = (previous == _EARLIER) & ~first
        frames, numbers = {}, []
        for pool in store.pools:
            indices = np.stack([records[pool.obs_field], records[pool.next_field]])
            held = indices[0, carried].ravel()
            needed = np.zeros(indices.max() + 1, bool)
            needed[indices] = True
            needed[held] = False
            novel = needed.nonzero()[0]
            place = np.zeros(len(needed), np.min_scalar_type(len(held) + len(novel)))
            place[np.concatenate([held, novel])] = np.arange(len(held) + len(novel))
            numbers.append(place[indices])
            frames.update({leaf: sharing.export(storage, novel) for leaf, storage in pool.members})
        values = {name: records[name].copy() for name in (_FIELDS if self.stamps is None else (*_FIELDS, "version"))}
        values.update({name: rows.field[name].take(slots, 0) for name in action_fields(store.actions)})
        sparse = [{key: held for key, held in table.read(slots).items() if held[1].any()} for table in rows.sparse]
        env_id = records["env_id"].astype(np.min_scalar_type(records["env_id"].max()))
        listed = tuple(rows.sparse.extras.listed)
        return Chunk(number, env_id, previous.astype(np.int32), values, sparse, frames, numbers, listed=listed)


class ChunkReceiver:
    """One sender's streams into a buffer. Dropping it frees the last observations that they hold.

    `first_env` is added to the sender's env ids. A chunk's arrays are only read, and no reference to them is kept.
    """

    def __init__(self, core: Core, first_env: int = 0) -> None:
        self._core, self._first_env, self._added = core, first_env, 0
        with core.lock:
            self._streams = core.store.new_streams()

    def add(self, chunk: Chunk, version: int | None = None) -> np.ndarray:
        """Store the next chunk, stamped with `version` or else the buffer's, and return its rows' ids.

        One that the limiter refuses can be offered again. After one whose rows are refused, episodes go on as segments
        that start in mid-episode.
        """
        return self._core.write(len(chunk), lambda leaving: self._write(chunk, version, leaving), chunk.priorities)

    def links(self, num_envs: int) -> np.ndarray:
        """The last row of each of the sender's envs, or a negative number after a cut."""
        with self._core.lock:
            return self._streams.links(range(num_envs))

    def link(self, previous: np.ndarray) -> None:
        """Take over the `links` of another receiver, for a chunk that `rejoins` them."""
        with self._core.lock:
            places = self._streams.reach(range(len(previous)))
            self._streams.field["previous"][places] = previous

    def saved(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        """The next chunks as plain data, with the frames in the store that they name or go on from."""
        with self._core.lock:
            pools, open_ids = self._core.store.pools, self._streams.open_ids()
            places, storages = self._streams.reach(open_ids), dict(one for pool in pools for one in pool.members)
            last = {
                leaf: storage.take(self._streams.field[pool.obs_field][places].ravel())
                for pool in pools
                for leaf, storage in pool.members
            }
            plain = [vars(chunk) | {"frames": sharing.fetched(storages, chunk.frames)} for chunk in chunks]
            return {"added": self._added, "open": open_ids, "frames": last, "chunks": plain}

    def load(self, saved: dict[str, Any]) -> list[Chunk]:
        """Take over from the receiver that was `saved`, whose store had the same frames. Returns its chunks."""
        with self._core.lock:
            streams, self._added = self._streams, saved["added"]
            if open_ids := saved["open"]:
                places = streams.reach(open_ids)
                for pool in self._core.store.pools:
                    shape = streams.field[pool.obs_field][places].shape
                    indices = sharing.receive(pool, math.prod(shape), saved["frames"])
                    streams.field[pool.obs_field][places] = indices.reshape(shape)
                streams.open[places] = True
        return [Chunk(**chunk) for chunk in saved["chunks"]]

    def _write(self, chunk: Chunk, version: int | None, leaving: Leaving) -> np.ndarray:
        store, rows, streams = self._core.store, self._core.store.rows, self._streams
        env_id, previous, first = chunk.env_id.astype(np.int64), chunk.previous.astype(np.int64), chunk.values["first"]
        rejoined = streams.links(chunk.rejoins) if chunk.rejoins else ()
        if chunk.number != self._added + 1:
            streams.cut()
        earlier = (previous == _EARLIER).nonzero()[0]
        carried = env_id[earlier[~first[earlier]]]
        if not streams.all_open(carried, carried.data):
            raise RuntimeError(
                "a chunk was refused, since it goes on from one that never arrived, or from before a load"
            )
        envs, last = np.unique(chunk.env_id[::-1], return_index=True)  # narrow ones sort in linear time
        envs = envs.astype(np.int64)
        last, listed = len(chunk) - 1 - last, envs.tolist()
        streams.enrol(listed)
        places = np.asarray(streams.places(envs, listed))
        values = {name: detached(column) for name, column in chunk.values.items()}
        values |= self._put_frames(chunk, places[envs.searchsorted(carried)])
        links = streams.field["previous"][places[envs.searchsorted(env_id[earlier])]]
        previous[previous >= 0] += rows.end
        previous[earlier] = np.where(links >= 0, links, np.where(first[earlier], -1, MID_EPISODE))
        first = first | (previous < 0)
        for env, link in zip(chunk.rejoins, rejoined, strict=True):
            for row in (env_id == env).nonzero()[0][: int(link >= 0)]:
                first[row], previous[row] = previous[row] != MID_EPISODE, link
        values.update(previous=previous, first=first, env_id=env_id + self._first_env)
        # The streams move on first, unlinked: if these rows are refused, the next chunk still finds its frames.
        streams.cut(listed)
        for pool in store.pools:
            streams.field[pool.obs_field][places] = values[pool.next_field][last]
        streams.open[places] = ~(values["terminated"][last] | values["truncated"][last])
        self._added = chunk.number
        records = np.zeros(len(chunk), rows.record.dtype)
        ids = np.arange(rows.end, rows.end + len(chunk), dtype=np.int64)
        versions = values.pop("version", rows.version if version is None else version)
        records["version"] = np.minimum(versions, rows.version)
        rows.ordered &= bool((records["version"] == rows.version).all())
        flats = [{key: (detached(column), mask) for key, (column, mask) in flat.items()} for flat in chunk.sparse]
        _, _, extras = flats
        rows.sparse.extras.require_shapes("extras", {key: extras[key] for key in extras if key not in chunk.listed})
        store.commit(opaque(records), values, flats, leaving)
        streams.field["previous"][places] = ids[last]
        return ids

    def _put_frames(self, chunk: Chunk, carried: np.ndarray) -> dict[str, np.ndarray]:
        """Store a chunk's frames, and return the rows' fields that point to them. `carried` are places of streams."""
        fields = {}
        for pool, numbers in zip(self._core.store.pools, chunk.numbers, strict=True):
            held = self._streams.field[pool.obs_field][carried].ravel()
            novel = sharing.receive(pool, int(numbers.max()) + 1 - len(held), chunk.frames)
            fields[pool.obs_field], fields[pool.next_field] = np.concatenate([held, novel])[numbers]
        return fields
