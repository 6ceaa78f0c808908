"""A batch of actions, checked and divided among workers. Each env gets its action with the caller's dtype.

What a group receives for each leaf is one of:

    dtype               the rows are in the slots, to be read as that dtype
    (dtype, bytes)      the rows of an array, for a group that shares no memory
    (None, parcel)      a list of items: Python values, or those of a leaf of no fixed size
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.layout import Layout, Leaf, Misfit
from vecenv.packing import Packer
from vecenv.workers.results import ACTION_ITEMSIZE

# dtype -> its name, for those that fit the slots
SHAREABLE = {np.dtype(c): np.dtype(c).str for c in "?bhilqBHILQefd" if np.dtype(c).itemsize <= ACTION_ITEMSIZE}


def check_actions(layout: Layout, actions: Any, ids: Sequence[int]) -> list[np.ndarray | list[Any]]:
    """For each leaf, a numeric array or a list, with one row for each id."""
    if layout.nested and not isinstance(actions, Iterable):
        raise TypeError(f"actions must be a batch with one row for each of {len(ids)} envs, got {actions!r}")
    try:
        return [_check(leaf, part, len(ids)) for leaf, part in zip(layout.leaves, layout.flatten(actions), strict=True)]
    except Misfit as misfit:
        raise misfit.named("action", ids, "step") from None


def _check(leaf: Leaf, part: Any, rows: int) -> np.ndarray | list[Any]:
    if leaf.fixed and hasattr(part, "__array__"):
        part = np.asarray(part)
    name = f"actions[{leaf.name!r}]" if leaf.path else "actions"
    if not isinstance(part, Iterable) or isinstance(part, (str, bytes, Mapping)) or getattr(part, "ndim", 1) == 0:
        raise TypeError(f"{name} must be a batch with one row for each of {rows} envs, got {part!r}")
    if not (leaf.fixed and isinstance(part, np.ndarray) and part.dtype in SHAREABLE):
        part = list(part)
    if len(part) != rows:
        raise ValueError(f"{name} has {len(part)} rows for {rows} envs. Give one for each, or name them with env_ids")
    if isinstance(part, np.ndarray):
        if part.shape[1:] != leaf.shape and rows:
            raise Misfit(leaf.path, f"shape {leaf.shape} for each env", f"shape {part.shape[1:]}")
    elif leaf.fixed:
        for row, item in enumerate(part):
            shape = () if isinstance(item, (int, float)) else np.shape(item)
            if shape != leaf.shape:
                raise Misfit(leaf.path, f"shape {leaf.shape}", f"shape {shape}", row)
    return list(part) if not rows else part  # type: ignore[no-any-return]


def parts_for(columns: list[Any], rows: slice | list[int], shared: bool, seal: Packer) -> tuple[Any, ...]:
    """What one group receives for these rows of the columns."""
    parts: list[Any] = []
    for column in columns:
        if isinstance(column, np.ndarray):
            dtype = SHAREABLE[column.dtype]
            parts.append(dtype if shared else (dtype, column[rows].tobytes()))
            continue
        try:
            parts.append((None, seal(column[rows] if isinstance(rows, slice) else [column[row] for row in rows])))
        except Exception as error:
            raise TypeError(f"the actions cannot be pickled for the workers ({error}); nothing was stepped") from error
    return tuple(parts)
