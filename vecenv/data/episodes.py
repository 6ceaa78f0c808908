"""An episode to play, and the record of one that was played."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Job:
    """One episode, from `env.reset(seed=seed, options=options)`. `env` is a factory or an id; None is the runner's."""

    seed: int | None = None
    options: dict[str, Any] | None = None
    env: Any = None


@dataclass(eq=False)
class Episode:
    """A finished episode. `index` is its job's place among the jobs, or its own place in the list that holds it.

    `seed` and `options` are of the reset that began it, and None after an autoreset. `ids` are those of its rows that
    the buffer still holds, in order. `batch` has its steps, under `keep=True`.
    """

    index: int
    seed: int | None
    options: dict[str, Any] | None
    env_id: int
    length: int
    total_reward: Any  # a float, or an array of the reward's shape; from beneath any NormalizeReward
    terminated: bool  # else it was truncated
    final_info: dict[str, Any]  # of its last step
    ids: np.ndarray | None = field(default=None, repr=False)  # None with no buffer, or a sharded one
    batch: Any = field(default=None, repr=False)
