"""Waiting for workers to close their envs: for a fixed time, or for as long as they work."""

from __future__ import annotations

import time
from typing import Any

from vecenv import system
from vecenv.errors import name_envs
from vecenv.system.activity import Work
from vecenv.workers.pool import PATIENCE, Report
from vecenv.workers.process.launch import Child

_LOOK_EVERY = 1.0  # seconds between two counts of the work that was done, each of which searches all processes
_OFFSPRING_REST = 0.3  # seconds
_LONGEST_SILENCE = 30.0  # seconds for which what an env has left behind may compute and write nothing
_LEAST_WORK = 0.1  # seconds on a processor. A loop that only polls takes less than this in `PATIENCE`.


def close_envs(children: list[Child], guard: Any, grace: float | None) -> Report:
    """Returns when it is time to end whatever is left of these workers."""
    for child in children:
        child.hang_up()
    if grace == 0 or not children:
        return [], []
    closings = waiting = [_Closing(child, guard, grace) for child in children]
    while waiting := [closing for closing in waiting if not closing.over()]:
        time.sleep(0.002)
    _wait_for_offspring(guard.family([one.child.pid for one in closings if not one.late]), grace)
    reports = [closing.report() for closing in closings]
    return [one for report in reports for one in report[0]], [one for report in reports for one in report[1]]


def _wait_for_offspring(family: list[Any], grace: float | None) -> None:
    """An env's `close` may leave an encoder to finish. It may as well leave a simulator that never will."""
    silence, before = system.Countdown(_LONGEST_SILENCE), system.work_of(family)
    while family and grace is None and not silence.over():
        time.sleep(_OFFSPRING_REST)
        work = system.work_of(family)
        if work.written > before.written:
            silence = system.Countdown(_LONGEST_SILENCE)
        elif abs(work.seconds - before.seconds) < _LEAST_WORK * _OFFSPRING_REST:
            return
        before = work


class _Closing:
    """One worker that has been told to close. With no `grace`, each env and each sign of work starts its time anew."""

    def __init__(self, child: Child, guard: Any, grace: float | None) -> None:
        self.child, self._guard, self._grace = child, guard, grace
        self._countdown = system.Countdown(PATIENCE if grace is None else grace)
        self._doing = child.doing()
        self._work: Work | None = None  # as last counted
        self._next_look = time.monotonic() + _LOOK_EVERY
        self._passed_over: list[int] = []  # envs that hung in their `close`
        self.late = False

    def over(self) -> bool:
        if self.child.exit_code() is not None:
            return True
        if self._grace is None and (self._moved_on() or self._worked()):
            self._countdown = system.Countdown(PATIENCE)
        self.late = self._countdown.over() and not self._pass_over()
        return self.late

    def _moved_on(self) -> bool:
        before, self._doing = self._doing, self.child.doing()
        return self._doing != before

    def _worked(self) -> bool:
        """Only in an env's `close`. A step that computes without end must not keep the caller for ever."""
        if self._doing[1] != "close" or time.monotonic() < self._next_look:
            return False
        work = system.work_of(self._guard.family([self.child.pid]))
        self._next_look = time.monotonic() + _LOOK_EVERY
        self._work = self._work or work
        # The counts fall when an orphan ends.
        if abs(work.seconds - self._work.seconds) < _LEAST_WORK and work.written == self._work.written:
            return False
        self._work = work
        return True

    def _pass_over(self) -> bool:
        """Interrupt a hung `close`, so that the worker's later envs still get theirs. Not twice in a row."""
        ids, phase = self._doing
        if self._grace is not None or phase != "close" or ids[-1] == self.child.ids[-1]:
            return False
        if self._passed_over and ids[0] <= self._passed_over[-1] + 1:
            return False
        self._passed_over.append(ids[0])
        system.interrupt(self.child.pid)
        self._countdown = system.Countdown(PATIENCE / 3)
        return True

    def report(self) -> Report:
        child, failures = self.child, self.child.status.report()
        idle = f"with no sign of work for {PATIENCE:g} s"
        advice = "For a longer wait, call close(timeout=...)"
        complaints = [f"env {i} was still in close {idle}, and was interrupted. {advice}" for i in self._passed_over]
        if failures is not None:
            return [one for one in failures if one.env_ids[0] not in self._passed_over], complaints
        if not self.late:
            return [], [*complaints, str(child.death())]
        ids, phase = child.doing()
        waited = f"{PATIENCE if self._grace is None else self._grace:g} s after close()"
        when = idle if self._grace is None and phase == "close" else waited
        killed = f"the worker of {name_envs(ids)} was still in {phase} {when}, and was killed. {advice}"
        return [], [*complaints, killed]
