"""The actor that holds one shard. It runs one call at a time, each caller's in order, so it needs no lock.

A row's id in the whole is `its id in the shard * num_shards + the shard's index`. Ids cross this class in that form.
"""

from __future__ import annotations

import bisect
import functools
import os
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple, cast

import numpy as np
import ray
from ray.experimental import get_object_locations

from vecenv.buffers import Batch, ReplayBuffer
from vecenv.buffers.checkpoint import containers
from vecenv.buffers.checkpoint import state as checkpoint
from vecenv.buffers.columns.flat import Flat
from vecenv.buffers.config import Config, OnEvict
from vecenv.buffers.core import ReplayCore, require_held
from vecenv.buffers.intake.chunks import Chunk, ChunkReceiver
from vecenv.buffers.reader import Read, draw_from, get_from
from vecenv.buffers.sampling import filters
from vecenv.buffers.sampling.hindsight import Outcomes
from vecenv.buffers.sampling.priorities import masses_of
from vecenv.buffers.store.runs import Window
from vecenv.errors import NotEnoughData

ENV_BITS = 32  # a stored env id is `sender << ENV_BITS | env id`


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


class Owner(NamedTuple):
    """A sender's process, which cannot say goodbye if it is killed."""

    token: Any  # an object that it put in Ray, whose place only it can tell
    node: str

    def gone(self, nodes: set[str]) -> bool:
        """It is asked twice, since a connection may break. One that is merely slow is not gone."""
        try:
            return self.node not in nodes or not any(get_object_locations([self.token], 100) for _ in range(2))
        except ray.exceptions.GetTimeoutError:
            return False


class Drawn(NamedTuple):
    batch: Any
    masses: np.ndarray
    lowest: float  # the smallest mass of any row that could have been drawn
    outcomes: Outcomes | None


class Shard:
    buffer: ReplayBuffer  # from `create` or `restore`, whose errors, unlike a constructor's, reach the caller

    def __init__(self, index: int, count: int) -> None:
        self._index, self._count = index, count
        self._senders = 0  # above `sender // count` of every sender that was enrolled or heard here
        self._received = 0
        self._receivers: dict[int, ChunkReceiver] = {}  # by sender
        self._owners: dict[int, Owner] = {}
        self._next_sweep = 0.0
        self._file: IO[bytes] | None = None  # a checkpoint on its way out or in
        self._save: str | None = None  # the token of the save that it is for

    def host(self) -> str:
        return socket.gethostname()

    def create(self, config: Config, senders: int) -> None:
        self.buffer = ReplayBuffer(**replace(config, on_evict=self._evictor(config.on_evict)).arguments())
        self._senders, self._core.runs_by_env = senders, True

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._sweep()
        return function(self.buffer, *args, **kwargs)

    # Adding

    def enrol(self) -> int:
        """A number for a new sender, which no other shard can give."""
        self._senders += 1
        return (self._senders - 1) * self._count + self._index

    def store(self, sender: int, chunk: Chunk, version: int | None) -> np.ndarray:
        self._senders = max(self._senders, sender // self._count + 1)
        self._received += len(chunk)
        self._sweep()
        if sender not in self._receivers:
            self._receivers[sender] = ChunkReceiver(self._core, sender << ENV_BITS)
        return self._outer(self._receivers[sender].add(chunk, version=version))

    def watch(self, sender: int, owner: Owner) -> None:
        self._owners[sender] = owner

    def release(self, sender: int) -> None:
        """Drop the observations that are kept for this sender's next chunk."""
        self._receivers.pop(sender, None)

    def forget(self, sender: int) -> None:
        self.release(sender)
        self._owners.pop(sender, None)

    def _sweep(self) -> None:
        """Forget senders that were killed: at most once a second, and in a hundredth of the shard's time."""
        if self._owners and (start := time.monotonic()) > self._next_sweep:
            nodes = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            for sender in [sender for sender, owner in self._owners.items() if owner.gone(nodes)]:
                self.forget(sender)
            self._next_sweep = start + min(max(1.0, 100 * (time.monotonic() - start)), 30.0)

    # Reading

    def survey(self, count: int, window: Window | None = None) -> Survey:
        """With a `window`, of the rows that have all of it around them. That takes a pass over the shard."""
        buffer, sampler, room = self.buffer, self._core.sampler, count
        total, lowest, largest = sampler.mass()
        if window is not None:
            ids, masses = filters.passing(sampler, None, self._core.having(window))
            total, room = float(masses.sum()), sampler.room(ids, count)
        elif not buffer.can_sample(count):
            room = bisect.bisect_left(range(1, count), True, key=lambda some: not buffer.can_sample(some))
        return Survey(len(buffer), self._received, sampler.eligible(), total, lowest, largest, room)

    def offer(self, count: int, window: Window | None) -> tuple[Survey, int]:
        """A survey, and a seed to share out the draw with. Copies of a handle would repeat a generator of its own."""
        return self.survey(count, window), int(self._core.rng.integers(2**63))

    def draw(self, read: Read, count: int) -> Drawn | None:
        """Up to `count` rows. Others may have drawn since the survey."""
        core, survey, settings = self._core, self.survey(count), self.buffer.sampler
        if not survey.room:
            return None
        try:
            batch, outcomes = draw_from(core, replace(read, count=survey.room))
        except NotEnoughData:  # for a window; the handle's next survey tells how many there are
            return None
        masses = np.ones(survey.room) if settings is None else masses_of(core.priorities_of(batch.id), settings)
        return Drawn(_renumbered(batch, self._index, self._count), masses, survey.lowest, outcomes)

    def episodes(self) -> tuple[np.ndarray, list[int]]:
        """Their ids end to end, and their lengths."""
        episodes = self.buffer.episodes()
        return self._outer(np.concatenate([np.empty(0, np.int64), *episodes])), list(map(len, episodes))

    def update_extras(self, ids: np.ndarray, flat: Flat) -> None:
        with self._core.lock:
            self._core.update_extras(self._inner(ids), flat)

    def ids(self) -> np.ndarray:
        return self._outer(self.buffer.ids())

    def get(self, ids: np.ndarray, read: Read) -> Batch:
        require_held(ids, self._stored(), "the shard")
        return _renumbered(get_from(self._core, ids // self._count, read), self._index, self._count)

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> float:
        self.buffer.update_priorities(self._inner(ids), priorities)
        return self._core.tree.largest

    def lift(self, largest: float) -> None:
        """Give rows from now on another shard's largest priority."""
        tree = self._core.tree
        tree.catch_up()
        tree.largest = max(tree.largest, largest)

    @property
    def _core(self) -> ReplayCore:
        return self.buffer.core

    def _outer(self, ids: np.ndarray) -> np.ndarray:
        return ids * self._count + self._index

    def _inner(self, ids: np.ndarray) -> np.ndarray:
        """Of rows that are stored or have left."""
        require_held(ids[ids >= (stored := self._stored()).start], stored, "the shard")
        return ids // self._count

    def _stored(self) -> range:
        rows = self._core.store.rows
        return range(rows.oldest * self._count + self._index, rows.end * self._count + self._index, self._count)

    def _evictor(self, on_evict: OnEvict) -> OnEvict:
        return None if on_evict is None else functools.partial(_report, on_evict, self._index, self._count)

    # Checkpoints pass through a nameless file on this node, a piece at a time.

    def snapshot(self, save: str) -> tuple[int, int, dict[str, str]]:
        """Make a checkpoint for `read`, and return its size, the count of senders, and where it holds a pickle."""
        self.discard(self._save)
        self._file, self._save = tempfile.TemporaryFile(dir=self._core.config.directory), save  # noqa: SIM115
        pickled = checkpoint.save(self._core, self._file)
        return self._file.seek(0, os.SEEK_END), self._senders, pickled

    def read(self, save: str, start: int, size: int) -> np.ndarray:
        if self._file is None or save != self._save:
            raise RuntimeError("another handle's save took this one's place; save from one handle at a time")
        self._file.seek(start)
        return np.frombuffer(self._file.read(size), np.uint8)

    def write(self, piece: np.ndarray, directory: str | None) -> None:
        if self._file is None:
            if directory is not None:
                os.makedirs(directory, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115  (`discard` closes it)
        self._file.write(piece.data)

    def restore(self, options: dict[str, Any], shapes: list[Any], senders: int, allow_pickle: bool) -> None:
        file = cast(IO[bytes], self._file)
        file.seek(0)
        try:
            with checkpoint.explaining("its part of the file"), containers.open_file(file) as source:
                saved = checkpoint.Saved(source, allow_pickle)
                arguments = saved.arguments(options.pop("capacity")) | options
                arguments["on_evict"] = self._evictor(options["on_evict"])
                self.buffer = ReplayBuffer(**arguments)
                saved.restore(self._core)
        finally:
            self.discard()
        if shapes_of(self._core.config) != shapes:
            raise ValueError(
                f"the checkpoint is damaged: its header declares the leaves {shapes}, which this shard lacks"
            )
        self._senders, self._core.runs_by_env = senders, True
        self._core.streams.cut()  # no sender outlives a load

    def discard(self, save: str | None = None) -> None:
        if self._file is not None and save == self._save:
            self._file.close()
            self._file = None

    def close(self) -> None:
        self.discard(self._save)
        if hasattr(self, "buffer"):
            self.buffer.close()


def shapes_of(config: Config) -> list[Any]:
    return [(leaf.name, leaf.shape, leaf.dtype) for leaf in (*config.observations.leaves, *config.actions.leaves)]


def _renumbered(batch: Any, index: int, count: int) -> Any:
    if batch.id is not None:
        batch.id = batch.id * count + index
    if batch.step_id is not None:
        batch.step_id = np.where(batch.step_id >= 0, batch.step_id * count + index, -1)
    if batch.lineage is not None:
        ids, previous, first = batch.lineage.T
        batch.lineage = np.stack(
            [ids * count + index, np.where(previous < 0, previous, previous * count + index), first], 1
        )
    return batch


def _report(on_evict: Callable[[Batch], object], index: int, count: int, batch: Batch) -> None:
    """The batch is left as it is, since it is offered again after a failure."""
    on_evict(_renumbered(replace(batch), index, count))
