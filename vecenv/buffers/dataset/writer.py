"""Steps into entries: checked and copied by the caller, and their frames encoded by a thread."""

from __future__ import annotations

import itertools
import secrets
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from vecenv.buffers.columns.flat import Flat, joined, sliced
from vecenv.buffers.dataset.files import Header, json_blob
from vecenv.buffers.dataset.frames import CODECS, Encode
from vecenv.buffers.store.rows import MID_EPISODE, action_fields
from vecenv.buffers.store.steps import Steps, StepValidator
from vecenv.buffers.writer import NotStarted
from vecenv.data import codec
from vecenv.data.layout import object_array
from vecenv.errors import name_envs
from vecenv.system.interrupts import deferred

_QUEUED_BYTES = 16 << 20  # of frames that wait to be encoded, before the caller waits too
_CALL_BYTES, _OBJECT_BYTES = 2048, 256  # roughly, the memory of some entries' own arrays, and of an object in one

Ending = tuple[bool, bool, bytes]  # terminated, truncated, and the episode's record as JSON


@dataclass
class Entries:
    """Entries in time order. In a column that is not stored in rows, each item becomes a (blob, back)."""

    keys: np.ndarray
    times: np.ndarray
    columns: list[np.ndarray]  # for each of the header's leaves
    info: Flat
    extras: Flat

    def __getitem__(self, where: Any) -> Entries:
        columns = [column[where] for column in self.columns]
        return Entries(
            self.keys[where], self.times[where], columns, sliced(self.info, where), sliced(self.extras, where)
        )

    @property
    def nbytes(self) -> int:
        size = _CALL_BYTES + sum(column.nbytes for column in (self.keys, self.times, *self.columns))
        size += sum(len(item[0]) + _OBJECT_BYTES for c in self.columns if c.dtype.hasobject for item in c)
        for values, _ in (*self.info.values(), *self.extras.values()):
            size += sum(len(json_blob(item)[0]) for item in values.flat) if values.dtype.hasobject else values.nbytes
        return size

    @classmethod
    def join(cls, parts: Sequence[Entries]) -> Entries:
        shapes = [part.keys.shape for part in parts]
        keys, times, *columns = map(np.concatenate, zip(*((p.keys, p.times, *p.columns) for p in parts), strict=True))
        return cls(
            keys, times, columns, joined([p.info for p in parts], shapes), joined([p.extras for p in parts], shapes)
        )


@dataclass
class Delivery:
    """What one call of a writer comes to."""

    entries: Entries | None = None
    begun: dict[int, tuple[int, int]] = field(default_factory=dict)  # by key: the env id, and the episode before
    ended: dict[int, Ending] = field(default_factory=dict)
    nbytes: int = 0


class Outlet(Protocol):
    def admit(self) -> None:
        """Wait until there is room for more, or raise."""

    def put(self, delivery: Delivery) -> None:
        """From any thread. It never refuses."""

    def flush(self) -> None: ...


class DatasetWriter:
    """A buffer's `Writer`, but what `append` returns for each row is its episode's key."""

    def __init__(self, header: Header, outlet: Outlet, previous: dict[int, int] | None = None) -> None:
        config, self._header, self._outlet = header.config, header, outlet
        self.check = StepValidator(config.observations, config.actions, config.reward_shape, (), config.info_keys)
        self._codecs = {i: CODECS[name](header.leaves[i]) for i, name in enumerate(header.codecs) if name in CODECS}
        self._encoders: dict[tuple[int, int], Encode] = {}  # by column and env id
        self._thread = ThreadPoolExecutor(1, "vecenv-encoder")
        self._queued: deque[Future[None]] = deque()
        self._keys = itertools.count(secrets.randbits(62))
        self._open: dict[int, list[int]] = {}  # env id -> its episode's key, and the time of its newest entry
        self._previous = {} if previous is None else previous  # env id -> the key of its episode that ended last
        self.finished = 0  # episodes
        self._records: dict[int, bytes] = {}

    def start(self, obs: Any, *, env_ids: Any = None, info: Any = None, mid_episode: Any = None) -> None:
        check = self.check
        _, listed = check.envs(env_ids, check.count_observations("obs", obs) if env_ids is None else 0)
        if not listed:
            check.nothing("obs", obs)
            return
        columns, flat = check.columns("obs", check.observations, obs, listed), check.info("info", info, len(listed))
        midway = np.zeros(len(listed), bool) if mid_episode is None else check.flags("mid_episode", mid_episode, listed)
        self.begin(listed, columns, flat, midway)

    def begin(self, listed: Sequence[int], obs: list[np.ndarray], info: Flat, midway: np.ndarray) -> list[int]:
        """`start`, with checked values. Returns the episodes' keys."""
        blanks = [*self.check.actions.empty(len(listed)), np.zeros((len(listed), *self._header.leaves[-1].shape), "f4")]
        keys = [next(self._keys) for _ in listed]
        delivery = self._prepare(keys, [0] * len(keys), [*obs, *blanks], info, {})
        with deferred():
            self.cut([env_id for env_id in listed if env_id in self._open])
            for env_id, key, is_midway in zip(listed, keys, midway.tolist(), strict=True):
                previous = self._previous.pop(env_id, -1)
                delivery.begun[key], self._open[env_id] = (env_id, MID_EPISODE if is_midway else previous), [key, 0]
            self._send(delivery, listed)
        return keys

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
    ) -> np.ndarray:
        if priority is not None:
            raise ValueError("a dataset is drawn from uniformly, and takes no priority; to keep it, put it in extras")
        envs = self.check.envs(env_ids, self.check.count("reward", reward) if env_ids is None else 0)
        if not envs[1]:
            return self.check.nothing("next_obs", next_obs)
        return self.advance(self.check.steps(envs, action, reward, next_obs, terminated, truncated, next_info, extras))

    def advance(self, steps: Steps) -> np.ndarray:
        """`append`, with checked steps. An env may recur, up to its episode's end."""
        if idle := [env_id for env_id in steps.listed if env_id not in self._open]:
            raise NotStarted(f"append has no observation to go on from for {name_envs(idle)}: call writer.start(obs)")
        places, keys, times = {env_id: self._open[env_id].copy() for env_id in steps.listed}, [], []
        for place in map(places.__getitem__, steps.listed):
            place[1] += 1
            keys.append(place[0])
            times.append(place[1])
        values, no = steps.values, np.zeros(steps.count, bool)
        terminated, truncated = values.get("terminated", no), values.get("truncated", no)
        columns = [*steps.next_obs, *(values[name] for name in action_fields(self.check.actions)), values["reward"]]
        delivery = self._prepare(keys, times, columns, steps.next_info, steps.extras)
        with deferred():
            self._open.update(places)
            for row in () if steps.done is None else steps.done.nonzero()[0].tolist():
                env_id = steps.listed[row]
                delivery.ended[keys[row]] = bool(terminated[row]), bool(truncated[row]), self._records.pop(env_id, b"")
                self._previous[env_id] = self._open.pop(env_id)[0]
                self.finished += 1
            self._send(delivery, steps.listed)
        return np.array(keys, np.int64)

    def describe(self, env_id: int, **record: Any) -> None:
        """What is known of the episode that this env's next step ends. What only pickle could hold is kept as text."""
        self._records[int(env_id)] = json_blob({key: _plain(value) for key, value in record.items()})[0]

    def started(self) -> frozenset[int]:
        return frozenset(self._open)

    def cut(self, env_ids: Any = None) -> None:
        listed = [*self._open, *self._previous] if env_ids is None else self.check.envs(env_ids)[1]
        with deferred():
            ended = {self._open.pop(env_id)[0]: (False, False, b"") for env_id in listed if env_id in self._open}
            for env_id in listed:
                self._previous.pop(env_id, None)
                self._records.pop(env_id, None)
            if ended:
                self._send(Delivery(ended=ended), ())

    def drain(self, keep: int = 0) -> None:
        """Wait until the outlet has all but the newest `keep` deliveries. Any thread may."""
        for future in list(self._queued)[: max(len(self._queued) - keep, 0)]:
            future.exception()

    def flush(self) -> None:
        """Wait until the episodes that have ended are on disk."""
        self._settle(0)
        self._outlet.flush()

    def _settle(self, keep: int) -> None:
        self.drain(keep)
        while self._queued and self._queued[0].done():
            self._queued.popleft().result()

    def _prepare(self, keys: list[int], times: list[int], columns: list[np.ndarray], *flats: Flat) -> Delivery:
        """Copy, and wait for room. Whatever refuses the values does so here, before anything has changed."""
        self._outlet.admit()
        self._settle(_QUEUED_BYTES // (sum(column.nbytes for column in columns) + _CALL_BYTES))
        copies = [
            object_array([json_blob(item) for item in column])
            if name == "json"
            else np.array(column, leaf.dtype, order="C")
            for column, name, leaf in zip(columns, self._header.codecs, self._header.leaves, strict=True)
        ]
        info, extras = (
            {key: (np.array(values), mask.copy()) for key, (values, mask) in flat.items()} for flat in flats
        )
        entries = Entries(np.array(keys, np.int64), np.array(times, np.int64), copies, info, extras)
        rest = [column for i, column in enumerate(copies) if i not in self._codecs]
        return Delivery(entries, nbytes=Entries(entries.keys, entries.times, rest, info, extras).nbytes)

    def _send(self, delivery: Delivery, listed: Sequence[int]) -> None:
        if self._codecs:
            self._queued.append(self._thread.submit(self._encode, delivery, listed))
        else:
            self._outlet.put(delivery)

    def _encode(self, delivery: Delivery, listed: Sequence[int]) -> None:
        if (entries := delivery.entries) is not None:
            for i, frames in self._codecs.items():
                blobs = []
                for env_id, frame, time in zip(listed, entries.columns[i], entries.times.tolist(), strict=True):
                    if (i, env_id) not in self._encoders:
                        self._encoders[i, env_id] = frames.encoder()
                    blobs.append(self._encoders[i, env_id](frame, time))
                entries.columns[i] = object_array(blobs)
                delivery.nbytes += sum(len(blob) + _OBJECT_BYTES for blob, _ in blobs)
        self._outlet.put(delivery)


def _plain(value: Any) -> Any:
    if codec.is_plain(value):
        return value
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items() if codec.is_plain(key)}
    return repr(value)
