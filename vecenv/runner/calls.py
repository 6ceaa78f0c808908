"""Reaching the attributes and methods of envs that live in workers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym

from vecenv import arguments
from vecenv.data.packing import Packed
from vecenv.envs.arguments import Call, Result
from vecenv.errors import name_envs
from vecenv.failures import Phase
from vecenv.resume.journal import set_attr as set_attr
from vecenv.runner import inputs
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.inputs import EnvIds
from vecenv.runner.jobs import Job, Posts
from vecenv.workers.messages import Request
from vecenv.workers.pool import Worker


class Calls:
    """In every method, `env_ids` of None means all the envs, and `name` is what errors call the operation.

    Any thread may call them. Behind a step that another thread has in flight, a call waits for its envs.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._warned: set[str] = set()  # names that were set, and that an env did not have

    def apply(self, env_ids: EnvIds, name: str, function: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
        """`function(env, *args)` for each env."""
        return self._run(self.job(env_ids, name, function, args)).results()

    def apply_each(self, name: str, function: Callable[..., Any], values: Mapping[int, Any]) -> tuple[Any, ...]:
        """`function(env, value)` for the envs that `values` names."""
        packed = {i: self._pack(name, value) for i, value in values.items()}
        return self._run(self.job([*values], name, function, (), packed)).results()

    def assign(self, env_ids: EnvIds, name: str, assign: Callable[..., None], values: Any, broadcast: bool) -> None:
        """`assign(env, value, name)` for each env, now and whenever it is rebuilt."""
        each, restarts = inputs.spread("values", values, self._listed(env_ids), broadcast), self._dispatcher.restarts
        distinct = {key: self._pack(name, one) for key, one in {id(one): one for one in each.values()}.items()}
        packed = {i: distinct[id(value)] for i, value in each.items()}
        posts = self.job([*each], name, _assign, (name, assign), packed).posts
        job = _Setting(posts, [*each], name, lambda i: restarts.note_attribute(i, name, assign, packed[i]))
        had = self._run(job).results()
        if not all(had) and name not in self._warned:
            self._warned.add(name)
            lacking = name_envs(i for i, one in zip(each, had, strict=True) if not one)
            warnings.warn(f"{lacking} had no attribute {name!r}, so it was created. Is it misspelt?", stacklevel=3)

    def set_reset_options(self, env_ids: EnvIds, options: Any) -> None:
        each, dispatcher = inputs.spread("options", options, self._listed(env_ids), broadcast=False), self._dispatcher
        for one in each.values():
            if one is not None and (not isinstance(one, dict) or "reset_mask" in one):
                raise TypeError(f"options must be None or a dict without 'reset_mask', got {one!r}")
        packed = {i: None if one is None else self._pack("options", one) for i, one in each.items()}
        posts = [
            (worker, Request("ask", ("set_reset_options", _among(packed, worker.ids))))
            for worker, _, _ in dispatcher.divide([*each])
        ]
        self._run(_Setting(posts, [*each], "options", lambda i: dispatcher.restarts.note_reset_options({i: packed[i]})))

    def job(
        self, env_ids: EnvIds, name: str, function: Any, args: tuple[Any, ...], own: Mapping[int, Packed] | None = None
    ) -> Calling:
        """What `apply` runs. An env that has a value in `own` gets it ahead of the `args`."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        ids, phase = self._listed(env_ids), Phase.RENDER if name == "render" else Phase.CALL
        whole = Call(phase, name, self._pack(f"the arguments of {name}", (function, args)), {})
        if function is _assign:
            whole = whole._replace(assign=args[1])
        elif function is call and self._dispatcher.options.resumable:
            whole = whole._replace(arguments=self._pack(name, args[1:]))
        posts = [
            (worker, Request("ask", ("apply", some, whole._replace(own=_among(own or {}, worker.ids)))))
            for worker, some, _ in self._dispatcher.divide(ids)
        ]
        return Calling(posts, ids, name)

    def _run(self, job: Calling) -> Calling:
        with self._dispatcher.turns.take():
            self._dispatcher.require_idle("call", job.ids, queue=True)
            self._dispatcher.run(job)
        return job

    def _listed(self, env_ids: EnvIds) -> list[int]:
        count = self._dispatcher.num_envs
        return list(range(count)) if env_ids is None else arguments.env_id_list(env_ids, count)

    def _pack(self, what: str, value: Any) -> Packed:
        return inputs.packed(self._dispatcher.pool.pack, what, value)


class Calling(Job):
    tried_once = True

    def __init__(self, posts: Posts, ids: list[int], name: str) -> None:
        super().__init__(posts, ids)
        self._name, self.phase = name, "render" if name == "render" else "call"

    def results(self) -> tuple[Any, ...]:
        # The envs of a native batch share one value, which is unpacked once.
        key_of = {i: id(packed) for _, some in self.values for i, packed in some.items()}
        first = {key_of.get(i): i for i in self.ids or ()}
        values = dict(zip(first, self.unpacked(first.values(), f"the value of {self._name!r}"), strict=True))
        return tuple(values[key_of[i]] for i in self.ids or ())


class _Setting(Calling):
    """A change that a rebuilt env must get too. `note(env_id)` is called for each env that has taken it."""

    all_or_none = True

    def __init__(self, posts: Posts, ids: list[int], name: str, note: Callable[[int], None]) -> None:
        super().__init__(posts, ids, name)
        self._note = note

    def receive(self, worker: Worker, request: Request, result: Result, rows: Any) -> None:
        super().receive(worker, request, result, rows)
        for i in result.values or ():
            self._note(i)


def _among(values: Mapping[int, Any], ids: Sequence[int]) -> dict[int, Any]:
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
