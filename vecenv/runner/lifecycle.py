"""A runner from construction to close, and what may be asked of it in each state."""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.util
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from vecenv import arguments
from vecenv.errors import VecEnvError, name_envs
from vecenv.layout import Layout
from vecenv.packing import Packed
from vecenv.runner.dispatcher import CLOSE_GRACE, Job, Pool
from vecenv.runner.spaces import agree
from vecenv.workers.base import Crew
from vecenv.workers.options import Options, check_options

EnvIds = Sequence[int] | np.ndarray | None
_Self = TypeVar("_Self")


class _EpisodeOver(ResetNeeded, VecEnvError, AssertionError):
    """An `AssertionError` too, since that is what `SyncVectorEnv` raises."""


class Lifecycle(gym.vector.VectorEnv):
    _pool: Pool

    def __init__(self, env_fns: Iterable[Callable[[], gym.Env[Any, Any]]], **options: Any) -> None:
        self.closed = True  # until there is something to close
        self.env_fns = check_factories(env_fns)
        checked = check_options(**options)
        self.num_envs = len(self.env_fns)
        self.autoreset_mode, self.observation_mode = checked.autoreset_mode, checked.observation_mode
        self.max_restarts = checked.max_restarts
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
        _runners.add(self)

    @functools.cached_property
    def observation_space(self) -> gym.Space[Any]:  # type: ignore[override]
        # Made on first use: the bounds of a batched Box take several times the memory of a batch.
        return batch_space(self.single_observation_space, self.num_envs)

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
        self._pool.stop(0.0 if terminate else grace, raising=not (self._pool.failure or self._pool.busy))
        if self._pending and not (self._timed_out or self._pool.failure or self._pool.busy):
            warnings.warn(
                f"Calling `close` while waiting for a pending call to `{self._pending[0]}` to complete.", stacklevel=3
            )

    def __enter__(self: _Self) -> _Self:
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

    def _seal(self, what: str, value: Any) -> Packed:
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
        if self.closed or self._pool.stopped:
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

    def _defer(self, name: str, job: Job) -> None:
        """Leave a job that has been submitted to its `*_wait`."""
        self._pending, self._pool.busy = (name, job), False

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


_runners: weakref.WeakSet[Lifecycle] = weakref.WeakSet()


def _close_in_forked_child() -> None:
    """The workers stay the parent's. Envs in the process itself were copied with it, and go on working."""
    for runner in list(_runners):
        if not runner._pool.crew.in_process:
            runner.closed = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_forked_child)
