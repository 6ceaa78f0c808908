"""Counts a collector's steps and episodes, knows when it has enough, and shows the progress."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import operator
import sys
import time
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Episode = Sequence[Any]  # its return, its length, and its last step's info
# A background that is never polled must not fill the memory.
_MOST_UNPOLLED = 1_000_000  # episodes
_MOST_INFO_BYTES = 32 << 20  # of their infos


@dataclass
class CollectStats:
    """One call of `collect` or `poll`. An episode is reported, whole, by the call in which it finishes."""

    steps: int
    seconds: float
    steps_per_second: float
    restarts: int  # envs rebuilt
    episode_returns: np.ndarray  # one row for each episode, of the reward's shape
    episode_lengths: np.ndarray
    final_infos: list[dict[str, Any]]  # the info of each episode's last step


class Goal(NamedTuple):
    """When to stop: after `steps`, after `episodes`, or at the first border between batches that finds it `halted`."""

    steps: int | None = None
    episodes: int | np.ndarray | None = None  # in all, or for each env
    halted: Callable[[], bool] = bool

    def shares(self, num_envs: int) -> np.ndarray:
        """Each env's episodes. Fixed beforehand: taking the first episodes to finish would favour short ones."""
        if isinstance(self.episodes, np.ndarray):
            return self.episodes.copy()
        each, extra = divmod(self.episodes or 0, num_envs)
        return each + (np.arange(num_envs) < extra)


class Totals:
    """Counts that are still to be reported, and their progress bar. One thread may add while another takes."""

    def __init__(self, bounded: bool = False) -> None:
        self.steps = self.restarts = 0  # they only grow, so that taking needs no lock
        self.reward_shape: tuple[int, ...] = ()  # so that the returns have it even where no episode has ended
        self._clock: tuple[float, float | None] = (0.0, None)  # seconds timed so far, and since when it is running
        self._taken = (0, 0, 0.0)
        self._episodes: deque[Episode] = deque(maxlen=_MOST_UNPOLLED if bounded else None)
        self._weighed: deque[tuple[list[Any], int]] = deque()  # episodes with their infos' bytes; the adder's alone
        self._info_bytes = 0
        self._bar: Any = None
        self._bar_counts_steps = False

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

    def add_episodes(self, episodes: Sequence[Episode]) -> None:
        self._episodes.extend(episodes if self._episodes.maxlen is None else map(self._within_budget, episodes))
        if self._bar is not None and not self._bar_counts_steps:
            self._bar.update(len(episodes))

    def _within_budget(self, episode: Episode) -> Episode:
        """Older episodes give up their infos for this one's."""
        if not episode[2]:
            return episode
        size = _bytes_in(episode[2], set())
        while self._weighed and self._info_bytes + size > _MOST_INFO_BYTES:
            oldest, freed = self._weighed.popleft()
            oldest[2] = None
            self._info_bytes -= freed
        self._weighed.append((kept := list(episode), size))
        self._info_bytes += size
        return kept

    def add(self, stats: CollectStats) -> None:
        self.reward_shape = stats.episode_returns.shape[1:] or self.reward_shape
        self.add_steps(stats.steps)
        self.add_episodes([*zip(stats.episode_returns.tolist(), stats.episode_lengths.tolist(), stats.final_infos)])  # noqa: B905

    def adopt(self, other: Totals, steps: bool = True) -> None:
        """Take over what another holds, or just its episodes and restarts."""
        stats = other.take()
        self.add(stats if steps else dataclasses.replace(stats, steps=0))
        self.restarts += stats.restarts
        self._clock = (self._seconds() + steps * stats.seconds, None)

    def take(self) -> CollectStats:
        if len(self._episodes) == self._episodes.maxlen:
            warnings.warn(f"poll() keeps only the newest {_MOST_UNPOLLED:,} episodes; call it more often", stacklevel=3)
        episodes = [self._episodes.popleft() for _ in range(len(self._episodes))]
        returns, lengths, final_infos = zip(*episodes, strict=True) if episodes else ((), (), ())
        if lost := sum(info is None for info in final_infos):
            warnings.warn(
                f"poll() keeps only the newest {_MOST_INFO_BYTES >> 20} MB of final_infos, so {lost:,} are empty; "
                "call it more often",
                stacklevel=3,
            )
        before, self._taken = self._taken, (self.steps, self.restarts, self._seconds())
        steps, restarts, seconds = map(operator.sub, self._taken, before)
        return CollectStats(
            steps,
            seconds,
            steps / seconds if seconds else 0.0,
            restarts,
            np.array(returns, np.float64) if returns else np.zeros((0, *self.reward_shape)),
            np.array(lengths, np.int64),
            [info or {} for info in final_infos],
        )

    def saved(self) -> dict[str, Any]:
        """What `take` would report, but for the time."""
        counts = {"steps": self.steps - self._taken[0], "restarts": self.restarts - self._taken[1]}
        return counts | {"episodes": [(total, int(length), info or {}) for total, length, info in self._episodes]}

    def load(self, saved: dict[str, Any]) -> Totals:
        self.steps, self.restarts = saved["steps"], saved["restarts"]
        self.add_episodes(saved["episodes"])
        return self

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


class Tally:
    """The episodes under way, and how far a goal is."""

    def __init__(self, num_envs: int) -> None:
        self.everyone = np.arange(num_envs)  # as `ids`, this very array is the quickest
        self._returns = np.zeros(num_envs)  # the first rewards give it their trailing axes
        self._lengths = np.zeros(num_envs, np.int64)
        self.aim(Goal(), Totals())

    def aim(self, goal: Goal, totals: Totals) -> None:
        self._totals, self._halted = totals, goal.halted
        self._target = math.inf if goal.steps is None else totals.steps + goal.steps
        self._episodic = goal.episodes is not None
        self.owed = goal.shares(len(self._lengths))  # episodes
        totals.reward_shape = self._returns.shape[1:] or totals.reward_shape

    def reached(self, in_flight: int = 0) -> bool:
        if self._episodic and not self.owed.any():
            return True
        return self._totals.steps + in_flight >= self._target or self._halted()

    def wanted(self, ids: np.ndarray) -> np.ndarray | None:
        """The rows of `ids` whose steps still count, or None where all do."""
        if not self._episodic or (owed := self.owed[ids]).all():
            return None
        return owed.nonzero()[0]

    def first(self, ids: np.ndarray) -> np.ndarray:
        """Which of these envs have yet to take a step in their episode."""
        return self._lengths[ids] == 0  # type: ignore[no-any-return]

    def add_steps(self, ids: np.ndarray, rewards: np.ndarray) -> np.ndarray | None:
        """One step of each of these envs. Returns those that count, as `wanted` does."""
        if rewards.ndim != self._returns.ndim:
            self._returns = np.zeros((len(self._lengths), *rewards.shape[1:]))
            self._totals.reward_shape = rewards.shape[1:]
        if ids is self.everyone:
            self._returns += rewards
            self._lengths += 1
        else:
            self._returns[ids] += rewards
            self._lengths[ids] += 1
        return self.wanted(ids) if self._episodic else None

    def count(self, steps: int) -> None:
        """These steps are stored, or there is no buffer."""
        self._totals.add_steps(steps)

    def finish(self, ids: np.ndarray, rows: np.ndarray, last_info: Callable[[int], dict[str, Any]]) -> None:
        """The episodes in these rows of `ids` have ended. One with no step was lost to a restart."""
        for row, i in zip(rows.tolist(), ids[rows].tolist(), strict=True):
            if self._lengths[i] and (not self._episodic or self.owed[i]):
                self._totals.add_episodes([(self._returns[i].tolist(), self._lengths[i], last_info(row))])
                if self._episodic:
                    self.owed[i] -= 1
            self._returns[i] = self._lengths[i] = 0

    def saved(self, i: int) -> dict[str, Any]:
        return {"return": self._returns[i].tolist(), "length": int(self._lengths[i])}

    def load(self, saved: Sequence[dict[str, Any]]) -> None:
        """Under `Actors`, an env may come from an actor that had yet to learn the rewards' shape."""
        self._returns = np.array(np.broadcast_arrays(*(one["return"] for one in saved)), np.float64)
        self._lengths[:] = [one["length"] for one in saved]

    def abandon(self, ids: np.ndarray, restarted: bool = False) -> None:
        self._returns[ids] = self._lengths[ids] = 0
        self._totals.restarts += restarted * len(ids)
