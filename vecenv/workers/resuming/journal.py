"""What each env has been given since its last reset, and what it was told before: enough to play it again.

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

from vecenv.packing import Packed, Packer, unpack

# An episode is played again up to this many steps and calls, which is more than Atari's longest has frames.
MOST_STEPS = 120_000
MOST_BYTES = 32 << 20  # of one env's actions, and again of its calls' arguments
# Past either of these, only the newest of the earlier episodes' commands of each name is kept.
_MOST_COMMANDS, _MOST_COMMAND_BYTES = 1000, 1 << 20
_CHECK_EVERY = 256  # step requests
_SEEDS = 2**31  # some simulators take no more

NEVER_RESET, TOO_LONG = "was never reset", "was in an episode too long to play again"
Entry = tuple[Any, ...]  # a method of `Journal`, by name, and its arguments


def set_attr(env: Any, value: Any, name: str) -> None:
    env.set_wrapper_attr(name, value)


class Order(NamedTuple):
    """An attribute that was set, a method that was called, or a reset that a wrapper kept from the env beneath."""

    kind: str  # "set"; "reset"; "command", a call that returned None; "request", another with arguments; or "query"
    name: str
    value: Packed  # the attribute's, (args, kwargs), or the reset's options
    assign: Callable[..., None] = set_attr

    def size(self) -> int:
        try:
            return len(self.value if isinstance(self.value, bytes) else pickle.dumps(self.value))
        except Exception:  # in the caller's own process, arguments need not pickle
            return 0


@dataclass(slots=True)
class Record:
    """One env's."""

    seed: int = field(default_factory=lambda: secrets.randbelow(_SEEDS))
    episode: int = -1  # since that seed was given
    options: Packed | None = None  # of the episode's reset
    memory: Packed | None = None  # of the wrappers that outlast an episode, before that reset
    standing: list[Order] = field(default_factory=list)  # from before that reset
    actions: list[Any] = field(default_factory=list)  # each the one leaf's, or a tuple with an item for each leaf
    orders: list[tuple[int, Order]] = field(default_factory=list)  # since that reset, each after so many actions
    order_bytes: int = 0
    gap: str | None = NEVER_RESET  # why the episode cannot be played again
    digest: int | None = None  # of the observation that it must lead to, where the parent does not see those
    rider: Any = None  # what an actor's driver knew of the env at that point
    _line: tuple[int, ...] = ()  # the seed, and the start and stride that it gives

    def episode_seed(self, later: int = 0) -> int:
        """The first is the seed itself, as without `resumable`. The stride is odd, so no later one repeats."""
        if (episode := self.episode + later) <= 0:
            return self.seed
        if not self._line or self._line[0] != self.seed:
            self._line = (self.seed, *np.random.SeedSequence(self.seed).generate_state(2).tolist())
        return (self._line[1] + episode * (self._line[2] | 1)) % _SEEDS

    def lasting(self) -> list[Order]:
        """The orders whose effect may outlast the episode."""
        orders = [*self.standing, *(order for _, order in self.orders if order.kind not in ("query", "reset"))]
        commands = [order for order in orders if order.kind == "command"]
        few = len(commands) <= _MOST_COMMANDS and sum(map(Order.size, commands)) <= _MOST_COMMAND_BYTES
        newest = {order[:2]: place for place, order in enumerate(orders)}
        return [one for place, one in enumerate(orders) if newest[one[:2]] == place or (few and one.kind == "command")]

    def forget(self, gap: str | None) -> None:
        """Drop the episode so far."""
        if self.orders:
            self.standing, self.orders, self.order_bytes = self.lasting(), [], 0
        self.actions.clear()
        self.gap = gap

    def saved(self) -> dict[str, Any]:
        """As it lies in a state."""
        saved = {"seed": self.seed, "episode": self.episode, "gap": self.gap}
        if self.gap:
            return saved | {"standing": saved_orders(self.lasting())}
        nested = bool(self.actions) and type(self.actions[0]) is _Leaves
        return saved | {
            "standing": saved_orders(self.standing),
            "options": _unpacked(self.options),
            "memory": _unpacked(self.memory),
            "steps": len(self.actions),
            "actions": [_column(leaf) for leaf in (zip(*self.actions, strict=True) if nested else [self.actions])],
            "orders": [(step, *saved_orders([order])[0]) for step, order in self.orders],
        }

    @classmethod
    def loaded(cls, saved: dict[str, Any], pack: Packer) -> Record:
        record = cls(standing=[Order(kind, name, pack(value)) for kind, name, value in saved["standing"]])
        record.gap = saved["gap"]
        if "seed" in saved:
            record.seed, record.episode = saved["seed"], saved["episode"]
        if not record.gap:
            record.options = None if saved["options"] is None else pack(saved["options"])
            record.memory = None if saved["memory"] is None else pack(saved["memory"])
            record.actions = list(_rows(saved["actions"], saved["steps"]))
            record.orders = [(step, Order(kind, name, pack(value))) for step, kind, name, value in saved["orders"]]
            record.order_bytes = sum(order.size() for _, order in record.orders)
        return record


class Journal:
    """The records of the envs `first` and after. Its methods take env ids."""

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

    def begin(self, i: int, seed: int, episode: int, options: Packed | None, memory: Packed | None) -> None:
        record = self._records[i - self._first]
        record.forget(None)
        record.seed, record.episode, record.options, record.memory = seed, episode, options, memory
        if self.outbox is not None:
            self.outbox.append(("begin", i, seed, episode, options, memory))

    def prolong(self, i: int, options: Packed, in_place_of_step: bool) -> None:
        """An episode has begun that can be played again only after the ones before it."""
        record = self[i]
        record.episode += 1
        del record.actions[len(record.actions) - in_place_of_step :]
        record.orders.append((len(record.actions), Order("reset", "reset", options)))
        self.bound(record)
        if self.outbox is not None:
            self.outbox.append(("prolong", i, options, in_place_of_step))

    def add_actions(self, ids: Sequence[int], columns: Sequence[Any]) -> None:
        """One for each env, as a column for each leaf. Nothing else may change the columns afterwards."""
        actions, first = self._actions, self._first
        whole = type(ids) is range
        lists = actions[ids[0] - first : ids[-1] + 1 - first] if whole else [actions[i - first] for i in ids]
        deque(map(list.append, lists, columns[0] if len(columns) == 1 else _rows(columns, len(ids))), 0)
        if self.outbox is not None:
            self.outbox.append(("add_actions", ids, columns))
        self._until_check -= 1
        if not self._until_check:
            self._until_check = _CHECK_EVERY
            for record in self._records:
                self.bound(record)

    def add_order(self, i: int, order: Order) -> None:
        record = self[i]
        record.orders.append((len(record.actions), order))
        record.order_bytes += order.size()
        self.bound(record)
        if self.outbox is not None:
            self.outbox.append(("add_order", i, order))

    def replace(self, i: int, record: Record) -> None:
        self._records[i - self._first], self._actions[i - self._first] = record, record.actions
        if self.outbox is not None:  # as it is now, since the entries that follow add to it
            self.outbox.append(("replace", i, copied(record)))

    def annotate(self, i: int, digest: int | None, rider: Any) -> None:
        self[i].digest, self[i].rider = digest, rider
        if self.outbox is not None:
            self.outbox.append(("annotate", i, digest, rider))

    def bound(self, record: Record) -> None:
        """Drop an episode that is past the limit."""
        if record.gap:
            record.forget(record.gap)
            return
        steps = len(record.actions)
        size = max(record.order_bytes, steps and steps * _size(record.actions[-1]))
        if steps + len(record.orders) > self._most_steps or size > MOST_BYTES:
            record.forget(TOO_LONG)


class _Leaves(tuple[Any, ...]):
    """An action of any number of leaves but one, which might itself be a tuple."""


def leaves_of(action: Any) -> Sequence[Any]:
    return action if type(action) is _Leaves else (action,)


def copied(record: Record) -> Record:
    """One that may grow apart from it."""
    return dataclasses.replace(record, actions=[*record.actions], orders=[*record.orders])


def saved_orders(orders: Iterable[Order]) -> list[tuple[str, str, Any]]:
    return [(order.kind, order.name, unpack(order.value)) for order in orders]


def _rows(columns: Sequence[Any], count: int) -> Iterable[Any]:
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


def _unpacked(packed: Packed | None) -> Any:
    return None if packed is None else unpack(packed)
