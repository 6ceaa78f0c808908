"""Noticing that an env which has moved to a fork changes its copy of what it had in common with the others.

It is an error where a reset or a step overwrites a number, text, array or generator that was there at the move, or
shortens a container. Any other change is a warning, since correct envs make those too: a cache fills, a flag
flips, a library draws a delay before it retries, or the caller has each env make the same change.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from vecenv.envs import bindings
from vecenv.envs.common_state import STREAMS, CommonState, Name, digest
from vecenv.errors import name_envs
from vecenv.failures import Failure
from vecenv.resume import kinds

_SHARE = 1 / 100  # of a core, that a worker's forks together spend on looking
_URGENT_LOOKS = 8  # that may be taken ahead of their time
_MOST_PARTS = 1000  # of one value, in which an overwriting is told from other changes
# Each fork seeds these, so their draws are told by their positions.
_GLOBAL_STREAMS = {id(random.random.__self__), id(np.random.rand.__self__)}  # type: ignore[attr-defined]
_WAY_OUT = "pass num_workers= to keep them together, or threaded=True"


class Copies:
    """Of one env, from now on. It is made in the fork, whose start changes some things, such as `os.environ`."""

    def __init__(self, common: CommonState, env_id: int, forks: int) -> None:
        self._common, self._ids, self._forks = common, [env_id], forks
        self._positions = bindings.stream_positions()
        values = common.values()
        self._first = {name: digest(value, _GLOBAL_STREAMS) for name, value in values.items()}
        self._contents = {name: _Contents(name.text, value) for name, value in values.items() if not name.of_library}
        self._excused = False
        self._due = self._interval = 0.0
        self._overwritten: str | None = None
        self._changed: set[str] = set()

    def excuse(self) -> None:
        """Something other than a reset or a step is about to run, so what the next look finds is no error."""
        self._excused = True

    def look_if_due(self, urgent: bool = False) -> None:
        if time.perf_counter() >= self._due - (_URGENT_LOOKS * self._interval if urgent else 0.0):
            self.look()

    def look(self) -> None:
        started, values = time.thread_time(), self._common.values()
        self.note_draws()
        for name in self._first | values:
            if name not in values:
                self._changed.add(name.text)
            elif name not in self._first:
                if not _is_imported(name, values[name]):
                    self._changed.add(name.text)
            elif digest(values[name], _GLOBAL_STREAMS) != self._first[name]:
                self._judge(name, values[name])
        self._excused = False
        self._interval = (time.thread_time() - started) * self._forks / _SHARE
        self._due = max(self._due, time.perf_counter()) + self._interval

    def note_draws(self) -> None:
        """Before a seed wipes out their trace."""
        self._changed.update(f"the global stream of {name}" for name in bindings.drawn_since(self._positions))

    def _judge(self, name: Name, value: Any) -> None:
        paths = self._contents[name].take_overwritten(_Contents(name.text, value)) if name in self._contents else []
        if paths and not self._excused:
            self._overwritten = self._overwritten or paths[0]
        else:
            self._changed.add(name.text)

    def failures(self, phase: str) -> list[Failure]:
        """The error, once a look has found one."""
        if self._overwritten is None:
            return []
        problem = (
            f"it has changed {self._overwritten}, which the envs shared until they were moved to a process each, to "
            f"wait side by side. Each changes only its own copy, so the latest results may be wrong: {_WAY_OUT}"
        )
        failure = Failure.named(problem, self._ids, phase)
        failure.topic = "copies"
        return [failure]

    def take_advice(self) -> dict[str, str]:
        """By topic. Each look gives it again, since an interrupt may drop a reply."""
        changed, self._changed = self._changed, set()
        if self._overwritten is not None:
            return {}
        return {
            name: f"{name_envs(self._ids)} has changed {name}, which the envs shared until they were moved to a "
            "process each, to wait side by side. The others do not see that. It is harmless for a cache, for a "
            f"library's own draws, or if each env makes the same change. If they rely on sharing it, {_WAY_OUT}"
            for name in sorted(changed)
        }


def _is_imported(name: Name, value: Any) -> bool:
    return name.of_library or issubclass(type(value), ModuleType | type | FunctionType)


class _Contents:
    """By their paths within a value: the checksums of the data, and the lengths of the containers."""

    def __init__(self, name: str, value: Any) -> None:
        self.sums: dict[str, int] = {}
        self.lengths: dict[str, int] = {}
        found = [(name, value)]
        with contextlib.suppress(Exception):  # as of a key's `repr`
            for path, part in found:
                if "cache" in path.lower():
                    continue
                if _is_data(part):
                    self.sums[path] = digest(part, _GLOBAL_STREAMS)
                if (kind := kinds.kind_of_class(type(part))) in ("dict", "list", "set", "tuple"):
                    self.lengths[path] = len(part)
                found += itertools.islice(_parts(path, kind, part), _MOST_PARTS - len(found))

    def take_overwritten(self, now: _Contents) -> list[str]:
        """The paths of what has been overwritten or shortened since. Each is given once."""
        paths = [path for path, first in self.lengths.items() if now.lengths.get(path, first) < first]
        paths += [path for path, first in self.sums.items() if now.sums.get(path, first) != first]
        for path in paths:
            self.lengths.pop(path, None)
            self.sums.pop(path, None)
        return paths


def _parts(path: str, kind: str, value: Any) -> Iterator[tuple[str, Any]]:
    if kind == "dict":
        yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
    elif kind in ("list", "tuple"):
        yield from ((f"{path}[{k}]", item) for k, item in enumerate(value))
    elif kind == "object":
        yield from ((f"{path}.{name}", item) for name, item in kinds.attributes_of(kind, value).items())


def _is_data(value: Any) -> bool:
    """Not a flag or a blank, which may stand for something that is made on first use."""
    if type(value) is str:
        return bool(value)
    if type(value) is np.ndarray:
        return value.dtype != object and value.size > 0 and _is_private(value)
    return type(value) in (int, float, itertools.count) or issubclass(type(value), (np.number, *STREAMS))


def _is_private(memory: Any) -> bool:
    """An array over other memory than Python's may be mapped, and so be shared even after a fork."""
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
    return memory is None or isinstance(memory, bytes | bytearray)
