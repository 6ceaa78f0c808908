"""The replay buffer."""

from __future__ import annotations

import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer, number
from vecenv.buffers import reads
from vecenv.buffers.base import Buffer
from vecenv.buffers.batch import Batch, Timesteps
from vecenv.buffers.checkpoint import state as checkpoint
from vecenv.buffers.columns.values import extremes, id_array, warn
from vecenv.buffers.config import Config, OnEvict, Path, require_room, require_unsaved
from vecenv.buffers.core import ReplayCore
from vecenv.buffers.limits.rate import RateLimiter
from vecenv.buffers.sampling import forks
from vecenv.buffers.sampling.hindsight import Hindsight, draw_goals, plan_of, relabel
from vecenv.buffers.sampling.priorities import Prioritized
from vecenv.buffers.stats import ReplayStats
from vecenv.buffers.store import reading
from vecenv.buffers.store.runs import Kind


class ReplayBuffer(Buffer[ReplayCore]):
    """The newest `capacity` steps of any number of envs, with each observation stored once. It is thread-safe.

    The spaces are one env's. Rows have ids that count from 0 and are never used again; the oldest leaves first.

    - `reward_space`: a Box with the shape of one env's reward; by default a single number.
    - `sampler`: None for uniform draws, or a `Prioritized`.
    - `frame_stack`: k, or `{"cameras/left": k}`. Those leaves are stacks of k frames, and each is stored once.
    - `stack_axis`: the axis that is k equal parts, for all of them or by name: 0 by default, -1 for (84, 84, 9).
    - `compress`, `directory`: keep frames LZ4-compressed, or in scratch files in that folder, or both.
    - `info_keys`: the top-level info keys to keep, or "all".
    - `max_uses`, `max_staleness`: a row drawn that often, or more than that far behind `version`, is drawn no more.
    - `on_evict(batch)`: gets rows as they leave.
    - `limiter`: a `RateLimiter`, which makes adding and sampling wait for each other.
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
    ) -> None:
        config = Config(
            capacity, observation_space, action_space, sampler=sampler, frame_stack=frame_stack, compress=compress,
            directory=directory, info_keys=info_keys, max_uses=max_uses, max_staleness=max_staleness,
            on_evict=on_evict, seed=seed, limiter=limiter, reward_space=reward_space, stack_axis=stack_axis,
        )  # fmt: skip
        if config.directory is not None:
            os.makedirs(config.directory, exist_ok=True)
        require_room(config)
        super().__init__(ReplayCore(config))
        ForkingPickler.register(type(self), _sent)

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

    @property
    def version(self) -> int:
        """The learner's version, which it sets. New rows are stamped with it, and staleness is counted from it."""
        return self.core.store.rows.version

    @version.setter
    def version(self, value: int) -> None:
        with self.core.lock:
            self.core.sampler.staleness.set_version(integer("version", value, 0, 2**62))

    def __repr__(self) -> str:
        return f"<ReplayBuffer of {len(self)} rows, capacity {self.core.config.capacity}>"

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = reading.GAMMA,
        sample_range: slice | None = None,
        hindsight: Hindsight | None = None,
    ) -> Batch:
        """Draw n-step transitions, with replacement. `sample_range` is a slice of `ids()`: `slice(-1000, None)`.

        A window shortens at an episode's end, a cut and the newest row; `batch.steps` gives its length. With
        `hindsight`, the rows in `batch.relabelled` have another goal, and the rewards for that.
        """
        if not (type(batch_size) is type(n_step) is int and batch_size > 0 < n_step):
            batch_size, n_step = integer("batch_size", batch_size), integer("n_step", n_step)
        if not (type(gamma) is float and 0 <= gamma <= 1):
            gamma = number("gamma", gamma, 0, 1)
        _require_slice(sample_range)
        core = self.core
        reads.require_readable(core.config, batch_size)
        if hindsight is not None:
            plan = plan_of(hindsight, core.config.observations, n_step)
        with core.lock:
            ids, slots, records, weight = core.draw(batch_size, batch_size, sample_range)
            batch = reading.windows(core.store, ids, slots, records, weight, n_step, gamma)
            if hindsight is None:
                return batch
            outcomes = draw_goals(core.store, core.runs(Kind.SEGMENTS), core.rng, batch, plan)
        return relabel(batch, outcomes, hindsight, gamma)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        gamma: float = reading.GAMMA,
        padding: str = "zero",
        sample_range: slice | None = None,
    ) -> Batch:
        """Draw sequences shaped `[batch_size, burn_in + length, ...]`.

        The row drawn, whose `id` and `weight` the sequence has, is at time `burn_in`, and lies in `sample_range`.
        Where its stream has no row, `padding` is "zero", or "edge" for the nearest real step; with "none", only full
        sequences are drawn. `gamma` only fills `discount`.
        """
        read = reads.sequences(self.core.config, batch_size, length, burn_in, gamma, padding, cross_episodes)
        _require_slice(sample_range)
        with self.core.lock:
            ids, _, _, weight = self.core.draw(read.batch_size, read.steps, sample_range, read.window)
            return reading.sequences(self.core.store, ids, weight, cross=bool(cross_episodes), **read.options)

    def sample_timesteps(self, batch_size: int, length: int, *, sample_range: slice | None = None) -> Timesteps:
        """Draw runs of observations shaped `[batch_size, length, ...]`, final ones included, as a world model needs.

        Each starts at the `obs` of the row drawn, and goes on across episodes. None is padded, or crosses a cut.
        """
        read = reads.timesteps(self.core.config, batch_size, length)
        _require_slice(sample_range)
        with self.core.lock:
            ids, _, _, weight = self.core.draw(read.batch_size, read.steps, sample_range, read.window)
            return reading.timesteps(self.core.store, self.core.runs(Kind.TIMESTEPS), ids, weight, **read.options)

    def episodes(self) -> list[np.ndarray]:
        """The ids of each whole episode, oldest first, for `get`. This is not a draw, and no limit applies."""
        with self.core.lock:
            return self.core.episode_ids()

    def sample_episodes(self, count: int, *, gamma: float = reading.GAMMA) -> list[Batch]:
        """Draw whole episodes, uniformly and with replacement. Each of their rows counts as drawn."""
        count, gamma = integer("count", count), number("gamma", gamma, 0, 1)
        with self.core.lock:
            return [reading.transitions(self.core.store, ids, 1, gamma) for ids in self.core.draw_episodes(count)]

    def can_sample(
        self,
        batch_size: int = 1,
        *,
        length: int | None = None,
        padding: str | None = None,
        burn_in: int = 0,
        cross_episodes: bool = False,
        sample_range: slice | None = None,
    ) -> bool:
        """Whether `sample(batch_size)` would return now, without waiting or raising.

        With `length` it asks about `sample_timesteps`, and with `padding` as well about `sample_sequences`. If whatever
        fills the buffer in the background has failed, that failure is raised in place of False.
        """
        read = reads.asked(self.core.config, batch_size, length, padding, burn_in, cross_episodes)
        _require_slice(sample_range)
        with self.core.lock:
            return self.core.can_draw(read.batch_size, read.steps, sample_range, read.window)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set rows' priorities. Ids that have left are skipped and counted; of a repeated id, the last value stays."""
        ids = id_array(ids)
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

        `capacity` takes the place of the saved one. It must hold all the rows.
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


def _sent(buffer: ReplayBuffer) -> tuple[Any, ...]:
    """How `multiprocessing` pickles a buffer for another process, such as a DataLoader's worker."""
    with buffer.core.lock:
        buffer.core.copies += 1
        return _received, (type(buffer), buffer.__getstate__(), buffer.core.copies)


def _received(kind: type[ReplayBuffer], state: dict[str, Any], copy: int) -> ReplayBuffer:
    buffer = kind.__new__(kind)
    buffer.__setstate__(state)
    forks.draw_apart(buffer.core.rng, copy)
    return buffer


def _require_slice(sample_range: Any) -> None:
    if sample_range is None:
        return
    try:
        sample_range.indices(0)
    except (AttributeError, TypeError):
        raise TypeError(
            f"sample_range must be a slice of ids(), such as slice(-1000, None) for the newest, got {sample_range!r}"
        ) from None
