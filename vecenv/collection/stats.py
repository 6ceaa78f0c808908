"""Counts a collector's steps and episodes, knows when it has enough, and shows the progress."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class CollectStats:
    """One call of `collect`. An episode is reported, whole, by the call in which it finishes."""

    steps: int
    seconds: float
    steps_per_second: float
    restarts: int  # envs rebuilt
    episode_returns: np.ndarray
    episode_lengths: np.ndarray
    final_infos: list[dict[str, Any]]  # the info of each episode's last step


class Tally:
    def __init__(self, num_envs: int) -> None:
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, np.int64)
        self._target: int | None = None
        self._shares: np.ndarray | None = None  # episodes that each env still owes
        self._bar: Any = None
        self.carry_over = False  # the last call raised, and the next reports its episodes
        self._steps = self._restarts = 0
        self._episodes: list[tuple[float, int, dict[str, Any]]] = []

    @contextlib.contextmanager
    def counting(self, steps: int | None, episodes: int | None, progress: bool) -> Iterator[None]:
        self._target, self._shares, self._steps = steps, None, 0
        self._episodes, self.carry_over = self._episodes if self.carry_over and steps else [], False
        if episodes:
            # Fixed beforehand: taking the first episodes to finish would favour short ones.
            each, extra = divmod(episodes, len(self._returns))
            self._shares = each + (np.arange(len(self._returns)) < extra)
        if progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=steps or episodes, unit="step" if steps else "episode", unit_scale=bool(steps))
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def reached(self, in_flight: int = 0) -> bool:
        if self._shares is not None:
            return not self._shares.any()
        return self._steps + in_flight >= (self._target or 0)

    def wanted(self, ids: np.ndarray) -> np.ndarray | None:
        """The rows of `ids` whose steps still count, or None where all do."""
        if self._shares is None or (owed := self._shares[ids]).all():
            return None
        return owed.nonzero()[0]

    def add_steps(self, ids: np.ndarray, rewards: np.ndarray) -> None:
        self._returns[ids] += rewards
        self._lengths[ids] += 1
        if self._bar is not None and self._target:
            self._bar.update(max(0, min(len(ids), self._target - self._steps)))
        self._steps += len(ids)

    def finish(self, ids: np.ndarray, rows: np.ndarray, last_info: Callable[[int], dict[str, Any]]) -> None:
        """The episodes in these rows of `ids` have ended. One with no counted step was lost, or is past a share."""
        for row, i in zip(rows.tolist(), ids[rows].tolist(), strict=True):
            if not self._lengths[i]:
                continue
            self._episodes.append((self._returns[i], self._lengths[i], last_info(row)))
            self._returns[i] = self._lengths[i] = 0
            if self._shares is not None:
                self._shares[i] -= 1
                if self._bar is not None:
                    self._bar.update()

    def abandon(self, ids: np.ndarray, restarted: bool = False) -> None:
        self._returns[ids] = self._lengths[ids] = 0
        self._restarts += restarted * len(ids)

    def stats(self, seconds: float) -> CollectStats:
        returns, lengths, final_infos = zip(*self._episodes, strict=True) if self._episodes else ((), (), ())
        restarts, self._restarts = self._restarts, 0
        return CollectStats(
            self._steps,
            seconds,
            self._steps / seconds,
            restarts,
            np.array(returns, np.float64),
            np.array(lengths, np.int64),
            list(final_infos),
        )
