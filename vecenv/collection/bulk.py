"""Lockstep for many cheap envs, where counting and storing each step by itself would cost more than the step.

The results of a few rounds are copied into arrays, and then counted and stored at once. The rows and episodes are
those of `Lockstep`, which takes every step that is in any way unusual.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.buffers.store.rounds import Rounds
from vecenv.collection.deciding import Decider
from vecenv.collection.envs import OwnEnvs
from vecenv.collection.finished import Ending
from vecenv.collection.plans import Decided
from vecenv.collection.schedules import Lockstep
from vecenv.collection.transitions import Ready, Transitions
from vecenv.data import infos
from vecenv.envs.results import Kind

_FEWEST_ENVS, _MOST_BYTES = 16, 1024  # of one observation, which is copied once more
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_ROWS = 4, 256, 131072
_ALL_BYTES, _MOST_SECONDS = 4 << 20, 0.05


def suits(envs: OwnEnvs) -> bool:
    plain = all(layout.fixed and not layout.nested for layout in (envs.observations, envs.actions))
    cheap = envs.num_envs >= _FEWEST_ENVS and envs.observations.nbytes <= _MOST_BYTES
    return plain and cheap and envs.traits.mode is AutoresetMode.NEXT_STEP and not envs.normalised


class Bulk(Lockstep):
    """For a policy that takes no context and returns single actions."""

    def __init__(self, envs: OwnEnvs, transitions: Transitions, decider: Decider) -> None:
        super().__init__(envs, transitions, decider)
        rows = min(_MOST_ROWS, _ALL_BYTES // (envs.observations.nbytes + envs.actions.nbytes))
        self._shape = shape = (max(1, min(_MOST_ROUNDS, rows // envs.num_envs)), envs.num_envs)
        obs, action = (
            np.empty(shape + one.leaves[0].shape, one.leaves[0].dtype) for one in (envs.observations, envs.actions)
        )
        self._ended, terminated, truncated = np.empty((3, *shape), bool)  # `_ended`: before that round
        self._rounds = Rounds(self._ended, action, np.empty(shape), obs, terminated, truncated)
        self._usual = True  # until a step is not

    def run(self) -> None:
        tally, recorder = self._tally, self._transitions.recorder
        # Only where the caller waits for the rows. A learner beside a background gets each step at once.
        if (tally.goal.steps or 0) >= _FEWEST_ROUNDS * self._envs.num_envs and recorder.takes_rounds():
            self._usual = self._envs.may_go_on is None
            while self._usual and not tally.reached():
                self._some_rounds()
        super().run()

    def _some_rounds(self) -> None:
        envs, decider, tally, recorder = self._envs, self._decider, self._tally, self._transitions.recorder
        _, action, reward, next_obs, terminated, truncated = self._rounds
        ready, everyone, seconds_in = self._ready.pop(), tally.everyone, tally.totals.seconds_in
        self._transitions.start_segments(ready)
        taken, steps, ending, version, deadline = 0, 0, 0, recorder.version(), perf_counter() + _MOST_SECONDS
        endings: dict[int, Ending] = {}  # by round
        needed = tally.target - tally.totals.steps
        if ready.ended is not None:
            ending = int(ready.ended.sum())
        try:
            while taken < self._shape[0] and steps < needed and recorder.version() == version:
                decided, actions = decider.decide(ready)
                began = perf_counter()
                obs, rewards, ends, cuts, info = result = envs.step(actions)
                seconds_in["envs"] += perf_counter() - began
                if not self._fits(decided, actions, obs, rewards):
                    self._usual = False
                    break
                self._ended[taken], action[taken], reward[taken] = ready.ended, actions, rewards
                next_obs[taken], terminated[taken], truncated[taken] = obs, ends, cuts
                over = (done := ends | cuts).nonzero()[0]
                steps, ending = steps + len(everyone) - ending, len(over)
                if ending:
                    endings[taken] = Ending(ending, infos.take(info, over) if info else {})
                # The policy gets a copy of the rows that go on, and those of our own array are the quickest to take.
                ready = Ready(everyone, next_obs[taken], info, done) if ending else Ready(everyone, obs, info)
                taken += 1
                if began > deadline:
                    break
        finally:
            if taken:
                self._store_rounds(taken, [one for number, one in endings.items() if number < taken], version)
        if self._usual:
            self._ready.append(ready._replace(obs=ready.obs.copy()) if ending else ready)
        else:
            self._ready.append(self._transitions.absorb(everyone, result, decided, ready.ended))
            self._store()

    def _fits(self, decided: list[Decided], actions: Any, obs: Any, rewards: np.ndarray) -> bool:
        envs, rounds = self._envs, self._rounds
        if decided and not (decided[0][1].extras is None and decided[0][1].priority is None):
            return False
        if envs.may_go_on is not None or (
            (kinds := envs.kinds(self._tally.everyone)) is not None and Kind.LOST in kinds
        ):
            return False
        return (
            type(obs) is np.ndarray
            and (obs.dtype, obs.shape, rewards.shape)
            == (rounds.next_obs.dtype, rounds.next_obs.shape[1:], self._shape[1:])
            and rewards.dtype.kind in "iuf"
            and (actions.dtype == rounds.action.dtype or np.can_cast(actions.dtype, rounds.action.dtype))
        )

    def _store_rounds(self, count: int, endings: list[Ending], version: int) -> None:
        rounds = Rounds(~self._ended[:count], *(column[:count] for column in self._rounds[1:]))
        ends = np.flatnonzero(rounds.terminated | rounds.truncated)
        self._transitions.recorder.store_rounds(rounds, version, self._tally.add_rounds(rounds, ends, endings), ends)
