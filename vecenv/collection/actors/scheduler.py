"""The parent's side of collecting with actors: keeping each supplied with requests.

An actor has up to two, so it starts the next chunk while the parent stores the last. All state is guarded by the
dispatcher's turn. Only the storing of a chunk, which a limiter may hold up, is outside it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vecenv.buffers.limits.feeders import current_feeder
from vecenv.buffers.store.sharing import Slots
from vecenv.collection.actors.deliveries import Deliveries, Delivery, Source
from vecenv.collection.actors.jobs import Dealer, Feed
from vecenv.collection.actors.messages import Collect, CollectResult, Quota, Reset
from vecenv.collection.actors.requests import ChunkJob, watching
from vecenv.collection.actors.weights import WeightSet, WeightStore
from vecenv.collection.driver import claim_seeds
from vecenv.collection.stats import Goal, Totals
from vecenv.data.packing import pack_for_worker, unpack
from vecenv.errors import RateLimited
from vecenv.runner.dispatcher import Dispatcher

_DEPTH = 2  # requests that an actor may have
_BLOCK = 256  # rounds, at the most
# Seconds of an actor's work in one chunk. In the background, new weights and calls wait for two of them.
_SECONDS, _BACKGROUND_SECONDS = 0.25, 0.04


class _Flight(NamedTuple):
    job: ChunkJob
    granted: Slots
    weights: WeightSet | None  # which keeps its slot
    version: int | None  # for the rows; None for the buffer's own


@dataclass
class _Actor(Source):
    """What the parent knows of one."""

    quota: Quota | None = None  # with how far it has got, as of its last reply; None once that is met
    told: bool = False  # of the sink
    weights: int = 0  # the number of the last set that it was sent
    held: Slots = field(default_factory=dict)  # as of its last reply
    lingers: bool = False  # likewise
    flights: deque[_Flight] = field(default_factory=deque)


class Scheduler:
    def __init__(
        self, dispatcher: Dispatcher, weights: WeightStore, shared: bool, first_ready: bool, seed: int | None
    ) -> None:
        self._dispatcher, self._weights, self._numbers = dispatcher, weights, itertools.count(1)
        self._actors = [_Actor(worker.ids) for worker in dispatcher.workers]
        self.deliveries = Deliveries(self._actors, shared)
        self.buffer: Any = None
        self._first_ready = first_ready  # then no order of rows is repeatable
        self._dealer: Dealer | None = None  # while jobs are under way
        self._torn = False  # a run ended in an error: what is in flight is dropped, and the episodes with it
        self._restarts = 0  # reported so far
        self.seed = seed  # until the first episodes
        self._reset: Reset | None = None  # with which the next run begins
        self._unplayed: Reset | None = None  # a seeded one that no step has followed

    def goes_on(self) -> bool:
        return not (self._torn or self._reset)

    def has_steps_in_hand(self) -> bool:
        return not self._torn and self._unfinished()

    def use(self, buffer: Any) -> None:
        """Fill this buffer from now on. No step is in hand."""
        with self._dispatcher.turns.take():
            self._attach(buffer)
        self.run(Goal(steps=0), Totals())  # so that the actors let go of the last one's memory

    def reset(self, reset: Reset) -> None:
        """Start new episodes now. No step is in hand."""
        self._reset = reset
        self.run(Goal(steps=0), Totals(), resets=True)

    def release(self) -> None:
        """Once the workers have ended, and cannot write to their slots any more."""
        for actor in self._actors:
            actor.flights.clear()
            actor.lingers = False
        self.deliveries.attach(None)
        self._weights.release()

    def run(self, goal: Goal, totals: Totals, resets: bool = False) -> None:
        if goal.steps != 0 and not goal.halted():
            self._weights.require_present()
        try:
            with self._dispatcher.turns.take():
                self._dispatcher.require_sound()
                self._repair()
            with watching(self._dispatcher, self.deliveries.held_back):
                if self._dealer is None:
                    self._finish(goal.older or totals)
                if goal.jobs is not None:
                    self._play(goal, totals)
                elif not goal.halted():
                    self._aim(goal, resets or goal.steps != 0)
                    self._pump(goal, totals)
                    self._finish(totals)
        except RateLimited:
            if goal.episodes is not None:
                self._reset = Reset()
            raise
        except BaseException as error:
            self._torn = True
            if self._dealer is not None and isinstance(error, Exception):
                self._dealer.name_in(error)
            raise

    def end_jobs(self) -> None:
        """What is in flight is dropped, and its jobs are given back."""
        with self._dispatcher.turns.take():
            self._give_back()
            self._dealer, self._torn = None, True
        if not (self._dispatcher.closed or self._dispatcher.unsound()):
            self.run(Goal(steps=0), Totals())  # so that the actors let go of theirs

    # The caller of these holds the turn

    def recover(self) -> None:
        """If an interrupt has left the workers in an unknown state, mend that."""
        if self._dispatcher.interrupted():
            self._torn = True
            self._dispatcher.settle(reset_owed=False)

    def rest(self) -> bool:
        """Drop what an error has left in flight, take in the rest, and say whether the episodes go on."""
        self._repair()
        while self._land():
            self._dispatcher.listen()
            self._take_replies()
        return not self._reset

    def forget(self) -> None:
        """A load begins. Should it fail, fresh episodes follow."""
        self._torn = True
        self._repair()

    def load(self, saved: Mapping[str, Any], same_buffer: bool) -> list[str]:
        self.seed, self._reset, self._unplayed = saved["seed"], None, None
        return self.deliveries.load(saved, same_buffer)

    def _needs_repair(self) -> bool:
        return self._torn or self.deliveries.superseded() or self._dispatcher.interrupted()

    def _repair(self) -> None:
        """After an error, an interrupt, or a load into the buffer: begin again with new sinks."""
        self.recover()
        if self._needs_repair():
            if self._torn:
                self._reset = self._reset or Reset()
            self._attach(self.buffer)
            self._torn = False

    def _attach(self, buffer: Any) -> None:
        self.recover()
        self._dispatcher.settle(reset_owed=False)
        self._give_back()
        self.deliveries.attach(buffer)
        for actor in self._actors:
            actor.flights.clear()
            actor.told, actor.held, actor.lingers, actor.quota = False, {}, False, None
        self._weights.stamp(self.deliveries.versions.current)
        self.buffer = buffer

    def _give_back(self) -> None:
        if self._dealer is not None:
            unstored = [one.result.stats for actor in self._actors for one in actor.in_hand if one.result.stats]
            self._dealer.give_back(index for stats in unstored for index in stats.finished.job_indexes())
            for actor in self._actors:
                actor.in_hand.clear()

    # Setting the quotas

    def _aim(self, goal: Goal, begins: bool) -> None:
        """Unless it `begins`, the envs are left alone, and a reset that is due stays so."""
        count, jobs = self._dispatcher.num_envs, goal.jobs and pack_for_worker(Feed(goal.jobs.keep, goal.jobs.observer))
        unordered = self._first_ready or getattr(self.deliveries.destination, "urgent", False)
        ordered = (goal.steps is not None or goal.episodes is not None) and not unordered
        rounds, block = math.inf if goal.steps is None else -(-goal.steps // count), self._chunk_rounds(ordered)
        seconds, reset = _SECONDS if ordered else _BACKGROUND_SECONDS, self._take_reset() if begins else None
        quota = Quota(next(self._numbers), rounds, block, seconds, reset, jobs)
        self.deliveries.block = block if ordered else None
        if rounds:
            self.deliveries.versions.note_acting()
            self._unplayed = None
        shares = None if goal.episodes is None else goal.shares(count)
        for actor in self._actors:
            actor.quota, actor.stored = quota._replace(owed=None if shares is None else shares[actor.ids]), 0

    def _take_reset(self) -> Reset | None:
        """With a seed whose episodes a loaded buffer has not had. That buffer may have come after the last reset."""
        count = self._dispatcher.num_envs
        reset = self._reset or self._unplayed or Reset()
        due = self._reset is not None or self.seed is not None
        if (asked := self.seed if reset.seed is None else reset.seed) is not None:
            seed = claim_seeds(self.buffer, asked, count)
            due |= seed != asked
            if due and seed != self.seed:
                self._dispatcher.restarts.note_seeds({i: seed + i for i in range(count)})
            reset = Reset(seed, reset.options, reseeds=reset.seed is None and seed != asked)
        self._reset, self.seed, self._unplayed = None, None, None if asked is None else reset._replace(reseeds=False)
        return reset if due else None

    def _chunk_rounds(self, repeatable: bool) -> int:
        if (destination := self.deliveries.destination) is None:
            return _BLOCK
        rows: int = destination.chunk_rows(len(self._actors), repeatable)
        return max(1, min(rows // len(self._actors[0].ids), _BLOCK))

    # Running

    def _pump(self, goal: Goal, totals: Totals) -> None:
        """Every actor hears of its quota, and so of any reset in it, however soon the goal is halted."""
        while any(actor.quota for actor in self._actors):
            with self._dispatcher.turns.take():
                if self._needs_repair():  # by what another thread did meanwhile
                    self._repair()
                    self._aim(goal, goal.steps != 0)
                self._supply()
            self._store_or_wait(totals)
            if goal.halted():
                return

    def _play(self, goal: Goal, totals: Totals) -> None:
        """Until a job has finished, or none is left. The next is read only once the caller has had the last."""
        if (dealer := self._dealer) is None:
            slices, pack = [actor.ids for actor in self._actors], self._dispatcher.pool.pack
            dealer = self._dealer = Dealer(goal.jobs, slices, pack)
        while not totals.episodes:
            with self._dispatcher.turns.take():
                self._repair()
                if not all(actor.quota for actor in self._actors):
                    self._aim(goal, begins=False)
                if not self.deliveries.due():
                    dealer.deal()
                self._supply()
            if not (dealer.playing or self._unfinished()):
                self.deliveries.flush(totals)
                return
            self._store_or_wait(totals)

    def _finish(self, totals: Totals) -> None:
        while self._unfinished():
            with self._dispatcher.turns.take():
                self._repair()
                self._land()
            if self._unfinished():
                self._store_or_wait(totals, ending=True)
        self.deliveries.flush(totals)

    def _unfinished(self) -> bool:
        return any(actor.flights or actor.lingers for actor in self._actors) or bool(self.deliveries.due())

    def _land(self) -> bool:
        """Ask for the steps that the actors have left in flight. Says whether any answer is awaited."""
        for index, actor in enumerate(self._actors):
            if actor.lingers and not actor.flights:
                self._request(index, actor, Quota(next(self._numbers), 0, 1, _SECONDS))
        return any(actor.flights for actor in self._actors)

    def _supply(self) -> None:
        for index, actor in enumerate(self._actors):
            while actor.quota and self._wants_request(actor, actor.quota):
                self._request(index, actor, actor.quota)

    def _wants_request(self, actor: _Actor, quota: Quota) -> bool:
        flying = len(actor.flights)
        if flying >= _DEPTH or (flying and not actor.told):
            return False
        # A job that is dealt waits behind every request, which costs nothing only where the actor is busy anyway.
        if self._dealer is not None and ((flying and self._first_ready) or not self._dealer.of(actor.ids)):
            return False
        if not self.deliveries.block:
            return flying + len(actor.in_hand) < _DEPTH
        if flying and not quota.done and quota.rounds <= quota.block:
            return False  # one request will probably do
        turn = min(other.stored for other in self._actors if other.quota or other.in_hand) // quota.block
        return quota.done // quota.block <= turn + 1

    def _request(self, index: int, actor: _Actor, quota: Quota) -> None:
        deliveries, weights, granted = self.deliveries, self._weights.newest, {}
        if not deliveries.block:
            quota = quota._replace(block=self._chunk_rounds(repeatable=False))
        if actor.receiver is not None:
            rounds = int(min((len(actor.flights) + 1) * quota.block, quota.rounds - quota.done))
            in_hand = [actor.held, *(flight.granted for flight in actor.flights)]
            granted = actor.receiver.grant(rounds, len(actor.ids), in_hand)
        shipped = weights.shipped(known=actor.told and actor.weights == weights.number) if weights else None
        sink = None if actor.told else deliveries.sink
        version = weights.version if weights else deliveries.versions.current if self._weights.wanted else None
        dealt = {} if self._dealer is None else self._dealer.of(actor.ids)
        request = Collect(index, quota, deliveries.sink_number, sink, shipped, version, granted, dealt)
        job = ChunkJob(self._dispatcher, self._dispatcher.workers[index], request)
        self._dispatcher.submit(job)
        actor.flights.append(_Flight(job, granted, weights, version))
        actor.told, actor.weights = True, weights.number if weights else 0

    def _store_or_wait(self, totals: Totals, ending: bool = False) -> None:
        try:
            with self._dispatcher.turns.take():
                if (source := self._next_to_store(ending)) is None and not self._needs_repair():
                    self._dispatcher.listen()
                    source = self._next_to_store(ending)
                restarts = self._dispatcher.restarts.count
                totals.restarts, self._restarts = totals.restarts + restarts - self._restarts, restarts
                delivery = source and source.in_hand[0]
        except Exception:
            self._salvage(totals)
            raise
        if source and delivery:
            self.deliveries.store(source, delivery, totals)

    def _next_to_store(self, ending: bool) -> Source | None:
        self._take_replies()
        return self.deliveries.next([actor for actor in self._actors if actor.flights or (actor.quota and not ending)])

    def _take_replies(self) -> None:
        for actor in self._actors:
            while actor.flights and not actor.flights[0].job.waiting:
                flight = actor.flights.popleft()
                result = unpack(flight.job.packed) if flight.job.packed else CollectResult({}, untold=True)
                actor.in_hand.append(Delivery(result, flight.version))
                actor.held, actor.told = result.held, actor.told and not result.untold
                actor.lingers = result.lingers and self._dealer is None  # jobs under way are dropped
                if self._dealer is not None:
                    self._dealer.note(result.stats.finished.env_id.tolist() if result.stats else (), flight.job.failed)
                if actor.quota and not result.untold:
                    rest = actor.quota._replace(done=result.done, owed=result.owed)
                    actor.quota = None if result.finished else rest

    def _salvage(self, totals: Totals) -> None:
        """An actor has failed. The steps that have come are good."""
        if (feeder := current_feeder()) is not None:
            feeder.stop()  # or a limiter would hold back the failure along with them
        with contextlib.suppress(Exception):
            self._take_replies()
            self.deliveries.flush(totals)
