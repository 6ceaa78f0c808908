"""The handle: what users call, in whichever process holds a copy of it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import operator
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer, number
from vecenv.buffers import Batch, Prioritized, ReplayBuffer
from vecenv.buffers.batch import require_own
from vecenv.buffers.checkpoint.state import pickle_notice
from vecenv.buffers.columns.flat import flatten_for, sliced
from vecenv.buffers.columns.values import id_array
from vecenv.buffers.config import Config, OnEvict, Path
from vecenv.buffers.intake.destinations import destination_of
from vecenv.buffers.limits.feeders import Feeders
from vecenv.buffers.reader import Read, Replay
from vecenv.buffers.sampling.hindsight import Outcomes
from vecenv.buffers.sampling.priorities import Annealing, checked_priorities
from vecenv.buffers.stats import ShardedStats, summed
from vecenv.data.codec import fill_bounds
from vecenv.errors import NotEnoughData, ShardLost
from vecenv.integrations.ray import archive, draws
from vecenv.integrations.ray.fleet import Fleet
from vecenv.integrations.ray.limits import SharedGate
from vecenv.integrations.ray.senders import Sender, ShardedDestination, ShardWriter
from vecenv.system.interrupts import new_lock

_CHUNK_BYTES, _CHUNK_STEPS = 2 << 20, 1024  # a default chunk is full at whichever comes first

ActorOptions = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class _SharedSeeds(NamedTuple):
    """The shards' own record of the seeds that have filled them, so that every copy of the handle has the same."""

    fleet: Fleet

    def unseen(self, seed: int, count: int) -> int:
        return int(max(self.fleet.run_all(lambda buffer: buffer.seeds.unseen(seed, count)).values()))

    def note(self, seed: int, count: int) -> None:
        self.fleet.run_all(lambda buffer: buffer.seeds.note(seed, count))


class ShardedReplay(Replay):
    """A `ReplayBuffer` in each of `num_shards` Ray actors, used as one. Pass this handle to any task or actor.

    `capacity` is that of all the shards together, and `options` are `ReplayBuffer`'s. Row `id` is in shard
    `id % num_shards`. Draws have the chances and weights of one buffer of all the rows, and come grouped by shard.
    The shards last until `close()`, or until the process that made them ends.

    - `actor_options`: Ray's, for every shard or as a list. By default shards reserve no CPU and spread over the nodes.
    - `chunk_size`: about how many steps a sender gathers for each shard before it sends them.
    - `timeout`: seconds to wait for a shard to start or answer, or None for no limit.

    Notes:
    - `chunk_size` is by default 1024 steps or 2 MiB. Each frame travels once, uncompressed. A writer sends when its
      chunks are full or a second has passed, and waits once two rounds are unanswered. After a `TimeoutError` it has
      lost nothing. A chunk that a shard refuses raises at the next wait, and its episodes go on as new segments.
    - `writer().append` returns no ids, and the writer's `close()` flushes it and frees what the shards keep for it.
      The handle also has `num_shards`, `capacity`, `limiter` and `nbytes`.
    - One `limiter` serves the whole. An add batch is a round of chunks, which an explicit `tolerance` must allow for. A
      draw waits for steps on their way; those that have not come 10 s after the last add count as lost.
    - A draw takes two round trips, or four with a limiter. Timesteps and `padding="none"` pass over every shard's rows.
      New rows get the largest priority of any shard, as of the last draw or update.
    - A background's failure is raised by the copy of the handle that it fills. Ray tasks report their own.
    - After a shard's loss, reads and `save` cover the rest, `get` of its ids raises `ShardLost`, and its episodes go on
      elsewhere, as segments. One that was only out of reach is used again when it answers, and first applies the
      `version` and `clear` that it missed.
    """

    def __init__(
        self,
        num_shards: int,
        capacity: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        actor_options: ActorOptions = None,
        chunk_size: int | None = None,
        timeout: float | None = 60,
        **options: Any,
    ) -> None:
        options |= {"capacity": capacity, "observation_space": observation_space, "action_space": action_space}
        self._configure(num_shards, options, chunk_size)
        with self._starting(actor_options, timeout, {}) as fleet:
            each = enumerate(self._shard_configs(options.get("on_evict")))
            for index, call in [(index, fleet.call(index, "create", own, 0)) for index, own in each]:
                fleet.result(index, call)

    def _configure(self, num_shards: int, options: dict[str, Any], chunk_size: int | None) -> None:
        """Check everything before an actor is started."""
        self._num_shards = count = integer("num_shards", num_shards)
        integer("capacity", options["capacity"], count)
        config = Config(**options)
        self._options = dataclasses.replace(config, on_evict=None)  # it travels with every copy of the handle
        default = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // max(config.step_bytes, 1)))
        self._chunk_size = default if chunk_size is None else integer("chunk_size", chunk_size)
        self._annealing = None if config.sampler is None else Annealing(config.sampler)
        self._begin()

    def _shard_configs(self, on_evict: OnEvict) -> Iterator[Config]:
        count = self._num_shards
        for index, seed in enumerate(np.random.default_rng(self._config.seed).integers(2**63, size=count).tolist()):
            capacity = len(range(index, self.capacity, count))
            yield dataclasses.replace(self._config, capacity=capacity, seed=seed, on_evict=on_evict, limiter=None)

    def _begin(self) -> None:
        """What each copy of the handle has of its own."""
        self._sender: Sender | None = None
        self._lock = new_lock()
        self._lost_updates = 0
        self.feeders = Feeders()  # this and `seeds` are for vecenv's own modules

    @contextlib.contextmanager
    def _starting(self, actor_options: ActorOptions, timeout: float | None, counts: dict[str, int]) -> Iterator[Fleet]:
        timeout = None if timeout is None else number("timeout", timeout, 0, threading.TIMEOUT_MAX, above=True)
        self._gate: SharedGate | None = None
        self._fleet = Fleet.start(self._num_shards, actor_options, timeout)
        try:
            self._gate = None if self._config.limiter is None else SharedGate(self._config.limiter, counts)
            yield self._fleet
        except BaseException:
            self.close()
            raise

    num_shards = property(lambda self: self._num_shards)
    capacity = property(lambda self: self._config.capacity)
    _config = property(lambda self: self._options)
    limiter = property(lambda self: self._config.limiter)
    nbytes = property(lambda self: self.stats().nbytes)
    seeds = property(lambda self: _SharedSeeds(self._fleet))

    @property
    def sampler(self) -> Prioritized | None:
        """Its `beta`, and the annealing of it, belong to this copy of the handle."""
        return self._config.sampler

    @property
    def version(self) -> int:
        """The learner's version, which it sets. Rows are stamped with it as they reach their shard."""
        return int(max(self._fleet.run_all(operator.attrgetter("version")).values()))

    @version.setter
    def version(self, value: int) -> None:
        self._fleet.change_all(setattr, "version", integer("version", value, 0, 2**62))

    def __len__(self) -> int:
        return sum(self._fleet.run_all(len).values())

    def __repr__(self) -> str:
        return f"<ShardedReplay of {self._num_shards} shards, capacity {self._config.capacity}>"

    def writer(self) -> ShardWriter:
        """A new sender, with streams and env ids of its own. This is what a `Collector` uses."""
        self._fleet.require_open()
        return ShardWriter(self._new_sender())

    def extend(self, batch: Batch, priority: Any = None) -> np.ndarray:
        """Store one-step transitions in time order, and return their ids: -1 for a row whose shard was lost meanwhile.

        Each copy of the handle is one sender, whose episodes go on from one call to the next.
        """
        with self._lock:
            if self._sender is None:
                self._sender = self._new_sender()
        return self._sender.deliver(batch, priority)

    def sample_episodes(self, count: int, **options: Any) -> NoReturn:  # type: ignore[override]
        """Not offered: `get` some of `episodes()`."""
        raise TypeError("a ShardedReplay draws no whole episodes; choose among episodes(), and get those ids")

    def episodes(self) -> list[np.ndarray]:
        """The ids of each whole episode, by their first. Within a shard, that is oldest first."""
        answers = self._fleet.ask_all("episodes").values()
        episodes = [
            part for ids, lengths in answers for part in np.split(ids.copy(), np.cumsum(lengths, dtype=np.int64))[:-1]
        ]
        return sorted(episodes, key=lambda ids: ids.item(0))

    def update_extras(self, ids: Any, extras: dict[Any, Any]) -> None:
        """As a `ReplayBuffer`'s. Rows of a lost shard are skipped too."""
        ids, flat = flatten_for("extras", extras, ids)
        require_own(ids, self._origins)
        if len(ids) and ids.min() < -1:
            raise IndexError(f"id {ids.min()} was never given to a row")
        own = {index: (ids >= 0) & (ids % self._num_shards == index) for index in self._fleet.live()}
        self._fleet.ask("update_extras", {index: (ids[rows], sliced(flat, rows)) for index, rows in own.items()})

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set rows' priorities. Ids that have left, or whose shard is lost, are skipped and counted."""
        require_own(ids := id_array(ids), self._origins)
        values = checked_priorities("priorities", priorities, len(ids), self.sampler, self.capacity)
        if len(ids) and ids.min() < 0:
            raise IndexError(f"id {ids.min()} was never given to a row; leave out those for which extend returned -1")
        shards = ids % self._num_shards
        largest = self._fleet.ask("update", {i: (ids[shards == i], values[shards == i]) for i in self._fleet.live()})
        draws.level(self._fleet, largest)
        if len(largest) < self._num_shards:
            self._lost_updates += int(np.count_nonzero(~np.isin(shards, list(largest))))

    def ids(self) -> np.ndarray:
        """The ids of all stored rows, ascending. Within a shard, that is oldest first."""
        return np.sort(np.concatenate(list(self._fleet.ask_all("ids").values())))

    def refund(self, batch: Any, length: int) -> None:
        if self._gate is not None and not self._fleet.closed:
            self._gate.ask("refund", "sample", len(batch) * length)

    def stats(self) -> ShardedStats:
        """`ReplayBuffer`'s figures over the shards that are left, with `shards`, `lost` and `lost_updates`."""
        shards = self._fleet.run_all(ReplayBuffer.stats)
        beta = None if self._annealing is None else self._annealing.beta()
        return summed(shards, beta=beta, lost=dict(self._fleet.lost), lost_updates=self._lost_updates)

    def map_shards(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[int, Any]:
        """Run `function(buffer, *args, **kwargs)` on each shard's `ReplayBuffer`, where it is, with no time limit.

        The results, by shard, are the caller's own. A lost shard has none. The function sees the shard's own ids.
        """
        if not callable(function):
            raise TypeError(f"function must take a shard's ReplayBuffer, such as len, got {function!r}")
        return copy.deepcopy(self._fleet.ask_all("run", function, args, kwargs, patient=True))

    def clear(self) -> None:
        """Evict every row. Ids go on counting, open episodes go on, and a limiter starts afresh."""
        self._fleet.change_all(ReplayBuffer.clear, patient=True)
        if self._gate is not None:
            self._gate.ask("reset", {})

    def save(self, path: Path) -> None:
        """Write one file on this machine, atomically. Senders may go on meanwhile; a lost shard is left out.

        Notes:
        - Each node needs temporary space for its shards' rows, in `directory` if that is set. Each shard is saved as of
          a moment of its own. Of two saves that overlap, one or both may raise a `RuntimeError` and write nothing.
        - `load` keeps the number of shards. One that was lost starts empty, with a warning, and gives out its ids
          again.
        """
        state = {
            "version": self.version,
            "annealing": None if self._annealing is None else self._annealing.state(),
            "limiter": {} if self._gate is None else self._gate.ask("counts"),
        }
        if pickled := archive.write(os.fsdecode(path), self._fleet, self._config, state):
            warnings.warn(pickle_notice(os.fsdecode(path), pickled), stacklevel=2)

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        capacity: int | None = None,
        directory: Path | None = None,
        on_evict: OnEvict = None,
        allow_pickle: bool = False,
        actor_options: ActorOptions = None,
        chunk_size: int | None = None,
        timeout: float | None = 60,
    ) -> ShardedReplay:
        """The buffer that was saved, in new actors, with every segment cut. It draws the same batches."""
        self = cls.__new__(cls)
        with contextlib.ExitStack() as files:
            saved = archive.Archive(os.fsdecode(path), files, allow_pickle)
            options = saved.options | {"directory": directory, "on_evict": on_evict}
            if capacity is not None:
                options["capacity"] = capacity
            self._configure(len(saved.sizes), options, chunk_size)
            with saved.explaining():
                state = saved.state
                if self._annealing is not None:
                    self._annealing.restore(**state["annealing"])
                counts = {name: integer(name, count, 0) for name, count in state["limiter"].items()}
                version = integer("version", state["version"], 0, 2**62)
            with self._starting(actor_options, timeout, counts) as fleet:
                calls = []
                for index, own in enumerate(self._shard_configs(on_evict)):
                    if saved.sizes[index] is None:
                        warnings.warn(ShardLost(f"shard {index} was lost before the save, and starts empty"), None, 2)
                        calls.append((index, fleet.call(index, "create", own, saved.senders)))
                        calls.append((index, fleet.call(index, "run", setattr, ("version", version), {})))
                    else:
                        calls.append((index, saved.restore(fleet, index, own)))
                for index, call in calls:
                    fleet.result(index, call, patient=True)
                fill_bounds(self._config)
        return self

    def close(self) -> None:
        """End the shards, for every copy of the handle, and drop their rows. Ray is left running."""
        if self._gate is not None and not self._fleet.closed:
            self._gate.close()
        self._fleet.close()

    def __enter__(self) -> ShardedReplay:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_sender", "_lock", "feeders")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin()

    def _new_sender(self, compress: bool = False) -> Sender:
        return Sender(self._fleet, self._gate, self._config, self._chunk_size, compress)

    def _destination(self, shared: bool) -> ShardedDestination:
        return ShardedDestination(self._new_sender(self._config.compress), self._config)

    def _get(self, ids: np.ndarray, read: Read) -> Batch:
        shards, fleet = ids % self._num_shards, self._fleet
        live = fleet.live()
        wanted = np.unique(shards).tolist() or live[:1]
        calls = [(index, fleet.call(index, "get", ids[shards == index], read)) for index in wanted]
        batch = Batch.concatenate(fleet.result(index, call) for index, call in calls)
        return batch[shards.argsort(kind="stable").argsort()]

    def _longest_run(self) -> int:
        return -(-self._config.capacity // self._num_shards)

    def _require_possible(self, read: Read) -> None:
        if read.within is not None:
            raise TypeError(
                f"sample_range={read.within!r} has no meaning for a ShardedReplay: ids are in order only within a "
                "shard. To draw recent rows, use max_staleness"
            )
        if read.cross:
            raise TypeError(
                "cross_episodes=True has no meaning for a ShardedReplay: an env's next episode is in another shard. "
                "Use sample_timesteps"
            )
        super()._require_possible(read)

    def _can_draw(self, read: Read) -> bool:
        if self._fleet.closed:
            return False
        if self._gate is None or self._gate.ask("can_sample", read.steps):
            if self._survey(read)[0]:
                return True
            if self._gate is not None:
                self._gate.ask("starve", 0)
        self.feeders.require_fed()
        return False

    def _draw(self, read: Read) -> tuple[Any, Outcomes | None]:
        self._fleet.require_open()
        if self._gate is None:
            return self._draw_now(read)
        with self._gate.sampling(read.steps, self.feeders) as worth_waiting:
            while True:
                enough, received = self._survey(read)
                if enough or not worth_waiting(received):
                    return self._draw_now(read)
                time.sleep(0.005)

    def _draw_now(self, read: Read) -> tuple[Any, Outcomes | None]:
        try:
            drawn = draws.draw(self._fleet, self.sampler is not None, read)
        except NotEnoughData:
            self.feeders.require_fed()
            raise
        if self._annealing is not None:
            drawn.batch.weight = self._annealing.weigh(drawn.masses, drawn.lowest)
        return drawn.batch, drawn.outcomes

    def _survey(self, read: Read) -> tuple[bool, int]:
        """Whether the shards have the rows for a draw, and how many steps have reached them."""
        surveys = self._fleet.ask_all("survey", read.count, read.window).values()
        # The limiter has seen `min_size` steps go by, but one shard alone may have got them, and evicted some.
        needed = 1 if self.limiter is None else min(self.limiter.min_size, self.capacity // self._num_shards)
        room, stored = sum(each.room for each in surveys), sum(each.stored for each in surveys)
        return room >= read.count and stored >= needed, sum(each.received for each in surveys)


destination_of.register(ShardedReplay, ShardedReplay._destination)  # noqa: SLF001
