"""Ordinary envs, in the group that suits them. What suits them shows only once they are built, or have taken steps."""

from __future__ import annotations

import functools
import inspect
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from vecenv import system
from vecenv.envs import bindings
from vecenv.envs.arguments import Ids, RebuildSpec, Result, Rules
from vecenv.envs.env_list import EnvList
from vecenv.envs.results import ResultBlock
from vecenv.errors import name_envs
from vecenv.failures import Failure, Phase
from vecenv.system.interrupts import new_lock

# An env's step counts as waiting if it sleeps this many seconds, and for longer than it computes.
_LEAST_WAIT = 0.0005
_WAITS_IN_A_ROW, _STEPS_WATCHED = 3, 16


class Builder:
    """A group's factories, with the envs that were built ahead to be looked at. Any thread may call it."""

    def __init__(self, ids: range, factories: Callable[[int], Callable[[], Any]], rules: Rules, remote: bool) -> None:
        self._ids, self._factories, self._rules, self._remote = ids, factories, rules, remote
        self._lock = new_lock()
        self.ahead: dict[int, Any] = {}  # by id: an env, or the exception that its factory raised
        self.on_loop = False
        self._made: dict[int, tuple[int, Any]] = {}  # by the `id` of an innermost env: its index, and a weak reference

    def list_of(self, ids: range, status: Any) -> EnvList:
        """Of some of the envs."""
        envs = EnvList(ids, lambda k: self._factory(ids[k]), self._rules, status, self._remote)
        envs.make = self._make
        return envs

    def _factory(self, i: int) -> Callable[[], Any]:
        with self._lock:
            return self._factories(i - self._ids.start)

    def _make(self, i: int, factory: Callable[[], Any]) -> Any:
        if i not in self.ahead or factory is not self._factory(i):
            env = self._made_plain(factory())
        elif isinstance(self.ahead[i], Exception):
            raise self.ahead.pop(i)
        else:
            env = self._made_plain(self.ahead.pop(i))
        if isinstance(env, gym.Env):
            inner = env.unwrapped
            with self._lock:
                (other, made), self._made[id(inner)] = self._made.get(id(inner), (i, None)), (i, weakref.ref(inner))
            if other != i and made() is inner:
                raise ValueError(
                    f"the factories of envs {other} and {i} returned the same env object. Each call must make a new "
                    "one: `lambda: gym.make(...)`, not `lambda: env`"
                )
        return env

    def _made_plain(self, env: Any) -> Any:
        if not self.on_loop:
            if _is_async(env):
                raise TypeError("an env with `async def` methods cannot be threaded, nor take the place of a plain env")
            return env
        from vecenv.workers import tasks

        env = tasks.awaited(env) if inspect.iscoroutine(env) else env
        for layer in bindings.layers_of(env):
            for name in _async_methods(layer.__class__):
                setattr(layer, name, tasks.awaiting(getattr(layer, name)))
        return env

    def look_for_async(self, status: Any) -> bool:
        """Build envs until one is async, or fails."""
        for i in self._ids:
            status[0] = Phase.CONSTRUCT.mark(i)
            try:
                env = self.ahead[i] = self._factory(i)()
            except Exception as error:
                if isinstance(error, RuntimeError) and "no running event loop" in str(error):
                    return True  # as an HTTP client's session says. It is built again on one
                self.ahead[i] = error
                break
            if inspect.iscoroutine(env) or _is_async(env):
                return True
            if not isinstance(env, gym.Env):
                break
        return False


def _is_async(env: Any) -> bool:
    return any({"reset", "step"}.intersection(_async_methods(layer.__class__)) for layer in bindings.layers_of(env))


@functools.lru_cache(64)
def _async_methods(kind: Any) -> list[str]:
    names = (name for name in dir(kind) if not name.startswith("_"))
    return [name for name in names if inspect.iscoroutinefunction(getattr(kind, name, None))]


class AdaptiveGroup:
    """Stands for an `EnvList`, or for the `WaitingGroup` that takes its place."""

    def __init__(
        self, ids: range, factories: Callable[[int], Callable[[], Any]], rules: Rules, status: Any, remote: bool
    ) -> None:
        self.ids, self._rules, self._status, self._remote = ids, rules, status, remote
        self._builder, self._chosen = Builder(ids, factories, rules, remote), False
        self._attached: tuple[ResultBlock, slice] | None = None
        self._use(self._builder.list_of(ids, status))
        if rules.may_fork and remote and len(ids) > 1 and not rules.threaded and system.FORKS_SAFELY:
            self._bindings, self._watched, self._waits = bindings.Bindings(lambda: self._group.envs), 0, 0
            self.step, self.reset = self._watched_step, functools.partial(self._bindings.watch, self._group.reset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def _use(self, group: Any) -> None:
        """What every step uses is kept at hand."""
        self._group, self.concurrent, self.advice = group, group.concurrent, group.advice
        self.step, self.reset, self.new_journal_entries = group.step, group.reset, group.new_journal_entries

    def build(self) -> Result:
        self._choose()
        return self._group.build()  # type: ignore[no-any-return]

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        self._choose()  # a new worker gets no `build`
        self._group.rebuild(specs)

    def attach(self, block: ResultBlock, rows: slice) -> None:
        self._attached = (block, rows)
        self._group.attach(block, rows)

    def close(self) -> list[Failure]:
        for env in self._builder.ahead.values():  # behind one that failed
            if isinstance(env, gym.Env) and not self._builder.on_loop:
                env.close()
        self._builder.ahead.clear()
        return self._group.close()  # type: ignore[no-any-return]

    def _choose(self) -> None:
        chosen, self._chosen = self._chosen, True
        if chosen or not (self._rules.threaded or self._builder.look_for_async(self._status)):
            return
        from vecenv.envs import waiting

        self._builder.on_loop = not self._rules.threaded
        self._use(waiting.in_process(self.ids, self._builder.list_of, self._rules, self._status, self._remote))
        if self._attached:
            self._group.attach(*self._attached)

    def _watched_step(self, ids: Ids, *args: Any, **kwargs: Any) -> Result | None:
        """One of the first steps. It counts the thread's sleeps too, since a busy machine also makes a step slow."""
        before = _usage()
        result = self._bindings.watch(self._group.step, ids, *args, **kwargs)
        wall, own, cpu, sleeps = (_usage() - before) / max(len(self.ids if ids is None else ids), 1)
        waited = sleeps >= 0.5 and wall - cpu > max(_LEAST_WAIT, cpu) and cpu - own < _LEAST_WAIT
        self._watched, self._waits = self._watched + 1, self._waits + 1 if waited else 0
        if self._waits == 1:
            self._since = time.perf_counter(), _childrens_seconds()
        if self._waits >= _WAITS_IN_A_ROW and self._settled(result):
            self._use(self._group)
            # A simulator that computes in a child of this process has its core already.
            if _childrens_seconds() - self._since[1] < (time.perf_counter() - self._since[0]) / 2:
                self._spread(wall - cpu)
        elif self._watched >= _STEPS_WATCHED and not waited:
            self._use(self._group)
        return result  # type: ignore[no-any-return]

    def _settled(self, result: Result | None) -> bool:
        """Whether no env is about to be rebuilt."""
        return not (result and result.failures) and None not in self._group.envs

    def _spread(self, wait: float) -> None:
        from vecenv.envs import waiting

        rules, bound = self._rules, self._bindings
        copied = rules.keep_going and rules.most_steps
        reason = "resumable is combined with max_restarts" if copied else bound.reason()
        if reason is None:
            try:
                self._use(waiting.forked(self._group, bound, self._builder.list_of, rules, self._status))
            except OSError as error:
                reason = f"the system refuses ({error})"
            else:
                return self._group.attach(*self._attached, moved=True)  # type: ignore[misc, no-any-return]
        self.advice["waiting"] = (
            f"{name_envs(self.ids)} wait for {wait * 1000:.1f} ms of each step, one after another. They cannot be "
            f"moved to processes of their own, since {reason}. To have them wait side by side, pass threaded=True, "
            "or num_workers= as many as there are envs"
        )


def _usage() -> np.ndarray:
    return np.array([time.perf_counter(), time.thread_time(), time.process_time(), system.count_sleeps()])


def _childrens_seconds() -> float:
    return system.work_of(psutil.Process().children(recursive=True)).seconds
