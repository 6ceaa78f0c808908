"""The kinds of object that a snapshot knows: how each is read, made anew, and written to in place.

An object is read as a `detail`, which is plain data, and `parts`, the objects that it holds. The kinds' names are part
of the saved format.
"""

from __future__ import annotations

import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import io
import pathlib
import random
import sys
import types
from typing import Any

import numpy as np

from vecenv.data.tensors import to_numpy

FIXTURE, DISPLAY, OPAQUE = "fixture", "display", "opaque"  # has no state; only draws frames; cannot be looked into

_FIXTURE_MODULES = frozenset({"logging", "csv", "_csv", "re", "_thread", "weakref", "typing"})
_FIXTURE_CLASSES = frozenset({"builtins.module", "builtins.ellipsis", "torch.device", "torch.dtype"})
_DISPLAYS = frozenset({"pygame.Surface", "pygame.Clock", "pygame.Font", "gymnasium.MujocoRenderer"})
_PLAIN_STDLIB = frozenset({"builtins", "types", "collections", "argparse"})
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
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
# Immutable, and made from these arguments.
_VALUES: dict[type, Any] = {
    range: lambda value: (value.start, value.stop, value.step),
    slice: lambda value: (value.start, value.stop, value.step),
    decimal.Decimal: lambda value: (str(value),),
    fractions.Fraction: lambda value: (str(value),),
    datetime.timedelta: lambda value: (value.days, value.seconds, value.microseconds),
    datetime.date: lambda value: (value.year, value.month, value.day),
    type(pathlib.Path()): lambda value: (str(value),),
}
BUILT_IN = {
    f"{cls.__module__}:{cls.__qualname__}": cls
    for cls in (*_CONTAINERS, *_VALUES, collections.Counter, random.Random, bytearray, int, float, str, bool)
}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@functools.lru_cache(maxsize=4096)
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
    return _kind_of_class(type(value))  # type: ignore[arg-type]


def is_of(kind: str, cls: type) -> bool:
    return _kind_of_class(cls) == kind


@functools.lru_cache(maxsize=4096)
def _kind_of_class(cls: type) -> str:
    package, torch = package_of(cls), sys.modules.get("torch")
    short = f"{package}.{cls.__name__}"
    known: list[tuple[Any, str]] = [
        (enum.Enum, "enum"),
        (np.dtype, "dtype"),
        (np.random.Generator, "generator"),
        (np.random.RandomState, "random_state"),
        (random.SystemRandom, OPAQUE),
        (random.Random, "random"),
        (bytearray, "bytearray"),
        ((types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial), "function"),
        (types.CellType, "cell"),
        (torch.Tensor if torch else (), "tensor"),
        (torch.Generator if torch else (), "torch_generator"),
        ((type, int, float, str, bytes), FIXTURE),
    ]
    for bases, kind in known:
        if issubclass(cls, bases):
            return kind
    if cls in _VALUES:
        return "value"
    if cls is object:  # it may stand for anything
        return OPAQUE
    if short in _DISPLAYS:
        return DISPLAY
    if short in _FIXTURE_CLASSES or package in _FIXTURE_MODULES:
        return FIXTURE
    if short in ("mujoco.MjModel", "mujoco.MjOption"):
        return "properties"
    if short == "torch.Size":
        return "tuple"
    if short == "jaxlib.ArrayImpl":
        return "jax"
    if (base := native_base(cls)) not in _CONTAINERS:
        return FIXTURE if "__call__" in vars(base) else OPAQUE
    # The standard library's other classes stand for threads, processes and connections.
    return OPAQUE if package in sys.stdlib_module_names and package not in _PLAIN_STDLIB else _CONTAINERS[base]


# Reading


def detail_of(kind: str, value: Any) -> Any:
    """Arrays in it are the object's own."""
    if kind in ("array", "jax"):
        return np.asarray(value)
    if kind == "tensor":
        return [to_numpy(value), str(value.dtype).removeprefix("torch."), str(value.device), value.requires_grad]
    if kind == "generator":
        return [value.bit_generator.state, getattr(_seed_sequence(value), "state", None)]
    if kind == "random_state":
        return value.get_state(legacy=False)
    if kind == "random":
        return value.getstate()
    if kind == "torch_generator":
        return [value.get_state().numpy(), str(value.device)]
    if kind == "value":
        return _VALUES[type(value)](value)
    if kind == "dtype":
        return value.descr if value.names else value.str
    if kind == "enum":
        return value.name
    if kind == "bytearray":
        return bytes(value)
    if kind == "objects":
        return value.shape
    if isinstance(value, collections.defaultdict):
        return value.default_factory and getattr(value.default_factory, "__name__", "?")
    return value.maxlen if isinstance(value, collections.deque) else None


def items_of(kind: str, value: Any) -> list[Any]:
    """A mapping's are its keys and values in turn."""
    if kind == "dict":
        return [part for pair in native_base(type(value)).items(value) for part in pair]  # type: ignore[attr-defined]
    if kind in ("list", "set", "tuple"):
        return list(native_base(type(value)).__iter__(value))  # type: ignore[attr-defined]
    return list(value.flat) if kind == "objects" else []


def attributes_of(kind: str, value: Any) -> dict[str, Any]:
    if kind in ("object", "dict", "list", "set", "tuple"):
        found = dict(getattr(value, "__dict__", ()))
        for name, slot in _slots(type(value)).items():
            with contextlib.suppress(AttributeError):
                found[name] = slot.__get__(value)
        return found
    if kind == "properties":
        return {name: getattr(value, name) for name in _properties(value)}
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


@functools.lru_cache(maxsize=4096)
def _slots(cls: type) -> dict[str, Any]:
    owners = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return {name: one for base in owners for name, one in vars(base).items() if type(one) is types.MemberDescriptorType}


_property_names: dict[type, list[str]] = {}


def _properties(value: Any) -> list[str]:
    """A MuJoCo model's physical parameters, which outlast a reset."""
    if (cls := type(value)) not in _property_names:
        found = {name: getattr(value, name) for name, one in vars(cls).items() if isinstance(one, property)}
        _property_names[cls] = [
            name
            for name, one in found.items()
            if (one.dtype == np.float64 if isinstance(one, np.ndarray) else vars(cls)[name].fset or name == "opt")
        ]
    return _property_names[cls]


def _seed_sequence(generator: Any) -> Any:
    return getattr(generator.bit_generator, "seed_seq", None)  # from NumPy 1.25


# Making and writing

STATEFUL = frozenset({"array", "tensor", "generator", "random_state", "random", "torch_generator", "bytearray"})
NEEDS_CLASS = frozenset({"object", "dict", "list", "set", "tuple", "enum", "value", "random"})


def can_make(kind: str, cls: type, detail: Any) -> bool:
    if issubclass(cls, collections.defaultdict) and detail and f"builtins:{detail}" not in BUILT_IN:
        return False
    if kind in NEEDS_CLASS:
        return not hasattr(cls, "__del__")
    return kind in STATEFUL or kind in ("dtype", "jax", "objects")


def make(kind: str, cls: Any, detail: Any) -> Any:
    """A blank, for `write`. No code of the class runs."""
    if kind in ("object", "dict", "list", "set"):
        base: Any = native_base(cls)
        blank = base.__new__(cls)
        if base is collections.deque:
            base.__init__(blank, (), detail)
        elif base is collections.defaultdict and detail:
            blank.default_factory = BUILT_IN[f"builtins:{detail}"]
        return blank
    if kind == "array":
        return np.empty_like(detail)
    if kind == "objects":
        return np.empty(detail, object)
    if kind == "generator":
        return np.random.Generator(_bit_generator(detail[0], detail[1] and np.random.SeedSequence(**detail[1])))
    if kind == "random_state":
        return np.random.RandomState(_bit_generator(detail, None))
    if kind == "random":
        random.Random.__init__(stream := random.Random.__new__(cls), 0)
        return stream
    if kind == "bytearray":
        return bytearray()
    if kind == "value":
        return cls(*detail)
    if kind == "enum":
        return cls.__members__[detail]
    if kind == "dtype":
        return np.dtype(detail)
    if kind == "jax":
        return sys.modules["jax"].numpy.asarray(detail)
    torch = sys.modules["torch"]
    if kind == "torch_generator":
        return torch.Generator(detail[1])
    return torch.empty(detail[0].shape, dtype=vars(torch)[detail[1]], device=detail[2], requires_grad=detail[3])


def _bit_generator(state: dict[str, Any], seed: Any) -> Any:
    return {name: getattr(np.random, name) for name in _BIT_GENERATORS}[state["bit_generator"]](seed)


def write(kind: str, target: Any, detail: Any, items: list[Any]) -> None:
    if kind == "array":
        if target.shape != detail.shape or target.tobytes() != detail.tobytes():  # it may be read-only
            np.copyto(target, detail.reshape(target.shape), "no")
    elif kind == "tensor":
        values = sys.modules["torch"].from_numpy(detail[0].copy()).to(target.device, target.dtype)
        if target.shape == values.shape:
            target.data.copy_(values)
        else:
            target.data = values
    elif kind == "generator":
        target.bit_generator.state = detail[0]
    elif kind == "random_state":
        target.set_state(detail)
    elif kind == "random":
        random.Random.setstate(target, detail)
    elif kind == "torch_generator":
        target.set_state(sys.modules["torch"].from_numpy(detail[0].copy()))
    elif kind == "bytearray":
        target[:] = detail
    elif kind == "objects":
        for place, item in zip(np.ndindex(target.shape), items, strict=True):
            target[place] = item
    elif kind in ("dict", "list", "set"):
        _refill(kind, target, items)


def _refill(kind: str, target: Any, items: list[Any]) -> None:
    base: Any = native_base(type(target))
    if kind == "set" and target == set(items):  # its order may depend on its history
        return
    base.clear(target)
    if kind == "dict":
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(target, key, item)
    elif kind == "set":
        base.update(target, items)
    else:
        base.extend(target, items)


def set_attribute(kind: str, target: Any, name: str, value: Any) -> None:
    """Past any `__setattr__` and property of a Python class."""
    if kind in ("properties", "tensor", "cell"):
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
