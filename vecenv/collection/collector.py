"""Policy -> envs -> buffer, through public APIs alone, storing only real transitions."""

from __future__ import annotations

import functools
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv import arguments, infos
from vecenv.buffers import RolloutBuffer
from vecenv.collection import autoreset, probing
from vecenv.collection.policies import Context, Decision, RandomActions, checked, take_rows
from vecenv.collection.recorder import Recorder
from vecenv.collection.stats import CollectStats, Tally
from vecenv.errors import RateLimited
from vecenv.layout import Layout
from vecenv.packing import snapshot
from vecenv.runner import VectorEnv


@dataclass
class _Ready:
    """Envs that wait for an action, with what they last returned."""

    ids: np.ndarray
    obs: Any
    info: dict[str, Any]


class Collector:
    """Steps any Gymnasium vector env with `policy`, and writes the transitions to `buffer`.

    `policy(obs)` returns a batch of actions or a `Decision`; None acts at random, from `seed`. With `pass_context` the
    call is `policy(obs, context)`. With `wait_num`, each batch is the first `wait_num` envs to finish.
    """

    def __init__(
        self,
        envs: gym.vector.VectorEnv,
        policy: Callable[..., Any] | None = None,
        buffer: Any = None,
        *,
        seed: int | None = None,
        wait_num: int | None = None,
        pass_context: bool = False,
    ) -> None:
        if not isinstance(envs, gym.vector.VectorEnv):
            raise TypeError(f"envs must be a gymnasium.vector.VectorEnv, such as vecenv.make gives, got {envs!r}")
        if policy is not None and not callable(policy):
            raise TypeError(f"policy must be a function from observations to actions, or None, got {policy!r}")
        self._bare = isinstance(envs, VectorEnv)
        if wait_num is not None and not self._bare:
            raise ValueError(
                f"wait_num={wait_num} needs a vecenv.VectorEnv with no vector wrapper, got {envs}: wrappers know only "
                "whole steps. Wrap each env instead, with make(..., wrappers=[...]), or leave wait_num out"
            )
        self.envs: Any = envs
        self.policy, self._pass_context = policy, pass_context
        self._wait_num = None if wait_num is None else arguments.integer("wait_num", wait_num, 1, envs.num_envs)
        self._seed = None if seed is None else arguments.integer("seed", seed, 0)  # until the first reset
        self._mode = probing.autoreset_mode(envs)
        self._ours = isinstance(envs.unwrapped, VectorEnv)
        self._restarts = isinstance(envs.unwrapped, VectorEnv) and envs.unwrapped.max_restarts > 0
        self._observations, self._actions = Layout(envs.single_observation_space), Layout(envs.single_action_space)
        self._all = np.arange(envs.num_envs)
        self._random = RandomActions(self._actions, envs.num_envs, self._seed)
        # Valid actions for the steps that ignore theirs, which a wrapper may still look at.
        self._ignored = self._actions.columns(RandomActions(self._actions, 1, 0)(self._all[:1]), 1)
        self._ready: deque[_Ready] = deque()
        self._flying: dict[int, tuple[Decision, int] | None] = {}  # env -> its decision and row; None for a filler
        self._recorder = Recorder(self._observations, envs.num_envs)
        self._ended = np.zeros(envs.num_envs, bool)  # its episode is over, and the reset is still to come
        self._first = np.ones(envs.num_envs, bool)
        self._tally = Tally(envs.num_envs)
        self._needs_reset, self._fresh, self._warned = True, False, False
        self.buffer = buffer

    @property
    def buffer(self) -> Any:
        return self._recorder.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        if buffer is not None and not hasattr(buffer, "writer"):
            raise TypeError(f"buffer must be a vecenv.ReplayBuffer, a vecenv.RolloutBuffer or None, got {buffer!r}")
        self._recorder.use(buffer)
        replays = buffer is not None and not isinstance(buffer, RolloutBuffer)
        if replays and not self._warned and probing.has_running_normalisation(self.envs):
            self._warned = True
            warnings.warn(
                "a wrapper normalises with running statistics, so old rows of the replay buffer will keep old scales. "
                "Store raw values and normalise each sampled batch, or set the wrapper's update_running_mean=False",
                stacklevel=3,
            )

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Start fresh episodes in all envs. The episodes under way stay in the buffer, cut where they are."""
        if options is not None and "reset_mask" in options:
            raise ValueError("options['reset_mask'] cannot be used here: a collector resets all of its envs")
        seed = self._seed if seed is None else arguments.integer("seed", seed, 0)
        self._recorder.flush()
        self._needs_reset = True
        obs, info = self.envs.reset(seed=seed, options=options)
        if seed is not None:
            self._random = RandomActions(self._actions, len(self._all), seed)
        self._recorder.cut()
        self._ready = deque([_Ready(self._all, obs, self._as_dict(info))])
        self._flying.clear()
        self._ended[:], self._first[:] = False, True
        self._tally.abandon(self._all)
        self._note_restarts(self._all, self._ready[0].info)
        self._seed, self._needs_reset, self._fresh = None, False, True

    def collect(self, steps: int | None = None, episodes: int | None = None, progress: bool = False) -> CollectStats:
        """Collect at least `steps` transitions, going on from the last call; or exactly `episodes` fresh episodes."""
        if (steps is None) == (episodes is None):
            raise ValueError(f"give either steps or episodes, got steps={steps!r} and episodes={episodes!r}")
        steps = None if steps is None else arguments.integer("steps", steps)
        episodes = None if episodes is None else arguments.integer("episodes", episodes)
        started, tally, recorder = time.perf_counter(), self._tally, self._recorder
        with tally.counting(steps, episodes, progress):
            try:
                recorder.flush()
                if self._needs_reset or (episodes and not self._fresh):
                    self.reset()
                self._fresh = False
                self._run_lockstep() if self._wait_num is None else self._run_first_ready()
                recorder.finish()
                # Envs past their share are in episodes whose start was not stored.
                self._needs_reset = bool(episodes)
            except BaseException as error:
                if episodes or not (isinstance(error, RateLimited) and recorder.unstored):
                    self._needs_reset = True  # the envs may have taken a step that was never seen here
                recorder.after_error(keep=isinstance(error, RateLimited))
                tally.carry_over = not self._needs_reset
                raise
        return tally.stats(time.perf_counter() - started)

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
            answer = self.policy(obs, Context(ids.copy(), self._first[ids], info))
        else:
            answer = self.policy(obs)
        return checked(answer, self._actions, ids)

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
