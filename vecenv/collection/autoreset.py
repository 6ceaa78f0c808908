"""Batches at episode borders, where some rows belong to the old episode and some to the new."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.data import infos
from vecenv.data.layout import Layout, object_array
from vecenv.data.packing import snapshot
from vecenv.envs.libraries import final_rows


def with_final_obs(layout: Layout, obs: Any, final_obs: Any, finished: np.ndarray) -> Any:
    """Under SAME_STEP: a new batch with the observations that the steps led to."""
    final = final_rows(layout, final_obs, finished)
    whole = isinstance(final_obs, np.ndarray) and len(finished) == len(final_obs)
    return final if whole else patched(layout, snapshot(obs), finished, final)


def patched(layout: Layout, obs: Any, rows: np.ndarray, new: Any) -> Any:
    """`obs`, which may be changed in place, with `new` in these rows."""
    parts = zip(layout.leaves, layout.flatten(obs), strict=True)
    columns = [part if leaf.fixed else object_array(part) for leaf, part in parts]
    for column, values in zip(columns, layout.columns(new, len(rows)), strict=True):
        column[rows] = values
    return layout.batch(columns)


def patched_info(info: dict[str, Any], count: int, new: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """A vector info of `count` rows, with some replaced."""
    rows, kept = list(new), np.ones(count, bool)
    kept[rows] = False
    others = infos.with_rows(infos.take(info, np.flatnonzero(kept)), count - len(rows))
    return infos.joined([(kept, others), (rows, infos.from_rows(enumerate(new.values()), len(rows)))], count)
