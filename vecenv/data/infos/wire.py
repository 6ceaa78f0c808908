"""Infos on their way from a worker to the parent.

Packing never converts a value: it is compact only where all values under a key have one type. All widening happens in
`vector.merge`, so the result is the same however the envs are split among workers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vecenv.data.infos import tables
from vecenv.data.infos.tables import Table
from vecenv.data.packing import Packed, Packer, pack_of_env, unpack_of_env

# key -> (env ids, form, data). The form is one of:
#   "int", "float", "bool"   a list of such Python values
#   (dtype, shape)           the bytes of NumPy scalars (shape None) or arrays
#   "dict"                   a PackedInfos
#   "plain"                  a list of strings and Nones
#   "packed"                 a list of packed values
PackedInfos = dict[Any, tuple[list[int], Any, Any]]

PYTHON_FORMS = {int: "int", float: "float", bool: "bool"}
SCALAR_FORMS = {np.dtype(code).type: (np.dtype(code).str, None) for code in "?bhilqBHILQefdFD"}
_PLAIN = {str, type(None)}
_ADVICE = "; leave it out with info_keys, or convert it in a wrapper"


class Columns:
    """The vector info of a native batch, which travels whole."""

    def __init__(self, ids: range, info: Mapping[Any, Any], packer: Packer) -> None:
        self._ids = ids
        self._packed: Packed = pack_of_env(packer, info, ids[0], "its batch's info", _ADVICE)

    def rows(self, row_of: Mapping[int, int] | None) -> slice:
        first = self._ids[0] if row_of is None else row_of[self._ids[0]]
        return slice(first, first + len(self._ids))

    def unpacked(self) -> Any:
        return unpack_of_env(self._packed, self._ids[0], "its batch's info", _ADVICE)


def pack(infos: Iterable[tuple[int, Mapping[Any, Any]]], packer: Packer, path: str = "") -> PackedInfos:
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
    return {key: _pack_key(key, ids, values, packer, path) for key, (ids, values) in by_key.items()}


def _pack_key(key: Any, ids: list[int], values: list[Any], packer: Packer, path: str) -> tuple[list[int], Any, Any]:
    if type(key) is not str:
        pack_of_env(packer, key, ids[0], f"the info key {key!r}", _ADVICE)
    kinds = set(map(type, values))
    # Gymnasium keeps final observations whole, as objects.
    if len(kinds) == 1 and key != "final_obs":
        first = values[0]
        kind = type(first)
        if kind in PYTHON_FORMS:
            return ids, PYTHON_FORMS[kind], values
        if kind in SCALAR_FORMS:
            return ids, SCALAR_FORMS[kind], np.array(values, kind).tobytes()
        if kind is dict:
            return ids, "dict", pack(zip(ids, values, strict=True), packer, f"{path}{key}/")
        if kind is np.ndarray and first.dtype.kind in "biufc":
            dtype, shape = first.dtype, first.shape
            if all(value.dtype == dtype and value.shape == shape for value in values):
                return ids, (dtype.str, shape), b"".join([value.tobytes() for value in values])
    if kinds <= _PLAIN:
        return ids, "plain", values
    what = f"info[{path + str(key)!r}]"
    return ids, "packed", [pack_of_env(packer, one, i, what, _ADVICE) for i, one in zip(ids, values, strict=True)]


def untabled(one: PackedInfos | Table) -> PackedInfos:
    if not isinstance(one, tuple):
        return one
    ids, columns = tables.columns(one)
    return {
        key: (ids, PYTHON_FORMS[kind], data.tolist())
        if kind in PYTHON_FORMS
        else (ids, SCALAR_FORMS[kind], data.tobytes())
        for key, (kind, data) in columns.items()
    }


def values_of(key: Any, ids: list[int], form: Any, data: Any) -> list[Any]:
    """The values of one piece as the envs gave them."""
    if type(form) is tuple:
        array = np.ndarray((len(ids), *(form[1] or ())), form[0], bytearray(data))
        return list(array) if form[1] is None else [array[row, ...] for row in range(len(ids))]
    if form == "dict":
        dicts: dict[int, dict[Any, Any]] = {env_id: {} for env_id in ids}
        for inner, piece in data.items():
            for env_id, value in zip(piece[0], values_of(inner, *piece), strict=True):
                dicts[env_id][inner] = value
        return list(dicts.values())
    if form != "packed":
        return list(data)
    return [unpack_of_env(one, i, f"info[{key!r}]", _ADVICE) for i, one in zip(ids, data, strict=True)]
