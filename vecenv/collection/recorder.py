"""The collector's side of one buffer: which envs have an open segment, and the steps that are still to be stored."""

from __future__ import annotations

import warnings
from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from vecenv.buffers.limits.waits import seconds_waited
from vecenv.buffers.store.rounds import Rounds
from vecenv.buffers.store.rows import MID_EPISODE
from vecenv.buffers.writer import NotStarted, Writer, append_rounds, link_streams, saved_streams, takes_rounds
from vecenv.collection.finished import Finished, row_finder
from vecenv.collection.tally import Tally
from vecenv.data import infos
from vecenv.data.layout import Layout
from vecenv.data.packing import snapshot
from vecenv.errors import RateLimited


class Steps(NamedTuple):
    """The arguments of one append, and the episodes that it ends. States hold them in this order."""

    ids: np.ndarray
    next_info: Any
    extras: Any
    action: Any
    reward: np.ndarray
    next_obs: Any
    terminated: np.ndarray
    truncated: np.ndarray
    priority: np.ndarray | None = None
    finished: Any = None
    last: Any = None  # the rows of those episodes' last steps


class Recorder:
    """Steps and episodes are counted when they are stored."""

    def __init__(self, buffer: Any, observations: Layout, tally: Tally) -> None:
        self.buffer, self._observations, self._tally = buffer, observations, tally
        self.storing = False  # for other threads: it may be waiting for a limiter
        self._writer: Any = None if buffer is None else buffer.writer()
        self.stores, self.stores_info = buffer is not None, buffer is not None and bool(buffer.info_keys)
        self._describes, self._find_rows = hasattr(self._writer, "describe"), row_finder(buffer)
        self.unstarted = np.ones(len(tally.everyone), bool)  # the envs whose observation the writer does not have
        self._unstored: deque[Steps] = deque()
        self.queue = self._unstored.append  # for the next `flush`
        self._lost: list[int] = []  # envs to cut once those are stored, as a load did not bring them back
        self._loaded: dict[str, Any] | None = None  # streams that `reopen` has yet to take up

    def start(self, ids: np.ndarray, rows: np.ndarray, obs: Any, info: dict[str, Any]) -> None:
        """Open segments for these rows of a batch."""
        began, own = perf_counter(), ids[rows]
        some = obs if len(rows) == len(ids) else self._observations.take(obs, rows)
        first, kept = self._tally.first(own), infos.take(info, rows) if self.stores_info else None
        midway = None if np.count_nonzero(first) == len(own) else ~first
        self._writer.start(some, env_ids=own, info=kept, mid_episode=midway)
        self.unstarted[own] = False
        self._tally.totals.seconds_in["buffer"] += perf_counter() - began

    def cut(self, ids: np.ndarray | None = None) -> None:
        self.unstarted[... if ids is None else ids] = True
        if self.stores:
            self._writer.cut(ids)

    def count(self, steps: int, finished: Finished | None) -> None:
        self._tally.totals.add_steps(steps)
        if finished is not None:
            self._tally.totals.add_episodes(finished)

    @property
    def holds_steps(self) -> bool:
        return bool(self._unstored)

    def flush(self) -> None:
        """Store what is queued. After `RateLimited` the rest stays queued; after any other error, `drop` it."""
        while self._unstored:
            steps, began = self._unstored.popleft(), perf_counter()  # first: an interrupt must not double them
            before = seconds_waited()
            try:
                self.storing = True
                self._append(steps)
            except RateLimited:
                self._unstored.appendleft(steps)
                raise
            except NotStarted:
                if self._started()[steps.ids].all():  # it is another writer's, behind `on_evict`
                    raise
                self.cut(steps.ids)  # the step goes the way of the contents that it went on from
            finally:
                self.storing = False
                seconds_in, waited = self._tally.totals.seconds_in, seconds_waited() - before
                seconds_in["buffer"] += perf_counter() - began - waited
                seconds_in["limiter"] += waited
            self.count(len(steps.ids), steps.finished)

    def _append(self, steps: Steps) -> None:
        ids, info, extras, action, reward, obs, terminated, truncated, priority, finished, last = steps
        if finished is not None and self._describes:
            self._describe(ids[last], finished)
        more = {} if priority is None else {"priority": priority}
        envs = None if ids is self._tally.everyone else ids
        stored = self._writer.append(
            action, reward, obs, terminated, truncated, env_ids=envs, next_info=info, extras=extras, **more
        )
        if finished is not None and self._find_rows is not None:
            finished.link(stored[last], self._find_rows)

    def _describe(self, ids: np.ndarray, finished: Finished) -> None:
        """A dataset keeps each episode's record."""
        columns = ids.tolist(), finished.origin, finished.final_infos(), finished.total_reward.tolist()
        for i, origin, final_info, total in zip(*columns, strict=True):
            known = {name: origin and origin.get(name) for name in ("seed", "options", "index")}
            self._writer.describe(i, final_info=final_info, total_reward=total, **known)

    def takes_rounds(self) -> bool:
        if self._tally.reward_shape:
            return False
        return not self.stores or (isinstance(self._writer, Writer) and takes_rounds(self._writer))

    def version(self) -> int:
        """Where it `takes_rounds`."""
        return self.buffer.core.store.rows.version if self.stores else 0

    def store_rounds(self, rounds: Rounds, version: int, finished: Finished, ends: np.ndarray) -> None:
        """`ends` are the flat places of the `finished` episodes' last steps."""
        began, steps = perf_counter(), int(np.count_nonzero(rounds.real))
        if self.stores:
            try:
                finished.link(append_rounds(self._writer, rounds, version).ravel()[ends], self._find_rows)
                self.unstarted = rounds.terminated[-1] | rounds.truncated[-1]
            except NotStarted:  # a load has replaced the contents that they went on from
                self.cut()
                steps = 0
            self._tally.totals.seconds_in["buffer"] += perf_counter() - began
        self.count(steps, finished)

    def keep(self) -> None:
        """Copy what is queued: the policy and the envs may reuse their arrays before it is stored."""
        for place, steps in enumerate(list(self._unstored)):
            self._unstored[place] = Steps(*snapshot(steps[:-2]))._replace(finished=steps.finished, last=steps.last)

    def drop(self) -> None:
        """Their episodes were played all the same."""
        while self._unstored:
            self.count(0, self._unstored.popleft().finished)

    def resume(self) -> None:
        """Store what is left from the last call, and notice a `load_state_dict` since, which cuts every segment."""
        if self._unstored and not self._started()[self._unstored[0].ids].all():
            self.drop()
        self._find_rows = row_finder(self.buffer)
        self.flush()
        if self._lost:
            self.cut(np.array(self._lost))
            self._lost = []
        self.unstarted |= ~self._started()

    def finish(self) -> None:
        if hasattr(self._writer, "flush"):  # chunks on their way elsewhere, or rows that `on_evict` has refused
            self._writer.flush()

    def leave(self) -> None:
        """Another buffer takes over. Only a closed one can have left steps in hand."""
        count = sum(len(steps.ids) for steps in self._unstored)
        self.drop()
        if count:
            warnings.warn(f"the closed buffer being replaced did not take the last {count} steps", stacklevel=5)

    # Saving and loading

    def links(self) -> np.ndarray:
        """The row that each env's next goes on from, or a negative number."""
        if not isinstance(self._writer, Writer):
            return np.full(len(self.unstarted), -1, np.int64)
        return saved_streams(self._writer, len(self.unstarted), False)["previous"]  # type: ignore[no-any-return]

    def saved(self) -> dict[str, Any]:
        in_hand = [(*steps[:-2], steps.finished and steps.finished.saved(), steps.last) for steps in self._unstored]
        saved = {"in_hand": in_hand, "unstarted": np.flatnonzero(self.unstarted).tolist(), "lost": self._lost}
        if isinstance(self._writer, Writer):
            saved["streams"] = saved_streams(self._writer, len(self.unstarted), with_obs=bool(in_hand))
        return saved

    def load(self, saved: dict[str, Any], exact: np.ndarray, linked: bool) -> list[str]:
        """Returns any warning. `reopen` must follow. Unless `linked`, the rows in the buffer are of another run."""
        self.drop()
        self.cut()
        self._lost, self._loaded, in_hand = [], None, [Steps(*steps) for steps in saved["in_hand"]]
        if "streams" not in saved or not isinstance(self._writer, Writer):
            count = sum(len(steps.ids) for steps in in_hand)
            return [f"{count} steps that a limiter had held back cannot be stored in this buffer"] * bool(count)
        streams, lost = saved["streams"], sorted({*saved["lost"], *np.flatnonzero(~exact).tolist()})
        self._loaded = streams | {"linked": linked}
        if in_hand and "obs" in streams:
            self._open(streams["open"], streams["obs"], streams["info"])
            self._unstored += [one._replace(finished=one.finished and Finished.loaded(one.finished)) for one in in_hand]
            self._lost, self.unstarted = lost, np.isin(self._tally.everyone, saved["unstarted"])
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
            self.unstarted[ids] = False
        if streams["linked"]:
            link_streams(self._writer, streams["previous"], ids[~streams["first"]])

    def _started(self) -> np.ndarray:
        """The mask of the envs that the writer can go on from. One that sends chunks elsewhere is cut only by us."""
        if not hasattr(self._writer, "started"):
            return np.ones(len(self.unstarted), bool)
        started = np.zeros(len(self.unstarted), bool)
        started[list(self._writer.started())] = True
        return started
