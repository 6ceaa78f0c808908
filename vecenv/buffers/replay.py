"""The replay buffer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer, number
from vecenv.buffers import checkpoint, reading
from vecenv.buffers.base import Buffer, make_rng
from vecenv.buffers.batch import Batch
from vecenv.buffers.budget import require_room
from vecenv.buffers.episodes import Episodes
from vecenv.buffers.frames import groups_of
from vecenv.buffers.intake import Intake
from vecenv.buffers.limits import Gate, RateLimiter, require_compatible
from vecenv.buffers.memory import assign_together
from vecenv.buffers.samplers import Prioritized, Sampler, TreeSampler
from vecenv.buffers.stats import Draws, ReplayStats
from vecenv.buffers.storage import lz4
from vecenv.buffers.store import Store
from vecenv.buffers.values import extremes, id_array
from vecenv.errors import NotEnoughData

Path = str | os.PathLike[str]


class ReplayBuffer(Buffer):
    """The newest `capacity` steps of any number of envs, with each observation stored once. It is thread-safe.

    The spaces are one env's. Rows have ids that count from 0 and are never used again; the oldest leaves first.

    - `sampler`: None for uniform draws, or a `Prioritized`.
    - `frame_stack`: k, or `{"cameras/left": k}`. Those leaves are k frames on axis 0, and each frame is stored once.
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
        sampler: Prioritized | None = None,
        frame_stack: int | dict[str, int] | None = None,
        compress: bool = False,
        directory: Path | None = None,
        info_keys: Any = (),
        max_uses: int | None = None,
        max_staleness: int | None = None,
        on_evict: Callable[[Batch], object] | None = None,
        seed: int | np.random.SeedSequence | None = None,
        limiter: RateLimiter | None = None,
    ) -> None:
        self._capacity = integer("capacity", capacity)
        self._intake = Intake(observation_space, action_space, info_keys)
        self._groups = groups_of(self._intake.observations, frame_stack)
        self._max_uses = None if max_uses is None else integer("max_uses", max_uses, 1, 2**62)
        self._max_staleness = None if max_staleness is None else integer("max_staleness", max_staleness, 0)
        _require_kinds(sampler, compress, directory, on_evict)
        if limiter is not None:
            require_compatible(limiter, self._capacity, self._max_uses)
        if compress:
            lz4()
        self._settings, self._compress = sampler, bool(compress)
        self._folder = None if directory is None else os.path.abspath(directory)
        if self._folder is not None:
            os.makedirs(self._folder, exist_ok=True)
        self._needs_tree = sampler is not None or max_uses is not None
        require_room(self._capacity, self._intake, self._groups, self._needs_tree, self._compress, self._folder)
        store, self._sampler = self._build(seed)
        super().__init__(self._intake, store)
        self._on_evict = on_evict
        self._gate = None if limiter is None else Gate(limiter, self._lock)
        self._draws = Draws()
        self._episodes: Episodes | None = None

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def sampler(self) -> Prioritized | None:
        return self._settings

    @property
    def limiter(self) -> RateLimiter | None:
        return None if self._gate is None else self._gate.limiter

    @property
    def version(self) -> int:
        """The learner's version, which it sets. New rows are stamped with it, and staleness is counted from it."""
        return self._store.rows.version

    @version.setter
    def version(self, value: int) -> None:
        with self._lock:
            self._sampler.set_version(integer("version", value, 0, 2**62))

    @property
    def nbytes(self) -> int:
        """Bytes of memory set aside for rows, frames and indices. Python objects count as one pointer each."""
        with self._lock:
            return self._store.nbytes + self._sampler.nbytes + (0 if self._episodes is None else self._episodes.nbytes)

    def __repr__(self) -> str:
        return f"<ReplayBuffer of {len(self)} rows, capacity {self._capacity}>"

    def sample(
        self, batch_size: int, *, n_step: int = 1, gamma: float = reading.GAMMA, sample_range: slice | None = None
    ) -> Batch:
        """Draw n-step transitions, with replacement. `sample_range` is a slice of `ids()`: `slice(-1000, None)`.

        A window shortens at an episode's end, a cut and the newest row; `batch.steps` gives its length.
        """
        if not (type(batch_size) is type(n_step) is int and batch_size > 0 < n_step):
            batch_size, n_step = integer("batch_size", batch_size), integer("n_step", n_step)
        if not (type(gamma) is float and 0 <= gamma <= 1):
            gamma = number("gamma", gamma, 0, 1)
        if sample_range is not None:
            _require_slice(sample_range)
        with self._lock:
            ids, slots, records, weight = self._draw(batch_size, batch_size, sample_range)
            return reading.windows(self._store, ids, slots, records, weight, n_step, gamma)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        gamma: float = reading.GAMMA,
    ) -> Batch:
        """Draw sequences shaped `[batch_size, burn_in + length, ...]`, zero-padded where their stream has no row.

        The row drawn, whose `id` and `weight` the sequence has, is at time `burn_in`. `gamma` only fills `discount`.
        """
        batch_size, length = integer("batch_size", batch_size), integer("length", length)
        burn_in, gamma = integer("burn_in", burn_in, 0), number("gamma", gamma, 0, 1)
        with self._lock:
            ids, _, _, weight = self._draw(batch_size, batch_size * length, None)
            return reading.sequences(self._store, ids, weight, length, burn_in, bool(cross_episodes), gamma)

    def sample_episodes(self, count: int, *, gamma: float = reading.GAMMA) -> list[Batch]:
        """Draw whole episodes, uniformly and with replacement. Each of their rows counts as drawn."""
        count, gamma = integer("count", count), number("gamma", gamma, 0, 1)
        with self._lock:
            if self._gate is not None:
                self._gate.wait_to_sample(lambda: self._steps_in_next_episodes(count), self)
            self._require_open()
            episodes = self._choose_episodes(count)
            slots = np.concatenate(episodes) % self._capacity
            self._sampler.use(slots)
            self._note(len(slots), slots)
            return [reading.transitions(self._store, ids, 1, gamma) for ids in episodes]

    def can_sample(self, batch_size: int = 1) -> bool:
        """Whether `sample(batch_size)` would return now, without waiting or raising."""
        batch_size = integer("batch_size", batch_size)
        with self._lock:
            if self._closed or (self._gate is not None and self._gate.sample_delay(batch_size, len(self)) > 0):
                return False
            if not (possible := self._sampler.can_draw(batch_size)):
                self._starve()
            return possible

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set rows' priorities. Ids that have left are skipped and counted; of a repeated id, the last value stays."""
        ids = id_array(ids)
        values = self._check_priorities("priorities", priorities, len(ids))
        with self._lock:
            rows = self._store.rows
            if len(ids) and not rows.oldest <= (span := extremes(ids))[0] <= span[1] < rows.end:
                kept = (ids >= rows.oldest) | (ids < 0)
                self._require_stored(ids[kept])
                self._draws.stale_updates += len(ids) - int(np.count_nonzero(kept))
                ids, values = ids[kept], values[kept]
            if len(ids):
                cast(TreeSampler, self._sampler).update(ids, values)

    def stats(self) -> ReplayStats:
        with self._lock:
            rows, annealing = self._store.rows, self._sampler.annealing
            return ReplayStats(
                capacity=self._capacity,
                stored=len(rows),
                eligible=self._sampler.eligible(),
                added=rows.end,
                sampled=self._draws.sampled,
                evicted=rows.oldest,
                nbytes=self.nbytes,
                disk_bytes=sum(storage.disk_bytes for pool in self._store.pools for storage in pool.storages),
                evicting=rows.oldest > 0,
                evicted_uses_mean=rows.evicted_uses / rows.oldest if rows.oldest else None,
                evicted_unused=rows.oldest - rows.evicted_used,
                stale_updates=self._draws.stale_updates,
                version=rows.version,
                beta=None if annealing is None else annealing.beta(),
                **self._draws.summary(),
            )

    def clear(self) -> None:
        """Evict every row. Ids go on counting, open episodes go on, and a limiter starts afresh."""
        piece = max(1, (16 << 20) // (2 * self._intake.observations.nbytes + 256))
        with self._lock:
            store, rows, end = self._store, self._store.rows, self._store.rows.end
            if self._gate is not None:
                self._gate.reset()
            if self._on_evict is None:
                store.clear()
                return
        while True:  # `on_evict` runs outside the lock, so rows may arrive meanwhile. They stay.
            with self._lock:
                if rows.oldest >= end or store is not self._store:
                    store.discard_unused()
                    return
                batch = reading.transitions(store, np.arange(rows.oldest, min(rows.oldest + piece, end)))
                rows.evict(rows.oldest + len(batch))
                if self._gate is not None:
                    self._gate.wake()  # below `min_size`, a waiting add is admitted
            self._report([batch])

    def close(self) -> None:
        """Refuse further adds and samples, wake those that wait on the limiter, and delete any frame files.

        What is in memory can still be read and saved.
        """
        with self._lock:
            self._closed = True
            self._store.close()
            if self._gate is not None:
                self._gate.close()

    def save(self, path: Path) -> None:
        """Write a checkpoint atomically: HDF5 if the name ends in .h5 or .hdf5. Other threads wait meanwhile."""
        checkpoint.save(self, os.fsdecode(path))

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        directory: Path | None = None,
        on_evict: Callable[[Batch], object] | None = None,
        allow_pickle: bool = False,
    ) -> ReplayBuffer:
        """The buffer that was saved, with every segment cut. No code in the file runs unless `allow_pickle`."""
        _require_kinds(None, False, directory, on_evict)
        return checkpoint.load(cls, os.fsdecode(path), allow_pickle, directory=directory, on_evict=on_evict)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint in memory, as plain data and NumPy arrays that share nothing with the buffer."""
        return checkpoint.to_dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the contents with those of a buffer of the same options, and cut every segment.

        Objects of custom classes in `state` are unpickled, so trust it as you would a pickle.
        """
        self._require_open()
        checkpoint.load_dict(self, state)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict() | {"directory": self._folder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoint.unpickle(self, state, ReplayBuffer.__init__)

    def _whole_episodes(self) -> Iterator[Batch]:
        """Every whole episode, oldest first, whatever the limits; not a draw. One that leaves meanwhile is skipped."""
        with self._lock:
            index, rows = self._episode_index(), self._store.rows
            bounds = index.whole(rows.oldest).T.tolist()
        for first, last in bounds:
            with self._lock:
                if first < rows.oldest or rows is not self._store.rows:
                    continue
                episode = reading.transitions(self._store, index.ids(first, last))
            yield episode

    def _mass(self) -> tuple[float, float, float]:
        """The eligible rows' total and smallest mass, `(priority + eps) ** alpha`, and a new row's priority."""
        with self._lock:
            sampler, eligible = self._sampler, self._sampler.eligible()
            if isinstance(sampler, TreeSampler):
                return sampler.tree.total, sampler.tree.lowest, sampler.largest
            return float(eligible), float(eligible > 0), 1.0

    def _build(self, seed: Any) -> tuple[Store, Sampler]:
        rng = make_rng(seed)
        store = Store(self._capacity, self._intake, self._groups, compress=self._compress, folder=self._folder)
        if self._needs_tree:
            return store, TreeSampler(store.rows, rng, self._max_staleness, self._max_uses, self._settings)
        return store, Sampler(store.rows, rng, self._max_staleness)

    def _adopt(self, store: Store, sampler: Sampler, draws: Draws, limiter_counts: dict[str, int]) -> None:
        with self._lock:
            old = self._store
            for streams in old.sources:
                streams.cut()
                store.sources.add(streams)
            assign_together(self, _store=store, _sampler=sampler, _draws=draws, _episodes=None)
            store.resume(self._streams)
            old.close()
            if self._gate is not None:
                self._gate.reset(**limiter_counts)

    def _draw(
        self, count: int, steps: int, within: slice | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
        if self._gate is not None:
            self._gate.wait_to_sample(lambda: steps, self)
        self._require_open()
        try:
            ids, slots, weight = self._sampler.draw(count, within)
        except NotEnoughData:
            if within is None or not self._sampler.can_draw(count):  # an empty range is the caller's own choice
                self._starve()
            raise
        return ids, slots, self._note(steps, slots), weight

    def _note(self, steps: int, slots: np.ndarray) -> np.ndarray:
        """Count a draw, and return its rows' records."""
        rows = self._store.rows
        records = rows.record.take(slots)
        priorities = None if self._settings is None else cast(TreeSampler, self._sampler).priorities.take(slots)
        self._draws.note(steps, records, rows.version, priorities)
        if self._gate is not None:
            self._gate.sampled(steps)
        return records

    def _episode_index(self) -> Episodes:
        if self._episodes is None:
            self._episodes = Episodes(self._store.rows)
        return self._episodes

    def _choose_episodes(self, count: int) -> list[np.ndarray]:
        self._sampler.catch_up()
        try:
            return self._episode_index().choose(count, self._sampler.rng, self._sampler.fresh_from(), self._max_uses)
        except NotEnoughData:
            self._starve()
            raise

    def _starve(self) -> None:
        if self._gate is not None:
            self._gate.starve()

    def _steps_in_next_episodes(self, count: int) -> int:
        """What `sample_episodes` would draw now. The random state is put back, so it then draws just that."""
        if self.limiter is not None and len(self) < self.limiter.min_size:
            return 1
        generator = self._sampler.rng.bit_generator
        state = generator.state
        try:
            return sum(map(len, self._choose_episodes(count)))
        finally:
            generator.state = state

    def _check_priorities(self, name: str, priorities: Any, count: int) -> np.ndarray:
        if self._settings is None:
            return super()._check_priorities(name, priorities, count)
        return cast(TreeSampler, self._sampler).check(name, priorities, count)

    def _prioritize_new(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        cast(TreeSampler, self._sampler).update(ids[-self._capacity :], priorities[-self._capacity :])


def _require_kinds(sampler: Any, compress: Any, directory: Any, on_evict: Any) -> None:
    if sampler is not None and not isinstance(sampler, Prioritized):
        raise TypeError(f"sampler must be None (uniform) or a vecenv.Prioritized(), got {sampler!r}")
    if not isinstance(compress, (bool, np.bool_)):
        raise TypeError(f"compress must be True or False, got {compress!r}")
    if directory is not None and not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"directory must be a path or None, got {directory!r}")
    if on_evict is not None and not callable(on_evict):
        raise TypeError(f"on_evict must be a function that takes a Batch, or None, got {on_evict!r}")


def _require_slice(sample_range: Any) -> None:
    try:
        sample_range.indices(0)
    except (AttributeError, TypeError):
        raise TypeError(
            f"sample_range must be a slice of ids(), such as slice(-1000, None) for the newest, got {sample_range!r}"
        ) from None
