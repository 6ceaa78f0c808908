"""Python values and Gymnasium's spaces as JSON, so that reading them back runs no code from the file.

None, bool, int, float, str and list are themselves. Anything else is `{tag: content}`. A type that has no tag here is
pickled, and is read only with `allow_pickle`. These tags are part of the saved formats: add, but never change.
"""

from __future__ import annotations

import base64
import math
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces

from vecenv.data.layout import object_array
from vecenv.data.tensors import to_numpy
from vecenv.system.machine import available_memory

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_ARRAY_KINDS = "biufcSUmM"
_BOUNDS = ("low", "high", "bounded_below", "bounded_above")


class NeedsPickle(Exception):
    """The data holds an object that only pickle can rebuild."""


def _bound(values: np.ndarray) -> Any:
    return values.flat[0] if values.size and (values == values.flat[0]).all() else values


def _box(low: Any, high: Any, shape: tuple[int, ...], dtype: str) -> spaces.Box:
    if 16 * math.prod(shape) > available_memory():
        raise ValueError(f"it declares a Box of shape {shape}, more than memory can hold")
    kind: Any = plain_dtype(dtype)
    if np.ndim(low) or np.ndim(high):  # the file holds bounds for every element
        if {np.shape(low), np.shape(high)} - {(), shape}:
            raise ValueError(f"it declares a Box of shape {shape} with bounds of another")
        return spaces.Box(np.full(shape, low, kind), np.full(shape, high, kind), shape, kind)
    # A header can claim any shape, so the bounds take no memory until the rest of the file has borne it out.
    box = spaces.Box(np.full(1, low, kind), np.full(1, high, kind), (1,), kind)
    spaces.Space.__init__(box, shape, kind)
    vars(box).update({name: np.broadcast_to(getattr(box, name)[0], shape) for name in _BOUNDS})
    return box


def fill_bounds(config: Any) -> None:
    """Give the decoded Boxes of a buffer's config the writable bounds that any other has."""
    leaves = *config.observations.leaves, *config.actions.leaves
    for box in (config.reward_space, *(leaf.space for leaf in leaves)):
        if type(box) is spaces.Box and not box.low.flags.writeable:
            vars(box).update({name: np.array(getattr(box, name), order="C") for name in _BOUNDS})


def _discrete(n: int, start: int, dtype: str) -> spaces.Discrete[Any]:
    width: dict[str, Any] = {} if dtype == np.dtype(np.int64).str else {"dtype": plain_dtype(dtype)}  # from 1.2.2
    return spaces.Discrete(n, start=start, **width)


# For each space: its arguments, and how to build it from them.
_SPACES: dict[str, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "Box": (lambda s: [_bound(s.low), _bound(s.high), s.shape, s.dtype.str], _box),
    "Discrete": (lambda s: [int(s.n), int(s.start), s.dtype.str], _discrete),
    "MultiDiscrete": (
        lambda s: [s.nvec, s.start],
        lambda nvec, start: spaces.MultiDiscrete(nvec, nvec.dtype, start=start),
    ),
    "MultiBinary": (lambda s: [s.n], spaces.MultiBinary),
    "Text": (
        lambda s: [s.min_length, s.max_length, "".join(s.character_list)],
        lambda shortest, longest, charset: spaces.Text(longest, min_length=shortest, charset=charset),
    ),
    "Dict": (lambda s: [list(s.spaces.items())], spaces.Dict),
    "Tuple": (lambda s: [list(s.spaces)], spaces.Tuple),
    "Sequence": (lambda s: [s.feature_space, s.stack], lambda space, stack: spaces.Sequence(space, stack=stack)),
    "Graph": (lambda s: [s.node_space, s.edge_space], spaces.Graph),
    "OneOf": (lambda s: [list(s.spaces)], spaces.OneOf),
    "GraphInstance": (list, spaces.GraphInstance),
}


def encode(value: Any) -> Any:
    kind, name = type(value), type(value).__name__
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [encode(item) for item in value]
    if kind in _COLLECTIONS.values():
        return {name: [encode(item) for item in value]}
    if kind in _MAPPINGS.values():
        return {name: [[encode(key), encode(item)] for key, item in value.items()]}
    if kind is bytes:
        return {"bytes": _text(value)}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind is np.ndarray and value.dtype.kind == "O":
        return {"objects": [list(value.shape), [encode(item) for item in value.flat]]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        array = np.asarray(value)
        return {
            "array" if kind is np.ndarray else "scalar": [array.dtype.str, list(array.shape), _text(array.tobytes())]
        }
    if kind is np.ndarray and value.dtype.names and not value.dtype.hasobject:
        return {"records": encode([value.dtype.descr, value.shape, value.tobytes()])}
    if kind is getattr(sys.modules.get("torch"), "Tensor", None) and str(value.layout) == "torch.strided":
        return {"tensor": [str(value.dtype).removeprefix("torch."), encode(to_numpy(value))]}
    if name in _SPACES and kind is getattr(spaces, name):
        return {name: encode(_SPACES[name][0](value))}
    try:
        return {"pickle": [f"{kind.__module__}.{kind.__qualname__}", _text(cloudpickle.dumps(value))]}
    except Exception as error:
        raise TypeError(f"a {name} cannot be saved, as it does not pickle: {error}") from error


def is_plain(value: Any) -> bool:
    """Whether it can be saved without pickle."""
    try:
        return not any(pickled_classes(encode(value)))
    except TypeError:
        return False


def pickled_classes(data: Any) -> Iterator[str]:
    """The names of the classes that are pickled in an encoded value."""
    if isinstance(data, dict) and "pickle" in data:
        yield data["pickle"][0]
    elif isinstance(data, (dict, list)):
        for part in data.values() if isinstance(data, dict) else data:
            yield from pickled_classes(part)


def decode(data: Any, allow_pickle: bool) -> Any:
    if isinstance(data, list):
        return [decode(item, allow_pickle) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    content = decode(content, allow_pickle)
    if tag in _COLLECTIONS or tag in _MAPPINGS:
        return (_COLLECTIONS | _MAPPINGS)[tag](content)
    if tag in _SPACES:
        return _SPACES[tag][1](*content)
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "complex":
        return complex(*content)
    if tag == "objects":
        return object_array(content[1]).reshape(content[0])
    if tag in ("array", "scalar"):
        array = np.frombuffer(base64.b64decode(content[2]), plain_dtype(content[0])).reshape(content[1]).copy()
        return array if tag == "array" else array[()]
    if tag == "records":
        return np.frombuffer(content[2], np.lib.format.descr_to_dtype(content[0])).reshape(content[1]).copy()
    if tag == "tensor":
        import torch

        return torch.from_numpy(content[1]).to(vars(torch)[content[0]])
    if tag != "pickle":
        raise ValueError(f"it holds a value of unknown kind {tag!r}")
    if not allow_pickle:
        raise NeedsPickle(content[0])
    return pickle.loads(base64.b64decode(content[1]))


def plain_dtype(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name)
    if dtype.kind not in _ARRAY_KINDS:
        raise ValueError(f"it declares an array of dtype {name!r}")
    return dtype


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode("ascii")
