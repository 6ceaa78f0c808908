"""What the envs of one process have in common: attributes of their classes, globals that their code names, and objects
that two of them hold. Forks would each get a copy of it, so envs that change it must stay together.
"""

from __future__ import annotations

import contextlib
import dis
import pickle
import random
import sys
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_STREAMS = (random.Random, np.random.RandomState, np.random.Generator)
_BY_IDENTITY = (type, FunctionType, ModuleType, type(threading.Lock()), type(threading.RLock()))
_MOST_PARTS, _MOST_BYTES = 10_000, 2**20  # that are compared of one value
_NOT_THE_USERS = sys.stdlib_module_names | {"gymnasium", "vecenv"}


class CommonState:
    """Of envs that are each given as their layers, from now on."""

    def __init__(self, envs: Sequence[Sequence[Any]]) -> None:
        kinds = {type(layer) for layers in envs for layer in layers}
        owners: dict[int, int] = {}
        common = {}
        for row, layers in enumerate(envs):
            for value in (value for layer in layers for value in getattr(layer, "__dict__", {}).values()):
                if owners.setdefault(id(value), row) != row:
                    common[id(value)] = value
        self._roots, self._packages = [*kinds, *common.values()], {_package(kind) for kind in kinds}
        self._first = [*map(_digest, self._values())]

    def changed(self) -> bool:
        return [*map(_digest, self._values())] != self._first

    def has_stream(self) -> bool:
        """Whether their code could draw from a common generator, though it may not have so far."""
        return any(map(_is_stream, self._values(built=True)))

    def _values(self, built: bool = False) -> list[Any]:
        """With `built`, what only constructors name is left out."""
        values, seen = list(self._roots), set()
        for value in values:
            if not issubclass(type(value), type | FunctionType) or id(value) in seen or not self._is_users(value):
                continue
            seen.add(id(value))
            if isinstance(value, type):
                members = [one for name, one in vars(value).items() if not name.startswith("__")]
                members += [] if built else [vars(value).get("__init__")]
                values += [*value.__bases__, *map(_function_of, members)]
            else:
                values += [*_named_by(value.__code__, value.__globals__), *(value.__defaults__ or ())]
                with contextlib.suppress(ValueError):  # an empty cell
                    values += [cell.cell_contents for cell in value.__closure__ or ()]
        return values

    def _is_users(self, code: Any) -> bool:
        """The envs' own packages count as the user's, and no other that is installed."""
        package = _package(code)
        installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
        return package not in _NOT_THE_USERS and (package in self._packages or not installed)


def _package(code: Any) -> str:
    return str(getattr(code, "__module__", "builtins")).partition(".")[0]


def _function_of(member: Any) -> Any:
    if issubclass(type(member), property):
        return member.fget
    return member.__func__ if issubclass(type(member), classmethod | staticmethod) else member


def _is_stream(value: Any) -> bool:
    """Or a method that draws from one, as the functions of `random` and `np.random` are."""
    if issubclass(type(value), MethodType | BuiltinMethodType) and getattr(value, "__name__", "") != "seed":
        value = getattr(value, "__self__", None)
    return issubclass(type(value), _STREAMS)


def _named_by(code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
    """The globals that it loads, through modules: `np.random.rand` is one value."""
    value = None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and issubclass(type(value), ModuleType):
            value = vars(value).get(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if value is not None:
                yield value
            value = names.get(instruction.argval) if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL") else None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_by(constant, names)


class _Digest(pickle.Pickler):
    """A checksum of as much of a value as pickles."""

    def __init__(self) -> None:
        self.sum = self._parts = 0
        super().__init__(self, protocol=5)

    def write(self, data: Any) -> None:
        self.sum = zlib.crc32(pickle.PickleBuffer(data).raw()[:_MOST_BYTES], self.sum)

    def persistent_id(self, value: Any) -> int | None:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise OverflowError
        # What the pickler has buffered is lost if it stops early, so the plainest parts are counted as they come.
        if type(value) in (int, float, bool, list, dict, set):
            self.write(b"%d" % (hash(value) if type(value).__hash__ is not None else len(value)))
        return id(value) if issubclass(type(value), _BY_IDENTITY) else None


def _digest(value: Any) -> int:
    digest = _Digest()
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        digest.dump(value)
    return digest.sum
