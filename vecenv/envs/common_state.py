"""What the envs of one process have in common: attributes of their classes, globals that their code names, and objects
that two of them hold. Forks would each get a copy of it, so envs that change it must stay together.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import random
import sys
import threading
import warnings
import zlib
from collections.abc import Collection, Iterator, Sequence
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from vecenv.resume.kinds import package_of
from vecenv.resume.outside import dotted_names

STREAMS = (random.Random, np.random.RandomState, np.random.Generator)
_BY_IDENTITY = (type, FunctionType, ModuleType, type(threading.Lock()), type(threading.RLock()))
_MOST_PARTS, _MOST_BYTES = 10_000, 2**20  # that are compared of one value
_NOT_THE_USERS = sys.stdlib_module_names | {"gymnasium", "vecenv"}


class Name(NamedTuple):
    text: str
    owner: int  # the `id` of what has it, since two classes may be called the same
    of_library: bool = False  # as `sys.path` is


class CommonState:
    """Of envs that are each given as their layers, from now on."""

    def __init__(self, envs: Sequence[Sequence[Any]]) -> None:
        kinds = {type(layer) for layers in envs for layer in layers}
        owners: dict[int, int] = {}
        common = {}
        for row, layers in enumerate(envs):
            for layer in layers:
                for name, value in getattr(layer, "__dict__", {}).items():
                    if owners.setdefault(id(value), row) != row:
                        common[id(value)] = Name(f"{type(layer).__name__}.{name}", id(value)), value
        self._roots, self._packages = [*map(_named_class, kinds), *common.values()], {*map(package_of, kinds)}
        self._first = self._digests()

    def changed(self) -> bool:
        return self._digests() != self._first

    def has_stream(self) -> bool:
        """Whether their code could draw from a common generator, though it may not have so far."""
        return any(map(_is_stream, self.values(built=True).values()))

    def values(self, built: bool = False) -> dict[Name, Any]:
        """With `built`, what only constructors name is left out."""
        found, seen = list(self._roots), set()
        for _, value in found:
            if issubclass(type(value), type | FunctionType) and id(value) not in seen:
                seen.add(id(value))
                if self._is_users(package_of(value)):
                    found += _of_class(value, built) if isinstance(value, type) else self._of_function(value)
        return dict(found)

    def _digests(self) -> dict[Name, int]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return {name: digest(value) for name, value in self.values().items()}

    def _of_function(self, function: FunctionType) -> Iterator[tuple[Name, Any]]:
        """Globals are followed through modules: `np.random.rand` is one value."""
        for name, *attributes in _globals_in(function.__code__):
            space = function.__globals__
            while attributes and issubclass(type(space.get(name)), ModuleType):
                space, name = vars(space[name]), attributes.pop(0)
            if space.get(name) is not None:
                module = str(space.get("__name__"))
                yield Name(f"{module}.{name}", id(space), not self._is_users(module.partition(".")[0])), space[name]
        for k, default in enumerate(function.__defaults__ or ()):
            yield Name(f"{function.__qualname__}.__defaults__[{k}]", id(function)), default
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                yield Name(f"{function.__qualname__}'s {name}", id(function)), cell.cell_contents

    def _is_users(self, package: str) -> bool:
        """The envs' own packages count as the user's, and no other that is installed."""
        installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
        return package not in _NOT_THE_USERS and (package in self._packages or not installed)


def _named_class(kind: type) -> tuple[Name, Any]:
    return Name(kind.__name__, id(kind)), kind


def _of_class(kind: type, built: bool) -> Iterator[tuple[Name, Any]]:
    yield from map(_named_class, kind.__bases__)
    for name, member in list(vars(kind).items()):
        if not name.startswith("__") or (name == "__init__" and not built):
            yield Name(f"{kind.__name__}.{name}", id(kind)), _function_of(member)


def _function_of(member: Any) -> Any:
    if issubclass(type(member), property):
        return member.fget
    return member.__func__ if issubclass(type(member), classmethod | staticmethod) else member


def _is_stream(value: Any) -> bool:
    """Or a method that draws from one, as the functions of `random` and `np.random` are."""
    if issubclass(type(value), MethodType | BuiltinMethodType) and getattr(value, "__name__", "") != "seed":
        value = getattr(value, "__self__", None)
    return issubclass(type(value), STREAMS)


@functools.cache
def _globals_in(code: CodeType) -> list[list[str]]:
    return [names for is_global, names in dotted_names(code, ("LOAD_GLOBAL", "STORE_GLOBAL")) if is_global]


class _Digest(pickle.Pickler):
    def __init__(self, skipped: Collection[int]) -> None:
        self.sum, self._parts, self._skipped = 0, 0, skipped
        super().__init__(self, protocol=5)

    def write(self, data: Any) -> None:
        self.sum = zlib.crc32(pickle.PickleBuffer(data).raw()[:_MOST_BYTES], self.sum)

    def persistent_id(self, value: Any) -> int | str | None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise OverflowError
        # What the pickler has buffered is lost if it stops early, so the plainest parts are counted as they come.
        if type(value) in (int, float, bool, list, dict, set):
            self.write(b"%d" % (hash(value) if type(value).__hash__ is not None else len(value)))
        if type(value) is itertools.count:  # which does not pickle from Python 3.14 on
            return repr(value)
        return id(value) if issubclass(type(value), _BY_IDENTITY) or id(value) in self._skipped else None


def digest(value: Any, skipped: Collection[int] = ()) -> int:
    """A checksum of as much of a value as pickles, but for the insides of the objects that have these ids."""
    if issubclass(type(value), _BY_IDENTITY):
        return id(value)
    pickler = _Digest(skipped)
    with contextlib.suppress(Exception):
        pickler.dump(value)
    return pickler.sum
