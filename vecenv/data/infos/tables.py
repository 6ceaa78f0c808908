"""The short way for infos that repeat: every env reports the same keys, each with a number of the same type.

Atari's and MuJoCo's do, on every step. A group then sends a `Table`, which is one row of bytes for each env under a
header that both sides have cached. Any other infos, and tables that do not agree, take the long way in `wire.py`.
"""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

# The header is a pickle of the env ids, the keys and the types of their values.
Table = tuple[bytes, bytes]

# For each type that `struct` carries exactly: its code there, and its column's dtype.
_CODES: dict[type, tuple[str, str]] = {
    bool: ("?", "?"), int: ("q", "i8"), float: ("d", "f8"),
    np.bool_: ("?", "?"), np.float32: ("f", "f4"), np.float64: ("d", "f8"),
    np.int8: ("b", "i1"), np.int16: ("h", "i2"), np.int32: ("i", "i4"), np.int64: ("q", "i8"),
    np.uint8: ("B", "u1"), np.uint16: ("H", "u2"), np.uint32: ("I", "u4"), np.uint64: ("Q", "u8"),
}  # fmt: skip
# Subsets that differ from step to step would cost a new header each, so only this many are ever learnt.
_SUBSETS = 16


class Tabulator:
    """Makes one group's tables."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._ids = ids
        self._subsets: dict[tuple[int, ...], Tabulator] = {}
        self._keys: list[Any] = []  # of all the envs in the last table, one env after another
        self._kinds: list[type] = []
        self._header, self._format = b"", struct.Struct("")

    def table(self, infos: Sequence[dict[Any, Any]]) -> Table | None:
        """None unless the infos, one for each env of the group, fit a table."""
        values = [*chain.from_iterable(map(dict.values, infos))]
        keys, kinds = [*chain.from_iterable(infos)], [*map(type, values)]
        # A dict has no key twice, so equal lists of keys also mean equally long dicts.
        if (keys != self._keys or kinds != self._kinds) and not self._learn(keys, kinds, len(infos[0])):
            return None
        try:
            return self._header, self._format.pack(*values)
        except struct.error:  # an int past int64
            return None

    def table_of_some(self, notes: Sequence[tuple[int, dict[Any, Any]]]) -> Table | None:
        """For (env id, info) pairs of a subset that steps together again and again, as a collector's group does."""
        ids, infos = zip(*notes, strict=True)
        if ids not in self._subsets and len(ids) > 1 and len(self._subsets) < _SUBSETS:
            self._subsets[ids] = Tabulator(ids)
        return self._subsets[ids].table(infos) if ids in self._subsets else None

    def _learn(self, keys: list[Any], kinds: list[type], width: int) -> bool:
        own_keys, own_kinds, count = keys[:width], kinds[:width], len(self._ids)
        if keys != own_keys * count or kinds != own_kinds * count or not _CODES.keys() >= set(own_kinds):
            return False
        # "_x" could be the mask of "x", and Gymnasium keeps "final_obs" as objects.
        if not all(type(key) is str and key[:1] != "_" and key != "final_obs" for key in own_keys):
            return False
        self._header = pickle.dumps((self._ids, own_keys, own_kinds))
        self._format = struct.Struct("=" + "".join(_CODES[kind][0] for kind in kinds))
        self._keys, self._kinds = keys, kinds
        return True


def merge(tables: Sequence[Table], rows: int, row_of: Mapping[int, int] | None) -> dict[str, Any] | None:
    """The vector info, or None unless the tables agree and hold just the envs of rows 0 to `rows - 1`, in order."""
    headers, data = zip(*tables, strict=True)
    if (plan := _plan(headers, rows, None if row_of is None else tuple(row_of.items()))) is None:
        return None
    dtype, names, masks = plan
    records, merged = np.frombuffer(b"".join(data), dtype), {}
    for (key, mask_key), mask in zip(names, masks.copy()):  # noqa: B905
        merged[key], merged[mask_key] = records[key].copy(), mask
    return merged


def columns(table: Table) -> tuple[list[int], dict[str, tuple[type, np.ndarray]]]:
    """The env ids, and for each key the type that the envs gave and its values."""
    ids, keys, kinds, dtype = _read(table[0])
    records = np.frombuffer(table[1], dtype)
    return list(ids), {key: (kind, records[key]) for key, kind in zip(keys, kinds, strict=True)}


def dicts(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each env's id and info, with the types that it gave."""
    ids, keys, kinds, _ = _read(table[0])
    rows = _rows(table[0]).iter_unpack(table[1])
    return zip(ids, [{key: kind(value) for key, kind, value in zip(keys, kinds, row)} for row in rows])  # noqa: B905


@functools.lru_cache(1024)
def _read(header: bytes) -> tuple[Sequence[int], list[str], list[type], np.dtype[Any]]:
    ids, keys, kinds = pickle.loads(header)
    return ids, keys, kinds, np.dtype({"names": keys, "formats": [_CODES[kind][1] for kind in kinds]})


@functools.lru_cache(1024)
def _rows(header: bytes) -> struct.Struct:
    return struct.Struct("=" + "".join(_CODES[kind][0] for kind in _read(header)[2]))


@functools.lru_cache(64)
def _plan(
    headers: tuple[bytes, ...], rows: int, places: tuple[tuple[int, int], ...] | None
) -> tuple[np.dtype[Any], list[tuple[str, str]], np.ndarray] | None:
    parts = [_read(header) for header in headers]
    _, keys, kinds, dtype = parts[0]
    ids = [i for part in parts for i in part[0]]
    at = ids if places is None else [*map(dict(places).get, ids)]
    if any(part[1:3] != (keys, kinds) for part in parts) or at != [*range(rows)]:
        return None
    return dtype, [(key, f"_{key}") for key in keys], np.ones((len(keys), rows), bool)
