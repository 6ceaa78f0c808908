"""An actor's group as the vector env that its `Driver` steps, with a runner's `stepper`. Envs go by their rows."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.collection.random_actions import sampled_by_env
from vecenv.data import infos
from vecenv.data.episodes import Job
from vecenv.data.packing import Packed, Unsendable, pack_copy, pack_data, unpack
from vecenv.envs.arguments import Call, RebuildSpec, ResetArgs, Result
from vecenv.envs.results import SPARE, Kind, ResultBlock
from vecenv.failures import Failure, Phase
from vecenv.runner import calls, inputs


class EnvsFailed(Exception):
    """There is no result to go on with. The `failures` say why."""


class ActorEnvs:
    def __init__(self, group: Any, block: ResultBlock, keep_going: bool) -> None:
        self._group, self._block, self._keep_going = group, block, keep_going
        group.attach(block, slice(None))
        self._actions, self._row_of = block.plan.actions, {i: row for row, i in enumerate(group.ids)}
        self.num_envs, self.reward_shape = len(group.ids), block.plan.reward_shape
        self.single_observation_space, self.single_action_space = block.plan.observations.space, self._actions.space
        self.wants_infos = True  # else only those of steps that end an episode are read
        self.failures: list[Failure] = []  # for the actor to report. The parent then has those envs rebuilt, or stops
        self.broken: dict[int, Failure] = {}  # failed, and not yet rebuilt
        self.steps = 0  # real ones. Lockstep leaves out a round with a restart in it, so no env misses its share
        self.stepped = np.zeros(self.num_envs, bool)  # since the actor last cleared this
        self.deadline = 0.0  # after which `receive` waits for no slow env
        self._rebuilt: set[int] = set()  # and not reset or stepped since
        self._flying: dict[int, str] = {}  # the method that each of these envs is in
        self._arrived: list[tuple[Sequence[int], Result | None]] = []

    @property
    def stepper(self) -> ActorEnvs:
        return self

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        """Each of these envs' next step ends its episode as lost, unless its spec lets it be played back."""
        layout = self._block.plan.observations
        blank = pack_data(layout.unflatten([column[0] for column in layout.empty(1)]))  # that step is never stored
        lost = {i: spec._replace(announce=False, mid_episode=True, last_obs=blank) for i, spec in specs.items()}
        if len(specs) == self.num_envs:  # as when the policy has failed
            self.settle()
            self.failures = []
        self._group.rebuild(lost)
        self.broken = {i: failure for i, failure in self.broken.items() if i not in specs}
        self._rebuilt.update(i for i in specs if not self._group.played_back(i))

    def came_back(self) -> np.ndarray:
        """After `rebuild`, the mask of the envs that are where they were."""
        return ~np.isin(self._group.ids, [*self._rebuilt])

    def last_observations(self) -> Any:
        self._group.reset(None, SPARE, ResetArgs({}, {}))
        return self._observations(SPARE)

    def mend(self) -> None:
        """The group has been loaded."""
        self.settle()
        self.failures, self.broken, self._rebuilt = [], {}, set()

    def note(self, failures: Any) -> None:
        self.failures += failures
        self.broken.update({i: failure for failure in failures for i in failure.env_ids})

    def report_again(self) -> None:
        """The parent has not had these envs rebuilt, so an interrupt cost it the result that told of them."""
        self.failures = [*dict.fromkeys(self.broken.values())]

    # All the envs at once

    def reset(self, seed: int | None = None, options: Mapping[int, Packed] | None = None) -> tuple[Any, dict[str, Any]]:
        """With no options, each env gets its own. A rebuilt one takes its new seed: the old may be what broke it."""
        self.settle()
        seeds = {i: None if seed is None or i in self._rebuilt else seed + i for i in self._group.ids}
        result = self._sound(self._group.reset(None, SPARE, ResetArgs(seeds, options or {}, standing=options is None)))
        self._rebuilt.clear()
        return self._observations(SPARE), self._info([result.values], self._row_of, "reset")

    def step(self, actions: Any) -> tuple[Any, ...]:
        block, slot, info = self._block, self._block.free_slot(), {}
        result = self._group.step(None, slot, self._parts(actions, self._group.ids, [slice(None)])[0])
        if result is not None:
            self._bear(result.failures)
            if self.wants_infos or not isinstance(result.values, tuple):
                info = self._info([result.values], self._row_of, "step")
        if self.broken or self._rebuilt:
            self.stepped |= block.kind == Kind.STEP
            self._rebuilt.clear()
        elif self._group.batched:
            self._count(..., block.kind)
        else:
            self.steps, self.stepped[:] = self.steps + self.num_envs, True
        return self._observations(slot), block.reward.copy(), block.terminated.copy(), block.truncated.copy(), info

    # Some of them, which finish by themselves where they run side by side

    def send(self, actions: Any, rows: list[int], together: bool = False, hold: bool = False) -> None:
        ids = [self._group.ids[row] for row in rows]
        shares = [slice(k, k + 1) for k in range(len(ids))] if self._group.concurrent else [slice(None)]
        for share, parts in zip(shares, self._parts(actions, ids, shares), strict=True):
            self._start("step", ids[share], parts, False, hold)

    def send_resets(self, jobs: Mapping[int, Job]) -> None:
        """A job's `env` is packed."""
        for row, job in jobs.items():
            i = self._group.ids[row]
            envs = {} if job.env is None else {i: job.env}
            self._start("reset", [i], ResetArgs({i: job.seed}, {i: pack_data(job.options)}, envs=envs))

    def receive(self, count: int | None) -> tuple[list[int], tuple[Any, ...]]:
        """All that is in flight; or with a `count`, all that has finished once any env has, or at the deadline."""
        return self._receive(lambda: bool(self._flying) if count is None else self._awaits_any())

    def receive_steps(self) -> tuple[list[int], tuple[Any, ...]]:
        return self._receive(lambda: "step" in self._flying.values() or self._awaits_any())

    def in_flight(self) -> bool:
        return bool(self._flying or self._arrived)

    def settle(self) -> None:
        """Wait out and drop what is in flight."""
        if self._flying:  # an env answers in order. After an interrupt, it answers only what is asked anew
            self._group.reset([*self._flying], SPARE, ResetArgs({}, {}))
        arrived, self._arrived, self._flying = self._arrived, [], {}
        self.note([failure for _, result in arrived if result for failure in result.failures])

    def _start(self, method: str, ids: list[int], *args: Any) -> None:
        def arrive(result: Result | None) -> None:
            self._arrived.append((ids, result))
            self._flying.pop(ids[0], None)

        self._rebuilt.difference_update(ids)
        if self._group.concurrent:
            self._flying[ids[0]] = method
            self._group.start(method, ids, SPARE, *args, then=arrive)
        else:
            arrive(getattr(self._group, method)(ids, SPARE, *args))

    def _awaits_any(self) -> bool:
        return bool(self._flying) and not self._arrived and time.perf_counter() < self.deadline

    def _receive(self, waits: Callable[[], bool]) -> tuple[list[int], tuple[Any, ...]]:
        while waits():
            self._group.wait(0.01)
        block, arrived, self._arrived = self._block, self._arrived, []
        ids, results = sorted(i for some, _ in arrived for i in some), [result for _, result in arrived if result]
        rows = np.array(ids, np.intp) - self._group.ids.start
        self._bear([failure for result in results for failure in result.failures])
        if lost := [self._row_of[i] for i in self.broken]:  # a reset that fails writes nothing
            block.kind[lost], block.terminated[lost], block.truncated[lost] = Kind.LOST, False, False
        self._count(rows, block.kind[rows])
        info = self._info([result.values for result in results], {i: k for k, i in enumerate(ids)}, "step")
        outcome = block.reward[rows], block.terminated[rows], block.truncated[rows]
        return rows.tolist(), (self._observations(SPARE, rows), *outcome, info)

    # About their last results

    def kinds(self, rows: np.ndarray) -> np.ndarray:
        return self._block.kind[rows]  # type: ignore[no-any-return]

    def at_fault(self, rows: np.ndarray) -> np.ndarray:
        """Within an actor, an env is lost only by its own failure."""
        return np.ones(len(rows), bool)

    def unscaled_rewards(self, rows: np.ndarray) -> np.ndarray | None:
        """The last rewards of these rows, from beneath their NormalizeReward. None if no env has one."""
        rewards = self._block.unscaled_rewards(self._group.normalised)
        return None if rewards is None else rewards[rows]

    def draw(self, rows: list[int], seeds: list[int]) -> list[Any]:
        """Random actions from these envs' own action spaces."""
        own = {self._group.ids[row]: pack_data(seed) for row, seed in zip(rows, seeds, strict=True)}
        return self._apply([*own], Call(Phase.CALL, "action_space.sample", pack_data((sampled_by_env, ())), own))

    def render(self, env_ids: np.ndarray) -> list[Any]:
        call = Call(Phase.RENDER, "render", pack_data((calls.call, ("render", (), {}))), {})
        return self._apply([self._group.ids[row] for row in env_ids], call)

    def _apply(self, ids: list[int], call: Call) -> list[Any]:
        values = self._sound(self._group.apply(ids, call)).values
        return [unpack(values[i]) for i in ids]

    def _parts(self, actions: Any, ids: Sequence[int], shares: list[slice]) -> list[Any]:
        plain = type(actions) is np.ndarray and actions.dtype in inputs.SHAREABLE  # the driver has checked its shape
        columns = [actions] if plain else inputs.check_actions(self._actions, actions, ids)
        return [inputs.action_parts(columns, share, False, pack_copy) for share in shares]

    def _count(self, rows: Any, kinds: np.ndarray) -> None:
        real = (kinds != Kind.FILLER) & (kinds != Kind.LOST)
        self.steps += int(np.count_nonzero(real))
        self.stepped[rows] |= real

    def _observations(self, slot: int, rows: np.ndarray | None = None) -> Any:
        obs = self._block.observations(slot, rows)
        return obs if self._block.plan.observations.fixed else pack_copy(obs)[0]  # objects are still the envs' own

    def _info(self, packs: list[Any], row_of: Mapping[int, int], phase: str) -> dict[str, Any]:
        try:
            return infos.merge([one for one in packs if one], len(row_of), row_of)
        except Unsendable as error:
            self.note([Failure.unsendable(error, phase)])
            raise EnvsFailed from error

    def _bear(self, failures: Sequence[Failure]) -> None:
        """Of steps. The other envs' results are good where the failed ones will be rebuilt."""
        if failures:
            self.note(failures)
            if not self._keep_going or any(failure.ours for failure in failures):
                raise EnvsFailed

    def _sound(self, result: Result) -> Result:
        if result.failures:
            self.note(result.failures)
            raise EnvsFailed
        return result
