"""What a sender sends to a shard: steps in time order, with each frame once.

A row does not hold observations, but numbers in a table of frames. The table starts with the observations that the
shard kept from this sender's earlier chunks, which do not travel again, and goes on with the chunk's own frames.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vecenv.buffers import annex
from vecenv.buffers.annex import Flat
from vecenv.buffers.batch import Batch, nested
from vecenv.buffers.frames import Group
from vecenv.buffers.intake import Intake
from vecenv.buffers.rows import HEADLESS
from vecenv.buffers.store import Store

ENV_BITS = 32  # a stored env id is `sender << ENV_BITS | env id`

Held = dict[int, list[np.ndarray]]  # env id -> its last observation's frames, for each leaf


@dataclass
class Chunk:
    env_id: np.ndarray
    fresh: np.ndarray  # the rows that start a segment
    headless: list[int]  # those of them that are known to be in mid-episode
    carried: list[int]  # the envs that go on from an earlier chunk, in the order of their frames in the table
    going_on: list[int]  # the envs that a later chunk may go on with
    frames: dict[int, np.ndarray]  # by leaf
    numbers: list[np.ndarray]  # for each group of leaves: [obs or next_obs, row, place in the stack]
    actions: list[np.ndarray]
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    annexes: list[Flat]
    priority: np.ndarray | None


def pack(store: Store, ids: np.ndarray, fresh: np.ndarray, going_on: list[int], priority: np.ndarray | None) -> Chunk:
    """Copy these rows out of a sender's store, which has already found the frames that they share."""
    rows = store.rows
    slots = ids % rows.capacity
    records = rows.record.take(slots)
    earliest = np.unique(records["env_id"], return_index=True)[1]
    carried = earliest[~fresh[earliest]]
    # A row that is fresh but not first has lost the way to the shard that holds its episode's start.
    headless = fresh & (~records["first"] | (records["previous"] == HEADLESS))
    frames, numbers = {}, []
    for pool in store.pools:
        indices = np.stack([records[pool.obs_field], records[pool.next_field]])
        held = indices[0, carried].ravel()
        needed = np.zeros(indices.max() + 1, bool)
        needed[indices] = True
        needed[held] = False
        novel = needed.nonzero()[0]
        number = np.zeros(len(needed), np.min_scalar_type(len(held) + len(novel)))
        number[np.concatenate([held, novel])] = np.arange(len(held) + len(novel))
        numbers.append(number[indices])
        frames.update({place: storage.take(novel) for place, storage in pool.members})
    return Chunk(
        env_id=records["env_id"].astype(np.min_scalar_type(records["env_id"].max())),
        fresh=fresh.nonzero()[0],
        headless=headless.nonzero()[0].tolist(),
        carried=records["env_id"][carried].tolist(),
        going_on=going_on,
        frames=frames,
        numbers=numbers,
        actions=[column.take(slots, 0) for column in rows.actions],
        reward=records["reward"].copy(),
        terminated=records["terminated"].copy(),
        truncated=records["truncated"].copy(),
        annexes=[{key: held for key, held in each.read(slots).items() if held[1].any()} for each in rows.annexes],
        priority=priority,
    )


class Unpacked:
    """A chunk with its whole table of frames. Ray's arrays are read-only, and are only read."""

    def __init__(self, chunk: Chunk, sender: int, held: Held, intake: Intake, groups: Sequence[Group]) -> None:
        self._chunk, self._intake = chunk, intake
        self.env_id = chunk.env_id.astype(np.int64) + (sender << ENV_BITS)
        numbers = {place: each for group, each in zip(groups, chunk.numbers, strict=True) for place in group.places}
        self._leaves = [
            (np.concatenate([*(held[env][place] for env in chunk.carried), chunk.frames[place]]), numbers[place])
            for place in range(len(numbers))
        ]

    def held_after(self, held: Held) -> Held:
        last = {env: row for row, env in enumerate(self._chunk.env_id.tolist())}
        return {
            env: [table[numbers[1, last[env]].ravel()] for table, numbers in self._leaves] if env in last else held[env]
            for env in self._chunk.going_on
            if env in last or env in held
        }

    def cuts(self) -> list[int]:
        """The rows that start a segment although their env's row before, in this chunk, did not end an episode."""
        chunk = self._chunk
        order = chunk.env_id.argsort(kind="stable")
        earlier, later = order[:-1], order[1:]
        unfinished = (chunk.env_id[earlier] == chunk.env_id[later]) & ~(chunk.terminated | chunk.truncated)[earlier]
        return np.intersect1d(later[unfinished], chunk.fresh).tolist()

    def batch(self, rows: slice) -> Batch:
        chunk, intake = self._chunk, self._intake
        obs, next_obs = (
            nested(intake.observations, [table.take(numbers[side, rows], 0) for table, numbers in self._leaves])
            for side in (0, 1)
        )
        info, next_info, extras = (annex.nest(annex.sliced(flat, rows)) for flat in chunk.annexes)
        action = nested(intake.actions, [column[rows] for column in chunk.actions])
        step = obs, action, chunk.reward[rows], next_obs, chunk.terminated[rows], chunk.truncated[rows]
        return Batch(*step, env_id=self.env_id[rows], info=info, next_info=next_info, extras=extras)
