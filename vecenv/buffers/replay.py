"""The replay buffer."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer
from vecenv.buffers.base import Buffer
from vecenv.buffers.batch import require_own
from vecenv.buffers.checkpoint import state as checkpoint
from vecenv.buffers.columns.values import extremes, id_array, warn
from vecenv.buffers.config import Config, OnEvict, Path, require_room, require_unsaved
from vecenv.buffers.core import ReplayCore
from vecenv.buffers.limits.rate import RateLimiter
from vecenv.buffers.reader import Replay
from vecenv.buffers.sampling import forks
from vecenv.buffers.sampling.priorities import Prioritized
from vecenv.buffers.stats import ReplayStats


class ReplayBuffer(Buffer[ReplayCore], Replay):
    """The newest `capacity` steps of any number of envs, with each observation stored once. It is thread-safe.

    The spaces are one env's. Rows have ids that count from 0 and are never used again; the oldest leaves first.

    - `reward_space`: a Box with the shape of one env's reward; by default a single number.
    - `sampler`: None for uniform draws, or a `Prioritized`.
    - `frame_stack`: k, or `{"cameras/left": k}`. Those leaves are stacks of k frames, and each is stored once.
    - `stack_axis`: the axis that is k equal parts, for all of them or by name: 0 by default, -1 for (84, 84, 9).
    - `compress`, `directory`: keep frames LZ4-compressed, or in scratch files in that folder, or both.
    - `info_keys`: the top-level info keys to keep, or "all".
    - `max_uses`, `max_staleness`: a row drawn that often, or more than that far behind `version`, is drawn no more.
    - `stride`: only the steps 0, `stride`, `2 * stride` and so on of each episode or segment are drawn.
    - `on_evict(batch)`: gets rows as they leave.
    - `limiter`: a `RateLimiter`, which makes adding and sampling wait for each other.

    Notes:
    - `on_evict` runs in the writing thread, outside the lock, once the new rows are stored, and on `clear` too. Rows
      that it raises on are in no checkpoint, and are offered again at the next write, `clear`, `close` or
      `writer.flush`. The write raises its error, but for `RateLimited`: then the next write does, and stores nothing,
      if they are refused again.
    - `max_uses` holds within one batch too. Drawing an episode uses all its rows, and all must be eligible. Under
      `max_staleness`, `version` cannot be lowered while rows are stored.
    - Episodes of L steps need (L + 1) / L frames a row. Pages are taken as they are first written. Hindsight, timesteps
      and `padding="none"` build an index of 25 to 80 bytes a row, which `nbytes` counts and the constructor's estimate
      does not. Loading numba, for priorities or `max_uses`, takes another 0.12 GB.
    - Under `directory`, a full disk is an `OSError` that stores nothing, except the first part of a long `extend`.
    - Past 64 columns of infos and extras, those that no stored row has are dropped from time to time.
    - A pickle or a deep copy goes through `state_dict`. It keeps `directory`, and drops `on_evict`.
    """

    def __init__(
        self,
        capacity: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        reward_space: spaces.Box | None = None,
        sampler: Prioritized | None = None,
        frame_stack: int | dict[str, int] | None = None,
        stack_axis: int | dict[str, int] | None = None,
        compress: bool = False,
        directory: Path | None = None,
        info_keys: Any = (),
        max_uses: int | None = None,
        max_staleness: int | None = None,
        on_evict: OnEvict = None,
        seed: int | np.random.SeedSequence | None = None,
        limiter: RateLimiter | None = None,
        stride: int = 1,
    ) -> None:
        config = Config(
            capacity, observation_space, action_space, sampler=sampler, frame_stack=frame_stack, compress=compress,
            directory=directory, info_keys=info_keys, max_uses=max_uses, max_staleness=max_staleness,
            on_evict=on_evict, seed=seed, limiter=limiter, reward_space=reward_space, stack_axis=stack_axis,
            stride=stride,
        )  # fmt: skip
        if config.directory is not None:
            os.makedirs(config.directory, exist_ok=True)
        require_room(config)
        super().__init__(ReplayCore(config))
        forks.send_apart(type(self))

    @property
    def capacity(self) -> int:
        """The most rows that it holds."""
        return self.core.config.capacity

    @property
    def sampler(self) -> Prioritized | None:
        """Its `Prioritized`, whose `beta` can be set, or None for uniform draws."""
        return self.core.config.sampler

    @property
    def limiter(self) -> RateLimiter | None:
        """Its `RateLimiter`, or None."""
        return self.core.config.limiter

    def __repr__(self) -> str:
        return f"<ReplayBuffer of {len(self)} rows, capacity {self.core.config.capacity}>"

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set rows' priorities. Ids that have left are skipped and counted; of a repeated id, the last value stays."""
        require_own(ids := id_array(ids), self._origins)
        values = self.core.priorities("priorities", priorities, len(ids))
        with self.core.lock:
            rows = self.core.store.rows
            if len(ids) and not rows.oldest <= (span := extremes(ids))[0] <= span[1] < rows.end:
                kept = (ids >= rows.oldest) | (ids < 0)
                self.core.require_stored(ids[kept])
                self.core.draws.stale_updates += len(ids) - int(np.count_nonzero(kept))
                ids, values = ids[kept], values[kept]
            if len(ids):
                self.core.tree.update(ids, values)

    def refund(self, batch: Any, length: int) -> None:
        with self.core.lock:
            self.core.draws.sampled = max(self.core.draws.sampled - len(batch) * length, 0)
            if self.core.gate is not None:
                self.core.gate.refund(len(batch) * length)

    def stats(self) -> ReplayStats:
        """Counters, sizes, and figures of the recent draws."""
        with self.core.lock:
            rows, annealing = self.core.store.rows, self.core.sampler.annealing
            return ReplayStats(
                capacity=self.core.config.capacity,
                stored=len(rows),
                eligible=self.core.sampler.eligible(),
                added=rows.end,
                sampled=self.core.draws.sampled,
                evicted=rows.oldest,
                nbytes=self.nbytes,
                disk_bytes=sum(storage.disk_bytes for pool in self.core.store.pools for storage in pool.storages),
                evicting=rows.oldest > 0,
                evicted_uses_mean=rows.evicted_uses / rows.oldest if rows.oldest else None,
                evicted_unused=rows.oldest - rows.evicted_used,
                stale_updates=self.core.draws.stale_updates,
                version=rows.version,
                beta=None if annealing is None else annealing.beta(),
                **self.core.draws.summary(),
            )

    def clear(self) -> None:
        """Evict every row. Ids go on counting, open episodes go on, and a limiter starts afresh."""
        self.core.clear()

    def close(self) -> None:
        """Refuse further adds and samples, wake those that wait on the limiter, and delete any frame files.

        What is in memory can still be read and saved. Rows that `on_evict` failed on are offered to it again.
        """
        self.core.close()

    def save(self, path: Path) -> None:
        """Write a checkpoint atomically: HDF5 if the name ends in .h5 or .hdf5. Other threads wait meanwhile.

        It warns of anything that had to be pickled, since the file then loads only with `allow_pickle`.

        Notes:
        - Data moves a few megabytes at a time, beside an index of about 32 bytes a row. The new file has the old one's
          mode, and where permitted its owner. On Linux it has no name until it is whole; elsewhere the next save
          deletes what a kill left.
        """
        if pickled := checkpoint.save(self.core, os.fsdecode(path)):
            warn(checkpoint.pickle_notice(os.fsdecode(path), pickled))

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        capacity: int | None = None,
        directory: Path | None = None,
        on_evict: OnEvict = None,
        allow_pickle: bool = False,
    ) -> ReplayBuffer:
        """The buffer that was saved, with every segment cut. No code in the file runs unless `allow_pickle`.

        `capacity` takes the place of the saved one, and must hold all the rows. `directory` and `on_evict` are not
        saved, so give them again.
        """
        require_unsaved(directory, on_evict)
        capacity = None if capacity is None else integer("capacity", capacity)
        with checkpoint.from_file(os.fsdecode(path), allow_pickle) as saved:
            arguments = saved.arguments(capacity)
            try:
                buffer = cls(**arguments, directory=directory, on_evict=on_evict)
            except MemoryError as error:
                if (needed := saved.least_capacity()) >= arguments["capacity"]:
                    raise
                raise MemoryError(f"{error}. The file's rows need only load(path, capacity={needed})") from None
            saved.restore(buffer.core)
        return buffer

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in memory, as plain data and NumPy arrays that share nothing with the buffer."""
        return checkpoint.to_dict(self.core)

    def load_state_dict(self, state: dict[str, Any], *, allow_pickle: bool = False) -> None:
        """Replace the contents with those of a buffer of the same options, and cut every segment.

        No code in `state` runs unless `allow_pickle`.

        Notes:
        - The options `compress`, `directory`, `on_evict`, `seed` and `beta` may differ.
        """
        self.core.require_open()
        with checkpoint.from_dict(state, "state", allow_pickle) as saved:
            saved.require_options_of(self.core.config)
            saved.restore(self.core)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict() | {"directory": self.core.config.directory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with checkpoint.from_dict(state, "the pickled buffer", allow_pickle=True) as saved:
            ReplayBuffer.__init__(self, **saved.arguments(), directory=state.get("directory"))
            saved.restore(self.core)
