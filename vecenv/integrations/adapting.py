"""What the SB3 and Tianshou adapters share. Workers import this module, so it must not import those libraries."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from vecenv import arguments
from vecenv.data import infos
from vecenv.envs.foreign import old_gym_wrapper
from vecenv.resume import layers
from vecenv.runner import VectorEnv
from vecenv.runner.backends import runner_class


def start(
    env_fns: Iterable[Callable[[], Any]], backend: str, mode: AutoresetMode, options: dict[str, Any]
) -> VectorEnv:
    """A runner whose infos stay one dict for each env. Read them with `own_infos`."""
    if "autoreset_mode" in options:
        raise TypeError(
            f"autoreset_mode={options['autoreset_mode']!r} cannot be set: the adapter needs {mode.name}. Leave it out"
        )
    return runner_class(backend)(env_fns, autoreset_mode=mode, info_format=infos.split, **options)


def own_infos(info: dict[str, Any], rows: int) -> list[dict[Any, Any]]:
    return info.get("each") or [{} for _ in range(rows)]


# Run in the workers


def converting_old_gym(factory: Callable[[], Any]) -> Any:
    env = factory()
    if wrapper := old_gym_wrapper(env):
        return getattr(arguments.require("shimmy", "shimmy", "an env of OpenAI's old gym"), wrapper)(env=env)
    return env


def get_attr(env: gym.Env[Any, Any], name: str) -> Any:
    return env.get_wrapper_attr(name)


def call_method(env: gym.Env[Any, Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def set_outermost(env: gym.Env[Any, Any], value: Any, name: str) -> None:
    setattr(env, name, value)


def set_unwrapped(env: gym.Env[Any, Any], value: Any, name: str) -> None:
    setattr(env.unwrapped, name, value)


def is_wrapped(env: gym.Env[Any, Any], wrapper_class: type) -> bool:
    return any(isinstance(wrapper, wrapper_class) for wrapper in layers.wrappers(env).values())


def seed_by_method(env: gym.Env[Any, Any], seed: int | None) -> tuple[bool, Any]:
    """Seed the action space, and call the env's own `seed` if it has one. Says whether it had, and the result."""
    env.action_space.seed(seed)
    try:
        return True, env.seed(seed)  # type: ignore[attr-defined]
    except (AttributeError, NotImplementedError):
        return False, None
