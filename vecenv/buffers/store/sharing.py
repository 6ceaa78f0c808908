"""Large frames that other processes write straight into a buffer's pool.

    the buffer's process                         a writing process
    `Shared` storage, in a file of memory  <---  `Borrowed` storage, under that process's own small store
    a `Loan` keeps slots from the sweep    --->  fills them, and names them in a chunk in place of the frames

A slot is the writer's from its grant until the chunk that names it is stored. No row points to it before that, so a
writer that dies leaves nothing half written, and dropping its loan frees its slots.
"""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv import system
from vecenv.buffers.columns.memory import assign_together, extended, spans
from vecenv.buffers.store.frames import FramePool
from vecenv.buffers.store.storage import Blobs, Plain, Storage
from vecenv.buffers.store.store import Store
from vecenv.system.machine import available_memory
from vecenv.system.shared_array import SharedArray

# A smaller frame costs less to send along with its row than to keep account of.
SMALLEST_SHARED = 4096
# Shared memory has no huge pages, so a large frame's first write would fault once for every 4 kB.
_POPULATED_FROM = 1 << 16

Slots = dict[int, np.ndarray]  # by pool
_NO_SLOTS = np.empty(0, np.int64)


class Placed(NamedTuple):
    """In a chunk, in place of frames that are in the receiver's pool already."""

    slots: np.ndarray


class Shared(Storage):
    """Frames in a file of memory that other processes map. It grows in place."""

    def __init__(self, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype)
        self._shared, self._owner = SharedArray(_HEAD + size * self.frame_bytes, reserve=False), os.getpid()
        self._array = _frames(self._shared.memory, shape, dtype)
        # A forked copy of the buffer gets its own rows but these same frames, so it has to know when they change.
        self._changes_seen = 0

    @property
    def handle(self) -> Any:
        return self._shared.handle

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def grow(self, size: int) -> None:
        self._require_owner()
        self._shared.grow(_HEAD + size * self.frame_bytes)
        self._array = _frames(self._shared.memory, self.shape, self.dtype)

    def will_change(self) -> None:
        self._require_owner()
        self._changes_seen += 1
        self._shared.memory[:8] = self._changes_seen.to_bytes(8, "little")

    def put(self, indices: np.ndarray, frames: np.ndarray) -> None:
        self.will_change()
        self._array[indices] = frames

    def take(self, indices: np.ndarray) -> np.ndarray:
        frames = self._array.take(indices, 0)
        if int.from_bytes(self._shared.memory[:8], "little") != self._changes_seen and os.getpid() != self._owner:
            raise RuntimeError(f"the buffer was added to after this process forked, and {_FORKED}")
        return frames

    def _require_owner(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(f"a forked copy of this buffer cannot be added to: {_FORKED}")


_HEAD = 4096  # bytes before the frames, for the count of changes
_FORKED = "its frames are in memory that was shared with Actors. Fork again, or give the process a pickled copy"


def _frames(memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    count = (len(memory) - _HEAD) // (math.prod(shape) * dtype.itemsize)
    return np.ndarray((count, *shape), dtype, memory, _HEAD)


def share(store: Store) -> dict[int, Any]:
    """Move a store's large frames into shared memory, where there is room to. Returns a handle for each such leaf."""
    for pool in store.pools:
        for place, storage in list(pool.members):
            if type(storage) is Plain and storage.frame_bytes >= SMALLEST_SHARED:
                in_use = pool.in_use()
                if 2 * storage.frame_bytes * np.count_nonzero(in_use) < available_memory():
                    store.replace_storage(pool, place, _moved(storage, in_use))
    return {place: one.handle for pool in store.pools for place, one in pool.members if isinstance(one, Shared)}


def _moved(storage: Storage, in_use: np.ndarray) -> Shared:
    shared, indices = Shared(len(in_use), storage.shape, storage.dtype), in_use.nonzero()[0]
    for low, high in spans(0, len(indices), storage.frame_bytes):
        shared.put(indices[low:high], storage.take(indices[low:high]))
    return shared


class Loan:
    """The slots that one writing process may hold. The store takes it for a source of steps, under its lock."""

    def __init__(self, store: Store, handles: dict[int, Any]) -> None:
        """`handles` are the writer's. Other writers may have had more of the store shared."""
        self.pools = [pool for pool in store.pools if any(place in handles for place, _ in pool.members)]
        self._held: Slots = {}  # as the writer last reported
        self._granted: deque[Slots] = deque()  # since then, one for each request
        store.sources.add(self)  # type: ignore[arg-type]

    def grant(self, counts: Sequence[int]) -> Slots:
        """So many more slots of each of `pools`."""
        granted: Slots = {}
        self._granted.append(granted)
        for pool, count in zip(self.pools, counts, strict=True):
            for storage in pool.storages:
                if isinstance(storage, Shared):
                    storage.will_change()
            granted[pool.number] = pool.allocate(count)
        return granted

    def settle(self, held: Slots) -> None:
        """The answer to the oldest request is stored, and the writer had these slots left."""
        assign_together(self, _held=held, _granted=deque([*self._granted][1:]))

    def pinned(self, field: str) -> np.ndarray:
        number = next((pool.number for pool in self.pools if pool.obs_field == field), -1)
        return np.concatenate([slots.get(number, _NO_SLOTS) for slots in (self._held, *self._granted)])

    def cut(self) -> None:
        """A checkpoint has taken the store's place, and none of its slots is lent."""
        self.pools = []


class Borrower:
    """The writing side: it puts `Borrowed` storage under a store, for the leaves that it has handles for."""

    def __init__(self, store: Store, handles: dict[int, Any]) -> None:
        self._accounts: dict[int, _Account] = {}
        self._sources = store.sources
        for pool in store.pools:
            for place, storage in list(pool.members):
                if place in handles:
                    leads = pool.number not in self._accounts
                    account = self._accounts.setdefault(pool.number, _Account(pool))
                    store.replace_storage(pool, place, Borrowed(storage, handles[place], account, leads))

    def receive(self, granted: Slots) -> None:
        for number, slots in granted.items():
            self._accounts[number].free = np.concatenate([self._accounts[number].free, slots])

    def has_room(self, num_envs: int) -> bool:
        """Whether one more step of so many envs is sure to find slots."""
        return all(len(one.free) >= one.frames_a_step * num_envs for one in self._accounts.values())

    def held(self) -> Slots:
        """The slots that are not used yet, and those of the observations that open streams will start from."""
        held = {}
        for number, account in self._accounts.items():
            pinned = [account.slots[streams.pinned(account.obs_field)].ravel() for streams in self._sources]
            held[number] = np.concatenate([account.free, *pinned])
        return held


def most_frames(pool: FramePool, num_envs: int) -> int:
    """What one step can need: a first and a next observation for each env, with no frame in common."""
    return 2 * num_envs * math.prod(pool.stack)


class _Account:
    """Of one pool: the slots that are still free, and the slot of each of the pool's own indices.

    It does not refer to the pool: a cycle would keep a replaced buffer's memory mapped until the garbage collector ran.
    """

    def __init__(self, pool: FramePool) -> None:
        self.obs_field, self.frames_a_step, self.free = pool.obs_field, most_frames(pool, 1), _NO_SLOTS
        self.slots = np.zeros(len(pool.in_use()), np.int64)


class Borrowed(Storage):
    """Frames in another process's `Shared` storage. Of the leaves of a pool, the first draws the slots for all."""

    def __init__(self, like: Storage, handle: Any, account: _Account, leads: bool) -> None:
        super().__init__(like.shape, like.dtype)
        self._account, self._leads = account, leads
        self._shared = SharedArray.open(handle)
        self._map()

    def _map(self) -> None:
        self._array = _frames(self._shared.memory, self.shape, self.dtype)
        self._written = np.zeros(len(self._array), bool)  # through this mapping

    @property
    def nbytes(self) -> int:
        return 0

    def grow(self, size: int) -> None:
        if size > len(self._account.slots):
            self._account.slots = extended(self._account.slots, size)

    def put(self, indices: np.ndarray, frames: np.ndarray) -> None:
        account = self._account
        if self._leads:
            account.slots[indices], account.free = account.free[: len(indices)], account.free[len(indices) :]
        slots = account.slots[indices].tolist()
        if max(slots, default=0) >= len(self._array):  # the pool has grown
            self._shared.remap()
            self._map()
        for slot, frame in zip(slots, frames, strict=True):
            if self.frame_bytes >= _POPULATED_FROM and not self._written[slot]:
                self._written[slot] = True
                system.populate(self._array[slot])
            self._array[slot] = frame

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._array.take(self._account.slots[indices], 0)

    def placed(self, indices: np.ndarray) -> Placed:
        return Placed(self._account.slots[indices])


Exported = np.ndarray | list[bytes] | Placed  # frames, their LZ4 blocks, or where they are


def export(storage: Storage, indices: np.ndarray) -> Exported:
    """Some frames in the form that leaves the least to do for whoever will `receive` them."""
    if isinstance(storage, Borrowed):
        return storage.placed(indices)
    if isinstance(storage, Blobs) and storage.compressed:
        return [storage.take_blob(index) for index in indices.tolist()]
    return storage.take(indices)


def fetched(storages: dict[int, Storage], exported: dict[int, Exported]) -> dict[int, Exported]:
    """With the frames themselves in place of where they are in the receiver's `storages`."""
    return {leaf: storages[leaf].take(one.slots) if isinstance(one, Placed) else one for leaf, one in exported.items()}


def receive(pool: FramePool, count: int, exported: dict[int, Exported]) -> np.ndarray:
    """Put `count` frames of each of a pool's leaves in it, and return their indices."""
    parts = [(storage, exported[place]) for place, storage in pool.members]
    placed = [frames.slots for _, frames in parts if isinstance(frames, Placed)]
    indices = placed[0] if placed else pool.allocate(count)
    order = indices.argsort() if placed else slice(None)
    for storage, frames in parts:
        if isinstance(frames, list) and isinstance(storage, Blobs):
            for index, blob in zip(indices.tolist(), frames, strict=True):
                storage.put_blob(index, blob)
        elif isinstance(frames, np.ndarray):
            storage.put(indices[order], frames[order])
    return indices
