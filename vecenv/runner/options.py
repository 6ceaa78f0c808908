"""The options that every runner takes, checked."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv import arguments
from vecenv.data import infos
from vecenv.envs.arguments import Rules
from vecenv.resume import journal
from vecenv.workers.pool import PoolOptions


@dataclass(frozen=True)
class Options:
    pool: PoolOptions
    autoreset_mode: AutoresetMode
    observation_mode: str | tuple[Space[Any], Space[Any]]
    max_restarts: int
    info_keys: frozenset[Any] | None  # None keeps all
    info_format: Callable[..., dict[Any, Any]]  # `infos.merge`, or `infos.split` under an adapter
    resumable: bool = False
    threaded: bool = False

    @property
    def rules(self) -> Rules:
        most_steps = journal.MOST_STEPS if self.resumable else 0
        rules = Rules(self.autoreset_mode, self.info_keys, self.max_restarts > 0, most_steps, threaded=self.threaded)
        return rules._replace(timeout=self.pool.timeout, may_fork=self.pool.num_workers is None)


def check_options(
    *,
    num_workers: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    observation_mode: Any = "same",
    env_timeout: float | None = None,
    max_restarts: int = 0,
    resumable: bool = False,
    threaded: bool = False,
    worker_threads: int | None = 1,
    worker_env_vars: Any = None,
    info_keys: Any = "all",
    context: str | None = None,
    copy: bool = True,
    daemon: bool = True,
    shared_memory: bool = True,
    worker: None = None,
    max_concurrency: int | None = None,
    info_format: Callable[..., dict[Any, Any]] = infos.merge,
    **unknown: Any,
) -> Options:
    """`copy`, `daemon` and `shared_memory` are Gymnasium's. No value of them changes a result, so they do nothing."""
    if unknown:
        known = ", ".join(name for name in check_options.__kwdefaults__ or () if name != "info_format")
        raise TypeError(
            f"unknown option {', '.join(f'{k}={v!r}' for k, v in unknown.items())}. The options are {known}; "
            "backend='shmem' also takes caller_steps, and backend='ray' actor_options and placement_timeout. "
            "Arguments for the env go in make(..., env_kwargs={...})"
        )
    if worker is not None:
        raise ValueError(f"worker={worker!r} cannot be used: a worker here steps several envs. Use an env wrapper")
    if context is not None and context not in multiprocessing.get_all_start_methods():
        raise ValueError(f"context must be None or one of {multiprocessing.get_all_start_methods()}, got {context!r}")
    for name, value in {"resumable": resumable, "threaded": threaded}.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    limits = {"num_workers": num_workers, "max_concurrency": max_concurrency}
    pool = PoolOptions(
        num_workers=min((arguments.integer(k, v) for k, v in limits.items() if v is not None), default=None),
        timeout=None if env_timeout is None else arguments.number("env_timeout", env_timeout, above=True),
        threads=None if worker_threads is None else arguments.integer("worker_threads", worker_threads),
        context=context,
        variables=None if worker_env_vars is None else functools.partial(_variables, worker_env_vars),
    )
    return Options(
        pool=pool,
        autoreset_mode=_autoreset_mode(autoreset_mode),
        observation_mode=_observation_mode(observation_mode),
        max_restarts=arguments.integer("max_restarts", max_restarts, 0),
        info_keys=arguments.info_key_set(info_keys),
        info_format=info_format,
        resumable=resumable,
        threaded=threaded,
    )


def _variables(given: Any, number: int) -> dict[str, str]:
    """One worker's part of `worker_env_vars`."""
    own = given(number) if callable(given) else given
    if isinstance(given, list | tuple) and given:
        own = given[number % len(given)]
    if not isinstance(own, Mapping) or not all(isinstance(text, str) for pair in own.items() for text in pair):
        raise TypeError(
            "worker_env_vars must be a dict of strings, a list of such dicts that the workers take in turn, or a "
            f"function from a worker's number to one. Worker {number} would get {own!r}"
        )
    if bad := [name for name, text in own.items() if not name or "=" in name or "\0" in name + text]:
        raise ValueError(f"worker_env_vars has {bad[0]!r}: no name may be empty or hold '=', and no text a null byte")
    return dict(own)


def _autoreset_mode(value: Any) -> AutoresetMode:
    for mode in AutoresetMode:
        if value in (mode, mode.value, mode.name, mode.name.lower()):
            return mode
    names = [mode.value for mode in AutoresetMode]
    raise ValueError(f"autoreset_mode must be a gymnasium.vector.AutoresetMode or one of {names}, got {value!r}")


def _observation_mode(value: Any) -> Any:
    # Programs match these messages, so they are worded as Gymnasium's.
    if isinstance(value, tuple) and len(value) == 2:
        if not all(isinstance(space, Space) for space in value):
            raise TypeError(
                f"Expected both elements of observation_mode to be Spaces, got {type(value[0])} and {type(value[1])}"
            )
    elif value not in ("same", "different"):
        raise ValueError(
            "Invalid `observation_mode`, expected: 'same' or 'different' or tuple of single and batch observation "
            f"space, actual got {value}"
        )
    return value
