"""Telling which run a buffer belongs to: whether it is the one saved beside a state, and which seeds have filled it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vecenv.arguments import integer
from vecenv.buffers.store import reading
from vecenv.buffers.store.store import Store
from vecenv.data import states

_ROWS, _OBSERVATIONS = 256, 4  # of the newest, in a fingerprint
_MOST_RANGES = 100_000  # of seeds; the oldest is forgotten first
_ANY_SEED = (0, 2**30)  # what may have filled a checkpoint that does not say. ALE takes seeds up to 2 ** 31


def fingerprint(store: Store, count: int = _ROWS) -> dict[str, int]:
    """Of what nothing changes once it is stored. The caller holds the lock, here and below."""
    rows = store.rows
    ids = np.arange(max(rows.oldest, rows.end - count), rows.end, dtype=np.int64)
    slots = ids % rows.capacity
    columns = [column[slots] for column in (rows.field["env_id"], rows.field["reward"], *rows.actions)]
    observations: Any = False
    if len(ids):
        observations = store.observations.flatten(reading.transitions(store, ids[-_OBSERVATIONS:]).next_obs)
    return {"end": rows.end, "rows": len(ids), "crc32": states.checksum([columns, observations])}


def matches(store: Store, saved: dict[str, int]) -> bool:
    """A buffer that was cleared in between has only its count of rows to show."""
    own = fingerprint(store, saved["rows"])
    return own == saved or (own["end"] == saved["end"] and not len(store.rows))


class Seeds:
    """The ranges of env seeds, as (start, stop), from which collectors have begun to fill a buffer."""

    def __init__(self, loaded: Iterable[tuple[int, int]] = ()) -> None:
        self._loaded = list(loaded)
        self._used = dict.fromkeys(self._loaded)  # a set that keeps its order

    def unseen(self, seed: int, count: int) -> int:
        """The first of `count` envs' seeds.

        That is `seed`, unless any of them had filled the buffer when it was loaded. It is then the next with none used.
        """
        if any(start < seed + count and seed < stop for start, stop in self._loaded):
            for start, stop in sorted(self._used):
                if start < seed + count and seed < stop:
                    seed = stop
        return seed

    def note(self, seed: int, count: int) -> None:
        self._used[seed, seed + count] = None
        if len(self._used) > _MOST_RANGES:
            del self._used[next(iter(self._used))]

    def state(self) -> dict[str, Any]:
        """Keys for a checkpoint's `state`."""
        return {"seed_ranges": [list(pair) for pair in list(self._used)]}

    @classmethod
    def loaded(cls, state: Mapping[str, Any], num_envs: int) -> Seeds:
        """`num_envs` is that of the stored rows, or 0: older checkpoints list only first seeds, or none."""
        if "seed_ranges" in state:
            ranges = state["seed_ranges"]
        elif "seeds" in state:
            ranges = [(seed, seed + max(num_envs, 1)) for seed in state["seeds"]]
        else:
            ranges = [_ANY_SEED] if num_envs else []
        return cls((integer("a seed", start, 0), integer("a seed", stop, start)) for start, stop in ranges)
