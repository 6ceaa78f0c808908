"""A dataset under `Actors`: each actor encodes its own frames, and the parent writes what they send."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from vecenv.buffers.dataset.dataset import Dataset
from vecenv.buffers.dataset.files import Header
from vecenv.buffers.dataset.writer import DatasetWriter, Delivery
from vecenv.buffers.intake.destinations import destination_of
from vecenv.system.interrupts import deferred

_CHUNK_ROWS, _CHUNK_BYTES = 8192, 32 << 20  # of raw frames
_SHORTEST_CHUNK = 0.005  # seconds; with brief episodes, a chunk for each would cost more than their steps
_BURST = 0.25  # seconds' worth of chunks that may leave at once, so that an episode waits only in a flood of them


@dataclass
class EncodedChunk:
    deliveries: list[Delivery]

    def __len__(self) -> int:
        return sum(len(each.entries.keys) for each in self.deliveries if each.entries is not None and not each.begun)


class Sink:
    """An actor's buffer. It is also the plan from which an actor makes its own."""

    def __init__(self, header: Header) -> None:
        self._header, self.config = header, (config := header.config)
        self.observation_space, self.action_space = config.observation_space, config.action_space
        self.reward_space, self.info_keys = config.reward_space, config.info_keys
        self._writer: DatasetWriter | None = None
        self._deliveries: list[Delivery] = []
        self._taken_at = 0.0

    def open(self) -> tuple[Sink, None]:
        return Sink(self._header), None

    def writer(self) -> DatasetWriter:
        self._drain()
        self._writer = DatasetWriter(self._header, self)
        return self._writer

    def admit(self) -> None:
        """The size of a chunk bounds what is held."""

    def put(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)

    def flush(self) -> None:
        """What ends here is on disk once the parent has flushed."""

    def __len__(self) -> int:
        self._drain()
        return len(EncodedChunk(self._deliveries))

    def due(self) -> bool:
        """Whether the chunk should leave now: an episode has ended, and the next reset or step may take long."""
        return bool(self._writer and self._writer.finished) and time.monotonic() > self._taken_at + _SHORTEST_CHUNK

    def take(self) -> EncodedChunk:
        self._drain()
        if self._writer is not None:
            self._writer.finished = 0
            self._taken_at = max(self._taken_at + _SHORTEST_CHUNK, time.monotonic() - _BURST)
        chunk, self._deliveries = EncodedChunk(self._deliveries), []
        return chunk

    def _drain(self) -> None:
        if self._writer is not None:
            self._writer.flush()


@dataclass
class Receiver:
    """Keys link one actor's entries, so it holds no frames and no links."""

    first_env: int
    stored: EncodedChunk | None = None

    def has(self, chunk: EncodedChunk) -> bool:
        return self.stored is chunk

    def grant(self, *wanted: Any) -> dict[int, Any]:
        return {}

    def settle(self, held: Any) -> None:
        pass

    def links(self, num_envs: int) -> np.ndarray:
        return np.full(num_envs, -1, np.int64)

    def link(self, previous: np.ndarray) -> None:
        pass


class DatasetDestination:
    urgent = True  # an episode must reach the disk, and cannot wait for its turn behind a slower actor

    def __init__(self, dataset: Dataset, shared: bool) -> None:
        self._recording = dataset.recording
        self._recording.admit()
        self.config, self.plan = self._recording.header.config, Sink(self._recording.header)

    def chunk_format(self) -> dict[str, Any]:
        return {"dataset": self._recording.header.checksum}

    def superseded(self) -> bool:
        return False

    def receiver(self, first_env: int) -> Receiver:
        return Receiver(first_env)

    def chunk_rows(self, writers: int, repeatable: bool = True) -> int:
        return min(_CHUNK_ROWS, _CHUNK_BYTES // max(self.config.step_bytes, 1))

    def store(self, receiver: Receiver, chunk: EncodedChunk, version: int | None) -> np.ndarray:
        """Returns the keys of the episodes that end in it."""
        self._recording.admit()
        with deferred():
            for delivery in chunk.deliveries:
                delivery.begun = {key: (env + receiver.first_env, link) for key, (env, link) in delivery.begun.items()}
                self._recording.put(delivery)
            receiver.stored = chunk
        return np.array([key for each in chunk.deliveries if each.entries is not None for key in each.ended], np.int64)

    def flush(self) -> None:
        self._recording.flush()


destination_of.register(Dataset, cast(Any, DatasetDestination))
