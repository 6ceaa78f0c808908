"""Asking the policy for the actions of a batch of envs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from vecenv.collection.envs import OwnEnvs
from vecenv.collection.memory import Memory
from vecenv.collection.plans import Decided
from vecenv.collection.policies import Context, Decision, checked
from vecenv.collection.random_actions import RandomActions
from vecenv.collection.transitions import Ready, Transitions
from vecenv.data import infos


class Decider:
    def __init__(self, envs: OwnEnvs, transitions: Transitions, memory: Memory | None, chunk: int | None) -> None:
        self._envs, self._transitions, self._memory, self.chunk = envs, transitions, memory, chunk
        self._tally, self._plans = transitions.tally, transitions.plans
        self.policy: Callable[..., Any] | None = None
        self.on_decide: Callable[[np.ndarray], None] | None = None  # is told the envs that are decided for
        self.filler: Any = None  # one action, for steps that ignore theirs
        self.unasked = False  # the episodes under way have had random actions, so the policy has no state for them
        self._seed: int | None = None

    @functools.cached_property
    def random(self) -> RandomActions:
        """Made when first needed, since thousands of streams take a while."""
        envs = self._envs
        return RandomActions(envs.actions, envs.num_envs, self._seed, envs.traits.first_env, envs.traits.draw)

    def seed_actions(self, seed: int | None) -> None:
        self._seed = seed
        vars(self).pop("random", None)

    def reads(self, info: dict[str, Any]) -> bool:
        return self._memory is not None or (self.policy is None and not self.random.info_keys.isdisjoint(info))

    def undecided(self, ready: Ready) -> np.ndarray:
        """The mask of the rows for which `plan` would ask."""
        empty = self._plans.left[ready.ids] == 0
        return empty if ready.ended is None else empty & ~ready.ended  # type: ignore[no-any-return]

    def decide(self, ready: Ready) -> tuple[list[Decided], Any]:
        """For a step that is taken at once: what was decided, and every row's action. Segments have been started."""
        live = None if ready.ended is None else (~ready.ended).nonzero()[0]
        if live is not None and not len(live):
            return [], self._fillers(ready)
        decision = self._ask(ready, live)
        return [(live, decision)], self._spread(ready, live, decision.action)

    def plan(self, ready: Ready) -> Any:
        """Every row's action, from the plans. Only the envs that have none are decided for."""
        live = None if ready.ended is None else (~ready.ended).nonzero()[0]
        if live is not None and not len(live):
            return self._fillers(ready)
        self._transitions.start_segments(ready)
        if len(rows := self.undecided(ready).nonzero()[0]):
            decision = self._ask(ready, None if len(rows) == len(ready.ids) else rows)
            self._plans.put(ready.ids[rows], decision, None if self.policy is None else self.chunk)
        return self._spread(ready, live, self._plans.next_actions(ready.ids if live is None else ready.ids[live]))

    def _fillers(self, ready: Ready) -> Any:
        return self._envs.actions.take(self.filler, np.zeros(len(ready.ids), np.intp))

    def _spread(self, ready: Ready, live: np.ndarray | None, actions: Any) -> Any:
        """Note the actions of the `live` rows, and give the others a real one too: a wrapper may look at it."""
        if self._memory is not None:
            self._memory.keep_actions(ready.ids if live is None else ready.ids[live], actions)
        if self.filler is None:
            self.filler = self._envs.actions.take(actions, np.zeros(1, np.intp))
        if live is None:
            return actions
        source = np.zeros(len(ready.ids), np.intp)
        source[live] = self._tally.everyone[: len(live)]
        return self._envs.actions.take(actions, source)

    def _ask(self, ready: Ready, rows: np.ndarray | None) -> Decision:
        envs, policy, memory, (ids, obs, info, _) = self._envs, self.policy, self._memory, ready
        began = perf_counter()
        if rows is not None:
            ids = rows if ids is self._tally.everyone and memory is None else ids[rows]
        if self.on_decide is not None:
            self.on_decide(ids)
        if policy is None:
            decision = Decision(self.random(ids, obs, info, rows))
            self.unasked = memory is not None and memory.stateful
        else:
            obs = envs.shown_obs(obs if rows is None else envs.observations.take(obs, rows), rows is not None)
            if memory is None:
                answer = policy(obs)
            else:
                answer = policy(obs, self._context(memory, ids, info if rows is None else infos.take(info, rows)))
            decision = checked(answer, envs.actions, ids, envs.traits.first_env, self.chunk)
            if memory is not None and memory.stateful:
                memory.keep_state(ids, decision.state)
            elif decision.state is not None:
                raise ValueError("the policy returned a state, which is kept only if you pass initial_state")
        self._tally.totals.seconds_in["policy"] += perf_counter() - began
        return decision

    def _context(self, memory: Memory, ids: np.ndarray, info: dict[str, Any]) -> Context:
        envs, first = self._envs, self._tally.first(ids)
        state, reward, action = memory.recall(ids, first)
        info, reward, action = envs.shown((info, reward, action))
        return Context(ids + envs.traits.first_env, first, info, state, reward, action)
