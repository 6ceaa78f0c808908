"""Batches at episode borders, where some rows belong to the old episode and some to the new."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv import infos
from vecenv.collection import probing
from vecenv.errors import name_envs
from vecenv.layout import Layout, Misfit, object_array
from vecenv.packing import snapshot
from vecenv.tensors import to_numpy

# Gymnasium's name, its name before 1.0, and that of SB3 and SuperSuit.
_FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")


def final_obs_key(info: dict[str, Any]) -> str | None:
    return next((key for key in _FINAL_OBS_KEYS if key in info), None)


def split_info(info: dict[str, Any], obs_key: str) -> tuple[dict[str, Any], Callable[[int], dict[str, Any]]]:
    """Under SAME_STEP: the info that goes with the observations returned, and a function for a row's last info."""
    final_keys = (obs_key, f"_{obs_key}", "final_info", "_final_info")
    rest = {key: column for key, column in info.items() if key not in final_keys}

    def last_info(row: int) -> dict[str, Any]:
        if obs_key == "terminal_observation" and "final_info" not in info:  # which comes in the last step's own info
            return infos.row(rest, row)
        # Gymnasium's RecordEpisodeStatistics writes about the old episode beside the new one's info.
        added = {key: rest[key] for key in ("episode", "_episode") if key in rest}
        final = info.get("final_info", {})
        return infos.row(added, row) | (infos.row(final, row) if isinstance(final, dict) else final[row])

    return rest, last_info


def with_final_obs(layout: Layout, obs: Any, final_obs: Any, finished: np.ndarray) -> Any:
    """Under SAME_STEP: a new batch with the observations that the steps led to."""
    final = _final_rows(layout, final_obs, finished)
    whole = isinstance(final_obs, np.ndarray) and len(finished) == len(final_obs)
    return final if whole else patched(layout, snapshot(obs), finished, final)


def _final_rows(layout: Layout, final_obs: Any, rows: np.ndarray) -> Any:
    """From a column with an observation in each of these rows, or from a dict of columns."""
    if isinstance(final_obs, dict):
        return layout.stack([infos.row(final_obs, row) for row in rows.tolist()])
    return layout.stack([final_obs[row] for row in rows])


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


# Evidence against NEXT_STEP, for envs that declare no mode


def require_final_obs(envs: Any, layout: Layout, result: tuple[Any, ...]) -> None:
    """A step that ends an episode must not say that the final observation is another than the one it returns."""
    obs, _, terminated, truncated, info = result
    finished, key = np.flatnonzero(terminated | truncated), final_obs_key(info)
    # Under a wrapper that changes observations the two differ anyway.
    changed = any(isinstance(layer, gym.vector.VectorObservationWrapper) for layer in probing.wrappers(envs))
    if key is None or changed or not len(finished):
        return
    try:
        ours, theirs = layout.take(obs, finished), _final_rows(layout, info[key], finished)
    except Misfit:  # the key is for something else
        return
    for leaf, one, other in zip(layout.leaves, layout.flatten(ours), layout.flatten(theirs), strict=True):
        if leaf.fixed and not np.array_equal(one.astype(leaf.dtype), other, equal_nan=True):
            raise _refusal(envs, f"{name_envs(finished)} ended an episode with another observation in info[{key!r}]")


def require_fillers(envs: Any, result: tuple[Any, ...], ended: np.ndarray) -> None:
    """The step after an episode's last must have no reward, and end nothing."""
    _, reward, terminated, truncated, _ = result
    nothing = np.zeros_like(reward)
    for layer in reversed(list(probing.wrappers(envs))):
        if isinstance(layer, gym.vector.VectorRewardWrapper):
            nothing = to_numpy(layer.rewards(nothing))
    rewarded = ~np.isclose(reward, nothing, atol=0).reshape(len(reward), -1).all(axis=1)
    if len(real := np.flatnonzero(ended & (rewarded | terminated | truncated))):
        raise _refusal(envs, f"after an episode's last step, {name_envs(real)} gave a reward or ended again")


def _refusal(envs: Any, evidence: str) -> ValueError:
    return ValueError(
        f"{envs} has no metadata['autoreset_mode'], and does not behave as NEXT_STEP: {evidence}. That episode's last "
        "step was not stored. Declare the mode, as in `envs.metadata = {**envs.metadata, 'autoreset_mode': "
        "'SameStep'}` (or 'Disabled', or 'NextStep' if it is that after all), and make a new Collector"
    )
