"""Reaching the attributes and methods of envs that live in workers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from vecenv import arguments
from vecenv.errors import name_envs
from vecenv.packing import Packed
from vecenv.resume.journal import set_attr as set_attr
from vecenv.runner import inputs
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.inputs import EnvIds
from vecenv.runner.jobs import Job, Posts
from vecenv.workers.protocol import Call, Phase, Request, Verb


class Calls:
    """In every method, `env_ids` of None means all the envs, and `name` is what errors call the operation.

    Any thread may call all but `start`. Behind a step that another thread has in flight, a call waits for its envs.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._warned: set[str] = set()  # names that were set, and that an env did not have

    def apply(self, env_ids: EnvIds, name: str, function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        """`function(env, *args)` for each env."""
        ids = self._listed(env_ids)
        return self._run(ids, name, self._posts(ids, name, function, args, {}))

    def apply_each(self, name: str, function: Callable[..., Any], values: Mapping[int, Any]) -> tuple[Any, ...]:
        """`function(env, value)` for the envs that `values` names."""
        packed = {i: self._pack(name, value) for i, value in values.items()}
        return self._run(list(values), name, self._posts(list(values), name, function, (), packed))

    def _run(self, ids: list[int], name: str, posts: Posts) -> tuple[Any, ...]:
        dispatcher = self._dispatcher
        with dispatcher.turns.take():
            dispatcher.require_idle("call", ids, queue=True)
            return self.result(dispatcher.wait(dispatcher.submit(Job(ids), posts)), name)

    def assign(self, env_ids: EnvIds, name: str, assign: Callable[..., None], values: Any, broadcast: bool) -> None:
        """`assign(env, value, name)` for each env, now and whenever it is rebuilt."""
        each = inputs.spread("values", values, self._listed(env_ids), broadcast)
        packed = {i: self._pack(name, value) for i, value in each.items()}
        dispatcher, log, ids = self._dispatcher, self._dispatcher.log, list(each)
        posts = self._posts(ids, name, _assign, (name, assign), packed)

        def note(job: Job) -> None:
            for i in (i for _, done in job.values for i in done):
                log.note_attribute(i, name, assign, packed[i])

        with dispatcher.turns.take():
            dispatcher.require_idle("call", ids, queue=True)
            had = dispatcher.change(posts, note).unpacked(ids, f"the value of {name!r}", "call")
        if not all(had) and name not in self._warned:
            self._warned.add(name)
            lacking = name_envs(i for i, one in zip(ids, had, strict=True) if not one)
            warnings.warn(f"{lacking} had no attribute {name!r}, so it was created. Is it misspelt?", stacklevel=3)

    def set_reset_options(self, env_ids: EnvIds, options: Any) -> None:
        each = inputs.spread("options", options, self._listed(env_ids), broadcast=False)
        for one in each.values():
            if one is not None and (not isinstance(one, dict) or "reset_mask" in one):
                raise TypeError(f"options must be None or a dict without 'reset_mask', got {one!r}")
        packed = {i: None if one is None else self._pack("options", one) for i, one in each.items()}
        dispatcher, log = self._dispatcher, self._dispatcher.log
        posts = [(one, Request(Verb.SET_RESET_OPTIONS, packed, own)) for one, own, _ in dispatcher.divide(list(each))]
        with dispatcher.turns.take():
            dispatcher.require_idle("call", list(each), queue=True)
            dispatcher.change(posts, lambda job: log.note_reset_options(packed))

    def start(self, env_ids: EnvIds, name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Job:
        """Submit what `apply` would wait for. The caller holds the turn."""
        ids = self._listed(env_ids)
        posts = self._posts(ids, name, function, args, {})
        self._dispatcher.require_idle("call", ids)
        return self._dispatcher.submit(Job(ids), posts)

    def _posts(
        self, ids: list[int], name: str, function: Callable[..., Any], args: tuple[Any, ...], own: Mapping[int, Packed]
    ) -> Posts:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        packed = self._pack(f"the arguments of {name}", (function, args))
        whole = Call(_phase(name), name, packed, {})
        if function is _assign:
            whole = whole._replace(assign=args[1])
        elif function is call and self._dispatcher.backend.options.resumable:
            whole = whole._replace(arguments=self._pack(name, args[1:]))
        return [
            (worker, Request(Verb.APPLY, whole._replace(own=_among(own, worker.ids)), some))
            for worker, some, _ in self._dispatcher.divide(ids)
        ]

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


def _assign(env: gym.Env[Any, Any], value: Any, name: str, assign: Callable[..., None]) -> bool:
    """Says whether the env or one of its wrappers had the attribute."""
    try:
        had = env.has_wrapper_attr(name)
    except Exception:  # a property that cannot be read yet
        had = True
    assign(env, value, name)
    return had


def call(env: gym.Env[Any, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def has_attr(env: gym.Env[Any, Any], name: str) -> bool:
    return env.has_wrapper_attr(name)
