"""The global random streams of an actor's process: Python's, NumPy's and torch's."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv.data import states
from vecenv.envs.group import seed_global_streams

NAMES = frozenset({"random", "numpy.random", "torch"})


def derived(seed: int | None, *key: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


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


class GlobalStreams:
    """They belong to the caller, and are left alone, unless the actor has its `own_process`."""

    def __init__(self, own_process: bool) -> None:
        self._own_process, self._drew = own_process, False
        self.note_seeded()

    def saved(self) -> dict[str, Any]:
        if not self._own_process:
            return {}
        saved = {"random": random.getstate(), "numpy.random": np.random.get_state(legacy=False)}
        if "torch" in sys.modules:
            saved["torch"] = sys.modules["torch"].get_rng_state().numpy()
        return saved

    def load(self, saved: Mapping[str, Any], drew: bool) -> bool:
        """Says whether the draws go on."""
        if not self._own_process:
            return not drew
        for name, state in saved.items():
            if name != "torch":
                _set_state(random if name == "random" else np.random, state)
            elif drew or "torch" in sys.modules:
                _set_state(importlib.import_module("torch").default_generator, state)
        self._drew = drew
        self.note_seeded()
        return True

    def drew(self) -> bool:
        """Whether they have been drawn from, as of now."""
        self._drew = self._drew or states.checksum(self.saved()) != self._seeded
        return self._drew

    def note_seeded(self) -> None:
        self._seeded = states.checksum(self.saved())


def load_by_path(policy: Any, saved: Mapping[str, Any]) -> bool:
    """A state of version 1 names a policy's generators by paths such as `policy.self.rng`. Says if all were found."""
    try:
        for path, state in saved.items():
            _set_state(functools.reduce(_part, path.split(".")[1:], policy), state)
    except (LookupError, AttributeError, TypeError, ValueError):
        return False
    return True


def _part(value: Any, step: str) -> Any:
    if isinstance(value, dict | list | tuple):
        parts = dict(value if isinstance(value, dict) else enumerate(value))
    elif isinstance(value, functools.partial):
        parts = {"func": value.func} | dict(enumerate(value.args)) | value.keywords
    elif inspect.ismethod(value):
        parts = {"self": value.__self__}
    elif inspect.isfunction(value):
        parts = value.__globals__ | dict(enumerate(value.__defaults__ or ()))
        if step in value.__code__.co_freevars:
            return value.__closure__[value.__code__.co_freevars.index(step)].cell_contents  # type: ignore[index]
    else:
        parts = {}
    return ({str(key): part for key, part in parts.items()} | getattr(value, "__dict__", {}))[step]


def _set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, np.random.Generator):
        stream.bit_generator.state = state
    elif hasattr(stream, "setstate"):
        stream.setstate(state)
    else:
        stream.set_state(sys.modules["torch"].from_numpy(state) if hasattr(stream, "device") else state)
