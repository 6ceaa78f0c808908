"""Tianshou: `VectorEnv` in place of its `SubprocVectorEnv` or `ShmemVectorEnv`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv import arguments
from vecenv.data.layout import Layout, Misfit, object_array
from vecenv.data.tensors import to_numpy
from vecenv.integrations import adapting
from vecenv.runner.inputs import check_factories, seeds_by_env

arguments.require("tianshou", "tianshou", "vecenv.integrations.tianshou")

from tianshou.data import Batch  # noqa: E402
from tianshou.env import venvs  # noqa: E402

__all__ = ["VectorEnv"]

Ids = int | Sequence[int] | np.ndarray | None


class VectorEnv(venvs.BaseVectorEnv):
    """Tianshou's vector API over a vecenv runner. `backend` and `options` are those of `vecenv.make`.

    With `wait_num` or `timeout`, `step` returns the envs that finish first, for `AsyncCollector`. `num_workers` is
    then one for each env by default, since a slow env holds up the others of its worker.

    Notes:
    - After `timeout`, `step` returns the envs that are ready, and at least one. An env whose episode is over must be
      reset. `get_env_attr` looks through the wrappers, and `set_env_attr` sets the unwrapped env's attribute.
    - The envs must be Gymnasium's, with every key of an observation in its space. Tianshou takes no Tuple observations,
      and its `AsyncCollector` (2.1) raises `IndexError` with `random=True` or a policy that returns no `state`, on its
      own vector envs too.
    """

    # Tianshou's own hook slows every attribute. `__getattr__` does its work.
    __getattribute__ = object.__getattribute__

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env[Any, Any]]],
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        backend: str = "shmem",
        **options: Any,
    ) -> None:
        # The base class's constructor is skipped: all it does is start Tianshou's workers.
        env_fns = check_factories(env_fns)
        self.env_num = count = len(env_fns)
        self.wait_num = count if wait_num is None else arguments.integer("wait_num", wait_num, 1, count)
        self.timeout = None if timeout is None else arguments.number("timeout", timeout, above=True)
        self.is_async = self.wait_num < count or timeout is not None
        if self.is_async:
            options.setdefault("num_workers", count)
        self._runner = runner = adapting.start(env_fns, backend, AutoresetMode.DISABLED, options)
        self._calls = runner.calls
        if isinstance(runner.single_observation_space, gym.spaces.Tuple):
            runner.close()
            raise TypeError(
                f"Tianshou cannot take the Tuple observation space {runner.single_observation_space}. Make it a Dict, "
                "or wrap the env in FlattenObservation"
            )
        self._observations, self._actions = Layout(runner.single_observation_space), Layout(runner.single_action_space)
        # Kept here, so that `seed` reaches the spaces that a collector draws its random actions from.
        self.action_space = [copy.deepcopy(space) for space in self.get_env_attr("action_space")]
        self._all = list(range(count))
        self.waiting_id: list[int] = []

    def __getattr__(self, key: str) -> list[Any]:
        if key not in venvs.GYM_RESERVED_KEYS:
            raise AttributeError(f"{type(self).__name__} has no attribute {key!r}. For the envs', use get_env_attr")
        return self.get_env_attr(key)

    @property
    def ready_id(self) -> list[int]:
        return [i for i in self._all if i not in self.waiting_id]

    @property
    def is_closed(self) -> bool:
        return self._runner.closed

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        return list(self._calls.apply(self._ids(id), key, adapting.get_attr, key))

    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        self._calls.assign(self._ids(id), key, adapting.set_unwrapped, value, broadcast=True)

    def seed(self, seed: int | list[int] | None = None) -> list[Any]:
        """Seed env i and its action space with `seed + i`. An env with no `seed` method is reset to do so."""
        results, by_reset = [], {}
        for i, one in seeds_by_env(seed, self._all).items():
            self.action_space[i].seed(one)
            ((has_method, result),) = self._calls.apply([i], "seed", adapting.seed_by_method, one)
            results.append(result if has_method else [one])
            if not has_method:
                by_reset[i] = one
        if by_reset:
            self._runner.reset(seed=list(by_reset.values()), env_ids=list(by_reset))
        return results

    def reset(
        self, env_id: Ids = None, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As in Tianshou, each of the envs gets this same `seed`. Resetting all of them drops the steps in flight."""
        ids = self._ids(env_id)
        rows = self.env_num if ids is None else len(ids)
        obs, info = self._runner.reset(seed=[seed] * rows, options=options, env_ids=ids)
        if rows == self.env_num:
            self.waiting_id = []
        return self._rows(obs, rows), object_array(adapting.own_infos(info, rows))

    def step(self, action: Any, id: Ids = None) -> tuple[np.ndarray, ...]:
        """Step the envs of `id`. When async, the results are of those that `info[row]["env_id"]` names."""
        ids = self._ids(id)
        listed = self._all if ids is None else ids
        if not self.is_async:
            if action is None:
                raise ValueError("action=None only collects steps in flight, which needs wait_num or timeout")
            obs, reward, terminated, truncated, info = self._runner.step(self._batch(action, listed), ids)
        else:
            if action is not None:
                self._runner.send(self._batch(action, listed), ids)
                self.waiting_id = self.waiting_id + listed
            obs, reward, terminated, truncated, info = self._runner.recv(self.wait_num, self.timeout)
            if not len(reward):  # a collector cannot take an empty step
                obs, reward, terminated, truncated, info = self._runner.recv(1)
            listed = info["env_id"].tolist()
            self.waiting_id = [i for i in self.waiting_id if i not in listed]
        infos = adapting.own_infos(info, len(listed))
        for i, own in zip(listed, infos, strict=True):
            own["env_id"] = i
        return self._rows(obs, len(listed)), reward, terminated, truncated, object_array(infos)

    def render(self, **kwargs: Any) -> list[Any]:
        return list(self._runner.call("render", **kwargs))

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """As the runner's `close`."""
        self._runner.close(timeout, terminate)

    def _ids(self, ids: Ids) -> list[int] | None:
        """None for all envs in order, which is the runner's quickest case."""
        if ids is None:
            return None
        listed = arguments.env_id_list([ids] if np.isscalar(ids) else ids, self.env_num)
        return None if listed == self._all else listed

    def _rows(self, obs: Any, rows: int) -> np.ndarray:
        """Tianshou takes a batch of dicts as an array of dicts."""
        if isinstance(obs, np.ndarray):
            return obs
        return object_array(list(self._observations.values(self._observations.flatten(obs), rows)))

    def _batch(self, action: Any, ids: list[int]) -> Any:
        if isinstance(action, Batch):
            return _as_dict(action)
        if not self._actions.nested:
            return to_numpy(action)
        try:
            return self._actions.stack(action)
        except Misfit as misfit:
            raise misfit.named("action", ids, "step") from None


def _as_dict(batch: Any) -> dict[str, Any]:
    return {key: _as_dict(part) if isinstance(part, Batch) else to_numpy(part) for key, part in batch.items()}
