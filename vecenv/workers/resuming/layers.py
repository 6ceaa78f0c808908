"""The state of an env's layers, or of a vector env's: each wrapper, and the env beneath them all.

A layer with `state_dict` and `load_state_dict` methods is asked. Of any other, the attributes that are data are taken.
"""

from __future__ import annotations

import enum
import inspect
import logging
import pickle
import types
import zlib
from collections import Counter, deque
from collections.abc import Container, Mapping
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
_MOST_KEPT = 1 << 16  # bytes of an attribute's first value. Of a larger one, a checksum is kept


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


def may_skip_resets(env: Any) -> bool:
    return any(not _is_gymnasiums(one) and type(one).reset is not gym.Wrapper.reset for one in wrappers(env).values())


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
        if not saves_itself(layer) and not _is_gymnasiums(layer)
        for key, value in vars(layer).items()
        if not (key in _LEFT_OUT or callable(value) or isinstance(value, _FIXTURES) or _frozen(value))
    ]


def checksum(layer: Any) -> int:
    return states.checksum(sorted(_attributes(layer).items()))


class Drift:
    """What has changed in an env's wrappers since it was made, such as counts that outlast an episode.

    Playing one episode again cannot bring that back. What never changed is left out: it is the receiver's own setting.
    """

    def __init__(self, env: Any, assigned: Container[str] = ()) -> None:
        """The attributes `assigned` have been set since it was made."""
        known = with_memory(env)
        self._layers = {
            name: layer
            for name, layer in wrappers(env).items()
            if name not in known and (not _is_gymnasiums(layer) or type(layer) is gym.wrappers.RecordEpisodeStatistics)
        }
        self._as_made = {place: _brief(held) for place, held in self._now().items() if place[1] not in assigned}

    def saved(self) -> dict[tuple[str, str], Any]:
        return {place: held for place, held in self._now().items() if _brief(held) != self._as_made.get(place)}

    def load(self, saved: Mapping[tuple[str, str], Any]) -> None:
        """What is right already is not replaced, since others may refer to it."""
        now = self._now()
        first = {place: pickle.loads(one) for place in now if isinstance(one := self._as_made.get(place), bytes)}
        for (name, key), (kind, value) in (first | dict(saved)).items():
            if name not in self._layers or _brief((kind, value)) == _brief(now.get((name, key))):
                continue
            own = vars(self._layers[name])
            if kind not in ("mapping", "object"):
                own[key] = _thawed(kind, value)
            elif now.get((name, key), (None,))[0] == kind:
                _refill(own[key], kind, value)

    def _now(self) -> dict[tuple[str, str], tuple[str, Any]]:
        return {
            (name, key): held
            for name, layer in self._layers.items()
            for key, value in vars(layer).items()
            if key not in _LEFT_OUT and (held := _frozen(value) or _contents(value))
        }


def _contents(value: Any) -> tuple[str, Any] | None:
    """Of what no state can make anew: a `Counter`, say, or an object with running statistics."""
    if isinstance(value, dict):
        return ("mapping", snapshot(items)) if _is_data(items := list(value.items())) else None
    if isinstance(value, _FIXTURES) or not isinstance(getattr(value, "__dict__", None), dict):
        return None
    return "object", _attributes(value)


def _refill(target: Any, kind: str, contents: Any) -> None:
    if kind == "object":
        vars(target).update({key: _thawed(*held) for key, held in contents.items()})
        return
    target.clear()
    for key, value in contents:
        target[key] = value


def _brief(held: Any) -> bytes | int:
    data = pickle.dumps(held)
    return data if len(data) <= _MOST_KEPT else zlib.crc32(data)


def _is_gymnasiums(layer: Any) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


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
