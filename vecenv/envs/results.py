"""The block of memory that holds a runner's results and actions, and the leases on it.

    | reward | flags | kind | unscaled | actions | observation slot 0 | slot 1 | slot 2 | slot 3 |
      written by workers, copied out     parent    spare: copied out    lent to the caller, no copy

Every array has one row per env. An env's rows belong to its worker from the parent's request until the worker's
reply, and to the parent otherwise; the channel that carries the two orders the writes. A lent slot belongs to the
caller, who may write to it: it is neither read nor named in a request until the last view of it is gone.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv import system
from vecenv.data.layout import Layout
from vecenv.data.packing import Packed, unpack_of_env
from vecenv.system.machine import available_memory, describe_bytes

SPARE = 0
# A loop holds the last result while it asks for the next, and often the one before it too.
_LENDABLE = 3
# Below this many bytes a batch, a copy costs less than a lease, whose changing slot makes each request a new one.
_LEND_FROM = 512 * 1024
# Actions keep the caller's dtype. Rows are spaced for the widest, so that two dtypes in flight never overlap.
ACTION_ITEMSIZE = 8
_ALIGN = 64

_shared: weakref.WeakSet[ResultBlock] = weakref.WeakSet()


class Kind:
    """What an env's last result was. The group decides that, and all above it read the block's column."""

    STEP = 0  # a real one
    FILLER = 1  # a reset, or one that took the place of a step
    LOST = 2  # the env failed, so its episode is lost, and the result stands in
    OPEN_END = 3  # a real step that ended its episode. Only the next one shows whether the env resets or plays on


class BlockPlan:
    """Where each array lies in the block."""

    def __init__(
        self, observations: Layout, actions: Layout, num_envs: int, count: int, reward_shape: tuple[int, ...] = ()
    ) -> None:
        self.observations, self.actions, self.num_envs, self.count = observations, actions, num_envs, count
        self.reward_shape = reward_shape
        widths = [8 * math.prod(reward_shape), 1, 1, 8 * math.prod(reward_shape), 1]
        widths += [math.prod(leaf.shape) * ACTION_ITEMSIZE * leaf.fixed for leaf in actions.leaves]
        self.head_offsets, self.head_size = self._pack(widths)
        self.leaf_offsets, self.slot_size = self._pack([leaf.nbytes * leaf.fixed for leaf in observations.leaves])
        self.size = self.head_size + count * self.slot_size

    def _pack(self, row_sizes: list[int]) -> tuple[list[int], int]:
        offsets, end = [], 0
        for size in row_sizes:
            offsets.append(end)
            end += -(-size * self.num_envs // _ALIGN) * _ALIGN
        return offsets, end

    def for_own_rows(self, num_envs: int) -> BlockPlan:
        """The plan of a worker that shares no memory."""
        return BlockPlan(self.observations, self.actions, num_envs, 1, self.reward_shape)

    @classmethod
    def fit(
        cls, observations: Layout, actions: Layout, num_envs: int, copies: int, reward_shape: tuple[int, ...] = ()
    ) -> BlockPlan:
        """The fastest plan that fits in memory beside `copies` batches of observations held elsewhere."""
        least = cls(observations, actions, num_envs, 1, reward_shape)
        needed, available = least.size + copies * least.slot_size, available_memory()
        if needed > available:
            raise MemoryError(
                f"{num_envs} envs with {describe_bytes(observations.nbytes)} of observation each need "
                f"{describe_bytes(needed)} of memory, and {describe_bytes(available)} is available. "
                "Use fewer envs, or shrink the observations in a wrapper"
            )
        roomy = needed + _LENDABLE * least.slot_size <= available / 2
        lends = roomy and least.slot_size >= _LEND_FROM
        return cls(observations, actions, num_envs, 1 + _LENDABLE, reward_shape) if lends else least


def _private_memory(size: int) -> memoryview:
    memory = np.zeros(size + _ALIGN, np.uint8)
    start = -memory.ctypes.data % _ALIGN
    return memory[start : start + size].data


class ResultBlock:
    """One process's views of the block. Leaves of no fixed size have columns of objects, private to the process."""

    def __init__(self, plan: BlockPlan, memory: Any = None, shared: bool = False) -> None:
        """With no `memory`, it has its own. `shared` says that other processes write to it."""
        self.plan, self.memory = plan, _private_memory(plan.size) if memory is None else memory
        n = plan.num_envs
        self.reward = np.ndarray((n, *plan.reward_shape), np.float64, self.memory, plan.head_offsets[0])
        self.terminated = np.ndarray(n, bool, self.memory, plan.head_offsets[1])
        self.truncated = np.ndarray(n, bool, self.memory, plan.head_offsets[2])
        self.unscaled = np.ndarray(self.reward.shape, np.float64, self.memory, plan.head_offsets[3])  # see `Tap`
        self.kind = np.ndarray(n, np.int8, self.memory, plan.head_offsets[4])
        self.columns = [self._columns(self._root(slot)) for slot in range(plan.count)]
        self._views: dict[tuple[int, int, int], list[memoryview]] = {}
        self._actions: dict[tuple[int, str], np.ndarray] = {}
        self._leases: dict[int, Any] = dict.fromkeys(range(1, plan.count), _no_lease)
        plain = plan.count == 1 and plan.observations.fixed and not plan.observations.nested
        self._whole = self.columns[SPARE][0] if plain else None  # the one array that holds every batch, if one does
        if shared:
            _shared.add(self)
            system.at_fork(before=_before_fork)

    def _root(self, slot: int) -> np.ndarray:
        # Its base is not an array, so NumPy makes it the base of every view, and of views of those.
        plan = self.plan
        return np.frombuffer(self.memory, np.uint8, plan.slot_size, plan.head_size + slot * plan.slot_size)

    def _columns(self, root: np.ndarray) -> list[np.ndarray]:
        n = self.plan.num_envs
        return [
            np.ndarray((n, *leaf.shape), leaf.dtype, root, offset) if leaf.fixed else np.empty(n, object)
            for leaf, offset in zip(self.plan.observations.leaves, self.plan.leaf_offsets, strict=True)
        ]

    def actions(self, index: int, dtype: str) -> np.ndarray:
        """The rows of one action leaf, read as `dtype`."""
        view = self._actions.get((index, dtype))
        if view is None:
            shape = self.plan.actions.leaves[index].shape
            strides = (math.prod(shape) * ACTION_ITEMSIZE, *np.empty(shape, dtype).strides)
            offset = self.plan.head_offsets[5 + index]
            view = np.ndarray((self.plan.num_envs, *shape), dtype, self.memory, offset, strides)
            self._actions[index, dtype] = view
        return view

    def unscaled_rewards(self, normalised: list[int]) -> np.ndarray | None:
        """Every env's last reward as it was before any normalising, given the rows of the envs that have some."""
        if not normalised:
            return None
        rewards = self.reward.copy()
        rewards[normalised] = self.unscaled[normalised]
        return rewards

    def free_slot(self) -> int:
        """A slot for a whole batch: one that can be lent if there is any, else the spare."""
        for slot, lease in self._leases.items():
            if lease() is None:
                return slot
        return SPARE

    def observations(self, slot: int, rows: np.ndarray | None = None) -> Any:
        """A batch that is the caller's own: a copy of the spare slot, or a lease on another."""
        if rows is None and self._whole is not None:
            return self._whole.copy()
        layout, columns = self.plan.observations, self.columns[slot]
        if rows is not None:
            return layout.batch([column[rows] for column in columns])
        if slot == SPARE:
            return layout.batch([column.copy() for column in columns])
        root = self._root(slot)
        self._leases[slot] = weakref.ref(root)
        views = zip(layout.leaves, self._columns(root), columns, strict=True)
        return layout.batch([view if leaf.fixed else own for leaf, view, own in views])

    def retire_lent_slots(self) -> None:
        """A forked child may hold a lent slot for ever, and the parent cannot see when it lets go."""
        self._leases = {slot: lease for slot, lease in self._leases.items() if lease() is None}

    def _fixed(self, slot: int) -> list[np.ndarray]:
        leaves = zip(self.plan.observations.leaves, self.columns[slot], strict=True)
        head = self.reward, self.terminated, self.truncated, self.kind, self.unscaled
        return [*head, *[column for leaf, column in leaves if leaf.fixed]]

    def _bytes(self, slot: int, start: int, stop: int) -> list[memoryview]:
        """Views of a worker's rows, which it sends with every step."""
        if (key := (slot, start, stop)) not in self._views:
            self._views[key] = [array[start:stop].reshape(-1).view(np.uint8).data for array in self._fixed(slot)]
        return self._views[key]

    def export(self, rows: Sequence[int] | None) -> list[Any]:
        """The results in these rows of the spare slot as flat bytes, for a worker that shares no memory."""
        if rows is None:
            return self._bytes(SPARE, 0, self.plan.num_envs)
        return [array[rows].reshape(-1).view(np.uint8) for array in self._fixed(SPARE)]

    def absorb(self, slot: int, rows: slice | list[int], data: Any) -> None:
        """Copy in what `export` gave."""
        offset = 0
        if isinstance(rows, slice):
            for view in self._bytes(slot, rows.start, rows.stop):
                view[:] = data[offset : (offset := offset + len(view))]
            return
        for array in self._fixed(slot):
            part = np.ndarray((len(rows), *array.shape[1:]), array.dtype, data, offset)
            array[rows] = part
            offset += part.nbytes

    def absorb_objects(self, slot: int, ids: Sequence[int], objects: dict[int, list[Packed]]) -> None:
        """Unpack a reply's observations of no fixed size."""
        for index, items in objects.items():
            for i, item in zip(ids, items, strict=True):
                self.columns[slot][index][i] = unpack_of_env(item, i, "the observation")


def _no_lease() -> None:
    """Stands in for a dead weak reference."""


def _before_fork() -> None:
    for block in list(_shared):
        block.retire_lent_slots()
