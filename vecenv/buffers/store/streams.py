"""Where each env of one source of steps has got to. A source is a writer, a sender of chunks, or `add`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv.buffers.columns.memory import assign_together, extended
from vecenv.buffers.store.rows import opaque
from vecenv.buffers.store.sparse import SparseColumns

_DIRECT = 1 << 14  # env ids below this are their own place in the tables

Places = slice | np.ndarray


class Steady(NamedTuple):
    """Envs 0 to n - 1, all in mid-episode, with views of their drafts: stepping them again needs no look-up."""

    listed: Sequence[int]
    raw: np.ndarray
    obs: np.ndarray
    previous: np.ndarray


class Streams:
    """Tables with a place for each env. The buffer's lock guards them.

    An env's *draft* is the record of its next row, as far as that is known: `env_id`, `version`, `first`, the frames
    of its `obs`, and `previous`, which is the env's newest row, or negative after a cut. So a step copies one record.
    """

    def __init__(self, record: np.dtype[Any]) -> None:
        self.open = np.zeros(0, bool)  # the places with an observation that the next step may start from
        self.steady: Steady | None = None  # set by `FastAppend`; dropped by anything else that changes a stream
        self.version = 0  # that of every draft
        self.info = SparseColumns(0)  # goes with each draft's obs
        self.drafts = np.zeros(0, record)
        self.raw, self.field = _views(self.drafts)
        self._moved: dict[int, int] | None = None  # env id -> place, once an id was too large to be a place

    def places(self, env_ids: np.ndarray, listed: Sequence[int]) -> Places:
        """Where some known envs are in the tables. `listed` is `env_ids` as a list, or as a range from 0."""
        if self._moved is not None:
            return np.array([self._moved[env_id] for env_id in listed], np.int64)
        return slice(len(listed)) if type(listed) is range else env_ids

    def all_open(self, env_ids: np.ndarray, listed: Sequence[int]) -> bool:
        try:
            return np.count_nonzero(self.open[self.places(env_ids, listed)]) == len(listed)
        except LookupError:  # an env that has no place
            return False

    def open_ids(self) -> list[int]:
        """In ascending order."""
        if self._moved is None:
            return np.flatnonzero(self.open).tolist()
        return sorted(env_id for env_id, place in self._moved.items() if place < len(self.open) and self.open[place])

    def enrol(self, listed: Sequence[int]) -> None:
        """Give these envs places, if they have none."""
        size, needed = len(self.drafts), max(listed) + 1
        if self._moved is None and needed > max(size, _DIRECT, len(listed)):
            self._moved = {place: place for place in range(size)}
        if self._moved is not None:
            for env_id in listed:
                self._moved.setdefault(env_id, len(self._moved))
            needed = len(self._moved)
        if needed > size:
            drafts, kept = extended(self.drafts, max(needed, 2 * size)), np.arange(size)
            raw, field = _views(drafts)
            field["previous"][size:], field["version"][size:] = -1, self.version
            info = self.info.moved(len(drafts), kept, kept)
            assign_together(self, open=extended(self.open, len(drafts)), drafts=drafts, raw=raw, field=field, info=info)

    def advance(self, places: Places, ids: np.ndarray, ended: np.ndarray | None) -> None:
        """Note that some open streams have written the rows `ids`, and that those of the mask `ended` are closed."""
        self.steady = None
        self.field["previous"][places] = ids
        self.field["first"][places] = False
        if ended is not None:
            self.open[places] = ~ended

    def stamp(self, version: int) -> None:
        self.field["version"][:] = version
        self.version = version

    def cut(self, listed: Sequence[int] | None = None) -> None:
        """End these envs' segments (None: all), so that nothing links their next rows to their last."""
        self.steady = None
        # No call parts closing a stream from unlinking it, and so no interrupt does.
        if listed is None:
            self.open[:] = False
            self.field["previous"][:] = -1
        elif listed:
            self.enrol(listed)
            places = self.places(np.array(listed, np.int64), listed)
            self.open[places] = False
            self.field["previous"][places] = -1

    def links(self, listed: Sequence[int]) -> np.ndarray:
        """The row that each of these envs' next goes on from, or a negative number."""
        places = self.reach(listed)  # first, since it may replace the tables
        return self.field["previous"][places]

    def reach(self, listed: Sequence[int]) -> np.ndarray:
        """The places of any envs, for a caller that may change their drafts."""
        self.steady = None
        if len(listed):
            self.enrol(listed)
        return np.asarray(self.places(np.array(listed, np.int64), list(listed)))

    def pinned(self, field: str) -> np.ndarray:
        """The frames of one pool that open streams will start from."""
        return self.field[field][self.open]  # type: ignore[no-any-return]


def _views(drafts: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    return opaque(drafts), {name: drafts[name] for name in drafts.dtype.names or ()}
