"""The kinds of object that a snapshot knows: how each is read, made anew, and written to in place.

An object is read as a `detail`, which is plain data, and the items and attributes that it holds. The kinds' names
are part of the saved format.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import io
import sys
import types
from typing import Any

import numpy as np

from vecenv.resume.leaves import LEAVES

FIXTURE, DISPLAY, OPAQUE = "fixture", "display", "opaque"  # has no state; only draws frames; cannot be looked into

_FIXTURE_MODULES = frozenset({"logging", "csv", "_csv", "re", "_thread", "weakref", "typing"})
_FIXTURE_CLASSES = frozenset({"builtins.module", "builtins.ellipsis", "torch.device", "torch.dtype"})
_DISPLAYS = frozenset({"pygame.Surface", "pygame.Clock", "pygame.Font", "gymnasium.MujocoRenderer"})
_PLAIN_STDLIB = frozenset({"builtins", "types", "collections", "argparse"})
_LEAF_CLASSES = {leaf.cls: kind for kind, leaf in LEAVES.items()}
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)
_CONTAINERS: dict[type, str] = {
    object: "object",
    types.SimpleNamespace: "object",
    dict: "dict",
    collections.OrderedDict: "dict",
    collections.defaultdict: "dict",
    list: "list",
    collections.deque: "list",
    set: "set",
    tuple: "tuple",
    frozenset: "tuple",
}
BUILT_IN = {
    f"{cls.__module__}:{cls.__qualname__}": cls for cls in (*_CONTAINERS, collections.Counter, int, float, str, bool)
}
NEEDS_CLASS = frozenset({*_CONTAINERS.values(), "enum"})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_cached: Any = functools.lru_cache(maxsize=4096)


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def package_of(cls: Any) -> str:
    return str(getattr(cls, "__module__", "builtins")).partition(".")[0]


@_cached
def native_base(cls: type) -> type:
    """The first of its bases that is not written in Python, and so may keep state outside its attributes."""
    for base in cls.__mro__:
        compiled = not base.__flags__ & _HEAP_TYPE or base.__flags__ & _IMMUTABLE_TYPE
        if base.__module__ != "typing" and (compiled or isinstance(vars(base).get("__new__"), type(len))):
            return base
    return object


def kind_of(value: Any) -> str:
    if isinstance(value, io.IOBase) and not isinstance(value, (io.StringIO, io.BytesIO)):
        return FIXTURE if value.closed or not value.readable() else OPAQUE
    if isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap):
        return "objects" if value.dtype == object else OPAQUE if value.dtype.hasobject else "array"
    return str(kind_of_class(type(value)))


@_cached
def kind_of_class(cls: type) -> str:
    package = package_of(cls)
    short = f"{package}.{cls.__name__}"
    known: list[tuple[Any, str]] = [
        (enum.Enum, "enum"),
        (np.dtype, "dtype"),
        (np.ndarray, OPAQUE),  # of a subclass, such as a masked one
        (getattr(sys.modules.get("torch"), "Tensor", ()), "tensor"),
        (_FUNCTIONS, "function"),
        (types.CellType, "cell"),
        ((type, int, float, str, bytes), FIXTURE),
    ]
    if kind := next((kind for bases, kind in known if issubclass(cls, bases)), _LEAF_CLASSES.get(short)):
        return kind
    if short in _DISPLAYS:
        return DISPLAY
    if short in _FIXTURE_CLASSES or package in _FIXTURE_MODULES:
        return FIXTURE
    if (base := native_base(cls)) not in _CONTAINERS:
        return FIXTURE if "__call__" in vars(base) else OPAQUE
    # A bare object may stand for anything, and the standard library's for threads, processes and connections.
    opaque = cls is object or (package in sys.stdlib_module_names and package not in _PLAIN_STDLIB)
    return OPAQUE if opaque else _CONTAINERS[base]


# Reading


def detail_of(kind: str, value: Any) -> Any:
    """Arrays in it are the object's own."""
    if kind in LEAVES:
        return LEAVES[kind].read(value)
    if kind == "enum":
        return value.name
    if kind == "objects":
        return value.shape
    if isinstance(value, collections.defaultdict):
        return value.default_factory and getattr(value.default_factory, "__name__", "?")
    return value.maxlen if isinstance(value, collections.deque) else None


def items_of(kind: str, value: Any) -> list[Any]:
    """A mapping's are its keys and values in turn."""
    if kind == "dict":
        return [part for pair in native_base(type(value)).items(value) for part in pair]
    if kind in ("list", "set", "tuple"):
        return list(native_base(type(value)).__iter__(value))
    return list(value.flat) if kind == "objects" else []


def attributes_of(kind: str, value: Any) -> dict[str, Any]:
    if kind in ("object", "dict", "list", "set", "tuple"):
        found = dict(getattr(value, "__dict__", ()))
        for name, slot in _slots(type(value)).items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(value)
        return found
    if kind == "tensor":
        return {"grad": value.grad} if value.is_leaf and value.requires_grad else {}
    if kind == "cell":
        with contextlib.suppress(ValueError):  # it is empty
            return {"cell_contents": value.cell_contents}
    if kind != "function":
        return {}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if not isinstance(value, types.FunctionType):
        return {"__self__": value.__self__}
    cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
    return cells | vars(value) | {"__defaults__": value.__defaults__}


@_cached
def _slots(cls: type) -> dict[str, Any]:
    owners = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return {name: one for base in owners for name, one in vars(base).items() if type(one) is types.MemberDescriptorType}


# Making and writing


def can_make(kind: str, cls: type, detail: Any) -> bool:
    if issubclass(cls, collections.defaultdict) and detail and f"builtins:{detail}" not in BUILT_IN:
        return False
    if kind in NEEDS_CLASS:
        return not hasattr(cls, "__del__")
    return kind == "objects" or (kind in LEAVES and LEAVES[kind].make is not None)


def make(kind: str, cls: Any, detail: Any) -> Any:
    """A blank, for `write`. No code of the class runs."""
    if kind in LEAVES:
        return LEAVES[kind].make(detail)  # type: ignore[misc]
    if kind == "objects":
        return np.empty(detail, object)
    if kind == "enum":
        return cls.__members__[detail]
    base: Any = native_base(cls)
    blank = base.__new__(cls)
    if base is collections.deque:
        base.__init__(blank, (), detail)
    elif base is collections.defaultdict and detail:
        blank.default_factory = BUILT_IN[f"builtins:{detail}"]
    return blank


def write(kind: str, target: Any, detail: Any, items: list[Any]) -> None:
    base: Any = native_base(type(target))
    if kind in LEAVES and (write_leaf := LEAVES[kind].write):
        write_leaf(target, detail)
    elif kind == "objects":
        for place, item in zip(np.ndindex(target.shape), items, strict=True):
            target[place] = item
    elif kind == "dict":
        base.clear(target)
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(target, key, item)
    elif kind == "list" or (kind == "set" and target != set(items)):  # a set's order may depend on its history
        base.clear(target)
        (base.extend if kind == "list" else base.update)(target, items)


def set_attribute(kind: str, target: Any, name: str, value: Any) -> None:
    """Past any `__setattr__` and property of a Python class."""
    if kind in ("tensor", "cell"):
        if name in attributes_of(kind, target) or name == "cell_contents":
            setattr(target, name, value)
    elif name in _slots(type(target)):
        _slots(type(target))[name].__set__(target, value)
    elif kind != "function" or name in getattr(target, "__dict__", ()):
        vars(target)[name] = value


def delete_attribute(target: Any, name: str) -> None:
    if name in _slots(type(target)):
        _slots(type(target))[name].__delete__(target)
    else:
        getattr(target, "__dict__", {}).pop(name, None)
