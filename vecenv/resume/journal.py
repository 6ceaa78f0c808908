"""For each env, a checkpoint from before one of its resets, and all that it has been given since.

A worker keeps the journal of its envs. Where a crashed worker may be replaced, every reply carries the entries that
are new, and the parent keeps a copy by making those same calls on a journal of its own.
"""

from __future__ import annotations

import dataclasses
import pickle
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vecenv.data.packing import Packed, Packer, unpack

# An env is played again for up to this many steps and calls, which is more than Atari's longest episode has frames.
MOST_STEPS = 140_000
MOST_BYTES = 40 << 20  # of one env's actions, and again of its calls' arguments
_CHECK_EVERY = 256  # step requests
_SEEDS = 2**31  # some simulators take no more

NEVER_RESET, TOO_LONG = "was never reset", "was in an episode too long to play again"
INTERRUPTED, RESTARTING = "was interrupted or had failed", "was being restarted"
Entry = tuple[Any, ...]  # a method of `Journal`, by name, and its arguments


def set_attr(env: Any, value: Any, name: str) -> None:
    env.set_wrapper_attr(name, value)


class RecordedCall(NamedTuple):
    """What was done to an env between two steps."""

    kind: str  # "reset"; "set", of an attribute; "call", of a method; or "effects", a call that is not made again
    name: str
    value: Packed | None  # the reset's options, the attribute's value, or (args, kwargs)
    seed: int | None = None
    effects: Sequence[tuple[str, str, Any]] = ()  # the scalars that a call changed: layer, attribute and value
    assign: Callable[..., None] = set_attr

    def size(self) -> int:
        try:
            return len(self.value if isinstance(self.value, bytes) else pickle.dumps(self.value))
        except Exception:  # in the caller's own process, arguments need not pickle
            return 0

    def saved(self) -> list[Any]:
        return [self.kind, self.name, None if self.value is None else unpack(self.value), self.seed, self.effects]

    @classmethod
    def loaded(cls, saved: Sequence[Any], pack: Packer, repeat_calls: bool) -> RecordedCall:
        kind, name, value, seed, effects = saved
        if kind == "call" and not repeat_calls:
            kind, value = "effects", None
        return cls(kind, name, None if value is None and kind != "set" else pack(value), seed, effects)


class Checkpoint(NamedTuple):
    snapshot: Packed
    assignments: list[RecordedCall]  # with the calls that a simulator has had
    was_reset: bool
    result: Packed | None = None  # the last observation and info, of one that was loaded in mid-episode


@dataclass(slots=True)
class Record:
    """One env's."""

    seed: int = field(default_factory=lambda: secrets.randbelow(_SEEDS))
    episode: int = -1  # since that seed was given
    checkpoint: Checkpoint | None = None
    actions: list[Any] = field(default_factory=list)  # each the one leaf's, or a tuple with an item for each leaf
    calls: list[tuple[int, RecordedCall]] = field(default_factory=list)  # each after so many actions
    call_bytes: int = 0
    unresumable_reason: str | None = NEVER_RESET  # why it cannot be played again
    checkpoint_due: float = 0.0  # by `time.perf_counter`
    digest: int | None = None  # of the observation that it must lead to, where the parent does not see those
    actor_state: Any = None  # what an actor knew of the env at that point
    _line: tuple[int, ...] = ()  # the seed, and the start and stride that it gives

    def episode_seed(self) -> int:
        """The first is the seed itself, as without `resumable`. The stride is odd, so no later one repeats."""
        if self.episode <= 0:
            return self.seed
        if not self._line or self._line[0] != self.seed:
            self._line = (self.seed, *np.random.SeedSequence(self.seed).generate_state(2).tolist())
        return (self._line[1] + self.episode * (self._line[2] | 1)) % _SEEDS

    def forget(self, reason: str | None) -> None:
        """Drop all that followed the checkpoint."""
        self.actions.clear()
        self.calls, self.call_bytes, self.unresumable_reason = [], 0, reason

    def copy(self) -> Record:
        """One that may grow apart from it."""
        return dataclasses.replace(self, actions=[*self.actions], calls=[*self.calls], checkpoint_due=0.0)

    def saved(self) -> dict[str, Any]:
        """What `load` takes."""
        snapshot, assignments, was_reset, _ = self.checkpoint  # type: ignore[misc]
        nested = bool(self.actions) and type(self.actions[0]) is _Leaves
        return {
            "checkpoint": [unpack(snapshot), [one.saved() for one in assignments], was_reset],
            "steps": len(self.actions),
            "actions": [_column(leaf) for leaf in (zip(*self.actions, strict=True) if nested else [self.actions])],
            "calls": [[step, call.saved()] for step, call in self.calls],
        }

    def load(self, saved: dict[str, Any], pack: Packer, repeat_calls: bool) -> None:
        snapshot, assignments, was_reset = saved["checkpoint"]
        loaded = [RecordedCall.loaded(one, pack, repeat_calls) for one in assignments]
        self.checkpoint, self.unresumable_reason = Checkpoint(pack(snapshot), loaded, was_reset), None
        self.actions = list(action_rows(saved["actions"], saved["steps"]))
        self.calls = [(step, RecordedCall.loaded(call, pack, repeat_calls)) for step, call in saved["calls"]]
        self.call_bytes = sum(call.size() for _, call in self.calls)


class Journal:
    """Its methods take env ids."""

    def __init__(self, ids: range, most_steps: int, copied: bool = False) -> None:
        """With `copied`, the calls made on it wait in `outbox`."""
        self._first, self._most_steps = ids.start, most_steps
        self._records = [Record() for _ in ids]
        self._actions = [record.actions for record in self._records]
        self._until_check = _CHECK_EVERY
        self.outbox: list[Entry] | None = [] if copied else None

    def __getitem__(self, i: int) -> Record:
        return self._records[i - self._first]

    def follow(self, entries: Iterable[Entry]) -> None:
        for name, *arguments in entries:
            getattr(self, name)(*arguments)

    def _send(self, *entry: Any) -> None:
        if self.outbox is not None:
            self.outbox.append(entry)

    def add_checkpoint(self, i: int, checkpoint: Checkpoint | None, unresumable_reason: str | None) -> None:
        self[i].forget(unresumable_reason)
        self[i].checkpoint = checkpoint
        self._send("add_checkpoint", i, checkpoint, unresumable_reason)

    def add_reset(self, i: int, seed: int, episode: int, options: Packed | None, in_place_of_step: bool) -> None:
        record = self._records[i - self._first]
        record.seed, record.episode, actions = seed, episode, record.actions
        if in_place_of_step and actions:
            actions.pop()
        record.calls.append((len(actions), RecordedCall("reset", "reset", options, record.episode_seed())))
        if self.outbox is not None:
            self.outbox.append(("add_reset", i, seed, episode, options, in_place_of_step))

    def add_actions(self, ids: Sequence[int], columns: Sequence[Any]) -> None:
        """One for each env, as a column for each leaf. Nothing else may change the columns afterwards."""
        actions, first = self._actions, self._first
        whole = type(ids) is range
        lists = actions[ids[0] - first : ids[-1] + 1 - first] if whole else [actions[i - first] for i in ids]
        deque(map(list.append, lists, columns[0] if len(columns) == 1 else action_rows(columns, len(ids))), 0)
        if self.outbox is not None:
            self.outbox.append(("add_actions", ids, columns))
        self._until_check -= 1
        if not self._until_check:
            self._until_check = _CHECK_EVERY
            for record in self._records:
                self.bound(record)

    def add_call(self, i: int, call: RecordedCall) -> None:
        """The next reset gets a checkpoint, so that no call of an earlier episode has to be made again."""
        record = self[i]
        record.calls.append((len(record.actions), call))
        record.call_bytes, record.checkpoint_due = record.call_bytes + call.size(), 0.0
        self.bound(record)
        self._send("add_call", i, call)

    def forget(self, ids: Iterable[int], reason: str) -> None:
        for i in ids:
            if self[i].unresumable_reason != NEVER_RESET:
                self[i].forget(reason)
                self[i].checkpoint_due = 0.0
                self._send("forget", [i], reason)

    def replace(self, i: int, record: Record) -> None:
        self._records[i - self._first], self._actions[i - self._first] = record, record.actions
        self._send("replace", i, record.copy())  # as it is now, since the entries that follow add to it

    def annotate(self, i: int, digest: int | None, actor_state: Any) -> None:
        self[i].digest, self[i].actor_state = digest, actor_state
        self._send("annotate", i, digest, actor_state)

    def bound(self, record: Record) -> None:
        """Ask for a checkpoint well before the limit, and drop what is past it."""
        steps = len(record.actions)
        size = max(record.call_bytes, steps and steps * _size(record.actions[-1]))
        share = max((steps + len(record.calls)) / self._most_steps, size / MOST_BYTES)
        if share > 1 / 8:
            record.checkpoint_due = 0.0
        if share > 1 or record.unresumable_reason:
            record.forget(record.unresumable_reason or TOO_LONG)


class _Leaves(tuple[Any, ...]):
    """An action of any number of leaves but one, which might itself be a tuple."""


def leaves_of(action: Any) -> Sequence[Any]:
    return action if type(action) is _Leaves else (action,)


def action_rows(columns: Sequence[Any], count: int) -> Iterable[Any]:
    if len(columns) == 1:
        return columns[0]  # type: ignore[no-any-return]
    return map(_Leaves, zip(*columns, strict=True) if columns else [()] * count)


def _column(items: Sequence[Any]) -> Any:
    """One array where its rows give back the same types and values, and else a list."""
    alike = {(type(item), getattr(item, "dtype", None), getattr(item, "shape", None)) for item in items}
    if len(alike) == 1 and (isinstance(items[0], np.generic) or (type(items[0]) is np.ndarray and items[0].ndim)):
        return np.array(items) if items[0].dtype.kind in "biuf" else list(items)
    return list(items)


def _size(action: Any) -> int:
    return sum(len(leaf) if isinstance(leaf, str) else getattr(leaf, "nbytes", 8) for leaf in leaves_of(action))
