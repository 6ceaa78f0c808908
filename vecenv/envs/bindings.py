"""What binds a worker's envs to its process. Where nothing does, each can go on in a fork of it, exactly as it is."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import random
import socket
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from vecenv import system
from vecenv.envs.common_state import CommonState
from vecenv.system.machine import available_memory

_MOST_FORKS = 128
_FORK_BYTES = 2**24  # what one is taken to cost
_MOST_OBJECTS = 200_000
_UNDRAWN = 624  # the position of a Mersenne Twister that has just been seeded


class Bindings:
    """Made before any env is."""

    def __init__(self, envs: Callable[[], Sequence[Any]]) -> None:
        self._envs = envs
        self.common: CommonState | None = None
        self._before = system.own_files()
        self._drew = False
        self.files: list[set[int]] = []  # the descriptors of each env, once `reason` has found none

    def watch(self, move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Reset or step, and see whether that draws from a global stream."""
        if self.common is None:
            self.common = CommonState([[*layers_of(env)] for env in self._envs()[:_MOST_FORKS]])
        before = stream_positions()
        result = move(*args, **kwargs)
        self._drew |= bool(drawn_since(before))
        return result

    def reason(self) -> str | None:
        """Why they must stay, or None."""
        envs, process = self._envs(), psutil.Process()
        if len(envs) > min(_MOST_FORKS, available_memory() // (4 * _FORK_BYTES)):
            return "there are too many"
        if process.num_threads() > 1 or process.children():
            return "their process has started a thread or a process"
        if self._drew or self.common is None or self.common.has_stream():
            return "they draw from a global random stream"
        if self.common.changed():
            return "they change an object that they share"
        if system.holds_lock_or_timer():
            return "their process holds a file lock or a timer"
        opened, self.files = system.own_files() - self._before, []
        layers = [layer for env in envs for layer in layers_of(env)]
        methods = {id(one) for one in gc.get_referrers(*layers) if type(one) is types.MethodType}
        for env in envs:
            if (held := _held_by(env)) is None or any(type(one) is int and one == process.pid for one in held):
                return "one may hold the id of its process"
            self.files.append(opened & {*_descriptors(held)})
            methods.difference_update(map(id, held))
        if methods:
            return "one has given away a method of its own, as for an exit hook"
        if sorted(fd for own in self.files for fd in own) != sorted(opened):
            return "their process has a file, socket or device open that is not one env's own"
        return None


def layers_of(env: Any) -> Iterator[Any]:
    yield env
    while isinstance(env, gym.Wrapper):
        yield (env := env.env)


def stream_positions() -> dict[str, int]:
    numpy = np.random.get_state(legacy=False)["state"].get("pos", 0)
    return {"random": random.getstate()[1][-1], "NumPy": numpy, "torch": _torch_position()}


def drawn_since(before: dict[str, int]) -> list[str]:
    """The global streams that have moved on, other than by being seeded."""
    return [name for name, now in stream_positions().items() if now not in (before[name], _UNDRAWN)]


def _torch_position() -> int:
    if (torch := sys.modules.get("torch")) is None:
        return _UNDRAWN
    state = torch.get_rng_state()
    undrawn = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    return _UNDRAWN if state.equal(undrawn) else hash(state.numpy().tobytes())


def _held_by(env: Any) -> list[Any] | None:
    """All that it refers to, and what its classes and their modules name. None if that is too much to look through."""
    held, seen = [env], {id(env)}
    for one in held:
        if len(held) > _MOST_OBJECTS:
            return None
        if isinstance(one, type | types.ModuleType):
            continue
        parts = one.__closure__ or () if isinstance(one, types.FunctionType) else gc.get_referents(one)
        held += [part for part in parts if id(part) not in seen]
        seen.update(map(id, parts))
    for kind in map(type, layers_of(env)):
        spaces = [*map(vars, kind.__mro__), getattr(kind.step, "__globals__", {})]  # type: ignore[attr-defined]
        held += [value for space in spaces for value in space.values() if type(value) is int]
    return held


def _descriptors(held: list[Any]) -> Iterator[int]:
    for one in held:
        if issubclass(type(one), socket.socket | io.FileIO | Connection):
            with contextlib.suppress(OSError, ValueError):  # it is closed
                yield one.fileno()


def flush_files(env: Any) -> None:
    """For a fork, which ends without the interpreter's own tidying."""
    for one in _held_by(env) or ():
        if issubclass(type(one), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(OSError, ValueError):
                one.flush()


def let_go(fds: set[int]) -> None:
    """Of files that are another process's now. Their numbers stay taken, since objects here still hold them."""
    with open(os.devnull, "r+b") as nothing:
        for fd in fds:
            os.dup2(nothing.fileno(), fd, inheritable=False)
