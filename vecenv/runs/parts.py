"""The kinds of part that a run has, and how the state of each is taken."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vecenv.buffers import ReplayBuffer, RolloutBuffer
from vecenv.collection.actors import Actors
from vecenv.collection.collector import Collector
from vecenv.runner import VectorEnv

VALUE = "a plain value"
# A model's methods; those of the generators of torch and NumPy, and of `numpy.random`; those of `random`.
_METHODS = (("state_dict", "load_state_dict"), ("get_state", "set_state"), ("getstate", "setstate"))


def accessors(part: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """The methods that give a part's state and take it back, if it has a pair."""
    for getter, setter in _METHODS:
        if callable(getattr(part, getter, None)) and callable(getattr(part, setter, None)):
            return getattr(part, getter), getattr(part, setter)
    return None


def kind_of(name: str, part: Any) -> str:
    """Text that is saved with a part, and that the receiver's must equal. A user's own class may be renamed."""
    for kind in (ReplayBuffer, RolloutBuffer, Collector, Actors, VectorEnv):
        if isinstance(part, kind):
            return f"a vecenv.{kind.__name__}"
    if hasattr(part, "writer") and hasattr(part, "save"):  # pickling it would save a handle, and no rows
        raise TypeError(f"{name} is a {type(part).__name__}, whose rows lie elsewhere. Use its own save and load")
    if isinstance(part, type) or accessors(part) is None:
        if hasattr(part, "state_dict"):
            raise TypeError(f"{name} must be an object with both state_dict and load_state_dict, got {part!r}")
        return VALUE
    if not type(part).__module__.startswith("torch.optim"):
        return "an object with a state"
    # These take the state of another class, or of other parameters, without a word.
    groups = getattr(part, "param_groups", ())
    shapes = [[tuple(parameter.shape) for parameter in group["params"]] for group in groups]
    return f"torch's {type(part).__name__}" + (f" of parameters shaped {shapes}" if shapes else "")
