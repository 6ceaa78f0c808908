"""Which envs step when: all in lockstep, the first that are ready, or fixed groups in turn.

A schedule owns the envs that are ready and those in flight. Unless its goal lingers, `run` ends with none in flight and
every step stored. After `RateLimited` none is in flight either, and the recorder holds the steps that were refused.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.collection.deciding import Decider
from vecenv.collection.envs import OwnEnvs
from vecenv.collection.plans import Decided
from vecenv.collection.transitions import Ready, Transitions
from vecenv.data import infos
from vecenv.errors import RateLimited


class Refused(Exception):
    """A limiter has stopped a run at a point from which it can go on. Its cause is the `RateLimited`."""


class Schedule(ABC):
    def __init__(self, envs: OwnEnvs, transitions: Transitions, decider: Decider) -> None:
        self._envs, self._transitions, self._decider = envs, transitions, decider
        self._tally, self._plans = transitions.tally, transitions.plans
        self._ready: deque[Ready] = deque()

    def restart(self, ready: Ready) -> None:
        """All the envs have been reset."""
        self._ready = deque([ready])

    @abstractmethod
    def run(self) -> None: ...

    def waiting(self) -> list[Ready]:
        """Between two runs: the envs, in the order of their turns."""
        return list(self._ready)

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

    def _call_envs(self, call: Callable[..., Any], *arguments: Any) -> Any:
        began = perf_counter()
        result = self._envs.watch.run(call, *arguments)
        self._tally.totals.seconds_in["envs"] += perf_counter() - began
        return result

    def _some(self, ready: Ready, rows: np.ndarray) -> Ready:
        ended = ready.ended[rows] if ready.ended is not None and ready.ended[rows].any() else None
        return Ready(
            ready.ids[rows], self._envs.observations.take(ready.obs, rows), infos.take(ready.info, rows), ended
        )


class Lockstep(Schedule):
    def run(self) -> None:
        while not self._tally.reached():
            self._step()
            self._store()

    def _step(self) -> None:
        envs, transitions, decider, ready = self._envs, self._transitions, self._decider, self._ready.pop()
        seconds_in = self._tally.totals.seconds_in
        if ready.ended is not None and envs.traits.mode is AutoresetMode.DISABLED:
            began = perf_counter()
            ready = transitions.reset_ended(ready, decider.reads(ready.info))
            seconds_in["envs"] += perf_counter() - began
        if decider.chunk is None:
            transitions.start_segments(ready)
            (decided, actions), idle = decider.decide(ready), ready.ended
        else:
            actions = decider.plan(ready)
            decided, idle = self._plans.played(ready.ids)
        del ready  # so that the envs can write to the same memory again
        began = perf_counter()
        result = envs.step(actions)
        seconds_in["envs"] += perf_counter() - began
        self._ready.append(transitions.absorb(self._tally.everyone, result, decided, idle))


class FirstReady(Schedule):
    """Each batch is the first `wait_num` envs to finish, or with None all that are in flight.

    An env that needs a new chunk waits until as many do, or nothing else can step, so the policy's batches stay full.
    Under DISABLED a reset is a filler step, since one that the caller waited for would stall every other env.
    """

    def __init__(self, envs: OwnEnvs, transitions: Transitions, decider: Decider, wait_num: int | None) -> None:
        super().__init__(envs, transitions, decider)
        self._wait_num, self._full = wait_num, wait_num or envs.num_envs
        self._stepper: Any = envs.stepper
        # A native pool trades one whole batch for the next, so all its envs go on, and the others are always in flight.
        self._stuck = envs.num_envs - (envs.batch_size or envs.num_envs)
        self._held: list[Ready] = []  # for a new chunk
        self._resting: list[Ready] = []  # they have taken their steps
        self._flying = self._stepping = 0  # envs in flight, and those of them that are taking a real step

    def restart(self, ready: Ready) -> None:
        self._held, self._resting, self._stepping = [], [], 0
        self._flying = self._envs.num_envs if self._envs.batch_size else 0  # a native pool has only begun its resets
        self._ready = deque([] if self._flying else [ready])

    def waiting(self) -> list[Ready]:
        return [*self._held, *self._resting, *self._ready]

    def run(self) -> None:
        self._ready += self._resting
        self._resting = []
        while True:
            more = self._send_ready()
            if self._flying <= self._stuck or (not more and self._tally.goal.lingers):
                return
            self._land(self._wait_num if more else None)  # at the end, one batch takes all that is left
            self._store()

    def _send_ready(self) -> bool:
        """Says whether the goal needs more than what is in flight."""
        while not self._tally.reached(max(self._stepping - self._stuck, 0)):
            if self._ready:
                self._send(self._ready.popleft() if self._stuck else self._going_on(self._ready.popleft()))
            elif self._held and (not self._flying or sum(len(one.ids) for one in self._held) >= self._full):
                held, self._held = self._held, []
                self._send(self._joined(held))
            else:
                return True
        return False

    def _going_on(self, ready: Ready) -> Ready:
        """Those of these envs that step at once."""
        tally, decider = self._tally, self._decider
        if (wanted := tally.wanted(ready.ids)) is not None:
            ready = self._some(ready, wanted)
        if tally.steps_left is not None:
            ready = self._set_aside(ready, tally.steps_left[ready.ids] <= 0, self._resting)
        if decider.chunk is not None and decider.policy is not None:
            ready = self._set_aside(ready, decider.undecided(ready), self._held)
        return ready

    def _set_aside(self, ready: Ready, mask: np.ndarray, aside: list[Ready]) -> Ready:
        if not mask.any():
            return ready
        aside.append(ready if mask.all() else self._some(ready, mask.nonzero()[0]))
        return self._some(ready, (~mask).nonzero()[0])

    def _send(self, ready: Ready) -> None:
        if count := len(ready.ids):
            self._dispatch(self._decider.plan(ready), ready.ids.tolist())
            self._flying += count
            self._stepping += count - (0 if ready.ended is None else int(ready.ended.sum()))

    def _dispatch(self, actions: Any, ids: list[int]) -> None:
        self._call_envs(self._stepper.send, actions, ids, self._wait_num is None)

    def _land(self, count: int | None) -> None:
        listed, result = self._receive(count)
        if not len(listed):  # an actor's time is up
            return
        ids = np.array(listed, np.intp)
        decided, idle = self._plans.played(ids)
        self._flying -= len(ids)
        self._stepping -= len(ids) - (0 if idle is None else int(idle.sum()))
        self._ready.append(self._absorb(ids, result, decided, idle))

    def _receive(self, count: int | None) -> Any:
        return self._call_envs(self._stepper.receive, count)

    def _absorb(self, ids: np.ndarray, result: tuple[Any, ...], decided: list[Decided], idle: Any) -> Ready:
        return self._transitions.absorb(ids, result, decided, idle)

    def _land_all(self) -> None:
        while self._flying > self._stuck:
            self._land(None)

    def _joined(self, parts: list[Ready]) -> Ready:
        """One batch, in the order of the ids, of envs in mid-episode."""
        if len(parts) == 1:
            return parts[0]
        layout, ids = self._envs.observations, np.concatenate([part.ids for part in parts])
        columns = zip(*(layout.columns(part.obs, len(part.ids)) for part in parts), strict=True)
        obs, info = layout.batch([np.concatenate(pieces) for pieces in columns]), {}
        if self._transitions.recorder.stores_info or any(self._decider.reads(part.info) for part in parts):
            rows = np.split(np.arange(len(ids)), np.cumsum([len(part.ids) for part in parts[:-1]]))
            info = infos.joined([(own, part.info) for own, part in zip(rows, parts, strict=True)], len(ids))
        return self._some(Ready(ids, obs, info), ids.argsort())


class Groups(Schedule):
    """The policy decides for one group while the others step. A round is one step of each group, in order.

    A run stops only between rounds, and at the round where lockstep would, so each env takes the same steps.
    """

    def __init__(self, envs: OwnEnvs, transitions: Transitions, decider: Decider, count: int) -> None:
        super().__init__(envs, transitions, decider)
        self._count = count
        self._stepper: Any = envs.stepper

    def restart(self, ready: Ready) -> None:
        # A worker's envs are consecutive, so these are spread over all the workers.
        self._ready = deque(self._some(ready, ready.ids[group :: self._count]) for group in range(self._count))
        self._flying: deque[tuple[np.ndarray, Any]] = deque()  # they follow the ready ones in turn

    def begin_with(self, env_id: int) -> None:
        self._ready.rotate(-(env_id % self._count))

    def run(self) -> None:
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
            [job] = self._call_envs(self._stepper.send, self._decider.plan(ready), ready.ids.tolist(), True)
            self._flying.append((ready.ids, job))

    def _may_be_reached(self) -> bool:
        """Whether the steps in flight could be the last that are needed."""
        wanted = self._tally.wanted(self._ready[0].ids)
        return self._tally.reached(int(self._plans.left.sum())) or (wanted is not None and not len(wanted))

    def _land(self) -> None:
        ids, job = self._flying.popleft()
        _, result = self._call_envs(self._stepper.receive, None, math.inf, job)
        self._ready.append(self._transitions.absorb(ids, result, *self._plans.played(ids)))

    def _land_all(self) -> None:
        while self._flying:
            self._land()
