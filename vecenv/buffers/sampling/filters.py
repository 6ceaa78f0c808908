"""Drawing only among the rows that pass a test, with the chances that their sampler gives them among themselves."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from vecenv.buffers.sampling.samplers import Sampler, nothing_to_draw
from vecenv.buffers.store.runs import Window
from vecenv.errors import NotEnoughData

Accept = Callable[[np.ndarray], np.ndarray]  # ids -> a mask


def choose(sampler: Sampler, count: int, within: slice | None, accept: Accept) -> np.ndarray | None:
    """The ids of `count` draws, not yet counted as used; None if there are not so many to be had.

    Most rows pass as a rule, so a few tries are made before all the rows are tested.
    """
    chosen, tries = np.empty(0, np.int64), 2 * count
    while len(chosen) < count and tries < len(sampler.rows) // 2:
        ids = sampler.propose(tries, within)
        chosen, tries = sampler.unspent(np.concatenate([chosen, ids[accept(ids)]]))[:count], 4 * tries
    if len(chosen) < count:
        ids, masses = passing(sampler, within, accept)
        if sampler.room(ids, count) < count:
            return None
        while len(chosen) < count:
            if len(chosen):  # those that this batch has used up are out
                masses = masses * np.isin(ids, sampler.unspent(np.concatenate([chosen, ids]))[len(chosen) :])
            more = sampler.rng.choice(ids, count - len(chosen), p=masses / masses.sum())
            chosen = sampler.unspent(np.concatenate([chosen, more]))
    return chosen


def passing(sampler: Sampler, within: slice | None, accept: Accept) -> tuple[np.ndarray, np.ndarray]:
    """Every eligible row that passes, and its mass."""
    ids, masses = sampler.candidates(within)
    passed = accept(ids)
    return ids[passed], masses[passed]


def too_few(
    count: int, stored: int, eligible: int, window: Window | None, within: slice | None = None
) -> NotEnoughData:
    if window is None or not eligible:
        return nothing_to_draw(count, stored, eligible, within)
    where = "" if within is None else f" in sample_range={within}"
    return NotEnoughData(
        f"cannot make {count} draws{where}: of {stored} stored rows, too few are eligible and start {window.explain()}"
    )
