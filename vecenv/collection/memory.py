"""What a policy is reminded of at each step: its own state, and each env's last action and reward."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.data.layout import Layout
from vecenv.data.packing import snapshot
from vecenv.data.tensors import is_tensor, to_numpy


class Memory:
    """A row for each env. A row goes back to its initial value when it is read at an episode's start."""

    def __init__(self, num_envs: int, actions: Layout, reward_shape: tuple[int, ...], initial_state: Any) -> None:
        self.stateful, self._initial_state = initial_state is not None, initial_state
        self._layout, self._actions, self._no_action = actions, actions.empty(num_envs), actions.empty(1)
        self._rewards = np.zeros((num_envs, *reward_shape))
        leaves = _leaves(initial_state, initial_state, "initial_state") if self.stateful else ()
        self._state = [_rows_of(name, leaf, num_envs) for name, leaf in leaves]

    def recall(self, ids: np.ndarray, first: np.ndarray) -> tuple[Any, np.ndarray, Any]:
        """Copies of these envs' state, reward and action."""
        if len(fresh := ids[first]):
            self._rewards[fresh] = 0
            for column, blank in zip(self._actions, self._no_action, strict=True):
                column[fresh] = blank
            for rows in self._state:
                rows.reset(fresh)
        state = _nest(self._initial_state, (rows.take(ids) for rows in self._state)) if self.stateful else None
        return state, self._rewards[ids], self._layout.batch([column[ids] for column in self._actions])

    def keep_state(self, ids: np.ndarray, state: Any) -> None:
        if state is None:
            raise ValueError("with initial_state, the policy must return vecenv.Decision(action, state=next_state)")
        for rows, (name, value) in zip(self._state, _leaves(self._initial_state, state, "state"), strict=True):
            if (shape := tuple(np.shape(value))) != (len(ids), *rows.shape):
                raise ValueError(
                    f"the policy's {name} has shape {shape}, but must have {(len(ids), *rows.shape)}: one row for each "
                    "row of obs, as in context.state. initial_state is one env's"
                )
            rows.put(ids, value)

    def keep_actions(self, ids: np.ndarray, actions: Any) -> None:
        for leaf, column, part in zip(self._layout.leaves, self._actions, self._layout.flatten(actions), strict=True):
            column[ids] = part if leaf.fixed else np.fromiter(map(snapshot, part), object, len(ids))

    def keep_rewards(self, ids: np.ndarray, rewards: np.ndarray) -> None:
        if rewards.shape[1:] != self._rewards.shape[1:]:  # envs of other libraries need not declare it
            self._rewards = np.zeros((len(self._rewards), *rewards.shape[1:]))
        self._rewards[ids] = rewards

    def saved(self, with_state: bool) -> list[dict[str, Any]]:
        """Each env's, as NumPy data."""
        everyone = np.arange(len(self._rewards))
        state = [to_numpy(rows.take(everyone)) for rows in self._state] if with_state and self.stateful else None
        return [
            {
                "state": state and [column[i] for column in state],
                "reward": self._rewards[i].copy(),
                "action": [snapshot(column[i]) for column in self._actions],
            }
            for i in everyone.tolist()
        ]

    def load(self, saved: Sequence[dict[str, Any] | None]) -> None:
        for i, one in enumerate(saved):
            if one is None:
                continue
            ids = np.array([i])
            self.keep_rewards(ids, np.array([one["reward"]]))
            for column, value in zip(self._actions, one["action"], strict=True):
                column[i] = value
            if self.stateful and one["state"] is not None:
                for rows, value in zip(self._state, one["state"], strict=True):
                    rows.put(ids, np.array([value]))


def require_state(initial_state: Any) -> None:
    """Refuse what cannot be a policy's initial state."""
    _shapes(initial_state)


def require_fit(initial_state: Any, progress: Sequence[dict[str, Any]] | None) -> None:
    """Refuse saved policy states that are unlike the receiver's."""
    own = _shapes(initial_state)
    for state in filter(None, map(saved_state, progress or ())):
        if (shapes := [np.shape(leaf) for leaf in state]) != own:
            raise ValueError(
                f"state was saved with an initial_state of shapes {shapes}, but the receiver's has {own or None}. "
                "Nothing was loaded"
            )


def saved_state(progress: dict[str, Any]) -> list[np.ndarray] | None:
    """The leaves of the policy's state in one env's progress, if it has them."""
    return (progress.get("memory") or {}).get("state")


def _shapes(initial_state: Any) -> list[tuple[int, ...]]:
    if initial_state is None:
        return []
    if not (leaves := list(_leaves(initial_state, initial_state, "initial_state"))):
        raise ValueError(f"initial_state={initial_state!r} holds no array. For a policy without state, leave it out")
    return [_rows_of(name, leaf, 0).shape for name, leaf in leaves]


class _Rows:
    """One leaf of the state, for every env, in NumPy."""

    def __init__(self, name: str, initial: Any, count: int) -> None:
        self._name, self.shape = name, tuple(initial.shape)
        self._initial, self._rows = self._allocate(initial, count)

    def _allocate(self, initial: Any, count: int) -> tuple[Any, Any]:
        return initial.copy(), initial[None].repeat(count, 0)

    def take(self, ids: np.ndarray) -> Any:
        return self._rows[ids]

    def reset(self, ids: np.ndarray) -> None:
        self._rows[ids] = self._initial

    def put(self, ids: np.ndarray, value: Any) -> None:
        value = np.asarray(to_numpy(value))
        self._require_cast(np.can_cast(value.dtype, self._rows.dtype, "same_kind"), value)
        self._rows[ids] = value

    def _require_cast(self, possible: bool, value: Any) -> None:
        if not possible:
            raise TypeError(
                f"the policy's state has dtype {value.dtype} where {self._name} has {self._rows.dtype}, which cannot "
                "hold it. Give both the same dtype"
            )


class _TorchRows(_Rows):
    def _allocate(self, initial: Any, count: int) -> tuple[Any, Any]:
        with sys.modules["torch"].inference_mode(False):  # else the rows could be written only in that mode
            return initial.detach().clone(), initial.detach().expand(count, *self.shape).clone()

    def put(self, ids: np.ndarray, value: Any) -> None:
        torch = sys.modules["torch"]
        value = value.detach() if is_tensor(value) else torch.tensor(to_numpy(value))
        self._require_cast(torch.can_cast(value.dtype, self._rows.dtype), value)
        self._rows[ids] = value.to(self._rows)


class _JaxRows(_Rows):
    def reset(self, ids: np.ndarray) -> None:
        self._rows = self._rows.at[ids].set(self._initial)

    def put(self, ids: np.ndarray, value: Any) -> None:
        jnp = sys.modules["jax.numpy"]
        value = jnp.asarray(to_numpy(value) if is_tensor(value) else value)
        inexact = [jnp.issubdtype(one.dtype, jnp.inexact) for one in (value, self._rows)]
        self._require_cast(inexact != [True, False], value)
        self._rows = self._rows.at[ids].set(value.astype(self._rows.dtype))


def _rows_of(name: str, leaf: Any, count: int) -> _Rows:
    if is_tensor(leaf):
        return _TorchRows(name, leaf, count)
    if (jax := sys.modules.get("jax")) and isinstance(leaf, jax.Array):
        return _JaxRows(name, leaf, count)
    if (array := np.asarray(leaf)).dtype.kind not in "biufc":
        raise TypeError(f"{name} must be an array or tensor of numbers, or a dict, tuple or list of them, got {leaf!r}")
    return _Rows(name, array, count)


def _leaves(like: Any, value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves of `value` with their names, in the order of `like`, whose nesting it must have."""
    if isinstance(like, Mapping):
        if not isinstance(value, Mapping) or set(value) != set(like):
            raise ValueError(f"the policy's {name} must be a dict with the keys {list(like)}, as in initial_state")
        for key in like:
            yield from _leaves(like[key], value[key], f"{name}[{key!r}]")
    elif isinstance(like, (tuple, list)):
        if not isinstance(value, (tuple, list)) or len(value) != len(like):
            raise ValueError(f"the policy's {name} must be a tuple or list of {len(like)}, as in initial_state")
        for index, item in enumerate(like):
            yield from _leaves(item, value[index], f"{name}[{index}]")
    elif like is not None:
        yield name, value


def _nest(like: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(like, Mapping):
        return {key: _nest(item, leaves) for key, item in like.items()}
    if isinstance(like, (tuple, list)):
        items = [_nest(item, leaves) for item in like]
        return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)
    return None if like is None else next(leaves)
