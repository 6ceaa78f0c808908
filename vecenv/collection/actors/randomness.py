"""The random streams that a policy in an actor draws from, which the user's process cannot reach to save them."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vecenv import states
from vecenv.workers.env_group import seed_global_streams

_DEPTH, _MOST_ITEMS = 4, 256  # of the search from the policy, and of a container that it looks into


def seed_globals(seed: int) -> None:
    """Of a process that is the actor's own. Torch's stream starts from the seed even if torch is imported later."""
    seed_global_streams(seed)
    _LATE_TORCH.seed = seed
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)  # its other devices too
    elif _LATE_TORCH not in sys.meta_path:
        sys.meta_path.insert(0, _LATE_TORCH)


class _LateTorch:
    """An import finder that seeds torch between its import and the first weights that are drawn from it."""

    seed = 0
    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.origin is not None:  # a mere folder of that name has none
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec

    def _run(self, exec_module: Any, torch: Any) -> None:
        exec_module(torch)
        torch.manual_seed(self.seed)


_LATE_TORCH = _LateTorch()


class Randomness:
    """The generators that a new policy holds, and with `own_process` the global ones."""

    def __init__(self, policy: Any, own_process: bool) -> None:
        self._streams = dict(_generators(policy, "policy", _DEPTH, set()))
        if own_process:
            self._streams |= {"random": random, "numpy.random": np.random}
            if "torch" in sys.modules:
                self._streams["torch"] = sys.modules["torch"].default_generator
        self._at_first = {name: states.checksum(_state(stream)) for name, stream in self._streams.items()}

    def saved(self) -> dict[str, Any]:
        """Those that have been drawn from."""
        now = {name: _state(stream) for name, stream in self._streams.items()}
        return {name: state for name, state in now.items() if states.checksum(state) != self._at_first[name]}

    def load(self, saved: Mapping[str, Any]) -> bool:
        if not saved.keys() <= self._streams.keys():
            return False
        for name, state in saved.items():
            _set_state(self._streams[name], state)
            self._at_first[name] = -1
        return True


def _generators(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or isinstance(value, (type, types.ModuleType)):
        return
    seen.add(id(value))
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    if isinstance(value, (*kinds, getattr(sys.modules.get("torch"), "Generator", random.Random))):
        if not isinstance(value, random.SystemRandom):
            yield name, value
    elif depth:
        for key, part in _parts(value):
            yield from _generators(part, f"{name}.{key}", depth - 1, seen)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, (dict, list, tuple)):
        if len(value) <= _MOST_ITEMS:
            yield from value.items() if isinstance(value, dict) else enumerate(value)
        return
    yield from list(getattr(value, "__dict__", {}).items())
    if isinstance(value, functools.partial):
        yield from (("func", value.func), *enumerate(value.args), *value.keywords.items())
    elif isinstance(value, types.MethodType):
        yield "self", value.__self__
    elif isinstance(value, types.FunctionType):
        yield from enumerate(value.__defaults__ or ())
        yield from ((name, value.__globals__.get(name)) for name in value.__code__.co_names)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                yield name, cell.cell_contents


def _state(stream: Any) -> Any:
    if isinstance(stream, np.random.Generator):
        return stream.bit_generator.state
    if hasattr(stream, "getstate"):
        return stream.getstate()
    return stream.get_state().numpy() if hasattr(stream, "device") else stream.get_state(legacy=False)


def _set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
    elif hasattr(stream, "setstate"):
        stream.setstate(state)
    else:
        stream.set_state(sys.modules["torch"].from_numpy(state) if hasattr(stream, "device") else state)
