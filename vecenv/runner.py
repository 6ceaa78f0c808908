"""`VectorEnv`: the one API, over any kind of worker."""

from __future__ import annotations

import functools
import math
import multiprocessing
import multiprocessing.util
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from vecenv import arguments
from vecenv.actions import SHAREABLE, check_actions, parts_for
from vecenv.errors import VecEnvError, name_envs
from vecenv.handshake import agree
from vecenv.layout import Layout
from vecenv.options import Options, check_options
from vecenv.parcels import Parcel
from vecenv.pool import CLOSE_GRACE, Job, Pool
from vecenv.resets import seeds_by_env, split_reset_mask
from vecenv.workers.base import Crew
from vecenv.workers.group import CALL, PHASES, RENDER
from vecenv.workers.slots import SPARE

EnvIds = Sequence[int] | np.ndarray | None
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class _EpisodeOver(ResetNeeded, VecEnvError, AssertionError):
    """An `AssertionError` too, since that is what `SyncVectorEnv` raises."""


class VectorEnv(gym.vector.VectorEnv):
    """Many envs behind Gymnasium's vector API. Use `make` or one of the four backends to get one.

    Results are writable, and the caller's own for as long as it holds them. One thread drives a runner.
    """

    _pool: Pool

    def __init__(self, env_fns: Iterable[Callable[[], gym.Env[Any, Any]]], **options: Any) -> None:
        self.closed = True  # until there is something to close
        self.env_fns = check_factories(env_fns)
        checked = check_options(**options)
        self.num_envs = len(self.env_fns)
        self.autoreset_mode, self.observation_mode = checked.autoreset_mode, checked.observation_mode
        self._pool = pool = Pool(self._crew(checked))
        # Runs when the runner is dropped and at exit, ahead of multiprocessing's own joins; never in a forked child.
        self._finalizer = multiprocessing.util.Finalize(self, pool.stop, exitpriority=10)
        try:
            self._connect()
        except BaseException:
            self._finalizer.cancel()
            pool.stop(1.0)
            raise
        self.closed = False

    def _crew(self, options: Options) -> Crew:
        raise TypeError("VectorEnv is the base of the backends. Use vecenv.make or vecenv.ShmemVectorEnv")

    def _connect(self) -> None:
        pool = self._pool
        agreed = agree(type(self).__name__, pool.build(), self.observation_mode)
        self.single_observation_space = agreed.single_observation_space
        self.single_action_space = agreed.single_action_space
        self.metadata = {**agreed.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = agreed.render_mode
        self._action_layout = Layout(self.single_action_space)
        pool.attach(Layout(self.single_observation_space), self._action_layout)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        if agreed.observation_space is not None:
            self.observation_space = agreed.observation_space
        self.num_workers = len(pool.workers)
        self._all = range(self.num_envs)
        self._in_flight: set[int] = set()  # sent, and not yet received
        self._pending: tuple[str, Job] | None = None  # the *_async call that has not been waited for
        self._timed_out = False  # whether a wait for it has run out
        self._check_ended = self.autoreset_mode is AutoresetMode.DISABLED
        # (slot, action dtype) -> the shared rows and the requests of a plain step, made once.
        self._plain: dict[tuple[int, Any], tuple[np.ndarray, list[Any]]] = {}
        leaves = self._action_layout.leaves
        simple = pool.crew.shares_memory and not self._action_layout.nested and leaves[0].fixed
        self._plain_shape = (self.num_envs, *leaves[0].shape) if simple else None
        _runners.add(self)

    @functools.cached_property
    def observation_space(self) -> gym.Space[Any]:  # type: ignore[override]
        # Made on first use: the bounds of a batched Box take several times the memory of a batch.
        return batch_space(self.single_observation_space, self.num_envs)

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    # Resetting

    def reset(self, *, seed: Any = None, options: Any = None, env_ids: EnvIds = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes in all envs, in `env_ids`, or in those of `options["reset_mask"]`.

        An int seeds env i with `seed + i`, a list gives each its own, and a `SeedSequence` spawns them. A full reset
        first waits out envs in flight, and makes the runner usable after Ctrl-C.
        """
        job = self._start_reset(seed, options, env_ids)
        self._pool.wait(job)
        return self._reset_result(job)

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        self._pending = ("reset", self._start_reset(seed, options, None))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        return self._reset_result(self._wait("reset", timeout))

    def _start_reset(self, seed: Any, options: Any, env_ids: EnvIds) -> Job:
        pool, ids = self._pool, self._ids(env_ids)
        mask, options = split_reset_mask(options, self.num_envs)
        if mask is not None and ids is not None:
            raise ValueError(f"give either env_ids={ids} or options['reset_mask'], not both")
        seeds = seeds_by_env(seed, self._all if ids is None else ids)
        sealed = self._seal("options", options)
        if mask is not None:
            seeds = {i: seeds[i] for i in np.flatnonzero(mask).tolist()}
        if ids is None and len(seeds) == self.num_envs and not (self.closed or pool.failure):
            self._settle()
        self._require_idle("reset", ids)
        pool.ledger.note_seeds(seeds)
        slot = pool.slots.free_slot() if ids is None else SPARE
        posts = [(worker, ("reset", slot, own, (seeds, sealed))) for worker, own, _ in pool.divide(ids)]
        return pool.submit(Job(slot, ids), posts)

    def _settle(self) -> None:
        """Clear the way for a full reset. An `*_async` call stands until it has been waited for."""
        if self._pool.busy:
            self._pool.recover()
        elif self._pending and not self._timed_out:
            return
        self._pool.drain()
        self._pending, self._timed_out = None, False
        self._in_flight.clear()

    def _reset_result(self, job: Job) -> tuple[Any, dict[str, Any]]:
        rows = None if job.ids is None else np.array(job.ids, np.intp)
        return self._pool.slots.observations(job.slot, rows), self._pool.info(job.values, job.ids, "reset")

    def set_reset_options(self, options: Any, env_ids: EnvIds = None) -> None:
        """Have every later autoreset of these envs pass `options`: one dict or None for all, or a list, one each."""
        pool, ids = self._pool, self._ids(env_ids)
        each = self._spread("options", options, ids, broadcast=False)
        for one in each.values():
            if one is not None and (not isinstance(one, dict) or "reset_mask" in one):
                raise TypeError(f"options must be None or a dict without 'reset_mask', got {one!r}")
        sealed = {i: None if one is None else self._seal("options", one) for i, one in each.items()}
        self._require_idle("call", ids)
        for i, parcel in sealed.items():
            pool.ledger.reset_options[i] = parcel
        pool.wait(pool.submit(Job(), [(w, ("set_reset_options", 0, own, sealed)) for w, own, _ in pool.divide(ids)]))

    # Stepping

    def step(self, actions: Any, env_ids: EnvIds = None) -> Step:
        """Step all envs, or those of `env_ids`; arguments and results have one row for each, in that order.

        What follows an episode's last step depends on `autoreset_mode`. NEXT_STEP: that step returns the final
        observation, and the next ignores its action and returns the reset one with reward 0. SAME_STEP: it returns
        the reset observation, and the final one is in `info["final_obs"]`. DISABLED: the env must be reset first.
        """
        job = self._start_step(actions, env_ids)
        self._pool.wait(job)
        return self._step_result(job.slot, job.ids, job.values)

    def step_async(self, actions: Any) -> None:
        self._pending = ("step", self._start_step(actions, None))

    def step_wait(self, timeout: float | None = None) -> Step:
        job = self._wait("step", timeout)
        return self._step_result(job.slot, job.ids, job.values)

    def _start_step(self, actions: Any, env_ids: EnvIds) -> Job:
        pool = self._pool
        ids = None if env_ids is None else self._ids(env_ids)
        if self.closed or pool.busy or self._pending or self._in_flight or pool.failure or self._check_ended:
            self._require_idle("step", ids)
        slot = pool.slots.free_slot() if ids is None else SPARE
        plain = ids is None and type(actions) is np.ndarray and actions.shape == self._plain_shape
        if plain and (known := self._plain.get((slot, actions.dtype))):
            known[0][...] = actions
            return pool.submit(Job(slot), known[1])
        posts = self._step_requests("step", slot, actions, ids, pool.divide(ids))
        if plain and actions.dtype in SHAREABLE:
            self._plain[slot, actions.dtype] = (pool.slots.actions(0, SHAREABLE[actions.dtype]), posts)
        return pool.submit(Job(slot, ids), posts)

    def _step_requests(self, method: str, slot: int, actions: Any, ids: list[int] | None, shares: Any) -> list[Any]:
        """Check the actions, put the arrays among them in the slots, and make a request for each share."""
        pool, crew = self._pool, self._pool.crew
        columns = check_actions(self._action_layout, actions, self._all if ids is None else ids)
        posts = [
            (worker, (method, slot, own, parts_for(columns, rows, crew.shares_memory, crew.seal)))
            for worker, own, rows in shares
        ]
        for index, column in enumerate(columns if crew.shares_memory else ()):
            if isinstance(column, np.ndarray):
                pool.slots.actions(index, SHAREABLE[column.dtype])[... if ids is None else ids] = column
        return posts

    def _step_result(self, slot: int, ids: list[int] | None, values: list[Any]) -> Step:
        slots = self._pool.slots
        info = self._pool.info(values, ids, "step") if values else {}
        if ids is None:
            return slots.observations(slot), slots.reward.copy(), slots.terminated.copy(), slots.truncated.copy(), info
        rows = np.array(ids, np.intp)
        return slots.observations(slot, rows), slots.reward[rows], slots.terminated[rows], slots.truncated[rows], info

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step in these envs and return at once. `recv` gives the results."""
        pool, given = self._pool, self._ids(env_ids)
        ids = list(self._all) if given is None else given
        self._require_idle("step", ids)
        # A request for each env, so that each is reported as it finishes.
        shares = [(pool.worker_of[i], [i], [row]) for row, i in enumerate(ids)]
        posts = self._step_requests("step_timed", SPARE, actions, ids, shares)
        pool.busy = True
        for post in posts:
            pool.submit(Job(SPARE, post[1][2]), (post,))
        self._in_flight.update(ids)
        pool.busy = False

    def recv(self, wait_num: int | None = None, timeout: float | None = None) -> Step:
        """The results of the `wait_num` envs that finished first (default: all in flight), named in `info["env_id"]`.

        After `timeout` seconds it returns what is ready, which may be no rows. The rest wait for the next `recv`.
        """
        pool, flying = self._pool, len(self._in_flight)
        self._require_idle("step", [])
        if not flying and timeout is None:
            raise NoAsyncCallError("Calling `recv` with no env in flight. Call `send` first.", "step")
        wanted = flying if wait_num is None else min(arguments.integer("wait_num", wait_num, 1, self.num_envs), flying)
        deadline = math.inf if timeout is None else time.monotonic() + arguments.number("timeout", timeout)
        if len(pool.arrived) < flying and self.num_workers > 1:
            pool.poll(0.0)  # an env that finished earlier may not have been heard yet
        while len(pool.arrived) < wanted and pool.poll(deadline):
            pass
        pool.busy = True
        pool.arrived.sort(key=lambda job: job.finished)
        jobs, pool.arrived = pool.arrived[:wanted], pool.arrived[wanted:]
        if wanted == flying:
            jobs.sort(key=lambda job: job.ids or [])  # the order says nothing here, so make it repeatable
        ids = [i for job in jobs for i in job.ids or ()]
        self._in_flight.difference_update(ids)
        result = self._step_result(SPARE, ids, [value for job in jobs for value in job.values])
        pool.busy = False
        if "env_id" in result[4]:
            warnings.warn("recv() replaces the info['env_id'] that the envs report; rename that key", stacklevel=2)
        result[4].update(env_id=np.array(ids, np.int64), _env_id=np.ones(len(ids), bool))
        return result

    # Attributes and methods

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`, found through its wrappers, and called with the arguments if it is callable."""
        return self._apply(None, name, _call, name, args, kwargs)

    def call_at(self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._apply(env_ids, name, _call, name, args, kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._pending = ("call", self._start_apply(None, name, (_call, (name, args, kwargs), {}), {}))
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

    def _start_apply(self, ids: list[int] | None, name: str, call: tuple[Any, ...], own: dict[int, Parcel]) -> Job:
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

    # Closing

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        """Give the envs `timeout` seconds (3 by default) to close, none if `terminate`, then end their processes."""
        self.close_extras(timeout=timeout, terminate=terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        grace = CLOSE_GRACE if timeout is None else arguments.number("timeout", timeout)
        if self.closed:
            return
        self.closed = True
        self._finalizer.cancel()
        self._plain.clear()
        self._pool.stop(0.0 if terminate else grace, raising=not (self._pool.failure or self._pool.busy))
        if self._pending and not (self._timed_out or self._pool.failure or self._pool.busy):
            warnings.warn(
                f"Calling `close` while waiting for a pending call to `{self._pending[0]}` to complete.", stacklevel=3
            )

    def __enter__(self) -> VectorEnv:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Replaces that of Gymnasium before 1.3: the finalizer does its work."""

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied. Make one in the process that uses it")

    # Checks

    def _ids(self, env_ids: EnvIds) -> list[int] | None:
        return None if env_ids is None else arguments.env_id_list(env_ids, self.num_envs)

    def _seal(self, what: str, value: Any) -> Parcel:
        try:
            return self._pool.crew.seal_argument(value)
        except Exception as error:
            raise TypeError(f"{what} cannot be pickled for the workers ({type(error).__name__}: {error})") from error

    def _spread(self, what: str, values: Any, ids: list[int] | None, broadcast: bool) -> dict[int, Any]:
        targets = self._all if ids is None else ids
        if broadcast or not isinstance(values, (list, tuple)):
            return dict.fromkeys(targets, values)
        if len(values) != len(targets):
            raise ValueError(
                f"{what} is a list or tuple, so it needs one item for each of {len(targets)} envs, but it has "
                f"{len(values)}.{' To give every env all of it, pass broadcast=True' * (what == 'values')}"
            )
        return dict(zip(targets, values, strict=True))

    def _require_usable(self) -> None:
        if self.closed:
            forked = ", as it is in any forked child" if self._pool.in_forked_child() else ""
            raise ClosedEnvironmentError(f"Trying to operate on `{type(self).__name__}`, which is closed{forked}.")
        if self._pool.failure or self._pool.busy:
            self._pool.refuse()

    def _require_idle(self, verb: str, ids: list[int] | None) -> None:
        """Raise unless `verb` can start in these envs now."""
        self._require_usable()
        if self._pending and self._timed_out and self._pending[0] == "call":
            self._pool.wait(self._pending[1])  # the caller has given up on its values
            self._pending, self._timed_out = None, False
        if self._pending:
            name = self._pending[0]
            raise AlreadyPendingCallError(
                f"Calling `{verb}_async` while waiting for a pending call to `{name}` to complete. "
                f"Call `{name}_wait` first.",
                name,
            )
        if flying := (self._in_flight if ids is None else self._in_flight.intersection(ids)):
            raise AlreadyPendingCallError(
                f"cannot {verb} {name_envs(sorted(flying))}: in flight. Call `recv` first.", "step"
            )
        if verb == "step" and self._check_ended:
            ended = np.flatnonzero(self._pool.slots.terminated | self._pool.slots.truncated).tolist()
            if ended := [i for i in ended if ids is None or i in ids]:
                advice = f"with autoreset disabled, call reset(env_ids={ended}) first. Nothing was stepped"
                raise _EpisodeOver(f"the episode of {name_envs(ended)} is over: {advice}", ended, "step")

    def _wait(self, name: str, timeout: float | None) -> Job:
        self._require_usable()
        if not self._pending or self._pending[0] != name:
            raise NoAsyncCallError(f"Calling `{name}_wait` without any prior call to `{name}_async`.", name)
        job = self._pending[1]
        if not self._pool.wait(job, None if timeout is None else arguments.number("timeout", timeout)):
            self._timed_out = True
            raise multiprocessing.TimeoutError(f"The call to `{name}_wait` has timed out after {timeout} second(s).")
        self._pending, self._timed_out = None, False
        return job


def check_factories(env_fns: Any) -> list[Callable[[], Any]]:
    if not isinstance(env_fns, Iterable) or isinstance(env_fns, str):
        raise TypeError(f"env_fns must be a list of functions that each make an env, got {env_fns!r}; see vecenv.make")
    factories = list(env_fns)
    if not factories:
        raise ValueError("env_fns is empty. Give at least one function that makes an env")
    for i, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(f"env_fns[{i}] must be a function such as `lambda: gym.make(...)`, got {factory!r}")
    return factories


def _call(env: gym.Env[Any, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def _has(env: gym.Env[Any, Any], name: str) -> bool:
    return env.has_wrapper_attr(name)


def _set(env: gym.Env[Any, Any], value: Any, name: str) -> None:
    env.set_wrapper_attr(name, value)


_runners: weakref.WeakSet[VectorEnv] = weakref.WeakSet()


def _close_in_forked_child() -> None:
    """The workers stay the parent's. Envs in the process itself were copied with it, and go on working."""
    for runner in list(_runners):
        if not runner._pool.crew.in_process:
            runner.closed = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_forked_child)
