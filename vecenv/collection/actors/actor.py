"""One actor, inside its worker: a policy and a `Driver` over the worker's env group, collecting into chunks.

It stands between the worker's message loop and the group, to which it passes every request that is not its own.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv import system
from vecenv.collection.actors.group_env import EnvsFailed, GroupEnv
from vecenv.collection.actors.messages import ActorInfo, Collect, Harvest, Prepare, Quota
from vecenv.collection.actors.weights import Shipped
from vecenv.collection.driver import Driver
from vecenv.collection.probing import Traits
from vecenv.collection.stats import Goal, Totals
from vecenv.errors import SpaceMismatch
from vecenv.packing import Packed, pack_for_parent, unpack
from vecenv.workers.env_group import EnvGroup
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import Collected, Phase, Reply, Request, Rules, Verb
from vecenv.workers.results import BlockPlan, ResultBlock


class Actor:
    def __init__(
        self, make_policy: Packed | None, pass_context: bool, group: EnvGroup, rules: Rules, status: Any, remote: bool
    ) -> None:
        """`status` is the group's: its first word is the mark, and the second counts to show that the worker lives."""
        self._make_policy, self._pass_context = make_policy, pass_context
        self._group, self._rules, self._status, self._remote = group, rules, status, remote
        self.ids, self.envs = group.ids, group.envs
        self._seed: int | None = None  # the runner's; after a restart, the first env's new one
        self._policy: Any = None
        self._weights = 0  # the number of the set that the policy has
        self._driver: Any = None
        self._totals = Totals()
        self._sink_number = 0
        self._sink: Any = None
        self._borrower: Any = None
        self._quota = Quota(0, 0, 1, 0.0, False)
        self._fresh = False  # new episodes are to start
        self._halted: Callable[[], bool] = bool
        self._start = 0  # the env's count of rounds when the quota began
        # After a restart, chunks start small. Else an env that often crashes would never get a step home.
        self._most_rounds = float("inf")

    def attach(self, block: ResultBlock, rows: slice) -> None:
        """Of the block, only the layouts count: results stay in this process."""
        like = block.plan
        plan = BlockPlan.fit(like.observations, like.actions, len(self.ids), 1, like.reward_shape)
        self._env = GroupEnv(self._group, ResultBlock(plan), self._rules.keep_going)

    def close(self) -> list[Failure]:
        return self._group.close()

    def handle(self, request: Request) -> Reply | None:
        try:
            if request.verb is Verb.COLLECT:
                return self._collect(request.payload)
            if request.verb is Verb.PREPARE:
                return self._prepare(request.payload)
            if request.verb is Verb.REBUILD:
                if self._driver is None or self._policy is None:
                    self._seed = next(iter(request.payload.values())).seed
                self._most_rounds = 1.0
                self._env.rebuild(request.payload)
                return None
            return self._group.handle(request)
        finally:
            self._status[0] = 0

    # The policy

    def _prepare(self, request: Prepare) -> Reply:
        if self._driver is None and self._seed is None:
            self._seed = request.seed
        try:
            self._ready_policy(request.actor, request.weights)
        except Exception as error:
            self._policy = None  # it may have taken some of the weights
            return Reply(failures=(Failure(error, [*self.ids], "policy"),))
        answer = hasattr(self._policy, "load_state_dict"), _can_open(request.probe)
        return Reply({self.ids.start: pack_for_parent(answer)})

    def _ready_policy(self, index: int, weights: Shipped | None) -> None:
        if self._policy is None and self._make_policy is not None:
            self._status[0] = Phase.MAKE_POLICY.mark(self.ids.start)
            seed = int(np.random.SeedSequence(self._seed, spawn_key=(index, 0)).generate_state(1)[0] >> 1)
            make_policy = unpack(self._make_policy)
            if self._remote:
                _seed_globals(seed)
            policy = make_policy(ActorInfo(index, seed, np.array(self.ids)))
            if not callable(policy):
                raise TypeError(f"make_policy must return a function from observations to actions, got {policy!r}")
            self._policy, self._weights = policy, 0
        if weights is not None and weights.number != self._weights:
            self._status[0] = Phase.POLICY.mark(self.ids.start)
            self._policy.load_state_dict(weights.load())
            self._weights = weights.number
        self._status[0] = 0

    def _act(self, *arguments: Any) -> Any:
        self._status[0] = Phase.POLICY.mark(self.ids.start)  # until the group marks its first env
        return self._policy(*arguments)

    # Collecting

    def _collect(self, request: Collect) -> Reply:
        env, rounds = self._env, self._env.rounds
        harvest = None
        with self._reporting_failures():
            if not self._follow(request):
                harvest = Harvest(self._held(), untold=True)
            elif not env.broken and not self._finished():
                self._ready_policy(request.actor, request.weights)
                self._halted = self._halt_of(request.quota)
                if self._fresh:
                    self._driver.reset()
                    self._fresh = False
                self._driver.advance()
        try:
            packed = pack_for_parent(harvest or self._harvest())
        except Exception as error:
            problem = f"the policy's extras or the envs' infos cannot be pickled between processes ({error!r})"
            return Reply(failures=(Failure.named(problem, [*self.ids], "policy", error),))
        stepped = [*self.ids] if env.rounds > rounds else [*env.stepped]
        failures, env.failures, env.stepped = tuple(env.failures), [], set()
        self._most_rounds *= 1 + (env.rounds > rounds)
        return Reply(Collected(stepped, packed), None, failures)

    @contextlib.contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except EnvsFailed:
            pass
        except Exception as error:
            ours = isinstance(error, SpaceMismatch) or not self._status[0]
            self._env.note([Failure(error, [*self.ids], "policy" if self._status[0] else "add", ours=ours)])
            self._policy = None

    def _follow(self, request: Collect) -> bool:
        """Take in what is new in a request. Says whether the actor then knows all that it needs."""
        if request.sink is not None and request.sink_number != self._sink_number:
            if self._driver is None:
                self._driver = self._make_driver()
            plan = unpack(request.sink)
            self._sink, self._borrower = (None, None) if plan is None else plan.open()
            self._halted = bool  # the last one refers to the old sink's memory
            self._totals.take()  # of rows that an interrupt left in the old sink
            self._driver.buffer, self._sink_number = self._sink, request.sink_number
            self._env.wants_infos = self._pass_context or (plan is not None and bool(plan.config.info_keys))
        if request.sink_number != self._sink_number:
            return False
        if self._borrower is not None:
            self._borrower.receive(request.granted)
        if request.quota.number != self._quota.number:
            self._quota, self._start = request.quota, self._env.rounds - request.quota.done
            self._driver.aim(Goal(None, request.quota.owed, lambda: self._halted()), self._totals)
            self._fresh |= request.quota.fresh
            self._env.report_again()
        weights = request.weights
        return weights is None or weights.loadable() or (self._policy is not None and weights.number == self._weights)

    def _make_driver(self) -> Driver:
        traits = Traits(AutoresetMode.SAME_STEP, True, True, self._rules.keep_going, self.ids.start, self._env.draw)
        policy = None if self._make_policy is None else self._act
        return Driver(self._env, traits, policy, seed=self._seed, pass_context=self._pass_context)

    def _halt_of(self, quota: Quota) -> Callable[[], bool]:
        """When this request's chunk ends."""
        env, borrower, status, done = self._env, self._borrower, self._status, self._env.rounds - self._start
        last = self._start + min(quota.rounds, done - done % quota.block + quota.block, done + self._most_rounds)
        deadline, first = time.perf_counter() + quota.seconds, env.rounds

        def halted() -> bool:
            status[1] += 1
            if env.rounds >= last or env.broken or (env.rounds > first and time.perf_counter() > deadline):
                return True
            return borrower is not None and not borrower.has_room(env.num_envs)

        return halted

    def _finished(self) -> bool:
        if self._quota.owed is not None:
            return not self._driver.owed.any()
        return self._env.rounds - self._start >= self._quota.rounds

    def _held(self) -> Any:
        return {} if self._borrower is None else self._borrower.held()

    def _harvest(self) -> Harvest:
        if self._driver is None:
            return Harvest({}, untold=True)
        chunk = self._sink.take() if self._sink is not None and len(self._sink) else None
        owed = None if self._quota.owed is None else self._driver.owed
        done = self._env.rounds - self._start
        return Harvest(self._held(), False, chunk, self._totals.take(), done, owed, self._finished())


def _can_open(handle: Any) -> bool:
    try:
        os.close(system.open_shared(handle))
    except (OSError, TypeError):
        return False
    return True


def _seed_globals(seed: int) -> None:
    """The process is the actor's own, so a policy that draws from a library's global stream is repeatable too."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
