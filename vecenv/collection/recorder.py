"""The collector's side of one buffer: which envs have an open segment, and the steps that are still to be stored."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv.buffers.store.rows import MID_EPISODE
from vecenv.buffers.writer import NotStarted, Writer, link_streams, saved_streams
from vecenv.collection.policies import Decision
from vecenv.data import infos
from vecenv.data.layout import Layout
from vecenv.data.packing import snapshot
from vecenv.errors import RateLimited


class Recorder:
    def __init__(self, buffer: Any, observations: Layout, num_envs: int, count: Callable[[int], None]) -> None:
        """`count` is told of the steps that are stored."""
        self.buffer, self._count = buffer, count
        self.storing = False  # for other threads: it may be waiting for a limiter
        self._writer: Any = None if buffer is None else buffer.writer()
        self.stores, self.stores_info = buffer is not None, buffer is not None and bool(buffer.info_keys)
        self._observations = observations
        self._all = frozenset(range(num_envs) if self.stores else ())
        self.unstarted = set(self._all)  # envs whose current observation the writer does not have. Others only read it
        self._unstored: deque[tuple[Any, ...]] = deque()  # the arguments of appends
        self._lost: list[int] = []  # envs to cut once those are stored, as a load did not bring them back
        self._loaded: dict[str, Any] | None = None  # streams that `reopen` has yet to take up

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

    @property
    def holds_steps(self) -> bool:
        return bool(self._unstored)

    def flush(self) -> None:
        """Store what is queued. After `RateLimited` the rest stays queued; after any other error, `drop` it."""
        while self._unstored:
            ids, info, extras, *step = entry = self._unstored.popleft()  # first: an interrupt must not double it
            try:
                self.storing = True
                self._writer.append(*step, env_ids=ids, next_info=info, extras=extras)
            except RateLimited:
                self._unstored.appendleft(entry)
                raise
            except NotStarted:
                if self._started().issuperset(ids.tolist()):  # it is another writer's, behind `on_evict`
                    raise
                self.cut(ids)  # the step goes the way of the contents that it went on from
            finally:
                self.storing = False
            self._count(len(ids))

    def keep(self) -> None:
        """Copy what is queued: the policy and the envs may reuse their arrays before it is stored."""
        self._unstored = deque(map(snapshot, self._unstored))

    def drop(self) -> None:
        self._unstored.clear()

    def resume(self) -> None:
        """Store what is left from the last call, and notice a `load_state_dict` since, which cuts every segment."""
        if self._unstored and not self._started().issuperset(self._unstored[0][0].tolist()):
            self.drop()
        self.flush()
        if self._lost:
            self.cut(np.array(self._lost))
            self._lost = []
        self.unstarted |= self._all - self._started()

    def finish(self) -> None:
        if hasattr(self._writer, "flush"):  # chunks on their way elsewhere, or rows that `on_evict` has refused
            self._writer.flush()

    def leave(self) -> None:
        """Another buffer takes over. Only a closed one can have left steps in hand."""
        if count := sum(len(entry[0]) for entry in self._unstored):
            warnings.warn(f"the closed buffer being replaced did not take the last {count} steps", stacklevel=6)

    # Saving and loading

    def links(self) -> np.ndarray:
        """Of a buffer in this process: the row that each env's next goes on from, or a negative number."""
        return saved_streams(self._writer, len(self._all), False)["previous"]  # type: ignore[no-any-return]

    def saved(self) -> dict[str, Any]:
        saved = {"in_hand": list(self._unstored), "unstarted": sorted(self.unstarted), "lost": self._lost}
        if isinstance(self._writer, Writer):
            saved["streams"] = saved_streams(self._writer, len(self._all), with_obs=bool(self._unstored))
        return saved

    def load(self, saved: dict[str, Any], exact: np.ndarray, linked: bool) -> list[str]:
        """Returns any warning. `reopen` must follow. Unless `linked`, the rows in the buffer are of another run."""
        self.drop()
        self.cut()
        self._lost, self._loaded, in_hand = [], None, saved["in_hand"]
        if "streams" not in saved or not isinstance(self._writer, Writer):
            count = sum(len(entry[0]) for entry in in_hand)
            return [f"{count} steps that a limiter had held back cannot be stored in this buffer"] * bool(count)
        streams, lost = saved["streams"], sorted({*saved["lost"], *np.flatnonzero(~exact).tolist()})
        self._loaded = streams | {"linked": linked}
        if in_hand and "obs" in streams:
            self._open(streams["open"], streams["obs"], streams["info"])
            self._unstored, self._lost, self.unstarted = deque(in_hand), lost, set(saved["unstarted"])
        else:
            streams["previous"][lost] = -1
        return []

    def reopen(self, obs: Any, info: dict[str, Any]) -> None:
        """Open the loaded segments that no step in hand has. The arguments have a row for every env."""
        if (streams := self._loaded) is not None:
            kept = (streams["previous"][streams["open"]] >= 0) & ~streams["first"]
            ids, streams["first"] = streams["open"][kept], streams["first"][kept]
            self._open(ids, self._observations.take(obs, ids), infos.take(info, ids))

    def _open(self, ids: np.ndarray, obs: Any, info: dict[str, Any]) -> None:
        streams: Any = self._loaded
        self._loaded, midway = None, ~streams["first"] | (streams["previous"][ids] == MID_EPISODE)
        if len(ids):
            self._writer.start(obs, env_ids=ids, info=info if self.stores_info else None, mid_episode=midway)
            self.unstarted.difference_update(ids.tolist())
        if streams["linked"]:
            link_streams(self._writer, streams["previous"], ids[~streams["first"]])

    def _started(self) -> frozenset[int]:
        started = getattr(self._writer, "started", None)  # one that sends chunks elsewhere is cut only by us
        return self._all if started is None else started()  # type: ignore[no-any-return]
