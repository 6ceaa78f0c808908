"""Any vector env as the collector drives it: NumPy arrays both ways, and infos as one dict of columns."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.collection.probing import Traits
from vecenv.data.layout import Layout
from vecenv.data.packing import snapshot
from vecenv.envs.libraries import Driven, driven
from vecenv.envs.results import Kind
from vecenv.runner.stepper import as_autoreset

Info = dict[str, Any]


class OwnEnvs:
    """A runner of ours with no vector wrapper, or an actor's envs. Nothing needs converting or guarding."""

    batch_size: int | None = None  # of a first-ready env of another library
    may_go_on: np.ndarray | None = None  # masks the last result's rows whose `Kind` was OPEN_END, if there are any

    def __init__(self, envs: Any, traits: Traits) -> None:
        self.envs, self.traits, self.num_envs, self.watch = envs, traits, envs.num_envs, traits.watch
        self.observations, self.actions = Layout(envs.single_observation_space), Layout(envs.single_action_space)
        self.normalised, self._everyone = traits.unscaled is not None, np.arange(envs.num_envs)

    @property
    def stepper(self) -> Any:
        """What has `send` and `receive`, or None where only whole steps work."""
        return getattr(self.envs, "stepper", None) if self.traits.bare and not self.traits.batched else None

    def reset(self, seed: int | None, options: Any) -> tuple[Any, Info]:
        self.watch.claim()
        self.may_go_on = None
        return self._reset(self.envs.reset, seed=seed, options=options)

    def reset_some(self, ids: np.ndarray) -> tuple[Any, Info]:
        """Under DISABLED. The results have one row for each id."""
        return self._reset(self.envs.reset, env_ids=ids)

    def _reset(self, reset: Any, **arguments: Any) -> tuple[Any, Info]:
        return self.watch.run(lambda: as_autoreset(reset, **arguments))  # type: ignore[no-any-return]

    def step(self, actions: Any) -> tuple[Any, ...]:
        result = self.watch.run(self.envs.step, actions)
        if self.traits.batched:
            self._note(self.traits.kinds(self._everyone))  # type: ignore[misc]
        return result  # type: ignore[no-any-return]

    def _note(self, kinds: np.ndarray) -> None:
        self.may_go_on = kinds == Kind.OPEN_END if kinds.max() == Kind.OPEN_END else None

    def kinds(self, ids: np.ndarray) -> np.ndarray | None:
        """Whether each of the results just returned is a STEP, a FILLER or LOST. None where the mode says it all."""
        if (kinds := self._kinds(ids)) is None or self.may_go_on is None:
            return kinds
        return np.where(self.may_go_on, np.int8(Kind.STEP), kinds)

    def _kinds(self, ids: np.ndarray) -> np.ndarray | None:
        return None if self.traits.kinds is None else self.traits.kinds(ids)

    def unscaled(self, ids: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """The `rewards` of these envs' last step, as they were before any NormalizeReward."""
        beneath = None if self.traits.unscaled is None else self.traits.unscaled(ids)
        return rewards if beneath is None else beneath

    def shown_obs(self, obs: Any, copied: bool) -> Any:
        """As the policy gets it, which may modify it. `copied`: its arrays are new."""
        return obs

    def shown(self, value: Any) -> Any:
        """An info, or a batch of rewards or actions, as the policy gets it."""
        return value


class OtherEnvs(OwnEnvs):
    """Another library's vector env, or a wrapped one. It may speak in tensors, and keep or change what it exchanges."""

    def __init__(self, envs: Any, traits: Traits, library: Driven) -> None:
        super().__init__(envs, traits)
        self._library = library
        self._last_kinds: np.ndarray | None = None
        self._asks_kinds = library.plays_on or bool(library.batch_size)
        self.normalised = self.normalised or bool(library.taps)

    def reset(self, seed: int | None, options: Any) -> tuple[Any, Info]:
        self.watch.claim()
        self.may_go_on = self._last_kinds = None
        return self._reset(self._library.reset, seed=seed, options=options)

    def reset_some(self, ids: np.ndarray) -> tuple[Any, Info]:
        mask = np.zeros(self.num_envs, bool)
        mask[ids] = True
        return self._reset(self._library.reset_some, mask=mask)

    def step(self, actions: Any) -> tuple[Any, ...]:
        return self._step(self.watch.run, actions)

    def _step(self, run: Any, actions: Any) -> tuple[Any, ...]:
        library = self._library
        result = run(library.step, actions if library.convert else snapshot(actions))
        if self._asks_kinds:
            self._last_kinds = library.kinds(result)
            self._note(self._last_kinds)
        elif self.traits.batched:
            self._note(self.traits.kinds(self._everyone))  # type: ignore[misc]
        return result  # type: ignore[no-any-return]

    def _kinds(self, ids: np.ndarray) -> np.ndarray | None:
        return self._last_kinds if self._asks_kinds else super()._kinds(ids)

    def unscaled(self, ids: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        return super().unscaled(ids, rewards) if self.traits.unscaled else self._library.unscaled(rewards)

    def shown_obs(self, obs: Any, copied: bool) -> Any:
        if (convert := self._library.convert) is None:
            return obs if self.traits.ours or (copied and self.observations.fixed) else snapshot(obs)
        parts = zip(self.observations.flatten(obs), self._library.dtypes, strict=True)
        return self.observations.unflatten(
            [snapshot(x) if kind is None else convert(x, dtype=kind) for x, kind in parts]
        )

    def shown(self, value: Any) -> Any:
        return self._library.converted(value)


class FirstReadyEnvs(OtherEnvs):
    """EnvPool or ALE with a `batch_size`. ALE's actions go to the envs of its last result, whichever were meant.

    So `receive` and `send` take turns, each with one whole batch, and all the other envs are always in flight.
    """

    def __init__(self, envs: Any, traits: Traits, library: Driven) -> None:
        super().__init__(envs, traits, library)
        self.batch_size = library.batch_size
        self._first: tuple[Any, Info] | None = None  # the first batch of resets, until it is received
        self._actions: Any = None

    @property
    def stepper(self) -> FirstReadyEnvs:
        return self

    def reset(self, seed: int | None, options: Any) -> tuple[Any, Info]:
        """Only starts them. Each env's first result from `receive` is that of its reset."""
        self._first, self._actions = super().reset(seed, options), None
        return None, {}

    def send(self, actions: Any, ids: list[int], together: bool = False, hold: bool = False) -> None:
        if self._actions is not None or not np.array_equal(ids, self._library.rows):  # type: ignore[arg-type]
            raise RuntimeError(f"actions must go to the envs of the last batch, {self._library.rows}, not to {ids}")
        self._actions = snapshot(actions)

    def receive(self, count: int | None = None) -> tuple[list[int], tuple[Any, ...]]:
        if self._first is not None:
            (obs, info), self._first, size = self._first, None, self._library.batch_size or 0
            self._last_kinds = np.full(size, Kind.FILLER, np.int8)
            result: tuple[Any, ...] = obs, np.zeros(size), np.zeros(size, bool), np.zeros(size, bool), info
        elif self._actions is None:
            raise RuntimeError("the last batch must be sent its actions before the next is received")
        else:
            actions, self._actions = self._actions, None
            result = self._step(lambda step, own: step(own), actions)  # the caller has the watch
        return self._library.rows.tolist(), result  # type: ignore[union-attr]


def adapted(envs: Any, traits: Traits) -> OwnEnvs:
    if traits.bare:
        return OwnEnvs(envs, traits)
    library = driven(envs, traits.mode)
    return (FirstReadyEnvs if library.batch_size else OtherEnvs)(envs, traits, library)
