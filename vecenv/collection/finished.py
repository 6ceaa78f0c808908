"""Finished episodes as columns. Their records, last infos and rows are worked out only when they are read."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv.buffers.base import Buffer
from vecenv.data import infos
from vecenv.data.episodes import Episode
from vecenv.data.layout import object_array

# (episodes' last rows, their lengths) -> all their rows
FindRows = Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]


@dataclass(slots=True)
class Ending:
    """What the episodes that ended in one batch share."""

    count: int
    info: dict[str, Any] | list[dict[str, Any]] | None  # of their last steps; None once given up for lack of memory
    find_rows: FindRows | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Ending, (self.count, self.info)

    def infos(self) -> list[dict[str, Any]]:
        if isinstance(self.info, list):
            return self.info
        return [infos.row(self.info, row) if self.info else {} for row in range(self.count)]


@dataclass(slots=True)
class Finished:
    env_id: np.ndarray
    length: np.ndarray
    total_reward: np.ndarray
    terminated: np.ndarray
    origin: np.ndarray  # None after an autoreset; else a dict of the `seed` and `options`, and a job's `index`, `batch`
    last_id: np.ndarray  # of the row of its last step. It means nothing where its ending cannot find rows
    endings: list[Ending]

    def __len__(self) -> int:
        return len(self.env_id)

    @classmethod
    def joined(cls, parts: Sequence[Finished], reward_shape: tuple[int, ...] = ()) -> Finished:
        if len(parts) < 2:
            return parts[0] if parts else cls.loaded([], reward_shape)
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in cls.__slots__[:-1]}
        return cls(**columns, endings=[ending for part in parts for ending in part.endings])

    def link(self, last_ids: np.ndarray, find_rows: FindRows | None) -> None:
        """Their last steps have been stored in these rows."""
        self.last_id = last_ids
        for ending in self.endings:
            ending.find_rows = find_rows

    def job_indexes(self) -> list[int]:
        return [origin["index"] for origin in self.origin if origin and "index" in origin]

    def final_infos(self) -> list[dict[str, Any]]:
        return [info for ending in self.endings for info in ending.infos()]

    def records(self, final_infos: Sequence[dict[str, Any]]) -> list[Episode]:
        totals = self.total_reward.tolist() if self.total_reward.ndim == 1 else self.total_reward.copy()
        columns = self.env_id.tolist(), self.length.tolist(), totals, self.terminated.tolist(), final_infos, self._ids()
        episodes = []
        for place, (origin, *fields) in enumerate(zip(self.origin, *columns, strict=True)):
            known = origin or {}
            episode = Episode(known.get("index", place), known.get("seed"), known.get("options"), *fields)
            episode.batch = known.get("batch")
            if episode.batch is not None and episode.ids is not None and len(episode.ids) == episode.length:
                episode.batch.id = episode.ids
            episodes.append(episode)
        return episodes

    def _ids(self) -> list[np.ndarray | None]:
        ids: list[np.ndarray | None] = []
        for find_rows, endings in itertools.groupby(self.endings, lambda ending: ending.find_rows):
            count = sum(ending.count for ending in endings)
            own = slice(len(ids), len(ids) + count)
            ids += [None] * count if find_rows is None else find_rows(self.last_id[own], self.length[own])
        return ids

    def saved(self) -> list[tuple[Any, ...]]:
        origins = [origin and {"seed": origin["seed"], "options": origin["options"]} for origin in self.origin]
        first = self.total_reward.tolist(), self.length.tolist(), self.final_infos()
        return list(zip(*first, self.env_id.tolist(), self.terminated.tolist(), origins, strict=True))

    @classmethod
    def loaded(cls, saved: Sequence[Sequence[Any]], reward_shape: tuple[int, ...] = ()) -> Finished:
        rows = [one if len(one) > 3 else (*one, -1, False, None) for one in saved]  # 0.2 kept only the first three
        totals, lengths, final_infos, env_ids, terminated, origins = zip(*rows, strict=True) if rows else [()] * 6
        return cls(
            np.array(env_ids, np.int64),
            np.array(lengths, np.int64),
            np.array(totals, np.float64) if rows else np.zeros((0, *reward_shape)),
            np.array(terminated, bool),
            object_array(origins),
            np.full(len(rows), -1, np.int64),
            [Ending(len(rows), list(final_infos))],
        )


def row_finder(buffer: Any) -> FindRows | None:
    """For the rows that are stored from now until the buffer is next loaded. None where they are in other processes."""
    core: Any = getattr(buffer, "core", None)
    if hasattr(core, "ids_of_episode"):
        return lambda last_ids, lengths: [core.ids_of_episode(key) for key in last_ids.tolist()]
    if not isinstance(buffer, Buffer):
        return None
    lock, weak_store = core.lock, weakref.ref(core.store)  # stats that are kept must not keep the rows alive

    def find_rows(last_ids: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        if (store := weak_store()) is None:
            return [np.empty(0, np.int64) for _ in last_ids]
        with lock:
            return _walk_back(store.rows, last_ids, lengths)

    return find_rows


def _walk_back(rows: Any, last_ids: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Each episode's ids, as far back as they are stored in one segment."""
    lengths = np.minimum(lengths, np.maximum(last_ids + 1 - rows.oldest, 0))
    ends = lengths.cumsum()
    flat, starts = np.empty(lengths.sum(), np.int64), ends.copy()
    walking = np.flatnonzero(lengths)
    ids = last_ids[walking]
    while len(walking):
        starts[walking] -= 1
        flat[starts[walking]] = ids
        slots = ids % rows.capacity
        ids = rows.field["previous"][slots]
        more = ~rows.field["first"][slots] & (ids >= rows.oldest) & (ends[walking] - starts[walking] < lengths[walking])
        walking, ids = walking[more], ids[more]
    return [flat[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
