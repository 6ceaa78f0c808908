"""The collector's side of one buffer: which envs have an open segment, and the steps that are still to be stored."""

from __future__ import annotations

import warnings
from collections import deque
from typing import Any

import numpy as np

from vecenv import infos
from vecenv.buffers.writer import NotStarted
from vecenv.collection.policies import Decision
from vecenv.errors import RateLimited
from vecenv.layout import Layout
from vecenv.packing import snapshot


class Recorder:
    def __init__(self, buffer: Any, observations: Layout, num_envs: int) -> None:
        self.buffer = buffer
        self._writer: Any = None if buffer is None else buffer.writer()
        self.stores, self.stores_info = buffer is not None, buffer is not None and bool(buffer.info_keys)
        self._observations = observations
        self._all = frozenset(range(num_envs) if self.stores else ())
        self.unstarted = set(self._all)  # envs whose current observation the writer does not have. Others only read it
        self._unstored: deque[tuple[Any, ...]] = deque()  # the arguments of appends

    def start(self, ids: np.ndarray, rows: np.ndarray, obs: Any, info: dict[str, Any], first: np.ndarray) -> None:
        """Open segments for these rows of a batch. `first` says which of them start an episode."""
        some = obs if len(rows) == len(ids) else self._observations.take(obs, rows)
        own, kept = ids[rows], infos.take(info, rows) if self.stores_info else None
        self._writer.start(some, env_ids=own, info=kept, mid_episode=None if first.all() else ~first)
        self.unstarted.difference_update(own.tolist())

    def queue(self, ids: np.ndarray, rows: np.ndarray | None, decision: Decision, step: tuple[Any, ...]) -> None:
        """Have the next `flush` append some rows (None for all) of a batch's results, as the steps of envs `ids`."""
        obs, reward, terminated, truncated, info = step
        if not self.stores_info:
            info = None
        if rows is not None:
            obs, info = self._observations.take(obs, rows), info and infos.take(info, rows)
            reward, terminated, truncated = reward[rows], terminated[rows], truncated[rows]
        self._unstored.append((ids, info, decision.extras, decision.action, reward, obs, terminated, truncated))

    def end(self, ids: np.ndarray) -> None:
        """The steps just queued end these envs' episodes."""
        if self.stores:
            self.unstarted.update(ids.tolist())

    def cut(self, ids: np.ndarray | None = None) -> None:
        if self.stores:
            self.unstarted.update(self._all if ids is None else ids.tolist())
            self._writer.cut(ids)

    def flush(self) -> None:
        """Store what is queued. After `RateLimited` the rest stays queued; after any other error, `drop` it."""
        while self._unstored:
            ids, info, extras, *step = entry = self._unstored.popleft()  # first: an interrupt must not double it
            try:
                self._writer.append(*step, env_ids=ids, next_info=info, extras=extras)
            except RateLimited:
                self._unstored.appendleft(entry)
                raise
            except NotStarted:
                if self._started().issuperset(ids.tolist()):  # it is another writer's, behind `on_evict`
                    raise
                self.cut(ids)  # the step goes the way of the contents that it went on from

    def keep(self) -> None:
        """Copy what is queued: the policy and the envs may reuse their arrays before it is stored."""
        self._unstored = deque(map(snapshot, self._unstored))

    def drop(self) -> None:
        self._unstored.clear()

    def resume(self) -> None:
        """Store what is left from the last call, and notice a `load_state_dict` since, which cuts every segment."""
        self.flush()
        self.unstarted |= self._all - self._started()

    def finish(self) -> None:
        if hasattr(self._writer, "flush"):  # chunks on their way elsewhere, or rows that `on_evict` has refused
            self._writer.flush()

    def leave(self) -> None:
        """Before another buffer takes over, offer this one the steps that it refused."""
        try:
            self.flush()
        except RateLimited as error:
            count = sum(len(entry[0]) for entry in self._unstored)
            warnings.warn(f"the buffer being replaced did not take the last {count} steps: {error}", stacklevel=6)

    def _started(self) -> frozenset[int]:
        started = getattr(self._writer, "started", None)  # one that sends chunks elsewhere is cut only by us
        return self._all if started is None else started()  # type: ignore[no-any-return]
