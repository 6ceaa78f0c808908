"""A worker's env group as the vector env that a `Driver` steps, inside that same worker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv import infos
from vecenv.collection.random_actions import sampled_by_env
from vecenv.packing import Packed, Unsendable, pack_copy, pack_data, unpack
from vecenv.runner import inputs
from vecenv.workers.env_group import EnvGroup
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import Call, Phase, RebuildSpec, Reply, Request, ResetArgs, Verb
from vecenv.workers.results import SPARE, ResultBlock


class EnvsFailed(Exception):
    """There is no result to go on with. The `failures` say why."""


class GroupEnv:
    """The group resets in the same step, so every batch has all of its envs, and they all take a real step."""

    def __init__(self, group: EnvGroup, block: ResultBlock, keep_going: bool) -> None:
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
        self._group.handle(Request(Verb.REBUILD, lost, list(specs)))
        self.broken = {i: failure for i, failure in self.broken.items() if i not in specs}
        journal = self._group.journal
        self._rebuilt.update(i for i in specs if journal[i].unresumable_reason)  # the others were played back

    def came_back(self) -> np.ndarray:
        """After `rebuild`, the mask of the envs that are where they were."""
        return ~np.isin(self._group.ids, [*self._rebuilt])

    def last_observations(self) -> Any:
        self._group.handle(Request(Verb.RESET, ResetArgs({}, pack_data(None))))
        return self._observations(SPARE)

    def mend(self) -> None:
        """The group has been loaded."""
        self.failures, self.broken, self._rebuilt = [], {}, set()

    def reset(self, seed: int | None = None, options: Mapping[int, Packed] | None = None) -> tuple[Any, dict[str, Any]]:
        """With no options, each env gets its own. A rebuilt one takes its new seed: the old may be what broke it."""
        seeds = {i: None if seed is None or i in self._rebuilt else seed + i for i in self._group.ids}
        requests = [Request(Verb.RESET, ResetArgs(seeds, pack_data(None), standing=True))]
        if options is not None:
            requests = [Request(Verb.RESET, ResetArgs({i: seed}, options[i]), [i]) for i, seed in seeds.items()]
        packs = []
        for request in requests:
            reply = self._group.handle(request) or Reply()
            if reply.failures:
                self.note(reply.failures)
                raise EnvsFailed
            packs.append(reply.values)
        self._rebuilt.clear()
        return self._observations(SPARE), self._info(packs, "reset")

    def step(self, actions: Any) -> tuple[Any, ...]:
        block, ids, layout = self._block, self._group.ids, self._actions
        # The driver has checked their shapes.
        plain = type(actions) is np.ndarray and actions.dtype in inputs.SHAREABLE
        columns = [actions] if plain else inputs.check_actions(layout, actions, ids)
        parts = inputs.action_parts(columns, slice(None), False, pack_copy)
        slot = block.free_slot()
        reply = self._group.handle(Request(Verb.STEP, parts, None, slot))
        reward, terminated, truncated = block.reward.copy(), block.terminated.copy(), block.truncated.copy()
        info: dict[str, Any] = {}
        if reply is not None and reply.failures:
            self.note(reply.failures)
            if not self._keep_going or any(failure.ours for failure in reply.failures):
                raise EnvsFailed
        if reply is not None and (self.wants_infos or not isinstance(reply.values, tuple)):
            info = self._info([reply.values], "step")
        if self.broken:  # their rows are as a rebuilt env's: not a step, and not to be stored
            self._group.handle(Request(Verb.RESET, ResetArgs({}, pack_data(None)), [*self.broken], slot))  # repeats obs
            failed = np.isin(ids, [*self.broken])
            terminated[failed] = truncated[failed] = False
            info["restarted"] = info["_restarted"] = failed | info.get("restarted", False)
        if self.broken or self._rebuilt:
            self.stepped.update(set(ids).difference(self.broken, self._rebuilt))
            self._rebuilt.clear()
        else:
            self.rounds += 1
        return self._observations(slot), reward, terminated, truncated, info

    def unscaled_rewards(self, rows: np.ndarray) -> np.ndarray | None:
        """The last rewards of these rows, from beneath their NormalizeReward. None if no env has one."""
        rewards = self._block.unscaled_rewards(self._group.normalised)
        return None if rewards is None else rewards[rows]

    def draw(self, rows: list[int], seeds: list[int]) -> list[Any]:
        """Random actions from these envs' own action spaces."""
        own = {self._group.ids[row]: pack_data(seed) for row, seed in zip(rows, seeds, strict=True)}
        call = Call(Phase.CALL, "action_space.sample", pack_data((sampled_by_env, ())), own)
        reply = self._group.handle(Request(Verb.APPLY, call, [*own])) or Reply()
        if reply.failures:
            self.note(reply.failures)
            raise EnvsFailed
        return [unpack(reply.values[i]) for i in own]

    def _observations(self, slot: int) -> Any:
        obs = self._block.observations(slot)
        return obs if self._block.plan.observations.fixed else pack_copy(obs)[0]  # objects are still the envs' own

    def _info(self, packs: list[Any], phase: str) -> dict[str, Any]:
        try:
            return infos.merge([packed for packed in packs if packed], self.num_envs, self._row_of)
        except Unsendable as error:
            self.note([Failure.unsendable(error, phase)])
            raise EnvsFailed from error

    def note(self, failures: Any) -> None:
        self.failures += failures
        self.broken.update({i: failure for failure in failures for i in failure.env_ids})

    def report_again(self) -> None:
        """The parent has not had these envs rebuilt, so an interrupt cost it the reply that told of them."""
        self.failures = [*dict.fromkeys(self.broken.values())]
