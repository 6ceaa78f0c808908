"""A sharded buffer as the destination of `Actors`. Their chunks pass through one sender, which routes the rows."""

from __future__ import annotations

from collections.abc import Callable

from vecenv.buffers.chunks import Chunk
from vecenv.buffers.config import Config
from vecenv.buffers.destinations import ActorReceiver, Destination
from vecenv.integrations.ray.senders import IN_FLIGHT, Sender


class ShardedDestination(Destination):
    def __init__(self, sender: Sender, config: Config, version: Callable[[], int]) -> None:
        sender.fleet.require_open()
        super().__init__(sender.sink.core, config, shared=False)
        self._sender, self._version = sender, version

    @property
    def version(self) -> int:
        return self._version()

    def store(self, receiver: ActorReceiver, chunk: Chunk, version: int | None) -> None:
        self._sender.wait(IN_FLIGHT - 1)
        self._sender.admit(len(chunk))
        receiver.add(chunk)
        self._sender.send(len(self._sender.sink), version=version)

    def flush(self) -> None:
        self._sender.wait(0)
