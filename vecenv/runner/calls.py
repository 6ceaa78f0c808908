"""Reaching the attributes and methods of envs that live in workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from vecenv import arguments
from vecenv.packing import Packed
from vecenv.runner import inputs
from vecenv.runner.dispatcher import Dispatcher, Job
from vecenv.runner.inputs import EnvIds
from vecenv.workers.protocol import Call, Phase, Request, Verb


class Calls:
    """In every method, `env_ids` of None means all the envs, and `name` is what errors call the operation."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def apply(self, env_ids: EnvIds, name: str, function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        """`function(env, *args)` for each env."""
        return self.result(self._dispatcher.wait(self.start(env_ids, name, function, args)), name)

    def assign(self, env_ids: EnvIds, name: str, assign: Callable[..., None], values: Any, broadcast: bool) -> None:
        """`assign(env, value, name)` for each env, now and whenever it is rebuilt."""
        each = inputs.spread("values", values, self._listed(env_ids), broadcast)
        packed = {i: self._pack(name, value) for i, value in each.items()}
        job = self._dispatcher.wait(self.start(list(each), name, assign, (name,), packed))
        for i in (i for _, done in job.values for i in done):
            self._dispatcher.log.note_attribute(i, name, assign, packed[i])
        self.result(job, name)

    def set_reset_options(self, env_ids: EnvIds, options: Any) -> None:
        each = inputs.spread("options", options, self._listed(env_ids), broadcast=False)
        for one in each.values():
            if one is not None and (not isinstance(one, dict) or "reset_mask" in one):
                raise TypeError(f"options must be None or a dict without 'reset_mask', got {one!r}")
        packed = {i: None if one is None else self._pack("options", one) for i, one in each.items()}
        dispatcher = self._dispatcher
        dispatcher.require_idle("call", list(each))
        dispatcher.log.note_reset_options(packed)
        posts = [(one, Request(Verb.SET_RESET_OPTIONS, packed, own)) for one, own, _ in dispatcher.divide(list(each))]
        dispatcher.wait(dispatcher.submit(Job(), posts))

    def start(
        self,
        env_ids: EnvIds,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        own: Mapping[int, Packed] | None = None,
    ) -> Job:
        ids, own = self._listed(env_ids), own or {}
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        packed = self._pack(f"the arguments of {name}", (function, args))
        self._dispatcher.require_idle("call", ids)
        posts = [
            (worker, Request(Verb.APPLY, Call(_phase(name), name, packed, _among(own, worker.ids)), some))
            for worker, some, _ in self._dispatcher.divide(ids)
        ]
        return self._dispatcher.submit(Job(ids), posts)

    @staticmethod
    def result(job: Job, name: str) -> tuple[Any, ...]:
        return tuple(job.unpacked(job.ids or (), f"the value of {name!r}", _phase(name).label))

    def _listed(self, env_ids: EnvIds) -> list[int]:
        count = self._dispatcher.num_envs
        return list(range(count)) if env_ids is None else arguments.env_id_list(env_ids, count)

    def _pack(self, what: str, value: Any) -> Packed:
        return inputs.packed(self._dispatcher.backend.pack_argument, what, value)


def _phase(name: str) -> Phase:
    return Phase.RENDER if name == "render" else Phase.CALL


def _among(values: Mapping[int, Packed], ids: Sequence[int]) -> dict[int, Packed]:
    return {i: values[i] for i in ids if i in values}


# Run in the workers


def call(env: gym.Env[Any, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def has_attr(env: gym.Env[Any, Any], name: str) -> bool:
    return env.has_wrapper_attr(name)


def set_attr(env: gym.Env[Any, Any], value: Any, name: str) -> None:
    env.set_wrapper_attr(name, value)
