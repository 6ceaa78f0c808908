"""A slice of envs stepped in a row. With its recorder, the only code that calls or resets an env."""

from __future__ import annotations

import itertools
import random
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv import infos
from vecenv.infos.tables import Tabulator
from vecenv.layout import Layout, Misfit
from vecenv.packing import (
    Packed,
    Packer,
    Unsendable,
    pack_copy,
    pack_data,
    pack_for_parent,
    pack_of_env,
    snapshot,
    unpack,
)
from vecenv.resume.recorder import Position, Recorder, Resumption
from vecenv.resume.tracked import opened
from vecenv.workers import foreign, rewards
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import (
    ActionPart,
    Call,
    Phase,
    RebuildSpec,
    Reply,
    Request,
    ResetArgs,
    Rules,
    Verb,
    read_mark,
)
from vecenv.workers.results import SPARE, ResultBlock

# What an env's next step has to deal with first.
_RUNNING = 0
_FLAGGED = 1  # it was reset within its last step, whose flags are still in the block
_ENDED = 2
_LOST = 3  # it failed in mid-episode, and the caller has yet to be told

NOTHING = object()  # as the last observation of an env that has given none


def make_group(ids: range, factories: Any, rules: Rules, status: Any, remote: bool) -> Any:
    """What answers a worker's requests: an env group, or the actor that drives it."""
    group = EnvGroup(ids, factories, rules, status, remote)
    served = group if rules.host is None else unpack(rules.host)(group, rules, status, remote)
    return served if group.journal.outbox is None else _Reporting(served, group.journal)


class _Reporting:
    """Sends the journal's new entries with each reply, so that the parent's copy outlives this worker."""

    def __init__(self, served: Any, journal: Any) -> None:
        self._served, self._journal = served, journal
        self.ids, self.envs, self.attach, self.close = served.ids, served.envs, served.attach, served.close

    def handle(self, request: Request) -> Reply | None:
        reply = self._served.handle(request)
        entries, self._journal.outbox = self._journal.outbox, []
        return (reply or Reply())._replace(journal=entries) if entries else reply  # type: ignore[no-any-return]


class EnvGroup:
    def __init__(
        self, ids: range, factories: Callable[[int], Callable[[], Any]], rules: Rules, status: Any, remote: bool
    ) -> None:
        """`factories(k)` gives the factory of the group's k-th env. `remote` says that results leave the process.

        `status[0]` gets the mark of the env and phase that the group is in, and 0 between requests.
        """
        self.ids, self._factories, self._rules, self._status = ids, factories, rules, status
        self._pack: Packer = pack_for_parent if remote and rules.host is None else pack_copy
        self._pack_result: Packer = pack_for_parent if remote else pack_data
        self._remote = remote
        self._rows, self._tabulator = range(len(ids)), Tabulator(ids)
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
        self._never_reset: set[int] = set()  # of the rebuilt envs
        self._taps: dict[int, rewards.Tap] = {}  # of the envs whose rewards are normalised
        # A weak reference, so that the block's views go with the group.
        self.recorder = Recorder(weakref.proxy(self), rules.most_steps, self._pack_result, remote, rules.keep_going)
        self.journal, self._resumable = self.recorder.journal, self.recorder.resumable
        self._handlers: Any = {verb: getattr(type(self), verb.name.lower(), None) for verb in Verb}

    @property
    def normalised(self) -> list[int]:
        """The rows of the envs whose rewards are normalised. Only those have their `unscaled` rewards written."""
        return sorted(self._taps)

    def attach(self, block: ResultBlock, rows: slice) -> None:
        """Write results to, and read actions from, these rows of the block."""
        self._block, self._own = block, rows
        self.observations, self.actions = block.plan.observations, block.plan.actions
        self._columns = [[column[rows] for column in columns] for columns in block.columns]
        self._writers = [self.observations.writer(columns) for columns in self._columns]
        self._rewards, self._unscaled = block.reward[rows], block.unscaled[rows]
        self._usual_rewards = rewards.rows(self._rewards)
        self._terminated: Any = block.terminated[rows].data  # memoryviews are quicker than arrays for one item
        self._truncated: Any = block.truncated[rows].data
        self._plain: tuple[Any, Any] = (NOTHING, None)  # the last parts that named one shared array, and its rows

    def handle(self, request: Request) -> Reply | None:
        verb, payload, ids, slot = request
        rows = self._rows if ids is None else [i - self.ids.start for i in ids]
        try:
            reply: Reply | None = self._handlers[verb](self, slot, rows, payload)
        except BaseException:
            self.recorder.interrupted()
            raise
        self._status[0] = 0
        return reply

    # Requests

    def build(self, slot: int, rows: Sequence[int], payload: None) -> Reply | None:
        """Construct the envs. Their values are their spaces, left out where they equal the first env's."""
        first: list[Any] = []

        def describe(k: int) -> Any:
            reward_space, sure = rewards.declared(env := self._construct(k))
            if not sure:  # a step settles it, so that env is spent
                reward_space = rewards.tried(env, reward_space)
                self.envs[k] = None
                env.close()
                env = self._construct(k)
            spaces = (env.observation_space, env.action_space)
            for space in spaces:
                Layout(space)  # refuses what is nested too deeply to pickle
            if (shaped := (*spaces, reward_space.shape, k in self._taps)) in first:
                return None
            if not k:
                first.append(shaped)
            return (*spaces, dict(env.metadata), env.render_mode, reward_space, k in self._taps)

        return self._each(rows, describe, "its spaces or metadata")

    def apply(self, slot: int, rows: Sequence[int], call: Call) -> Reply | None:
        def run(k: int) -> Any:
            if k in self._never_reset:  # the caller had reset it, and may rely on that to render, say
                self._enter(k, Phase.RESET).reset(seed=self._specs[k].seed, options=opened(self.reset_options[k]))
                self._never_reset.remove(k)
            return self._call(k, self._enter(k, call.phase), call)

        return self._each(rows, run, f"the value of {call.name!r}", call.name if call.phase is Phase.CALL else "")

    def set_reset_options(self, slot: int, rows: Sequence[int], options: Mapping[int, Packed | None]) -> Reply | None:
        for k in rows:
            self.reset_options[k] = options[self.ids[k]]
        return None

    def rebuild(self, slot: int, rows: Sequence[int], specs: Mapping[int, RebuildSpec]) -> Reply | None:
        """Discard envs. Each is built again by the next request for it, which then owns any failure to do so."""
        for k in rows:
            spec = self._specs[k] = specs[self.ids[k]]  # first: an interrupt must not leave neither env nor spec
            self.discard(k)  # it has failed already, so a second failure is no news
            self.reset_options[k] = spec.reset_options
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
        return None

    def capture(self, slot: int, rows: Sequence[int], reason: str | None) -> Reply | None:
        return self._each(rows, lambda k: self.recorder.save(k, reason), "its state", "state_dict")

    def restore(self, slot: int, rows: Sequence[int], envs: Mapping[int, Resumption]) -> Reply | None:
        """A reset that names none of the envs then gives their observations."""
        return self._each(rows, lambda k: self.recorder.load(k, envs[self.ids[k]]), "its info", "load_state_dict")

    def reset(self, slot: int, rows: Sequence[int], args: ResetArgs) -> Reply | None:
        seeds, options = args.seeds, args.options
        notes, failures = [], []
        for k in rows:
            try:
                if self.ids[k] not in seeds:
                    self._repeat(k, slot)
                    continue
                if self._remote and (seed := seeds[self.ids[k]]) is not None:
                    seed_global_streams(seed)
                own = self.reset_options[k] if args.standing else None
                info = self._reset(k, slot, Phase.RESET, seeds[self.ids[k]], own or options)
                self._set_outcome(k, False, False)
                self._state[k] = _RUNNING
                notes.append((self.ids[k], info))
            except Exception as error:
                failures.append(self._failure(k, error))
                if not self._rules.keep_going:
                    break
        return self._reply(slot, rows, notes, failures, "reset")

    def step(self, slot: int, rows: Sequence[int], parts: Sequence[ActionPart] | None) -> Reply | None:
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
                if state[k] and self._step_border(k, slot, notes):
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
                    info = self._end_episode(k, slot, terminated, truncated, self._kept(info))
                elif info and (sifted or type(info) is not dict):
                    info = self._kept(info)
                if info:
                    notes.append((first + k, info))
            except Exception as error:
                failures.append(self._failure(k, error))
                if not self._rules.keep_going:
                    break
        if self._taps:
            self._write_unscaled(rows)
        if not failures and self.observations.fixed:
            if not notes:
                return None
            if len(notes) == len(rows):
                if rows is not self._rows:
                    if table := self._tabulator.table_of_some(notes):
                        return Reply(table, finished=time.perf_counter())
                elif table := self._tabulator.table([note[1] for note in notes]):
                    return Reply(table)
        return self._reply(slot, rows, notes, failures, "step")

    def timed_step(self, slot: int, rows: Sequence[int], parts: Sequence[ActionPart] | None) -> Reply | None:
        reply = self.step(slot, rows, parts)
        return Reply(finished=time.perf_counter()) if reply is None else reply

    def close(self) -> list[Failure]:
        failures = [failure for k in self._rows if (failure := self.discard(k))]
        self._status[0] = 0
        return failures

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
        if position is not None and np.any(reward):
            self._rewards[k] = rewards.conformed(reward, self._rewards.shape[1:])
        self._state[k] = _RUNNING if not (terminated or truncated) else _FLAGGED if self._same_step else _ENDED

    def start_episode(self, k: int, seed: int) -> None:
        self._reset(k, SPARE, Phase.RESET, seed, self.reset_options[k])

    # One env

    def _construct(self, k: int) -> Any:
        self._status[0] = Phase.CONSTRUCT.mark(self.ids[k])
        env = self._factories(k)()
        if not isinstance(env, gym.Env):
            raise foreign.refusal(env)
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
        if tap := rewards.Tap.of(env):
            self._taps[k] = tap
        self.envs[k] = env
        return env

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
                info = {**info, "restarted": True}
        return info

    def _repeat(self, k: int, slot: int) -> None:
        self._status[0] = Phase.RESET.mark(self.ids[k])
        if self._last_obs[k] is not NOTHING:
            self._writers[slot](k, self._last_obs[k])
            return
        for column, blank in zip(self._columns[slot], self.observations.empty(1), strict=True):
            column[k] = blank[0]

    def _step_border(self, k: int, slot: int, notes: list[tuple[int, Any]]) -> bool:
        """Deal with what the env's last step left. Says whether that took the place of this step."""
        state = self._state[k]
        self._set_outcome(k, False, False)
        self._state[k] = _RUNNING
        if state == _FLAGGED:
            return False
        if state == _ENDED:
            info = self._reset(k, slot, Phase.AUTORESET, None, self.reset_options[k])
        else:
            self._enter(k, Phase.STEP)
            self._repeat(k, slot)
            self._specs[k] = self._specs[k]._replace(announce=False)
            info = self._end_episode(k, slot, False, True, {"restarted": True}) | {"restarted": True}
        if info:
            notes.append((self.ids[k], info))
        return True

    def _end_episode(self, k: int, slot: int, terminated: Any, truncated: Any, info: dict[Any, Any]) -> dict[Any, Any]:
        self._terminated[k], self._truncated[k] = bool(terminated), bool(truncated)
        if not self._same_step:
            self._state[k] = _ENDED
            return info
        # Copied first: an env may reuse one array and one dict for its reset.
        final = {"final_obs": snapshot(self._last_obs[k]), "final_info": snapshot(info)}
        self._state[k] = _FLAGGED
        return final | self._reset(k, slot, Phase.AUTORESET, None, self.reset_options[k])

    def _write_unscaled(self, rows: Sequence[int]) -> None:
        for k in self._taps.keys() & rows:
            self._unscaled[k] = self._taps[k].read(self._rewards.shape[1:])

    def _set_outcome(self, k: int, terminated: bool, truncated: bool) -> None:
        self._rewards[k], self._terminated[k], self._truncated[k] = 0.0, terminated, truncated

    def _kept(self, info: Any) -> dict[Any, Any]:
        if type(info) is not dict:
            if not isinstance(info, Mapping):
                raise TypeError(f"info must be a dict, got {info!r}")
            info = dict(info)
        keys = self._rules.info_keys
        if keys is not None:
            info = {key: value for key, value in info.items() if key in keys}
        if self._rules.keep_going and "restarted" in info:
            raise _Reserved
        return info  # type: ignore[no-any-return]

    # Arguments and replies

    def _own_actions(self, rows: Sequence[int], parts: Sequence[ActionPart] | None) -> Iterator[Any]:
        """Each env's action, its own to keep."""
        if parts is None:  # only envs that were just rebuilt, which ignore theirs
            return itertools.repeat(None)
        return self.actions.values(self._action_columns(rows, parts), len(rows))

    def _action_columns(self, rows: Sequence[int], parts: Sequence[ActionPart]) -> list[Iterable[Any]]:
        columns: list[Iterable[Any]] = []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                shared = self._block.actions(index, part)[self._own]
                if not self.actions.nested:
                    self._plain = (parts, shared)
                columns.append(shared.copy() if rows is self._rows else shared[rows])
            elif part[0] is None:
                columns.append(unpack(part[1]))
            else:
                shape = (len(rows), *self.actions.leaves[index].shape)
                columns.append(np.ndarray(shape, part[0], part[1]).copy())
        return columns

    def _each(self, rows: Sequence[int], work: Callable[[int], Any], what: str, doing: str = "") -> Reply | None:
        values = {}
        for k in rows:
            try:
                values[self.ids[k]] = pack_of_env(self._pack_result, work(k), self.ids[k], what)
            except Exception as error:
                return Reply(values, failures=(self._failure(k, error, doing),))
        return Reply(values)

    def _reply(
        self, slot: int, rows: Sequence[int], notes: list[tuple[int, Any]], failures: list[Failure], phase: str
    ) -> Reply | None:
        self._status[0] = 0
        if failures and not self._rules.keep_going:  # the envs after the one that failed were passed over
            self.recorder.interrupted()
        try:
            objects = {
                index: [
                    pack_of_env(self._pack, column[k], self.ids[k], f"the observation {leaf.name}".strip())
                    for k in rows
                ]
                for index, (leaf, column) in enumerate(zip(self.observations.leaves, self._columns[slot], strict=True))
                if not leaf.fixed
            }
            return Reply(infos.pack(notes, self._pack), objects, tuple(failures), None, time.perf_counter())
        except Unsendable as error:
            return Reply(failures=(*failures, Failure.unsendable(error, phase)))

    def _failure(self, k: int, error: Exception, doing: str = "") -> Failure:
        ids, phase = [self.ids[k]], read_mark(self._status[0])[1].label
        if isinstance(error, Unsendable):
            return Failure.unsendable(error, phase)
        if isinstance(error, _Reserved):
            advice = "info['restarted'] is how max_restarts marks a rebuilt env. Rename it, or drop it with info_keys"
            return Failure.named(advice, ids, phase)
        if isinstance(error, Misfit):
            what = "reward" if isinstance(error, rewards.RewardMisfit) else "observation"
            return Failure(error.named(what, ids, phase), ids, phase, ours=True)
        return Failure(error, ids, phase, doing)


def seed_global_streams(seed: int) -> None:
    """For envs that draw from Python's, NumPy's or torch's own generator. Only in a process that is a worker."""
    own = int(np.random.SeedSequence(seed, spawn_key=(1,)).generate_state(1)[0])  # an env may use `seed` as it is
    random.seed(own)
    np.random.seed(own)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(own)


class _Reserved(Exception):
    pass
