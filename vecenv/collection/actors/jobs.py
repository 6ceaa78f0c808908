"""Jobs on their way to the actors.

Every request lists all the jobs of its actor's envs, each with a ticket, and the actor starts those whose tickets are
new to it. So one that replaces a lost actor plays them all again, and a request that is out of date repeats none.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from vecenv.collection.jobs import Jobs, naming_jobs
from vecenv.data.episodes import Job
from vecenv.data.packing import Packed, Packer, unpack
from vecenv.runner import inputs


class Dealt(NamedTuple):
    ticket: int
    number: int  # the job's index
    job: Packed


class Dealer:
    """The parent's side."""

    def __init__(self, jobs: Jobs, slices: Sequence[range], pack: Packer) -> None:
        self.jobs, self._pack, self._tickets = jobs, pack, itertools.count()
        self.playing: dict[int, Dealt] = {}  # by env id
        # The actors take turns, so that a few jobs are spread over all of them.
        self._free = deque(i for row in itertools.zip_longest(*slices) for i in row if i is not None)

    def deal(self) -> None:
        while self._free and (taken := self.jobs.take(self._free[0])):
            index, job = taken
            try:
                env = None if job.env is None else inputs.packed(self._pack, "the job's env", job.env)
                packed = inputs.packed(self._pack, "options", dataclasses.replace(job, env=env))
            except TypeError as error:
                self.jobs.refuse(index, error)
            else:
                self.playing[self._free.popleft()] = Dealt(next(self._tickets), index, packed)

    def of(self, ids: range) -> dict[int, Dealt]:
        """By row."""
        return {row: self.playing[i] for row, i in enumerate(ids) if i in self.playing}

    def note(self, finished: Iterable[int], failed: Iterable[int]) -> None:
        """The envs of which a reply says so."""
        for i in finished:
            self._take_back(i)
        for i in failed:
            if i in self.playing:
                self.jobs.again(self._take_back(i), True)

    def give_back(self, unreported: Iterable[int]) -> None:
        """The jobs under way, and these that have finished."""
        for index in sorted([*map(self._take_back, [*self.playing]), *unreported]):
            self.jobs.again(index, False)

    def name_in(self, error: Exception) -> None:
        if indexes := [self.playing[i].number for i in getattr(error, "env_ids", ()) if i in self.playing]:
            naming_jobs(error, indexes)

    def _take_back(self, env_id: int) -> int:
        self._free.append(env_id)
        return self.playing.pop(env_id).number


class Feed:
    """An actor's side: what its driver takes for `Jobs`."""

    def __init__(self, keep: bool, observer: Any) -> None:
        self.keep, self.observer = keep, observer
        self.dealt: dict[int, Dealt] = {}
        self._started: dict[int, int] = {}

    def take(self, row: int) -> tuple[int, Job] | None:
        dealt = self.dealt.get(row)
        if dealt is None or self._started.get(row) == dealt.ticket:
            return None
        self._started[row] = dealt.ticket
        return dealt.number, unpack(dealt.job)

    def again(self, index: int, blamed: bool) -> None:
        """The parent hears of the failure, and deals the job anew."""

    def refuse(self, index: int, error: Exception) -> None:
        raise error
