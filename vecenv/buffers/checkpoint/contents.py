"""A store's rows and frames as a checkpoint's arrays, and back.

The arrays do not mirror memory: rows go oldest first, and only frames that rows point to are kept, renumbered from 0.
Users' keys appear only in the header, so array names are the same for any container.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from vecenv.buffers.checkpoint.containers import Array, Source, read_whole
from vecenv.buffers.columns.flat import SPARSE, Key, describe
from vecenv.buffers.columns.memory import CHUNK_BYTES, spans, zeros
from vecenv.buffers.store.frames import FramePool
from vecenv.buffers.store.rows import MID_EPISODE, Rows
from vecenv.buffers.store.sparse import SparseColumns, column_for
from vecenv.buffers.store.storage import Blobs, Storage, unpacked
from vecenv.buffers.store.store import Store
from vecenv.data import codec
from vecenv.data.layout import object_array, path_name

_FIELDS = ("previous", "first", "env_id", "reward", "terminated", "truncated", "version", "uses")
_INT64, _BYTE, _BOOL = np.dtype(np.int64), np.dtype(np.uint8), np.dtype(bool)
_OBJECT_BYTES = 4096  # a guess, which only sizes the pieces

Take = Callable[[np.ndarray], np.ndarray]


class Export:
    """The description and arrays of a store, which must not change until the arrays are consumed."""

    def __init__(self, store: Store, priorities: np.ndarray | None) -> None:
        self._store, self._priorities = store, priorities
        self._slots = np.arange(store.rows.oldest, store.rows.end, dtype=np.int64)
        self._slots %= store.rows.capacity
        self._frames = [np.flatnonzero(pool.in_rows()) for pool in store.pools]
        self.pickled: dict[str, str] = {}  # where the arrays consumed so far hold a pickle -> its class

    def description(self) -> dict[str, Any]:
        rows, pools = self._store.rows, self._store.pools
        return {
            "oldest": rows.oldest,
            "end": rows.end,
            "pools": [
                {"leaves": list(pool.places), "frames": len(frames), "lz4": [each.compressed for each in pool.storages]}
                for pool, frames in zip(pools, self._frames, strict=True)
            ],
            **{name: describe(table.columns) for name, table in zip(SPARSE, rows.sparse, strict=True)},
        }

    def arrays(self) -> Iterator[Array]:
        rows = self._store.rows
        columns = {f"rows/{name}": rows.field[name] for name in _FIELDS}
        if self._priorities is not None:
            columns["rows/priority"] = self._priorities
        if rows.positions is not None:
            columns["rows/position"] = rows.positions.by_slot
        for name, column in columns.items():
            yield from self._arrays(name, column.__getitem__, self._slots)
        for place, (leaf, column) in enumerate(zip(self._store.actions.leaves, rows.actions, strict=True)):
            yield from self._arrays(f"action/{place}", column.__getitem__, self._slots, _label("action", leaf.path))
        for name, table in zip(SPARSE, rows.sparse, strict=True):
            for number, (key, (_, mask)) in enumerate(table.columns.items()):
                yield from self._arrays(f"{name}/{number}/mask", mask.__getitem__, self._slots)
                take = partial(_sparse_values, table, key)
                slots = self._slots if rows.positions is None else self._slots[mask[self._slots]]
                yield from self._arrays(f"{name}/{number}/values", take, slots, _label(name, key[0]))
        for pool, frames in zip(self._store.pools, self._frames, strict=True):
            yield from self._pool_arrays(pool, frames)

    def _pool_arrays(self, pool: FramePool, frames: np.ndarray) -> Iterator[Array]:
        renumbered = np.zeros(int(frames.max(initial=0)) + 1, np.int64)
        renumbered[frames] = np.arange(len(frames))
        for side, field in (("obs", pool.obs_field), ("next_obs", pool.next_field)):
            take = partial(_looked_up, renumbered, self._store.rows.field[field])
            yield from self._arrays(f"pools/{pool.number}/{side}", take, self._slots)
        for place, storage in pool.members:
            if isinstance(storage, Blobs) and storage.compressed:
                yield from _ragged(f"frames/{place}", partial(_blobs, storage, frames))
            else:
                label = _label("obs", self._store.observations.leaves[place].path)
                yield from self._arrays(f"frames/{place}", storage.take, frames, label)

    def _arrays(self, name: str, take: Take, indices: np.ndarray, label: str = "") -> Iterator[Array]:
        """`take(indices)` as one array, or as ragged JSON if it holds objects, which users know as `label`."""
        like = take(indices[:0])
        row_bytes = _OBJECT_BYTES if like.dtype.hasobject else math.prod(like.shape[1:]) * like.itemsize

        def pieces() -> Iterator[np.ndarray]:
            return (take(indices[low:high]) for low, high in spans(0, len(indices), row_bytes))

        if like.dtype.hasobject:
            yield from _ragged(name, lambda: (self._json(item, label) for part in pieces() for item in part))
        else:
            yield Array(name, (len(indices), *like.shape[1:]), like.dtype, pieces())

    def _json(self, item: Any, label: str) -> bytes:
        text = json.dumps(encoded := codec.encode(item))
        if label not in self.pickled and '{"pickle"' in text:  # in a string, those quotes are escaped
            self.pickled[label] = next(codec.pickled_classes(encoded))
        return text.encode()


def _label(name: str, path: tuple[Any, ...]) -> str:
    return f"{name}[{path_name(path)!r}]" if path else name


def _sparse_values(table: SparseColumns, key: Key, slots: np.ndarray) -> np.ndarray:
    return table.read_column(key, slots)[0]


def _looked_up(table: np.ndarray, column: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return np.asarray(table[column[slots]])


def _blobs(storage: Blobs, frames: np.ndarray) -> Iterator[bytes]:
    return map(storage.take_blob, map(int, frames))


def _ragged(name: str, blobs: Callable[[], Iterable[bytes]]) -> Iterator[Array]:
    """Byte strings, end to end. Each is made twice, as a container needs the size first and they may not all fit."""
    lengths = np.fromiter(map(len, blobs()), np.int64)

    def pieces() -> Iterator[np.ndarray]:
        pending = bytearray()
        for blob, length in zip(blobs(), lengths, strict=True):
            if len(blob) != length:
                raise RuntimeError(f"an object in {name} gives different bytes each time it is pickled")
            pending += blob
            if len(pending) >= CHUNK_BYTES:
                yield np.frombuffer(pending, np.uint8)
                pending = bytearray()
        yield np.frombuffer(pending, np.uint8)

    yield Array(f"{name}/lengths", lengths.shape, _INT64, [lengths])
    yield Array(f"{name}/bytes", (int(lengths.sum()),), _BYTE, pieces())


class Import:
    """Fills a new, empty store, checking whatever could later make it read the wrong memory or loop."""

    def __init__(self, source: Source, allow_pickle: bool, reward_shape: tuple[int, ...]) -> None:
        self._source, self._allow_pickle = source, allow_pickle
        self._description = source.header["contents"]
        self._oldest, self._end = self._description["oldest"], self._description["end"]
        if not (type(self._oldest) is type(self._end) is int and 0 <= self._oldest <= self._end < 2**62):
            raise ValueError(f"it declares the rows {self._oldest} to {self._end}")
        self.count = self._end - self._oldest
        source.require("rows/reward", (self.count, *reward_shape), np.float32)

    def fill(self, store: Store, priorities: np.ndarray | None) -> None:
        rows = store.rows
        if self.count > rows.capacity:
            raise ValueError(f"it declares {self.count} rows in a capacity of {rows.capacity}")
        for name in _FIELDS:
            self._fill_column(f"rows/{name}", rows.field[name])
        for place, column in enumerate(rows.actions):
            self._fill_column(f"action/{place}", column)
        if priorities is not None:
            self._fill_column("rows/priority", priorities)
        if rows.positions is not None:
            self._fill_column("rows/position", rows.positions.by_slot)
        for name, table in zip(SPARSE, rows.sparse, strict=True):
            self._fill_sparse(name, table, rows.positions is not None)
        for pool, description in zip(store.pools, self._description["pools"], strict=True):
            self._fill_pool(pool, rows, description)
        for ids, slots in rows.chunks(self._oldest, self._end):
            records = rows.record.take(slots)
            linked = (records["previous"] < ids) & (records["previous"] >= np.where(records["first"], MID_EPISODE, 0))
            if not linked.all() or min(records["uses"].min(), records["env_id"].min()) < 0:
                raise ValueError("its rows' links, env ids or counts are not valid")
        rows.oldest, rows.end = self._oldest, self._end

    def _fill_column(self, name: str, column: np.ndarray) -> None:
        for low, piece in self._read(name, self.count, column.shape[1:], column.dtype):
            column[(self._oldest + low + np.arange(len(piece), dtype=np.int64)) % len(column)] = piece

    def _fill_sparse(self, name: str, table: SparseColumns, compact: bool) -> None:
        """A `compact` file has values only for the rows in their mask."""
        every = np.arange(self._oldest, self._end) % table.size if self._description[name] else np.arange(0)
        for number, column in enumerate(self._description[name]):
            path, shape = tuple(codec.decode(column["path"], self._allow_pickle)), tuple(column["shape"])
            dtype = np.dtype(object) if column["dtype"] == "|O" else codec.plain_dtype(column["dtype"])
            if not path or (len(path) > 1 and (path[:-1], True) not in table.columns) or (dtype.hasobject and shape):
                raise ValueError(f"its {name} column {path} is not valid")
            self._fill_column(f"{name}/{number}/mask", mask := zeros(table.size, (), _BOOL))
            slots = every[mask[every]] if compact else every
            if not dtype.hasobject:
                self._source.require(f"{name}/{number}/values", (len(slots), *shape), dtype)
            values = column_for(np.empty((0, *shape), dtype), mask, name == "extras" and not mask[every].all())
            for low, piece in self._read(f"{name}/{number}/values", len(slots), shape, dtype):
                values[slots[low : low + len(piece)]] = piece
            table.adopt((path, bool(column["dict"])), values, mask)

    def _fill_pool(self, pool: FramePool, rows: Rows, description: dict[str, Any]) -> None:
        count = description["frames"]
        if description["leaves"] != list(pool.places) or not 0 <= count <= 2 * math.prod(pool.stack) * self.count:
            raise ValueError(f"it declares {count} frames of the leaves {description['leaves']} for {self.count} rows")
        for side, field in (("obs", pool.obs_field), ("next_obs", pool.next_field)):
            self._fill_column(f"pools/{pool.number}/{side}", rows.field[field])
            for low, high in rows.slot_ranges(self._oldest, self._end) if self.count else ():
                if rows.field[field][low:high].min() < 0 or rows.field[field][low:high].max() >= count:
                    raise ValueError(f"its rows point outside the {count} frames that it holds")
        pool.reserve(count)
        for (place, storage), compressed in zip(pool.members, description["lz4"], strict=True):
            if compressed:
                self._fill_compressed(f"frames/{place}", storage, count)
                continue
            for low, piece in self._read(f"frames/{place}", count, storage.shape, storage.dtype):
                storage.put(np.arange(low, low + len(piece)), piece)

    def _fill_compressed(self, name: str, storage: Storage, count: int) -> None:
        for low, blobs in self._read_ragged(name, count):
            for index, blob in enumerate(blobs, low):
                if 255 * len(blob) < storage.frame_bytes:  # more than LZ4 can gain
                    raise ValueError(f"its {name!r} is too short for frames of shape {storage.shape}")
                if isinstance(storage, Blobs) and storage.compressed:
                    storage.put_blob(index, blob)
                else:
                    frame = np.frombuffer(unpacked(blob, storage.frame_bytes), storage.dtype)
                    storage.put(np.array([index]), frame.reshape(1, *storage.shape))

    def _read(
        self, name: str, count: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Iterator[tuple[int, np.ndarray]]:
        if not dtype.hasobject:
            yield from self._source.read(name, (count, *shape), dtype)
            return
        for low, blobs in self._read_ragged(name, count):
            yield low, object_array([codec.decode(json.loads(blob), self._allow_pickle) for blob in blobs])

    def _read_ragged(self, name: str, count: int) -> Iterator[tuple[int, list[bytes]]]:
        offsets = np.append(0, read_whole(self._source, f"{name}/lengths", (count,), _INT64).cumsum())
        if (offsets[1:] <= offsets[:-1]).any():
            raise ValueError(f"the lengths of its {name!r} are not valid")
        groups = list(spans(0, count, int(offsets[-1]) // max(count, 1)))
        runs = [(int(offsets[low]), int(offsets[high])) for low, high in groups]
        pieces = self._source.read(f"{name}/bytes", (int(offsets[-1]),), _BYTE, runs)
        for (low, high), (start, piece) in zip(groups, pieces, strict=True):
            raw, cuts = piece.tobytes(), (offsets[low : high + 1] - start).tolist()
            yield low, [raw[cuts[i] : cuts[i + 1]] for i in range(high - low)]
