"""Infos and extras in flat form: a column for each key, with a mask of the rows that have it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.buffers.columns.memory import zeros
from vecenv.buffers.columns.values import detached
from vecenv.data import codec, infos
from vecenv.data.layout import exact_dtype, object_array, path_name
from vecenv.data.tensors import to_numpy

SPARSE = ("info", "next_info", "extras")  # the fields of a step that have this form

# (path, is a dict) -> (values, mask). A dict has a mask of its own, as in Gymnasium, and values of no width.
Key = tuple[tuple[Any, ...], bool]
Flat = dict[Key, tuple[np.ndarray, np.ndarray]]


class Listed(np.ndarray):
    """A column that was given as a list of lists or arrays. That its rows have one length may be chance."""


def flatten(name: str, tree: Any, shape: tuple[int, ...], keep: frozenset[Any] | None = None) -> Flat:
    """Check a dict of columns whose rows have `shape`, and take the top-level keys in `keep` (None: all)."""
    if type(tree) is not dict and not isinstance(tree, Mapping):
        raise TypeError(f"{name} must be a dict with one row per env under each key, got {type(tree).__name__}")
    flat: Flat = {}
    (present := np.empty(shape, bool)).fill(True)  # quicker than `ones`
    _flatten(name, tree, (), present, keep, flat)
    return flat


def _flatten(
    name: str, tree: Mapping[Any, Any], path: tuple[Any, ...], present: np.ndarray, keep: Any, flat: Flat
) -> None:
    masks = {key: f"_{key} (mask)" if f"_{key} (mask)" in tree else f"_{key}" for key in tree}
    mask_names = set(masks.values())  # an env may report both `key` and `_key`: see `infos.mask_name`
    for key, value in tree.items():
        if key in mask_names or (keep is not None and key not in keep):
            continue
        here, mask = (*path, key), present
        if masks[key] in tree:
            mask = np.asarray(to_numpy(tree[masks[key]]))
            if mask.shape != present.shape or mask.dtype != bool:
                raise ValueError(
                    f"{name}[{path_name((*path, masks[key]))!r}] is the mask of {key!r}, so it must be bool of shape "
                    f"{present.shape}, got {mask.dtype} of shape {mask.shape}"
                )
            mask = mask & present if path else mask
        if type(value) is not np.ndarray and isinstance(value, Mapping):
            flat[here, True] = np.empty((*mask.shape, 0), bool), mask
            _flatten(name, value, here, mask, None, flat)
        else:
            flat[here, False] = _column(name, here, value, mask.shape), mask


def _column(name: str, path: tuple[Any, ...], value: Any, shape: tuple[int, ...]) -> np.ndarray:
    value = to_numpy(value)
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        array = object_array(value) if len(shape) == 1 else _ragged(value, shape)
    if array.shape[: len(shape)] != shape:
        raise ValueError(
            f"{name}[{path_name(path)!r}] must have one row for each of the {' x '.join(map(str, shape))} rows given, "
            f"got shape {array.shape}"
        )
    if array.dtype.kind in "biufc":
        return array.view(Listed) if array.ndim > len(shape) and isinstance(value, (list, tuple)) else array
    if len(shape) == 1:
        array = object_array(value.tolist() if isinstance(value, np.ndarray) and array.dtype.kind in "SU" else value)
    return detached(array.astype(object, copy=False))


def _ragged(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Nested lists as an object array of `shape`, or of one axis if they do not have that many items."""
    items = [value]
    for length in shape:
        if not all(isinstance(item, (list, tuple, np.ndarray)) and len(item) == length for item in items):
            return object_array(value)
        items = [part for item in items for part in item]
    return object_array(items).reshape(shape)


def describe(flat: Flat) -> list[dict[str, Any]]:
    """The columns, as checkpoints and datasets list them."""
    return [
        {"path": codec.encode(list(path)), "dict": is_dict, "dtype": values.dtype.str, "shape": values.shape[1:]}
        for (path, is_dict), (values, _) in flat.items()
    ]


def sliced(flat: Flat, where: slice | np.ndarray) -> Flat:
    return {key: (values[where], mask[where]) for key, (values, mask) in flat.items()}


def flatten_for(name: str, tree: Any, ids: Any) -> tuple[np.ndarray, Flat]:
    """Check columns that go with ids of any shape, and return both with one axis of rows."""
    array = np.asarray(to_numpy(ids))
    if not array.ndim or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"ids must be integers, such as batch.step_id, got {array.dtype} of shape {array.shape}")
    return array.astype(np.int64).ravel(), {
        key: (values.reshape(array.size, *values.shape[array.ndim :]), mask.ravel())
        for key, (values, mask) in flatten(name, tree, array.shape).items()
    }


def nest(flat: Flat) -> dict[Any, Any]:
    """Gymnasium's form: nested dicts of columns, with a `_key` mask beside each key."""
    branches: dict[tuple[Any, ...], dict[Any, Any]] = {(): {}}
    for (path, is_dict), (values, mask) in flat.items():
        parent = branches[path[:-1]]
        parent[path[-1]] = branches.setdefault(path, {}) if is_dict else values
        parent[_mask_name(flat, path)] = mask
    for path in sorted(branches, key=len, reverse=True):
        if (path, False) in flat:
            # A dict in some rows and a plain value in others: only an object column holds both.
            (values, has_value), has_dict = flat[path, False], flat[path, True][1]
            items = _as_objects(values, has_value)
            row: Any  # an index for each axis of the mask
            for row in zip(*has_dict.nonzero(), strict=True):
                items[row] = infos.row(branches[path], row)
            branches[path[:-1]].update({path[-1]: items, _mask_name(flat, path): has_value | has_dict})
    return branches[()]


def _mask_name(flat: Flat, path: tuple[Any, ...]) -> str:
    name = f"_{path[-1]}"
    taken = ((*path[:-1], name), False) in flat or ((*path[:-1], name), True) in flat
    return infos.mask_name(path[-1], [name]) if taken else name


def with_keys_of(flat: Flat, other: Flat, shape: tuple[int, ...]) -> Flat:
    """`flat`, with a blank column of `shape` rows for each key that only `other` has."""
    missing = {
        key: (zeros(shape[0], shape[1:] + values.shape[mask.ndim :], values.dtype), np.zeros(shape, bool))
        for key, (values, mask) in other.items()
        if key not in flat
    }
    return flat | missing


def joined(flats: Sequence[Flat], shapes: Sequence[tuple[int, ...]]) -> Flat:
    every = {key: column for flat in flats for key, column in flat.items()}
    full = [with_keys_of(flat, every, shape) for flat, shape in zip(flats, shapes, strict=True)]
    return {
        key: (np.concatenate(unified([flat[key] for flat in full])), np.concatenate([flat[key][1] for flat in full]))
        for key in every
    }


def either(flat: Flat, other: Flat, shape: tuple[int, ...]) -> Flat:
    """The keys of both, where no row is masked in by both."""
    merged, seconds = {}, with_keys_of(other, flat, shape)
    for key, (values, mask) in with_keys_of(flat, other, shape).items():
        (values, more), has_more = unified([(values, mask), seconds[key]]), seconds[key][1]
        values[has_more] = more[has_more]
        merged[key] = values, mask | has_more
    return merged


def unified(columns: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """The columns' values in one dtype and row shape that loses none of them."""
    if len({(values.dtype, values.shape[mask.ndim :]) for values, mask in columns}) == 1:
        return [values for values, _ in columns]
    alike = len({values.shape[mask.ndim :] for values, mask in columns}) == 1
    # Only integers are judged by value, and only those under a true mask count.
    dtype = exact_dtype(values[mask] if values.dtype.kind in "iu" else values for values, mask in columns)
    if dtype is None or not alike:
        return [_as_objects(values, mask) for values, mask in columns]
    return [values.astype(dtype, copy=False) for values, _ in columns]


def _as_objects(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    if values.dtype.hasobject:
        return values
    items, held = np.empty(mask.shape, object), values[mask]
    items[mask] = object_array(held.tolist() if held.ndim == 1 else [np.array(row) for row in held])
    return items
