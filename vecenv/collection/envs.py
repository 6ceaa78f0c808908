"""Any vector env as the collector drives it: NumPy arrays both ways, and infos as one dict of columns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv import infos
from vecenv.collection.probing import Traits
from vecenv.layout import Layout
from vecenv.packing import snapshot
from vecenv.runner.driving import as_autoreset
from vecenv.tensors import is_tensor, to_numpy

Info = dict[str, Any]


class OwnEnvs:
    """A runner of ours with no vector wrapper, or an actor's envs. Nothing needs converting or guarding."""

    def __init__(self, envs: Any, traits: Traits) -> None:
        self.envs, self.traits, self.num_envs = envs, traits, envs.num_envs
        self.observations, self.actions = Layout(envs.single_observation_space), Layout(envs.single_action_space)

    def reset(self, seed: int | None, options: Any) -> tuple[Any, Info]:
        return as_autoreset(self.envs.reset, seed=seed, options=options)  # type: ignore[no-any-return]

    def reset_some(self, ids: np.ndarray) -> tuple[Any, Info]:
        """Under DISABLED. The results have one row for each id."""
        return as_autoreset(self.envs.reset, env_ids=ids)  # type: ignore[no-any-return]

    def step(self, actions: Any) -> tuple[Any, ...]:
        return self.envs.step(actions)  # type: ignore[no-any-return]

    def shown_obs(self, obs: Any) -> Any:
        """As the policy gets it, which may modify it."""
        return obs

    def shown_info(self, info: Info) -> Info:
        return info


class OtherEnvs(OwnEnvs):
    """Another library's vector env, or a wrapped one. It may speak in tensors, and keep or change what it exchanges."""

    _convert: Callable[[np.ndarray], Any] | None = None  # to the type of its observations, if that is not NumPy's
    _dtypes: list[Any]  # of its observations' leaves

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
        obs, info = as_autoreset(self.envs.reset, options={"reset_mask": mask})
        return self.observations.take(self._plain_obs(obs), ids), infos.take(self._plain_info(info), ids)

    def step(self, actions: Any) -> tuple[Any, ...]:
        actions = snapshot(actions) if self._convert is None else _mapped(self._converted, actions)
        obs, reward, terminated, truncated, info = self.envs.step(actions)
        flags = (np.asarray(to_numpy(flag), bool) for flag in (terminated, truncated))
        return self._plain_obs(obs), np.asarray(to_numpy(reward)), *flags, self._plain_info(info)

    def shown_obs(self, obs: Any) -> Any:
        if self._convert is None:
            return obs if self.traits.ours else snapshot(obs)
        parts = zip(self.observations.flatten(obs), self._dtypes, strict=True)
        convert: Any = self._convert
        return self.observations.unflatten(
            [snapshot(x) if kind is None else convert(x, dtype=kind) for x, kind in parts]
        )

    def shown_info(self, info: Info) -> Info:
        return info if self._convert is None else _mapped(self._converted, info)  # type: ignore[no-any-return]

    def _plain_obs(self, obs: Any) -> Any:
        return obs if self._convert is None else _mapped(to_numpy, obs)

    def _plain_info(self, info: Any) -> Info:
        if self._convert is not None:
            info = _mapped(to_numpy, info)
        return infos.from_rows(enumerate(info), len(info)) if isinstance(info, list) else info  # as DictInfoToList's

    def _converted(self, value: Any) -> Any:
        numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return self._convert(value) if numbers and self._convert else value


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
