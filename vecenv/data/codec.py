"""Python values and Gymnasium's spaces as JSON, so that reading them back runs no code from the file.

None, bool, int, float, str and list are themselves. Anything else is `{tag: content}`. A type that has no tag here is
pickled, and is read only with `allow_pickle`. These tags are part of the saved formats: add, but never change.
"""

from __future__ import annotations

import base64
import math
import pickle
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces

from vecenv.arguments import require
from vecenv.data.layout import object_array
from vecenv.data.tensors import to_numpy
from vecenv.system.machine import available_memory

_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}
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


def generator_state(rng: np.random.Generator) -> list[Any]:
    return [rng.bit_generator.state, getattr(getattr(rng.bit_generator, "seed_seq", None), "state", None)]


def generator(saved: list[Any]) -> np.random.Generator:
    state, seeds = saved
    bits = _BIT_GENERATORS[state["bit_generator"]](np.random.SeedSequence(**seeds or {"entropy": 0}))
    bits.state = state
    return np.random.Generator(bits)


def _ordered(items: Any, attributes: Any) -> OrderedDict[Any, Any]:
    vars(mapping := OrderedDict(items)).update(attributes)
    return mapping


def _array(dtype: str, shape: list[int], text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), plain_dtype(dtype)).reshape(shape).copy()


def _torch() -> Any:
    return require("torch", "torch", "a state that holds tensors")


# For each tag, what builds the value from its decoded content.
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (tuple, set, frozenset, dict, OrderedDict)},
    "Counter": lambda items: Counter(dict(items)),
    "ordered": lambda parts: _ordered(*parts),
    "deque": lambda parts: deque(*parts),
    "generator": generator,
    "bytes": base64.b64decode,
    "complex": lambda parts: complex(*parts),
    "objects": lambda parts: object_array(parts[1]).reshape(parts[0]),
    "array": lambda parts: _array(*parts),
    "scalar": lambda parts: _array(*parts)[()],
    "records": lambda parts: np.frombuffer(parts[2], np.lib.format.descr_to_dtype(parts[0])).reshape(parts[1]).copy(),
    "tensor": lambda parts: _torch().from_numpy(parts[1]).to(vars(_torch())[parts[0]]),
    "Size": lambda sizes: _torch().Size(sizes),
}


def encode(value: Any, special: Callable[[Any], Any] | None = None) -> Any:
    """`special` is offered every value but JSON's own, and returns it encoded, or None."""
    kind, name = type(value), type(value).__name__
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [encode(item, special) for item in value]
    if special and (data := special(value)):
        return data
    if kind in (tuple, set, frozenset) or (name == "Size" and kind.__module__ == "torch"):
        return {name: encode(list(value), special)}
    if kind in (dict, OrderedDict, Counter):
        items = [[encode(key, special), encode(item, special)] for key, item in value.items()]
        # torch keeps its modules' versions in an attribute of a state_dict
        return {"ordered": [items, encode(vars(value))]} if kind is OrderedDict and vars(value) else {name: items}
    if kind is deque:
        return {name: encode([list(value), value.maxlen], special)}
    if kind is np.random.Generator and type(value.bit_generator) in _BIT_GENERATORS.values():
        return {"generator": encode(generator_state(value))}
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


def decode(data: Any, allow_pickle: bool, builders: Mapping[str, Callable[[Any], Any]] | None = None) -> Any:
    """`builders` are for the tags that `encode`'s `special` wrote."""
    if isinstance(data, list):
        return [decode(item, allow_pickle, builders) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    content = decode(content, allow_pickle, builders)
    if build := _BUILDERS.get(tag) or (builders or {}).get(tag):
        return build(content)
    if tag in _SPACES:
        return _SPACES[tag][1](*content)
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
