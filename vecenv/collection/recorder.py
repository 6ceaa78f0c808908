"""The collector's side of a buffer: which envs have an open segment, and the writes that a limiter has held back."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

import numpy as np

from vecenv import infos
from vecenv.collection.policies import Decision
from vecenv.layout import Layout
from vecenv.packing import snapshot


class Recorder:
    def __init__(self, observations: Layout, num_envs: int) -> None:
        self._observations = observations
        self.open = np.zeros(num_envs, bool)  # the writer has the env's current observation
        self.unstored: deque[functools.partial[Any]] = deque()  # each is bound to the writer that it is for
        self.use(None)

    def use(self, buffer: Any) -> None:
        self.writer: Any = None if buffer is None else buffer.writer()
        self.buffer = buffer
        self.stores_info = buffer is not None and bool(buffer.info_keys)
        self.open[:] = False

    def start(self, ids: np.ndarray, rows: np.ndarray, obs: Any, info: dict[str, Any], first: np.ndarray) -> None:
        """Open segments for these rows of a batch. `first` says, by env id, whose episode starts here."""
        some = obs if len(rows) == len(ids) else self._observations.take(obs, rows)
        own, kept = ids[rows], infos.take(info, rows) if self.stores_info else None
        first = first[own]  # not where the buffer was swapped in mid-episode
        self.writer.start(some, env_ids=own, info=kept, mid_episode=None if first.all() else ~first)
        self.open[own] = True

    def queue(self, ids: np.ndarray, rows: np.ndarray | None, decision: Decision, step: tuple[Any, ...]) -> None:
        """Have the next `flush` append some rows (None for all) of a batch's results, as the steps of envs `ids`."""
        if self.writer is None:
            return
        obs, reward, terminated, truncated, info = step
        if rows is not None:
            obs, info = self._observations.take(obs, rows), infos.take(info, rows) if self.stores_info else None
            reward, terminated, truncated = reward[rows], terminated[rows], truncated[rows]
        options = {"env_ids": ids, "next_info": info if self.stores_info else None, "extras": decision.extras}
        self.unstored.append(
            functools.partial(self.writer.append, decision.action, reward, obs, terminated, truncated, **options)
        )

    def flush(self) -> None:
        while self.unstored:
            self.unstored[0]()
            self.unstored.popleft()

    def finish(self) -> None:
        if hasattr(self.writer, "flush"):  # chunks on their way elsewhere, or rows that `on_evict` has refused
            self.writer.flush()

    def after_error(self, keep: bool) -> None:
        """Drop the queue, or keep a copy of it: the policy may be called, and reuse its arrays, before it is stored."""
        held = self.unstored if keep else ()
        self.unstored = deque(functools.partial(w.func, *snapshot(w.args), **snapshot(w.keywords)) for w in held)

    def cut(self, ids: np.ndarray | None = None) -> None:
        self.open[slice(None) if ids is None else ids] = False
        if self.writer is not None:
            self.writer.cut(ids)
