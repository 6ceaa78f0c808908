"""A call of a hosted object's method, and its reply, as bytes.

Each request gets one reply, which says where that request stands among the unanswered ones. Both sides count those
alike, so neither numbers them: a request that repeats keeps its bytes, and None for the oldest has none.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from vecenv.data.packing import Bulk, pack_for_parent


class Request(NamedTuple):
    method: str
    args: tuple[Any, ...] = ()

    def encode(self) -> bytes:
        return pickle.dumps(tuple(self), pickle.HIGHEST_PROTOCOL)  # a plain tuple pickles quicker


class Setup(NamedTuple):
    """The first message to a worker process, which like an echo gets no reply."""

    ids: range
    host: bytes | None  # None where it was inherited by fork
    argv: list[str]
    tag: str  # the variable by which its offspring are known


ECHO = ""  # as a method: write the one argument back with no framing

Reply = tuple[int, Any]  # the request's place among the unanswered, and its value


def encode_reply(place: int, value: Any) -> tuple[bytes, Sequence[Any]]:
    """A frame's body and tail."""
    value, tail = value if type(value) is Bulk else (value, ())
    return (b"" if value is None and not place else pack_for_parent((place, value))), tail


def decode_reply(body: Any, tail: Any) -> Reply:
    place, value = pickle.loads(body) if body else (0, None)
    return place, value if tail is None else Bulk(value, tail)
