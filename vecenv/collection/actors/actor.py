"""One actor, inside its worker: a policy and a `Driver` over the worker's env group, collecting into chunks.

It stands between the worker's message loop and the group, to which it passes every request that is not its own.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv import system
from vecenv.collection.actors.group_env import EnvsFailed, GroupEnv
from vecenv.collection.actors.messages import ActorInfo, Collect, CollectResult, LoadActor, Prepare, Quota, Reset
from vecenv.collection.actors.randomness import Randomness, seed_globals
from vecenv.collection.actors.weights import Shipped
from vecenv.collection.driver import Driver
from vecenv.collection.probing import Traits
from vecenv.collection.stats import Goal, Totals
from vecenv.errors import SpaceMismatch
from vecenv.packing import Packed, pack_for_parent, unpack
from vecenv.workers.env_group import EnvGroup
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import Collected, Phase, RebuildSpec, Reply, Request, Rules, Verb
from vecenv.workers.results import BlockPlan, ResultBlock
from vecenv.workers.resuming.groups import ResumableGroup


class Actor:
    def __init__(
        self,
        make_policy: Packed | None,
        pass_context: bool,
        seed: int | None,
        group: EnvGroup,
        rules: Rules,
        status: Any,
        remote: bool,
    ) -> None:
        """`status` is the group's: its first word is the mark, and the second counts to show that the worker lives."""
        self._make_policy, self._pass_context = make_policy, pass_context
        self._group, self._rules, self._status, self._remote = group, rules, status, remote
        self.ids, self.envs = group.ids, group.envs
        self._seed = seed  # the runner's; after a restart, the first env's new one
        self._policy: Any = None
        self._weights = 0  # the number of the set that the policy has
        self._driver: Any = None
        self._totals = Totals()
        self._sink_number = 0
        self._sink: Any = None
        self._borrower: Any = None
        self._quota = Quota(0, 0, 1, 0.0)
        self._reset: Reset | None = None  # new episodes are to start
        self._replaces_one = False  # a lost actor, and has yet to hear of a quota
        self._halted: Callable[[], bool] = bool
        self._start = 0  # the env's count of rounds when the quota began
        # After a restart, chunks start small. Else an env that often crashes would never get a step home.
        self._most_rounds = float("inf")
        self._randomness: Randomness | None = None
        self._loaded_streams: Mapping[str, Any] = {}  # for a policy that is yet to be made
        self._rejoins: tuple[int, ...] = ()  # rows whose episodes were brought back, until a chunk has said so
        self._rejoined_quota = -1  # the number of the quota that a lost worker had begun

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
            if request.verb is Verb.BUILD:
                self._seed_builds()
            if request.verb is Verb.PREPARE:
                return self._prepare(request.payload)
            if request.verb is Verb.REBUILD:
                self._rebuild(request.payload)
                return None
            if request.verb is Verb.SAVE_ACTOR:
                streams = self._randomness.saved() if self._randomness else {}
                return Reply({self.ids.start: pack_for_parent((self._progress(), streams))})
            if request.verb is Verb.LOAD_ACTOR:
                return Reply({self.ids.start: pack_for_parent(self._load(unpack(request.payload)))})
            return self._group.handle(request)
        finally:
            self._status[0] = 0

    def _seed_builds(self) -> None:
        """For envs that draw from a global stream as they are built."""
        if self._remote:
            seed_globals(_derived(self._seed, self.ids.start, 1))

    # Going on after a load, or after the loss of a worker

    def _rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        if self._driver is None or self._policy is None:
            self._seed = next(iter(specs.values())).seed
        if self._driver is None:
            self._replaces_one = True
            self._seed_builds()
        self._most_rounds = 1.0
        self._env.rebuild(specs)
        saved = [spec.record and spec.record.rider for spec in specs.values()]
        if self._driver is None and len(saved) == len(self.ids) and all(one and one["whole"] for one in saved):
            self._go_on(saved, self._env.came_back(), [{}] * len(saved))
            self._rejoined_quota = saved[0]["quota"]
            self._annotate()

    def _load(self, request: LoadActor) -> bool:
        self._env.mend()
        self._rejoined_quota, self._rejoins = -1, ()
        streams, randomness = request.streams, self._randomness
        same = streams is not None and (randomness.load(streams) if randomness else not streams)
        seed = request.progress[0].get("policy_seed", self._seed) if request.progress else self._seed
        if not same:
            self._seed, self._policy, self._randomness, self._loaded_streams = request.seed, None, None, {}
        elif seed != self._seed or self._policy is None:  # `make_policy` may have built anything from its seed
            self._seed, self._policy, self._loaded_streams = seed, None, streams or {}
        if request.progress is None:
            self._driver, self._sink_number = self._make_driver(), 0
        else:
            self._go_on(request.progress, request.exact, request.infos)
        self._annotate()
        return same or self._make_policy is None

    def _go_on(self, progress: list[dict[str, Any]], exact: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """The next request brings a new sink, whose first chunk tells the parent which segments it continues."""
        self._driver, self._sink_number, self._sink, self._reset = self._make_driver(), 0, None, None
        self._driver.go_on(self._env.last_observations(), progress, exact, infos)
        self._rejoins = tuple(row for row, one in enumerate(progress) if exact[row] and one["linked"])

    def _progress(self) -> list[dict[str, Any]]:
        driver = self._driver or self._make_driver()
        links = np.full(len(self.ids), -1) if self._sink is None else driver.recorder.links()
        whole = not (self._reset or self._env.broken) and driver.goes_on()
        return [
            one | {"whole": whole, "policy_seed": self._seed, "linked": bool(links[row] >= 0) or row in self._rejoins}
            for row, one in enumerate(driver.progress())
        ]

    def _annotate(self) -> None:
        """Have the parent's copy of the journal hold all that a new worker needs."""
        if self._rules.keep_going and isinstance(self._group, ResumableGroup):
            quota = max(self._quota.number, self._rejoined_quota)
            self._group.annotate([one | {"quota": quota} for one in self._progress()])

    # The policy

    def _prepare(self, request: Prepare) -> Reply:
        try:
            self._ready_policy(request.actor, request.weights)
        except Exception as error:
            self._policy = None  # it may have taken some of the weights
            if self._driver is not None:
                self._reset = self._reset or Reset()  # its memory of the episodes goes with it
            return Reply(failures=(Failure(error, [*self.ids], "policy"),))
        answer = hasattr(self._policy, "load_state_dict"), _can_open(request.probe)
        return Reply({self.ids.start: pack_for_parent(answer)})

    def _ready_policy(self, index: int, weights: Shipped | None) -> None:
        if self._policy is None and self._make_policy is not None:
            self._status[0] = Phase.MAKE_POLICY.mark(self.ids.start)
            seed = _derived(self._seed, index, 0)
            make_policy = unpack(self._make_policy)
            if self._remote:
                seed_globals(seed)
            policy = make_policy(ActorInfo(index, seed, np.array(self.ids)))
            if not callable(policy):
                raise TypeError(f"make_policy must return a function from observations to actions, got {policy!r}")
            self._policy, self._weights, self._randomness = policy, 0, Randomness(policy, self._remote)
            self._randomness.load(self._loaded_streams)
            self._loaded_streams = {}
        if weights is not None and weights.number != self._weights:
            self._status[0] = Phase.POLICY.mark(self.ids.start)
            with _no_gradients():
                self._policy.load_state_dict(weights.load())
            self._weights = weights.number
        self._status[0] = 0

    def _act(self, *arguments: Any) -> Any:
        self._status[0] = Phase.POLICY.mark(self.ids.start)  # until the group marks its first env
        with _no_gradients():
            return self._policy(*arguments)

    # Collecting

    def _collect(self, request: Collect) -> Reply:
        env, rounds = self._env, self._env.rounds
        result = None
        with self._reporting_failures():
            if not self._follow(request):
                result = CollectResult(self._held(), untold=True)
            elif not env.broken and not self._finished():
                self._ready_policy(request.actor, request.weights)
                self._halted = self._halt_of(request.quota)
                if self._reset or not self._driver.goes_on():
                    self._rejoins = ()
                if self._reset:
                    self._driver.reset(*self._reset)
                    self._reset = None
                if self._quota.rounds:
                    self._driver.advance()
        try:
            packed = pack_for_parent(result or self._result())
        except Exception as error:
            problem = f"the policy's extras or the envs' infos cannot be pickled between processes ({error!r})"
            return Reply(failures=(Failure.named(problem, [*self.ids], "policy", error),))
        self._annotate()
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
            midway = request.quota.number == self._rejoined_quota
            self._driver.aim(Goal(None, request.quota.owed, lambda: self._halted()), self._totals, midway)
            if (reset := request.quota.reset) and not midway:
                # The lost one may have had this seed, and played it.
                self._reset = reset._replace(seed=None) if self._replaces_one else reset
            self._replaces_one = False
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
        if self._reset and self._quota.reset:
            return False
        if self._quota.owed is not None:
            return not self._driver.owed.any()
        return self._env.rounds - self._start >= self._quota.rounds

    def _held(self) -> Any:
        return {} if self._borrower is None else self._borrower.held()

    def _result(self) -> CollectResult:
        if self._driver is None:
            return CollectResult({}, untold=True)
        chunk = self._sink.take() if self._sink is not None and len(self._sink) else None
        if chunk is not None:
            chunk.rejoins, self._rejoins = self._rejoins, ()
        owed = None if self._quota.owed is None else self._driver.owed
        done = self._env.rounds - self._start
        return CollectResult(self._held(), False, chunk, self._totals.take(), done, owed, self._finished())


def _derived(seed: int | None, *key: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def _no_gradients() -> contextlib.AbstractContextManager[Any]:
    """A policy that keeps a tensor from step to step would otherwise keep the graph of every step."""
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else contextlib.nullcontext()


def _can_open(handle: Any) -> bool:
    try:
        os.close(system.open_shared(handle))
    except (OSError, TypeError):
        return False
    return True
