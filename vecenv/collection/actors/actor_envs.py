"""An actor's group as the vector env that its `Driver` steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv.collection.random_actions import sampled_by_env
from vecenv.data import infos
from vecenv.data.packing import Packed, Unsendable, pack_copy, pack_data, unpack
from vecenv.envs.arguments import Call, RebuildSpec, ResetArgs
from vecenv.envs.env_list import EnvList
from vecenv.envs.results import SPARE, Kind, ResultBlock
from vecenv.failures import Failure, Phase
from vecenv.runner import inputs


class EnvsFailed(Exception):
    """There is no result to go on with. The `failures` say why."""


class ActorEnvs:
    """The group resets in the same step, so every batch has all of its envs, and they all take a real step."""

    def __init__(self, group: EnvList, block: ResultBlock, keep_going: bool) -> None:
        self._group, self._block, self._keep_going = group, block, keep_going
        group.attach(block, slice(None))
        self._actions, self._row_of = block.plan.actions, {i: row for row, i in enumerate(group.ids)}
        self.num_envs, self.reward_shape = len(group.ids), block.plan.reward_shape
        self.single_observation_space, self.single_action_space = block.plan.observations.space, self._actions.space
        self.wants_infos = True  # else only those of steps that end an episode are read
        self.failures: list[Failure] = []  # for the actor to report. The parent then has those envs rebuilt, or stops
        self.broken: dict[int, Failure] = {}  # failed, and not yet rebuilt
        self.rounds = 0  # in which every env took a real step
        self.stepped: set[int] = set()  # envs that have taken one, since the actor last cleared this
        self._rebuilt: set[int] = set()  # and not reset or stepped since

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        """Each of these envs' next step ends its episode as lost, unless its spec lets it be played back."""
        layout = self._block.plan.observations
        blank = pack_data(layout.unflatten([column[0] for column in layout.empty(1)]))  # that step is never stored
        lost = {i: spec._replace(mid_episode=True, last_obs=blank) for i, spec in specs.items()}
        self._group.rebuild(lost)
        self.broken = {i: failure for i, failure in self.broken.items() if i not in specs}
        journal = self._group.journal
        self._rebuilt.update(i for i in specs if journal[i].unresumable_reason)  # the others were played back

    def came_back(self) -> np.ndarray:
        """After `rebuild`, the mask of the envs that are where they were."""
        return ~np.isin(self._group.ids, [*self._rebuilt])

    def last_observations(self) -> Any:
        self._group.reset(None, SPARE, ResetArgs({}, {}))
        return self._observations(SPARE)

    def mend(self) -> None:
        """The group has been loaded."""
        self.failures, self.broken, self._rebuilt = [], {}, set()

    def reset(self, seed: int | None = None, options: Mapping[int, Packed] | None = None) -> tuple[Any, dict[str, Any]]:
        """With no options, each env gets its own. A rebuilt one takes its new seed: the old may be what broke it."""
        seeds = {i: None if seed is None or i in self._rebuilt else seed + i for i in self._group.ids}
        result = self._group.reset(None, SPARE, ResetArgs(seeds, options or {}, standing=options is None))
        if result.failures:
            self.note(result.failures)
            raise EnvsFailed
        self._rebuilt.clear()
        return self._observations(SPARE), self._info(result.values, "reset")

    def step(self, actions: Any) -> tuple[Any, ...]:
        block, ids, layout = self._block, self._group.ids, self._actions
        # The driver has checked their shapes.
        plain = type(actions) is np.ndarray and actions.dtype in inputs.SHAREABLE
        columns = [actions] if plain else inputs.check_actions(layout, actions, ids)
        parts = inputs.action_parts(columns, slice(None), False, pack_copy)
        slot = block.free_slot()
        result = self._group.step(None, slot, parts)
        reward, terminated, truncated = block.reward.copy(), block.terminated.copy(), block.truncated.copy()
        info: dict[str, Any] = {}
        if result is not None and result.failures:
            self.note(result.failures)
            if not self._keep_going or any(failure.ours for failure in result.failures):
                raise EnvsFailed
        if result is not None and (self.wants_infos or not isinstance(result.values, tuple)):
            info = self._info(result.values, "step")
        if self.broken or self._rebuilt:
            self.stepped.update(ids[k] for k in np.flatnonzero(block.kind == Kind.STEP))
            self._rebuilt.clear()
        else:
            self.rounds += 1
        return self._observations(slot), reward, terminated, truncated, info

    def kinds(self, rows: np.ndarray) -> np.ndarray:
        return self._block.kind[rows]  # type: ignore[no-any-return]

    def unscaled_rewards(self, rows: np.ndarray) -> np.ndarray | None:
        """The last rewards of these rows, from beneath their NormalizeReward. None if no env has one."""
        rewards = self._block.unscaled_rewards(self._group.normalised)
        return None if rewards is None else rewards[rows]

    def draw(self, rows: list[int], seeds: list[int]) -> list[Any]:
        """Random actions from these envs' own action spaces."""
        own = {self._group.ids[row]: pack_data(seed) for row, seed in zip(rows, seeds, strict=True)}
        call = Call(Phase.CALL, "action_space.sample", pack_data((sampled_by_env, ())), own)
        result = self._group.apply([*own], call)
        if result.failures:
            self.note(result.failures)
            raise EnvsFailed
        return [unpack(result.values[i]) for i in own]

    def _observations(self, slot: int) -> Any:
        obs = self._block.observations(slot)
        return obs if self._block.plan.observations.fixed else pack_copy(obs)[0]  # objects are still the envs' own

    def _info(self, packed: Any, phase: str) -> dict[str, Any]:
        try:
            return infos.merge([packed] if packed else [], self.num_envs, self._row_of)
        except Unsendable as error:
            self.note([Failure.unsendable(error, phase)])
            raise EnvsFailed from error

    def note(self, failures: Any) -> None:
        self.failures += failures
        self.broken.update({i: failure for failure in failures for i in failure.env_ids})

    def report_again(self) -> None:
        """The parent has not had these envs rebuilt, so an interrupt cost it the result that told of them."""
        self.failures = [*dict.fromkeys(self.broken.values())]
