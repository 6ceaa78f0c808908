"""A buffer's state, and the lock that guards it. Users get a `Buffer`; our own modules are handed its core.

Nothing here refers back to the buffer or its core, so dropping one frees its memory without the garbage collector.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from vecenv.buffers.batch import Batch
from vecenv.buffers.columns.flat import Flat, sliced
from vecenv.buffers.columns.memory import assign_together
from vecenv.buffers.columns.values import extremes
from vecenv.buffers.config import Config, require_readable
from vecenv.buffers.limits import waits
from vecenv.buffers.limits.evictions import Evictions
from vecenv.buffers.limits.feeders import Feeders, current_feeder
from vecenv.buffers.limits.rate import Gate
from vecenv.buffers.sampling import filters, forks
from vecenv.buffers.sampling.episodes import Episodes
from vecenv.buffers.sampling.priorities import Prioritized, checked_priorities
from vecenv.buffers.sampling.samplers import Sampler, TreeSampler
from vecenv.buffers.stats import Draws
from vecenv.buffers.store import provenance, reading, unrolls
from vecenv.buffers.store.rows import Positions
from vecenv.buffers.store.runs import Kind, Runs, Window
from vecenv.buffers.store.steps import Steps, StepValidator
from vecenv.buffers.store.store import Leaving, Store
from vecenv.errors import NotEnoughData, RateLimited
from vecenv.system.interrupts import deferred, new_lock

LOOK_EVERY = 0.1  # seconds; a background can also be dropped, and a buffer loaded, without a word
_BATCH_STEPS = 16  # an empty `Batch` takes about as much memory as this many small steps


class Core:
    """A store, with what every write goes through: the lock, the limiter's gate and `on_evict`.

    A plain one holds rows on their way to a buffer.
    """

    def __init__(self, config: Config, *, grows: bool = False) -> None:
        self.config, self.grows = config, grows
        self.validator = StepValidator(
            config.observations, config.actions, config.reward_shape, config.groups, config.info_keys
        )
        self.store = self.new_store()
        self.streams = self.store.new_streams()  # those of `add` and `extend`
        self.rng = np.random.Generator(np.random.PCG64(config.seed))
        self.lock = new_lock()
        self.gate = None if config.limiter is None else Gate(config.limiter, self.lock)
        self.evictions = None if config.on_evict is None else Evictions(config.on_evict, self.lock)
        self.closed = False
        self.direct = self.gate is None and self.evictions is None and config.stride == 1  # else no short cut
        self._priorities: dict[int, float] = {}  # by id
        self.feeders = Feeders() if self.gate is None else Feeders(self.gate.interrupt)
        self.seeds = provenance.Seeds()
        self.copies = 0  # made for other processes
        forks.watch(self)

    def __len__(self) -> int:
        with self.lock:
            return len(self.store.rows)

    @property
    def nbytes(self) -> int:
        return self.store.nbytes

    def new_store(self) -> Store:
        config = self.config
        shape = config.capacity, config.observations, config.actions, config.reward_shape, config.groups
        store = Store(*shape, compress=config.compress, folder=config.directory, grows=self.grows)
        store.rows.positions = Positions(config.capacity) if config.stride > 1 else None
        return store

    def replace_store(self, store: Store, **with_it: Any) -> None:
        """Take a loaded store in place of the present one, and cut every stream. The caller holds the lock."""
        old = self.store
        for streams in old.sources:
            streams.cut()
            store.sources.add(streams)
        assign_together(self, store=store, **with_it)
        store.resume(self.streams)
        old.close()

    def add(self, steps: Steps, priority: Any = None, *, repeats: bool = False) -> np.ndarray:
        """Store whole transitions. With `repeats`, envs may recur."""
        priorities = None if priority is None else self.priorities("priority", priority, steps.count)
        write = Store.extend if repeats else Store.add
        return self.write(steps.count, lambda leaving: write(self.store, self.streams, steps, leaving), priorities)

    def write(
        self, count: int, write: Callable[[Leaving], np.ndarray], priorities: np.ndarray | None = None
    ) -> np.ndarray:
        """Wait until `count` rows are admitted, have `write` put them in the store, and report those that left."""
        gate, evictions = self.gate, self.evictions
        if priorities is not None and self.config.sampler is None:  # they may come from a plain core, with NaN for none
            self.priorities("priority", known := priorities[~np.isnan(priorities)], len(known))
        if evictions is not None and evictions.refused:
            evictions.report()  # if they are refused again, this call has changed nothing, as `RateLimited` says
        try:
            with self.lock:
                if gate is not None:
                    waits.timed(gate.wait_to_add, count, self)
                self.require_open()
                leaving = None if evictions is None else functools.partial(evictions.hold, self.store)
                if gate is None and priorities is None:
                    ids = write(leaving)
                else:
                    ids = self._accounted(write, leaving, priorities)
        except OSError:
            self._report_after_write()
            raise
        if evictions is not None:
            self._report_after_write()
        return ids

    def update_extras(self, ids: np.ndarray, flat: Flat) -> None:
        """The caller holds the lock."""
        rows, table = self.store.rows, self.store.rows.sparse.extras
        kept = ((ids >= rows.oldest) | (ids < -1)).nonzero()[0]
        self.require_stored(ids[kept])
        table.require_shapes("extras", flat)
        if len(kept):
            flat = sliced(flat, kept)
            with deferred():
                table.update(ids[kept] % rows.capacity, table.admit(flat, rows.stored_slots))

    def set_version(self, version: int) -> None:
        self.store.rows.version = version

    def report(self) -> None:
        """Offer `on_evict` the rows that it has not yet taken. The caller does not hold the lock."""
        if self.evictions is not None:
            self.evictions.report()

    def priorities(self, name: str, given: Any, count: int) -> np.ndarray:
        return checked_priorities(name, given, count, Prioritized(), 2**62)

    def prioritize(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._priorities.update(zip(ids.tolist(), priorities.tolist(), strict=True))

    def take_priorities(self, ids: np.ndarray) -> np.ndarray | None:
        """Those that came with these rows, to pass on to `write`."""
        return np.array([self._priorities.pop(each, np.nan) for each in ids.tolist()]) if self._priorities else None

    def require_open(self) -> None:
        if self.closed:
            # A thread that close() catches between two waits sees the same error as one caught waiting.
            raise (RuntimeError if self.gate is None else RateLimited)("the buffer is closed")

    def require_stored(self, ids: np.ndarray) -> None:
        require_held(ids, range(self.store.rows.oldest, self.store.rows.end), "the buffer")

    def fingerprint(self) -> dict[str, int]:
        with self.lock:
            return provenance.fingerprint(self.store)

    def matches(self, fingerprint: dict[str, int]) -> bool:
        with self.lock:
            return provenance.matches(self.store, fingerprint)

    def _accounted(
        self, write: Callable[[Leaving], np.ndarray], leaving: Leaving, priorities: np.ndarray | None
    ) -> np.ndarray:
        """Whatever rows are stored get their priorities and are counted, even if a full disk or Ctrl-C cuts in."""
        rows, gate = self.store.rows, self.gate
        start, inserts = rows.end, 0 if gate is None else gate.inserts

        def settle() -> None:  # safe to repeat
            if priorities is not None and rows.end > (low := max(start, rows.oldest)):
                self.prioritize(np.arange(low, rows.end, dtype=np.int64), priorities[low - start : rows.end - start])
            if gate is not None:
                gate.added(inserts + rows.end - start - gate.inserts)

        try:
            ids = write(leaving)
            settle()
        except BaseException:
            settle()
            raise
        return ids

    def _report_after_write(self) -> None:
        # A caller answers `RateLimited` by adding the same rows again. The next write raises it in place of this one.
        with contextlib.suppress(RateLimited):
            self.report()


class Estimates(NamedTuple):
    start: int  # the range of ids that were stored when these were computed
    stop: int
    gamma: float
    advantage: np.ndarray
    value_target: np.ndarray


class RolloutCore(Core):
    estimates: Estimates | None = None
    unread_limit: int | None = None  # set by `take`: a background waits while so many rows are unread
    takers = 0  # that wait for rows, and so lift that limit

    def __init__(self, config: Config) -> None:
        super().__init__(config, grows=True)
        self.changed = threading.Condition(self.lock)
        self.feeders = Feeders(functools.partial(_wake, self.lock, self.changed))

    def __len__(self) -> int:
        with self.lock:
            return len(unrolls.unread(self.store.rows) if self.store.rows.any_drawn else self.store.rows)

    def write(self, count: int, write: Callable[[Leaving], np.ndarray], *args: Any, **named: Any) -> np.ndarray:
        if self.unread_limit is None:
            return super().write(count, write, *args, **named)
        with self.lock:
            if (feeder := current_feeder()) is not None:
                feeder.wake_adding = self.feeders.wake
                while not (feeder.stopping or self.takers or len(self) < self.unread_limit):
                    self.changed.wait(LOOK_EVERY)
            self.changed.notify_all()
            return super().write(count, write, *args, **named)

    def require_stored(self, ids: np.ndarray) -> None:
        super().require_stored(ids)
        rows = self.store.rows
        if rows.any_drawn and len(taken := ids[rows.uses[ids % rows.capacity] > 0]):
            raise IndexError(f"id {taken[0]} was removed by take")

    def priorities(self, name: str, given: Any, count: int) -> np.ndarray:
        return checked_priorities(name, given, count, None, 1)


class ReplayCore(Core):
    """A core that is drawn from. Its callers hold the lock, except for `clear`, `close` and `whole_episodes`."""

    def __init__(self, config: Config, *, grows: bool = False) -> None:
        """One that `grows` can be filled and saved, but not drawn from."""
        super().__init__(config, grows=grows)
        self.sampler = self.new_sampler(self.store, self.rng)
        self.draws = Draws()
        self.runs_by_env = False  # set in a shard, which gets only some of each env's episodes, and no links between
        self._episodes: Episodes | None = None
        self._runs: dict[Kind, Runs] = {}

    @property
    def nbytes(self) -> int:
        parts = (self.store, self.sampler, self._episodes, *self._runs.values())
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def tree(self) -> TreeSampler:
        """The sampler of a buffer that has priorities."""
        return cast(TreeSampler, self.sampler)

    @property
    def episodes(self) -> Episodes:
        if self._episodes is None:
            self._episodes = Episodes(self.store.rows, self.config.max_uses)
        return self._episodes

    def runs(self, kind: Kind) -> Runs:
        if kind not in self._runs:
            self._runs[kind] = Runs(self.store.rows, kind, self.runs_by_env)
        return self._runs[kind]

    def set_version(self, version: int) -> None:
        self.sampler.staleness.set_version(version)

    def having(self, window: Window) -> filters.Accept:
        return functools.partial(self.runs(window.kind).fits, window)

    def new_sampler(self, store: Store, rng: np.random.Generator) -> Sampler:
        config = self.config
        if config.needs_tree:
            return TreeSampler(store.rows, rng, config.max_staleness, config.max_uses, config.sampler, config.stride)
        return Sampler(store.rows, rng, config.max_staleness)

    def adopt(self, store: Store, sampler: Sampler, draws: Draws, limiter_counts: dict[str, int]) -> None:
        """Take a checkpoint's contents in place of the present ones, and cut every stream."""
        self.replace_store(store, sampler=sampler, rng=sampler.rng, draws=draws, _episodes=None, _runs={})
        if self.gate is not None:
            self.gate.reset(**limiter_counts)

    def draw(
        self, count: int, steps: int, within: slice | None, window: Window | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
        """The ids, slots, records and weights of `count` rows, which the limiter counts as `steps`.

        With a `window`, only rows that have all of it around them are drawn.
        """
        since = None
        while True:
            if self.gate is not None:
                self.gate.wait_to_sample(lambda: steps, self, self.feeders.require_fed)
            self.require_open()
            try:
                if window is None:
                    ids, slots, weight = self.sampler.draw(count, within)
                else:
                    ids, slots, weight = self._draw_fitting(count, within, window)
                return ids, slots, self._note(steps, slots), weight
            except NotEnoughData as lack:
                self.feeders.require_fed()
                if not self._needs_rows(count, within, window):
                    raise
                since = self._wait_for_rows(lack, since)

    def draw_episodes(self, count: int) -> list[np.ndarray]:
        require_readable(self.config, count * _BATCH_STEPS, {})
        since = None
        while True:
            try:
                if self.gate is not None:
                    self.gate.wait_to_sample(lambda: self._steps_in_episodes(count), self, self.feeders.require_fed)
                self.require_open()
                episodes = self._choose_episodes(count)
                break
            except NotEnoughData as lack:
                self.feeders.require_fed()
                since = self._wait_for_rows(lack, since)
        slots = np.concatenate(episodes) % self.config.capacity
        self.sampler.use(slots)
        self._note(len(slots), slots)
        return episodes

    def can_draw(self, count: int, steps: int, within: slice | None, window: Window | None) -> bool:
        """Whether `draw` would return now."""
        if self.closed:
            return False
        if self.gate is None or self.gate.sample_delay(steps, len(self)) <= 0:
            if self._has(count, within, window):
                return True
            if self.gate is not None and self._needs_rows(count, within, window):
                self.gate.starve()
        self.feeders.require_fed()
        return False

    def episode_ids(self) -> list[np.ndarray]:
        """Of every whole episode, oldest first."""
        runs = self._runs.get(Kind.SEGMENTS) or Runs(self.store.rows, Kind.SEGMENTS)  # not kept for this alone
        _, starts, stops = runs.locate(self.episodes.whole(self.store.rows.oldest)[0])
        return [runs.cells[start:stop].copy() for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    def whole_episodes(self) -> Iterator[Batch]:
        """Every whole episode, oldest first, whatever the limits; not a draw. One that leaves meanwhile is skipped."""
        with self.lock:
            store, episodes = self.store, self.episode_ids()
        for ids in episodes:
            with self.lock:
                if ids[0] < store.rows.oldest or store is not self.store:
                    continue
                episode = reading.transitions(store, ids)
            yield episode

    def clear(self) -> None:
        piece = max(1, (16 << 20) // (2 * self.config.observations.nbytes + 256))
        with self.lock, deferred():
            store, rows, end = self.store, self.store.rows, self.store.rows.end
            if self.gate is not None:
                self.gate.reset()
            if self.evictions is None:
                store.clear()
                return
        while True:  # `on_evict` runs outside the lock, so rows may arrive meanwhile. They stay.
            self.report()
            with self.lock:
                if rows.oldest >= end or store is not self.store:
                    store.discard_unused()
                    return
                stop = min(rows.oldest + piece, end)
                self.evictions.hold(store, np.arange(rows.oldest, stop, dtype=np.int64))
                rows.evict(stop)
                if self.gate is not None:
                    self.gate.wake()  # below `min_size`, a waiting add is admitted

    def close(self) -> None:
        with self.lock, deferred():
            self.closed = True
            self.store.close()
            if self.gate is not None:
                self.gate.close()
        self.report()

    def _draw_fitting(
        self, count: int, within: slice | None, window: Window
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        ids = filters.choose(self.sampler, count, within, self.having(window))
        if ids is None:
            raise filters.too_few(count, len(self), self.sampler.eligible(), window, within)
        slots = ids % self.config.capacity
        return ids, slots, self.sampler.take(slots)

    def _note(self, steps: int, slots: np.ndarray) -> np.ndarray:
        """Count a draw, and return its rows' records."""
        rows = self.store.rows
        records = rows.record.take(slots)
        priorities = None if self.config.sampler is None else self.tree.priorities.take(slots)
        self.draws.note(steps, records, rows.version, priorities)
        if self.gate is not None:
            self.gate.sampled(steps)
        if self._episodes is not None:
            self._episodes.note_draw(slots)
        return records

    def _choose_episodes(self, count: int) -> list[np.ndarray]:
        self.sampler.catch_up()
        fresh = self.sampler.staleness.fresh(0, self.store.rows.end)
        episodes = self.episodes.choose(count, self.rng, fresh)
        require_readable(self.config, sum(map(len, episodes)), {})
        return episodes

    def _steps_in_episodes(self, count: int) -> int:
        """Of those that `draw_episodes` would draw now."""
        if self.config.limiter is not None and len(self) < self.config.limiter.min_size:
            return 1
        with self._rehearsing():
            return sum(map(len, self._choose_episodes(count)))

    def _has(self, count: int, within: slice | None, window: Window | None) -> bool:
        if window is None:
            return self.sampler.can_draw(count, within)
        with self._rehearsing():
            return filters.choose(self.sampler, count, within, self.having(window)) is not None

    @contextlib.contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """The random state is put back, so that the next draw is the one made here."""
        state = self.rng.bit_generator.state
        try:
            yield
        finally:
            self.rng.bit_generator.state = state

    def _needs_rows(self, count: int, within: slice | None, window: Window | None) -> bool:
        """Whether more rows could help a draw that failed. An empty range is the caller's choice."""
        if self.config.max_uses is not None and count > self.config.max_uses * self.config.capacity:
            return False
        return within is None or window is not None or not self.sampler.can_draw(count)

    def _wait_for_rows(self, lack: NotEnoughData, since: float | None) -> float:
        """Under a limiter, let an add pass, and wait for it if a feeder lives. Returns when this draw began to wait."""
        if self.gate is not None:
            self.gate.starve()
        if self.gate is None or not self.feeders.alive():
            self.feeders.require_fed()  # it may have failed just now
            raise lack
        since = time.monotonic() if since is None else since
        self.gate.wait_for_rows(since, lack)
        return since

    def priorities(self, name: str, given: Any, count: int) -> np.ndarray:
        return checked_priorities(name, given, count, self.config.sampler, self.config.capacity)

    def prioritize(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        if math.isnan(priorities.item(priorities.argmax())):
            ids, priorities = ids[~np.isnan(priorities)], priorities[~np.isnan(priorities)]
        if len(ids):
            self.tree.update(ids, priorities)

    def priorities_of(self, ids: np.ndarray) -> np.ndarray:
        """Of stored rows, and 0 for the id -1."""
        self.tree.catch_up()
        return np.where(ids < 0, 0, self.tree.priorities[ids % self.config.capacity])


def _wake(lock: threading.RLock, changed: threading.Condition) -> None:
    with lock:
        changed.notify_all()


def require_held(ids: np.ndarray, held: range, holder: str) -> None:
    """Raise an IndexError for the first id that is beyond either end of `held`."""
    if len(ids) and not held.start <= (span := extremes(ids))[0] <= span[1] < held.stop:
        bad = ids[(ids < held.start) | (ids >= held.stop)][0]
        fate = "was evicted" if 0 <= bad < held.start else "was never given to a row"
        rows = f"ids {held[0]} to {held[-1]}" if held else "no rows"
        raise IndexError(f"id {bad} {fate}; {holder} holds {rows}")
