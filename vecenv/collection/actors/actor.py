"""One actor, inside its worker: a policy and a `Driver` over the worker's env group, collecting into chunks."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv.buffers.intake.chunks import Chunk, ChunkSink, Stamps
from vecenv.collection import action_masks
from vecenv.collection.actors.actor_envs import ActorEnvs, EnvsFailed
from vecenv.collection.actors.messages import Blueprint, Collect, CollectResult, LoadActor, Quota, Reset, Setup
from vecenv.collection.actors.policy import ActorPolicy
from vecenv.collection.actors.randomness import derived, seed_globals
from vecenv.collection.actors.weights import Shipped
from vecenv.collection.driver import Driver
from vecenv.collection.probing import Traits
from vecenv.collection.stats import Goal, Totals
from vecenv.data.packing import Packed, pack_for_parent, unpack
from vecenv.envs.arguments import RebuildSpec, Result, Rules
from vecenv.envs.host import GroupHost
from vecenv.envs.results import BlockPlan, ResultBlock
from vecenv.errors import SpaceMismatch
from vecenv.failures import Failure


class Actor(GroupHost):
    def __init__(self, blueprint: Packed, rules: Rules, make_group: Any, status: Any, remote: bool) -> None:
        super().__init__(make_group, status, remote)
        self._blueprint: Blueprint = unpack(blueprint)
        self._rules, self._status, self._remote, self.ids = rules, status, remote, self.group.ids
        self._policy = ActorPolicy(self._blueprint, self.ids, status, remote, rules.most_steps > 0)
        self._driver: Any = None
        self._totals = Totals()
        self._sink_number = 0
        self._sink: Any = None
        self._borrower: Any = None
        self._quota = Quota(0, 0, 1, 0.0)
        self._reset: Reset | None = None  # new episodes are to start
        self._replaces_one = False  # a lost actor, and has yet to hear of a quota
        self._halted: Callable[[], bool] = bool
        self._start = 0  # the envs' count of steps when the quota began
        self._feed: Any = None  # of the quota's jobs
        # After a restart, chunks start small. Else an env that often crashes would never get a step home.
        self._most_rounds = float("inf")
        self._rejoins: tuple[int, ...] = ()  # rows whose episodes were brought back, until a chunk has said so
        self._rejoined_quota = -1  # the number of the quota that a lost worker had begun

    # What the parent calls

    def build(self) -> Any:
        self._seed_builds()
        return super().build()

    def open(self, setup: Setup) -> None:
        """In place of `attach`: results stay in this process."""
        plan = BlockPlan.fit(setup.observations, setup.actions, len(self.ids), 1, setup.reward_shape)
        self._setup, self._env = setup, ActorEnvs(self.group, ResultBlock(plan), self._rules.keep_going)
        masked = self._blueprint.make_policy is None and bool(action_masks.maskable(setup.actions))
        self._reads_infos = self._blueprint.takes_context or masked  # random actions look there for a mask
        # Then a step can be taken in a later chunk than it was decided in, and envs do not move in rounds.
        self._plans_ahead = setup.first_ready or self._blueprint.chunk is not None
        self._stamps = Stamps(len(self.ids))

    def prepare(self, index: int, weights: Shipped | None) -> Result | None:
        """Make the policy, and load these. The answer is whether it takes weights, and the envs run side by side."""
        return self._answer(lambda: (self._prepare(index, weights), self.group.concurrent))

    def save(self, index: int, newest_weights: int) -> Result | None:
        return self._answer(lambda: (self._progress(), self._policy.saved(newest_weights)))

    def load(self, index: int, request: Packed) -> Result | None:
        return self._answer(lambda: self._load(index, unpack(request)))

    def ping(self) -> None:
        pass

    def close(self) -> list[Failure]:
        self._use_feed(None)
        return super().close()

    def _answer(self, work: Callable[[], Any]) -> Result | None:
        try:
            return self.reported(Result({self.ids.start: pack_for_parent(work())}))
        except Exception as error:
            return self.reported(Result(failures=(Failure(error, [*self.ids], "policy"),)))

    def _seed_builds(self) -> None:
        """For envs that draw from a global stream as they are built."""
        if self._remote:
            seed_globals(derived(self._policy.seed, self.ids.start, 1))

    def _prepare(self, index: int, weights: Shipped | None) -> bool:
        try:
            self._policy.ready(index, weights)
        except Exception:
            self._policy.hosted = None  # it may have taken some of the weights
            if self._driver is not None:
                self._reset = self._reset or Reset()  # its memory of the episodes goes with it
            raise
        return self._policy.hosted is not None and hasattr(self._policy.hosted.function, "load_state_dict")

    # Going on after a load, or after the loss of a worker

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> Result | None:
        if self._driver is None or self._policy.hosted is None:
            self._policy.seed = next(iter(specs.values())).seed
        if self._driver is None:
            self._replaces_one = True
            self._seed_builds()
        self._most_rounds = 1.0
        self._env.rebuild(specs)
        saved = [spec.record and spec.record.actor_state for spec in specs.values()]
        if self._driver is None and len(saved) == len(self.ids) and all(one and one["whole"] for one in saved):
            self._go_on(saved, self._env.came_back(), [{}] * len(saved))
            self._rejoined_quota = saved[0]["quota"]
            self._annotate()
        return self.reported(None)

    def _load(self, index: int, request: LoadActor) -> bool:
        self._env.mend()
        self._rejoined_quota, self._rejoins, self._reset = -1, (), Reset()  # which stands if the policy fails
        saved, progress, same = request.saved, request.progress, self._policy.load(index, request)
        if progress is None:
            self._driver, self._sink_number, self._reset = self._make_driver(), 0, None
        else:
            lost = bool(saved.unsaved) or (saved.remembers and not same)
            self._go_on([one | {"whole": one["whole"] and not lost} for one in progress], request.exact, request.infos)
        self._annotate()
        return same or self._policy.hosted is None

    def _go_on(self, progress: list[dict[str, Any]], exact: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """The next request brings a new sink, whose first chunk tells the parent which segments it continues."""
        self._driver, self._sink_number, self._sink, self._reset = self._make_driver(), 0, None, None
        self._driver.go_on(self._env.last_observations(), progress, exact, infos)
        self._rejoins = tuple(row for row, one in enumerate(progress) if exact[row] and one["linked"])

    def _progress(self) -> list[dict[str, Any]]:
        driver = self._driver or self._make_driver()
        links = driver.recorder.links() if isinstance(self._sink, ChunkSink) else np.full(len(self.ids), -1)
        whole = not (self._reset or self._env.broken or self._env.in_flight()) and driver.goes_on()
        common = {"whole": whole, "policy_seed": self._policy.seed}
        linked = {*(links >= 0).nonzero()[0], *self._rejoins}
        return [one | common | {"linked": row in linked} for row, one in enumerate(driver.progress())]

    def _annotate(self) -> None:
        """Have the parent's copy of the journal hold all that a new worker needs."""
        if self._rules.keep_going and self._rules.most_steps:
            quota = max(self._quota.number, self._rejoined_quota)
            # A new worker has a new policy, which must not inherit an episode that the last one knew more of.
            cut = {"whole": False} if self._policy.hosted is not None and self._policy.hosted.remembers() else {}
            self.group.annotate([one | {"quota": quota} | cut for one in self._progress()])

    # Collecting

    def collect(self, request: Collect) -> Result | None:
        """Its values are the envs that took a real step, and a packed `CollectResult`."""
        env, steps, result = self._env, self._env.steps, None
        try:
            if not self._follow(request):
                result = CollectResult(self._held(), untold=True)
            elif not env.broken and not self._finished():
                self._advance(request)
        except EnvsFailed:
            pass
        except Exception as error:
            ours = isinstance(error, SpaceMismatch) or not self._status[0]
            env.note([Failure(error, [*self.ids], "policy" if self._status[0] else "add", ours=ours)])
            self._policy.hosted = None
        except BaseException:
            self.group.interrupted()
            raise
        try:
            packed = pack_for_parent(result or self._result())
        except Exception as error:
            problem = f"the policy's extras or the envs' infos cannot be pickled between processes ({error!r})"
            return Result(failures=(Failure.named(problem, [*self.ids], "policy", error),))
        self._annotate()
        stepped, failures = env.stepped.nonzero()[0] + self.ids.start, tuple(env.failures)
        env.failures, env.stepped[:] = [], False
        if env.steps > steps:
            self._most_rounds *= 2
        return self.reported(Result((stepped, packed), None, failures))

    def _advance(self, request: Collect) -> None:
        self._policy.ready(request.actor, request.weights)
        if not self._feed and (self._reset or not self._driver.goes_on()):
            self._rejoins = ()
            self._env.settle()
        if not self._feed and (reset := self._reset):
            self._policy.streams.drew()  # the group seeds the global streams too, which is no draw
            recorded = reset.options and [unpack(reset.options[i]) for i in self.ids]
            self._driver.reset(reset.seed, reset.options, recorded or None)
            if reset.seed is not None:
                self._policy.streams.note_seeded()
            self._reset = None
        self._halted = self._halt_of(request.quota)
        if self._quota.rounds or self._env.in_flight():
            self._driver.advance()

    def _follow(self, request: Collect) -> bool:
        """Take in what is new in a request. Says whether the actor then knows all that it needs."""
        if request.sink is not None and request.sink_number != self._sink_number:
            self._use_sink(unpack(request.sink), request.version)
            self._sink_number = request.sink_number
        if request.sink_number != self._sink_number:
            return False
        if self._borrower is not None:
            self._borrower.receive(request.granted)
        if request.quota.number != self._quota.number:
            self._aim(request.quota)
        if self._feed:
            self._feed.dealt = request.dealt
        self._stamps.version, weights = request.version, request.weights
        return weights is None or weights.loadable() or self._policy.has(weights.number)

    def _use_sink(self, plan: Any, version: int | None) -> None:
        self._driver = self._driver or self._make_driver()
        if self._env.in_flight():  # those steps go on from what the last sink had
            self._env.settle()
            self._reset = self._reset or Reset()
        self._sink, self._borrower = (None, None) if plan is None else plan.open()
        if isinstance(self._sink, ChunkSink) and self._plans_ahead and version is not None:
            self._sink.stamps, self._stamps.of_env[:] = self._stamps, version
        self._halted = bool  # the last one refers to the old sink's memory
        self._totals.take()  # of rows that an interrupt left in the old sink
        self._driver.buffer = self._sink
        self._env.wants_infos = self._reads_infos or (plan is not None and bool(plan.config.info_keys))

    def _aim(self, quota: Quota) -> None:
        self._quota, self._start = quota, self._env.steps - quota.done * len(self.ids)
        self._use_feed(quota.jobs and unpack(quota.jobs))
        each = int(quota.rounds) - quota.done if self._plans_ahead and 0 < quota.rounds < math.inf else None
        if self.group.batched:  # whose envs cannot wait for each other
            each = None
        goal = Goal(None, quota.owed, lambda: self._halted(), jobs=self._feed, each=each, lingers=quota.rounds > 0)
        midway = quota.number == self._rejoined_quota
        self._driver.aim(goal, self._totals, midway)
        if (reset := quota.reset) and not midway:
            # The lost one may have had this seed, and played it.
            self._reset = Reset(None, reset.options) if self._replaces_one else reset
            if self._reset.reseeds:
                self._policy.renew(reset.seed)
        self._replaces_one = False
        self._env.report_again()

    def _use_feed(self, feed: Any) -> None:
        last, self._feed = self._feed, feed
        if last and last.observer is not None:
            last.observer.close()

    def _make_driver(self) -> Driver:
        env, blueprint, batched = self._env, self._blueprint, self.group.batched
        traits = Traits(
            self._setup.mode,
            bare=True,
            ours=True,
            kinds=env.kinds if self._rules.keep_going or batched else None,
            first_env=self.ids.start,
            draw=env.draw,
            reward_shape=env.reward_shape,
            unscaled=env.unscaled_rewards,
            batched=batched,
        )
        return Driver(
            env,
            traits,
            None if blueprint.make_policy is None else self._policy,
            seed=self._policy.seed,
            wait_num=1 if self._setup.first_ready else None,
            pass_context=blueprint.takes_context,
            initial_state=blueprint.initial_state,
            chunk=blueprint.chunk,
            on_decide=self._stamps.note if self._plans_ahead else None,
        )

    def _halt_of(self, quota: Quota) -> Callable[[], bool]:
        """When this request's chunk ends."""
        env, borrower, status, done = self._env, self._borrower, self._status, self._done()
        rounds = min(quota.rounds, done - done % quota.block + quota.block, done + self._most_rounds)
        last = self._start + rounds * env.num_envs
        due = getattr(self._sink, "due", bool)
        env.deadline = deadline = time.perf_counter() + quota.seconds

        def halted() -> bool:
            status[1] += 1
            if env.steps >= last or env.broken or time.perf_counter() > deadline or due():
                return True
            return borrower is not None and not borrower.has_room(env.num_envs)

        return halted

    def _done(self) -> int:
        """Rounds of the quota."""
        return (self._env.steps - self._start) // len(self.ids)

    def _finished(self) -> bool:
        if (self._reset and self._quota.reset) or self._env.in_flight():
            return False
        if self._quota.owed is not None:
            return not self._driver.owed.any()
        return self._done() >= self._quota.rounds

    def _held(self) -> Any:
        return {} if self._borrower is None else self._borrower.held()

    def _result(self) -> CollectResult:
        if self._driver is None:
            return CollectResult({}, untold=True)
        chunk = self._sink.take() if self._sink is not None and len(self._sink) else None
        if isinstance(chunk, Chunk) and self._rejoins:
            chunk.rejoins, self._rejoins = self._rejoins, tuple({*self._rejoins} - {*chunk.env_id.tolist()})
        owed, stats = None if self._quota.owed is None else self._driver.owed, self._totals.take()
        progress = self._done(), owed, self._finished(), self._env.in_flight()
        return CollectResult(self._held(), False, chunk, stats, *progress)
