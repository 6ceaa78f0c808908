"""The part of a runner that reaches the attributes and methods of its envs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.packing import Packed
from vecenv.runner.dispatcher import Job
from vecenv.runner.lifecycle import EnvIds, Lifecycle
from vecenv.workers.env_group import CALL, PHASES, RENDER
from vecenv.workers.results import SPARE


class Calls(Lifecycle):
    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`, found through its wrappers, and called with the arguments if it is callable."""
        return self._apply(None, name, _call, name, args, kwargs)

    def call_at(self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._apply(env_ids, name, _call, name, args, kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._defer("call", self._start_apply(None, name, (_call, (name, args, kwargs), {}), {}))
        self._pending_name = name

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        return self._apply_result(self._wait("call", timeout), self._pending_name)

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """As `call` with no arguments, which is Gymnasium's meaning."""
        return self.call_at(env_ids, name)

    def has_attr(self, name: str) -> bool:
        """Whether every env has the attribute."""
        return all(self._apply(None, name, _has, name))

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None, broadcast: bool = False) -> None:
        """Set an attribute through the wrappers. A list or tuple has one value for each env, unless `broadcast`."""
        self._assign(_set, name, values, env_ids, broadcast)

    def _assign(self, assign: Callable[..., None], name: str, values: Any, env_ids: EnvIds, broadcast: bool) -> None:
        """`assign(env, value, name)` for each env, now and whenever it is rebuilt."""
        ids = self._ids(env_ids)
        sealed = {i: self._seal(name, value) for i, value in self._spread("values", values, ids, broadcast).items()}
        job = self._start_apply(ids, name, (assign, (name,), {}), sealed)
        self._pool.wait(job)
        for i in (i for _, done in job.values for i in done):
            attributes = self._pool.ledger.attributes[i]
            attributes.pop(name, None)  # a rebuilt env gets them in the order in which they were last set
            attributes[name] = (assign, sealed[i])
        self._apply_result(job, name)

    def render(self, env_ids: EnvIds = None) -> tuple[Any, ...]:
        return self.call_at(env_ids, "render")

    def _apply(self, env_ids: EnvIds, name: str, function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        """`function(env, *args)` for each env. `name` is what errors call it."""
        job = self._start_apply(self._ids(env_ids), name, (function, args, {}), {})
        self._pool.wait(job)
        return self._apply_result(job, name)

    def _start_apply(self, ids: list[int] | None, name: str, call: tuple[Any, ...], own: dict[int, Packed]) -> Job:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        common, phase = self._seal(f"the arguments of {name}", call), RENDER if name == "render" else CALL
        self._require_idle("call", ids)
        posts = [
            (worker, ("apply", 0, some, (phase, name, common, {i: own[i] for i in worker.ids if i in own})))
            for worker, some, _ in self._pool.divide(ids)
        ]
        return self._pool.submit(Job(SPARE, ids), posts)

    def _apply_result(self, job: Job, name: str) -> tuple[Any, ...]:
        ids, phase = self._all if job.ids is None else job.ids, PHASES[RENDER if name == "render" else CALL]
        return tuple(self._pool.values(job, ids, f"the value of {name!r}", phase))


def _call(env: gym.Env[Any, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def _has(env: gym.Env[Any, Any], name: str) -> bool:
    return env.has_wrapper_attr(name)


def _set(env: gym.Env[Any, Any], value: Any, name: str) -> None:
    env.set_wrapper_attr(name, value)
