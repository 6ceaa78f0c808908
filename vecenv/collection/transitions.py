"""From batches of results to transitions: which rows are real steps, and where episodes start and end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.collection import autoreset
from vecenv.collection.envs import Info, OwnEnvs
from vecenv.collection.finished import Finished
from vecenv.collection.memory import Memory
from vecenv.collection.plans import Decided, Plans
from vecenv.collection.policies import Decision, take_rows
from vecenv.collection.recorder import Recorder, Steps
from vecenv.collection.tally import Tally
from vecenv.data import infos
from vecenv.data.packing import snapshot
from vecenv.envs.libraries import final_obs_key
from vecenv.envs.results import Kind


class Ready(NamedTuple):
    """Envs that wait for an action, with what they last returned."""

    ids: np.ndarray
    obs: Any
    info: Info
    ended: np.ndarray | None = None  # masks the rows whose episode is over and whose reset is to come, if there are any


class Transitions:
    """Counts steps in the tally and queues them in the recorder. It calls neither the policy nor an env's step."""

    def __init__(self, envs: OwnEnvs, memory: Memory | None, chunk: int | None) -> None:
        self._envs, self._memory, self._chunked = envs, memory, chunk is not None
        self._same_step = envs.traits.mode is AutoresetMode.SAME_STEP
        self.tally = Tally(envs.num_envs, envs.traits.first_env, envs.traits.reward_shape)
        self.plans = Plans(envs.actions, envs.num_envs, chunk or 1)
        self.recorder = Recorder(None, envs.observations, self.tally)
        self.on_finish: Callable[[Finished], None] | None = None

    def use(self, buffer: Any) -> None:
        old, self.recorder = self.recorder, Recorder(buffer, self._envs.observations, self.tally)
        old.leave()

    def abandon(self, ids: np.ndarray) -> None:
        """These envs' episodes will never finish."""
        self.recorder.cut(ids)
        self.tally.clear(ids)
        self.plans.left[ids] = 0

    def count_restarts(self, ids: np.ndarray) -> None:
        """Of envs that have just been reset."""
        if (kinds := self._envs.kinds(ids)) is not None and len(rebuilt := ids[kinds == Kind.LOST]):
            self.tally.totals.restarts += len(rebuilt)
            self.abandon(rebuilt)

    def reset_ended(self, ready: Ready, with_info: bool) -> Ready:
        """Under DISABLED. The info is left empty unless it is stored or asked for."""
        ids, obs, info, ended = ready
        rows = np.flatnonzero(ended)  # type: ignore[arg-type]
        if not self._envs.traits.bare:
            obs = snapshot(obs)
        fresh, fresh_info = self._envs.reset_some(ids[rows])
        self.count_restarts(ids[rows])
        mixed: Info = {}
        if with_info or self.recorder.stores_info:
            new = {row: infos.row(fresh_info, n) for n, row in enumerate(rows.tolist())}
            mixed = autoreset.patched_info(info, len(ids), new)
        return Ready(ids, autoreset.patched(self._envs.observations, obs, rows, fresh), mixed)

    def start_segments(self, ready: Ready) -> None:
        """Give the writer the observations that it does not have, before the policy can modify them."""
        if not self.recorder.stores:
            return
        ids, tally = ready.ids, self.tally
        unstarted = self.recorder.unstarted if ids is tally.everyone else self.recorder.unstarted[ids]
        rows = (unstarted if ready.ended is None else unstarted & ~ready.ended).nonzero()[0]
        if len(rows) and (wanted := tally.wanted(ids[rows])) is not None:
            rows = rows[wanted]
        if len(rows):
            self.recorder.start(ids, rows, ready.obs, ready.info)

    def absorb(
        self, ids: np.ndarray, result: tuple[Any, ...], decided: list[Decided], idle: np.ndarray | None
    ) -> Ready:
        """Take in one result of each of these envs. `idle` masks those that nothing was decided for, if any."""
        envs, tally, (obs, reward, terminated, truncated, info) = self._envs, self.tally, result
        if (kinds := envs.kinds(ids)) is not None and kinds.any():
            decided, idle = self._only_real(ids, kinds, decided, idle)
        if self._memory is not None:
            self._memory.keep_rewards(ids, reward)
        tally.add_steps(ids, envs.unscaled(ids, reward) if envs.normalised else reward, idle)
        done = terminated | truncated
        if not len(over := done.nonzero()[0]):
            for rows, decision in decided:
                self._queue(ids, rows, decision, result, None)
            return Ready(ids, obs, info)
        last_info, were_reset = info, self._same_step and tally.goal.jobs is None
        if were_reset:
            next_obs, next_info, last_info, info = self._split_final(obs, info, over, len(ids))
            result = next_obs, reward, terminated, truncated, next_info
        for rows, decision in decided:
            self._queue(ids, rows, decision, result, (done, last_info))
        tally.clear(ended := ids[over])
        self.recorder.unstarted[ended] = True
        if self._chunked:
            self.plans.left[ended] = 0
        if envs.may_go_on is not None:
            done = done & ~envs.may_go_on
            were_reset = not done.any()
        return Ready(ids, obs, info, None if were_reset else done)

    def _queue(
        self, ids: np.ndarray, rows: np.ndarray | None, decision: Decision, result: tuple[Any, ...], ends: Any
    ) -> None:
        """The real steps of one decision. Where any episode has ended, `ends` is their mask and the last infos."""
        tally, recorder, (obs, reward, terminated, truncated, info) = self.tally, self.recorder, result
        if rows is not None:
            ids = rows if ids is tally.everyone else ids[rows]
        if tally.episodic and (wanted := tally.wanted(ids)) is not None:
            (rows, decision), ids = self._some(rows, decision, wanted), ids[wanted]
        if tally.steps_left is not None:
            tally.steps_left[ids] -= 1
        finished = None
        last: Any = None
        if ends is not None and len(last := (ends[0] if rows is None else ends[0][rows]).nonzero()[0]):
            places = last if rows is None else rows[last]
            finished = tally.finish(ids[last], terminated[places], _some_infos(ends[1], places))
            if self.on_finish is not None:
                self.on_finish(finished)
        if not recorder.stores:
            recorder.count(len(ids), finished)
        elif len(ids):
            info = info if recorder.stores_info else None
            if rows is not None:
                obs, info = self._envs.observations.take(obs, rows), info and infos.take(info, rows)
                reward, terminated, truncated = reward[rows], terminated[rows], truncated[rows]
            step = decision.action, reward, obs, terminated, truncated
            recorder.queue(Steps(ids, info, decision.extras, *step, decision.priority, finished, last))

    def _only_real(
        self, ids: np.ndarray, kinds: np.ndarray, decided: list[Decided], idle: np.ndarray | None
    ) -> tuple[list[Decided], np.ndarray | None]:
        """Leave out the steps that were decided and never taken. Their episodes are lost, not finished."""
        false, lost = kinds != Kind.STEP, kinds == Kind.LOST
        if not (broken := false if idle is None else (false & ~idle) | lost).any():
            return decided, idle
        self.tally.totals.restarts += int(lost.sum())
        self.abandon(ids[broken])
        real = [
            self._some(rows, one, np.flatnonzero(~(false if rows is None else false[rows]))) for rows, one in decided
        ]
        return real, false if idle is None else false | idle

    def _some(self, rows: np.ndarray | None, decision: Decision, keep: np.ndarray) -> Decided:
        return keep if rows is None else rows[keep], take_rows(decision, self._envs.actions, keep)

    def _split_final(self, obs: Any, info: Info, over: np.ndarray, count: int) -> tuple[Any, ...]:
        """Under SAME_STEP: the batch and info that end the steps, the last infos, and the resets' info."""
        if (key := final_obs_key(info)) is None:
            raise ValueError(f"{self._envs.envs} says that it resets in the same step, but its info has no 'final_obs'")
        names = [name for one in self._envs.traits.summary_keys for name in (one, f"_{one}")]
        summary = {name: info[name] for name in names if name in info}
        taken = (key, f"_{key}", "final_info", "_final_info", *summary)
        rest = {name: column for name, column in info.items() if name not in taken}
        # SB3's last observation comes in the last step's own info.
        final = info.get("final_info", rest if key == "terminal_observation" else {})
        if isinstance(final, dict):
            last_info: Any = summary | final
        else:  # a dict for each env, as before Gymnasium 1.0
            last_info = [infos.row(summary, row) | (one or {}) for row, one in enumerate(final)]
        next_info: Info = {}
        if self.recorder.stores:
            obs = autoreset.with_final_obs(self._envs.observations, obs, info[key], over)
        if self.recorder.stores_info:
            own = {
                row: infos.row(last_info, row) if isinstance(final, dict) else last_info[row] for row in over.tolist()
            }
            next_info = autoreset.patched_info(rest, count, own)
        return obs, next_info, last_info, rest


def _some_infos(info: Any, rows: np.ndarray) -> Any:
    if isinstance(info, list):
        return [info[row] for row in rows]
    return infos.take(info, rows) if info else {}
