"""`VectorEnv`: the one API, over any backend."""

from __future__ import annotations

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from vecenv import arguments
from vecenv.data import infos
from vecenv.envs.host import GroupHost, hosts_of
from vecenv.runner import calls
from vecenv.runner.dispatcher import Dispatcher, grace_of
from vecenv.runner.inputs import EnvIds, check_factories
from vecenv.runner.options import check_options
from vecenv.runner.spaces import agree
from vecenv.runner.states import EnvStates, Restored
from vecenv.runner.stepper import Step, Stepper
from vecenv.workers.pool import Pool, PoolOptions

_Self = TypeVar("_Self")


class VectorEnv(gym.vector.VectorEnv):
    """Many envs behind Gymnasium's vector API. Use `make` or one of the four backends to get one.

    Results are writable, and the caller's own for as long as it holds them. One thread resets and steps a runner.
    Any other may meanwhile reach the envs' attributes and methods, which happens between two steps, or close it.

    Notes:
    - Only the stepping thread uses `send`, `recv` and the `*_async` pairs. Another thread's call waits for the envs in
      flight, whose results stay with the stepping thread. If one fails just then, the calling thread gets the
      exception, and the stepping thread an error that quotes it.
    - An interrupted `set_attr` has reached all of its envs or none, but for those of a worker that was replaced.
    - A runner holds three descriptors for each worker (five under "forkserver"), and three more. A large observation
      keeps its shared block, and one descriptor, for as long as it is held.
    """

    num_envs: int
    """How many envs there are."""
    num_workers: int
    """Over how many workers they are split."""
    single_observation_space: gym.Space[Any]
    """One env's observation space."""
    single_action_space: gym.Space[Any]
    """One env's action space."""
    single_reward_space: gym.spaces.Box
    """One env's `reward_space`, or else a Box of shape ()."""

    _shares_block = False  # whether the groups write to this process's result block

    def __init__(self, env_fns: Iterable[Callable[[], gym.Env[Any, Any]]], **options: Any) -> None:
        self.env_fns = check_factories(env_fns)
        checked = check_options(**options)
        self.num_envs = len(self.env_fns)
        self.autoreset_mode, self.observation_mode = checked.autoreset_mode, checked.observation_mode
        self.max_restarts, self.resumable = checked.max_restarts, checked.resumable
        self._dispatcher = Dispatcher(self._make_pool(checked.pool), checked, self.num_envs, type(self).__name__)
        with self._dispatcher.starting(self):
            self._connect("autoreset_mode" in options)

    def _make_pool(self, options: PoolOptions) -> Pool:
        raise TypeError("VectorEnv is the base of the backends. Use vecenv.make or vecenv.ShmemVectorEnv")

    def _connect(self, mode_stated: bool) -> None:
        rules = self._dispatcher.options.rules._replace(mode_stated=mode_stated)
        descriptions = self._dispatcher.build(hosts_of(self.env_fns, rules, GroupHost))
        agreed = agree(type(self).__name__, descriptions, self.observation_mode)
        self.batched, self.autoreset_mode = agreed.batched, agreed.batch_mode or self.autoreset_mode
        self.single_observation_space = agreed.single_observation_space
        self.single_action_space = agreed.single_action_space
        self.single_reward_space = agreed.single_reward_space
        self.metadata = {**agreed.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = agreed.render_mode
        # Its parts, for vecenv's own collector and adapters.
        self.calls = calls.Calls(self._dispatcher)
        self.states = EnvStates(self._dispatcher, self.calls, self)
        self.stepper = Stepper(self._dispatcher, agreed, self._shares_block)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        if agreed.observation_space is not None:
            self.observation_space = agreed.observation_space
        self.num_workers = len(self._dispatcher.workers)

    @functools.cached_property
    def observation_space(self) -> gym.Space[Any]:  # type: ignore[override]
        # Made on first use: the bounds of a batched Box take several times the memory of a batch.
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def reward_space(self) -> gym.spaces.Box:
        """`single_reward_space`, under the name that MO-Gymnasium's vector wrappers read."""
        return self.single_reward_space

    def _ids(self, env_ids: EnvIds) -> list[int] | None:
        return None if env_ids is None else arguments.env_id_list(env_ids, self.num_envs)

    # Resetting

    def reset(self, *, seed: Any = None, options: Any = None, env_ids: EnvIds = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes in all envs, in `env_ids`, or in those of `options["reset_mask"]`.

        An int seeds env i with `seed + i`, a list gives each its own, and a `SeedSequence` spawns them. `options` is
        one dict for all, or a list with one for each. A full reset first waits out a pending call and envs in flight,
        and makes the runner usable after Ctrl-C.
        """
        with self._dispatcher.turns.take():
            self._dispatcher.run(job := self.stepper.reset_job(seed, options, self._ids(env_ids)))
            return self.stepper.reset_result(job)

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        """Start a reset of all envs, for `reset_wait`."""
        with self._dispatcher.turns.take():
            self._dispatcher.defer("reset", self.stepper.reset_job(seed, options, None, deferred=True))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """The result of `reset_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        with self._dispatcher.turns.take():
            return self.stepper.reset_result(self._dispatcher.resume("reset", _seconds(timeout)))

    def set_reset_options(self, options: Any, env_ids: EnvIds = None) -> None:
        """Have every later autoreset of these envs pass `options`: one dict or None for all, or a list, one each."""
        self.calls.set_reset_options(env_ids, options)

    # Stepping

    def step(self, actions: Any, env_ids: EnvIds = None) -> Step:
        """Step all envs, or those of `env_ids`; arguments and results have one row for each, in that order.

        What follows an episode's last step depends on `autoreset_mode`. NEXT_STEP: that step returns the final
        observation, and the next ignores its action and returns the reset one with reward 0. SAME_STEP: it returns
        the reset observation, and the final one is in `info["final_obs"]`. DISABLED: the env must be reset first.
        """
        return self.stepper.step(actions, None if env_ids is None else self._ids(env_ids))

    def step_async(self, actions: Any) -> None:
        """Start a step of all envs, for `step_wait`."""
        with self._dispatcher.turns.take():
            self._dispatcher.defer("step", self.stepper.step_job(actions))

    def step_wait(self, timeout: float | None = None) -> Step:
        """The result of `step_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        with self._dispatcher.turns.take():
            job = self._dispatcher.resume("step", _seconds(timeout))
            return self.stepper.step_result(job.ids, job.values, job.slot)

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step in these envs and return at once. `recv` gives the results.

        Notes:
        - Sending to, resetting or calling an env in flight raises `AlreadyPendingCallError`; only a full `reset` waits.
        - Envs in this process step only during `recv`, whose `timeout` cannot end one of their steps.
        """
        ids = self._ids(env_ids)
        with self._dispatcher.turns.take():
            self.stepper.require_steppable(ids)
            self.stepper.send(actions, list(range(self.num_envs)) if ids is None else ids)

    def recv(self, wait_num: int | None = None, timeout: float | None = None) -> Step:
        """The results of the `wait_num` envs that finished first (default: all in flight), named in `info["env_id"]`.

        After `timeout` seconds it returns what is ready, which may be no rows. The rest wait for the next `recv`.
        An `env_id` that the envs report themselves is in `info["own_env_id"]`.
        """
        count = None if wait_num is None else arguments.integer("wait_num", wait_num, 1, self.num_envs)
        deadline = math.inf if timeout is None else time.monotonic() + arguments.number("timeout", timeout)
        ids, result = self.stepper.receive(count, deadline)
        if "env_id" in result[4]:
            result[4].update(own_env_id=result[4]["env_id"], _own_env_id=result[4]["_env_id"])
        result[4].update(env_id=np.array(ids, np.int64), _env_id=np.ones(len(ids), bool))
        return result

    # Attributes and methods of the envs

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`, found through its wrappers, and called with the arguments if it is callable."""
        return self.call_at(None, name, *args, **kwargs)

    def call_at(self, env_ids: EnvIds, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`call`, for the envs of `env_ids`."""
        return self.calls.apply(env_ids, name, calls.call, name, args, kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call`, for `call_wait`."""
        with self._dispatcher.turns.take():
            job = self.calls.job(None, name, calls.call, (name, args, kwargs))
            self._dispatcher.require_idle("call", None)
            self._dispatcher.defer("call", job)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The result of `call_async`, or `multiprocessing.TimeoutError` after `timeout` seconds."""
        with self._dispatcher.turns.take():
            return self._dispatcher.resume("call", _seconds(timeout)).results()  # type: ignore[no-any-return]

    def get_attr(self, name: str, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """As `call` with no arguments, which is Gymnasium's meaning."""
        return self.call_at(env_ids, name)

    def has_attr(self, name: str) -> bool:
        """Whether every env has the attribute."""
        return all(self.calls.apply(None, name, calls.has_attr, name))

    def set_attr(self, name: str, values: Any, env_ids: EnvIds = None, broadcast: bool = False) -> None:
        """Set an attribute through the wrappers. A list or tuple has one value for each env, unless `broadcast`.

        A name that an env does not have is created, with a warning.
        """
        self.calls.assign(env_ids, name, calls.set_attr, values, broadcast)

    def render(self, env_ids: EnvIds = None) -> tuple[Any, ...]:
        """Each env's frame, in its `render_mode`."""
        return self.call_at(env_ids, "render")

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which other envs go on: with `resumable` from this very step, and else from new episodes."""
        within_call = self._dispatcher.turns.held()
        with self._dispatcher.turns.take():
            return self.states.save(within_call)

    def load_state_dict(self, state: dict[str, Any], *, allow_pickle: bool = False) -> tuple[Any, dict[str, Any]]:
        """Go on from a state of the same envs, on any backend. Returns the observations and info to go on from.

        `info["resumed"]` is False for the envs that start a fresh episode instead.
        """
        with self._dispatcher.turns.take():
            obs, restored = self.state_loader(state, allow_pickle)()
        if restored.warning:
            warnings.warn(restored.warning, stacklevel=2)
        info = infos.from_rows(enumerate(restored.infos), self.num_envs)
        return obs, info | {"resumed": restored.exact, "_resumed": np.ones(self.num_envs, bool)}

    def state_loader(self, state: Any, allow_pickle: bool) -> Callable[[], tuple[Any, Restored]]:
        # Checks the state, so that the parts of a run can all be checked before any is loaded.
        with self._dispatcher.turns.take():
            content = self.states.checked(state, allow_pickle)

        def load() -> tuple[Any, Restored]:
            with self._dispatcher.turns.take():
                self.stepper.moves += 1
                restored = self.states.restore(content)
                return self.stepper.loaded(), restored

        return load

    # Closing

    @property  # type: ignore[override]
    def closed(self) -> bool:
        """Whether it has been closed. In a forked child, a runner with workers counts as closed."""
        return not hasattr(self, "stepper") or self._dispatcher.closed

    @closed.setter
    def closed(self, value: bool) -> None:  # Gymnasium's wrappers set it
        self._dispatcher.closed |= value

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        """Close the envs, and end their processes.

        It waits for as long as an env is working, or else for `timeout` seconds in all, or not at all if `terminate`.

        Notes:
        - An env that neither computes nor writes for 3 s is interrupted, with a warning, and the next gets its turn. If
          that hangs too, the worker gets SIGTERM and then SIGKILL. For envs that wait for longer, pass a `timeout`.
        - A step that is still running gets 3 s. A process that an env leaves behind, such as an encoder, may go on for
          as long as it writes, and compute for 30 s between two writes.
        - An exception from an env's `close` is raised once everything has ended. Ctrl-C ends any wait, and the next
          `close`, or the exit, finishes. A thread that is waiting for workers gets `ClosedEnvironmentError`.
        """
        self.close_extras(timeout=timeout, terminate=terminate)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:  # type: ignore[override]
        grace = grace_of(timeout, terminate)
        if hasattr(self, "stepper"):
            try:
                self._dispatcher.close(grace)
            finally:
                if self._dispatcher.closed:
                    self.stepper.release()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Replaces that of Gymnasium before 1.3: the finalizer does its work."""

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied. Make one in the process that uses it")


def _seconds(timeout: float | None) -> float | None:
    return None if timeout is None else arguments.number("timeout", timeout)
