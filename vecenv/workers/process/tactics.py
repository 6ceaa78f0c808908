"""The ways in which a runner can share the cores with the caller's policy and with other processes.

None changes a result, and none wins everywhere: a yield to a spinning thread or a busy process gives away a whole time
slice, and waking a sleeping core can cost more than a batch of cheap steps. `chooser.py` picks among them.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from vecenv.system.thread_pools import OpenBLAS, OpenMP

# Workers are gathered on one core only where a step that they took in turn would be shorter than this, in seconds.
_SHORT_STEP = 0.02
# The caller's other threads count as spinning from this share of its own CPU time, which no pause dilutes.
_SPINNING = 0.05


class Place(Enum):
    ANY = auto()  # left to the scheduler
    OWN = auto()  # a core each, where there is exactly one for each
    CALLERS = auto()  # all on the core of the thread that steps them


@dataclass(frozen=True, eq=False)
class Tactic:
    spin: bool  # whether a wait first polls the mailbox, yielding, or sleeps at once
    place: Place
    frees: OpenMP | OpenBLAS | None = None  # threads that are kept off the cores while the workers step
    crowd: bool = False  # whether OpenMP's threads are made to sleep in the policy too


SLEEP = Tactic(spin=False, place=Place.ANY)  # is never far from the best, so it comes first
SPIN = Tactic(spin=True, place=Place.OWN)  # for free cores
APART = Tactic(spin=False, place=Place.OWN)  # for slow steps beside other load
TOGETHER = Tactic(spin=True, place=Place.CALLERS)  # for quick steps beside other load
ALL_SLEEP = Tactic(spin=False, place=Place.ANY, crowd=True)  # for a torch policy beside other load


class Repertoire:
    """The tactics of one runner. `homes` says whether its workers can have a core each."""

    def __init__(self, workers: int, homes: bool, movable: bool) -> None:
        self._workers, self._homes, self._movable = workers, homes, movable
        self._openmp, self._openblas = OpenMP(), OpenBLAS()
        self._park, self._end = (Tactic(True, Place.OWN, pool) for pool in (self._openmp, self._openblas))
        self._looked = _cpu_seconds()

    def offers(self, step: float) -> Iterator[Tactic]:
        """Those that could win now, where a step takes this many seconds."""
        (then, before), self._looked = self._looked, _cpu_seconds()
        spinning = self._looked[1] - before > _SPINNING * (self._looked[0] - then)
        if spinning and self._openmp.active():
            yield from (ALL_SLEEP, self._park)
        if spinning and self._openblas.active():
            yield self._end
        if not spinning:
            yield SPIN
        if self._movable and step * self._workers < _SHORT_STEP:
            yield TOGETHER
        yield SLEEP
        if self._homes:
            yield APART
        if spinning:
            yield SPIN


def _cpu_seconds() -> tuple[float, float]:
    """Of this thread, and of the process's others."""
    own = time.thread_time()
    return own, time.process_time() - own
