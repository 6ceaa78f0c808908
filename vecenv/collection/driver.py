"""Policy -> envs -> buffer, storing only real transitions.

Driver      when to start afresh, and asking the policy
schedules   which envs step when, and what is in flight
transitions results into rows, with the episodes under way (stats.Tally) and the buffer's segments (recorder)
envs        other libraries' vector envs as ours
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv import infos
from vecenv.collection import schedules
from vecenv.collection.envs import OtherEnvs, OwnEnvs
from vecenv.collection.policies import Context, Decision, checked
from vecenv.collection.probing import Traits
from vecenv.collection.random_actions import random_actions
from vecenv.collection.stats import Goal, Totals
from vecenv.collection.transitions import Decided, Ready, Transitions
from vecenv.errors import RateLimited


class Driver:
    """The one loop, under `Collector` and inside each actor. Its arguments have been checked."""

    def __init__(
        self,
        envs: Any,
        traits: Traits,
        policy: Callable[..., Any] | None,
        *,
        seed: int | None = None,
        wait_num: int | None = None,
        groups: int = 1,
        pass_context: bool = False,
    ) -> None:
        self.policy, self._pass_context = policy, pass_context
        self._envs = (OwnEnvs if traits.bare else OtherEnvs)(envs, traits)
        self._transitions = Transitions(self._envs)
        self._tally, parts = self._transitions.tally, (self._envs, self._transitions)
        self._schedule: schedules.Schedule
        if wait_num is not None:
            self._schedule = schedules.FirstReady(*parts, wait_num)
        elif groups > 1:
            self._schedule = schedules.Groups(*parts, groups)
        else:
            self._schedule = (schedules.Lockstep if traits.declared else schedules.WaryLockstep)(*parts)
        self._seed = seed  # until the first reset
        self._seed_actions(seed)
        self._filler: Any = None
        # False from the start of every change until its end, so that wherever an error lands, a reset follows.
        self._whole = False
        self._fresh = False  # no step has been taken since the reset

    @property
    def envs(self) -> Any:
        return self._envs.envs

    @envs.setter
    def envs(self, envs: Any) -> None:
        self._envs.envs = envs

    @property
    def buffer(self) -> Any:
        return self._transitions.recorder.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        self._transitions.use(buffer)

    @property
    def owed(self) -> np.ndarray:
        """Under a goal of episodes, those that each env has still to finish."""
        return self._tally.owed

    def goes_on(self) -> bool:
        return self._whole

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._resume()
        self._reset(seed, options)
        self._whole = self._fresh = True

    def run(self, goal: Goal, totals: Totals) -> None:
        self.aim(goal, totals)
        self.advance()

    def aim(self, goal: Goal, totals: Totals) -> None:
        """Set what `advance` works towards, and where it counts."""
        self._episodic = goal.episodes is not None
        self._whole &= self._fresh or not self._episodic
        self._tally.aim(goal, totals)

    def advance(self) -> None:
        """Collect until the goal is reached or halted. After a halt, another call goes on."""
        recorder = self._transitions.recorder
        if not self._resume():
            self._reset(None, None)
        self._fresh = False
        try:
            self._schedule.run(self._decide)
        except schedules.Refused as refused:
            recorder.keep()
            self._whole = not self._episodic
            raise refused.__cause__ from refused.__cause__.__cause__  # type: ignore[misc,union-attr]
        except BaseException:
            recorder.drop()
            raise
        # Envs past their share are in episodes whose start was not stored.
        self._whole = not self._episodic or bool(self._tally.owed.any())
        recorder.finish()

    def _resume(self) -> bool:
        """Begin a change by storing the steps that a limiter held back. Says whether the episodes can go on."""
        whole, self._whole, recorder = self._whole, False, self._transitions.recorder
        try:
            recorder.resume()
        except RateLimited:
            self._whole = whole
            raise
        except BaseException:
            recorder.drop()
            raise
        return whole

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        seed = self._seed if seed is None else seed
        obs, info = self._envs.reset(seed, options)
        if seed is not None:
            self._seed_actions(seed)
        self._schedule.restart(self._transitions.after_reset(obs, info))
        self._seed = None

    def _seed_actions(self, seed: int | None) -> None:
        envs = self._envs
        self._random = random_actions(envs.actions, envs.num_envs, seed, envs.traits.first_env, envs.traits.draw)

    # Deciding

    def _decide(self, ready: Ready, resets: bool) -> tuple[list[Decided], Any]:
        live = None
        if (ended := ready.ended) is not None:
            if resets:
                ready = self._transitions.reset_ended(ready, self._pass_context)
            elif not len(live := (~ended).nonzero()[0]):
                return [], self._envs.actions.take(self._filler, np.zeros(len(ready.ids), np.intp))
        if self._transitions.recorder.unstarted:
            self._transitions.start_segments(ready, live)
        decision = self._ask(ready, live)
        if self._filler is None:
            # A filler step ignores its action, but a wrapper may look at it. A real one has the policy's dtype.
            self._filler = self._envs.actions.take(decision.action, np.zeros(1, np.intp))
        if live is None:
            return [(None, decision)], decision.action
        source = np.zeros(len(ready.ids), np.intp)
        source[live] = np.arange(len(live))
        return [(live, decision)], self._envs.actions.take(decision.action, source)

    def _ask(self, ready: Ready, live: np.ndarray | None) -> Decision:
        envs, (ids, obs, info, _) = self._envs, ready
        if live is not None:
            ids = ids[live]
        if self.policy is None:
            return Decision(self._random(ids))
        obs = envs.shown_obs(obs if live is None else envs.observations.take(obs, live))
        if self._pass_context:
            info = envs.shown_info(info if live is None else infos.take(info, live))
            answer = self.policy(obs, Context(ids + envs.traits.first_env, self._tally.first(ids), info))
        else:
            answer = self.policy(obs)
        return checked(answer, envs.actions, ids, envs.traits.first_env)
