"""Policy -> envs -> buffer, through the envs' public API alone, storing only real transitions."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv import infos
from vecenv.collection import autoreset
from vecenv.collection.policies import Context, Decision, RandomActions, checked, take_rows
from vecenv.collection.probing import Traits
from vecenv.collection.recorder import Recorder
from vecenv.collection.stats import Goal, Tally, Totals
from vecenv.errors import RateLimited
from vecenv.layout import Layout
from vecenv.packing import snapshot


@dataclass
class _Ready:
    """Envs that wait for an action, with what they last returned."""

    ids: np.ndarray
    obs: Any
    info: dict[str, Any]


class Driver:
    """The one loop, under `Collector` and inside each actor. Its arguments have been checked."""

    def __init__(
        self,
        envs: Any,
        traits: Traits,
        policy: Callable[..., Any] | None,
        *,
        seed: int | None = None,
        wait_num: int | None = None,
        pass_context: bool = False,
    ) -> None:
        self.envs, self.policy, self._pass_context, self._wait_num = envs, policy, pass_context, wait_num
        self._seed = seed  # until the first reset
        self._mode, self._bare, self._ours, self._restarts, self._first_env = traits
        self._observations, self._actions = Layout(envs.single_observation_space), Layout(envs.single_action_space)
        self._all = np.arange(envs.num_envs)
        self._random = RandomActions(self._actions, envs.num_envs, self._seed, self._first_env)
        # Valid actions for the steps that ignore theirs, which a wrapper may still look at.
        self._ignored = self._actions.columns(RandomActions(self._actions, 1, 0)(self._all[:1]), 1)
        self._ready: deque[_Ready] = deque()
        self._flying: dict[int, tuple[Decision, int] | None] = {}  # env -> its decision and row; None for a filler
        self._recorder = Recorder(self._observations, envs.num_envs)
        self._ended = np.zeros(envs.num_envs, bool)  # its episode is over, and the reset is still to come
        self._first = np.ones(envs.num_envs, bool)
        self._tally = Tally(envs.num_envs)
        self._needs_reset, self._fresh = True, False

    @property
    def buffer(self) -> Any:
        return self._recorder.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        self._recorder.use(buffer)

    def goes_on(self) -> bool:
        return not self._needs_reset

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        seed = self._seed if seed is None else seed
        self._recorder.flush()
        self._needs_reset = True
        obs, info = self.envs.reset(seed=seed, options=options)
        if seed is not None:
            self._random = RandomActions(self._actions, len(self._all), seed, self._first_env)
        self._recorder.cut()
        self._ready = deque([_Ready(self._all, obs, self._as_dict(info))])
        self._flying.clear()
        self._ended[:], self._first[:] = False, True
        self._tally.abandon(self._all)
        self._note_restarts(self._all, self._ready[0].info)
        self._seed, self._needs_reset, self._fresh = None, False, True

    def run(self, goal: Goal, totals: Totals) -> None:
        self.aim(goal, totals)
        self.advance()

    def aim(self, goal: Goal, totals: Totals) -> None:
        """Set what `advance` works towards, and where it counts."""
        self._tally.aim(goal, totals)
        self._episodic = goal.episodes is not None
        self._needs_reset |= self._episodic and not self._fresh

    def advance(self) -> None:
        """Collect until the goal is reached or halted. After a halt, another call goes on."""
        recorder, finishing = self._recorder, False
        try:
            recorder.flush()
            if self._needs_reset:
                self.reset()
            self._fresh = False
            self._run_lockstep() if self._wait_num is None else self._run_first_ready()
            finishing = True
            recorder.finish()
            # Envs past their share are in episodes whose start was not stored.
            self._needs_reset = self._episodic and not self._tally.owed.any()
        except BaseException as error:
            if self._episodic or not (isinstance(error, RateLimited) and (recorder.unstored or finishing)):
                self._needs_reset = True  # the envs may have taken a step that was never seen here
            recorder.after_error(keep=isinstance(error, RateLimited))
            raise

    @property
    def owed(self) -> np.ndarray:
        """Under a goal of episodes, those that each env has still to finish."""
        return self._tally.owed

    # Driving the envs

    def _run_lockstep(self) -> None:
        while not self._tally.reached():
            live, decision, actions = self._decide(self._ready.popleft())
            result = self.envs.step(actions)
            self._absorb(self._all, result, [(live, decision)] if decision else [])

    def _run_first_ready(self) -> None:
        flying, tally = self._flying, self._tally
        while flying or not tally.reached():
            while self._ready and not tally.reached(sum(entry is not None for entry in flying.values())):
                self._send(self._ready.popleft())
            if not flying:
                continue
            # At the end, one batch takes all that is left.
            result = self.envs.recv(None if self._ready else self._wait_num)
            ids = result[4].pop("env_id")
            del result[4]["_env_id"]
            by_decision: dict[int, tuple[Decision, list[int], list[int]]] = {}
            for row, i in enumerate(ids.tolist()):
                if entry := flying.pop(i):
                    _, rows, decided_rows = by_decision.setdefault(id(entry[0]), (entry[0], [], []))
                    rows.append(row)
                    decided_rows.append(entry[1])
            decided = [(np.array(r), take_rows(d, self._actions, np.array(own))) for d, r, own in by_decision.values()]
            self._absorb(ids, result, decided)

    def _send(self, ready: _Ready) -> None:
        wanted = self._tally.wanted(ready.ids)
        if wanted is not None:
            if not len(wanted):
                return
            ready = _Ready(
                ready.ids[wanted], self._observations.take(ready.obs, wanted), infos.take(ready.info, wanted)
            )
        live, decision, actions = self._decide(ready)
        self.envs.send(actions, ready.ids)
        self._flying.update(dict.fromkeys(ready.ids.tolist()))
        if decision:
            ids = ready.ids if live is None else ready.ids[live]
            # Copied, since the policy may reuse its arrays before these envs finish.
            kept = take_rows(decision, self._actions, np.arange(len(ids)))
            self._flying.update((i, (kept, row)) for row, i in enumerate(ids.tolist()))

    def _decide(self, ready: _Ready) -> tuple[np.ndarray | None, Decision | None, Any]:
        """The rows that take a real step (None for all), the policy's decision for them, and every row's action."""
        ids, obs, info, live = ready.ids, ready.obs, ready.info, None
        ended = self._ended[ids]
        if ended.any():
            if self._mode is AutoresetMode.DISABLED:
                obs, info = self._reset_ended(ready, ended)
            else:
                live = (~ended).nonzero()[0]
                if not len(live):
                    return live, None, self._with_fillers(None, live, len(ids))
        self._start_segments(ids, obs, info)
        decision = self._ask(ids, obs, info, live)
        if live is not None:
            return live, decision, self._with_fillers(decision.action, live, len(ids))
        # Wrappers and other runners may keep or change what they are given.
        return None, decision, decision.action if self._bare else snapshot(decision.action)

    def _ask(self, ids: np.ndarray, obs: Any, info: dict[str, Any], live: np.ndarray | None) -> Decision:
        if live is not None:
            ids = ids[live]
        if self.policy is None:
            return Decision(self._random(ids))
        if live is not None:
            obs = self._observations.take(obs, live)
        elif not self._ours:
            obs = snapshot(obs)  # the policy may modify it, and it may be the runner's own state
        if self._pass_context:
            info = info if live is None else infos.take(info, live)
            answer = self.policy(obs, Context(ids + self._first_env, self._first[ids], info))
        else:
            answer = self.policy(obs)
        return checked(answer, self._actions, ids, self._first_env)

    def _with_fillers(self, action: Any, live: np.ndarray, rows: int) -> Any:
        if action is None:
            return self._actions.batch([ignored.repeat(rows, axis=0) for ignored in self._ignored])
        # A filler repeats a real action of this batch, which keeps the policy's dtype.
        source = np.zeros(rows, np.intp)
        source[live] = self._all[: len(live)]
        return self._actions.take(action, source)

    def _reset_ended(self, ready: _Ready, ended: np.ndarray) -> tuple[Any, dict[str, Any]]:
        rows, layout = ended.nonzero()[0], self._observations
        if self._bare:
            obs = ready.obs
            fresh, info = self.envs.reset(env_ids=ready.ids[rows])
        else:
            obs = snapshot(ready.obs)
            fresh, info = self.envs.reset(options={"reset_mask": ended.copy()})
            fresh, info = layout.take(fresh, rows), infos.take(self._as_dict(info), rows)
        self._note_restarts(ready.ids[rows], info)
        self._ended[ready.ids] = False
        mixed: dict[str, Any] = {}
        if self._recorder.stores_info or self._pass_context:  # else nobody will read it
            new = {row: infos.row(info, n) for n, row in enumerate(rows.tolist())}
            mixed = autoreset.patched_info(ready.info, len(ready.ids), new)
        return autoreset.patched(layout, obs, rows, fresh), mixed

    def _start_segments(self, ids: np.ndarray, obs: Any, info: dict[str, Any]) -> None:
        """Give the writer the observations that it does not have, before the policy can modify them."""
        if self._recorder.writer is None:
            return
        rows = (~(self._recorder.open[ids] | self._ended[ids])).nonzero()[0]
        wanted = self._tally.wanted(ids[rows]) if len(rows) else None
        rows = rows if wanted is None else rows[wanted]
        if len(rows):
            self._recorder.start(ids, rows, obs, info, self._first)

    # Taking in results

    def _absorb(self, ids: np.ndarray, result: tuple[Any, ...], decided: list[tuple[Any, Decision]]) -> None:
        """Take in one batch of results. `decided` has the rows that were real steps, each with their decision."""
        obs, reward, terminated, truncated, info = result
        info = self._as_dict(info)
        done = np.logical_or(terminated, truncated)
        finished = done.nonzero()[0]
        next_obs, next_info, last_info = obs, info, functools.partial(infos.row, info)
        if self._mode is AutoresetMode.SAME_STEP and len(finished):
            next_obs, next_info, last_info, info = self._split_final(obs, info, finished, len(ids))
        lost = self._note_restarts(ids, info)
        for rows, decision in decided:
            rows, decision = self._countable(ids, rows, decision, lost)
            if rows is None or len(rows):
                own = ids if rows is None else ids[rows]
                self._tally.add_steps(own, reward if rows is None else reward[rows])
                self._first[own] = False
                self._recorder.queue(own, rows, decision, (next_obs, reward, terminated, truncated, next_info))
        if len(finished):
            self._tally.finish(ids, finished, last_info)
            self._recorder.open[ids[finished]], self._first[ids[finished]] = False, True
        if self._mode is not AutoresetMode.SAME_STEP:
            self._ended[ids] = done
        self._ready.append(_Ready(ids, obs, info))
        self._recorder.flush()

    def _countable(
        self, ids: np.ndarray, rows: np.ndarray | None, decision: Decision, lost: np.ndarray | None
    ) -> tuple[np.ndarray | None, Decision]:
        """Leave out the steps that a restart made up, and those past an env's share of episodes."""
        own = ids if rows is None else ids[rows]
        keep = self._tally.wanted(own)
        if lost is not None:
            keep = np.arange(len(own)) if keep is None else keep
            keep = keep[~(lost if rows is None else lost[rows])[keep]]
        if keep is None:
            return rows, decision
        self._first[own] = False
        if lost is not None:
            self._first[ids[lost]] = True
        return keep if rows is None else rows[keep], take_rows(decision, self._actions, keep)

    def _split_final(self, obs: Any, info: dict[str, Any], finished: np.ndarray, count: int) -> tuple[Any, ...]:
        """Under SAME_STEP: the batch and info that end the steps, a function for last infos, and the resets' info."""
        if "final_obs" not in info:
            raise ValueError(f"{self.envs} says that it resets in the same step, but its info has no 'final_obs'")
        rest, last_info = autoreset.split_info(info)
        next_info: dict[str, Any] = {}
        if self._recorder.writer is not None:
            obs = autoreset.with_final_obs(self._observations, obs, info["final_obs"], finished)
        if self._recorder.stores_info:
            next_info = autoreset.patched_info(rest, count, {row: last_info(row) for row in finished.tolist()})
        return obs, next_info, last_info, rest

    def _note_restarts(self, ids: np.ndarray, info: dict[str, Any]) -> np.ndarray | None:
        """The mask of rows whose env was rebuilt, if any was. Their episodes are lost, not finished."""
        if not self._restarts or "restarted" not in info or not (lost := np.asarray(info["restarted"], bool)).any():
            return None
        self._tally.abandon(ids[lost], restarted=True)
        self._first[ids[lost]] = True
        self._recorder.cut(ids[lost])
        return lost

    @staticmethod
    def _as_dict(info: Any) -> dict[str, Any]:
        """Undo Gymnasium's DictInfoToList."""
        return infos.from_rows(enumerate(info), len(info)) if isinstance(info, list) else info
