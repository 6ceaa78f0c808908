"""Per-env info dicts to Gymnasium's columns and `_key` masks, with no value lost.

A worker `pack`s its envs' infos and the parent `merge`s the packs. A pack never converts a value: it is compact only
where all values under a key have one type. All widening happens in `merge`, so the result is the same however the
envs are split among workers.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.infos import tables as info_tables
from vecenv.infos.tables import Table
from vecenv.layout import object_array
from vecenv.packing import Packer, Unsendable, unpack

# key -> (env ids, form, data). The form is one of:
#   "int", "float", "bool"   a list of such Python values
#   (dtype, shape)           the bytes of NumPy scalars (shape None) or arrays
#   "dict"                   a Pack
#   "plain"                  a list of strings and Nones
#   "sealed"                 a list of parcels
Pack = dict[Any, tuple[list[int], Any, Any]]

_PYTHON_FORMS = {int: "int", float: "float", bool: "bool"}
_PYTHON_DTYPES = {"int": np.dtype(np.int64), "float": np.dtype(np.float64), "bool": np.dtype(bool)}
_SCALAR_FORMS = {np.dtype(code).type: (np.dtype(code).str, None) for code in "?bhilqBHILQefdFD"}
_PLAIN = {str, type(None)}
_ADVICE = "; leave it out with info_keys, or convert it in a wrapper"


def pack(infos: Iterable[tuple[int, Mapping[Any, Any]]], seal: Packer, path: str = "") -> Pack:
    """Turn (env id, info) pairs into columns that no longer refer to anything of the envs'."""
    by_key: dict[Any, tuple[list[int], list[Any]]] = {}
    for env_id, info in infos:
        for key, value in info.items():
            if key in by_key:
                ids, values = by_key[key]
                ids.append(env_id)
                values.append(value)
            else:
                by_key[key] = ([env_id], [value])
    return {key: _pack_key(key, ids, values, seal, path) for key, (ids, values) in by_key.items()}


def _pack_key(key: Any, ids: list[int], values: list[Any], seal: Packer, path: str) -> tuple[list[int], Any, Any]:
    kinds = set(map(type, values))
    # Gymnasium keeps final observations whole, as objects.
    if len(kinds) == 1 and key != "final_obs":
        first = values[0]
        kind = type(first)
        if kind in _PYTHON_FORMS:
            return ids, _PYTHON_FORMS[kind], values
        if kind in _SCALAR_FORMS:
            return ids, _SCALAR_FORMS[kind], np.array(values, kind).tobytes()
        if kind is dict:
            return ids, "dict", pack(zip(ids, values, strict=True), seal, f"{path}{key}/")
        if kind is np.ndarray and first.dtype.kind in "biufc":
            dtype, shape = first.dtype, first.shape
            if all(value.dtype == dtype and value.shape == shape for value in values):
                return ids, (dtype.str, shape), b"".join([value.tobytes() for value in values])
    if kinds <= _PLAIN:
        return ids, "plain", values
    parcels = []
    for env_id, value in zip(ids, values, strict=True):
        try:
            parcels.append(seal(value))
        except Exception as error:
            raise Unsendable(env_id, f"info[{path + str(key)!r}]", error, _ADVICE) from error
    return ids, "sealed", parcels


def as_pack(one: Pack | Table) -> Pack:
    if not isinstance(one, tuple):
        return one
    ids, columns = info_tables.columns(one)
    return {
        key: (ids, _PYTHON_FORMS[kind], data.tolist())
        if kind in _PYTHON_FORMS
        else (ids, _SCALAR_FORMS[kind], data.tobytes())
        for key, (kind, data) in columns.items()
    }


def merge(packs: Sequence[Any], rows: int, row_of: Mapping[int, int] | None = None) -> dict[Any, Any]:
    """One vector info of `rows` rows, from packs and tables. `row_of` maps env ids to rows, where they differ."""
    if row_of is None and {*map(type, packs)} == {tuple} and (whole := info_tables.merge(packs, rows)):
        return whole
    by_key: dict[Any, list[tuple[list[int], Any, Any]]] = {}
    for one in map(as_pack, packs):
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


def split(packs: Sequence[Pack | Table], rows: int, row_of: Mapping[int, int] | None = None) -> dict[Any, Any]:
    """In place of `merge`: under "each", one dict for each row, with the values as that env gave them."""
    each: list[dict[Any, Any]] = [{} for _ in range(rows)]
    for one in map(as_pack, packs):
        for key, piece in one.items():
            for env_id, value in zip(piece[0], _values(key, *piece), strict=True):
                each[env_id if row_of is None else row_of[env_id]][key] = value
    return {"each": each}


def from_rows(infos: Iterable[tuple[int, Mapping[Any, Any]]], rows: int) -> dict[Any, Any]:
    """The vector info of (row, info) pairs."""
    return merge([pack(infos, lambda value: (value,))], rows)


def row(info: Mapping[Any, Any], index: int) -> dict[Any, Any]:
    """What one env reported in a vector info. A column without a mask counts as reported by all."""
    own: dict[Any, Any] = {}
    for key, column in info.items():
        mask = info.get(f"_{key}")
        if _is_mask(key, info) or (_is_mask(f"_{key}", info) and not mask[index]):  # type: ignore[index]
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


def _is_mask(key: Any, info: Mapping[Any, Any]) -> bool:
    column = info.get(key)
    if not (isinstance(key, str) and key[:1] == "_" and isinstance(column, np.ndarray) and column.dtype == bool):
        return False
    return key[1:] in info or any(f"_{other}" == key for other in info)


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
    return _column(key, [value for piece in pieces for value in _values(key, *piece)], where, rows)


def _values(key: Any, ids: list[int], form: Any, data: Any) -> list[Any]:
    """The values of one piece as the envs gave them."""
    if type(form) is tuple:
        array = np.ndarray((len(ids), *(form[1] or ())), form[0], bytearray(data))
        return list(array) if form[1] is None else [array[row, ...] for row in range(len(ids))]
    if form == "dict":
        dicts: dict[int, dict[Any, Any]] = {env_id: {} for env_id in ids}
        for inner, piece in data.items():
            for env_id, value in zip(piece[0], _values(inner, *piece), strict=True):
                dicts[env_id][inner] = value
        return list(dicts.values())
    if form != "sealed":
        return list(data)
    values = []
    for env_id, parcel in zip(ids, data, strict=True):
        try:
            values.append(unpack(parcel))
        except Exception as error:
            raise Unsendable(env_id, f"info[{key!r}]", error, _ADVICE) from error
    return values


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
    if not all(type(v) in _PYTHON_FORMS or type(v) in _SCALAR_FORMS or type(v) is np.ndarray for v in values):
        return None
    arrays = [np.asarray(value) for value in values]
    dtypes = {array.dtype for array in arrays}
    if len({array.shape for array in arrays}) > 1:
        return None
    if any(dtype.kind not in "biufc" for dtype in dtypes):
        # Gymnasium stacks arrays of any one dtype.
        return np.stack(arrays) if len(dtypes) == 1 and all(type(v) is np.ndarray for v in values) else None
    widest = np.result_type(*sorted(dtypes, key=str))
    if widest.kind in "fc":
        # A float holds integers exactly only up to 2**53.
        integers = [array for array in arrays if array.dtype.kind in "iu" and array.size]
        if any(max(-int(array.min()), int(array.max())) > 2**53 for array in integers):
            return None
    return np.array(arrays, widest)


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
    name = f"_{key}"
    if name in keys:
        warnings.warn(f"an env reports both info[{key!r}] and info[{name!r}], so {key!r} gets no mask", stacklevel=2)
    elif where is None:
        merged[name] = np.frombuffer(bytearray(b"\1" * rows), bool)
    else:
        merged[name] = mask = np.zeros(rows, bool)
        mask[where] = True
