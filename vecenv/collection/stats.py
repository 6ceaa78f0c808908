"""What has been collected and is still to be reported, and its progress bar."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import sys
import time
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecenv.collection.finished import Ending, Finished, row_finder
from vecenv.data.episodes import Episode
from vecenv.system.interrupts import new_lock

# A background that is never polled must not fill the memory.
_MOST_UNPOLLED = 1_000_000  # episodes
_MOST_INFO_BYTES = 32 << 20  # of their infos
_MOST_LOOSE = 64  # batches of episodes, before they are joined
_ACTIVITIES = ("envs", "policy", "buffer", "limiter")


@dataclass
class CollectStats:
    """One call of `collect` or `poll`. An episode is reported, whole, by the call that stores its last step.

    `episode_returns`, `episode_lengths` and `final_infos` have an entry for each episode that finished. `restarts`
    counts rebuilt envs. `seconds_in` splits the time among "envs", "policy", "buffer" and "limiter".
    """

    steps: int
    seconds: float
    steps_per_second: float
    restarts: int
    episode_returns: np.ndarray  # one row for each episode, of the reward's shape
    episode_lengths: np.ndarray
    final_infos: list[dict[str, Any]]
    seconds_in: dict[str, float]

    @functools.cached_property
    def episodes(self) -> list[Episode]:
        """A record of each episode, in the order of `episode_returns`."""
        return self.finished.records(self.final_infos)

    def __getattr__(self, name: str) -> Any:
        """`Totals.take` leaves `final_infos` to be built from `finished`. A pickle of 0.2 has only the former."""
        if name == "final_infos" and "finished" in vars(self):
            self.final_infos = vars(self)["finished"].final_infos()
        elif name == "final_infos":
            self.final_infos = [{} for _ in self.episode_lengths]
        elif name == "finished":
            self.finished: Finished = Finished.loaded(
                [*zip(self.episode_returns, self.episode_lengths, self.final_infos, strict=True)]
            )
        elif name == "seconds_in":
            self.seconds_in = dict.fromkeys(_ACTIVITIES, 0.0)
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        if any(ending.find_rows for ending in self.finished.endings):  # the buffer stays behind
            return {"episodes": self.episodes} | vars(self)
        return vars(self)


class Goal(NamedTuple):
    """When to stop: after `steps`, after `episodes`, or at the first border between batches that finds it `halted`."""

    steps: int | None = None
    episodes: int | np.ndarray | None = None  # in all, or for each env
    halted: Callable[[], bool] = bool
    jobs: Any = None  # play these `Jobs`, and stop whenever one has finished
    each: int | np.ndarray | None = None  # steps, which every env takes at its own pace
    lingers: bool = False  # at a halt, steps may stay in flight
    older: Totals | None = None  # reports the steps that a limiter held back, where fresh episodes start

    def shares(self, num_envs: int) -> np.ndarray:
        """Each env's episodes. Fixed beforehand: taking the first episodes to finish would favour short ones."""
        if isinstance(self.episodes, np.ndarray):
            return self.episodes.copy()
        each, extra = divmod(self.episodes or 0, num_envs)
        return np.full(num_envs, each, np.int64) + (np.arange(num_envs) < extra)


class Totals:
    """One thread may add while another takes."""

    def __init__(self, bounded: bool = False) -> None:
        # These only grow, so that adding needs no lock.
        self.steps = self.restarts = 0
        self.seconds_in = dict.fromkeys(_ACTIVITIES, 0.0)
        self._clock: tuple[float, float | None] = (0.0, None)  # seconds timed so far, and since when it is running
        self._taken = self._counts()
        self.reward_shape: tuple[int, ...] = ()  # so that the returns have it even where no episode has ended
        self._bounded, self._lock = bounded, new_lock()
        self._clear_episodes()
        self._bar: Any = None
        self._bar_counts_steps = False

    def _clear_episodes(self) -> None:
        self._parts: list[Finished] = []
        self._joined = 0  # the parts before this one are large
        self.episodes = self._dropped = self._info_bytes = 0
        self._weighed: deque[tuple[Ending, int]] = deque()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._clock = (self._seconds(), time.perf_counter())
        try:
            yield
        finally:
            self._clock = (self._seconds(), None)

    @contextlib.contextmanager
    def progress(self, shown: bool, steps: int | None, episodes: int | None) -> Iterator[None]:
        if shown:
            from tqdm.auto import tqdm

            self._bar_counts_steps = bool(steps)
            self._bar = tqdm(total=steps or episodes, unit="step" if steps else "episode", unit_scale=bool(steps))
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def add_steps(self, count: int) -> None:
        if self._bar is not None and self._bar_counts_steps:
            self._bar.update(max(0, min(count, self._bar.total - self.steps)))
        self.steps += count

    def add_episodes(self, finished: Finished) -> None:
        if not (count := len(finished)):
            return
        with self._lock:
            self._parts.append(finished)
            self.episodes += count
            if len(self._parts) - self._joined >= _MOST_LOOSE:
                self._parts[self._joined :] = [Finished.joined(self._parts[self._joined :])]
                self._joined += 1
            if self._bounded:
                self._keep_within_bounds(finished)
        if self._bar is not None and not self._bar_counts_steps:
            self._bar.update(count)

    def _keep_within_bounds(self, newest: Finished) -> None:
        for ending in newest.endings:
            if ending.info:
                self._weighed.append((ending, size := _bytes_in(ending.info, set())))
                self._info_bytes += size
        while self._info_bytes > _MOST_INFO_BYTES and len(self._weighed) > 1:
            oldest, size = self._weighed.popleft()
            oldest.info, self._info_bytes = None, self._info_bytes - size
        while self.episodes - len(self._parts[0]) >= _MOST_UNPOLLED:
            count, self._joined = len(self._parts.pop(0)), max(self._joined - 1, 0)
            self.episodes, self._dropped = self.episodes - count, self._dropped + count

    def add(self, stats: CollectStats, buffer: Any = None, last_ids: Any = None, share: float = 1.0) -> None:
        """Count an actor's `stats`, whose episodes end in the rows `last_ids`, and this `share` of its time."""
        if last_ids is not None and len(last_ids) == len(stats.finished):
            stats.finished.link(last_ids, row_finder(buffer))
        self.reward_shape = stats.episode_returns.shape[1:] or self.reward_shape
        self.add_steps(stats.steps)
        self.add_episodes(stats.finished)
        for activity, seconds in stats.seconds_in.items():
            self.seconds_in[activity] += share * seconds

    def adopt(self, other: Totals, steps: bool = True) -> None:
        """Take over what another holds, or just its episodes and restarts."""
        stats = other.take()
        self.restarts += stats.restarts
        if steps:
            self.add(stats)
            self._clock = (self._seconds() + stats.seconds, None)
        else:
            self.add_episodes(stats.finished)

    def take(self) -> CollectStats:
        with self._lock:
            parts, dropped = self._parts, self._dropped
            self._clear_episodes()
            before, self._taken = self._taken, self._counts()
            steps, restarts, seconds, *times = map(operator.sub, self._taken, before)
        finished = Finished.joined(parts, self.reward_shape)
        if dropped:
            warnings.warn(f"poll() keeps only the newest {_MOST_UNPOLLED:,} episodes; call it more often", stacklevel=3)
        lost = sum(ending.count for ending in finished.endings if ending.info is None)
        if lost:
            warnings.warn(
                f"poll() keeps only the newest {_MOST_INFO_BYTES >> 20} MB of final_infos, so {lost:,} are empty; "
                "call it more often",
                stacklevel=3,
            )
        rate, seconds_in = steps / seconds if seconds else 0.0, dict(zip(_ACTIVITIES, times, strict=True))
        stats = CollectStats(
            steps, seconds, rate, restarts, finished.total_reward.copy(), finished.length.copy(), [], seconds_in
        )
        stats.finished = finished
        del stats.final_infos
        return stats

    def saved(self) -> dict[str, Any]:
        """What `take` would report, but for the times and the rows."""
        counts = {"steps": self.steps - self._taken[0], "restarts": self.restarts - self._taken[1]}
        return counts | {"episodes": Finished.joined(self._parts).saved()}

    def load(self, saved: dict[str, Any]) -> Totals:
        self.steps, self.restarts = saved["steps"], saved["restarts"]
        self.add_episodes(Finished.loaded(saved["episodes"]))
        return self

    def _counts(self) -> tuple[Any, ...]:
        return self.steps, self.restarts, self._seconds(), *self.seconds_in.values()

    def _seconds(self) -> float:
        seconds, since = self._clock
        return seconds if since is None else seconds + time.perf_counter() - since


def _bytes_in(value: Any, seen: set[int], depth: int = 8) -> int:
    """About how much memory a value keeps alive."""
    if isinstance(value, (int, float, np.generic)):
        return sys.getsizeof(value)
    if id(value) in seen or not depth:
        return 0
    seen.add(id(value))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        parts = value.ravel().tolist()
    elif isinstance(getattr(value, "nbytes", None), int):
        return 128 + value.nbytes  # type: ignore[no-any-return]
    else:
        parts = [] if callable(value) or isinstance(value, types.ModuleType) else gc.get_referents(value)
    return sys.getsizeof(value) + sum(_bytes_in(part, seen, depth - 1) for part in parts)
