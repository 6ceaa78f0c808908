"""The sending side: steps gather in a small local store, and leave for the shards in chunks.

    writer or extend -> ChunkSink (checks, copies, finds shared frames) -> a Chunk for each shard -> Shard.store

Each episode or segment goes whole to one shard, the next in turn. So n-step windows cross the borders of chunks, and
even a single env fills all the shards.
"""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import ray

from vecenv.arguments import env_id_list
from vecenv.buffers.batch import Batch
from vecenv.buffers.config import Config
from vecenv.buffers.intake.chunks import Chunk, ChunkSink
from vecenv.buffers.intake.destinations import ActorReceiver, Destination
from vecenv.buffers.limits import waits
from vecenv.buffers.sampling.priorities import checked_priorities
from vecenv.buffers.store.lineage import in_turn
from vecenv.integrations.ray.fleet import LOST, Fleet
from vecenv.integrations.ray.limits import SharedGate
from vecenv.integrations.ray.shard import ENV_BITS, Owner
from vecenv.system.interrupts import deferred, new_lock

IN_FLIGHT = 2  # rounds of chunks that a sender may have unanswered: one being stored, and one on its way
_LINGER_SECONDS = 1.0  # after this, a writer's next step sends its chunks although they are not full


def _require_narrow(env_ids: Sequence[int]) -> None:
    if (largest := max(env_ids, default=0)) >> ENV_BITS:
        raise ValueError(
            f"env ids must be below 2**{ENV_BITS}, got {largest}: the higher bits tell senders apart. Number the envs "
            "from 0, as numpy.unique(env_id, return_inverse=True) does"
        )


def _forget(fleet: Fleet, sender: int, pid: int) -> None:
    """A sender is gone. Without this, the shards would grow with every task that collects and every handle's copy."""
    if os.getpid() == pid and not fleet.closed:
        fleet.tell_all("forget", sender)


class Sender:
    """One source's rows that are still to leave, and where its open segments are. `config` is the whole buffer's."""

    def __init__(
        self, fleet: Fleet, gate: SharedGate | None, config: Config, chunk_size: int, compress: bool = False
    ) -> None:
        self.fleet, self.sink = fleet, ChunkSink(config, min(chunk_size, 1024), compress=compress)  # it grows
        self._gate, self._config, self._chunk_size = gate, config, chunk_size
        self._delivering = new_lock()  # not the sink's, which a fork waits for
        self._number: int | None = None
        self._turn = 0  # counts segments, to give each the next shard
        self._routes: dict[int, int] = {}  # env id -> the shard that holds its open segment
        self._sent = [0] * len(fleet.actors)  # chunks, to each shard
        self._flying: deque[list[tuple[int, Any, np.ndarray]]] = deque()  # rounds of (shard, call, rows)

    @property
    def full(self) -> int:
        return self._chunk_size * max(len(self.fleet.actors) - len(self.fleet.lost), 1)

    def admit(self, count: int) -> None:
        """Wait until the shards have caught up, and the limiter lets this many steps go."""
        self.wait(IN_FLIGHT - 1)
        if self._gate is not None:
            waits.timed(self._gate.admit, count)

    def priorities(self, given: Any, count: int) -> np.ndarray:
        return checked_priorities("priority", given, count, self._config.sampler, self._config.capacity)

    def deliver(self, batch: Batch, priority: Any) -> np.ndarray:
        """Send a batch, wait until it is stored, and return its ids: -1 where a row was lost with its shard."""
        core = self.sink.core
        with self._delivering:
            self.fleet.live()
            if (steps := core.validator.batch(batch)) is None:
                return np.empty(0, np.int64)
            _require_narrow(steps.listed)
            steps.links = steps.links and in_turn(steps.links, steps.env_ids)
            if priority is not None:
                priority = self.priorities(priority, steps.count)
            self.admit(steps.count)
            ids, end = np.full(steps.count, -1, np.int64), core.store.rows.end
            try:
                core.add(steps, priority, repeats=True)
                while left := len(self.sink):
                    self.send(min(left, self.full))
                    for own, given in self.wait(IN_FLIGHT - 1 if len(self.sink) else 0):
                        ids[own - end] = given
            except BaseException:
                # The caller has the error, so nothing of this batch may leave or be reported later.
                self._flying.clear()
                if core.store.rows.end != end:  # one that was refused whole cuts no episode
                    self._routes = {}
                raise
            finally:
                core.store.clear()
        return ids

    def send(self, count: int, version: int | None = None) -> None:
        """Send the oldest `count` rows, to be stamped with `version`."""
        rows, sender = self.sink.core.store.rows, self._enrolled()
        ids = np.arange(rows.oldest, rows.oldest + count, dtype=np.int64)
        shards, fresh, routes = self._route(rows.record.take(ids % rows.capacity))
        chunks = []
        for shard in np.unique(shards).tolist():
            here = shards == shard
            chunk = self.sink.pack(self._sent[shard] + 1, ids[here], fresh[here])
            chunk.priorities = self.sink.core.take_priorities(ids[here])
            chunks.append((shard, chunk, ids[here]))
        # In this order, a failure cannot send a row twice, or leave a route to a chunk that was not sent.
        with deferred():
            self._routes = {}
            rows.evict(rows.oldest + count)
            self._flying.append([])
            for shard, chunk, own in chunks:
                self._sent[shard] += 1
                self._flying[-1].append((shard, self.fleet.call(shard, "store", sender, chunk, version), own))
            self._routes = routes

    def wait(self, rounds: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Wait until at most this many rounds are unanswered. Returns stored rows' ids here, and in their shard."""
        self.fleet.require_open()
        stored = []
        while len(self._flying) > rounds:
            calls = self._flying[0]
            while calls:
                shard, call, own = calls[-1]
                try:
                    ids = self.fleet.answer(shard, call)
                except Exception as error:
                    if not isinstance(error, TimeoutError) or error.__cause__:  # else the next wait takes it up
                        self._unroute(shard)
                        calls.pop()
                    raise
                if ids is LOST:
                    self._unroute(shard)
                else:
                    stored.append((own, ids))
                calls.pop()
            self._flying.popleft()
        self.fleet.live()
        return stored

    def _unroute(self, shard: int) -> None:
        self._routes = {env: target for env, target in self._routes.items() if target != shard}

    def release(self) -> None:
        """Let the shards drop the observations that they keep for this sender."""
        if self._number is not None:
            self._routes = {}
            self.fleet.ask_all("release", self._number)

    def _enrolled(self) -> int:
        while self._number is None:
            for sender in self.fleet.ask("enrol", {self.fleet.live()[0]: ()}).values():
                self._number, self._turn = sender, sender // len(self.fleet.actors)
                weakref.finalize(self, _forget, self.fleet, sender, os.getpid()).atexit = False
                self.fleet.tell_all("watch", sender, Owner(ray.put(None), ray.get_runtime_context().get_node_id()))
        return self._number

    def _route(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[int, int]]:
        """Each row's shard, whether it starts a segment there, and the routes after these rows."""
        live, count = self.fleet.live(), len(records)
        routes = {env: shard for env, shard in self._routes.items() if shard in live}
        order = records["env_id"].argsort(kind="stable")
        envs, starts = np.unique(records["env_id"][order], return_index=True)
        shards, fresh = np.full(count, -1), records["first"].copy()
        shards[order[starts]] = [routes.get(env, -1) for env in envs.tolist()]
        fresh[order[starts]] |= shards[order[starts]] < 0  # its shard is lost: the episode goes on as a new segment
        turns = self._turn + np.arange(np.count_nonzero(fresh))
        shards[fresh] = np.take(live, turns % len(live))
        self._turn += len(turns)
        # Every other row follows its env's row before.
        shards[order] = shards[order][np.maximum.accumulate(np.where(shards[order] >= 0, np.arange(count), 0))]
        last = order[np.append(starts[1:], count) - 1]
        ended = (records["terminated"] | records["truncated"])[last]
        routes.update(zip(envs.tolist(), shards[last].tolist(), strict=True))
        for env in envs[ended].tolist():
            del routes[env]
        return shards, fresh, routes


class ShardedDestination(Destination):
    """Where `Actors` put their chunks. These pass through one sender, which routes the rows."""

    def __init__(self, sender: Sender, config: Config) -> None:
        sender.fleet.require_open()
        super().__init__(sender.sink.core, config, shared=False)
        self._sender = sender

    def store(self, receiver: ActorReceiver, chunk: Chunk, version: int | None) -> None:
        if chunk.priorities is not None:
            self._sender.priorities(known := chunk.priorities[~np.isnan(chunk.priorities)], len(known))
        if "version" in chunk.values:
            version = int(chunk.values["version"].min())
        self._sender.admit(len(chunk))
        receiver.add(chunk)
        self._sender.send(len(self._sender.sink), version=version)

    def flush(self) -> None:
        self._sender.wait(0)


class ShardWriter:
    """A `ReplayBuffer`'s writer, but for a `ShardedReplay`: steps reach the shards in chunks, the last on `flush()`.

    One thread drives it. If `append` raises, that step was not taken in.
    """

    def __init__(self, sender: Sender) -> None:
        self._sender, self._writer = sender, sender.sink.writer()
        self._due = 0.0

    def start(self, obs: Any, *, env_ids: Any = None, info: Any = None, mid_episode: Any = None) -> None:
        """Give the first observation of an episode or segment. An env that is in mid-episode is cut first."""
        if env_ids is not None:
            _require_narrow(env_ids := env_id_list(env_ids))
        self._writer.start(obs, env_ids=env_ids, info=info, mid_episode=mid_episode)

    def append(
        self,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        env_ids: Any = None,
        next_info: Any = None,
        extras: Any = None,
        priority: Any = None,
    ) -> None:
        """Take in one step of each env. It waits while the shards are behind. The rows have no ids yet."""
        self._sender.fleet.require_open()
        if priority is not None:
            priority = self._sender.priorities(priority, len(reward))
        if len(self._sender.sink) >= self._sender.full or time.monotonic() > self._due:
            self._send()
        self._writer.append(
            action,
            reward,
            next_obs,
            terminated,
            truncated,
            env_ids=env_ids,
            next_info=next_info,
            extras=extras,
            priority=priority,
        )

    def cut(self, env_ids: Any = None) -> None:
        """End these envs' segments (default: all) without ending an episode. No window or sequence crosses a cut."""
        self._writer.cut(env_ids)

    def flush(self) -> None:
        """Send what is left, and wait until the shards have stored every step. Open episodes go on."""
        self._send()
        self._sender.wait(0)

    def close(self) -> None:
        """Flush, cut every segment, and free the last observations that the shards keep for this writer."""
        self.flush()
        self.cut()
        self._sender.release()

    def _send(self) -> None:
        if count := len(self._sender.sink):
            self._sender.admit(count)
            self._sender.send(count)
        self._due = time.monotonic() + _LINGER_SECONDS

    def __reduce__(self) -> NoReturn:
        raise TypeError("a writer cannot leave its process; pass the ShardedReplay, and call its writer() there")

    def __del__(self) -> None:
        if (count := len(self._sender.sink)) and not self._sender.fleet.closed_here:
            warnings.warn(
                f"a ShardedReplay's writer was dropped with {count} steps unsent; call its flush() first",
                RuntimeWarning,
                stacklevel=1,
            )
