"""What a policy is given and gives back, and the policy that acts at random."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from vecenv import infos
from vecenv.layout import Layout, Misfit, object_array
from vecenv.tensors import to_numpy


@dataclass
class Decision:
    """A batch of actions, and `extras` to store with the transitions: a dict of arrays with one row for each."""

    action: Any
    extras: Mapping[str, Any] | None = None


@dataclass
class Context:
    """The second argument of a policy under `pass_context`. Its rows are those of `obs`."""

    env_ids: np.ndarray
    first: np.ndarray  # True where `obs` starts an episode
    info: dict[str, Any] = field(default_factory=dict)


def checked(answer: Any, actions: Layout, ids: np.ndarray, first_env: int = 0) -> Decision:
    """What a policy returned for the envs `ids`, as a decision of NumPy arrays with one row for each."""
    action, extras = (answer.action, answer.extras) if isinstance(answer, Decision) else (answer, None)
    try:
        parts = zip(actions.leaves, actions.flatten(action), strict=True)
        columns = [np.asarray(to_numpy(part)) if leaf.fixed else object_array(part) for leaf, part in parts]
        for leaf, column in zip(actions.leaves, columns, strict=True):
            if column.shape != (shape := (len(ids), *leaf.shape)):
                raise Misfit(leaf.path, f"shape {shape}, one row for each row of obs", f"shape {column.shape}")
    except Misfit as misfit:
        raise misfit.named("policy's action", ids + first_env, "step") from None
    if extras is not None:
        _check_extras(extras, len(ids))
    return Decision(actions.batch(columns), extras)


def take_rows(decision: Decision, actions: Layout, rows: np.ndarray) -> Decision:
    """Some rows of a decision, as copies."""
    extras = None if decision.extras is None else infos.take(decision.extras, rows)
    return Decision(actions.take(decision.action, rows), extras)


def _check_extras(extras: Any, rows: int, name: str = "extras") -> None:
    """Refuse extras whose rows would be given to the wrong envs."""
    if not isinstance(extras, Mapping):
        raise TypeError(f"{name} must be a dict of arrays, got a {type(extras).__name__}")
    for key, value in extras.items():
        if isinstance(value, Mapping):
            _check_extras(value, rows, f"{name}[{key!r}]")
        elif isinstance(value, tuple) and any(getattr(item, "ndim", 0) for item in value):
            raise TypeError(f"{name}[{key!r}] is a tuple of arrays. Use a dict, such as {{'h': h, 'c': c}}")
        elif (isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0) and len(value) != rows:
            raise ValueError(
                f"{name}[{key!r}] has {len(value)} rows, but obs had {rows}. Give one for each row of obs; "
                "with pass_context, context.env_ids says which envs those are"
            )


class RandomActions:
    """Draws from the action space. Each env has a stream of its own, so its actions do not depend on the others'."""

    def __init__(self, layout: Layout, num_envs: int, seed: int | None, first_env: int = 0) -> None:
        self._layout = layout
        # A call of Space.sample costs as much as several cheap steps, so each draws many actions ahead.
        self._ahead = max(1, min(512, 8192 // max(layout.nbytes, 1))) if layout.fixed else 1
        self._spaces = [batch_space(copy.deepcopy(layout.space), self._ahead) for _ in range(num_envs)]
        children = np.random.SeedSequence(seed, n_children_spawned=first_env).spawn(num_envs)
        for space, child in zip(self._spaces, children, strict=True):
            space.seed(int(child.generate_state(1)[0]))
        self._drawn = layout.empty(num_envs * self._ahead)
        self._next = np.arange(num_envs) * self._ahead

    def __call__(self, env_ids: np.ndarray) -> Any:
        at = self._next[env_ids]
        offset = at % self._ahead
        if not offset.all():
            for i in env_ids[offset == 0].tolist():
                fresh = self._layout.columns(self._spaces[i].sample(), self._ahead)
                for drawn, column in zip(self._drawn, fresh, strict=True):
                    drawn[i * self._ahead : (i + 1) * self._ahead] = column
                self._next[i] = i * self._ahead
            at = self._next[env_ids]
        self._next[env_ids] = at + 1
        return self._layout.batch([drawn[at] for drawn in self._drawn])
