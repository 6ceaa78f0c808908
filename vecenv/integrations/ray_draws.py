"""Drawing from all the shards as from one buffer, and joining their answers.

A row's chance is its shard's share of the whole mass times its own share of the shard's. The first is settled here,
from a survey made for each draw, and the second by the shard.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv.buffers.batch import Batch, Items
from vecenv.buffers.stats import ReplayStats
from vecenv.errors import NotEnoughData
from vecenv.integrations.ray_fleet import Fleet
from vecenv.integrations.ray_shard import Survey

_SUMMED = "capacity stored eligible added sampled evicted nbytes disk_bytes evicted_unused stale_updates"


@dataclass(frozen=True)
class ShardedStats(ReplayStats):
    """A `ReplayStats` over the shards that are left, with each one's own."""

    shards: dict[int, ReplayStats]
    lost: dict[int, str]  # index -> what happened
    lost_updates: int  # this handle's priority updates that were skipped because their shard is lost


def draw(
    fleet: Fleet, stratified: bool, method: str, count: int, options: dict[str, Any]
) -> tuple[Batch, np.ndarray, float]:
    """`count` rows, their masses, and the lowest mass of any row that could have been drawn."""
    parts, lowest, missing = [], np.inf, count
    while missing:  # more than once only if a shard was lost or emptied after the survey
        offers = fleet.ask_all("offer", missing)
        surveys: dict[int, Survey] = {index: survey for index, (survey, _) in offers.items()}
        rng = np.random.default_rng([seed for _, seed in offers.values()])
        level(fleet, {index: survey.largest for index, survey in surveys.items()})
        able = {index: survey for index, survey in surveys.items() if survey.room}
        if sum(survey.room for survey in able.values()) < missing:
            raise _nothing(count, sum(survey.stored for survey in surveys.values()))
        shares = zip(able, _share_out(rng, list(able.values()), missing, stratified), strict=True)
        answers = fleet.ask("draw", {index: (method, share, options) for index, share in shares if share})
        parts += [answer for answer in answers.values() if answer is not None]
        lowest = min(lowest, *(survey.lowest for survey in able.values()), *(part[2] for part in parts))
        missing = count - sum(len(part[1]) for part in parts)
    # Joining also copies out of Ray's read-only memory.
    masses = np.concatenate([part[1] for part in parts])
    return Batch.concatenate(part[0] for part in parts), masses, min(lowest, masses.min())


def level(fleet: Fleet, largest: dict[int, float]) -> None:
    """Have new rows get the largest priority of any shard. Nobody waits for this: a loss shows in the next call."""
    top = max(largest.values(), default=0.0)
    for index, own in largest.items():
        if own < top:
            fleet.call(index, "lift", top)


def _share_out(rng: np.random.Generator, surveys: list[Survey], count: int, stratified: bool) -> list[int]:
    """How many rows each shard draws. What `max_uses` keeps one from drawing is shared out again."""
    totals, room = np.array([survey.total for survey in surveys]), np.array([survey.room for survey in surveys])
    shares = np.zeros(len(surveys), np.int64)
    while left := count - int(shares.sum()):
        able = (shares < room).nonzero()[0]
        fractions = (rng.random(left) + np.arange(left)) / left if stratified else rng.random(left)
        passed = totals[able].cumsum()
        picks = passed[:-1].searchsorted(fractions * passed[-1], "right")
        shares = np.minimum(shares + np.bincount(able[picks], minlength=len(shares)), room)
    return shares.tolist()


def _nothing(count: int, stored: int) -> NotEnoughData:
    if not stored:
        return NotEnoughData("the buffer is empty; add steps first, and ask can_sample before sampling")
    return NotEnoughData(
        f"cannot draw {count} rows from the {stored} stored. A row is not drawn past max_uses or max_staleness, or "
        "with a priority and eps of 0"
    )


def reordered(batch: Batch, order: np.ndarray) -> Batch:
    def take(value: Any) -> Any:
        if isinstance(value, Items):
            return Items(value[row] for row in order)
        if isinstance(value, Mapping):
            return {key: take(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(take, value))
        return None if value is None else value[order]

    return Batch(**{each.name: take(getattr(batch, each.name)) for each in dataclasses.fields(Batch)})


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
