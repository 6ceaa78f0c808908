"""The actor that holds one shard. It runs one call at a time, each caller's in order, so it needs no lock.

A row's id in the whole is `its id in the shard * num_shards + the shard's index`. Ids cross this class in that form.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import os
import socket
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np

from vecenv.buffers import Batch, ReplayBuffer
from vecenv.buffers.base import require_held
from vecenv.buffers.samplers import TreeSampler, masses_of
from vecenv.integrations.ray_chunks import ENV_BITS, Chunk, Held, Unpacked

_PIECE_BYTES = 1 << 20  # of observations unpacked at a time, so that they stay in the cache


@dataclass
class Survey:
    """What a handle needs to know of a shard to share out a draw."""

    stored: int
    received: int  # steps that have reached this actor, refused ones included
    eligible: int
    total: float  # the eligible rows' mass
    lowest: float  # the smallest of their masses
    largest: float  # the priority that new rows get
    room: int  # how many of the draws asked about it could make


class Shard:
    buffer: ReplayBuffer  # from `create` or `restore`, whose errors, unlike a constructor's, reach the caller

    def __init__(self, index: int, count: int) -> None:
        self._index, self._count = index, count
        self._senders = 0  # above `sender // count` of every sender that was enrolled or heard here
        self._received = 0
        self._held: dict[int, tuple[int, Held]] = {}  # sender -> the number of its next chunk, and what that needs
        self._file: IO[bytes] | None = None  # a checkpoint on its way out or in
        self._save: str | None = None  # the token of the save that it is for

    def host(self) -> str:
        return socket.gethostname()

    def create(self, options: dict[str, Any], senders: int) -> None:
        options["on_evict"] = self._evictor(options.get("on_evict"))
        self.buffer = ReplayBuffer(**options)
        self._senders = senders

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(self.buffer, *args, **kwargs)

    # Adding

    def enrol(self) -> int:
        """A number for a new sender, which no other shard can give."""
        self._senders += 1
        return (self._senders - 1) * self._count + self._index

    def store(self, sender: int, number: int, chunk: Chunk) -> np.ndarray:
        self._senders = max(self._senders, sender // self._count + 1)
        self._received += len(chunk.reward)
        expected, held = self._held.get(sender, (number, {}))
        try:
            if chunk.carried and (number != expected or not held.keys() >= set(chunk.carried)):
                raise RuntimeError("a chunk was refused, since it goes on from one that never arrived")
            self._release(sender, held.keys() & set(chunk.env_id.tolist()) - set(chunk.carried))
            unpacked = Unpacked(chunk, sender, held, self.buffer._intake, self.buffer._groups)
            # Noted before the rows are stored: if they are refused, the chunks behind them still unpack.
            after = unpacked.held_after(held if number == expected else {})
            self._held[sender] = number + 1, after
            ids = self._extend(sender, chunk, unpacked)
        except BaseException:
            self._release(sender, held.keys() | set(chunk.env_id.tolist()))
            raise
        self._release(sender, (held.keys() | set(chunk.env_id.tolist())) - after.keys())
        return self._outer(ids)

    def forget(self, sender: int) -> None:
        self._release(sender, set(self._held.pop(sender, (0, {}))[1]))

    def _extend(self, sender: int, chunk: Chunk, unpacked: Unpacked) -> np.ndarray:
        """`extend` links rows whose bytes follow on, and takes others for resets. Where that is wrong, it is told."""
        count, cuts, headless = len(chunk.reward), set(unpacked.cuts()), set(chunk.headless)
        streams = self.buffer._streams
        if orphans := [env for env in _stored_envs(sender, chunk.carried) if env not in streams.open]:
            streams.behead(orphans)  # the chunk that they go on from was refused
        step = max(16, _PIECE_BYTES // max(self.buffer._intake.observations.nbytes, 1))
        ids = []
        for low, high in itertools.pairwise(sorted({*range(0, count, step), *cuts, *headless, count})):
            if low in headless:
                streams.behead([int(unpacked.env_id[low])])
            elif low in cuts:
                streams.cut([int(unpacked.env_id[low])])
            priority = None if chunk.priority is None else chunk.priority[low:high]
            ids.append(self.buffer.extend(unpacked.batch(slice(low, high)), priority))
        return np.concatenate(ids)

    def _release(self, sender: int, envs: set[int]) -> None:
        """Cut these envs' segments and keep nothing for them: senders come and go without end."""
        self.buffer._streams.release(_stored_envs(sender, envs))

    # Reading

    def survey(self, count: int) -> Survey:
        buffer, room = self.buffer, count
        if not buffer.can_sample(count):
            room = bisect.bisect_left(range(1, count), True, key=lambda some: not buffer.can_sample(some))
        return Survey(len(buffer), self._received, buffer._sampler.eligible(), *buffer._mass(), room)

    def offer(self, count: int) -> tuple[Survey, int]:
        """A survey, and a seed to share out the draw with. Copies of a handle would repeat a generator of its own."""
        return self.survey(count), int(self.buffer._sampler.rng.integers(2**63))

    def draw(self, method: str, count: int, options: dict[str, Any]) -> tuple[Batch, np.ndarray, float] | None:
        """Up to `count` rows, their masses, and the shard's lowest mass. Others may have drawn since the survey."""
        survey, settings = self.survey(count), self.buffer.sampler
        if not survey.room:
            return None
        batch = getattr(self.buffer, method)(survey.room, **options)
        masses = np.ones(survey.room)
        if settings is not None:
            masses = masses_of(self._tree().priorities[batch.id % self.buffer.capacity], settings)
        return _renumbered(batch, self._index, self._count), masses, survey.lowest

    def ids(self) -> np.ndarray:
        return self._outer(self.buffer.ids())

    def get(self, ids: np.ndarray, n_step: int, gamma: float) -> Batch:
        require_held(ids, self._stored(), "the shard")
        return _renumbered(self.buffer.get(ids // self._count, n_step=n_step, gamma=gamma), self._index, self._count)

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> float:
        stored = self._stored()
        require_held(ids[ids >= stored.start], stored, "the shard")  # the buffer counts those that have left
        self.buffer.update_priorities(ids // self._count, priorities)
        return self._tree().largest

    def lift(self, largest: float) -> None:
        """Give rows from now on another shard's largest priority."""
        tree = self._tree()
        tree.catch_up()
        tree.largest = max(tree.largest, largest)

    def _tree(self) -> TreeSampler:
        return cast(TreeSampler, self.buffer._sampler)

    def _outer(self, ids: np.ndarray) -> np.ndarray:
        return ids * self._count + self._index

    def _stored(self) -> range:
        rows = self.buffer._store.rows
        return range(rows.oldest * self._count + self._index, rows.end * self._count + self._index, self._count)

    def _evictor(self, on_evict: Callable[[Batch], object] | None) -> Callable[[Batch], object] | None:
        return None if on_evict is None else functools.partial(_report, on_evict, self._index, self._count)

    # Checkpoints pass through a temporary file on this node, a piece at a time.

    def snapshot(self, save: str) -> tuple[int, int]:
        """Make a checkpoint for `read`, and return its size and the count of senders."""
        self.discard(self._save)
        with tempfile.TemporaryDirectory(dir=self.buffer._folder) as folder:
            self.buffer.save(path := os.path.join(folder, "shard"))
            self._file, self._save = open(path, "rb"), save  # noqa: SIM115  (`discard` closes it)
            return os.path.getsize(path), self._senders

    def read(self, save: str, start: int, size: int) -> np.ndarray:
        if self._file is None or save != self._save:
            raise RuntimeError("another handle's save took this one's place; save from one handle at a time")
        return np.frombuffer(os.pread(self._file.fileno(), size, start), np.uint8)

    def write(self, piece: np.ndarray, directory: str | None) -> None:
        if self._file is None:
            if directory is not None:
                os.makedirs(directory, exist_ok=True)
            self._file = tempfile.NamedTemporaryFile(dir=directory)  # noqa: SIM115  (`discard` closes it)
        self._file.write(piece.data)
        self._file.flush()

    def restore(self, options: dict[str, Any], senders: int, allow_pickle: bool) -> None:
        try:
            self.buffer = ReplayBuffer.load(
                cast(IO[bytes], self._file).name,
                directory=options["directory"],
                on_evict=self._evictor(options["on_evict"]),
                allow_pickle=allow_pickle,
            )
        finally:
            self.discard()
        self._senders = senders
        self.buffer._streams.release(list(self.buffer._streams.open))  # no sender outlives a load

    def discard(self, save: str | None = None) -> None:
        if self._file is not None and save == self._save:
            self._file.close()
            self._file = None

    def close(self) -> None:
        self.discard(self._save)
        if hasattr(self, "buffer"):
            self.buffer.close()


def _stored_envs(sender: int, envs: Iterable[int]) -> list[int]:
    return [(sender << ENV_BITS) + env for env in envs]


def _renumbered(batch: Batch, index: int, count: int) -> Batch:
    batch.id = batch.id * count + index
    if batch.step_id is not None:
        batch.step_id = np.where(batch.mask, batch.step_id * count + index, -1)
    return batch


def _report(on_evict: Callable[[Batch], object], index: int, count: int, batch: Batch) -> None:
    on_evict(_renumbered(batch, index, count))
