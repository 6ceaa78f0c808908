"""Telling which run a buffer belongs to: whether it is the one saved beside a state, and which seeds have filled it."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from vecenv import states
from vecenv.arguments import integer
from vecenv.buffers.ring import reading
from vecenv.buffers.ring.store import Store

_ROWS, _OBSERVATIONS = 256, 4  # of the newest, in a fingerprint
_MOST_SEEDS = 1000


def fingerprint(store: Store, count: int = _ROWS) -> dict[str, int]:
    """Of what nothing changes once it is stored. The caller holds the lock, here and below."""
    rows = store.rows
    ids = np.arange(max(rows.oldest, rows.end - count), rows.end)
    slots = ids % rows.capacity
    columns = [column[slots] for column in (rows.field["env_id"], rows.field["reward"], *rows.actions)]
    newest = reading.transitions(store, ids[-_OBSERVATIONS:]).next_obs if len(ids) else None
    observations = newest is not None and store.observations.flatten(newest)
    return {"end": rows.end, "rows": len(ids), "crc32": states.checksum([columns, observations])}


def matches(store: Store, saved: dict[str, int]) -> bool:
    """A buffer that was cleared in between has only its count of rows to show."""
    own = fingerprint(store, saved["rows"])
    return own == saved or (own["end"] == saved["end"] and not len(store.rows))


class Seeds:
    """Those with which collectors have begun to fill a buffer."""

    def __init__(self) -> None:
        self.used: list[int] = []
        self._loaded: frozenset[int] | None = frozenset()  # from a checkpoint; None if that does not say

    @classmethod
    def loaded(cls, saved: Any, rows: int) -> Seeds:
        seeds = cls()
        seeds.used = [integer("a seed", seed, 0) for seed in saved or ()]
        seeds._loaded = None if saved is None and rows else frozenset(seeds.used)
        return seeds

    def note(self, seed: int) -> None:
        if self._loaded is None or seed in self._loaded:
            known = "was" if self._loaded else "may have been"
            self._loaded = (self._loaded or frozenset()) - {seed}
            warnings.warn(
                f"the loaded buffer {known} filled with seed={seed} already, and so is about to store the same "
                "episodes again. Save collector.state_dict() beside the buffer and give it to "
                "collector.load_state_dict(), or use a seed that you have not used",
                stacklevel=7,
            )
        self.used = [*(one for one in self.used if one != seed), seed][-_MOST_SEEDS:]
