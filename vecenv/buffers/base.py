"""What the replay and rollout buffers both offer: adding rows, and reading them by id."""

from __future__ import annotations

from typing import Any, Generic, TypeVar, cast

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer, number
from vecenv.buffers.batch import Batch
from vecenv.buffers.columns.flat import flatten_for
from vecenv.buffers.columns.values import id_array
from vecenv.buffers.core import Core
from vecenv.buffers.limits.feeders import Feeders
from vecenv.buffers.reads import require_readable
from vecenv.buffers.store import reading
from vecenv.buffers.store.provenance import Seeds
from vecenv.buffers.writer import Writer

CoreT = TypeVar("CoreT", bound=Core)


class Buffer(Generic[CoreT]):
    def __init__(self, core: CoreT) -> None:
        self.core = core  # this, `feeders` and `seeds` are for vecenv's own modules

    @property
    def feeders(self) -> Feeders:
        return self.core.feeders

    @property
    def seeds(self) -> Seeds:
        return self.core.seeds

    @property
    def observation_space(self) -> spaces.Space[Any]:
        """The space of one row's `obs` and `next_obs`."""
        return self.core.config.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        """The space of one row's `action`."""
        return self.core.config.action_space

    @property
    def reward_space(self) -> spaces.Box:
        """Only its shape counts: rewards are stored as float32, whatever its dtype and bounds."""
        return cast(spaces.Box, self.core.config.reward_space)

    @property
    def info_keys(self) -> str | tuple[Any, ...]:
        """The top-level info keys that are kept, or "all" for every one."""
        return self.core.config.info_keys

    @property
    def nbytes(self) -> int:
        """Bytes of memory set aside for rows, frames and indices. Python objects count as one pointer each."""
        with self.core.lock:
            return self.core.nbytes

    def __len__(self) -> int:
        return len(self.core)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        env_ids: Any = None,
        info: Any = None,
        next_info: Any = None,
        extras: Any = None,
        priority: Any = None,
    ) -> np.ndarray:
        """Store one transition of each env, and return the rows' ids.

        Where an episode ends, `next_obs` is its final observation. Where `obs` is not that env's last `next_obs`,
        byte for byte, a new segment starts.
        """
        check = self.core.validator
        envs = check.envs(env_ids, check.count("reward", reward) if env_ids is None else 0)
        if not envs[1]:
            return check.nothing("next_obs", next_obs)
        steps = check.steps(envs, action, reward, next_obs, terminated, truncated, next_info, extras)
        return self.core.add(check.starting_at(steps, obs, info), priority)

    def extend(self, batch: Batch, priority: Any = None) -> np.ndarray:
        """Store many one-step transitions in time order, as `add` would one by one, and return their ids.

        `batch.env_id` says whose each is; without it they are all env 0's.
        """
        steps = self.core.validator.batch(batch)
        return np.empty(0, np.int64) if steps is None else self.core.add(steps, priority, repeats=True)

    def writer(self) -> Writer:
        """A new set of streams into this buffer."""
        return Writer(self.core)

    def ids(self) -> np.ndarray:
        """The ids of all stored rows, oldest first."""
        with self.core.lock:
            return np.arange(self.core.store.rows.oldest, self.core.store.rows.end, dtype=np.int64)

    def get(self, ids: Any, *, n_step: int = 1, gamma: float = reading.GAMMA) -> Batch:
        """The transitions that start at these rows. This is not a draw: no limit applies, and nothing is counted."""
        ids, n_step, gamma = id_array(ids), integer("n_step", n_step), number("gamma", gamma, 0, 1)
        require_readable(self.core.config, len(ids))
        with self.core.lock:
            self.core.require_stored(ids)
            return reading.transitions(self.core.store, ids, n_step, gamma)

    def update_extras(self, ids: Any, extras: dict[Any, Any]) -> None:
        """Overwrite or add some keys of stored rows' extras, such as a latent state. `ids` may have any shape.

        Ids that have left are skipped, and so is -1. Of a repeated id, the last value stays.
        """
        ids, flat = flatten_for("extras", extras, ids)
        with self.core.lock:
            self.core.update_extras(ids, flat)
