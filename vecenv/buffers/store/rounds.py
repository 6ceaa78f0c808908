"""Several steps of all the envs in one write, for envs that reset in the next step and have one plain observation.

A filler step's observation starts the next episode, so every result is one frame, and nothing needs comparing.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from vecenv.buffers.store.rows import MID_EPISODE, opaque
from vecenv.buffers.store.store import Store
from vecenv.buffers.store.streams import Streams

_PIECE = 4096  # rows, whose records stay in the cache while their fields are written


class Rounds(NamedTuple):
    """Arrays shaped `[round, env, ...]`."""

    real: np.ndarray  # False for a filler step
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def append(store: Store, streams: Streams, rounds: Rounds, version: int) -> np.ndarray:
    """Store checked rounds. The envs whose first step is real are open. Returns each env's newest row at each round."""
    rows, (pool,), real, drafted = store.rows, store.pools, rounds.real, streams.field
    everyone, cells = np.arange(real.shape[1]), np.flatnonzero(real)
    places = streams.places(everyone, range(len(everyone)))

    def flat(column: np.ndarray) -> np.ndarray:
        return column.reshape(-1, *column.shape[2:])

    # Each of these has one more round in front, from the streams.
    frames = np.concatenate([drafted["obs0"][places], pool.put([flat(rounds.next_obs)], real.size)])
    first = np.concatenate([drafted["first"][places], ~real.ravel()])
    newest = np.full((len(real) + 1, len(everyone)), MID_EPISODE, np.int64)
    newest[0] = drafted["previous"][places]
    flat(newest[1:])[cells] = np.arange(rows.end, rows.end + len(cells), dtype=np.int64)
    for before, after in itertools.pairwise(newest):
        np.maximum(before, after, out=after)
    columns = {
        "obs0": frames,
        "next_obs0": frames[len(everyone) :],
        "first": first,
        "previous": flat(newest),
        "env_id": np.tile(everyone, len(real)),
        "action/0": flat(rounds.action),
        "reward": flat(rounds.reward),
    }
    for name, flags in (("terminated", rounds.terminated), ("truncated", rounds.truncated)):
        if flags.any():
            columns[name] = flat(flags)
    blank = np.zeros(1, rows.record.dtype)
    blank["version"], streams.steady = min(version, rows.version), None
    rows.ordered &= version == rows.version
    try:
        for low in range(0, len(cells), _PIECE):
            some = cells[low : low + _PIECE]
            values = {name: column.take(some, 0, mode="clip") for name, column in columns.items()}
            store.commit(np.broadcast_to(opaque(blank), len(some)), values, ({}, {}, {}), None)
        drafted["obs0"][places], drafted["first"][places] = frames[real.size :], first[real.size :]
        drafted["previous"][places], drafted["env_id"][places] = newest[-1], everyone
        streams.open[places] = ~(rounds.terminated[-1] | rounds.truncated[-1])
    except BaseException:
        streams.cut()
        raise
    return newest[1:]
