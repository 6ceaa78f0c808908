"""The arguments of `reset`: seeds and the reset mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv import arguments


def seeds_by_env(seed: Any, ids: Sequence[int]) -> dict[int, int | None]:
    if seed is None:
        return dict.fromkeys(ids)
    if isinstance(seed, np.random.SeedSequence):
        # Env i gets the i-th child, as from spawn(), which would change the caller's object.
        children = (
            np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, i), pool_size=seed.pool_size) for i in ids
        )
        return {i: int(child.generate_state(1)[0]) for i, child in zip(ids, children, strict=True)}
    if isinstance(seed, (str, bytes)) or not (isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0):
        base = arguments.integer("seed", seed, 0)
        return {i: base + i for i in ids}
    if len(seed) != len(ids):
        # Programs match this message, so it is worded as Gymnasium's.
        raise ValueError(
            f"If seeds are passed as a list the length must match num_envs={len(ids)} but got length={len(seed)}."
        )
    return {i: None if one is None else arguments.integer("seed", one, 0) for i, one in zip(ids, seed, strict=True)}


def split_reset_mask(options: Any, num_envs: int) -> tuple[np.ndarray | None, Any]:
    """`options["reset_mask"]`, checked, and the other options. The caller's dict is left as it is."""
    if not isinstance(options, dict) or "reset_mask" not in options:
        return None, options
    mask, name = options["reset_mask"], "`options['reset_mask']`"
    # Programs match these messages, so they are worded as Gymnasium's.
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape `({num_envs},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}")
    return mask, {key: value for key, value in options.items() if key != "reset_mask"}
