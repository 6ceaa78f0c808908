"""Drawing from several buffers or datasets at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any, cast

import numpy as np

from vecenv.arguments import integer, number
from vecenv.buffers.batch import Batch, Timesteps
from vecenv.buffers.columns.flat import flatten_for, nest, sliced
from vecenv.buffers.columns.values import id_array
from vecenv.buffers.reader import Replay
from vecenv.buffers.sampling.prefetch import Batches
from vecenv.buffers.sampling.priorities import checked_priorities
from vecenv.data.layout import Layout, path_name
from vecenv.system.interrupts import new_lock

_SOURCE_BITS = 56  # a mix's id is `(source + 1) << _SOURCE_BITS | id`, which no buffer takes for one of its own
_MOST_SOURCES = 126


class Mix(Batches):
    """Draws in which each of `sources`, a buffer or a dataset, has its share of the rows. Shares default to equal.

    A batch has its sources' rows in their order, and `batch.source` says whose each is. Where a share is no whole
    number of rows, the remainder counts towards the next draw. Ids are the mix's own, and weights each source's.
    """

    def __init__(self, sources: Iterable[Replay], shares: Iterable[float] | None = None) -> None:
        self.sources: tuple[Any, ...] = tuple(sources) if isinstance(sources, Iterable) else ()
        if not 0 < len(self.sources) <= _MOST_SOURCES or not all(isinstance(each, Replay) for each in self.sources):
            raise TypeError(
                f"sources must be a list of 1 to {_MOST_SOURCES} replay buffers or datasets, got {sources!r}"
            )
        for index, source in enumerate(self.sources):
            if (own := _form(source)) != (first := _form(self.sources[0])):
                raise ValueError(f"sources must have rows of one form, but source 0 has {first} and {index} has {own}")
        self._lock = new_lock()
        self.shares = [1.0] * len(self.sources) if shares is None else shares

    @property
    def shares(self) -> Any:
        """Each source's part of a draw, scaled to a sum of 1. It can be set at any time."""
        return tuple(self._shares.tolist())

    @shares.setter
    def shares(self, given: Any) -> None:
        listed = isinstance(given, Iterable) and not isinstance(given, (Mapping, Set))
        shares = np.array([number("a share", each, 0, 1e300) for each in given] if listed else [])
        if len(shares) != len(self.sources) or not shares.any():
            raise ValueError(
                f"shares must list a number for each of {len(self.sources)} sources, not all 0, got {given!r}"
            )
        with self._lock:
            self._shares, self._owed = shares / shares.sum(), np.zeros(len(shares))

    @property
    def spends_rows(self) -> bool:
        return any(source.spends_rows for source in self.sources)

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=new_lock())

    def sample(self, batch_size: int, **options: Any) -> Batch:
        """Each source's `sample`, joined."""
        return cast(Batch, self._draw("sample", batch_size, options))

    def sample_sequences(self, batch_size: int, length: int, **options: Any) -> Batch:
        """Each source's `sample_sequences`, joined."""
        return cast(Batch, self._draw("sample_sequences", batch_size, options | {"length": length}))

    def sample_timesteps(self, batch_size: int, length: int, **options: Any) -> Timesteps:
        """Each source's `sample_timesteps`, joined."""
        return cast(Timesteps, self._draw("sample_timesteps", batch_size, options | {"length": length}))

    def can_sample(self, batch_size: int = 1, **options: Any) -> bool:
        """Whether every source can give its share now."""
        counts, _ = self._counts(batch_size)
        return all(self.sources[index].can_sample(count, **options) for index, count in counts.items())

    def get(self, ids: Any, **options: Any) -> Batch:
        """The transitions that start at these ids of the mix's, in this order."""
        (owners, ids), options = self._split(id_array(ids)), _for_sources(options)
        parts = {i: self.sources[i].get(ids[owners == i], **options) for i in np.unique(owners).tolist() or [0]}
        return cast(Batch, _joined(parts)[owners.argsort(kind="stable").argsort()])

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Give each row's priority to its own buffer. Rows of a source that has no priorities are skipped."""
        owners, ids = self._split(id_array(ids))
        ranked = {index: each for index, each in enumerate(self.sources) if getattr(each, "sampler", None) is not None}
        for sampler, capacity in [(each.sampler, each.capacity) for each in ranked.values()] or [(None, 1)]:
            values = checked_priorities("priorities", priorities, len(ids), sampler, capacity)
        for index, source in ranked.items():
            source.update_priorities(ids[owners == index], values[owners == index])

    def update_extras(self, ids: Any, extras: dict[Any, Any]) -> None:
        """As a `ReplayBuffer`'s. Rows of a dataset, which never change, are skipped."""
        ids, flat = flatten_for("extras", extras, ids)
        (owners, ids), flat = self._split(ids[ids != -1]), sliced(flat, ids != -1)
        for index, source in enumerate(self.sources):
            if hasattr(source, "update_extras"):
                source.update_extras(ids[owners == index], nest(sliced(flat, owners == index)))

    def refund(self, batch: Any, length: int) -> None:
        for index, source in enumerate(self.sources):
            source.refund(batch[batch.source == index], length)

    def _counts(self, batch_size: int) -> tuple[dict[int, int], np.ndarray]:
        """The rows that each source with a part in the next draw gives, and what that adds to those it is owed."""
        batch_size = integer("batch_size", batch_size, 1, 2**48)
        with self._lock:
            due = np.round(self._shares * batch_size, 9)
            counts = due.astype(np.int64)
            claims = np.where(due > counts, self._owed + due - counts, -np.inf)
        counts[(-claims).argsort(kind="stable")[: batch_size - counts.sum()]] += 1
        return {index: count for index, count in enumerate(counts.tolist()) if count}, due - counts

    def _draw(self, method: str, batch_size: int, options: dict[str, Any]) -> Any:
        (counts, owed), options = self._counts(batch_size), _for_sources(options)
        parts: dict[int, Any] = {}
        try:
            for index, count in counts.items():
                parts[index] = getattr(self.sources[index], method)(count, **options)
        except BaseException:
            for index, part in parts.items():
                self.sources[index].refund(part, options.get("length", 1))
            raise
        with self._lock:
            self._owed += owed
        return _joined(parts)

    def _split(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each id's source, and its id there."""
        owners = (ids >> _SOURCE_BITS) - 1
        if (foreign := (owners < 0) | (owners >= len(self.sources))).any():
            raise IndexError(f"id {ids[foreign][0]} is not of this Mix; give it the int64 ids of its own batches")
        return owners, ids & (1 << _SOURCE_BITS) - 1


def _for_sources(options: dict[str, Any]) -> dict[str, Any]:
    """Every batch has its `source`, so `fields` may name that too."""
    if isinstance(fields := options.get("fields"), (list, tuple, set)) and "source" in fields:
        return options | {"fields": [name for name in fields if name != "source"] or ["id"]}
    return options


def _joined(parts: dict[int, Any]) -> Any:
    for index, part in parts.items():
        part.source, part.origins = np.full(len(part), index, np.int64), None
        for ids in (part.id, part.step_id):
            if ids is not None:
                ids[ids >= 0] |= (index + 1) << _SOURCE_BITS
    return type(part).concatenate(parts.values())


def _form(source: Replay) -> dict[str, Any]:
    spaces = {"obs": source.observation_space, "action": source.action_space}
    leaves = {(name, *leaf.path): leaf for name, space in spaces.items() for leaf in Layout(space).leaves}
    form = {path_name(path): (leaf.shape, str(leaf.dtype)) for path, leaf in leaves.items()}
    return form | {"reward": source.reward_space.shape}
