"""The state of an env's layers, or of a vector env's: each wrapper, and the env beneath them all.

A layer with `state_dict` and `load_state_dict` methods is asked. Of any other, the attributes that are data are taken.
"""

from __future__ import annotations

import enum
import inspect
import logging
import types
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from vecenv import states
from vecenv.packing import snapshot

Layers = dict[str, Any]  # by name, outermost first

# How it was made, and clock readings that mean nothing in another process.
_LEFT_OUT = frozenset(
    {"env", "_saved_kwargs", "_cached_spec", "spec", "metadata", "_metadata", "render_mode"}
    | {"episode_start_time", "episode_start_times"}
)
_FIXTURES = (gym.Space, gym.Env, gym.vector.VectorEnv, types.ModuleType, np.dtype, enum.Enum, logging.Logger)


def of(env: Any) -> Layers:
    """The last is the env itself."""
    layers, seen = {}, Counter[str]()
    while True:
        seen[name := type(env).__name__] += 1
        layers[name if seen[name] == 1 else f"{name}#{seen[name]}"] = env
        if not isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper)):
            return layers
        env = env.env


def wrappers(env: Any) -> Layers:
    return dict(list(of(env).items())[:-1])


def saves_itself(layer: Any) -> bool:
    """Looked up statically, since a wrapper may pass unknown names on."""
    return all(inspect.getattr_static(layer, name, None) is not None for name in ("state_dict", "load_state_dict"))


def with_memory(env: Any) -> Layers:
    """The wrappers whose state is known to outlast an episode."""
    return {
        name: layer
        for name, layer in wrappers(env).items()
        if saves_itself(layer) or any(isinstance(value, RunningMeanStd) for value in vars(layer).values())
    }


def save(layers: Layers) -> dict[str, Any]:
    return {
        name: {"own": snapshot(layer.state_dict())} if saves_itself(layer) else {"attributes": _attributes(layer)}
        for name, layer in layers.items()
    }


def load(layers: Layers, saved: Mapping[str, Any]) -> None:
    """From the inside out. Layers that only one side has are passed over."""
    for name, layer in reversed(layers.items()):
        state = snapshot(saved.get(name, {}))
        if "own" in state and saves_itself(layer):
            layer.load_state_dict(state["own"])
        for key, (kind, value) in state.get("attributes", {}).items():
            layer.__dict__[key] = _thawed(kind, value)


def unsaved(layers: Layers) -> list[str]:
    """The attributes that `save` has to leave out, and that may be state. Gymnasium's own wrappers have none."""
    return [
        f"{name}.{key}"
        for name, layer in layers.items()
        if not saves_itself(layer) and not type(layer).__module__.startswith("gymnasium.")
        for key, value in vars(layer).items()
        if not (key in _LEFT_OUT or callable(value) or isinstance(value, _FIXTURES) or _frozen(value))
    ]


def checksum(layer: Any) -> int:
    return states.checksum(sorted(_attributes(layer).items()))


def _attributes(layer: Any) -> dict[str, tuple[str, Any]]:
    return {key: held for key, value in vars(layer).items() if key not in _LEFT_OUT and (held := _frozen(value))}


def _frozen(value: Any) -> tuple[str, Any] | None:
    """A kind and a copy, or None for what is not data."""
    if type(value) is RunningMeanStd:
        return "statistics", snapshot(vars(value))
    if type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return "generator", value.bit_generator.state
    if type(value) is deque:
        return ("deque", snapshot((list(value), value.maxlen))) if all(map(_is_data, value)) else None
    return ("value", snapshot(value)) if _is_data(value) else None


def _thawed(kind: str, value: Any) -> Any:
    if kind == "statistics":
        vars(statistics := RunningMeanStd()).update(value)
        return statistics
    if kind == "generator":
        (generator := np.random.Generator(np.random.PCG64())).bit_generator.state = value
        return generator
    return deque(*value) if kind == "deque" else value


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(map(_is_data, value.items() if type(value) is dict else value))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype.kind in "biufcSU")
    return value is None or type(value) in (bool, int, float, complex, str, bytes)
