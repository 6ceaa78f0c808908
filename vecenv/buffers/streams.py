"""Where each env of one source of steps has got to. A source is a writer, or a buffer's own `add` and `extend`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv.buffers.annex import Annex
from vecenv.buffers.memory import extended

_DIRECT = 1 << 14  # env ids below this are their own place in the tables

Places = slice | np.ndarray


class Streams:
    """Tables with a place for each env. The buffer's lock guards them."""

    def __init__(self, stack_shapes: Sequence[tuple[int, ...]]) -> None:
        self.open: set[int] = set()  # env ids with an observation that the next step may start from
        self.heads = [np.zeros((0, *shape), np.int64) for shape in stack_shapes]  # its frames, in each pool
        self.info = Annex(0)  # its info
        self.first = np.zeros(0, bool)  # whether no step has been taken from it since `start`
        self.last = np.zeros(0, np.int64)  # the id of the env's newest row, or -1 after a cut
        self._moved: dict[int, int] | None = None  # env id -> place, once an id was too large to be a place

    def places(self, env_ids: np.ndarray, listed: Sequence[int]) -> Places:
        """Where some known envs are in the tables. `listed` is `env_ids` as a list, or as a range from 0."""
        if self._moved is not None:
            return np.array([self._moved[env_id] for env_id in listed], np.int64)
        return slice(len(listed)) if type(listed) is range else env_ids

    def enrol(self, listed: Sequence[int]) -> None:
        """Give these envs places, if they have none."""
        size, needed = len(self.last), max(listed) + 1
        if self._moved is None and needed > max(size, _DIRECT, len(listed)):
            self._moved = {place: place for place in range(size)}
        if self._moved is not None:
            for env_id in listed:
                self._moved.setdefault(env_id, len(self._moved))
            needed = len(self._moved)
        if needed > size:
            grown = max(needed, 2 * size)
            tables: dict[str, Any] = {
                "heads": [extended(head, grown) for head in self.heads],
                "info": self.info.moved(grown, np.arange(size), np.arange(size)),
                "first": extended(self.first, grown),
                "last": np.concatenate([self.last, np.full(grown - size, -1)]),
            }
            vars(self).update(tables)  # in one call, which an interrupt cannot split

    def cut(self, listed: Sequence[int] | None = None) -> None:
        """End these envs' segments (None: all), so that nothing links their next rows to their last."""
        if listed is None:
            self.open.clear()
            self.last[:] = -1
        elif listed:
            self.open.difference_update(listed)
            self.enrol(listed)
            self.last[self.places(np.array(listed, np.int64), listed)] = -1

    def pinned(self, pool: int) -> np.ndarray:
        listed = list(self.open)
        return self.heads[pool][self.places(np.array(listed, np.int64), listed)]
