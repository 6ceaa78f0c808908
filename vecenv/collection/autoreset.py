"""Batches at episode borders, where some rows belong to the old episode and some to the new."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv import infos
from vecenv.layout import Layout, object_array
from vecenv.packing import snapshot

_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")


def split_info(info: dict[str, Any]) -> tuple[dict[str, Any], Callable[[int], dict[str, Any]]]:
    """Under SAME_STEP: the info that goes with the observations returned, and a function for a row's last info."""
    rest = {key: column for key, column in info.items() if key not in _FINAL_KEYS}

    def last_info(row: int) -> dict[str, Any]:
        # Gymnasium's RecordEpisodeStatistics writes about the old episode beside the new one's info.
        added = {key: rest[key] for key in ("episode", "_episode") if key in rest}
        return infos.row(added, row) | infos.row(info.get("final_info", {}), row)

    return rest, last_info


def with_final_obs(layout: Layout, obs: Any, final_obs: Any, finished: np.ndarray) -> Any:
    """Under SAME_STEP: a new batch with the observations that the steps led to."""
    final = layout.stack([final_obs[row] for row in finished])
    return final if len(finished) == len(final_obs) else patched(layout, snapshot(obs), finished, final)


def patched(layout: Layout, obs: Any, rows: np.ndarray, new: Any) -> Any:
    """`obs`, which may be changed in place, with `new` in these rows."""
    parts = zip(layout.leaves, layout.flatten(obs), strict=True)
    columns = [part if leaf.fixed else object_array(part) for leaf, part in parts]
    for column, values in zip(columns, layout.columns(new, len(rows)), strict=True):
        column[rows] = values
    return layout.batch(columns)


def patched_info(info: dict[str, Any], count: int, new: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """A vector info of `count` rows, with some replaced."""
    return infos.from_rows(((row, new[row] if row in new else infos.row(info, row)) for row in range(count)), count)
