"""Chunks between the actors' answers and the buffer. A state holds those that a limiter has yet to let in.

Under `collect` they are stored in a fixed order, a block of rounds from each actor in turn; else as they come.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vecenv.buffers.intake.destinations import Superseded, destination_of
from vecenv.buffers.limits.waits import seconds_waited
from vecenv.collection.actors.messages import CollectResult
from vecenv.collection.actors.versions import Versions
from vecenv.collection.stats import Totals
from vecenv.data.packing import pack_for_worker

_HELD_SECONDS = 0.1  # of storing one chunk, after which a limiter is taken to hold it


class Delivery(NamedTuple):
    result: CollectResult
    version: int | None  # for its rows; None for the buffer's own


@dataclass
class Source:
    """Some envs' way into the buffer."""

    ids: range
    receiver: Any = None
    stored: int = 0  # rounds of the quota
    in_hand: deque[Delivery] = field(default_factory=deque)  # answered, and not yet stored

    def saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"ids": (self.ids.start, self.ids.stop), "stored": self.stored, "in_hand": []}
        for result, version in self.in_hand:
            totals = Totals()
            if result.stats is not None:
                totals.add(result.stats)
            rows = len(result.chunk or ())
            saved["in_hand"].append({"rows": rows, "done": result.done, "version": version, "stats": totals.saved()})
        chunks = [result.chunk for result, _ in self.in_hand if result.chunk]
        return saved | {"receiver": self.receiver.saved(chunks) if chunks else None}

    def load(self, saved: Mapping[str, Any]) -> None:
        chunks = iter(self.receiver.load(saved["receiver"]) if saved["receiver"] else ())
        for one in saved["in_hand"]:
            chunk, stats = next(chunks) if one["rows"] else None, Totals().load(one["stats"]).take()
            self.in_hand.append(Delivery(CollectResult({}, False, chunk, stats, one["done"]), one["version"]))


class Deliveries:
    def __init__(self, sources: Sequence[Source], shared: bool) -> None:
        self._sources, self._shared, self._numbers = sources, shared, itertools.count(1)
        self._loaded: list[Source] = []  # from a state that had steps in hand. They go in before the actors' own
        self._storing_since = math.inf
        self.versions = Versions()
        self.block: int | None = None  # of the fixed order, if there is one
        self.attach(None)

    def attach(self, buffer: Any) -> None:
        """Begin new streams, from new sinks. No actor may be at work, since its slots are freed."""
        destination: Any = None if buffer is None else destination_of(buffer, self._shared)
        self._loaded = []
        for source in self._sources:
            source.receiver = destination and destination.receiver(source.ids.start)
            source.in_hand.clear()
        self.versions.use(buffer, destination is not None and destination.config.max_staleness is not None)
        self.sink, self.sink_number = pack_for_worker(destination and destination.plan), next(self._numbers)
        self.buffer, self.destination = buffer, destination

    def superseded(self) -> bool:
        return self.destination is not None and self.destination.superseded()

    def due(self) -> list[Source]:
        return [source for source in self._loaded or self._sources if source.in_hand]

    def held_back(self) -> bool:
        return time.monotonic() > self._storing_since + _HELD_SECONDS

    def next(self, awaited: Sequence[Source]) -> Source | None:
        """Whose chunk is to be stored now. More will come from those `awaited`."""
        if not (block := self.block):
            return min(self.due(), key=lambda source: source.stored, default=None)
        source = min([*self.due(), *awaited], key=lambda one: (one.stored // block, one.ids.start), default=None)
        return source if source is not None and source.in_hand else None

    def store(self, source: Source, delivery: Delivery, totals: Totals) -> None:
        (result, version), receiver = delivery, source.receiver
        stored, last_ids, began, before = result.chunk is None, None, time.monotonic(), seconds_waited()
        try:
            if not stored:
                self._storing_since = began
                last_ids = self.destination.store(receiver, result.chunk, version)
        except Superseded:
            pass  # the next repair drops it
        finally:
            self._storing_since, waited = math.inf, seconds_waited() - before
            totals.seconds_in["limiter"] += waited
            totals.seconds_in["buffer"] += time.monotonic() - began - waited
            if stored or receiver.has(result.chunk):  # a failing `on_evict` raises after the rows have gone in
                source.in_hand.popleft()
                source.stored = max(source.stored, result.done)
                if receiver is not None:
                    receiver.settle(result.held)
                if result.stats is not None:
                    totals.add(result.stats, self.buffer, last_ids, 1 / len(self._sources))

    def flush(self, totals: Totals) -> None:
        """Store what is in hand, and wait until it is in the buffer."""
        for source in self.due():
            for delivery in list(source.in_hand):
                self.store(source, delivery, totals)
        if self._loaded:
            self._link(self._sources, self._links())
            self._loaded = []
        if self.destination is not None:
            self.destination.flush()

    def saved(self, at_rest: bool) -> dict[str, Any]:
        held = None
        if at_rest and self.destination is not None and self.due():
            sources = [one.saved() for one in self._loaded or self._sources]
            held = {"block": self.block, "format": self.destination.chunk_format(), "sources": sources}
        return {"previous": self._links(), "held": held} | self.versions.saved()

    def load(self, saved: Mapping[str, Any], same_buffer: bool) -> list[str]:
        """Returns any warning. Unless `same_buffer`, no env's next row goes on from one in the buffer."""
        links, held = np.full(self._sources[-1].ids.stop, -1, np.int64), saved.get("held")
        if same_buffer and len(saved["previous"]):
            links = saved["previous"]
            self.versions.load(saved)
        self._link(self._sources, links)
        if held is None:
            return []
        if self.destination is None or self.destination.chunk_format() != held["format"]:
            count = sum(one["rows"] for source in held["sources"] for one in source["in_hand"])
            return [
                f"{count} steps that a limiter had held back are left out: they need a buffer with {held['format']}. "
                "Assign one before load_state_dict"
            ]
        self.block, self._loaded = held["block"], []
        for one in held["sources"]:
            source = Source(range(*one["ids"]), self.destination.receiver(one["ids"][0]), one["stored"])
            self._link([source], links)
            source.load(one)
            self._loaded.append(source)
        return []

    def _links(self) -> np.ndarray:
        """The row that each env's next goes on from, or a negative number."""
        if self.destination is None:
            return np.full(self._sources[-1].ids.stop, -1, np.int64)
        return np.concatenate([one.receiver.links(len(one.ids)) for one in self._loaded or self._sources])

    def _link(self, sources: Sequence[Source], links: np.ndarray) -> None:
        """For the envs that a source's first chunk says it has brought back."""
        if self.destination is not None:
            for source in sources:
                source.receiver.link(links[source.ids])
