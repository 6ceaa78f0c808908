"""A buffer as the processes that fill it from outside see it: what their chunks must be like, and how they go in."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv.buffers.base import Buffer
from vecenv.buffers.config import Config
from vecenv.buffers.core import Core
from vecenv.buffers.intake.chunks import Chunk, ChunkReceiver, ChunkSink
from vecenv.buffers.store import sharing
from vecenv.buffers.store.store import Leaving, Store
from vecenv.system import interrupts

_CHUNK_ROWS, _CHUNK_BYTES = 65536, 16 << 20
# Frames that are written in place do not travel, so their chunks can be larger: each, and all the writers' together.
_PLACED_BYTES, _ALL_PLACED_BYTES = 64 << 20, 512 << 20
_PACED_SECONDS = 0.05  # of `max_adds_per_second`, in one chunk


class Superseded(RuntimeError):
    """A checkpoint was loaded into the buffer after this chunk's sink was made."""


class SinkPlan(NamedTuple):
    """What a writing process makes its sink from."""

    config: Config
    handles: dict[int, Any]  # by leaf, of the storage that it writes to directly

    def open(self) -> tuple[ChunkSink, sharing.Borrower]:
        sink = ChunkSink(self.config, compress=self.config.compress)
        return sink, sharing.Borrower(sink.core.store, self.handles)


class Destination:
    """A buffer in this process. With `shared`, the writers are on this machine, and can open its files."""

    def __init__(self, core: Core, config: Config, shared: bool) -> None:
        self._core, self.config = core, config
        with core.lock:
            core.require_open()
            self._store = core.store
            handles = sharing.share(core.store) if shared else {}
        self.plan = SinkPlan(dataclasses.replace(config.bare(), compress=config.compress), handles)

    def chunk_format(self) -> dict[str, Any]:
        """What two buffers for the same envs must agree on, for one to take the chunks that were made for the other."""
        return {name: getattr(self.config, name) for name in ("frame_stack", "stack_axis", "compress")}

    def superseded(self) -> bool:
        return self._core.store is not self._store

    def receiver(self, first_env: int) -> ActorReceiver:
        return ActorReceiver(self._core, first_env, self._store, self.plan.handles)

    def chunk_rows(self, writers: int, repeatable: bool = True) -> int:
        """The most rows that one chunk should have. Unless `repeatable`, that follows the learner's batches."""
        config, limiter = self.config, self.config.limiter
        size = max(_CHUNK_BYTES, min(_PLACED_BYTES, _ALL_PLACED_BYTES // writers) * bool(self.plan.handles))
        rows = [_CHUNK_ROWS, size // max(config.step_bytes, 1)]
        if config.step_bytes >= sharing.SMALLEST_SHARED and not self._core.grows:
            rows.append(config.capacity // (4 * writers))  # frames on their way enlarge the pool, which never shrinks
        if limiter is not None and limiter.samples_per_insert:
            slack = limiter.tolerance / limiter.samples_per_insert if limiter.tolerance else limiter.min_size / 10
            if not (repeatable or limiter.tolerance or self._core.gate is None):  # the default tolerance has room
                slack = max(slack, self._core.gate.sample_batch / limiter.samples_per_insert)
            rows.append(int(min(slack / (2 * writers), _CHUNK_ROWS)))
        if limiter is not None and limiter.max_adds_per_second:
            rows.append(int(min(limiter.max_adds_per_second * _PACED_SECONDS, _CHUNK_ROWS)))
        if unread := getattr(self._core, "unread_limit", None):  # what `take` lets pile up
            rows.append(unread // writers)
        return min(rows)

    def store(self, receiver: ActorReceiver, chunk: Chunk, version: int | None) -> np.ndarray | None:
        """Returns the ids of the rows that end episodes, where they are known."""
        ids = receiver.add(chunk, version=version)
        return ids[chunk.values["terminated"] | chunk.values["truncated"]]  # type: ignore[no-any-return]

    def flush(self) -> None:
        """Wait until every chunk that `store` was given is in the buffer."""
        self._core.report()


class ActorReceiver(ChunkReceiver):
    """One writer's chunks into a store, and the slots of that store which it holds."""

    def __init__(self, core: Core, first_env: int, store: Store, handles: dict[int, Any]) -> None:
        """`handles` are those that the writer has, of `store`, which a load may have replaced since."""
        super().__init__(core, first_env)
        self._stored: Callable[[], Chunk | None] = lambda: None  # the last that went in. Numbers recur after a restart
        with core.lock:
            self._store, self._loan = store, sharing.Loan(store, handles if store is core.store else {})

    def grant(self, steps: int, num_envs: int, in_hand: Sequence[sharing.Slots]) -> sharing.Slots:
        """More slots, so that with those `in_hand` the writer has enough for `steps` steps of its envs."""
        with self._core.lock:
            pools = self._loan.pools
            wanted = [steps * num_envs * 9 // 8 + 2 * sharing.most_frames(pool, num_envs) for pool in pools]
            held = [sum(len(slots.get(pool.number, ())) for slots in in_hand) for pool in pools]
            return self._loan.grant([max(want - has, 0) for want, has in zip(wanted, held, strict=True)])

    def settle(self, held: sharing.Slots) -> None:
        with self._core.lock:
            self._loan.settle(held)

    def has(self, chunk: Chunk) -> bool:
        return self._stored() is chunk

    def _write(self, chunk: Chunk, version: int | None, leaving: Leaving) -> np.ndarray:
        if self._core.store is not self._store:
            raise Superseded
        with interrupts.deferred():
            ids, self._stored = super()._write(chunk, version, leaving), weakref.ref(chunk)
        return ids


@functools.singledispatch
def destination_of(buffer: Any, shared: bool) -> Destination:
    """Each kind of buffer registers its own."""
    raise NotImplementedError


def require_destination(buffer: Any) -> None:
    if destination_of.dispatch(type(buffer)) is destination_of.dispatch(object):
        raise TypeError(f"buffer must be a ReplayBuffer, RolloutBuffer, ShardedReplay, Dataset or None, got {buffer!r}")


destination_of.register(Buffer, lambda buffer, shared: Destination(buffer.core, buffer.core.config, shared))
