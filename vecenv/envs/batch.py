"""`Batched`, and the group that steps one native batch. Its results are copied column by column."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from vecenv.data import infos
from vecenv.data.layout import Misfit, object_array
from vecenv.data.packing import Packed, snapshot, unpack
from vecenv.envs import libraries, rewards
from vecenv.envs.arguments import (
    ActionPart,
    BatchDescription,
    Call,
    Description,
    Ids,
    RebuildSpec,
    ResetArgs,
    Result,
    Rules,
)
from vecenv.envs.batch_calls import answer
from vecenv.envs.group import Group, Refusal, seed_global_streams
from vecenv.envs.libraries import Info
from vecenv.envs.results import SPARE, Kind, ResultBlock
from vecenv.failures import SEVERAL, Failure, Phase
from vecenv.resume.journal import NEVER_RESET
from vecenv.resume.recorder import Resumption
from vecenv.resume.tracked import opened

_UNSAVED = "is in a native batch, whose state cannot be saved"


class Batched:
    """In place of an env: each worker holds one native batch, which is a `gymnasium.vector.VectorEnv`.

    `source` is a Gymnasium id or `EnvSpec` with a vector entry point, or a function that is given the `range` of a
    worker's env ids and returns a vector env of that many. `env_kwargs` go to either.
    """

    def __init__(self, source: str | EnvSpec | Callable[..., gym.vector.VectorEnv]) -> None:
        if not isinstance(source, (str, EnvSpec)) and not callable(source):
            raise TypeError(
                f"Batched takes a Gymnasium id, an EnvSpec, or a function from env ids to a vector env, got {source!r}"
            )
        self.source = source

    def __repr__(self) -> str:
        return f"Batched({self.source!r})"

    def __call__(self, ids: range | None = None, **kwargs: Any) -> Any:
        if ids is None:
            raise TypeError(f"{self} makes whole batches, so it cannot stand for one env here")
        if callable(self.source):
            return self.source(ids, **kwargs)
        return gym.make_vec(self.source, len(ids), vectorization_mode="vector_entry_point", **kwargs)

    def given(self, kwargs: Mapping[str, Any]) -> Batched:
        return Batched(functools.partial(self, **kwargs)) if kwargs else self


def are_batched(factories: Sequence[Any], rules: Rules) -> bool:
    """Whether these envs are all of one `Batched`. What batches cannot do is refused before any worker starts."""
    distinct = {id(factory): factory for factory in factories}.values()
    if not any(isinstance(factory, Batched) for factory in distinct):
        return False
    if len(distinct) > 1:
        raise ValueError("Batched cannot be one of a list of envs. Give it alone: its factory is told its env ids")
    if rules.most_steps:
        raise ValueError("resumable=True cannot be used with Batched: a native batch cannot be saved in mid-episode")
    if rules.threaded:
        raise ValueError("threaded=True cannot be used with Batched, whose envs step together. See worker_threads")
    if rules.autoreset_mode is AutoresetMode.DISABLED:
        raise ValueError("autoreset_mode='Disabled' cannot be used with Batched, which resets no subset of its envs")
    return True


class BatchGroup(Group):
    """Every reset and step is of all its envs, and so is every failure."""

    batched = True

    def __init__(self, ids: range, factories: Callable[[int], Any], rules: Rules, status: Any, remote: bool) -> None:
        super().__init__(ids, rules, status, remote)
        self._factories = factories
        # A worker's threads are capped through this variable, which ALE and EnvPool do not read.
        threads = os.environ.get("OMP_NUM_THREADS", "")
        self._threads = int(threads) if remote and threads.isdigit() else None
        self._batch: Any = None
        self._last_obs: Any = None  # None before the first reset
        self._spec: RebuildSpec | None = None  # its first env's, from a rebuild until the next reset
        self._owed: tuple[Any, Info] | None = None  # the result of a reset, to be given in place of the next step

    @property
    def normalised(self) -> list[int]:
        return [*self._rows] if self._batch and self._batch.taps else []

    def attach(self, block: ResultBlock, rows: slice) -> None:
        super().attach(block, rows)
        self._rewards, self._unscaled, self._kinds = block.reward[rows], block.unscaled[rows], block.kind[rows]
        self._terminated, self._truncated = block.terminated[rows], block.truncated[rows]

    def build(self) -> Result:
        try:
            envs = self._enter(Phase.CONSTRUCT).envs
            spaces = envs.single_observation_space, envs.single_action_space, rewards.space_of_batch(envs)
            batch = BatchDescription(self.autoreset_mode, libraries.fixed_seed(envs))
            first = Description(*spaces, dict(envs.metadata), envs.render_mode, bool(self._batch.taps), batch)
            return Result(dict.fromkeys(self.ids, self._pack_value(None)) | {self.ids[0]: self._pack_value(first)})
        except Exception as error:
            return Result(failures=(self._failure(None, error),))

    def reset(self, ids: Ids, slot: int, args: ResetArgs) -> Result:
        try:
            if self.ids[0] not in args.seeds:
                return self._result(slot, self._rows, self._show(slot, self._last_obs, {}), [], "reset")
            announce = self._spec is not None and self._spec.announce
            obs, info = self._reset([args.seeds[i] for i in self.ids], opened(args.options.get(self.ids[0])))
            self._set_outcome(Kind.LOST if announce else Kind.FILLER)
            return self._result(slot, self._rows, self._show(slot, obs, info, announce), [], "reset")
        except Exception as error:
            return self._failed(slot, error, "reset")

    def step(
        self, ids: Ids, slot: int, parts: Sequence[ActionPart] | None, timed: bool = False, hold: bool = False
    ) -> Result | None:
        try:
            if self._spec or self._owed or parts is None:
                info = self._step_after_rebuild(slot)
            else:
                info = self._step(slot, parts)
        except Exception as error:
            return self._failed(slot, error, "step")
        if info or not self.observations.fixed:
            return self._result(slot, self._rows, info, [], "step")
        return Result(finished=time.perf_counter()) if timed else None

    def apply(self, ids: Ids, call: Call) -> Result:
        named = self.ids if ids is None else ids
        try:
            values = answer(self._enter(call.phase).envs, self.ids, named, call)
            packed = {key: self._pack_value(value) for key, value in {id(one): one for one in values}.items()}
            return Result({i: packed[id(value)] for i, value in zip(named, values, strict=True)})
        except Exception as error:
            return Result(failures=(self._failure(None, error, call.name if call.phase is Phase.CALL else ""),))

    def set_reset_options(self, options: Mapping[int, Packed | None]) -> Result:
        problem = "set_reset_options cannot be used with Batched: a native batch resets its envs by itself"
        return Result(failures=(Failure.named(problem, [*self.ids], "call"),))

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        self._spec, self._owed, self._last_obs = specs[self.ids[0]], None, None
        self.close()  # it has failed already, so a second failure is no news
        if all(spec.last_obs is not None for spec in specs.values()):
            self._last_obs = self.observations.stack([unpack(specs[i].last_obs) for i in self.ids])  # type: ignore[arg-type]

    def capture(self, reason: str | None) -> Result:
        saved = {"unresumable_reason": NEVER_RESET if self._last_obs is None else _UNSAVED}
        return Result(dict.fromkeys(self.ids, self._pack_value(saved)))

    def restore(self, envs: Mapping[int, Resumption]) -> Result:
        if opened(envs[self.ids[0]].saved)["unresumable_reason"] == NEVER_RESET:
            return Result(dict.fromkeys(self.ids, self._pack_value((NEVER_RESET, {}))))
        try:
            info = self._show(SPARE, *self._reset([envs[i].seed for i in self.ids], None))
        except Exception as error:
            return Result(failures=(self._failure(None, error, "load_state_dict"),))
        self._set_outcome(Kind.FILLER)
        return self._each(self._rows, lambda k: (_UNSAVED, infos.row(info, k)), "its info")

    def close(self) -> list[Failure]:
        if self._batch is None:
            return []
        batch, self._batch = self._enter(Phase.CLOSE), None
        try:
            batch.envs.close()
        except Exception as error:
            return [self._failure(None, error)]
        self._status[0] = 0
        return []

    # Building

    def _enter(self, phase: Phase) -> Any:
        if self._batch is None:
            self._status[0] = Phase.CONSTRUCT.mark(SEVERAL)
            self._batch = self._checked(self._construct())
            for name, (assign, value) in self._spec.attributes.items() if self._spec else ():
                call = Call(Phase.CALL, name, ((assign, (name,)),), dict.fromkeys(self.ids, value), assign)
                answer(self._batch.envs, self.ids, self.ids, call)
        self._status[0] = phase.mark(SEVERAL)
        return self._batch

    def _construct(self) -> Any:
        factory, had_ale = self._factories(0), "ale_py" in sys.modules
        same_step = self.autoreset_mode is AutoresetMode.SAME_STEP and not self._keeps_its_mode()
        defaults = {"num_threads": self._threads or 0} | ({"autoreset_mode": "SameStep"} if same_step else {})
        with _ale_defaults(defaults):
            envs = factory(self.ids)
        if not had_ale and "ale_py" in sys.modules:  # the factory imported it, too late for the defaults
            envs.close()
            return self._construct()
        return envs

    def _keeps_its_mode(self) -> bool:
        return self._rules.hosted_policy or not self._rules.mode_stated

    def _checked(self, envs: Any) -> libraries.Driven:
        if not isinstance(envs, gym.vector.VectorEnv):
            raise TypeError(f"the factory of a Batched must return a gymnasium.vector.VectorEnv, got {envs!r}")
        if envs.num_envs != len(self.ids):
            raise ValueError(f"the factory was given {self.ids}, but returned num_envs={envs.num_envs}. Use len(ids)")
        if (own := libraries.declared_mode(envs)) is None:
            raise ValueError(
                f"{envs} declares no autoreset mode of its own, and a wrong guess would give false rows. Give it "
                "`metadata = {'autoreset_mode': 'NextStep'}`, or 'SameStep' or 'Disabled'"
            )
        batch = libraries.driven(envs, own)
        if batch.batch_size:
            raise ValueError(
                f"Batched steps all of a batch's envs together, but this one has batch_size={batch.batch_size}. Leave "
                "that out, or give the first-ready env to a Collector as it is"
            )
        if self._keeps_its_mode():
            self.autoreset_mode = AutoresetMode.SAME_STEP if own is AutoresetMode.DISABLED else own
        wanted = self.autoreset_mode
        if wanted is not own and not (wanted is AutoresetMode.SAME_STEP and batch.resets_some):
            raise ValueError(
                f"autoreset_mode={wanted.value!r} cannot be had from this batch, whose own is {own.value!r}. Make the "
                "batch in that mode, or leave autoreset_mode out"
            )
        return batch

    # Moving

    def _reset(self, seeds: list[int | None], options: Any) -> tuple[Any, Info]:
        batch = self._enter(Phase.RESET)
        if self._spec and seeds[0] is None:
            seeds = [self._spec.seed + k for k in self._rows]
        if self._remote and seeds[0] is not None:
            seed_global_streams(seeds[0])
        obs, info = batch.reset(batch.seeded(self.ids, seeds, self._threads), options)
        self._spec = self._owed = None
        return obs, self._columns_of(info)

    def _step(self, slot: int, parts: Sequence[ActionPart]) -> Info:
        batch = self._enter(Phase.STEP)
        columns = zip(self.actions.leaves, self._action_columns(self._rows, parts), strict=True)
        actions = self.actions.unflatten([np.asarray(one) if leaf.fixed else tuple(one) for leaf, one in columns])
        obs, reward, terminated, truncated, info = result = batch.step(actions)
        if terminated.shape != self._terminated.shape or truncated.shape != terminated.shape:
            raise Refusal(f"terminated and truncated must have shape {self._terminated.shape}, got {terminated.shape}")
        self._rewards[:] = rewards.conformed(reward, self._rewards.shape)
        self._terminated[:], self._truncated[:], self._kinds[:] = terminated, truncated, batch.kinds(result)
        if batch.taps:
            self._unscaled[:] = batch.unscaled(self._rewards)
        if self.autoreset_mode is AutoresetMode.NEXT_STEP or not (ended := terminated | truncated).any():
            return self._show(slot, obs, self._columns_of(info))
        if batch.mode is not AutoresetMode.SAME_STEP:
            return self._reset_ended(slot, obs, self._columns_of(info), ended)
        info = dict(info)
        if (key := libraries.final_obs_key(info)) is None:
            raise Refusal("the batch says that it resets in the same step, but its info has no 'final_obs'")
        final, _ = info.pop(key), info.pop(f"_{key}", None)
        final = libraries.final_rows(self.observations, final, np.flatnonzero(ended))
        info = self._columns_of(info)
        for name in libraries.summary_keys(batch.envs):  # they belong to the last step
            if name in info:
                summary = {name: info.pop(name), f"_{name}": info.pop(f"_{name}")}
                info |= {"final_info": info.get("final_info", {}) | summary, "_final_info": ended}
        return self._show(slot, obs, info | self._final_obs(final, ended))

    def _reset_ended(self, slot: int, obs: Any, info: Info, ended: np.ndarray) -> Info:
        """Make a step that leaves its ended envs as they are into one that resets them."""
        rows, count, layout = np.flatnonzero(ended), len(ended), self.observations
        final = self._final_obs(layout.take(obs, rows), ended)
        final |= {"final_info": infos.joined([(rows, infos.take(info, rows))], count), "_final_info": ended}
        going_on = infos.take(info, np.flatnonzero(~ended))
        self._show(slot, obs, {})
        fresh, fresh_info = self._enter(Phase.AUTORESET).reset_some(ended, obs)
        for column, values in zip(self._columns[slot], layout.columns(fresh, len(rows)), strict=True):
            column[rows] = values
        return infos.joined([(~ended, going_on), (rows, self._columns_of(fresh_info, len(rows)))], count) | final

    def _step_after_rebuild(self, slot: int) -> Info:
        """All the episodes end as lost. Under NEXT_STEP the reset then takes the place of the following step."""
        if self._owed:
            (obs, info), self._owed = self._owed, None
            self._set_outcome(Kind.FILLER)
            return self._show(slot, obs, info)
        last, everyone = self._last_obs, np.ones(len(self.ids), bool)
        obs, info = self._reset([None] * len(self.ids), None)
        self._set_outcome(Kind.LOST, truncated=last is not None)
        if last is None:
            return self._show(slot, obs, info, True)
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self._owed = snapshot((obs, info))
            return self._show(slot, last, {}, True)
        final = {"final_info": {"restarted": everyone, "_restarted": everyone}, "_final_info": everyone}
        return self._show(slot, obs, info | final | self._final_obs(last, everyone), True)

    def _failed(self, slot: int, error: Exception, phase: str) -> Result:
        failures = [self._failure(None, error)]
        self._set_outcome(Kind.LOST)
        with contextlib.suppress(Misfit):  # the batch has spoilt the array that it last gave
            self._show(slot, self._last_obs, {})
        return self._result(slot, self._rows, {}, failures, phase)

    # Results

    def _show(self, slot: int, obs: Any, info: Info, restarted: bool = False) -> Info:
        count = len(self.ids)
        columns = self.observations.empty(count) if obs is None else self.observations.columns(obs, count)
        for column, values in zip(self._columns[slot], columns, strict=True):
            if values.ndim == 2 and values.shape[1] <= 8 and count > 1000 and values.flags.f_contiguous:
                for index in range(values.shape[1]):  # NumPy would go row by row, in three times as long
                    column[:, index] = values[:, index]
            else:
                column[:] = values
        self._last_obs = obs
        return info | {"restarted": np.ones(count, bool)} if restarted else info

    def _set_outcome(self, kind: int, truncated: bool = False) -> None:
        self._rewards[:] = self._unscaled[:] = 0.0
        self._terminated[:], self._truncated[:], self._kinds[:] = False, truncated, kind

    def _columns_of(self, info: Info, count: int | None = None) -> Info:
        if not info:
            return {}
        self._batch.renumber(info, self.ids.start)
        info = infos.with_rows(info, count or len(self.ids))
        if (keys := self._rules.info_keys) is not None:
            info = infos.only(info, keys | {"final_info"})
            if isinstance(info.get("final_info"), dict):
                info["final_info"] = infos.only(info["final_info"], keys)
        if self._rules.keep_going and "restarted" in info:
            self._kept(info)  # which refuses that key
        return info

    def _final_obs(self, final: Any, ended: np.ndarray) -> Info:
        """As in Gymnasium: a column of objects."""
        layout, count, column = self.observations, int(ended.sum()), np.empty(len(ended), object)
        column[ended] = object_array(list(layout.values(snapshot(layout.columns(final, count)), count)))
        return {"final_obs": column, "_final_obs": ended}

    def _packed_infos(self, notes: Info) -> Any:
        return infos.Columns(self.ids, notes, self._pack) if notes else None


@contextlib.contextmanager
def _ale_defaults(defaults: dict[str, Any]) -> Iterator[None]:
    """ALE takes these only at construction and shows none of its arguments, so it cannot be made again with them."""
    if "ale_py" not in sys.modules:
        yield
        return
    from ale_py.vector_env import AtariVectorEnv

    own: Any = AtariVectorEnv.__init__.__kwdefaults__
    before = dict(own)
    try:
        own.update(defaults)
        yield
    finally:
        own.update(before)
