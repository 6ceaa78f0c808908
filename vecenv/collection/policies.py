"""What a policy is given and gives back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecenv.data import infos
from vecenv.data.layout import Layout, Leaf, Misfit, object_array
from vecenv.data.tensors import to_numpy


@dataclass
class Decision:
    """A batch of actions, and `extras` to store with the transitions: a dict of arrays with one row for each.

    Under `initial_state`, `state` is what `context.state` will be at these envs' next step. `priority` has a number
    for each row, which it starts with in a `Prioritized` buffer.
    """

    action: Any
    extras: Mapping[str, Any] | None = None
    state: Any = None
    priority: Any = None


@dataclass
class Context:
    """The second argument of a policy under `pass_context` or `initial_state`. Its rows are those of `obs`."""

    env_ids: np.ndarray
    first: np.ndarray  # True where `obs` starts an episode
    info: dict[str, Any] = field(default_factory=dict)
    state: Any = None  # what the policy returned at each env's last step; `initial_state` where `first`
    reward: Any = None  # of each env's last step; zero where `first`
    action: Any = None  # likewise


def checked(answer: Any, actions: Layout, ids: np.ndarray, first_env: int = 0, chunk: int | None = None) -> Decision:
    """What a policy returned for the envs `ids`, as NumPy arrays with a row for each: an action, or `chunk`."""
    decision = Decision(answer)
    if isinstance(answer, Decision):
        extras = None if answer.extras is None else _checked_extras(answer.extras, len(ids))
        priority = None if answer.priority is None else _checked_priority(answer.priority, len(ids))
        decision = Decision(answer.action, extras, answer.state, priority)
    if chunk is None and not actions.nested and actions.fixed:
        action = decision.action = to_numpy(decision.action)
        if type(action) is np.ndarray and action.shape == (len(ids), *actions.leaves[0].shape):
            return decision
    try:
        parts = zip(actions.leaves, actions.flatten(decision.action), strict=True)
        decision.action = actions.batch([_checked_column(leaf, part, len(ids), chunk) for leaf, part in parts])
    except Misfit as misfit:
        raise misfit.named("policy's action", ids + first_env, "step") from None
    return decision


def take_rows(decision: Decision, actions: Layout, rows: np.ndarray) -> Decision:
    """Some rows of a decision, as copies, without its state."""
    return Decision(
        None if decision.action is None else actions.take(decision.action, rows),
        None if decision.extras is None else infos.take(decision.extras, rows),
        priority=None if decision.priority is None else decision.priority[rows],
    )


def _checked_column(leaf: Leaf, part: Any, rows: int, chunk: int | None) -> np.ndarray:
    column = np.asarray(to_numpy(part)) if leaf.fixed else object_array(part)
    found = f"shape {column.shape}"
    if chunk is None:
        if column.shape != (shape := (rows, *leaf.shape)):
            raise Misfit(leaf.path, f"shape {shape}, one row for each row of obs", found)
        return column
    if column.ndim < 2 or column[:, :chunk].shape != (rows, chunk, *leaf.shape):
        sizes = ", ".join(map(str, (rows, f"{chunk} or more", *leaf.shape)))
        raise Misfit(leaf.path, f"shape ({sizes}), as chunk={chunk} asks for each row of obs", found)
    return column[:, :chunk]


def _checked_priority(given: Any, rows: int) -> np.ndarray:
    priority = np.asarray(to_numpy(given))
    if priority.shape not in ((), (rows,)):
        raise ValueError(f"priority must be a number, or one for each of obs' {rows} rows, got shape {priority.shape}")
    return np.full(rows, priority)


def _checked_extras(extras: Any, rows: int, name: str = "extras") -> dict[str, Any]:
    """With tensors as arrays. Refuses extras whose rows would be given to the wrong envs."""
    if not isinstance(extras, Mapping):
        raise TypeError(f"{name} must be a dict of arrays, got a {type(extras).__name__}")
    plain = {}
    for key, given in extras.items():
        value = to_numpy(given)
        if type(value) is np.ndarray and value.ndim and len(value) == rows:
            pass
        elif isinstance(value, Mapping):
            value = _checked_extras(value, rows, f"{name}[{key!r}]")
        elif isinstance(value, tuple) and any(getattr(item, "ndim", 0) for item in value):
            raise TypeError(f"{name}[{key!r}] is a tuple of arrays. Use a dict, such as {{'h': h, 'c': c}}")
        elif (isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0) and len(value) != rows:
            raise ValueError(
                f"{name}[{key!r}] has {len(value)} rows, but obs had {rows}. Give one for each row of obs; "
                "with pass_context, context.env_ids says which envs those are"
            )
        plain[key] = value
    return plain
