"""A slice of envs stepped in a row: the only code that calls an env or performs an autoreset.

A request is `(method, slot, env ids or None for all, payload)`, and gets exactly one reply: None where there is nothing
to say beyond what was written to the slots, else `(values, loose observations, failures, time)`.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv import infos
from vecenv.errors import EnvError
from vecenv.infos.tables import Tabulator
from vecenv.layout import Layout, Misfit
from vecenv.packing import (
    Packed,
    Packer,
    Unsendable,
    copy_data,
    pack_copy,
    pack_data,
    pack_for_parent,
    snapshot,
    unpack,
)
from vecenv.workers.failures import Failure
from vecenv.workers.results import Slots

Request = tuple[str, int, list[int] | None, Any]
Reply = tuple[Any, Any, list[Failure], float] | None
WRITES_ROWS = ("step", "step_timed", "reset")  # the methods whose results are in the slots

# Before it calls an env, a group writes `env id * len(PHASES) + phase` to status[0], where the parent can read it
# after a crash or during a hang.
PHASES = ("idle", "construct", "reset", "step", "autoreset", "call", "render", "close")
IDLE, CONSTRUCT, RESET, STEP, AUTORESET, CALL, RENDER, CLOSE = range(len(PHASES))

# What an env's next step has to deal with first.
_RUNNING = 0
_FLAGGED = 1  # it was reset within its last step, whose flags are still in the slots
_ENDED = 2
_LOST = 3  # it failed in mid-episode, and the caller has yet to be told

_NOTHING = object()


@dataclass(frozen=True)
class Rules:
    """What a group needs to know of the runner's options."""

    autoreset_mode: AutoresetMode
    info_keys: frozenset[Any] | None
    keep_going: bool  # after one env fails, go on to the others: the parent will restart it


@dataclass(frozen=True)
class Revival:
    """What an env is rebuilt from."""

    seed: int
    attributes: dict[str, tuple[Callable[..., None], Packed]]  # name -> (assign(env, value, name), value)
    reset_options: Packed | None
    last_obs: Packed | None  # None where the env was never reset
    flags: tuple[bool, bool]  # terminated and truncated, of its last result
    under_way: bool  # whether it was in mid-episode
    announce: bool  # set info["restarted"]


class Group:
    def __init__(
        self, ids: range, factories: Callable[[int], Callable[[], Any]], rules: Rules, status: Any, remote: bool
    ) -> None:
        """`factories(k)` gives the factory of the group's k-th env. `remote` says that results leave the process."""
        self.ids, self._factories, self._rules, self._status = ids, factories, rules, status
        self._seal: Packer = pack_for_parent if remote else pack_copy
        self._seal_result: Packer = pack_for_parent if remote else pack_data
        self._rows, self._table = range(len(ids)), Tabulator(ids).table
        self._step_marks = [i * len(PHASES) + STEP for i in ids]
        self._same_step = rules.autoreset_mode is AutoresetMode.SAME_STEP
        self._sifted = rules.info_keys is not None or rules.keep_going  # `_kept` has more to check than the type
        self.envs: list[Any] = [None] * len(ids)
        self._state = [_RUNNING] * len(ids)
        # The env's own object: slots cannot serve, since the caller may have written to the one that held it.
        self._last_obs: list[Any] = [_NOTHING] * len(ids)
        self._reset_options: list[Packed | None] = [None] * len(ids)
        self._revivals: dict[int, Revival] = {}
        self._never_reset: set[int] = set()  # of the rebuilt envs

    def attach(self, slots: Slots, rows: slice) -> None:
        """Write results to, and read actions from, these rows of the slots."""
        self._slots, self._own = slots, rows
        self._observations, self._action_layout = slots.plan.observations, slots.plan.actions
        self._columns = [[column[rows] for column in columns] for columns in slots.columns]
        self._writers = [self._observations.writer(columns) for columns in self._columns]
        # Memoryviews are quicker than arrays for one item, and refuse None and strings.
        self._rewards: Any = slots.reward[rows].data
        self._terminated: Any = slots.terminated[rows].data
        self._truncated: Any = slots.truncated[rows].data
        self._plain: tuple[Any, Any] = (_NOTHING, None)  # the last parts that named one shared array, and its rows

    def handle(self, request: Request) -> Reply:
        method, slot, ids, payload = request
        rows = self._rows if ids is None else [i - self.ids.start for i in ids]
        reply: Reply = getattr(self, method)(slot, rows, payload)
        self._status[0] = IDLE
        return reply

    # Requests

    def build(self, slot: int, rows: Sequence[int], payload: None) -> Reply:
        """Construct the envs. Their values are their spaces, left out where they equal the first env's."""

        def describe(k: int) -> Any:
            env = self._construct(k)
            spaces = (env.observation_space, env.action_space)
            for space in spaces:
                Layout(space)  # refuses what is nested too deeply to pickle
            if k and spaces == (self.envs[0].observation_space, self.envs[0].action_space):
                return None
            return (*spaces, dict(env.metadata), env.render_mode)

        return self._each(rows, describe, "its spaces or metadata")

    def apply(self, slot: int, rows: Sequence[int], payload: tuple[int, str, Packed, Mapping[int, Packed]]) -> Reply:
        """Run `function(env, *own, *args, **kwargs)` on each env, where `own` is its value if it has one."""
        phase, name, common, own = payload

        def run(k: int) -> Any:
            if k in self._never_reset:  # the caller had reset it, and may rely on that to render, say
                self._enter(k, RESET).reset(seed=self._revivals[k].seed, options=_opened(self._reset_options[k]))
                self._never_reset.remove(k)
            env = self._enter(k, phase)
            function, args, kwargs = copy_data(unpack(common))
            if self.ids[k] in own:
                args = (copy_data(unpack(own[self.ids[k]])), *args)
            return function(env, *args, **kwargs)

        return self._each(rows, run, f"the value of {name!r}", name if phase == CALL else "")

    def set_reset_options(self, slot: int, rows: Sequence[int], options: Mapping[int, Packed | None]) -> Reply:
        for k in rows:
            self._reset_options[k] = options[self.ids[k]]
        return None

    def revive(self, slot: int, rows: Sequence[int], revivals: Mapping[int, Revival]) -> Reply:
        """Discard envs. Each is built again by the next request for it, which then owns any failure to do so."""
        for k in rows:
            self._close(k)  # it has failed already, so a second failure is no news
            revival = self._revivals[k] = revivals[self.ids[k]]
            self._reset_options[k] = revival.reset_options
            self._last_obs[k] = _NOTHING if revival.last_obs is None else unpack(revival.last_obs)
            self._terminated[k], self._truncated[k] = revival.flags
            self._state[k] = _LOST if revival.under_way else _ENDED
            self._never_reset.add(k)
        return None

    def reset(self, slot: int, rows: Sequence[int], payload: tuple[Mapping[int, int | None], Packed]) -> Reply:
        """Reset the envs that `seeds` names. The other rows repeat their last observation."""
        seeds, options = payload
        notes, failures = [], []
        for k in rows:
            try:
                if self.ids[k] not in seeds:
                    self._repeat(k, slot)
                    continue
                info = self._reset(k, slot, RESET, seeds[self.ids[k]], options)
                self._set_outcome(k, False, False)
                self._state[k] = _RUNNING
                notes.append((self.ids[k], info))
            except Exception as error:
                failures.append(self._failure(k, error))
                if not self._rules.keep_going:
                    break
        return self._reply(slot, rows, notes, failures, "reset")

    def step(self, slot: int, rows: Sequence[int], parts: Sequence[Any] | None) -> Reply:
        envs, state, last_obs, rewards = self.envs, self._state, self._last_obs, self._rewards
        status, marks, write, first = self._status, self._step_marks, self._writers[slot], self.ids.start
        sifted = self._sifted
        notes: list[tuple[int, Any]] = []
        failures: list[Failure] = []
        plain = parts is self._plain[0] and rows is self._rows
        for k, action in zip(rows, self._plain[1].copy() if plain else self._actions(rows, parts)):  # noqa: B905
            try:
                if state[k] and self._step_border(k, slot, notes):
                    continue
                status[0] = marks[k]
                obs, reward, terminated, truncated, info = envs[k].step(action)
                write(k, obs)
                last_obs[k] = obs
                try:
                    rewards[k] = reward
                except (TypeError, ValueError):
                    rewards[k] = _as_reward(reward)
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
        if not failures and self._observations.fixed:
            if not notes:
                return None
            if len(notes) == len(envs) and rows is self._rows and (table := self._table([note[1] for note in notes])):
                return table, None, failures, 0.0
        return self._reply(slot, rows, notes, failures, "step")

    def step_timed(self, slot: int, rows: Sequence[int], parts: Sequence[Any] | None) -> Reply:
        """A step whose reply always says when it finished."""
        return self.step(slot, rows, parts) or (None, None, [], time.monotonic())

    def close(self) -> list[Failure]:
        failures = [failure for k in self._rows if (failure := self._close(k))]
        self._status[0] = IDLE
        return failures

    # One env

    def _construct(self, k: int) -> Any:
        self._status[0] = self.ids[k] * len(PHASES) + CONSTRUCT
        env = self._factories(k)()
        if not isinstance(env, gym.Env):
            raise TypeError(f"the factory must return a gymnasium.Env, got {env!r}")
        inner = env.unwrapped
        for i, other in zip(self.ids, self.envs, strict=True):
            if other is not None and other.unwrapped is inner:
                raise ValueError(
                    f"the factories of envs {i} and {self.ids[k]} returned the same env object. Each call must make "
                    "a new one: `lambda: gym.make(...)`, not `lambda: env`"
                )
        if k in self._revivals:
            for name, (assign, value) in self._revivals[k].attributes.items():
                assign(env, copy_data(unpack(value)), name)
        self.envs[k] = env
        return env

    def _enter(self, k: int, phase: int) -> Any:
        env = self.envs[k] if self.envs[k] is not None else self._construct(k)
        self._status[0] = self.ids[k] * len(PHASES) + phase
        return env

    def _close(self, k: int) -> Failure | None:
        if self.envs[k] is None:
            return None
        env, self.envs[k] = self._enter(k, CLOSE), None
        try:
            env.close()
        except Exception as error:
            return self._failure(k, error)
        return None

    def _reset(self, k: int, slot: int, phase: int, seed: int | None, options: Packed | None) -> dict[Any, Any]:
        env = self._enter(k, phase)
        revival = self._revivals.get(k)
        if revival and seed is None:
            seed = revival.seed
        # As in Gymnasium, an autoreset with nothing to pass calls a bare reset().
        bare = phase == AUTORESET and seed is None and options is None
        result = env.reset() if bare else env.reset(seed=seed, options=_opened(options))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"reset() must return (observation, info), got a {type(result).__name__}")
        self._writers[slot](k, result[0])
        self._last_obs[k], info = result[0], self._kept(result[1])
        if revival:
            del self._revivals[k]
            self._never_reset.discard(k)
            if revival.announce:
                info = {**info, "restarted": True}
        return info

    def _repeat(self, k: int, slot: int) -> None:
        self._status[0] = self.ids[k] * len(PHASES) + RESET
        if self._last_obs[k] is not _NOTHING:
            self._writers[slot](k, self._last_obs[k])
            return
        for column, blank in zip(self._columns[slot], self._observations.empty(1), strict=True):
            column[k] = blank[0]

    def _step_border(self, k: int, slot: int, notes: list[tuple[int, Any]]) -> bool:
        """Deal with what the env's last step left. Says whether that took the place of this step."""
        state = self._state[k]
        self._set_outcome(k, False, False)
        self._state[k] = _RUNNING
        if state == _FLAGGED:
            return False
        if state == _ENDED:
            info = self._reset(k, slot, AUTORESET, None, self._reset_options[k])
        else:
            self._enter(k, STEP)
            self._repeat(k, slot)
            self._revivals[k] = replace(self._revivals[k], announce=False)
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
        return final | self._reset(k, slot, AUTORESET, None, self._reset_options[k])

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

    def _actions(self, rows: Sequence[int], parts: Sequence[Any] | None) -> Iterator[Any]:
        """Each env's action, its own to keep. See `actions.py` for the forms of a part."""
        if parts is None:  # only envs that were just revived, which ignore theirs
            return itertools.repeat(None)
        columns: list[Iterable[Any]] = []
        for index, part in enumerate(parts):
            if type(part) is str:
                shared = self._slots.actions(index, part)[self._own]
                if not self._action_layout.nested:
                    self._plain = (parts, shared)
                columns.append(shared.copy() if rows is self._rows else shared[rows])
            elif part[0] is None:
                columns.append(unpack(part[1]))
            else:
                shape = (len(rows), *self._action_layout.leaves[index].shape)
                columns.append(np.ndarray(shape, part[0], part[1]).copy())
        return self._action_layout.values(columns, len(rows))

    def _each(self, rows: Sequence[int], work: Callable[[int], Any], what: str, doing: str = "") -> Reply:
        values = {}
        for k in rows:
            try:
                values[self.ids[k]] = self._sealed(self._seal_result, work(k), k, what)
            except Exception as error:
                return values, None, [self._failure(k, error, doing)], 0.0
        return values, None, [], 0.0

    def _sealed(self, seal: Packer, value: Any, k: int, what: str) -> Packed:
        try:
            return seal(value)
        except Exception as error:
            raise Unsendable(self.ids[k], what, error) from error

    def _reply(
        self, slot: int, rows: Sequence[int], notes: list[tuple[int, Any]], failures: list[Failure], phase: str
    ) -> Reply:
        self._status[0] = IDLE
        try:
            loose = (
                {
                    index: [
                        self._sealed(self._seal, column[k], k, f"the observation {leaf.name}".strip()) for k in rows
                    ]
                    for index, (leaf, column) in enumerate(
                        zip(self._observations.leaves, self._columns[slot], strict=True)
                    )
                    if not leaf.fixed
                }
                if not self._observations.fixed
                else None
            )
            return infos.pack(notes, self._seal), loose, failures, time.monotonic()
        except Unsendable as error:
            return None, None, [*failures, unsendable(error, phase)], 0.0

    def _failure(self, k: int, error: Exception, doing: str = "") -> Failure:
        ids, phase = [self.ids[k]], PHASES[self._status[0] % len(PHASES)]
        if isinstance(error, Unsendable):
            return unsendable(error, phase)
        if isinstance(error, _Reserved):
            advice = "info['restarted'] is how max_restarts marks a rebuilt env. Rename it, or drop it with info_keys"
            return Failure(EnvError(f"env {ids[0]}, in {phase}: {advice}", ids, phase), ids, phase, ours=True)
        if isinstance(error, Misfit):
            what = "reward" if isinstance(error, _RewardMisfit) else "observation"
            return Failure(error.named(what, ids, phase), ids, phase, ours=True)
        return Failure(error, ids, phase, doing)


def unsendable(error: Unsendable, phase: str) -> Failure:
    named = EnvError(f"env {error.env_id}, in {phase}: {error}", [error.env_id], phase)
    return Failure(named, [error.env_id], phase, ours=True)


def _opened(options: Packed | None) -> Any:
    return None if options is None else copy_data(unpack(options))


class _Reserved(Exception):
    pass


class _RewardMisfit(Misfit):
    pass


def _as_reward(reward: Any) -> float:
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise _RewardMisfit((), "one number", repr(reward))
    return float(array.item())
