"""A run's file: a checkpoint's container, whose header lists the parts under "run". docs/formats.md specifies it.

A run's only replay buffer lies where a checkpoint's does, so that the file is that buffer's checkpoint too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from vecenv import system
from vecenv.buffers import ReplayBuffer
from vecenv.buffers.base import Buffer
from vecenv.buffers.checkpoint import containers, rollouts
from vecenv.buffers.checkpoint import state as checkpoint
from vecenv.collection.base import Collecting
from vecenv.data import codec
from vecenv.runs.parts import VALUE, accessors, kind_of
from vecenv.runs.values import Encoder, decode
from vecenv.system.interrupts import deferred

VERSION = 1


class NotARun(ValueError):
    """The file is something else, such as a buffer's own checkpoint."""


def write(path: str, parts: Mapping[str, Any], fitted: bool = False) -> None:
    """With `fitted`, a replay buffer is saved with room for only the rows that it has."""
    if not parts or "allow_pickle" in parts:
        raise TypeError(f"give the parts by name, such as model=model, and call none allow_pickle; got {list(parts)}")
    entries: dict[str, Any] = {name: {"name": name, "kind": kind_of(name, part)} for name, part in parts.items()}
    buffers = {name: part for name, part in parts.items() if isinstance(part, Buffer)}
    only = [name for name, buffer in buffers.items() if isinstance(buffer, ReplayBuffer)]
    encoder, header, exports = Encoder(), {}, {}
    with contextlib.ExitStack() as stack:
        for part in parts.values():
            if isinstance(part, Collecting):
                stack.enter_context(part.paused())
        for name in [name for name in parts if name not in buffers]:  # first, as a collector may store steps in hand
            entries[name]["state"] = _encoded(encoder, name, parts[name], entries[name]["kind"])
        for buffer in sorted(buffers.values(), key=id):  # in one order for all threads
            stack.enter_context(buffer.core.lock)
        for number, (name, buffer) in enumerate(buffers.items()):
            own, exports[name] = _export(buffer, fitted)
            if only == [name]:
                header, entries[name]["prefix"] = own, ""
            else:
                entries[name] |= {"header": own, "prefix": f"run/buffers/{number}/"}
        arrays = (_prefixed(entries[name]["prefix"], export.arrays()) for name, export in exports.items())
        run = {"version": VERSION, "parts": list(entries.values())}
        containers.write_file(path, header | {"run": run}, itertools.chain(encoder.arrays(), *arrays))
    described = {name: [entry, header] if only == [name] else entry for name, entry in entries.items()}
    pickled = {f"a {kind} in {name}" for name, data in described.items() for kind in codec.pickled_classes(data)}
    pickled |= {f"a {kind} in {name}'s {at}" for name, one in exports.items() for at, kind in one.pickled.items()}
    if pickled:
        warnings.warn(
            f"{path!r} was saved, but loads only with allow_pickle=True, as these had to be pickled: "
            f"{', '.join(sorted(pickled))}. To avoid that, use numbers, text, arrays, tensors and built-in containers",
            stacklevel=3,
        )


def _encoded(encoder: Encoder, name: str, part: Any, kind: str) -> Any:
    methods = None if kind == VALUE else accessors(part)
    state = methods[0]() if methods else part
    try:
        return encoder.encode(state)
    except TypeError as error:
        raise TypeError(f"{name} cannot be saved: {error}") from error


def _export(buffer: Any, fitted: bool) -> tuple[dict[str, Any], Any]:
    if not isinstance(buffer, ReplayBuffer):
        return rollouts.export(buffer.core)
    header, contents = checkpoint.export(buffer.core)
    if fitted:
        header["options"]["capacity"] = max(len(buffer), 1)
    return header, contents


def _prefixed(prefix: str, arrays: Iterable[containers.Array]) -> Iterator[containers.Array]:
    return (dataclasses.replace(array, name=prefix + array.name) for array in arrays)


class Archive:
    """An open run, which closes with `stack`."""

    def __init__(self, path: str, allow_pickle: bool, stack: contextlib.ExitStack) -> None:
        self.path, self.allow_pickle, self.stack = path, allow_pickle, stack
        file, header = stack.enter_context(system.open_to_read(path)), None
        with deferred(), checkpoint.explaining(repr(path)), contextlib.suppress(containers.Foreign):
            self._source = stack.enter_context(containers.open_file(file))
            header = self._source.header
        if not isinstance(header, dict) or "run" not in header:
            raise NotARun(f"{path!r} was not written by save_run. For a buffer's own checkpoint, use ReplayBuffer.load")
        with self.reading():
            if (version := header["run"]["version"]) > VERSION:
                raise checkpoint.Refused(f"is a run of version {version}, newer than this vecenv reads; upgrade vecenv")
            self._entries = {entry["name"]: entry for entry in header["run"]["parts"]}
            self.kinds: dict[str, str] = {name: entry["kind"] for name, entry in self._entries.items()}

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Faults of the content become a ValueError. Ctrl-C, which h5py would swallow, lands between pieces."""
        with deferred() as self._source.between_pieces, checkpoint.explaining(repr(self.path)):
            yield

    def state(self, name: str) -> Any:
        with self.reading():
            return decode(self._entries[name]["state"], self._source, self.allow_pickle)

    def buffer(self, name: str) -> Any:
        """A buffer's checkpoint, as if it lay in a container of its own."""
        entry = self._entries[name]
        return _Section(self._source, entry["prefix"], entry.get("header", self._source.header))


@dataclasses.dataclass
class _Section:
    source: containers.Source
    prefix: str
    header: Any

    def require(self, name: str, *description: Any) -> None:
        self.source.require(self.prefix + name, *description)

    def read(self, name: str, *description: Any, **options: Any) -> Iterator[tuple[int, np.ndarray]]:
        return self.source.read(self.prefix + name, *description, **options)
