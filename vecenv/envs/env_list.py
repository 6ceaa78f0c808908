"""The group of ordinary Gymnasium envs: their resets and steps, one after another, and their episode borders."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.data.infos.tables import Tabulator
from vecenv.data.layout import Misfit
from vecenv.data.packing import Packed, snapshot, unpack
from vecenv.envs import rewards
from vecenv.envs.arguments import ActionPart, Ids, RebuildSpec, ResetArgs, Result, Rules
from vecenv.envs.group import seed_global_streams
from vecenv.envs.owner import EnvOwner
from vecenv.envs.results import SPARE, Kind, ResultBlock
from vecenv.failures import Failure, Phase
from vecenv.resume.recorder import Position
from vecenv.resume.tracked import opened

# What an env's next step has to deal with first.
_RUNNING = 0
_FLAGGED = 1  # it was reset, and the flags or the kind of that result are still in the block
_ENDED = 2
_LOST = 3  # it failed in mid-episode, and the caller has yet to be told

NOTHING = object()  # as the last observation of an env that has given none


class EnvList(EnvOwner):
    def __init__(
        self, ids: range, factories: Callable[[int], Callable[[], Any]], rules: Rules, status: Any, remote: bool
    ) -> None:
        super().__init__(ids, factories, rules, status, remote)
        self._tabulator = Tabulator(ids)
        self._step_marks = [Phase.STEP.mark(i) for i in ids]
        self._same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self._sifted = rules.info_keys is not None or rules.keep_going  # `_kept` has more to check than the type
        self._state = [_RUNNING] * len(ids)
        # The env's own object: slots cannot serve, since the caller may have written to the one that held it.
        self._last_obs: list[Any] = [NOTHING] * len(ids)
        self._last_info: list[Any] = [{}] * len(ids)

    def attach(self, block: ResultBlock, rows: slice) -> None:
        super().attach(block, rows)
        self._writers = [self.observations.writer(columns) for columns in self._columns]
        self._rewards, self._unscaled = block.reward[rows], block.unscaled[rows]
        self._usual_rewards = rewards.rows(self._rewards)
        self._terminated: Any = block.terminated[rows].data  # memoryviews are quicker than arrays for one item
        self._truncated: Any = block.truncated[rows].data
        self._kinds: Any = block.kind[rows].data
        self._plain: tuple[Any, Any] = (NOTHING, None)  # the last parts that named one shared array, and its rows

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        for k in self._rows_of(specs):
            spec = self._specs[k] = specs[self.ids[k]]  # first: an interrupt must not leave neither env nor spec
            self.discard(k)  # it has failed already, so a second failure is no news
            self.reset_options[k], self._attributes[k] = spec.reset_options, dict(spec.attributes)
            if spec.source is not None:
                self._swapped[k] = spec.source
            self._last_obs[k] = NOTHING if spec.last_obs is None else unpack(spec.last_obs)
            self._terminated[k], self._truncated[k] = spec.flags
            self._state[k] = _LOST if spec.mid_episode else _ENDED
            self._never_reset.add(k)
            if spec.record is not None:
                last = None if spec.last_obs is None else Position(self._last_obs[k], 0.0, *spec.flags)
                self._specs[k] = spec._replace(attributes={})  # the journal has them in their places
                try:
                    self.recorder.recover(k, spec.record, last)
                finally:
                    if k in self._specs:
                        self._specs[k] = spec

    def reset(self, ids: Ids, slot: int, args: ResetArgs) -> Result:
        rows, seeds = self._rows_of(ids), args.seeds
        notes, failures = [], []
        for k in rows:
            try:
                if self.ids[k] not in seeds:
                    self._repeat(k, slot)
                    continue
                if args.envs or self._swapped:
                    self._swap(k, args.envs.get(self.ids[k]))
                if self.seeds_streams and (seed := seeds[self.ids[k]]) is not None:
                    seed_global_streams(seed)
                own = self.reset_options[k] if args.standing else None
                self._kinds[k] = Kind.FILLER
                info = self._reset(k, slot, Phase.RESET, seeds[self.ids[k]], own or args.options.get(self.ids[k]))
                self._set_outcome(k, False, False)
                self._state[k] = _FLAGGED
                notes.append((self.ids[k], info))
            except Exception as error:
                failures.append(self._failure(k, error))
                if not self._rules.keep_going:
                    break
        return self._result(slot, rows, notes, failures, "reset")

    def step(
        self, ids: Ids, slot: int, parts: Sequence[ActionPart] | None, timed: bool = False, hold: bool = False
    ) -> Result | None:
        rows = self._rows if ids is None else self._rows_of(ids)
        envs, state, last_obs, usual_rewards = self.envs, self._state, self._last_obs, self._usual_rewards
        status, marks, write, first = self._status, self._step_marks, self._writers[slot], self.ids.start
        sifted, last_info = self._sifted, self._last_info
        notes: list[tuple[int, Any]] = []
        failures: list[Failure] = []
        for tap in self._taps.values():
            tap.total = 0.0
        plain = parts is self._plain[0] and rows is self._rows
        if self._resumable and parts is not None:  # first, since an env may change its action
            columns = (self._plain[1].copy(),) if plain else snapshot(self._action_columns(rows, parts))
            self.journal.add_actions(self.ids if rows is self._rows else [self.ids[k] for k in rows], columns)
            if self.recorder.to_watch:
                self.recorder.watch(k for k in rows if state[k] in (_RUNNING, _FLAGGED))
        for k, action in zip(rows, self._plain[1].copy() if plain else self._own_actions(rows, parts)):  # noqa: B905
            try:
                if state[k] and self._step_border(k, slot, notes, hold):
                    continue
                status[0] = marks[k]
                obs, reward, terminated, truncated, info = envs[k].step(action)
                write(k, obs)
                last_obs[k], last_info[k] = obs, info
                try:
                    usual_rewards[k] = reward
                except (TypeError, ValueError):
                    self._rewards[k] = rewards.conformed(reward, self._rewards.shape[1:])
                if terminated or truncated:
                    info = self._end_episode(k, slot, terminated, truncated, self._kept(info), hold)
                elif info and (sifted or type(info) is not dict):
                    info = self._kept(info)
                if info:
                    notes.append((first + k, info))
            except Exception as error:
                failures.append(self._failure(k, error))
                if not self._rules.keep_going:
                    break
                self._void(k, slot)
        if self._taps:
            self._write_unscaled(rows)
        if not failures and self.observations.fixed:
            if not notes:
                return Result(finished=time.perf_counter()) if timed else None
            if len(notes) == len(rows):
                if rows is not self._rows:
                    if table := self._tabulator.table_of_some(notes):
                        return Result(table, finished=time.perf_counter())
                elif table := self._tabulator.table([note[1] for note in notes]):
                    return Result(table, finished=time.perf_counter())
        return self._result(slot, rows, notes, failures, "step")

    # For the recorder

    def position(self, k: int) -> Position | None:
        """None before its first reset, or its first since it was rebuilt."""
        if k in self._specs or self._last_obs[k] is NOTHING:
            return None
        flags = bool(self._terminated[k]), bool(self._truncated[k])
        return Position(self._last_obs[k], self._rewards[k].tolist(), *flags, self._kept(self._last_info[k] or {}))

    def place(self, k: int, position: Position | None) -> None:
        """Take the env to have just given this result, or none yet."""
        self._specs.pop(k, None)
        self._never_reset.discard(k)
        self._last_obs[k], reward, terminated, truncated, self._last_info[k] = position or Position(NOTHING)
        self._set_outcome(k, terminated, truncated)
        self._kinds[k] = Kind.STEP
        if position is not None and np.any(reward):
            self._rewards[k] = rewards.conformed(reward, self._rewards.shape[1:])
        self._state[k] = _RUNNING if not (terminated or truncated) else _FLAGGED if self._same_step else _ENDED

    def start_episode(self, k: int, seed: int) -> None:
        self._reset(k, SPARE, Phase.RESET, seed, self.reset_options[k])

    # One env

    def _reset(self, k: int, slot: int, phase: Phase, seed: int | None, options: Packed | None) -> dict[Any, Any]:
        env = self._enter(k, phase)
        spec = self._specs.get(k)
        if spec and seed is None:
            seed = spec.seed
        # As in Gymnasium, an autoreset with nothing to pass calls a bare reset().
        bare = phase == Phase.AUTORESET and seed is None and options is None
        paid = self._taps[k].total if k in self._taps else None
        if self._resumable:
            result = self.recorder.reset(k, seed, options, phase is Phase.AUTORESET and not self._same_step)
        else:
            result = env.reset() if bare else env.reset(seed=seed, options=opened(options))
        if paid is not None:
            self._taps[k].total = paid  # steps that a wrapper takes within a reset are no episode's
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"reset() must return (observation, info), got a {type(result).__name__}")
        self._writers[slot](k, result[0])
        self._last_obs[k], info = result[0], self._kept(result[1])
        self._last_info[k] = info
        if spec:
            del self._specs[k]
            self._never_reset.discard(k)
            if spec.announce:
                info, self._kinds[k] = {**info, "restarted": True}, Kind.LOST
        return info

    def _repeat(self, k: int, slot: int) -> None:
        self._status[0] = Phase.RESET.mark(self.ids[k])
        if self._last_obs[k] is not NOTHING:
            self._writers[slot](k, self._last_obs[k])
            return
        for column, blank in zip(self._columns[slot], self.observations.empty(1), strict=True):
            column[k] = blank[0]

    def _step_border(self, k: int, slot: int, notes: list[tuple[int, Any]], hold: bool) -> bool:
        """Deal with what the env's last step left. Says whether that took the place of this step."""
        state = self._state[k]
        if state == _FLAGGED:
            self._terminated[k] = self._truncated[k] = False
            self._state[k], self._kinds[k] = _RUNNING, Kind.STEP
            return False
        self._set_outcome(k, False, False)
        self._state[k], self._kinds[k] = _FLAGGED, Kind.FILLER if state == _ENDED else Kind.LOST
        if state == _ENDED:
            info = self._reset(k, slot, Phase.AUTORESET, None, self.reset_options[k])
        else:
            self._enter(k, Phase.STEP)
            self._repeat(k, slot)
            self._specs[k] = self._specs[k]._replace(announce=False)
            info = self._end_episode(k, slot, False, True, {"restarted": True}, hold) | {"restarted": True}
        if info:
            notes.append((self.ids[k], info))
        return True

    def _end_episode(self, k: int, slot: int, terminated: Any, truncated: Any, info: Any, hold: bool) -> Any:
        self._terminated[k], self._truncated[k] = bool(terminated), bool(truncated)
        if hold or not self._same_step:
            self._state[k] = _ENDED
            return info
        # Copied first: an env may reuse one array and one dict for its reset.
        final = {"final_obs": snapshot(self._last_obs[k]), "final_info": snapshot(info)}
        self._state[k] = _FLAGGED
        return final | self._reset(k, slot, Phase.AUTORESET, None, self.reset_options[k])

    def _void(self, k: int, slot: int) -> None:
        """The env has failed in a step. Its row is no step, and ends no episode."""
        self._set_outcome(k, False, False)
        self._kinds[k] = Kind.LOST
        with contextlib.suppress(Misfit):  # the env has spoilt the array that it last gave
            self._repeat(k, slot)

    def _write_unscaled(self, rows: Sequence[int]) -> None:
        for k in self._taps.keys() & rows:
            self._unscaled[k] = self._taps[k].read(self._rewards.shape[1:])

    def _set_outcome(self, k: int, terminated: bool, truncated: bool) -> None:
        self._rewards[k], self._terminated[k], self._truncated[k] = 0.0, terminated, truncated

    def _own_actions(self, rows: Sequence[int], parts: Sequence[ActionPart] | None) -> Iterator[Any]:
        """Each env's action, its own to keep."""
        if parts is None:  # only envs that were just rebuilt, which ignore theirs
            return itertools.repeat(None)
        if not self.actions.nested and isinstance(parts[0], str):
            self._plain = (parts, self._block.actions(0, parts[0])[self._own])
        return self.actions.values(self._action_columns(rows, parts), len(rows))

    def _result(
        self, slot: int, rows: Sequence[int], notes: list[tuple[int, Any]], failures: list[Failure], phase: str
    ) -> Result:
        if failures and not self._rules.keep_going:  # the envs after the one that failed were passed over
            self.recorder.interrupted()
        return super()._result(slot, rows, notes, failures, phase)
