"""Drawing from all the shards as from one buffer, and joining their answers.

A row's chance is its shard's share of the whole mass times its own share of the shard's. The first is settled here,
from a survey made for each draw, and the second by the shard.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.buffers.batch import Batch
from vecenv.buffers.samplers import nothing_to_draw
from vecenv.integrations.ray.fleet import Fleet
from vecenv.integrations.ray.shard import Survey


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
            every = surveys.values()
            raise nothing_to_draw(count, sum(each.stored for each in every), sum(each.eligible for each in every))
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
