"""From batches of results to transitions: which rows are real steps, and where episodes start and end."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.collection import autoreset
from vecenv.collection.envs import Info, OwnEnvs
from vecenv.collection.memory import Memory
from vecenv.collection.policies import Decision, take_rows
from vecenv.collection.recorder import Recorder
from vecenv.collection.stats import Tally
from vecenv.data import infos
from vecenv.data.packing import snapshot
from vecenv.envs.results import Kind

Decided = tuple[np.ndarray | None, Decision]  # rows of a batch (None for all) that took a real step, and its decision


class Ready(NamedTuple):
    """Envs that wait for an action, with what they last returned."""

    ids: np.ndarray
    obs: Any
    info: Info
    ended: np.ndarray | None = None  # masks the rows whose episode is over and whose reset is to come, if there are any


class Transitions:
    """Counts steps in the tally and queues them in the recorder. It calls neither the policy nor an env's step."""

    def __init__(self, envs: OwnEnvs, memory: Memory | None) -> None:
        self._envs, self._memory, self._kinds = envs, memory, envs.traits.kinds
        self._same_step = envs.traits.mode is AutoresetMode.SAME_STEP
        self.tally = Tally(envs.num_envs)
        self.recorder = Recorder(None, envs.observations, envs.num_envs, self.tally.count)

    def use(self, buffer: Any) -> None:
        recorder, old = Recorder(buffer, self._envs.observations, self._envs.num_envs, self.tally.count), self.recorder
        self.recorder = recorder
        old.leave()

    def after_reset(self, obs: Any, info: Info) -> Ready:
        everyone = self.tally.everyone
        self.recorder.cut()
        self.tally.abandon(everyone)
        self._note_restarts(everyone)
        return Ready(everyone, obs, info)

    def reset_ended(self, ready: Ready, with_info: bool) -> Ready:
        """Under DISABLED. The info is left empty unless it is stored or asked for."""
        ids, obs, info, ended = ready
        rows = np.flatnonzero(ended)  # type: ignore[arg-type]
        if not self._envs.traits.bare:
            obs = snapshot(obs)
        fresh, fresh_info = self._envs.reset_some(ids[rows])
        self._note_restarts(ids[rows])
        mixed: Info = {}
        if with_info or self.recorder.stores_info:
            new = {row: infos.row(fresh_info, n) for n, row in enumerate(rows.tolist())}
            mixed = autoreset.patched_info(info, len(ids), new)
        return Ready(ids, autoreset.patched(self._envs.observations, obs, rows, fresh), mixed)

    def start_segments(self, ready: Ready, live: np.ndarray | None) -> None:
        """Give the writer the observations that it does not have, before the policy can modify them."""
        ids, unstarted = ready.ids, self.recorder.unstarted
        listed = ids.tolist()
        rows = [row for row in (range(len(ids)) if live is None else live.tolist()) if listed[row] in unstarted]
        if not rows:
            return
        some = np.array(rows)
        if (wanted := self.tally.wanted(ids[some])) is not None and not len(some := some[wanted]):
            return
        self.recorder.start(ids, some, ready.obs, ready.info, self.tally.first(ids[some]))

    def absorb(self, ids: np.ndarray, result: tuple[Any, ...], decided: list[Decided]) -> Ready:
        obs, reward, terminated, truncated, info = step = result
        done = terminated | truncated
        finished = done.nonzero()[0]
        if len(finished):
            last_info: Any = functools.partial(infos.row, info)
            if self._same_step:
                next_obs, next_info, last_info, info = self._split_final(obs, info, finished, len(ids))
                step = next_obs, reward, terminated, truncated, next_info
        lost = self._note_restarts(ids) if self._kinds else None
        envs = self._envs
        if envs.were_reset is not None:
            lost = envs.were_reset
            self.recorder.cut(ids[lost])
        if self._memory is not None:
            self._memory.keep_rewards(ids, reward)
        earned = envs.unscaled(ids, reward) if envs.normalised else reward
        for rows, decision in decided:
            if lost is not None:  # these steps were never taken
                rows, decision = self._some(rows, decision, np.flatnonzero(~(lost if rows is None else lost[rows])))
            own = ids if rows is None else ids[rows]
            wanted = self.tally.add_steps(own, earned if rows is None else earned[rows])
            if not self.recorder.stores:
                self.tally.count(len(own if wanted is None else wanted))
                continue
            if wanted is not None:
                (rows, decision), own = self._some(rows, decision, wanted), own[wanted]
            if len(own):
                self.recorder.queue(own, rows, decision, step)
        if not len(finished):
            return Ready(ids, obs, info)
        self.tally.finish(ids, finished, last_info)
        self.recorder.end(ids[finished])
        if envs.may_go_on is not None:
            done = done & ~envs.may_go_on
            return Ready(ids, obs, info, done if done.any() else None)
        return Ready(ids, obs, info, None if self._same_step else done)

    def _some(self, rows: np.ndarray | None, decision: Decision, keep: np.ndarray) -> Decided:
        return keep if rows is None else rows[keep], take_rows(decision, self._envs.actions, keep)

    def _split_final(self, obs: Any, info: Info, finished: np.ndarray, count: int) -> tuple[Any, ...]:
        """Under SAME_STEP: the batch and info that end the steps, a function for last infos, and the resets' info."""
        if (key := autoreset.final_obs_key(info)) is None:
            raise ValueError(f"{self._envs.envs} says that it resets in the same step, but its info has no 'final_obs'")
        rest, last_info = autoreset.split_info(info, key, self._envs.traits.summary_keys)
        next_info: Info = {}
        if self.recorder.stores:
            obs = autoreset.with_final_obs(self._envs.observations, obs, info[key], finished)
        if self.recorder.stores_info:
            next_info = autoreset.patched_info(rest, count, {row: last_info(row) for row in finished.tolist()})
        return obs, next_info, last_info, rest

    def _note_restarts(self, ids: np.ndarray) -> np.ndarray | None:
        """The mask of rows whose env was rebuilt, if any was. Their episodes are lost, not finished."""
        if self._kinds is None or not (lost := self._kinds(ids) == Kind.LOST).any():
            return None
        self.tally.abandon(ids[lost], restarted=True)
        self.recorder.cut(ids[lost])
        return lost
