"""Gymnasium's form of infos, a column for each key with a `_key` mask, made and read with no value lost."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.data.infos import tables
from vecenv.data.infos.wire import PYTHON_FORMS, SCALAR_FORMS, Columns, pack, untabled, values_of
from vecenv.data.layout import exact_dtype, object_array

_PYTHON_DTYPES = {"int": np.dtype(np.int64), "float": np.dtype(np.float64), "bool": np.dtype(bool)}


def merge(packs: Sequence[Any], rows: int, row_of: Mapping[int, int] | None = None) -> dict[Any, Any]:
    """One vector info of `rows` rows, from packs and tables. `row_of` maps env ids to rows, where they differ."""
    if packs and type(packs[0]) is Columns:
        return joined([(one.rows(row_of), one.unpacked()) for one in packs], rows)
    if {*map(type, packs)} == {tuple} and (whole := tables.merge(packs, rows, row_of)):
        return whole
    by_key: dict[Any, list[tuple[list[int], Any, Any]]] = {}
    for one in map(untabled, packs):
        for key, piece in one.items():
            by_key.setdefault(key, []).append(piece)
    merged: dict[Any, Any] = {}
    everyone = list(range(rows))
    for key, pieces in by_key.items():
        at = [i for piece in pieces for i in piece[0]]
        if row_of is not None:
            at = [row_of[i] for i in at]
        where = None if at == everyone else np.array(at)
        _put(merged, by_key, key, _merge_key(key, pieces, where, rows, row_of), where, rows)
    return merged


def split(packs: Sequence[Any], rows: int, row_of: Mapping[int, int] | None = None) -> dict[Any, Any]:
    """In place of `merge`: under "each", one dict for each row, with the values as that env gave them."""
    if packs and type(packs[0]) is Columns:
        whole = merge(packs, rows, row_of)
        return {"each": [row(whole, index) for index in range(rows)]}
    each: list[dict[Any, Any]] = [{} for _ in range(rows)]
    for one in packs:
        if isinstance(one, tuple):
            for env_id, info in tables.dicts(one):
                each[env_id if row_of is None else row_of[env_id]] = info
            continue
        for key, piece in one.items():
            for env_id, value in zip(piece[0], values_of(key, *piece), strict=True):
                each[env_id if row_of is None else row_of[env_id]][key] = value
    return {"each": each}


def joined(parts: Sequence[tuple[Any, Mapping[Any, Any]]], rows: int) -> dict[Any, Any]:
    """A new vector info of `rows` rows, column by column. Each part is an index of some rows, and their vector info."""
    by_key: dict[Any, list[tuple[Any, Any, Any]]] = {}
    for at, info in parts:
        for key, column, mask in columns(info):
            if mask is None or mask.any():
                by_key.setdefault(key, []).append((at, column, mask))
    whole: dict[Any, Any] = {}
    for key, pieces in by_key.items():
        if all(isinstance(column, Mapping) for _, column, _ in pieces):
            whole[key] = joined([(at, column) for at, column, _ in pieces], rows)
        else:
            whole[key] = _joined_column([(at, column) for at, column, _ in pieces], rows)
        whole[mask_name(key, by_key)] = reported = np.zeros(rows, bool)
        for at, _, mask in pieces:
            reported[at] = True if mask is None else mask
    return whole


def _joined_column(pieces: list[tuple[Any, Any]], rows: int) -> np.ndarray:
    arrays = [column for _, column in pieces]
    dtype = None
    if all(isinstance(one, np.ndarray) and one.shape[1:] == arrays[0].shape[1:] for one in arrays):
        dtype = arrays[0].dtype if len({one.dtype for one in arrays}) == 1 else exact_dtype(arrays)
    if dtype is not None and not dtype.hasobject:
        whole = np.zeros((rows, *arrays[0].shape[1:]), dtype)
        for at, column in pieces:
            whole[at] = column
        return whole
    whole = np.empty(rows, object)
    for at, column in pieces:
        nested = isinstance(column, Mapping)
        whole[at] = object_array([row(column, k) for k in range(len(whole[at]))] if nested else column)
    return whole


def with_rows(info: Mapping[Any, Any], rows: int) -> dict[Any, Any]:
    """A batch's info with an array of `rows` rows under each key. A value that has no such rows is every env's."""
    whole: dict[Any, Any] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            whole[key] = with_rows(value, rows)
        elif isinstance(value, np.ndarray) and value.shape[:1] == (rows,):
            whole[key] = value
        elif isinstance(value, (list, tuple)) and len(value) == rows:
            whole[key] = _column(key, list(value), None, rows)
        else:
            whole[key] = _column(key, [value], None, 1).repeat(rows, 0)
    return whole


def from_rows(infos: Iterable[tuple[int, Mapping[Any, Any]]], rows: int) -> dict[Any, Any]:
    """The vector info of (row, info) pairs."""
    return merge([pack(infos, lambda value: (value,))], rows)


def row(info: Mapping[Any, Any], index: int) -> dict[Any, Any]:
    """What one env reported in a vector info. A column without a mask counts as reported by all."""
    own: dict[Any, Any] = {}
    for key, column, mask in columns(info):
        if mask is not None and not mask[index]:
            continue
        if isinstance(column, dict):
            own[key] = row(column, index)
        else:
            value = column[index] if _has_rows(column) else column
            own[key] = value.copy() if isinstance(value, np.ndarray) else value
    return own


def take(info: Mapping[Any, Any], rows: np.ndarray) -> dict[Any, Any]:
    """Some rows of a vector info, or of any nest of dicts of arrays, as copies."""
    taken: dict[Any, Any] = {}
    for key, column in info.items():
        if isinstance(column, Mapping):
            taken[key] = take(column, rows)
        elif isinstance(column, (list, tuple)):
            taken[key] = [column[i] for i in rows]
        else:
            taken[key] = column[rows] if _has_rows(column) else column
    return taken


def only(info: Mapping[Any, Any], keys: Container[Any]) -> dict[Any, Any]:
    """These keys of a vector info, with their masks."""
    kept = [(key, column, mask) for key, column, mask in columns(info) if key in keys]
    names = {key: column for key, column, _ in kept}
    return names | {mask_name(key, names): mask for key, _, mask in kept if mask is not None}


def mask_name(key: Any, reported: Container[Any]) -> str:
    """Gymnasium's `_key`, unless that is among the keys that the envs reported themselves."""
    return f"_{key} (mask)" if f"_{key}" in reported else f"_{key}"


def columns(info: Mapping[Any, Any]) -> list[tuple[Any, Any, Any]]:
    """Each key of a vector info that is no mask, with its column and its mask or None."""
    masks = {}
    for key in info:
        name = f"_{key} (mask)" if f"_{key} (mask)" in info else f"_{key}"
        if getattr(info.get(name), "dtype", None) == np.bool_:
            masks[key] = name
    names = set(masks.values())
    return [(key, info[key], info[masks[key]] if key in masks else None) for key in info if key not in names]


def _has_rows(column: Any) -> bool:
    return isinstance(column, (list, tuple)) or getattr(column, "ndim", 0) > 0


def _merge_key(
    key: Any, pieces: list[Any], where: np.ndarray | None, rows: int, row_of: Mapping[int, int] | None
) -> Any:
    form = pieces[0][1]
    if all(piece[1] == form for piece in pieces):
        if form == "dict":
            return merge([piece[2] for piece in pieces], rows, row_of)
        if type(form) is tuple:
            data = bytearray().join([piece[2] for piece in pieces])
            shape = (rows if where is None else len(where), *(form[1] or ()))
            return _spread(np.ndarray(shape, form[0], data), where, rows)
        if form in _PYTHON_DTYPES:
            try:
                return _spread(np.array([v for piece in pieces for v in piece[2]], _PYTHON_DTYPES[form]), where, rows)
            except OverflowError:
                pass  # integers past int64 are widened below
    return _column(key, [value for piece in pieces for value in values_of(key, *piece)], where, rows)


def _column(key: Any, values: list[Any], where: np.ndarray | None, rows: int) -> Any:
    """The narrowest column that holds every one of these mixed values exactly."""
    if key != "final_obs":
        if all(isinstance(value, dict) for value in values):
            return from_rows(zip(range(rows) if where is None else where.tolist(), values, strict=True), rows)
        numbers = _numbers(values)
        if numbers is not None:
            return _spread(numbers, where, rows)
    return _spread(object_array(values), where, rows)


def _numbers(values: list[Any]) -> np.ndarray | None:
    if not all(type(v) in PYTHON_FORMS or type(v) in SCALAR_FORMS or type(v) is np.ndarray for v in values):
        return None
    arrays = [np.asarray(value) for value in values]
    dtypes = {array.dtype for array in arrays}
    if len({array.shape for array in arrays}) > 1:
        return None
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        # Gymnasium stacks arrays of any one dtype.
        return np.stack(arrays) if len(dtypes) == 1 and all(type(v) is np.ndarray for v in values) else None
    widest = exact_dtype(arrays)
    return None if widest is None else np.array(arrays, widest)


def _spread(values: np.ndarray, where: np.ndarray | None, rows: int) -> np.ndarray:
    if where is None:
        return values
    # Gymnasium's fillers: None in a column of objects, zeros in any other.
    fill = np.empty if values.dtype.hasobject and values.ndim == 1 else np.zeros
    column = fill((rows, *values.shape[1:]), values.dtype)
    column[where] = values
    return column


def _put(merged: dict[Any, Any], keys: Mapping[Any, Any], key: Any, column: Any, where: Any, rows: int) -> None:
    merged[key] = column
    name = mask_name(key, keys)
    if where is None:
        merged[name] = np.frombuffer(bytearray(b"\1" * rows), bool)
    else:
        merged[name] = mask = np.zeros(rows, bool)
        mask[where] = True
