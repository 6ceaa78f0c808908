"""Chunks between an actor's answer and the buffer. A state holds those that a limiter has yet to let in."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vecenv.buffers.intake.destinations import ActorReceiver, Destination
from vecenv.collection.actors.messages import CollectResult
from vecenv.collection.stats import Totals


class Delivery(NamedTuple):
    result: CollectResult
    version: int | None  # for its rows; None for the buffer's own


@dataclass
class Source:
    """Some envs' way into the buffer."""

    ids: range
    receiver: ActorReceiver | None = None
    stored: int = 0  # rounds of the quota
    in_hand: deque[Delivery] = field(default_factory=deque)  # answered, and not yet stored

    def links(self) -> np.ndarray:
        """The row that each env's next goes on from, or a negative number."""
        return np.full(len(self.ids), -1) if self.receiver is None else self.receiver.links(len(self.ids))

    def saved(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"ids": (self.ids.start, self.ids.stop), "stored": self.stored, "in_hand": []}
        chunks = []
        for result, version in self.in_hand:
            totals = Totals()
            if result.stats is not None:
                totals.add(result.stats)
            if result.chunk is not None:
                chunks.append(result.chunk)
            rows = 0 if result.chunk is None else len(result.chunk)
            saved["in_hand"].append({"rows": rows, "done": result.done, "version": version, "stats": totals.saved()})
        return saved | {"receiver": self.receiver.saved(chunks) if self.receiver is not None and chunks else None}

    @classmethod
    def loaded(cls, saved: Mapping[str, Any], destination: Destination, links: np.ndarray) -> Source:
        """`links` are those of all envs."""
        ids = range(*saved["ids"])
        receiver = destination.receiver(ids.start)
        receiver.link(links[ids])
        source = cls(ids, receiver, saved["stored"])
        chunks = iter(receiver.load(saved["receiver"]) if saved["receiver"] else ())
        for one in saved["in_hand"]:
            chunk, stats = next(chunks) if one["rows"] else None, Totals().load(one["stats"]).take()
            source.in_hand.append(Delivery(CollectResult({}, False, chunk, stats, one["done"]), one["version"]))
        return source


def steps_in(saved: Mapping[str, Any]) -> int:
    return sum(one["rows"] for one in saved["in_hand"])
