"""Some episodes on disk, in the shape of a buffer's store, so that the buffers' own code reads them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecenv.buffers.columns.flat import Flat, Key
from vecenv.buffers.columns.values import blank
from vecenv.buffers.dataset.index import Index
from vecenv.buffers.store.rows import MID_EPISODE, Rows, record_dtype
from vecenv.buffers.store.sparse import Tables
from vecenv.buffers.store.store import is_team


@dataclass
class Column:
    """Stands for an array, whose items are found when they are asked for."""

    find: Callable[[np.ndarray], np.ndarray]

    def take(self, indices: np.ndarray, axis: int = 0) -> np.ndarray:
        return self.find(indices)

    def take_pair(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        both = self.find(np.stack([first, second]))  # neighbouring steps share frames
        return both[0], both[1]

    def __getitem__(self, indices: Any) -> np.ndarray:
        return self.find(indices)


class Table:
    """Stands for the `SparseColumns` of the entries that lie `ahead` of rows' observations."""

    def __init__(self, index: Index, name: str, ahead: int) -> None:
        self._index, self._name, self._ahead = index, name, ahead
        self._unread: Flat = {}
        self._slots = b""

    @property
    def columns(self) -> Flat:
        return self._index.schemas[self._name][2]

    def read(self, slots: np.ndarray) -> Flat:
        return {key: self.read_column(key, slots) for key in self.columns}

    def read_column(self, key: Key, slots: np.ndarray, valid: np.ndarray | None = None) -> Any:
        """The file has whole rows, so the other columns wait for the calls that follow."""
        if self._slots != slots.tobytes() or key not in self._unread:
            flat = self._index.sparse(self._name, entries_of(self._index, slots).ravel() + self._ahead)
            self._unread, self._slots = flat, slots.tobytes()
        values, mask = self._unread.pop(key)
        values, mask = values.reshape(slots.shape + values.shape[1:]), mask.reshape(slots.shape)
        if valid is not None:
            mask &= valid
        blank(values, ~mask)
        return values, mask


class Pool(NamedTuple):
    members: list[tuple[int, Column]]
    obs_field: str = "obs0"
    next_field: str = "next_obs0"


def episodes_of(index: Index, ids: np.ndarray) -> np.ndarray:
    return index.starts.searchsorted(ids, "right") - 1


def entries_of(index: Index, ids: np.ndarray) -> np.ndarray:
    """Those that hold these rows' `obs`."""
    return np.asarray(ids + episodes_of(index, ids))


class DiskRows(Rows):
    """Links and flags are worked out from the index, and the rest is read. No link leads to an episode not `chosen`."""

    def __init__(self, index: Index, chosen: np.ndarray) -> None:
        self.oldest, self.end, self.version, self.ordered = 0, int(index.starts[-1]), 0, True
        self.capacity = max(self.end, 1)
        header, episodes, starts = index.header, index.episodes, index.starts
        earlier = index.numbers(episodes["previous"])
        linked = ((earlier >= 0) & (earlier < np.arange(len(earlier))) & chosen & chosen[earlier]).nonzero()[0]
        before, after = np.full((2, len(episodes)), -1, np.int64)
        before[episodes["previous"] == MID_EPISODE] = MID_EPISODE
        before[linked], after[earlier[linked]] = starts[earlier[linked] + 1] - 1, starts[linked]
        fields: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {  # of ids, and their episodes' numbers
            "obs0": lambda ids, n: ids + n,
            "next_obs0": lambda ids, n: ids + n + 1,
            "previous": lambda ids, n: np.where(ids == starts[n], before[n], ids - 1),
            "following": lambda ids, n: np.where(ids + 1 == starts[n + 1], after[n], ids + 1),
            "env_id": lambda ids, n: episodes["env_id"][n],
            "version": lambda ids, n: np.zeros_like(ids),
            "reward": lambda ids, n: index.column(-1, ids + n + 1),
            "terminated": lambda ids, n: (ids + 1 == starts[n + 1]) & (episodes["terminated"][n] > 0),
            "truncated": lambda ids, n: (ids + 1 == starts[n + 1]) & (episodes["truncated"][n] > 0),
            "first": lambda ids, n: ids == starts[n],
        }
        dtype = record_dtype([()], header.config.reward_shape)

        def records(ids: np.ndarray) -> np.ndarray:
            found, numbers = np.zeros(ids.shape, dtype), episodes_of(index, ids)
            for name, find in fields.items():
                found[name] = find(ids, numbers)
            return found

        def field(name: str, ids: np.ndarray) -> Any:
            return fields[name](ids, episodes_of(index, ids))

        def action(place: int, ids: np.ndarray) -> np.ndarray:
            return index.column(place, entries_of(index, ids) + 1)

        places = range(len(header.config.observations.leaves), len(header.leaves) - 1)
        tables: Any = Table(index, "info", 0), Table(index, "info", 1), Table(index, "extras", 1)
        vars(self).update(
            record=Column(records),
            field={name: Column(functools.partial(field, name)) for name in fields},
            actions=[Column(functools.partial(action, place)) for place in places],
            sparse=Tables(*tables),
        )

    def link(self) -> None:
        """They always are up to date."""


class DiskStore:
    """The episodes that are `chosen`, by a mask, keep the ids that they have among all."""

    split = ()

    def __init__(self, index: Index, chosen: np.ndarray) -> None:
        config = index.header.config
        self.index, self.chosen, self.numbers = index, chosen, chosen.nonzero()[0]
        self.observations, self.actions = config.observations, config.actions
        self.team, self.rows = is_team(config.observations, config.reward_shape), DiskRows(index, chosen)
        places = range(len(self.observations.leaves))
        self.pools = [Pool([(place, Column(functools.partial(index.column, place))) for place in places])]
        episodes = index.episodes
        self.whole = (
            chosen & (episodes["terminated"] | episodes["truncated"] > 0) & (episodes["previous"] != MID_EPISODE)
        ).nonzero()[0]
        self._before = np.append(0, episodes["length"][self.numbers].cumsum())
        self.size, self.nbytes = int(self._before[-1]), episodes.nbytes + index.pieces.nbytes

    def new_streams(self) -> None:
        """Nothing is written through a store on disk."""

    def nth(self, places: Any) -> np.ndarray:
        """`ids()[places]`."""
        among = self._before.searchsorted(places, "right") - 1
        return np.asarray(self.index.starts[self.numbers[among]] + places - self._before[among])

    def ids_of(self, number: int) -> np.ndarray:
        return np.arange(*self.index.starts[number : number + 2].tolist(), dtype=np.int64)
