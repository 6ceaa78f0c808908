"""What the replay and rollout buffers both offer: adding rows."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import numpy as np

from vecenv.arguments import integer
from vecenv.buffers.batch import Batch, require_own
from vecenv.buffers.columns.flat import flatten_for
from vecenv.buffers.core import Core
from vecenv.buffers.limits.feeders import Feeders
from vecenv.buffers.reader import Readable
from vecenv.buffers.store.provenance import Seeds
from vecenv.buffers.writer import Writer

CoreT = TypeVar("CoreT", bound=Core)


class Buffer(Readable, Generic[CoreT]):
    core: CoreT

    def __init__(self, core: CoreT) -> None:
        self.core = core  # this, `feeders` and `seeds` are for vecenv's own modules

    @property
    def feeders(self) -> Feeders:
        return self.core.feeders

    @property
    def seeds(self) -> Seeds:
        return self.core.seeds

    @property
    def version(self) -> int:
        """The learner's version, which it sets. New rows are stamped with it, and staleness is counted from it."""
        return self.core.store.rows.version

    @version.setter
    def version(self, value: int) -> None:
        with self.core.lock:
            self.core.set_version(integer("version", value, 0, 2**62))

    @property
    def nbytes(self) -> int:
        """Bytes of memory set aside for rows, frames and indices. Python objects count as one pointer each."""
        with self.core.lock:
            return self.core.nbytes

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

        Notes:
        - A batch from `get` or `on_evict` remembers its rows' links, also when sliced, mapped, joined or pickled, so
          cuts stay cuts. One that is rebuilt from `as_dict()` or as a pytree has forgotten them. Between two calls,
          only each env id's newest stream goes on.
        """
        steps = self.core.validator.batch(batch)
        return np.empty(0, np.int64) if steps is None else self.core.add(steps, priority, repeats=True)

    def writer(self) -> Writer:
        """A new set of streams into this buffer."""
        return Writer(self.core)

    def update_extras(self, ids: Any, extras: dict[Any, Any]) -> None:
        """Overwrite or add some keys of stored rows' extras, such as a latent state. `ids` may have any shape.

        Ids that have left are skipped, and so is -1. Of a repeated id, the last value stays.
        """
        ids, flat = flatten_for("extras", extras, ids)
        require_own(ids, self._origins)
        with self.core.lock:
            self.core.update_extras(ids, flat)
