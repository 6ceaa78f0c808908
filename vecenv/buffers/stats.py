"""A replay buffer's counters, and their sum over shards. They load without Ray."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

RECENT_CALLS = 16
_SUMMED = "capacity stored eligible added sampled evicted nbytes disk_bytes evicted_unused stale_updates"

Totals = dict[str, tuple[int, float, float]]  # of one sample call: the count, sum and largest of each series


@dataclass(frozen=True)
class ReplayStats:
    """A snapshot from `ReplayBuffer.stats()`. A figure that does not apply, or has no data yet, is None."""

    capacity: int
    stored: int
    eligible: int  # stored rows that can still be drawn
    added: int
    sampled: int  # steps, counted as a limiter counts them
    evicted: int  # cleared rows included
    nbytes: int
    disk_bytes: int
    evicting: bool  # whether any row has left yet
    evicted_uses_mean: float | None  # how often evicted rows had been drawn
    evicted_unused: int  # evicted rows that had never been drawn
    stale_updates: int  # priority updates skipped because their row had left
    version: int
    beta: float | None
    # The rest describe the rows drawn by the last 16 sample calls, as they were when drawn.
    priority_mean: float | None
    priority_max: float | None
    uses_mean: float | None
    uses_max: float | None
    staleness_mean: float | None
    staleness_max: float | None


@dataclass(frozen=True)
class ShardedStats(ReplayStats):
    """A `ReplayStats` over the shards that are left, with each one's own."""

    shards: dict[int, ReplayStats]
    lost: dict[int, str]  # index -> what happened
    lost_updates: int  # this handle's priority updates that were skipped because their shard is lost


def summed(shards: dict[int, ReplayStats], **own: Any) -> ShardedStats:
    every = list(shards.values())

    def mean(name: str, weight: str) -> float | None:
        known = [each for each in every if getattr(each, name) is not None and getattr(each, weight)]
        total = sum(getattr(each, weight) for each in known)
        return sum(getattr(each, name) * getattr(each, weight) for each in known) / total if known else None

    figures: dict[str, Any] = {name: sum(getattr(each, name) for each in every) for name in _SUMMED.split()}
    for name in ("priority", "uses", "staleness"):
        figures[f"{name}_mean"] = mean(f"{name}_mean", "sampled")
        highest = [getattr(each, f"{name}_max") for each in every]
        figures[f"{name}_max"] = max((value for value in highest if value is not None), default=None)
    return ShardedStats(
        evicting=any(each.evicting for each in every),
        evicted_uses_mean=mean("evicted_uses_mean", "evicted"),
        version=max(each.version for each in every),
        shards=shards,
        **figures,
        **own,
    )


class Draws:
    """What sampling has done. A draw only leaves references to arrays that it had made anyway; `summary` adds up."""

    def __init__(self, earlier: Iterable[Totals] = ()) -> None:
        self.sampled = self.stale_updates = 0
        self._earlier = [
            {name: (int(count), float(total), float(most)) for name, (count, total, most) in call.items()}
            for call in earlier
        ]
        self._recent: deque[tuple[np.ndarray, int, np.ndarray | None]] = deque(maxlen=RECENT_CALLS)

    def note(self, steps: int, records: np.ndarray, version: int, priorities: np.ndarray | None) -> None:
        self.sampled += steps
        self._recent.append((records, version, priorities))

    def totals(self) -> list[Totals]:
        """Those of each recent call, a checkpoint's included."""
        calls = self._earlier.copy()
        for records, version, priorities in self._recent:
            series = {"priority": priorities, "uses": records["uses"], "staleness": version - records["version"]}
            calls.append(
                {name: (len(x), float(x.sum()), float(x.max())) for name, x in series.items() if x is not None}
            )
        return calls[-RECENT_CALLS:]

    def summary(self) -> dict[str, Any]:
        calls, figures = self.totals(), {}
        for name in ("priority", "uses", "staleness"):
            parts = [call[name] for call in calls if name in call]
            figures[f"{name}_mean"] = sum(p[1] for p in parts) / sum(p[0] for p in parts) if parts else None
            figures[f"{name}_max"] = max((p[2] for p in parts), default=None)
        return figures
