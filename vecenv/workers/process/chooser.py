"""Finds out which tactic makes the caller's whole loop fastest, by timing it from one step to the next.

The best tactic so far runs in stints of a few milliseconds. Now and then a rival takes turns with it, until one of the
two is clearly ahead. Only neighbouring stints are compared, since a machine's speed drifts by more than tactics differ,
and by their means, since a bad tactic is often quick but for a few long stalls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)

# A stint lasts this many of its longest steps, to hold a fair share of stalls and of a learner's short updates.
_STEPS = 4
_SHORTEST_STINT, _LONGEST_STINT = 0.008, 0.1  # seconds; slow steps make it longer still
# A caller that stays away this many seconds, and far longer than the last time, has paused. That step is not counted.
_PAUSE = 0.03
# A rival's lead is the sum of the logarithms of its speed-ups. One stint may be luck, so it can add only so much.
_MOST_GAIN, _WINNING_LEAD, _LOSING_LEAD = 0.3, 0.5, -0.15
_MOST_ROUNDS, _NARROW_LEAD = 8, 0.15  # after that many, this is enough
# The share of the loop's time that trials of one rival may lose, while the loop's pace stays the same.
_BUDGET = 0.004


@dataclass
class _Stint:
    seconds: float = 0.0
    work: int = 0
    steps: int = 0
    longest: float = 0.0


@dataclass
class _Trial(Generic[_T]):
    rival: _T
    began: float
    lead: float = 0.0
    rounds: int = 0
    lost: float = 0.0  # seconds that the rival has cost


@dataclass
class _Rest:
    since: float
    seconds: float
    pace: float  # the loop's, when the rest began


class Chooser(Generic[_T]):
    """`offers(seconds)` gives the tactics that are worth a trial where a step takes that long, the likeliest first."""

    def __init__(self, first: _T, offers: Callable[[float], Iterable[_T]]) -> None:
        self.best = self._current = first
        self._offers = offers
        self._stint, self._length = _Stint(), _SHORTEST_STINT
        self._trial: _Trial[_T] | None = None
        self._rests: dict[_T, _Rest] = {}
        self._pace = self._usual_pace = 0.0  # the best tactic's seconds for a unit of work: last, and smoothed
        self._limit = math.inf  # the pace against which a stint can be cut short
        self._clock = 0.0  # the loop's seconds, in stints that are over
        self._began, self._away, self._work = -math.inf, 0.0, 0  # of the last step
        self._settling = True  # the step after a change is partly the old tactic's

    def choose(self, now: float, returned: float, work: int = 1) -> _T:
        """The tactic for a step that begins `now`, of `work` envs. The runner last stopped waiting at `returned`."""
        seconds, away, done = now - self._began, now - returned, self._work
        paused = min(away, seconds) > _PAUSE + _STEPS * self._away
        self._began, self._away, self._work = now, away, work
        if self._settling or paused:
            if self._trial and not paused:
                self._trial.lost += seconds - done * self._pace
            self._settling = False
            return self._current
        stint = self._stint
        stint.seconds += seconds
        stint.work += done
        stint.steps += 1
        if seconds > stint.longest:
            stint.longest = seconds
        if stint.seconds >= self._length or stint.seconds - stint.work * self._limit > self._length / 2:
            self._stint = _Stint()
            self._clock += stint.seconds
            trial = self._trial if self._current != self.best else None
            self._use(self._after_rival(stint, trial) if trial else self._after_best(stint))
        return self._current

    def _use(self, tactic: _T) -> None:
        self._limit = math.inf if tactic == self.best else self._pace
        self._settling, self._current = tactic != self._current, tactic

    def _after_best(self, stint: _Stint) -> _T:
        self._pace = pace = stint.seconds / max(stint.work, 1)
        self._usual_pace = (self._usual_pace or pace) ** 0.7 * pace**0.3
        step = stint.seconds / stint.steps
        wanted = min(max(_STEPS * stint.longest, 0.8 * self._length), _LONGEST_STINT)
        self._length = max(_SHORTEST_STINT, wanted, (_STEPS - 0.5) * step)
        if not self._trial:
            rivals = [one for one in self._offers(step) if one != self.best and self._rested(one) >= 1]
            if not rivals:
                return self.best
            self._trial = _Trial(max(rivals, key=self._rested), self._clock)
        return self._trial.rival

    def _after_rival(self, stint: _Stint, trial: _Trial[_T]) -> _T:
        pace = stint.seconds / max(stint.work, 1)
        trial.rounds += 1
        trial.lead += min(math.log(self._pace / pace), _MOST_GAIN)
        trial.lost += stint.seconds - stint.work * self._pace
        over = trial.rounds >= _MOST_ROUNDS
        if trial.lead >= (_NARROW_LEAD if over else _WINNING_LEAD):
            # A win may have been luck, so the loser's rest is the shortest.
            loser, lost = self.best, 0.0
            self.best, self._pace, self._usual_pace = trial.rival, pace, pace
        elif over or trial.lead <= _LOSING_LEAD:
            # One stall of the env's own must not bar a rival for minutes.
            loser, lost = trial.rival, min(trial.lost, _STEPS * self._length)
        else:
            return self.best
        rest = max(lost / _BUDGET, _STEPS * (self._clock - trial.began))
        self._rests[loser], self._trial = _Rest(self._clock, rest, self._usual_pace), None
        return self.best

    def _rested(self, tactic: _T) -> float:
        """The share of its rest that it has had. A change of pace tells of new conditions, and cuts the rest short."""
        if (rest := self._rests.get(tactic)) is None:
            return math.inf
        change = max(self._usual_pace / rest.pace, rest.pace / self._usual_pace)
        return (self._clock - rest.since) * change**3 / rest.seconds
