"""Any vector env as the collector drives it: NumPy arrays both ways, and infos as one dict of columns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.collection.probing import Traits
from vecenv.data import infos
from vecenv.data.layout import Layout
from vecenv.data.packing import snapshot
from vecenv.data.tensors import is_tensor, to_numpy
from vecenv.envs.rewards import Tap
from vecenv.runner.stepper import as_autoreset

Info = dict[str, Any]


class OwnEnvs:
    """A runner of ours with no vector wrapper, or an actor's envs. Nothing needs converting or guarding."""

    # Masks over the last step's rows, for envs that may end an episode without a reset. See `AtariEnvs`.
    may_go_on: np.ndarray | None = None
    were_reset: np.ndarray | None = None

    def __init__(self, envs: Any, traits: Traits) -> None:
        self.envs, self.traits, self.num_envs, self.watch = envs, traits, envs.num_envs, traits.watch
        self.observations, self.actions = Layout(envs.single_observation_space), Layout(envs.single_action_space)
        self.normalised = traits.unscaled is not None

    def reset(self, seed: int | None, options: Any) -> tuple[Any, Info]:
        self.watch.claim()
        return self._reset(seed=seed, options=options)

    def reset_some(self, ids: np.ndarray) -> tuple[Any, Info]:
        """Under DISABLED. The results have one row for each id."""
        return self._reset(env_ids=ids)

    def _reset(self, **arguments: Any) -> tuple[Any, Info]:
        return self.watch.run(lambda: as_autoreset(self.envs.reset, **arguments))  # type: ignore[no-any-return]

    def step(self, actions: Any) -> tuple[Any, ...]:
        return self.watch.run(self.envs.step, actions)  # type: ignore[no-any-return]

    def unscaled(self, ids: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """The `rewards` of these envs' last step, as they were before any NormalizeReward."""
        beneath = None if self.traits.unscaled is None else self.traits.unscaled(ids)
        return rewards if beneath is None else beneath

    def shown_obs(self, obs: Any) -> Any:
        """As the policy gets it, which may modify it."""
        return obs

    def shown(self, value: Any) -> Any:
        """An info, or a batch of rewards or actions, as the policy gets it."""
        return value


class OtherEnvs(OwnEnvs):
    """Another library's vector env, or a wrapped one. It may speak in tensors, and keep or change what it exchanges."""

    _convert: Callable[[np.ndarray], Any] | None = None  # to the type of its observations, if that is not NumPy's
    _dtypes: list[Any]  # of its observations' leaves

    def __init__(self, envs: Any, traits: Traits) -> None:
        super().__init__(envs, traits)
        within = envs.unwrapped.envs if isinstance(envs.unwrapped, gym.vector.SyncVectorEnv) else ()
        self._taps: list[tuple[Any, Tap]] = []  # with the rows that each is for. The innermost come last
        if not self.normalised:
            self._taps = [(rows, tap) for rows, env in [(..., envs), *enumerate(within)] if (tap := Tap.of(env))]
            self.normalised = bool(self._taps)

    def reset(self, seed: int | None, options: Any) -> tuple[Any, Info]:
        obs, info = super().reset(seed, options)
        parts = self.observations.flatten(obs)
        fixed = [part for leaf, part in zip(self.observations.leaves, parts, strict=True) if leaf.fixed]
        self._convert = next(filter(None, map(_converter, fixed)), None)
        self._dtypes = [part.dtype if _converter(part) else None for part in parts]
        return self._plain_obs(obs), self._plain_info(info)

    def reset_some(self, ids: np.ndarray) -> tuple[Any, Info]:
        mask = np.zeros(self.num_envs, bool)
        mask[ids] = True
        obs, info = self._reset(options={"reset_mask": mask})
        return self.observations.take(self._plain_obs(obs), ids), infos.take(self._plain_info(info), ids)

    def step(self, actions: Any) -> tuple[Any, ...]:
        actions = snapshot(actions) if self._convert is None else _mapped(self._converted, actions)
        for _, tap in self._taps:
            tap.total = 0.0
        obs, reward, terminated, truncated, info = self.watch.run(self.envs.step, actions)
        flags = (np.asarray(to_numpy(flag), bool) for flag in (terminated, truncated))
        return self._plain_obs(obs), np.asarray(to_numpy(reward)), *flags, self._plain_info(info)

    def unscaled(self, ids: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        beneath = super().unscaled(ids, rewards).astype(np.float64)
        for rows, tap in self._taps:
            beneath[rows] = tap.read(beneath[rows].shape)
        return beneath

    def shown_obs(self, obs: Any) -> Any:
        if self._convert is None:
            return obs if self.traits.ours else snapshot(obs)
        parts = zip(self.observations.flatten(obs), self._dtypes, strict=True)
        convert: Any = self._convert
        return self.observations.unflatten(
            [snapshot(x) if kind is None else convert(x, dtype=kind) for x, kind in parts]
        )

    def shown(self, value: Any) -> Any:
        return value if self._convert is None else _mapped(self._converted, value)

    def _plain_obs(self, obs: Any) -> Any:
        return obs if self._convert is None else _mapped(to_numpy, obs)

    def _plain_info(self, info: Any) -> Info:
        if self._convert is not None:
            info = _mapped(to_numpy, info)
        return infos.from_rows(enumerate(info), len(info)) if isinstance(info, list) else info  # as DictInfoToList's

    def _converted(self, value: Any) -> Any:
        numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return self._convert(value) if numbers and self._convert else value


class AtariEnvs(OtherEnvs):
    """ALE's vector env. Under `life_loss_info` it reports a lost life as `terminated`, and plays on without a reset.

    It does not show that option, but its frame counters tell which envs a step has reset.
    """

    def reset(self, seed: int | None, options: Any) -> tuple[Any, Info]:
        obs, info = super().reset(seed, options)
        self._began, self._lives, self.may_go_on = _first_frames(info), info["lives"], None
        return obs, info

    def step(self, actions: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = super().step(actions)
        began, lives = _first_frames(info), info["lives"]
        reset = began != self._began
        if self.traits.mode is AutoresetMode.NEXT_STEP:
            # Only the next step shows whether a lost life ends the game, so it needs a real action.
            self.were_reset = None if self.may_go_on is None else self.may_go_on & reset
            lost_life = terminated & (lives > 0) & (lives < self._lives)
            self.may_go_on = lost_life if lost_life.any() else None
        elif (played_on := terminated & ~reset).any():
            info["final_obs"][played_on] = obs[played_on]  # ALE leaves these rows unwritten
            own = {key: column for key, column in info.items() if key != "final_obs"}
            rows = ((row, infos.row(own, row)) for row in np.flatnonzero(played_on).tolist())
            info["final_info"] = infos.from_rows(rows, self.num_envs)
        self._began, self._lives = began, lives
        return obs, reward, terminated, truncated, info


def _first_frames(info: Info) -> np.ndarray:
    """The number of the frame at which each env's game began."""
    return info["frame_number"] - info["episode_frame_number"]  # type: ignore[no-any-return]


def adapted(envs: Any, traits: Traits) -> OwnEnvs:
    if traits.bare:
        return OwnEnvs(envs, traits)
    ale = sys.modules.get("ale_py.vector_env")
    return (AtariEnvs if ale and isinstance(envs.unwrapped, ale.AtariVectorEnv) else OtherEnvs)(envs, traits)


def _converter(example: Any) -> Callable[..., Any] | None:
    """A function that copies a NumPy array to the library and device of `example`; None if that is NumPy."""
    if is_tensor(example):
        return functools.partial(_to_torch, device=example.device)
    if isinstance(example, np.ndarray) or not hasattr(example, "__array_namespace__"):
        return None
    return functools.partial(example.__array_namespace__().asarray, device=example.device, copy=True)


def _to_torch(array: np.ndarray, **options: Any) -> Any:
    return sys.modules["torch"].from_numpy(array.copy()).to(**options)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` on each array of a batch or an info, and on those within a column of objects."""
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, item) for item in value])
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        return np.fromiter((_mapped(function, item) for item in value), object, len(value))
    return function(value)
