"""The group of ordinary Gymnasium envs, which are stepped one after another."""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.data.infos.tables import Tabulator
from vecenv.data.layout import Layout, Misfit
from vecenv.data.packing import (
    Packed,
    snapshot,
    unpack,
)
from vecenv.envs import foreign, rewards
from vecenv.envs.arguments import ActionPart, Call, Description, Ids, RebuildSpec, ResetArgs, Result, Rules
from vecenv.envs.group import Group, seed_global_streams
from vecenv.envs.recipes import Recipe, require_fit
from vecenv.envs.results import SPARE, Kind, ResultBlock
from vecenv.failures import Failure, Phase
from vecenv.resume.recorder import Position, Recorder, Resumption
from vecenv.resume.tracked import opened

# What an env's next step has to deal with first.
_RUNNING = 0
_FLAGGED = 1  # it was reset, and the flags or the kind of that result are still in the block
_ENDED = 2
_LOST = 3  # it failed in mid-episode, and the caller has yet to be told

NOTHING = object()  # as the last observation of an env that has given none


class EnvList(Group):
    def __init__(
        self, ids: range, factories: Callable[[int], Callable[[], Any]], rules: Rules, status: Any, remote: bool
    ) -> None:
        """`factories(k)` gives the factory of the group's k-th env."""
        super().__init__(ids, rules, status, remote)
        self._factories, self._tabulator = factories, Tabulator(ids)
        self.make: Callable[[int, Any], Any] = lambda env_id, factory: factory()
        self._held = self._rows  # those whose envs are this process's
        self._step_marks = [Phase.STEP.mark(i) for i in ids]
        self._same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self._sifted = rules.info_keys is not None or rules.keep_going  # `_kept` has more to check than the type
        self.envs: list[Any] = [None] * len(ids)
        self._state = [_RUNNING] * len(ids)
        # The env's own object: slots cannot serve, since the caller may have written to the one that held it.
        self._last_obs: list[Any] = [NOTHING] * len(ids)
        self._last_info: list[Any] = [{}] * len(ids)
        self.reset_options: list[Packed | None] = [None] * len(ids)
        self._specs: dict[int, RebuildSpec] = {}
        self._swapped: dict[int, Packed] = {}  # the sources of the envs that are not the runner's own
        self._never_reset: set[int] = set()  # of the rebuilt envs
        self._taps: dict[int, rewards.Tap] = {}  # of the envs whose rewards are normalised
        # A weak reference, so that the block's views go with the group.
        self.recorder = Recorder(weakref.proxy(self), rules.most_steps, self._pack_value, remote, rules.keep_going)
        self.journal, self._resumable = self.recorder.journal, self.recorder.resumable

    @property
    def normalised(self) -> list[int]:
        return sorted(self._taps)

    def attach(self, block: ResultBlock, rows: slice) -> None:
        super().attach(block, rows)
        self._writers = [self.observations.writer(columns) for columns in self._columns]
        self._rewards, self._unscaled = block.reward[rows], block.unscaled[rows]
        self._usual_rewards = rewards.rows(self._rewards)
        self._terminated: Any = block.terminated[rows].data  # memoryviews are quicker than arrays for one item
        self._truncated: Any = block.truncated[rows].data
        self._kinds: Any = block.kind[rows].data
        self._plain: tuple[Any, Any] = (NOTHING, None)  # the last parts that named one shared array, and its rows

    def build(self) -> Result:
        first: list[Any] = []

        def describe(k: int) -> Any:
            reward_space = rewards.space_of(env := self._construct(k))
            spaces = (env.observation_space, env.action_space)
            for space in spaces:
                Layout(space)  # refuses what is nested too deeply to pickle
            if (shaped := (*spaces, reward_space.shape, k in self._taps)) in first:
                return None
            if not k:
                first.append(shaped)
            return Description(*spaces, reward_space, dict(env.metadata), env.render_mode, k in self._taps)

        return self._each(self._rows, describe, "its spaces or metadata")

    def apply(self, ids: Ids, call: Call) -> Result:
        def run(k: int) -> Any:
            if k in self._never_reset:  # the caller had reset it, and may rely on that to render, say
                self._enter(k, Phase.RESET).reset(seed=self._specs[k].seed, options=opened(self.reset_options[k]))
                self._never_reset.remove(k)
            return self._call(k, self._enter(k, call.phase), call)

        doing = call.name if call.phase is Phase.CALL else ""
        return self._each(self._rows_of(ids), run, f"the value of {call.name!r}", doing)

    def set_reset_options(self, options: Mapping[int, Packed | None]) -> Result:
        for i, own in options.items():
            self.reset_options[i - self.ids.start] = own
        return self._each(self._rows_of(options), lambda k: None, "its options")

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        for k in self._rows_of(specs):
            spec = self._specs[k] = specs[self.ids[k]]  # first: an interrupt must not leave neither env nor spec
            self.discard(k)  # it has failed already, so a second failure is no news
            self.reset_options[k] = spec.reset_options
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

    def capture(self, reason: str | None) -> Result:
        return self._each(self._held, lambda k: self.recorder.save(k, reason), "its state", "state_dict")

    def restore(self, envs: Mapping[int, Resumption]) -> Result:
        return self._each(self._held, lambda k: self.recorder.load(k, envs[self.ids[k]]), "its info", "load_state_dict")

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
                if self._remote and (seed := seeds[self.ids[k]]) is not None:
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

    def close(self) -> list[Failure]:
        failures = [failure for k in self._held if (failure := self.discard(k))]
        self._status[0] = 0
        return failures

    def keep(self, k: int, status: Any) -> None:
        """In a fork, with a status of its own. The other envs are stale copies, and are never called again."""
        self._held, self._status = range(k, k + 1), status

    def new_journal_entries(self) -> Any:
        if entries := self.journal.outbox:
            self.journal.outbox = []
        return entries

    def interrupted(self) -> None:
        self.recorder.interrupted()

    def annotate(self, actor_states: Sequence[Any]) -> None:
        self.recorder.annotate(actor_states)

    def played_back(self, env_id: int) -> bool:
        return not self.journal[env_id].unresumable_reason

    # For the recorder

    def use(self, k: int, phase: str) -> Any:
        """The env, for one call. That has `env_timeout` to itself."""
        self._status[1] += 1
        return self._enter(k, Phase[phase.upper()])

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

    def _construct(self, k: int) -> Any:
        self._status[0] = Phase.CONSTRUCT.mark(self.ids[k])
        factory = self._factories(k)
        env = self.make(self.ids[k], Recipe.like(factory, unpack(self._swapped[k])) if k in self._swapped else factory)
        if not isinstance(env, gym.Env) or isinstance(env, gym.vector.VectorEnv):  # EnvPool's is both
            raise foreign.refusal(env)
        if k in self._swapped:
            require_fit(env, self._block.plan, self.ids[k])
        inner = env.unwrapped
        for i, other in zip(self.ids, self.envs, strict=True):
            if other is not None and other.unwrapped is inner:
                raise ValueError(
                    f"the factories of envs {i} and {self.ids[k]} returned the same env object. Each call must make "
                    "a new one: `lambda: gym.make(...)`, not `lambda: env`"
                )
        self.recorder.constructed(k, env)
        if k in self._specs:
            for name, (assign, value) in self._specs[k].attributes.items():
                assign(env, opened(value), name)
                self.recorder.assigned(k, name, assign, value)
        self._taps.pop(k, None)
        if tap := rewards.Tap.of(env):
            self._taps[k] = tap
        self.envs[k] = env
        return env

    def _swap(self, k: int, source: Packed | None) -> None:
        """Have this env in the row, or with None the runner's own. The old one is closed first, to save memory."""
        if source == self._swapped.get(k):
            return
        if source is not None and Recipe.makes(self._factories(k), unpack(source)):
            return self._swap(k, None)
        if failure := self.discard(k):
            raise failure.exception()
        self.journal.forget([self.ids[k]], "was swapped for a job's env")
        self._swapped.pop(k, None)
        if source is not None:
            self._swapped[k] = source
            try:
                self._construct(k)
            except BaseException:
                del self._swapped[k]
                raise

    def _enter(self, k: int, phase: Phase) -> Any:
        env = self.envs[k] if self.envs[k] is not None else self._construct(k)
        self._status[0] = phase.mark(self.ids[k])
        return env

    def _call(self, k: int, env: Any, call: Call) -> Any:
        function, args = opened(call.function)
        own = [opened(call.own[self.ids[k]])] if self.ids[k] in call.own else []
        if call.arguments is not None:
            if not callable(attribute := env.get_wrapper_attr(call.name)):
                return attribute
            args, kwargs = opened(call.arguments)
            with self.recorder.calling(k, call.name, call.arguments):
                return attribute(*args, **kwargs)
        result = function(env, *own, *args)
        if call.assign is not None:
            self.recorder.assigned(k, call.name, call.assign, call.own[self.ids[k]])
        return result

    def discard(self, k: int) -> Failure | None:
        if self.envs[k] is None:
            return None
        env, self.envs[k] = self._enter(k, Phase.CLOSE), None
        try:
            env.close()
        except Exception as error:
            return self._failure(k, error)
        return None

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
        self._set_outcome(k, False, False)
        if state == _FLAGGED:
            self._state[k], self._kinds[k] = _RUNNING, Kind.STEP
            return False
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
