"""The four runners and `make`. Each runner only chooses a pool."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vecenv import arguments
from vecenv.envs.batch import Batched
from vecenv.envs.recipes import Recipe
from vecenv.runner.inputs import check_num_envs
from vecenv.runner.options import Options, check_options
from vecenv.runner.vector_env import VectorEnv
from vecenv.workers.local import LocalPool
from vecenv.workers.pool import Pool, PoolOptions
from vecenv.workers.process.pool import ProcessPool

EnvSource = str | EnvSpec | Batched | Callable[..., gym.Env[Any, Any]]

# Packages that register their ids only when they are imported.
_REGISTERED_BY = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}


class DummyVectorEnv(VectorEnv):
    """All envs in this process, one after another: for debugging, and for envs too cheap to send anywhere."""

    _shares_block = True

    def _make_pool(self, options: PoolOptions) -> Pool:
        return LocalPool(options)

    @property
    def envs(self) -> list[gym.Env[Any, Any]]:
        """The envs themselves, as in `SyncVectorEnv`."""
        group = self._dispatcher.pool.workers[0].hosted.object.group
        if group.batched:
            raise AttributeError("a Batched runner has no `envs`: they are rows of one native batch")
        return list(group.envs)


class SubprocVectorEnv(VectorEnv):
    """Envs in worker processes, with actions and results sent over sockets."""

    def _make_pool(self, options: PoolOptions) -> Pool:
        return ProcessPool(options)


class ShmemVectorEnv(VectorEnv):
    """Envs in worker processes, with actions and results in shared memory. Usually the fastest.

    With `caller_steps`, the calling thread is the first worker. That is often faster, but a crash of one of its envs
    ends your process.

    Notes:
    - Under `caller_steps`, `env_timeout` is refused, and `worker_threads` does not apply to the first slice.
      First-ready stepping goes at that slice's pace, so leave the option off for it.
    """

    _shares_block = True

    def __init__(
        self, env_fns: Iterable[Callable[[], gym.Env[Any, Any]]], *, caller_steps: bool = False, **options: Any
    ) -> None:
        if not isinstance(caller_steps, bool):
            raise TypeError(f"caller_steps must be True or False, got {caller_steps!r}")
        self._caller_steps = caller_steps
        super().__init__(env_fns, **options)

    def _make_pool(self, options: PoolOptions) -> Pool:
        return ProcessPool(options, self._caller_steps)


class RayVectorEnv(VectorEnv):
    """Envs on Ray actors. `actor_options` are Ray's own, for each actor: num_cpus, num_gpus, resources and so on.

    Resources that the cluster lacks are refused at once, unless `placement_timeout` gives it that many seconds to grow.

    Notes:
    - `num_workers` is one for each CPU of the cluster, or as many as `actor_options` leave room for. They are spread
      over the nodes, and reserve no CPU, so that a training and an evaluation runner can share a cluster.
    - A request that the cluster is too busy for is refused after 30 s. `context` is refused.
    - Envs see the actor's environment variables, such as `CUDA_VISIBLE_DEVICES`.
    - A lost node is a `WorkerDied` in the phase "idle", and an actor that is silent for 5 s more than `env_timeout` an
      `EnvTimeout`. `close()` leaves Ray running. After `ray.shutdown()` a runner can only be closed.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gym.Env[Any, Any]]],
        *,
        actor_options: Mapping[str, Any] | None = None,
        placement_timeout: float | None = None,
        **options: Any,
    ) -> None:
        self._placement = actor_options, placement_timeout
        super().__init__(env_fns, **options)

    def _make_pool(self, options: PoolOptions) -> Pool:
        return _ray_pool(options, *self._placement)


def _ray_pool(options: PoolOptions, actor_options: Any = None, placement_timeout: Any = None) -> Pool:
    if placement_timeout is not None:
        placement_timeout = arguments.number("placement_timeout", placement_timeout, above=True)
    arguments.require("ray", "ray", "the Ray backend")
    from vecenv.workers.ray.pool import RayPool

    return RayPool(options, dict(actor_options or {}), placement_timeout)


BACKENDS: dict[str, type[VectorEnv]] = {
    "dummy": DummyVectorEnv,
    "subproc": SubprocVectorEnv,
    "shmem": ShmemVectorEnv,
    "ray": RayVectorEnv,
}


def make(
    env: EnvSource | Sequence[EnvSource],
    num_envs: int | None = None,
    *,
    backend: str = "shmem",
    wrappers: Sequence[Callable[[gym.Env[Any, Any]], gym.Env[Any, Any]]] = (),
    env_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> VectorEnv:
    """A runner of `num_envs` copies (1 by default) of a Gymnasium id, an `EnvSpec` or what a factory returns.

    A list of those has one for each env, and `Batched` gives each worker a native batch. `env_kwargs` go to every env,
    and `wrappers` are applied to each in order. `options` go to the runner.

    Notes:
    - Blocking envs also stay in their worker if they hold a file lock, use the process's id, have an exit hook, or run
      under `resumable` with `max_restarts`. One that moves takes its sockets and files along.
    - Of envs that wait, a hang loses only the one: its task is cancelled, its process killed, or its thread left to
      close the env if it ever wakes. A thread that crashes or keeps the GIL is laid to all the envs of its worker.
    - Under `max_restarts`, an env that is lost between episodes or in a reset is simply reset, with
      `info["restarted"]`. An env's own key of that name is refused.
    - An env may start processes and install signal handlers. Its processes get the default actions.
    - The checks on what envs share miss: changes past the first 1 MB or 10,000 parts of a value, objects that do not
      pickle or that envs reach only through containers of their own, and modules that are imported in a method.
    """
    return runner_class(backend)(env_factories(env, num_envs, wrappers, env_kwargs), **options)


def runner_class(backend: str) -> type[VectorEnv]:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {list(BACKENDS)}, got {backend!r}")
    return BACKENDS[backend]


def pool_of(backend: str, options: dict[str, Any]) -> tuple[Pool, Options]:
    """The pool that a runner with these arguments would have, and its checked options."""
    kind = runner_class(backend)
    placement = [options.pop(name, None) for name in ("actor_options", "placement_timeout") if kind is RayVectorEnv]
    checked = check_options(**options)
    if kind is RayVectorEnv:
        return _ray_pool(checked.pool, *placement), checked
    return (LocalPool if kind is DummyVectorEnv else ProcessPool)(checked.pool), checked


def env_factories(
    env: Any, num_envs: int | None = None, wrappers: Any = (), env_kwargs: Mapping[str, Any] | None = None
) -> list[Callable[[], Any]]:
    """A function for each env, from the arguments that `make` and `Actors` share."""
    if not isinstance(env, (list, tuple)):
        count = 1 if num_envs is None else check_num_envs(num_envs)
        return [env_factory(env, wrappers, env_kwargs)] * count
    if not env:
        raise ValueError("env is an empty list. Give a Gymnasium id or a function for each env")
    if num_envs is not None and check_num_envs(num_envs) != len(env):
        raise ValueError(f"num_envs={num_envs}, but env is a list of {len(env)}, one for each env. Leave num_envs out")
    check_num_envs(len(env))
    if isinstance(wrappers, Iterator):
        wrappers = tuple(wrappers)
    distinct = {id(one): one for one in env}
    factories = {key: env_factory(one, wrappers, env_kwargs) for key, one in distinct.items()}
    return [factories[id(one)] for one in env]


def env_factory(env: Any, wrappers: Any = (), env_kwargs: Mapping[str, Any] | None = None) -> Callable[[], Any]:
    """A function that makes one env. A wrong id is refused here, before any worker starts."""
    if not isinstance(wrappers, Iterable) or not all(map(callable, wrappers := tuple(wrappers))):
        raise TypeError(f"wrappers must be a list of functions that each wrap an env, got {wrappers!r}")
    if not isinstance(env_kwargs, Mapping | None):
        raise TypeError(f"env_kwargs must be a dict, got {env_kwargs!r}")
    if isinstance(env, Batched):
        return _batch_factory(env, tuple(wrappers), dict(env_kwargs or {}))
    if isinstance(env, str):
        _register(env)
    elif not isinstance(env, EnvSpec) and not callable(env):
        raise TypeError(f"env must be a Gymnasium id, an EnvSpec or a function that makes an env, got {env!r}")
    return Recipe(env, tuple(wrappers), dict(env_kwargs or {}))


def job_env(env: Any) -> Any:
    """`Job.env`, checked, to be packed for `ResetArgs.envs`. A worker may not know an id, so it gets the spec."""
    if isinstance(env, Batched):
        raise TypeError(f"a job's env must be one env's id or factory, got {env}")
    env_factory(env)
    return gym.registry.get(env, env) if isinstance(env, str) else env


def _batch_factory(batch: Batched, wrappers: Sequence[Any], kwargs: dict[str, Any]) -> Batched:
    if wrappers:
        raise ValueError(
            "wrappers cannot be used with Batched, whose envs are no objects to wrap. Apply vector wrappers to the "
            "runner, or to the batch within its factory"
        )
    if isinstance(batch.source, str):
        _register(batch.source)
    return batch.given(kwargs)


def _register(env_id: str) -> None:
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    for prefix, package in _REGISTERED_BY.items():
        if name.startswith(prefix) and name not in gym.registry:
            arguments.require(package, "envs", f"the env {name}")
    # gym.make takes a name with no version as its newest one, which gym.spec does not.
    if any(known.startswith(f"{name}-v") for known in gym.registry):
        return
    try:
        gym.spec(name)
    except (gym.error.NameNotFound, gym.error.NamespaceNotFound) as error:
        advice = f"If a package registers it on import, name that too: 'package:{name}'"
        raise type(error)(f"{error} {advice}" if not module else str(error)) from None
