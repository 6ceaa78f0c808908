"""A dataset's files, as docs/formats.md describes them. Each is written once, but for an index, which only repeats."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv import system
from vecenv.buffers.config import Config
from vecenv.buffers.dataset.frames import codec_of
from vecenv.data import codec
from vecenv.data.layout import Leaf
from vecenv.system.replacing import replacing

FORMAT, VERSION = "vecenv.Dataset", 1
HEADER, INDEX, PARTS = "dataset.json", "index.jsonl", "parts"
POINTER = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4"), ("back", "u1")])  # to a blob
PIECE = ("key", "time", "count")  # consecutive entries of one episode, in one part
EPISODE = ("key", "length", "env_id", "terminated", "truncated", "previous")
_OPTIONS = ("observation_space", "action_space", "reward_space", "info_keys")
_F4 = np.dtype("<f4")
UNBOUNDED = 2**48  # as a capacity


class DamagedFile(ValueError):
    def __init__(self, path: str, damage: str = "", way_out: str = "") -> None:
        """A DataLoader raises a worker's error again from its message alone."""
        super().__init__(f"{path} is damaged: {damage}. {way_out}" if damage else path)
        self.path, self.damage = path, damage


def sealed(content: Any) -> bytes:
    """A line of JSON with a checksum of its own."""
    text = json.dumps(content, separators=(",", ":")).encode()
    return b"[%d,%b]\n" % (zlib.crc32(text), text)


def unsealed(line: bytes) -> Any:
    checksum, _, text = line.strip()[1:-1].partition(b",")
    if checksum != b"%d" % zlib.crc32(text):
        raise ValueError("it fails its CRC-32")
    return json.loads(text)


class Header:
    """What is the same for every episode."""

    def __init__(self, content: dict[str, Any], allow_pickle: bool) -> None:
        self.content, self.allow_pickle = content, allow_pickle
        self.checksum, self.images, self.codecs = zlib.crc32(sealed(content)), content["images"], content["codecs"]
        self.config = Config(UNBOUNDED, **{name: self.decode(content[name]) for name in _OPTIONS})
        codec.fill_bounds(self.config)
        observations, actions = self.config.observations.leaves, self.config.actions.leaves
        self.leaves = [*observations, *actions, Leaf((), self.config.reward_space, self.config.reward_shape, _F4, True)]
        names = [f"obs{i}" for i in range(len(observations))] + [f"action{i}" for i in range(len(actions))]
        self.names = [*names, "reward"]
        fields = zip(self.names, self.leaves, self.codecs, strict=True)
        self.row = row_dtype([(n, leaf.dtype, leaf.shape) if c == "row" else (n, POINTER) for n, leaf, c in fields])

    def __reduce__(self) -> tuple[Any, ...]:
        return Header, (self.content, self.allow_pickle)

    def differences(self, wanted: Header) -> list[str]:
        """Each setting that is not as wanted, with both values. Of a reward's space only the shape counts."""
        names = [name for name in _OPTIONS if name != "reward_space" and self.content[name] != wanted.content[name]]
        names += ["reward_shape"] if self.config.reward_shape != wanted.config.reward_shape else []
        pairs = {name: (getattr(self.config, name), getattr(wanted.config, name)) for name in names}
        pairs |= {"images": (self.images, wanted.images)} if self.images != wanted.images else {}
        return [f"{name}, {found!r} and not {given!r}" for name, (found, given) in pairs.items()]

    def decode(self, data: Any) -> Any:
        try:
            return codec.decode(data, self.allow_pickle)
        except codec.NeedsPickle as needed:
            raise ValueError(
                f"the dataset holds a pickled {needed}, and unpickling can run any code. If you trust it, open it "
                "with allow_pickle=True"
            ) from None

    @classmethod
    def of(cls, config: Config, images: str) -> Header:
        codecs = [codec_of(leaf, images) for leaf in config.observations.leaves]
        codecs += [codec_of(leaf, "exact") for leaf in config.actions.leaves]
        content = {"format": FORMAT, "version": VERSION, "images": images, "codecs": [*codecs, "row"]}
        return cls(content | {name: codec.encode(getattr(config, name)) for name in _OPTIONS}, True)

    @classmethod
    def read(cls, folder: str, allow_pickle: bool) -> Header:
        path = os.path.join(folder, HEADER)
        try:
            with open(path, "rb") as file:
                content = unsealed(file.read())
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(
                f"there is no dataset at {folder}, which would be a folder with a {HEADER}. Dataset.create makes one, "
                "and ReplayBuffer.load opens a checkpoint"
            ) from None
        except ValueError as error:
            raise DamagedFile(path, str(error), "Copy it from a dataset that was created alike") from None
        if (content["format"], content["version"]) != (FORMAT, VERSION):
            raise ValueError(
                f"{path} is version {content['version']} of {content['format']}, and this vecenv reads version "
                f"{VERSION} of {FORMAT}. Upgrade vecenv"
            )
        return cls(content, allow_pickle)


def row_dtype(fields: Sequence[Any]) -> np.dtype[Any]:
    return np.dtype([("crc32", "<u4"), *fields])


RECORD = row_dtype([("record", POINTER)])


def sparse_dtype(columns: list[Any]) -> np.dtype[Any]:
    fields: list[Any] = []
    for i, column in enumerate(columns):
        kind = (POINTER,) if column["dtype"] == "|O" else (codec.plain_dtype(column["dtype"]), tuple(column["shape"]))
        fields += [(f"has{i}", "?"), (f"value{i}", *kind)]
    return row_dtype(fields)


def json_blob(value: Any) -> tuple[bytes, int]:
    return json.dumps(codec.encode(value), separators=(",", ":")).encode(), 0


@dataclass(eq=False)
class Part:
    """One file of entries, with the `contents` that the index repeats."""

    path: str
    contents: dict[str, Any]
    intact: bool = True  # as far as its size tells

    def rows(self, fd: int, table: str, size: int, start: int, count: int) -> bytes:
        """Some checked rows, each of `size` bytes."""
        raw = self._read(fd, table, start * size, count * size)
        view = memoryview(raw)
        for low in range(0, len(raw), size):
            if zlib.crc32(view[low + 4 : low + size]).to_bytes(4, "little") != raw[low : low + 4]:
                raise self.damaged(f"row {start + low // size} of its {table} fails its CRC-32")
        return raw

    def blob(self, fd: int, offset: int, size: int, checksum: int) -> bytes:
        if zlib.crc32(raw := self._read(fd, "blobs", offset, size)) != checksum:
            raise self.damaged(f"the blob at {offset} fails its CRC-32")
        return raw

    def damaged(self, how: str) -> DamagedFile:
        return DamagedFile(self.path, how, "dataset.verified() is a view of the episodes that can still be read")

    def _read(self, fd: int, member: str, offset: int, size: int) -> bytes:
        if len(raw := system.read_at(fd, size, self.contents["offsets"][member] + offset)) != size:
            raise self.damaged("it is cut short")
        return raw


class PartWriter:
    """Gathers tables and the blobs that they point to."""

    def __init__(self) -> None:
        self._tables: dict[str, np.ndarray] = {}
        self._blobs: list[bytes] = []
        self._size = 0

    def add(self, name: str, dtype: np.dtype[Any], columns: Sequence[np.ndarray]) -> None:
        """There is a column for each field but the checksum. Those of pointers hold (blob, back)."""
        table, pointing = np.zeros(len(columns[0]), dtype), []
        for field, column in zip((dtype.names or ())[1:], columns, strict=True):
            if dtype[field] == POINTER:
                pointing.append((table[field], column))
            else:
                table[field] = column
        for row in range(len(table) if pointing else 0):  # row by row, so that an episode's blobs lie together
            for pointers, column in pointing:
                blob, back = column[row]
                pointers[row] = self._size, len(blob), zlib.crc32(blob), back
                self._blobs.append(blob)
                self._size += len(blob)
        table["crc32"] = list(map(zlib.crc32, table.view(np.uint8).reshape(len(table), dtype.itemsize)[:, 4:]))
        self._tables[name] = table

    def write(self, path: str, contents: dict[str, Any]) -> None:
        """The part appears whole and on the disk, or not at all."""
        offsets = contents["offsets"] = {}
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, table in self._tables.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, table, allow_pickle=False)
                    offsets[name] = file.tell() - table.nbytes
            with archive.open("blobs.bin", "w", force_zip64=True) as member:
                offsets["blobs"] = file.tell()
                member.write(b"".join(self._blobs))
            contents["size"] = file.tell()
            archive.writestr("contents.json", sealed(contents))
        folder, name = os.path.split(path)
        with contextlib.suppress(OSError), open(os.path.join(folder, INDEX), "ab") as index:  # the part is enough
            index.write(sealed({name: contents}))


def find_parts(folder: str, header: Header, notes: list[str]) -> list[Part]:
    """Every part that is, or should be, in the folder, oldest first. What is wrong with any goes into `notes`."""
    parts = []
    for shelf, _, _ in os.walk(os.path.join(folder, PARTS)):
        listed = dict(_index(shelf))  # before the files, as a line is written after its file
        sizes = {entry.name: entry.stat().st_size for entry in os.scandir(shelf) if entry.name.endswith(".zip")}
        for name in sorted(listed.keys() | sizes.keys()):
            path = os.path.join(shelf, os.path.basename(name))
            try:
                contents = listed.get(name) or contents_of(path)
                if contents["dataset"] != header.checksum:
                    raise ValueError("it belongs to a dataset of other spaces or options")
            except (OSError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile) as error:
                notes.append(f"{path} cannot be read ({error})")
                continue
            parts.append(Part(path, contents, sizes.get(name, 0) > contents["size"]))
    return sorted(parts, key=lambda part: (part.contents["time"], part.path))


def _index(shelf: str) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(FileNotFoundError), open(os.path.join(shelf, INDEX), "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield from unsealed(line).items()


def contents_of(path: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        if archive.getinfo("contents.json").compress_type != zipfile.ZIP_STORED:
            raise ValueError("it has been compressed")
        return unsealed(archive.read("contents.json"))
