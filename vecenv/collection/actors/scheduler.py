"""The parent's side of collecting with actors: keeping each supplied with requests, and storing their chunks.

An actor has up to two requests, so it starts the next chunk while the parent stores the last. Under `collect`, chunks
are stored in a fixed order, a block of rounds from each actor in turn; in the background, as they come.

All state is guarded by the dispatcher's turn. Only the storing of a chunk, which a limiter may hold up, is outside it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vecenv.buffers.intake.destinations import Destination, Superseded, destination_of
from vecenv.buffers.limits.feeders import current_feeder
from vecenv.buffers.store.sharing import Slots
from vecenv.collection.actors.deliveries import Delivery, Source, steps_in
from vecenv.collection.actors.jobs import ChunkJob
from vecenv.collection.actors.messages import Collect, CollectResult, Quota, Reset
from vecenv.collection.actors.versions import Versions
from vecenv.collection.actors.watch import watching
from vecenv.collection.actors.weights import WeightSet, WeightStore
from vecenv.collection.stats import Goal, Totals
from vecenv.data.packing import pack_for_worker, unpack
from vecenv.errors import RateLimited
from vecenv.runner.dispatcher import Dispatcher
from vecenv.workers.pool import Worker

_DEPTH = 2  # requests that an actor may have
_BLOCK = 256  # rounds, at the most
# Seconds of an actor's work in one chunk. In the background, new weights and calls wait for two of them.
_SECONDS, _BACKGROUND_SECONDS = 0.25, 0.04
_HELD_SECONDS = 0.1  # of storing one chunk, after which a limiter is taken to hold it


class _Flight(NamedTuple):
    job: ChunkJob
    granted: Slots
    weights: WeightSet | None  # which keeps its slot
    version: int | None  # for the rows; None for the buffer's own


@dataclass(kw_only=True)
class _Actor(Source):
    """What the parent knows of one."""

    index: int
    worker: Worker
    quota: Quota | None = None  # with how far it has got, as of its last reply; None once that is met
    told: bool = False  # of the sink
    weights: int = 0  # the number of the last set that it was sent
    held: Slots = field(default_factory=dict)  # as of its last reply
    flights: deque[_Flight] = field(default_factory=deque)


class Scheduler:
    def __init__(self, dispatcher: Dispatcher, weights: WeightStore, shared: bool, takes_weights: bool) -> None:
        self._dispatcher, self._weights, self._shared, self.takes_weights = dispatcher, weights, shared, takes_weights
        self.lacks_weights = False  # a state had some that could not be loaded
        self._actors = [_Actor(worker.ids, index=i, worker=worker) for i, worker in enumerate(dispatcher.workers)]
        self._loaded: list[Source] = []  # from a state that had steps in hand. They go in before the actors' own
        self._numbers = itertools.count(1)
        self.buffer: Any = None
        self._versions = Versions()
        self._storing_since = math.inf
        self._ordered, self._block = False, 1
        self._attach(None, None)
        self._torn = False  # a run ended in an error: what is in flight is dropped, and the episodes with it
        self._reset: Reset | None = None  # with which the next run begins
        self._restarts = 0  # reported so far
        self.seed: int | None = None  # until the first episodes
        self._unplayed: Reset | None = None  # a seeded one that no step has followed

    def goes_on(self) -> bool:
        return not (self._torn or self._reset)

    def use(self, buffer: Any, destination: Destination | None) -> None:
        """Fill this buffer from now on. No step is in hand."""
        with self._dispatcher.turns.take():
            self._drop_flights()
            self._attach(buffer, destination)
        self.run(Goal(steps=0), Totals())  # so that the actors let go of the last one's memory

    def publish(self, weights: WeightSet, new: bool = True) -> None:
        """Have every later request name these weights. Unless `new`, they keep the version of the last."""
        if new:
            self._versions.note_new_weights()
        weights.version = self._versions.current
        self._weights.newest, self.lacks_weights = weights, False

    def reset(self, reset: Reset) -> None:
        """Start new episodes now. No step is in hand."""
        self._reset = reset
        self.run(Goal(steps=0), Totals(), resets=True)

    def release(self) -> None:
        """Once the workers have ended, and cannot write to their slots any more."""
        self._attach(self.buffer, None)
        for actor in self._actors:
            actor.flights.clear()
            actor.in_hand.clear()
        self._weights.release()

    def recover(self) -> None:
        """If an interrupt has left the workers in an unknown state, mend that. The caller holds the turn."""
        if self._dispatcher.interrupted():
            self._torn = True
            self._dispatcher.settle(reset_owed=False)

    def run(self, goal: Goal, totals: Totals, resets: bool = False) -> None:
        if self.lacks_weights and goal.steps != 0 and not goal.halted():
            raise RuntimeError(
                "the weights in the state that was loaded had to be pickled, and unpickling can run any code. Call "
                "set_weights before collecting, or if you trust the state, load it with allow_pickle=True"
            )
        try:
            with self._dispatcher.turns.take():
                self._dispatcher.require_sound()
                self._repair()
            with self._watched():
                # What a limiter refused is of older episodes.
                self._finish(totals if goal.episodes is None else Totals())
                if not goal.halted():
                    self._aim(goal, resets or goal.steps != 0)
                    self._pump(goal, totals)
                    self._finish(totals)
        except RateLimited:
            if goal.episodes is not None:
                self._reset = Reset()
            raise
        except BaseException:
            self._torn = True
            raise

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        if (feeder := current_feeder()) is None or self._dispatcher.pool.in_process:
            return contextlib.nullcontext()
        return watching(self._dispatcher, feeder, lambda: time.monotonic() > self._storing_since + _HELD_SECONDS)

    # Saving and loading. The caller holds the turn.

    def has_steps_in_hand(self) -> bool:
        return not self._torn and self._unfinished()

    def rest(self) -> bool:
        """Drop what an error has left in flight, take in the rest, and say whether the episodes go on."""
        self._repair()
        while any(actor.flights for actor in self._actors):
            self._dispatcher.listen()
            self._take_replies()
        return not self._reset

    def saved(self, at_rest: bool) -> dict[str, Any]:
        sources, held = self._loaded or self._actors, None
        if at_rest and self._destination is not None and self._unfinished():
            order = {"ordered": self._ordered, "block": self._block}
            held = order | {"format": self._destination.chunk_format(), "sources": [one.saved() for one in sources]}
        links = np.concatenate([source.links() for source in sources])
        return {"seed": self.seed, "previous": links, "held": held} | self._versions.saved()

    def forget(self) -> None:
        """A load begins. Should it fail, fresh episodes follow."""
        self._torn = True
        self._repair()

    def load(self, saved: Mapping[str, Any], same_buffer: bool) -> list[str]:
        """Returns any warning. Unless `same_buffer`, no env's next row goes on from one in the buffer."""
        self.seed, self._reset, self._unplayed = saved["seed"], None, None
        links = np.full(self._dispatcher.num_envs, -1)
        if same_buffer and len(saved["previous"]):
            links = saved["previous"]
            self._versions.load(saved)
        self._link(links)
        if (held := saved.get("held")) is None:
            return []
        if self._destination is None or self._destination.chunk_format() != held["format"]:
            return [
                f"{sum(map(steps_in, held['sources']))} steps that a limiter had held back are left out: they need a "
                f"buffer with {held['format']}. Assign one before load_state_dict"
            ]
        self._ordered, self._block = held["ordered"], held["block"]
        self._loaded = [Source.loaded(source, self._destination, links) for source in held["sources"]]
        return []

    def _link(self, links: np.ndarray) -> None:
        """For the envs that an actor's first chunk says it has brought back."""
        for actor in self._actors:
            if actor.receiver is not None:
                actor.receiver.link(links[actor.ids])

    # Setting up

    def _attach(self, buffer: Any, destination: Destination | None) -> None:
        sink, self._loaded = pack_for_worker(destination and destination.plan), []
        for actor in self._actors:
            actor.receiver = destination.receiver(actor.worker.ids.start) if destination else None
            actor.told, actor.held = False, {}
        if destination is None:
            self._versions.use(None, False)
        else:
            self._versions.use(buffer, destination.config.max_staleness is not None)
        if self._weights.newest is not None:
            self._weights.newest.version = self._versions.current
        self.buffer, self._destination, self._sink, self._sink_number = buffer, destination, sink, next(self._numbers)

    def _repair(self) -> None:
        """After an error, an interrupt, or a load into the buffer: begin again with new sinks."""
        self.recover()
        if self._needs_repair():
            if self._torn:
                self._reset = self._reset or Reset()
            self._drop_flights()
            self._attach(self.buffer, None if self.buffer is None else destination_of(self.buffer, self._shared))
            self._torn = False

    def _drop_flights(self) -> None:
        """The actors are idle afterwards, so their slots may be freed."""
        self.recover()
        self._dispatcher.settle(reset_owed=False)
        for actor in self._actors:
            actor.flights.clear()
            actor.in_hand.clear()

    def _aim(self, goal: Goal, begins: bool = True) -> None:
        """Unless it `begins`, the envs are left alone, and a reset that is due stays so."""
        count = self._dispatcher.num_envs
        rounds = math.inf if goal.steps is None else -(-goal.steps // count)
        self._ordered = goal.steps is not None or goal.episodes is not None
        self._block = block = self._chunk_rounds()
        seconds, reset = _SECONDS if self._ordered else _BACKGROUND_SECONDS, self._take_reset() if begins else None
        quota = Quota(next(self._numbers), rounds, block, seconds, reset)
        if rounds:
            self._versions.note_acting()
            self._unplayed = None
        shares = None if goal.episodes is None else goal.shares(count)
        for actor in self._actors:
            owed = None if shares is None else shares[actor.worker.rows]
            actor.quota, actor.stored = quota._replace(owed=owed), 0

    def _take_reset(self) -> Reset | None:
        """With a seed whose episodes a loaded buffer has not had. That buffer may have come after the last reset."""
        count, seeds = self._dispatcher.num_envs, getattr(self.buffer, "seeds", None)
        reset = self._reset or self._unplayed or Reset()
        due = self._reset is not None or self.seed is not None
        if (asked := self.seed if reset.seed is None else reset.seed) is not None:
            seed = asked if seeds is None else seeds.unseen(asked, count)
            if seeds is not None:
                seeds.note(seed, count)
            due |= seed != asked
            if due and seed != self.seed:
                self._dispatcher.restarts.note_seeds({i: seed + i for i in range(count)})
            reset = Reset(seed, reset.options, reseeds=reset.seed is None and seed != asked)
        self._reset, self.seed, self._unplayed = None, None, None if asked is None else reset._replace(reseeds=False)
        return reset if due else None

    def _chunk_rounds(self) -> int:
        if self._destination is None:
            return _BLOCK
        rows = self._destination.chunk_rows(len(self._actors), repeatable=self._ordered)
        return max(1, min(rows // len(self._actors[0].worker.ids), _BLOCK))

    # Running

    def _pump(self, goal: Goal, totals: Totals) -> None:
        """Every actor hears of its quota, and so of any reset in it, however soon the goal is halted."""
        while any(actor.quota for actor in self._actors):
            with self._dispatcher.turns.take():
                if self._needs_repair():  # by what another thread did meanwhile
                    self._repair()
                    self._aim(goal, goal.steps != 0)
                for actor in self._actors:
                    while self._wants_request(actor):
                        self._request(actor)
            self._store_or_wait(totals)
            if goal.halted():
                return

    def _finish(self, totals: Totals) -> None:
        while self._unfinished():
            if self._needs_repair():
                with self._dispatcher.turns.take():
                    self._repair()
            else:
                self._store_or_wait(totals, ending=True)
        if self._loaded:
            self._link(np.concatenate([source.links() for source in self._loaded]))
            self._loaded = []
        if self._destination is not None:
            self._destination.flush()

    def _unfinished(self) -> bool:
        return any(actor.flights for actor in self._actors) or any(one.in_hand for one in self._loaded or self._actors)

    def _needs_repair(self) -> bool:
        superseded = self._destination is not None and self._destination.superseded()
        return self._torn or superseded or self._dispatcher.interrupted()

    def _wants_request(self, actor: _Actor) -> bool:
        quota, flying = actor.quota, len(actor.flights)
        if quota is None or flying >= _DEPTH or (flying and not actor.told):
            return False
        if not self._ordered:
            return flying + len(actor.in_hand) < _DEPTH
        if flying and not quota.done and quota.rounds <= quota.block:
            return False  # one request will probably do
        turn = min(other.stored for other in self._actors if other.quota or other.in_hand) // quota.block
        return quota.done // quota.block <= turn + 1

    def _request(self, actor: _Actor) -> None:
        quota, weights, granted = actor.quota, self._weights.newest, {}
        if quota is None:
            return
        if not self._ordered:
            quota = quota._replace(block=self._chunk_rounds())
        if actor.receiver is not None:
            rounds = int(min((len(actor.flights) + 1) * quota.block, quota.rounds - quota.done))
            in_hand = [actor.held, *(flight.granted for flight in actor.flights)]
            granted = actor.receiver.grant(rounds, len(actor.worker.ids), in_hand)
        shipped = weights.shipped(known=actor.told and actor.weights == weights.number) if weights else None
        request = Collect(actor.index, quota, self._sink_number, None if actor.told else self._sink, shipped, granted)
        self._dispatcher.submit(job := ChunkJob(self._dispatcher, actor.worker, request))
        version = weights.version if weights else self._versions.current if self.takes_weights else None
        actor.flights.append(_Flight(job, granted, weights, version))
        actor.told, actor.weights = True, weights.number if weights else 0

    def _store_or_wait(self, totals: Totals, ending: bool = False) -> None:
        try:
            with self._dispatcher.turns.take():
                self._take_replies()
                if (actor := self._next_to_store(ending)) is None and not self._needs_repair():
                    self._dispatcher.listen()
                    self._take_replies()
                    actor = self._next_to_store(ending)
                self._count_restarts(totals)
                delivery = actor and actor.in_hand[0]
        except Exception:
            self._salvage(totals)
            raise
        if actor is not None and delivery:
            self._store(actor, delivery, totals)

    def _count_restarts(self, totals: Totals) -> None:
        restarts = self._dispatcher.restarts.count
        totals.restarts, self._restarts = totals.restarts + restarts - self._restarts, restarts

    def _take_replies(self) -> None:
        for actor in self._actors:
            while actor.flights and not actor.flights[0].job.waiting:
                flight = actor.flights.popleft()
                result = unpack(flight.job.packed) if flight.job.packed else CollectResult({}, untold=True)
                actor.in_hand.append(Delivery(result, flight.version))
                actor.held, actor.told = result.held, actor.told and not result.untold
                if actor.quota and not result.untold:
                    rest = actor.quota._replace(done=result.done, owed=result.owed)
                    actor.quota = None if result.finished else rest

    def _next_to_store(self, ending: bool) -> Source | None:
        due = [source for source in self._loaded or self._actors if source.in_hand]
        if not self._ordered:
            return min(due, key=lambda source: source.stored, default=None)
        due += [actor for actor in self._actors if actor.flights or (actor.quota and not ending)]
        source = min(due, key=lambda source: (source.stored // self._block, source.ids.start), default=None)
        return source if source is not None and source.in_hand else None

    def _store(self, source: Source, delivery: Delivery, totals: Totals) -> None:
        result, version = delivery
        receiver, chunk, destination, stored = source.receiver, result.chunk, self._destination, True
        try:
            if receiver is not None and chunk is not None and destination is not None:
                stored, self._storing_since = False, time.monotonic()
                destination.store(receiver, chunk, version)
        except Superseded:
            pass  # the next repair drops it
        finally:
            self._storing_since = math.inf
            # A failing `on_evict` raises after the rows have gone in.
            if stored or (receiver is not None and chunk is not None and receiver.has(chunk)):
                source.in_hand.popleft()
                source.stored = max(source.stored, result.done)
                if receiver is not None:
                    receiver.settle(result.held)
                if result.stats is not None:
                    totals.add(result.stats)

    def _salvage(self, totals: Totals) -> None:
        """An actor has failed. The steps that have come are good."""
        if (feeder := current_feeder()) is not None:
            feeder.stop()  # or a limiter would hold back the failure along with them
        with contextlib.suppress(Exception):
            self._take_replies()
            for actor in self._actors:
                for delivery in list(actor.in_hand):
                    self._store(actor, delivery, totals)
            if self._destination is not None:
                self._destination.flush()
