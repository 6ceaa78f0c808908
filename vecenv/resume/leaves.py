"""Objects that a snapshot reads as plain data, their `detail`: arrays, generators and the like.

The kinds' names and their details are part of the saved format.
"""

from __future__ import annotations

import datetime
import decimal
import fractions
import operator
import pathlib
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecenv.data import codec
from vecenv.data.tensors import to_numpy


class Leaf(NamedTuple):
    cls: str  # as package.Name
    read: Callable[[Any], Any]  # arrays in the detail are the object's own
    make: Callable[[Any], Any] | None
    write: Callable[[Any, Any], Any] | None = None  # None where it is immutable


def _value(cls: type, *fields: str) -> Leaf:
    """One that is made from these fields, or else from its text."""
    read = operator.attrgetter(*fields) if fields else lambda value: (str(value),)
    return Leaf(f"{cls.__module__.partition('.')[0]}.{cls.__name__}", read, lambda detail: cls(*detail))


def _write_array(array: np.ndarray, values: np.ndarray) -> None:
    if array.tobytes() != values.tobytes():  # it may be read-only
        np.copyto(array, values, "no")


def _tensor(array: np.ndarray) -> Any:
    return sys.modules["torch"].from_numpy(array.copy())


def _make_tensor(detail: list[Any]) -> Any:
    array, dtype, device, requires_grad = detail
    return _tensor(array).to(device, vars(sys.modules["torch"])[dtype]).requires_grad_(requires_grad)


def _write_tensor(tensor: Any, detail: list[Any]) -> None:
    values = _tensor(detail[0]).to(tensor.device, tensor.dtype)
    if tensor.shape == values.shape:
        tensor.data.copy_(values)
    else:
        tensor.data = values


_parameter_names: dict[type, list[str]] = {}


def _parameters(model: Any) -> list[tuple[Any, str]]:
    """Where a MuJoCo model keeps what outlasts a reset: real numbers, and options. Its other integers are addresses."""
    for owner in (model, model.opt):
        if (cls := type(owner)) not in _parameter_names:
            found = {name: getattr(owner, name) for name, one in vars(cls).items() if isinstance(one, property)}
            real = [name for name, one in found.items() if isinstance(one, np.ndarray) and one.dtype.kind == "f"]
            settable = [name for name, one in found.items() if type(one) in (int, float) and vars(cls)[name].fset]
            _parameter_names[cls] = [name for name in real + settable if not name.startswith(("mesh_", "bvh_"))]
    return [(owner, name) for owner in (model, model.opt) for name in _parameter_names[type(owner)]]


def _write_model(model: Any, values: np.ndarray) -> None:
    ends = np.cumsum([np.size(getattr(*place)) for place in _parameters(model)])
    for (owner, name), part in zip(_parameters(model), np.split(values, ends[:-1]), strict=True):
        if isinstance(own := getattr(owner, name), np.ndarray):
            own[...] = part.reshape(own.shape)
        else:
            setattr(owner, name, type(own)(part.item()))


LEAVES = {
    "array": Leaf("numpy.ndarray", np.asarray, np.copy, _write_array),
    "bytearray": Leaf("builtins.bytearray", bytes, bytearray, lambda it, data: it.__setitem__(slice(None), data)),
    "dtype": Leaf("numpy.dtype", lambda it: it.descr if it.names else it.str, np.dtype),
    "generator": Leaf(
        "numpy.Generator",
        codec.generator_state,
        codec.generator,
        lambda it, detail: setattr(it.bit_generator, "state", detail[0]),
    ),
    "random_state": Leaf(
        "numpy.RandomState",
        lambda it: it.get_state(legacy=False),
        lambda state: np.random.RandomState(codec.generator([state, None]).bit_generator),
        np.random.RandomState.set_state,
    ),
    "random": Leaf("random.Random", random.Random.getstate, lambda _: random.Random(0), random.Random.setstate),
    "tensor": Leaf(
        "torch.Tensor",
        lambda it: [to_numpy(it), str(it.dtype).removeprefix("torch."), str(it.device), it.requires_grad],
        _make_tensor,
        _write_tensor,
    ),
    "torch_generator": Leaf(
        "torch.Generator",
        lambda it: [it.get_state().numpy(), str(it.device)],
        lambda detail: sys.modules["torch"].Generator(detail[1]),
        lambda it, detail: it.set_state(_tensor(detail[0])),
    ),
    "size": Leaf("torch.Size", tuple, lambda sizes: sys.modules["torch"].Size(sizes)),
    "jax": Leaf("jaxlib.ArrayImpl", np.asarray, lambda array: sys.modules["jax"].numpy.asarray(array)),
    "mujoco": Leaf(
        "mujoco.MjModel", lambda it: np.concatenate([getattr(*at) for at in _parameters(it)], None), None, _write_model
    ),
    "range": _value(range, "start", "stop", "step"),
    "slice": _value(slice, "start", "stop", "step"),
    "timedelta": _value(datetime.timedelta, "days", "seconds", "microseconds"),
    "date": _value(datetime.date, "year", "month", "day"),
    "decimal": _value(decimal.Decimal),
    "fraction": _value(fractions.Fraction),
    "path": _value(type(pathlib.Path())),
}
