"""Where one leaf's frames lie: in an array, as Python objects, compressed, or in a file.

A storage is told which index to use and knows nothing of rows. `put` keeps no reference, and `take` returns copies.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

import numpy as np

from vecenv import system
from vecenv.arguments import require
from vecenv.buffers.columns.memory import Block, extended, zeros
from vecenv.buffers.columns.values import detached
from vecenv.buffers.store import readers
from vecenv.system.interrupts import deferred

SMALLEST_COMPRESSED = 128  # bytes; a smaller frame would gain less than a bytes object costs
BLOB_OVERHEAD = sys.getsizeof(b"") + 15  # with the allocator's rounding

_MANY = 256  # frames in one write


class Storage(ABC):
    compressed = kept_raw = False  # the second: it has been given a frame that would not shrink
    disk_bytes = 0

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self.frame_bytes = math.prod(shape) * dtype.itemsize

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def grow(self, size: int) -> None: ...

    @abstractmethod
    def put(self, indices: np.ndarray, frames: np.ndarray) -> None:
        """Store a frame at each of `indices`, which ascend."""

    @abstractmethod
    def take(self, indices: np.ndarray) -> np.ndarray: ...

    def take_pair(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.take(first), self.take(second)

    def discard(self, unused: np.ndarray) -> None:  # noqa: B027
        """Let go of what the frames under a mask hold, where that is possible."""

    def close(self) -> None:  # noqa: B027
        """Delete any file."""


class Plain(Storage):
    def __init__(self, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype)
        self._block = Block(size, shape, dtype)

    @property
    def nbytes(self) -> int:
        return self._block.array.nbytes

    def grow(self, size: int) -> None:
        self._block.grow(size)

    def put(self, indices: np.ndarray, frames: np.ndarray) -> None:
        low, high = indices.item(0), indices.item(-1) + 1
        array = self._block.array
        if high - low == len(indices):
            array[low:high] = frames
        elif (
            len(indices) > _MANY
            and frames.ndim == 2
            and frames.dtype == array.dtype
            and frames.flags.c_contiguous
            and frames.size
        ):
            whole = f"V{frames[0].nbytes}"  # NumPy scatters single items several times as fast as short rows
            array.view(whole)[:, 0][indices] = frames.view(whole)[:, 0]
        else:
            array[indices] = frames

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._block.array.take(indices, 0)


class Objects(Plain):
    """Items of no fixed size."""

    def put(self, indices: np.ndarray, frames: np.ndarray) -> None:
        super().put(indices, detached(frames))

    def take(self, indices: np.ndarray) -> np.ndarray:
        return detached(super().take(indices))

    def discard(self, unused: np.ndarray) -> None:
        self._block.array[: len(unused)][unused] = None


class Blobs(Storage):
    """Frames as byte strings, raw or `packed`."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], compressed: bool) -> None:
        super().__init__(shape, dtype)
        self.compressed = compressed

    @abstractmethod
    def put_blob(self, index: int, blob: Any) -> None: ...

    @abstractmethod
    def take_blob(self, index: int) -> bytes: ...

    def put(self, indices: np.ndarray, frames: np.ndarray) -> None:
        for row, index in enumerate(indices.tolist()):
            raw = frames[row : row + 1].ravel().view(np.uint8).data
            self.put_blob(index, packed(raw) if self.compressed else raw)

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._take_all(indices)[0]

    def take_pair(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        one, other = self._take_all(first, second)
        return one, other

    def _take_all(self, *requests: np.ndarray) -> list[np.ndarray]:
        """Stacks and neighbouring steps share frames: each is fetched once, then copied from where it first landed."""
        size, results = self.frame_bytes, []
        fetched: dict[int, memoryview] = {}
        for indices in requests:
            results.append(np.empty((*indices.shape, *self.shape), self.dtype))
            out = results[-1].reshape(-1).view(np.uint8).data
            for place, index in enumerate(indices.ravel().tolist()):
                target = out[place * size : (place + 1) * size]
                if index in fetched:
                    target[:] = fetched[index]
                else:
                    blob = self.take_blob(index)
                    target[:] = unpacked(blob, size) if self.compressed else blob
                    fetched[index] = target
        return results


class Compressed(Blobs):
    def __init__(self, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype, True)
        self._blobs = [b""] * size
        self._held = 0

    @property
    def nbytes(self) -> int:
        return self._held + 8 * len(self._blobs)

    def grow(self, size: int) -> None:
        self._blobs += [b""] * (size - len(self._blobs))

    def put_blob(self, index: int, blob: Any) -> None:
        old, self._blobs[index] = self._blobs[index], blob
        self.kept_raw |= blob[:1] == b"\0"
        self._held += len(blob) - len(old) + BLOB_OVERHEAD * (bool(blob) - bool(old))

    def take_blob(self, index: int) -> bytes:
        return self._blobs[index]

    def discard(self, unused: np.ndarray) -> None:
        for index in np.flatnonzero(unused).tolist():
            self.put_blob(index, b"")


class OnDisk(Blobs):
    """Frames in one scratch file, which the system deletes however the process ends.

    It is read and written, not mapped, so a full disk is an OSError and not a SIGBUS. A forked child may read it, and
    what that child sees is not overwritten while it lives.
    """

    def __init__(self, size: int, shape: tuple[int, ...], dtype: np.dtype[Any], compressed: bool, folder: str) -> None:
        super().__init__(shape, dtype, compressed)
        self._extents = zeros(size, (3,), np.int64)  # offset, length, and the readers' generation when it was written
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by the room at each
        self._kept: defaultdict[tuple[readers.Reader, ...], list[tuple[int, int]]] = defaultdict(list)  # room, offset
        self._owner, self._folder = os.getpid(), folder
        readers.watch()
        with deferred():
            self._file = tempfile.TemporaryFile(buffering=0, suffix=".frames", prefix="vecenv-", dir=folder)  # noqa: SIM115
            self._delete = weakref.finalize(self, self._file.close)

    @property
    def nbytes(self) -> int:
        return self._extents.nbytes

    def grow(self, size: int) -> None:
        self._extents = extended(self._extents, size)

    def put_blob(self, index: int, blob: Any) -> None:
        file, room = self._open_file(), self._room(len(blob))
        if os.getpid() != self._owner:
            raise RuntimeError("a forked process can only read a buffer with directory=; to add there, pickle it")
        offset, length, written_in = self._extents[index].tolist()
        seen_by = self._seen_by(written_in) if readers.readers or self._kept else ()
        if self._room(length) != room or seen_by:
            # In this order an interrupt can lose an extent, but never gives one to two frames.
            self._extents[index] = 0
            if length and seen_by:
                self._kept[seen_by].append((self._room(length), offset))
            elif length:
                self._vacant[self._room(length)].append(offset)
            if self._vacant[room]:
                offset = self._vacant[room].pop()
            else:
                offset, self.disk_bytes = self.disk_bytes, self.disk_bytes + room
        self._extents[index] = offset, len(blob), readers.generation
        self.kept_raw |= self.compressed and blob[:1] == b"\0"
        written = 0
        try:
            while written < len(blob):
                written += system.write_at(file, blob[written:], offset + written)
        except OSError as error:
            raise OSError(error.errno, f"cannot store a frame: {error.strerror}", self._folder) from None

    def take_blob(self, index: int) -> bytes:
        offset, length, _ = self._extents[index].tolist()
        blob = system.read_at(self._open_file(), length, offset)
        if len(blob) != length:
            raise OSError(f"the buffer's frame file in {self._folder} was cut short by something else")
        return blob

    def close(self) -> None:
        self._delete()
        self.disk_bytes = 0

    def _seen_by(self, generation: int) -> tuple[readers.Reader, ...]:
        """The children that can read an extent of this age. What was kept for those that have ended is freed."""
        readers.drop_ended()
        for group in [group for group in self._kept if not any(reader.alive for reader in group)]:
            for room, offset in self._kept.pop(group):
                self._vacant[room].append(offset)
        return tuple(reader for reader in readers.readers if reader.generation >= generation)

    def _room(self, length: int) -> int:
        """Compressed lengths are rounded up to a few sizes, so that extents can be used again."""
        unit = 1 << max(length.bit_length() - 3, 5) if self.compressed else 1
        return max(length, min(-(-length // unit) * unit, self.frame_bytes + 1))

    def _open_file(self) -> int:
        if not self._delete.alive:
            raise RuntimeError("the buffer is closed, which deleted its frames on disk; read or save it before close()")
        return self._file.fileno()


def make_storage(
    size: int, shape: tuple[int, ...], dtype: np.dtype[Any], compress: bool, folder: str | None
) -> Storage:
    if dtype.hasobject:
        return Objects(size, shape, dtype)
    compress = compress and math.prod(shape) * dtype.itemsize >= SMALLEST_COMPRESSED
    if folder is not None:
        return OnDisk(size, shape, dtype, compress, folder)
    return Compressed(size, shape, dtype) if compress else Plain(size, shape, dtype)


def packed(raw: memoryview) -> bytes:
    """An LZ4 block; or, where that is no smaller, a zero byte and the frame itself. No block starts with one."""
    blob: bytes = lz4().compress(raw, store_size=False)
    return blob if len(blob) < len(raw) else b"\0" + raw


def unpacked(blob: bytes, size: int) -> Any:
    return memoryview(blob)[1:] if blob[0] == 0 else lz4().decompress(blob, size)


@functools.cache
def lz4() -> Any:
    return require("lz4.block", "compress", "compress=True")
