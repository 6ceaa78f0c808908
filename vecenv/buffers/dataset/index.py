"""Where each episode and entry of a dataset lies, and the checked reading of them. The caller holds the core's lock."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from vecenv.buffers.columns.flat import Flat, joined, sliced
from vecenv.buffers.columns.memory import spans, zeros
from vecenv.buffers.dataset import files
from vecenv.buffers.dataset.frames import CODECS
from vecenv.data.layout import object_array

_OPEN_FILES = 32
_REMEMBERED, _REMEMBERED_BYTES = 4, 4 << 20  # reads of rows: one draw asks for the same ones leaf by leaf


class Index:
    """Episodes are numbered in the order of their parts. Episode n has the ids from `starts[n]` up to `starts[n + 1]`.

    Entries are numbered through all the episodes, so the `obs` of row `id` is in entry `id + n`.
    """

    def __init__(self, header: files.Header, parts: list[files.Part]) -> None:
        self.header, self.parts = header, parts
        self.episodes = _gathered(parts, "episodes", files.EPISODE)
        self.starts = np.append(0, self.episodes["length"].cumsum())
        self._by_key = self.episodes["key"].argsort()
        pieces = _gathered(parts, "pieces", files.PIECE)
        before = pieces["count"].cumsum() - pieces["count"]
        pieces["row"] = before - before[pieces["part"].searchsorted(pieces["part"])]
        number = self.numbers(pieces["key"])  # -1 where a process was killed in mid-episode, or is still at work
        pieces, number = pieces[number >= 0], number[number >= 0]
        pieces["key"] = number
        self.complete = np.bincount(number, pieces["count"], len(self.episodes)) == self.episodes["length"] + 1
        firsts = self.starts[number] + number + pieces["time"]
        self.pieces, self._firsts = pieces[firsts.argsort()], np.sort(firsts)
        self._files: dict[int, IO[bytes]] = {}
        self._recent: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
        self._codecs: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.header, self.parts)

    def close(self) -> None:
        while getattr(self, "_files", None):
            self._files.popitem()[1].close()

    __del__ = close

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        """Of the episodes with these keys, or -1."""
        if not len(self.episodes):
            return np.full(len(keys), -1, np.int64)
        found = self._by_key.take(self.episodes["key"].searchsorted(keys, sorter=self._by_key), mode="clip")
        return np.where(self.episodes["key"][found] == keys, found, -1)

    def column(self, place: int, entries: np.ndarray) -> np.ndarray:
        """One of the header's leaves, for entries of any shape."""
        leaf, name, kind = self.header.leaves[place], self.header.names[place], self.header.codecs[place]
        rows, parts = self._rows(entries.ravel())
        if kind == "row":
            values = rows[name].astype(leaf.dtype)
        elif kind == "json":
            values = self._objects(parts, rows[name])
        else:
            values = self._frames(place, entries.ravel(), rows[name], parts)
        return values.reshape(entries.shape + leaf.shape)

    def sparse(self, table: str, entries: np.ndarray) -> Flat:
        """The infos or extras of some entries, with every key that any episode has."""
        kinds, schemas, blank = self.schemas[table]
        parts, rows = self._locate(entries)
        flats, places = [blank], [np.empty(0, np.int64)]
        for kind in np.unique(kinds[parts]).tolist():
            places.append(some := (kinds[parts] == kind).nonzero()[0])
            dtype, keys = schemas[kind]
            read = self._read(table, dtype, parts[some], rows[some]) if keys else np.empty(0, dtype)
            flats.append({key: self._sparse_column(read, i, parts[some]) for i, key in enumerate(keys)})
        flat = sliced(joined(flats, [each.shape for each in places]), np.concatenate(places).argsort())
        return {key: flat[key] for key in blank}

    @functools.cached_property
    def schemas(self) -> dict[str, tuple[np.ndarray, list[Any], Flat]]:
        """For both sparse tables: each part's kind, each kind's dtype and keys, and no rows of every key."""
        found = {}
        for table in ("info", "extras"):
            texts: dict[str, int] = {}
            kinds = [texts.setdefault(json.dumps(part.contents.get(table, [])), len(texts)) for part in self.parts]
            schemas, blanks = [], []
            for columns in map(json.loads, texts):
                keys = [(tuple(self.header.decode(c["path"])), c["dict"]) for c in columns]
                schemas.append((files.sparse_dtype(columns), keys))
                empty = [(zeros(0, tuple(c["shape"]), np.dtype(c["dtype"])), np.zeros(0, bool)) for c in columns]
                blanks.append(dict(zip(keys, empty, strict=True)))
            found[table] = np.array(kinds, np.int64), schemas, joined(blanks, [(0,)] * len(blanks))
        return found

    def record(self, number: int) -> dict[str, Any]:
        """What the writer was told of an episode."""
        parts, rows = (self.episodes[name][number : number + 1] for name in ("part", "row"))
        return self._objects(parts, self._read("records", files.RECORD, parts, rows)["record"])[0] or {}

    def suspects(self) -> np.ndarray:
        """The episodes that lack entries, or have any in a file that is missing or short."""
        broken = np.array([not part.intact for part in self.parts], bool)
        touched = (~self.complete | broken[self.episodes["part"]]).nonzero()[0]
        return np.union1d(touched, self.pieces["key"][broken[self.pieces["part"]]])

    def require_intact(self, number: int) -> None:
        """Check every byte of an episode, and decode none."""
        if not self.complete[number]:
            raise self.parts[self.episodes["part"][number]].damaged(
                "an episode that ends in it began in a file that is gone"
            )
        for table, dtype, part, low, high in self._stretches(number):
            rows = self._read(table, dtype, np.full(high - low, part, np.int64), np.arange(low, high))
            for name in dtype.names or ():
                for pointer in rows[name].tolist() if dtype[name] == files.POINTER else ():
                    self._blob(part, pointer)

    def _stretches(self, number: int) -> Iterator[tuple[str, np.dtype[Any], int, int, int]]:
        part, row = self.episodes[["part", "row"]][number].tolist()
        yield "records", files.RECORD, part, row, row + 1
        low, high = self._firsts.searchsorted(self.starts[number : number + 2] + np.arange(number, number + 2))
        for part, row, count in self.pieces[["part", "row", "count"]][low:high].tolist():
            contents = self.parts[part].contents
            tables = {name: files.sparse_dtype(contents[name]) for name in ("info", "extras") if name in contents}
            for table, dtype in {"entries": self.header.row, **tables}.items():
                yield from ((table, dtype, part, *span) for span in spans(row, row + count, dtype.itemsize))

    def _locate(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self._firsts.searchsorted(entries, "right") - 1
        return self.pieces["part"][found], self.pieces["row"][found] + entries - self._firsts[found]

    def _rows(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some entries' rows, which the caller must not change, and their parts."""
        if (found := self._recent.get(asked := entries.tobytes())) is None:
            parts, rows = self._locate(entries)
            found = self._read("entries", self.header.row, parts, rows), parts
            if found[0].nbytes <= _REMEMBERED_BYTES:
                self._recent = dict([*self._recent.items(), (asked, found)][-_REMEMBERED:])
        return found

    def _read(self, table: str, dtype: np.dtype[Any], parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Each row is read once, and neighbours in one call."""
        places, inverse = np.unique(parts << 32 | rows, return_inverse=True)
        cuts, pieces = [0, *((places[1:] != places[:-1] + 1).nonzero()[0] + 1).tolist(), len(places)], []
        for low, high in itertools.pairwise(cuts if len(places) else ()):
            part, row = divmod(places.item(low), 1 << 32)
            pieces.append(self.parts[part].rows(self._file(part), table, dtype.itemsize, row, high - low))
        return np.frombuffer(b"".join(pieces), f"V{dtype.itemsize}").take(inverse).view(dtype)

    def _sparse_column(self, rows: np.ndarray, i: int, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = rows[f"value{i}"]
        return self._objects(parts, values) if values.dtype == files.POINTER else values, rows[f"has{i}"]

    def _objects(self, parts: np.ndarray, pointers: np.ndarray) -> np.ndarray:
        blobs = map(self._blob, parts.tolist(), pointers.tolist())
        return object_array([self.header.decode(json.loads(blob)) if blob else None for blob in blobs])

    def _frames(self, place: int, entries: np.ndarray, pointers: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """Each frame is decoded once, and each key."""
        leaf, listed = self.header.leaves[place], list(zip(parts.tolist(), pointers.tolist(), strict=True))
        if place not in self._codecs:
            self._codecs[place] = CODECS[self.header.codecs[place]](leaf)
        wanted: dict[int, dict[int, list[int]]] = {}  # by the key's entry and by `back`: places in the result
        for row, (entry, back) in enumerate(zip(entries.tolist(), pointers["back"].tolist(), strict=True)):
            wanted.setdefault(entry - back, {}).setdefault(back, []).append(row)
        keys, key_parts = self._rows(np.array(list(wanted), np.int64))
        frames = np.empty((len(entries), *leaf.shape), leaf.dtype)
        for group, part, key in zip(
            wanted.values(), key_parts.tolist(), keys[self.header.names[place]].tolist(), strict=True
        ):
            blobs = (self._blob(*listed[rows[0]]) if back else None for back, rows in group.items())
            for rows, frame in zip(
                group.values(), self._codecs[place].decode(self._blob(part, key), blobs), strict=True
            ):
                for row in rows:
                    frames[row] = frame
        return frames

    def _blob(self, part: int, pointer: tuple[int, int, int, int]) -> bytes:
        return self.parts[part].blob(self._file(part), *pointer[:3])

    def _file(self, part: int) -> int:
        if part not in self._files:
            if len(self._files) >= _OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            try:
                self._files[part] = open(self.parts[part].path, "rb", buffering=0)  # noqa: SIM115
            except FileNotFoundError:
                raise self.parts[part].damaged("it is missing") from None
        return self._files[part].fileno()


def _gathered(parts: list[files.Part], name: str, fields: tuple[str, ...]) -> np.ndarray:
    """One list of every part's contents, with each item's part and its place there."""
    items = [(*item, part, row) for part, each in enumerate(parts) for row, item in enumerate(each.contents[name])]
    return np.array(items, [(field, np.int64) for field in (*fields, "part", "row")])
