"""The sending side: steps gather in a small local store, and leave for the shards in chunks.

    writer or extend -> Outbox (checks, copies, finds shared frames) -> a Chunk for each shard -> Shard.store

Each episode or segment goes whole to one shard, the next in turn. So n-step windows cross the borders of chunks, and
even a single env fills all the shards.
"""

from __future__ import annotations

import os
import time
import warnings
import weakref
from collections import deque
from typing import Any, NoReturn

import numpy as np

from vecenv.buffers import Batch, ReplayBuffer
from vecenv.buffers.base import Buffer
from vecenv.buffers.intake import Envs, Intake
from vecenv.buffers.store import Store
from vecenv.integrations.ray_chunks import ENV_BITS, pack
from vecenv.integrations.ray_fleet import Fleet, ShardLost
from vecenv.integrations.ray_limits import SharedGate

IN_FLIGHT = 2  # rounds of chunks that a sender may have unanswered: one being stored, and one on its way
_LINGER_SECONDS = 1.0  # after this, a writer's next step sends its chunks although they are not full


class _NarrowIntake(Intake):
    """It keeps env ids out of the bits that tell senders apart."""

    def envs(self, env_ids: Any, count: int = 0) -> Envs:
        envs = super().envs(env_ids, count)
        return envs if env_ids is None else _narrow(envs)

    def repeating_envs(self, env_id: Any, count: int) -> Envs:
        return _narrow(super().repeating_envs(env_id, count))


def _narrow(envs: Envs) -> Envs:
    if (largest := max(envs[1], default=0)) >> ENV_BITS:
        raise ValueError(
            f"env ids must be below 2**{ENV_BITS}, got {largest}: the higher bits tell senders apart. Number the envs "
            "from 0, as numpy.unique(env_id, return_inverse=True) does"
        )
    return envs


def _forget(fleet: Fleet, sender: int, pid: int) -> None:
    """A sender is gone. Without this, the shards would grow with every task that collects and every handle's copy."""
    if os.getpid() == pid and not fleet.closed:
        for index in range(len(fleet.actors)):
            fleet.call(index, "forget", sender)


class Outbox(Buffer):
    """One sender's rows that are still to leave. `model` is a buffer with the shards' options."""

    def __init__(self, fleet: Fleet, model: ReplayBuffer, chunk_size: int) -> None:
        intake = _NarrowIntake(model.observation_space, model.action_space, model.info_keys)
        super().__init__(intake, Store(chunk_size, intake, model._groups, grows=True))
        self._fleet, self._model, self._chunk_size = fleet, model, chunk_size
        self._sender: int | None = None
        self._turn = 0  # counts segments, to give each the next shard
        self._routes: dict[int, int] = {}  # env id -> the shard that holds its open segment
        self._sent = [0] * len(fleet.actors)  # chunks, to each shard
        self._flying: deque[list[tuple[int, Any, np.ndarray]]] = deque()  # rounds of (shard, call, rows)
        self._priorities: np.ndarray | None = None  # of the batch that `deliver` is sending
        self._given: dict[int, np.ndarray] = {}  # its first row here -> the ids that the shards gave its rows

    @property
    def full(self) -> int:
        return self._chunk_size * max(len(self._fleet.actors) - len(self._fleet.lost), 1)

    def deliver(self, batch: Batch, priority: Any, gate: SharedGate | None) -> np.ndarray:
        """Send a batch, wait until it is stored, and return its ids: -1 where a row was lost with its shard."""
        self._gate = gate  # type: ignore[assignment]
        with self._lock:
            self._fleet.live()
            self._priorities, end = None, self._store.rows.end
            try:
                own = self.extend(batch, priority)
                ids = np.full(len(own), -1)
                self._given = {end: ids}
                while len(self):
                    self.wait(IN_FLIGHT - 1)
                    self.send(min(len(self), self.full))
                self.wait(0)
            except BaseException:
                # The caller has the error, so nothing of this batch may leave or be reported later.
                self._flying.clear()
                if self._store.rows.end != end:  # one that was refused whole cuts no episode
                    self._routes = {}
                raise
            finally:
                self._store.clear()
        return ids

    def send(self, count: int) -> None:
        """Send the oldest `count` rows."""
        rows, sender = self._store.rows, self._enrolled()
        ids = np.arange(rows.oldest, rows.oldest + count)
        shards, fresh, routes = self._route(rows.record.take(ids % rows.capacity))
        chunks = []
        for shard in np.unique(shards).tolist():
            here = shards == shard
            priority = None if self._priorities is None else self._priorities[ids[here] - rows.end]
            going_on = [env for env, target in routes.items() if target == shard]
            chunks.append((shard, pack(self._store, ids[here], fresh[here], going_on, priority), ids[here]))
        # In this order, an interrupt cannot send a row twice, or leave a route to a chunk that was not sent.
        self._routes = {}
        rows.evict(rows.oldest + count)
        self._flying.append([])
        for shard, chunk, own in chunks:
            self._sent[shard] += 1
            self._flying[-1].append((shard, self._fleet.call(shard, "store", sender, self._sent[shard], chunk), own))
        self._routes = routes

    def wait(self, rounds: int) -> None:
        """Wait until at most this many rounds are unanswered. This is what slows a sender down."""
        self._fleet.require_open()
        while len(self._flying) > rounds:
            calls = self._flying[0]
            while calls:
                shard, call, own = calls[-1]
                try:
                    ids = self._fleet.result(shard, call)
                    for first, given in self._given.items():
                        given[own - first] = ids
                except Exception as error:
                    if isinstance(error, TimeoutError) and error.__cause__ is None:
                        raise  # not the shard's own: the call stands, and the next wait takes it up
                    self._routes = {env: target for env, target in self._routes.items() if target != shard}
                    if not (isinstance(error, ShardLost) and self._fleet.explains(error)):
                        calls.pop()
                        raise
                calls.pop()
            self._flying.popleft()
        self._fleet.live()

    def release(self) -> None:
        """Let the shards drop the observations that they keep for this sender."""
        if self._sender is not None:
            self._routes = {}
            self._fleet.ask_all("forget", self._sender)

    def _enrolled(self) -> int:
        while self._sender is None:
            for sender in self._fleet.ask("enrol", {self._fleet.live()[0]: ()}).values():
                self._sender, self._turn = sender, sender // len(self._fleet.actors)
                weakref.finalize(self, _forget, self._fleet, sender, os.getpid()).atexit = False
        return self._sender

    def _route(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[int, int]]:
        """Each row's shard, whether it starts a segment there, and the routes after these rows."""
        live, count = self._fleet.live(), len(records)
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

    def _check_priorities(self, name: str, priorities: Any, count: int) -> np.ndarray:
        return self._model._check_priorities(name, priorities, count)

    def _prioritize_new(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._priorities = priorities


class ShardWriter:
    """A `ReplayBuffer`'s writer, but for a `ShardedReplay`: steps reach the shards in chunks, the last on `flush()`.

    One thread drives it. If `append` raises, that step was not taken in.
    """

    def __init__(self, outbox: Outbox, gate: SharedGate | None) -> None:
        self._outbox, self._gate = outbox, gate
        self._writer, self._rows = outbox.writer(), outbox._store.rows
        self._due = 0.0

    def start(self, obs: Any, *, env_ids: Any = None, info: Any = None, mid_episode: Any = None) -> None:
        """Give the first observation of an episode or segment. An env that is in mid-episode is cut first."""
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
    ) -> None:
        """Take in one step of each env. It waits while the shards are behind. The rows have no ids yet."""
        self._outbox._fleet.require_open()
        if len(self._rows) >= self._outbox.full or time.monotonic() > self._due:
            self._send()
        self._writer.append(
            action, reward, next_obs, terminated, truncated, env_ids=env_ids, next_info=next_info, extras=extras
        )

    def cut(self, env_ids: Any = None) -> None:
        """End these envs' segments (default: all) without ending an episode. No window or sequence crosses a cut."""
        self._writer.cut(env_ids)

    def flush(self) -> None:
        """Send what is left, and wait until the shards have stored every step. Open episodes go on."""
        self._send()
        self._outbox.wait(0)

    def close(self) -> None:
        """Flush, cut every segment, and free the last observations that the shards keep for this writer."""
        self.flush()
        self.cut()
        self._outbox.release()

    def _send(self) -> None:
        if count := len(self._rows):
            self._outbox.wait(IN_FLIGHT - 1)
            if self._gate is not None:
                self._gate.ask("add", count)
            self._outbox.send(count)
        self._due = time.monotonic() + _LINGER_SECONDS

    def __reduce__(self) -> NoReturn:
        raise TypeError("a writer cannot leave its process; pass the ShardedReplay, and call its writer() there")

    def __del__(self) -> None:
        if len(self._rows) and not self._outbox._fleet._closed:
            warnings.warn(
                f"a ShardedReplay's writer was dropped with {len(self._rows)} steps unsent; call its flush() first",
                RuntimeWarning,
                stacklevel=1,
            )
