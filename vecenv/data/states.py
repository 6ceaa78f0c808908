"""The envelope of every `state_dict` but a replay buffer's: plain data, with a format, a version and a checksum.

A state holds only dicts, lists, strings, numbers, booleans and None, so `torch.load` and `json` carry it at their
defaults. Every later release must read every earlier version: a change to what is written needs a new `VERSION`.
"""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.data import codec
from vecenv.data.layout import Layout

VERSION = 2

State = dict[str, Any]


def sealed(kind: str, content: Mapping[str, Any], **inner: State | None) -> State:
    """The state of a `vecenv.<kind>`. `inner` are the finished states of its parts."""
    encoded = {name: codec.encode(value) for name, value in content.items()}
    if pickled := {f"a {name} in {key!r}" for key, data in encoded.items() for name in codec.pickled_classes(data)}:
        warnings.warn(
            f"this state loads only with allow_pickle=True, as these had to be pickled: {', '.join(sorted(pickled))}. "
            "To avoid that, use numbers, text, NumPy arrays and built-in containers",
            stacklevel=4,
        )
    state = {"format": f"vecenv.{kind}", "version": VERSION, **encoded, **inner}
    return state | {"crc32": _checksum(state)}


def opened(kind: str, state: Any, allow_pickle: bool, *inner: str) -> dict[str, Any]:
    """What `sealed` was given. The states named in `inner` are left as they are."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be what {kind}.state_dict() returned, got a {type(state).__name__}")
    if (found := state.get("format")) != f"vecenv.{kind}":
        what = f"is of a {found}" if isinstance(found, str) else f"has the keys {list(state)[:8]} and no 'format'"
        raise ValueError(f"state {what}, but this is a vecenv.{kind}. Give it what {kind}.state_dict() returned")
    if type(version := state.get("version")) is int and version > VERSION:
        raise ValueError(
            f"state has format version {version}, newer than the version {VERSION} that this vecenv reads; "
            "upgrade vecenv"
        )
    rest = {name: value for name, value in state.items() if name != "crc32"}
    try:
        if _checksum(rest) != state.get("crc32"):
            raise ValueError("it fails its checksum, so it is not as state_dict() returned it")
        return {name: value if name in inner else codec.decode(value, allow_pickle) for name, value in rest.items()}
    except codec.NeedsPickle as error:
        raise ValueError(
            f"state holds a pickled {error}, and unpickling can run any code; if you trust it, pass allow_pickle=True"
        ) from None
    except (TypeError, ValueError, LookupError, RecursionError) as error:
        raise ValueError(f"state is damaged: {error}") from error


def require_same(saved: Mapping[str, Any], own: Mapping[str, Any], receiver: str) -> None:
    for name, value in own.items():
        if saved[name] != value:
            raise ValueError(
                f"state was saved with {name}={saved[name]}, but {receiver} has {name}={value}. Nothing was loaded"
            )


def described(space: spaces.Space[Any]) -> str:
    """Text that tells spaces apart, and is the same in any process and under any version of Gymnasium."""
    parts = []
    for leaf in Layout(space).leaves:
        one: Any = leaf.space
        details = [str(leaf.shape), leaf.dtype.name] if leaf.fixed else []
        names = ("low", "high", "n", "nvec", "start") if leaf.fixed else ("min_length", "max_length")
        details += [f"{name}={_summary(np.asarray(getattr(one, name)))}" for name in names if hasattr(one, name)]
        parts.append(f"{leaf.name}: " * bool(leaf.path) + f"{type(one).__name__}({', '.join(details)})")
    return "; ".join(parts)


def _summary(values: np.ndarray) -> str:
    if values.size and (values == values.flat[0]).all():
        return str(values.flat[0].item())
    return str(values.tolist()) if values.size <= 8 else f"<crc32 {zlib.crc32(values.tobytes())}>"


def digest(layout: Layout, value: Any) -> int:
    """A checksum of one observation."""
    total = 0
    for leaf, part in zip(layout.leaves, layout.flatten(value), strict=True):
        total = zlib.crc32(leaf.conform(part).tobytes() if leaf.fixed else _text(codec.encode(part)), total)
    return total


def checksum(value: Any) -> int:
    """Of anything that a state can hold."""
    return _checksum(codec.encode(value))


def _checksum(data: Any) -> int:
    return zlib.crc32(_text(data))


def _text(data: Any) -> bytes:
    return json.dumps(data, sort_keys=True).encode()
