"""The shards' counters, added up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vecenv.buffers.stats import ReplayStats

_SUMMED = "capacity stored eligible added sampled evicted nbytes disk_bytes evicted_unused stale_updates"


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
