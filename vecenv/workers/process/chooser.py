"""Finds out which tactic makes the caller's whole loop fastest, by timing it from one step to the next.

The best tactic so far runs in stints of a few milliseconds. Now and then a rival takes turns with it, until one of the
two is clearly ahead. Only neighbouring stints are compared, since a machine's speed drifts by more than tactics differ,
and by their means, since a bad tactic is often quick but for a few long stalls.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)

# A stint lasts this many of its longest steps, to hold a fair share of stalls and of a learner's short updates.
_STEPS = 4
_SHORTEST_STINT, _LONGEST_STINT = 0.008, 0.06  # seconds; slow steps make it longer still
# The steps after a change are partly the old tactic's, since a worker reads its orders only between two of them.
_SETTLING = 2
# A caller that stays away this many seconds, and far longer than the last time, has paused. That step is not counted.
_PAUSE = 0.03
# A rival's lead is the sum of the logarithms of its speed-ups. One stint may be luck, so it cannot win alone.
_MOST_GAIN, _WINNING_LEAD, _LOSING_LEAD = 0.3, 0.4, -0.2
_MOST_ROUNDS, _NARROW_LEAD = 5, 0.15  # after that many, this is enough
# The share of the loop's time that one rival's trials may lose, once its defeats add up to `_BEATEN`.
_BUDGET, _BEATEN = 0.004, 1.0
_SHORTEST_REST = 6  # times the length of its last trial
_RECENT = 5  # stints whose medians describe the loop, so that one stall tells of no change
_DRIFT = 1.3  # the factor by which a pace changes with the machine's own speed
_FORGOTTEN = 2.0  # a trial that counts this many times less is no evidence


@dataclass
class _Stint:
    seconds: float = 0.0
    work: int = 0
    steps: int = 0
    longest: float = 0.0

    @property
    def pace(self) -> float:
        return self.seconds / max(self.work, 1)


@dataclass
class _Trial(Generic[_T]):
    """A rival's turns against the best tactic, and once they are over, what decides when it gets more."""

    rival: _T
    began: float
    behind: float = 0.0  # the sum of its defeats in these conditions
    confirmed: bool = False  # whether there was more than one
    lead: float = 0.0
    rounds: int = 0
    lost: float = 0.0  # seconds that it has cost
    ended: float = 0.0
    paused: float = 0.0  # the caller's seconds away, by then
    pace: float = 0.0  # the loop's, at that time


class Chooser(Generic[_T]):
    """`offers(seconds)` gives the tactics that are worth a trial where a step takes that long, the likeliest first."""

    def __init__(self, first: _T, offers: Callable[[float], Iterable[_T]]) -> None:
        self.best = self._current = first
        self._offers = offers
        self._stint, self._length = _Stint(), _SHORTEST_STINT
        self._trial: _Trial[_T] | None = None
        self._past: dict[_T, _Trial[_T]] = {}  # each rival's last
        self._charged = _Trial(first, 0.0)  # the one that caused the last change
        self._pace = self._usual_pace = 0.0  # the best tactic's seconds for a unit of work: last, and of late
        self._recent: deque[_Stint] = deque(maxlen=_RECENT)
        self._limit = math.inf  # the pace against which a stint can be cut short
        self._clock = 0.0  # the loop's seconds, in stints that are over
        self._paused = 0.0
        self._began, self._away, self._work = -math.inf, 0.0, 0  # of the last step
        self._settling = _SETTLING

    def choose(self, now: float, returned: float, work: int = 1) -> _T:
        """The tactic for a step that begins `now`, of `work` envs. The runner last stopped waiting at `returned`."""
        seconds, away, done = now - self._began, now - returned, self._work
        paused = seconds > _PAUSE and min(away, seconds) > _PAUSE + _STEPS * self._away
        self._began, self._away, self._work = now, away, work
        if paused:
            self._paused += seconds if done else 0.0
            return self._current
        if self._settling:
            self._charged.lost += seconds - done * self._pace
            self._settling -= 1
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
        self._settling, self._current = _SETTLING * (tactic != self._current), tactic

    def _after_best(self, stint: _Stint) -> _T:
        self._recent.append(stint)
        self._pace, self._usual_pace = stint.pace, median_low(one.pace for one in self._recent)
        step = median_low(one.seconds / one.steps for one in self._recent)
        longest = median_high(one.longest for one in self._recent)
        self._length = max(_SHORTEST_STINT, min(_STEPS * longest, _LONGEST_STINT), (_STEPS - 0.5) * step)
        if not self._trial or self._trial.rival == self.best:  # or an interrupt has cut a win short
            rivals = [one for one in self._offers(step) if one != self.best and self._rested(one)]
            if not rivals:
                return self.best
            rival = min(rivals, key=self._behind)
            self._trial = self._charged = _Trial(rival, self._clock, self._behind(rival))
        return self._trial.rival

    def _after_rival(self, stint: _Stint, trial: _Trial[_T]) -> _T:
        trial.rounds += 1
        trial.lead += min(math.log(self._pace / stint.pace), _MOST_GAIN)
        trial.lost += stint.seconds - stint.work * self._pace
        over = trial.rounds >= _MOST_ROUNDS
        if trial.lead >= (_NARROW_LEAD if over else _WINNING_LEAD):
            # A win may be luck, so the loser is soon back.
            trial, self.best = _Trial(self.best, self._clock - stint.seconds), trial.rival
            self._recent.extend([stint] * _RECENT)
            self._pace = self._usual_pace = stint.pace
        elif over or trial.lead <= _LOSING_LEAD:
            trial.confirmed = trial.behind > 0
            trial.behind += max(-trial.lead, 0.0)
        else:
            return self.best
        trial.ended, trial.paused, trial.pace = self._clock, self._paused, self._usual_pace
        self._past[trial.rival], self._trial = trial, None
        return self.best

    def _rested(self, rival: _T) -> bool:
        """A rest repays the last trial: in full, unless that may have been bad luck."""
        if (past := self._past.get(rival)) is None:
            return True
        lost = min(past.lost, _STEPS * self._length)  # one stall of the env's own must not bar a rival for minutes
        stepped, change = self._clock - past.ended, self._change(past)
        # One defeat may be the doing of a load that has gone, unseen, while the caller paused between short bursts.
        rested = stepped if past.confirmed else stepped + self._paused - past.paused
        repaid = rested * change >= lost / _BUDGET * min(past.behind / _BEATEN, 1.0) ** 2
        return repaid and stepped * change >= _SHORTEST_REST * (past.ended - past.began)

    def _behind(self, rival: _T) -> float:
        """By its old defeats, unless conditions have changed since."""
        past = self._past.get(rival)
        return past.behind if past and self._change(past) < _FORGOTTEN else 0.0

    def _change(self, past: _Trial[_T]) -> float:
        """How many times less an old trial counts. A new pace tells of new conditions."""
        ratio = max(self._usual_pace / past.pace, past.pace / self._usual_pace)
        return max(ratio / _DRIFT, 1.0) ** 4
