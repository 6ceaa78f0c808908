"""Which envs step when: all in lockstep, the first that are ready, or fixed groups in turn.

A schedule owns the envs that are ready and those in flight. Its `run` ends with none in flight and every step stored.
After `RateLimited` none is in flight either, and the recorder holds the steps that were refused.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.collection.envs import OwnEnvs
from vecenv.collection.policies import Decision, take_rows
from vecenv.collection.transitions import Decided, Ready, Transitions
from vecenv.data import infos
from vecenv.errors import RateLimited

# (the envs, whether those that ended are reset first) -> the real steps among them, and every row's action
Decide = Callable[[Ready, bool], tuple[list[Decided], Any]]


class Refused(Exception):
    """A limiter has stopped a run at a point from which it can go on. Its cause is the `RateLimited`."""


class Schedule(ABC):
    def __init__(self, envs: OwnEnvs, transitions: Transitions) -> None:
        self._envs, self._transitions, self._tally = envs, transitions, transitions.tally

    @abstractmethod
    def restart(self, ready: Ready) -> None:
        """All the envs have been reset."""

    @abstractmethod
    def run(self, decide: Decide) -> None: ...

    @abstractmethod
    def waiting(self) -> list[Ready]:
        """Between two runs: all the envs, in the order of their turns."""

    def begin_with(self, env_id: int) -> None:  # noqa: B027
        """After `restart`, give this env's group the next turn."""

    def _store(self) -> None:
        try:
            self._transitions.recorder.flush()
        except RateLimited as error:
            self._land_all()
            raise Refused from error

    def _land_all(self) -> None:  # noqa: B027
        """Take in every step that is in flight."""

    def _some(self, ready: Ready, rows: np.ndarray) -> Ready:
        ended = ready.ended[rows] if ready.ended is not None and ready.ended[rows].any() else None
        return Ready(
            ready.ids[rows], self._envs.observations.take(ready.obs, rows), infos.take(ready.info, rows), ended
        )

    def _copied(self, decided: list[Decided], count: int) -> list[Decided]:
        """The policy may reuse its arrays while these envs are in flight."""
        actions = self._envs.actions
        return [
            (rows, take_rows(one, actions, np.arange(count if rows is None else len(rows)))) for rows, one in decided
        ]


class Lockstep(Schedule):
    def restart(self, ready: Ready) -> None:
        self._ready = ready

    def waiting(self) -> list[Ready]:
        return [self._ready]

    def run(self, decide: Decide) -> None:
        step, absorb, reached = self._envs.step, self._transitions.absorb, self._tally.reached
        resets = self._envs.traits.mode is AutoresetMode.DISABLED
        while not reached():
            decided, actions = decide(self._ready, resets)
            self._ready = absorb(self._ready.ids, step(actions), decided)
            self._store()


class FirstReady(Schedule):
    def __init__(self, envs: OwnEnvs, transitions: Transitions, wait_num: int) -> None:
        super().__init__(envs, transitions)
        self._wait_num, self._stepper = wait_num, envs.envs.stepper

    def restart(self, ready: Ready) -> None:
        self._ready = deque([ready])
        self._flying: dict[int, tuple[Decision, int] | None] = {}  # env -> its decision and row; None for a filler

    def waiting(self) -> list[Ready]:
        return list(self._ready)

    def run(self, decide: Decide) -> None:
        flying, tally = self._flying, self._tally
        while flying or not tally.reached():
            while self._ready and not tally.reached(sum(entry is not None for entry in flying.values())):
                self._send(self._ready.popleft(), decide)
            if flying:
                self._land(None if self._ready else self._wait_num)  # at the end, one batch takes all that is left
                self._store()

    def _send(self, ready: Ready, decide: Decide) -> None:
        if (wanted := self._tally.wanted(ready.ids)) is not None:
            if not len(wanted):
                return
            ready = self._some(ready, wanted)
        # A reset that the caller waits for would stall every other env, so under DISABLED it is a filler step too.
        decided, actions = decide(ready, False)
        self._envs.watch.run(self._stepper.send, actions, ready.ids.tolist())
        self._flying.update(dict.fromkeys(ready.ids.tolist()))
        for rows, decision in self._copied(decided, len(ready.ids)):
            ids = ready.ids if rows is None else ready.ids[rows]
            self._flying.update((i, (decision, row)) for row, i in enumerate(ids.tolist()))

    def _land(self, count: int | None) -> None:
        listed, result = self._envs.watch.run(self._stepper.receive, count)
        by_decision: dict[int, tuple[Decision, list[int], list[int]]] = {}
        for row, i in enumerate(listed):
            if entry := self._flying.pop(i):
                _, rows, decided_rows = by_decision.setdefault(id(entry[0]), (entry[0], [], []))
                rows.append(row)
                decided_rows.append(entry[1])
        decided: list[Decided] = [
            (np.array(rows), take_rows(decision, self._envs.actions, np.array(own)))
            for decision, rows, own in by_decision.values()
        ]
        self._ready.append(self._transitions.absorb(np.array(listed), result, decided))

    def _land_all(self) -> None:
        if self._flying:
            self._land(None)


class Groups(Schedule):
    """The policy decides for one group while the others step. A round is one step of each group, in order.

    A run stops only between rounds, and at the round where lockstep would, so each env takes the same steps.
    """

    def __init__(self, envs: OwnEnvs, transitions: Transitions, count: int) -> None:
        super().__init__(envs, transitions)
        self._count, self._stepper = count, envs.envs.stepper

    def restart(self, ready: Ready) -> None:
        # A worker's envs are consecutive, so these are spread over all the workers.
        self._ready = deque(self._some(ready, ready.ids[group :: self._count]) for group in range(self._count))
        self._flying: deque[tuple[np.ndarray, Any, list[Decided]]] = deque()  # they follow the ready ones in turn

    def waiting(self) -> list[Ready]:
        return list(self._ready)

    def begin_with(self, env_id: int) -> None:
        self._ready.rotate(-(env_id % self._count))

    def run(self, decide: Decide) -> None:
        while True:
            if not self._ready:
                self._land()
                self._store()
            if self._ready[0].ids[0] == 0 and self._may_be_reached():
                self._land_all()
                self._store()
                if self._tally.reached():
                    return
            ready = self._ready.popleft()
            decided, actions = decide(ready, False)
            [job] = self._envs.watch.run(self._stepper.send, actions, ready.ids.tolist(), True)
            self._flying.append((ready.ids, job, self._copied(decided, len(ready.ids))))

    def _may_be_reached(self) -> bool:
        """Whether the steps in flight could be the last that are needed."""
        wanted = self._tally.wanted(self._ready[0].ids)
        steps = sum(len(ids if rows is None else rows) for ids, _, decided in self._flying for rows, _ in decided)
        return self._tally.reached(steps) or (wanted is not None and not len(wanted))

    def _land(self) -> None:
        ids, job, decided = self._flying.popleft()
        _, result = self._envs.watch.run(self._stepper.receive, None, math.inf, job)
        self._ready.append(self._transitions.absorb(ids, result, decided))

    def _land_all(self) -> None:
        while self._flying:
            self._land()
