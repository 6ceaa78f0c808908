"""The three things a checkpoint can lie in: a zip of .npy files, an HDF5 file, and a dict.

Each holds a JSON header and named numeric arrays, and moves an array a piece at a time.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from vecenv.arguments import require
from vecenv.buffers.columns.memory import spans
from vecenv.system.interrupts import allowing, deferred
from vecenv.system.replacing import replacing

_ZIP_MAGIC, _HDF5_MAGIC = b"PK\x03\x04", b"\x89HDF\r\n\x1a\n"


class Foreign(Exception):
    """The file is not a checkpoint at all."""


@dataclass
class Array:
    """An array to be saved. `pieces` are consecutive runs of its rows."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pieces: Iterable[np.ndarray]


def is_hdf5(path: str) -> bool:
    """Whether a checkpoint of this name is written as HDF5."""
    return path.lower().endswith((".h5", ".hdf5"))


def write_file(path: str, header: dict[str, Any], arrays: Iterable[Array]) -> None:
    """`path` is always either the old file or the whole new one."""
    write = _write_hdf5 if is_hdf5(path) else write_zip
    # h5py swallows a KeyboardInterrupt, and zipfile turns one into another error. So it is raised between their calls.
    with deferred() as allow:
        arrays = (replace(array, pieces=allowing(allow, array.pieces)) for array in allowing(allow, arrays))
        try:
            with replacing(path) as file:
                write(file, json.dumps(header).encode(), arrays)
        except OSError as error:
            if error.errno is None or error.filename not in (None, path):
                raise
            raise OSError(error.errno, f"cannot save the buffer: {error.strerror}", path) from error


def write_zip(file: IO[bytes], header: bytes, arrays: Iterable[Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("header.json", header)
        for array in arrays:
            with archive.open(f"{array.name}.npy", "w", force_zip64=True) as member:
                description = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(member, description)
                for piece in array.pieces:
                    member.write(_raw(piece))


def _write_hdf5(file: IO[bytes], header: bytes, arrays: Iterable[Array]) -> None:
    h5py = require("h5py", "hdf5", "a checkpoint named .h5 or .hdf5")
    with _revealing_os_errors(), h5py.File(file, "w") as archive:
        text = np.frombuffer(header, np.uint8)
        for array in itertools.chain([Array("header", text.shape, text.dtype, [text])], arrays):
            dataset, low, checksum = archive.create_dataset(array.name, array.shape, array.dtype), 0, 0
            for piece in array.pieces:
                if piece.size:
                    dataset[low : low + len(piece)] = piece
                low, checksum = low + len(piece), zlib.crc32(_raw(piece), checksum)
            dataset.attrs["crc32"] = checksum


@contextlib.contextmanager
def _revealing_os_errors() -> Iterator[None]:
    """HDF5 goes on calling a file whose write has raised. Python 3.14 makes a SystemError of that."""
    try:
        yield
    except SystemError as error:
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        raise


def _raw(array: np.ndarray) -> memoryview:
    return array.ravel().view(np.uint8).data


def write_dict(header: dict[str, Any], arrays: Iterable[Array]) -> dict[str, Any]:
    return {"header": header, "arrays": {each.name: _gathered(each.shape, each.dtype, each.pieces) for each in arrays}}


def read_whole(source: Source, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    source.require(name, shape, dtype)  # before any memory is taken for it
    return _gathered(shape, dtype, (piece for _, piece in source.read(name, shape, dtype)))


def _gathered(shape: tuple[int, ...], dtype: Any, pieces: Iterable[np.ndarray]) -> np.ndarray:
    whole, low = np.empty(shape, dtype), 0
    for piece in pieces:
        whole[low : low + len(piece)] = piece
        low += len(piece)
    return whole


class Source(ABC):
    """An open container. Nothing is allocated for an array until its bytes are known to be there."""

    header: Any
    between_pieces: Callable[[], object] = staticmethod(lambda: None)  # where a reader that defers Ctrl-C takes it

    @abstractmethod
    def _describe(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any], int]:
        """An array's declared shape and dtype, and the bytes that are really held for it."""

    @abstractmethod
    def _read(self, name: str, runs: Iterable[tuple[int, int]]) -> Iterator[np.ndarray]: ...

    def require(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        try:
            found_shape, found_dtype, held = self._describe(name)
        except KeyError:
            raise ValueError(f"it lacks the array {name!r}") from None
        if (found_shape, found_dtype) != (shape, np.dtype(dtype)):
            raise ValueError(
                f"its header calls for {name!r} of {np.dtype(dtype)} and shape {shape}, but that has {found_dtype} and "
                f"shape {found_shape}"
            )
        if held != math.prod(shape) * found_dtype.itemsize:
            raise ValueError(f"it declares {name!r} of shape {shape}, but holds only {held} bytes of it")

    def read(
        self, name: str, shape: tuple[int, ...], dtype: Any, runs: Iterable[tuple[int, int]] | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """An array as (first row, rows). `runs` must be consecutive from row 0."""
        self.require(name, shape, dtype)
        runs = list(spans(0, shape[0], math.prod(shape[1:]) * np.dtype(dtype).itemsize) if runs is None else runs)
        for (low, _), piece in zip(runs, self._read(name, runs), strict=True):
            yield low, piece
            self.between_pieces()


class DictSource(Source):
    def __init__(self, state: Any) -> None:
        if not isinstance(state, Mapping) or not {"header", "arrays"} <= state.keys():
            raise Foreign
        self.header, self._arrays = state["header"], state["arrays"]

    def _describe(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any], int]:
        return self._arrays[name].shape, self._arrays[name].dtype, self._arrays[name].nbytes

    def _read(self, name: str, runs: Iterable[tuple[int, int]]) -> Iterator[np.ndarray]:
        return (self._arrays[name][low:high] for low, high in runs)


class ZipSource(Source):
    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive = archive
        if "header.json" not in archive.namelist():
            raise Foreign
        if sum(member.file_size for member in archive.infolist()) > size:
            raise ValueError(f"it declares more than the {size} bytes that it holds")
        self.header = json.loads(archive.read("header.json"))

    def _describe(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any], int]:
        with self._archive.open(f"{name}.npy") as member:
            return *self._npy_header(member), self._archive.getinfo(f"{name}.npy").file_size - member.tell()

    def _read(self, name: str, runs: Iterable[tuple[int, int]]) -> Iterator[np.ndarray]:
        with self._archive.open(f"{name}.npy") as member:  # checks its CRC on reaching the end
            (_, *shape), dtype = self._npy_header(member)
            for low, high in runs:
                raw = member.read((high - low) * math.prod(shape) * dtype.itemsize)
                yield np.frombuffer(raw, dtype).reshape(high - low, *shape)

    def _npy_header(self, member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
        np.lib.format.read_magic(member)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
        if fortran_order:
            raise ValueError("it holds an array in Fortran order")
        return shape, dtype


class Hdf5Source(Source):
    def __init__(self, archive: Any, size: int) -> None:
        self._archive, self._size = archive, size
        try:
            shape = self._describe("header")[0]
        except KeyError:
            raise Foreign from None
        self.header = json.loads(read_whole(self, "header", shape[:1], np.uint8).tobytes())

    def _describe(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any], int]:
        dataset = self._archive[name]
        # Filters are code, and links and external storage reach other files; none of them is ever written.
        if dataset.file.id != self._archive.id or dataset.chunks or dataset.external or dataset.is_virtual:
            raise ValueError(f"its array {name!r} is not stored plainly in the file")
        return dataset.shape, dataset.dtype, min(dataset.id.get_storage_size(), self._size)

    def _read(self, name: str, runs: Iterable[tuple[int, int]]) -> Iterator[np.ndarray]:
        dataset, checksum = self._archive[name], 0
        for low, high in runs:
            piece = dataset[low:high]
            checksum = zlib.crc32(_raw(piece), checksum)
            yield piece
        if checksum != dataset.attrs["crc32"]:
            raise ValueError(f"its array {name!r} fails its CRC-32")


@contextlib.contextmanager
def open_file(file: IO[bytes]) -> Iterator[Source]:
    """The container is told from the file's first bytes, not its name."""
    size, magic = os.fstat(file.fileno()).st_size, file.read(len(_HDF5_MAGIC))
    kind: Any
    if magic == _HDF5_MAGIC:
        opener, kind = require("h5py", "hdf5", "loading an HDF5 checkpoint").File, Hdf5Source
    elif magic.startswith(_ZIP_MAGIC):
        opener, kind = zipfile.ZipFile, ZipSource
    elif _ZIP_MAGIC.startswith(magic) or _HDF5_MAGIC.startswith(magic):
        raise ValueError(f"it is truncated to {size} bytes")
    else:
        raise Foreign
    try:
        archive = opener(file, "r")
    except (OSError, zipfile.BadZipFile) as error:
        raise ValueError(f"it is truncated, or its index is corrupt ({error})") from error
    with archive:
        yield kind(weakref.proxy(archive), size)  # so that its finalizers run here, where Ctrl-C is deferred
