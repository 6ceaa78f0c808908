"""Drawing from all the shards as from one buffer, and joining their answers.

A row's chance is its shard's share of the whole mass times its own share of the shard's. The first is settled here,
from a survey made for each draw, and the second by the shard.
"""

from __future__ import annotations

import numpy as np

from vecenv.buffers.reader import Read
from vecenv.buffers.sampling.filters import too_few
from vecenv.buffers.sampling.hindsight import Outcomes
from vecenv.integrations.ray.fleet import Fleet
from vecenv.integrations.ray.shard import Drawn, Survey


def draw(fleet: Fleet, stratified: bool, read: Read) -> Drawn:
    count = read.count
    parts: list[Drawn] = []
    lowest, missing = np.inf, count
    while missing:  # more than once only if a shard was lost or emptied after the survey
        offers = fleet.ask_all("offer", missing, read.window)
        surveys: dict[int, Survey] = {index: survey for index, (survey, _) in offers.items()}
        rng = np.random.default_rng([seed for _, seed in offers.values()])
        level(fleet, {index: survey.largest for index, survey in surveys.items()})
        able, every = {index: survey for index, survey in surveys.items() if survey.room}, surveys.values()
        if sum(survey.room for survey in able.values()) < missing:
            stored, eligible = sum(each.stored for each in every), sum(each.eligible for each in every)
            raise too_few(count, stored, eligible, read.window)
        shares = zip(able, _share_out(rng, list(able.values()), missing, stratified), strict=True)
        answers = fleet.ask("draw", {index: (read, share) for index, share in shares if share})
        parts += [answer for answer in answers.values() if answer is not None]
        lowest = min(lowest, *(each.lowest for each in every if each.eligible), *(part.lowest for part in parts))
        missing = count - sum(len(part.masses) for part in parts)
    # Joining also copies out of Ray's read-only memory.
    batches, masses, _, outcomes = zip(*parts, strict=True)
    batch, joined = type(batches[0]).concatenate(batches), np.concatenate(masses)
    return Drawn(batch, joined, min(lowest, joined.min()), read.plan and Outcomes.concatenate(outcomes))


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
