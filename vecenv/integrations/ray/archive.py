"""A sharded buffer's checkpoint: one file, with a header and each shard's own checkpoint as an array of bytes.

The bytes pass through the caller a piece at a time, so nodes need no shared file system and nobody holds a whole shard
twice. docs/formats.md specifies the format. Its versions are those of a `ReplayBuffer`'s.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv import system
from vecenv.arguments import integer
from vecenv.buffers.checkpoint import containers
from vecenv.buffers.checkpoint import state as checkpoint
from vecenv.buffers.config import Config
from vecenv.integrations.ray.fleet import Fleet
from vecenv.integrations.ray.shard import shapes_of
from vecenv.system.interrupts import deferred

FORMAT = checkpoint.SHARDED_FORMAT
_PIECE_BYTES = 8 << 20


def write(path: str, fleet: Fleet, config: Config, state: dict[str, Any]) -> dict[str, str]:
    """Returns where the file holds a pickle."""
    save = secrets.token_hex(8)  # so that no piece is read from another save's snapshot
    try:
        snapshots = fleet.ask_all("snapshot", save, patient=True)
        header = checkpoint.new_header(FORMAT, checkpoint.options_of(config)) | {
            "sizes": [snapshots[index][0] if index in snapshots else None for index in range(len(fleet.actors))],
            "state": state | {"senders": max(senders for _, senders, _ in snapshots.values())},
        }
        arrays = [
            containers.Array(f"shards/{index}", (size,), np.dtype(np.uint8), _pieces(fleet, index, save, size))
            for index, (size, _, _) in snapshots.items()
        ]
        containers.write_file(path, header, arrays)
        return {place: name for _, _, pickled in snapshots.values() for place, name in pickled.items()}
    finally:
        fleet.tell_all("discard", save)


def _pieces(fleet: Fleet, index: int, save: str, size: int) -> Iterator[np.ndarray]:
    for start in range(0, size, _PIECE_BYTES):
        yield fleet.result(index, fleet.call(index, "read", save, start, _PIECE_BYTES))


class Archive:
    """An open checkpoint. What is wrong with its content is a ValueError that names it."""

    def __init__(self, path: str, files: contextlib.ExitStack, allow_pickle: bool) -> None:
        self.explaining = functools.partial(checkpoint.explaining, repr(path))
        self._allow_pickle = allow_pickle
        file = files.enter_context(system.open_to_read(path))
        with deferred(), self.explaining():  # h5py would swallow Ctrl-C
            self._source = files.enter_context(containers.open_file(file))
            header = self._source.header
            try:
                options = checkpoint.header_options(header, FORMAT, allow_pickle)
            except containers.Foreign:
                raise checkpoint.Refused("was not saved by a ShardedReplay; try ReplayBuffer.load") from None
            self.options, self.state = checkpoint.arguments(options), dict(header["state"])
            self.sizes: list[int | None] = list(header["sizes"])
            self.senders = integer("senders", self.state["senders"], 0)
            for index, size in enumerate(self.sizes):
                if size is not None:
                    self._source.require(f"shards/{index}", (integer("a shard's size", size),), np.uint8)

    def restore(self, fleet: Fleet, index: int, config: Config) -> Any:
        """Send a shard its bytes, and return the call that loads them."""
        pieces = self._source.read(f"shards/{index}", (self.sizes[index] or 0,), np.uint8)
        options = {name: getattr(config, name) for name in ("capacity", "directory", "on_evict")}
        while True:
            with deferred(), self.explaining():
                piece = next(pieces, None)
            if piece is None:
                return fleet.call(index, "restore", options, shapes_of(config), self.senders, self._allow_pickle)
            fleet.result(index, fleet.call(index, "write", piece[1], config.directory))
