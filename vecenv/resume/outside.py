"""What an env depends on beyond its attributes, and so beyond any snapshot. It is found without stepping the env.

Its code is read for the global variables and class attributes that it names, and a few of its own steps are observed.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import io
import os
import pickle
import random
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from vecenv.resume import kinds
from vecenv.resume.snapshots import saves_itself

_MOST_BYTES = 1 << 20  # of a variable, that are compared
_UNSEEDED = (random.SystemRandom.getrandbits.__code__, random.SystemRandom.random.__code__)  # NumPy's source too
_FIRST_USE = frozenset({"np_random", "rng", "_find_and_load"})  # properties and imports, which keep what they seed
_SEEDERS = ("random.seed", "torch.manual_seed")
_NO_SIMULATORS = (sys.stdlib_module_names - {"_socket", "_ssl", "select", "mmap", "ctypes", "socket"}) | frozenset(
    {"numpy", "scipy", "pandas", "torch", "jaxlib", "cv2", "PIL", "pygame"}
)


def global_streams() -> dict[str, Any]:
    states = {"the random module": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state())}
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()  # type: ignore[union-attr]
    return states


class Outside:
    """Of these layers from now on, with the functions and the objects of their own packages that they `hold`."""

    def __init__(self, layers: Collection[Any], hold: Iterable[Any]) -> None:
        packages = {kinds.package_of(type(one)) for one in layers} - {"gymnasium"}
        code: Any = [one if inspect.isfunction(one) else type(one) for one in (*layers, *hold) if not saves_itself(one)]
        code = [one for one in dict.fromkeys(code) if _is_own(one, packages)]
        variables = {
            name: read for one in code for name, read in _variables(one).items() if "cache" not in name.lower()
        }
        self._reseeds = any(name.endswith(_SEEDERS) for name in variables)
        self._variables = {name: (read, _checksum(read())) for name, read in variables.items()}
        self._drawn: set[str] = set()
        # Whether it drives something that lies in no attribute: through a C library, as with PyBullet, or a socket.
        self.simulator = any(_is_simulator(read()) for read in variables.values())

    def changed(self) -> list[str]:
        """The names of those things that it has been seen to draw from, or that have changed."""
        names = [name for name, (read, first) in self._variables.items() if _checksum(read()) != first]
        return sorted(self._drawn) + [name for name in names if not (self._reseeds and "random." in name)]

    @contextlib.contextmanager
    def observing(self, reset: bool, alone: bool) -> Iterator[None]:
        """Around a step or a reset. Unless `alone`, other threads may draw from the global streams meanwhile."""
        before = global_streams() if alone and not (reset and self._reseeds) else {}
        if unprofiled := sys.getprofile() is None:
            sys.setprofile(self._see)
        try:
            yield
        finally:
            if unprofiled:
                sys.setprofile(None)
        after = global_streams()
        self._drawn.update(f"the global stream of {name}" for name in before if before[name] != after[name])

    def _see(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            module = function.__module__ or type(function.__self__).__module__
            if not self.simulator and (module.partition(".")[0] not in _NO_SIMULATORS or function is os.urandom):
                self.simulator = not _first_use(frame)
        elif event == "call":
            seeding = frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None
            if (seeding or frame.f_code in _UNSEEDED) and not _first_use(frame):
                self._drawn.add("a generator that has no seed")


def _is_own(code: Any, packages: set[str]) -> bool:
    package = kinds.package_of(code)
    return package in packages or (inspect.isfunction(code) and package not in {*_NO_SIMULATORS, "gymnasium", "vecenv"})


def _is_simulator(value: Any) -> bool:
    foreign = kinds.package_of(type(value)) not in _NO_SIMULATORS and not isinstance(value, io.IOBase)
    return foreign and kinds.kind_of(value) == kinds.OPAQUE


def _first_use(frame: types.FrameType) -> bool:
    return any(one.f_code.co_name in _FIRST_USE for one, _ in traceback.walk_stack(frame))


@functools.lru_cache(maxsize=256)
def _variables(code: Any) -> dict[str, Callable[[], Any]]:
    """How to read each one that a function or class names, or the functions of its package that it calls."""
    found: dict[str, Callable[[], Any]] = {}
    bases = [one for one in getattr(code, "__mro__", ()) if kinds.package_of(one) not in {*_NO_SIMULATORS, "gymnasium"}]
    members = [code, *(one for base in bases for name, one in vars(base).items() if name != "__init__")]
    members = [one.fget if isinstance(one, property) else inspect.unwrap(one) for one in members if _is_code(one)]
    functions = [one for one in members if inspect.isfunction(one)]
    for function in functions:  # which grows
        for is_global, names in dotted_names(function.__code__):
            owners = [(f"{base.__name__}.", vars(base)) for base in bases if names[0] in vars(base)]
            for prefix, space in [("", function.__globals__)] if is_global else owners:
                depth, value = _resolved(space, names)
                if (dotted := prefix + ".".join(names[:depth])).endswith(_SEEDERS):
                    found[dotted] = lambda: None
                elif inspect.isfunction(value):
                    related = kinds.package_of(value) == kinds.package_of(function)
                    functions += [value] if related and value not in functions and value.__name__ != "__init__" else []
                elif not callable(value) and not inspect.ismodule(value) and not hasattr(type(value), "__get__"):
                    found[dotted] = functools.partial(_read, space, names)
    return found


def _is_code(member: Any) -> bool:
    return isinstance(member, (types.FunctionType, staticmethod, classmethod, property))


def dotted_names(code: types.CodeType, uses: Collection[str] = ("LOAD_GLOBAL",)) -> Iterator[tuple[bool, list[str]]]:
    """Each `a.b.c` that begins with a global variable, and each attribute that is read of anything else."""
    chain: list[str] = []
    for step in dis.get_instructions(code):
        attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if attribute and chain:
            chain.append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            yield from [(True, chain)] if chain else [(False, [step.argval])] if attribute else []
            chain = [step.argval] if step.opname in uses else []
    for inner in filter(inspect.iscode, code.co_consts):
        yield from dotted_names(inner, uses)


def _resolved(space: Any, names: list[str]) -> tuple[int, Any]:
    """Through modules and classes. A generator's method, such as `np.random.rand`, stands for the generator."""
    depth, value = 1, space.get(names[0], inspect)
    while depth < len(names) and (inspect.ismodule(value) or inspect.isclass(value)):
        depth, value = depth + 1, inspect.getattr_static(value, names[depth], inspect)
    owner = value.__self__ if inspect.ismethod(value) or inspect.isbuiltin(value) else None
    return depth, owner if isinstance(owner, (random.Random, np.random.RandomState)) else value


def _read(space: Any, names: list[str]) -> Any:
    return _resolved(space, names)[1]


class _Checksum:
    """A file that takes only so much."""

    value = size = 0

    def write(self, data: Any) -> None:
        raw = pickle.PickleBuffer(data).raw()
        self.value, self.size = zlib.crc32(raw[:_MOST_BYTES], self.value), self.size + len(raw)
        if self.size > _MOST_BYTES:
            raise OverflowError


def _checksum(value: Any) -> int:
    pickler = pickle.Pickler(file := _Checksum(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # so that the bytes do not depend on which equal objects are one and the same
    with contextlib.suppress(Exception):  # what came before counts
        pickler.dump(value)
    return file.value
