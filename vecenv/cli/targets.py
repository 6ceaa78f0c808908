"""The envs and functions that a command line names."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from vecenv.runner.backends import env_factory


class UsageError(Exception):
    """A mistake on the command line. It is shown as one line, with no traceback."""


@dataclass(frozen=True)
class Target:
    """ENV and --kwargs as they were typed. Nothing is imported until it is asked for, so a worker can be the first."""

    env: str
    kwargs: str | None = None

    def env_kwargs(self) -> dict[str, Any]:
        """--kwargs, as JSON or as a Python literal."""
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse("{}" if self.kwargs is None else self.kwargs)
                if isinstance(value, dict) and all(isinstance(key, str) for key in value):
                    return value
        raise UsageError(f"""--kwargs must be a JSON object, such as '{{"g": 3.7}}', got {self.kwargs!r}""")

    @property
    def is_factory(self) -> bool:
        """Whether ENV is module:factory. Gymnasium's own `module:Id-v0` is an id."""
        module, _, attribute = self.env.rpartition(":")
        return bool(module) and all(part.isidentifier() for part in attribute.split("."))

    def factory(self) -> Callable[[], Any]:
        """A function that makes one env."""
        try:
            return env_factory(resolve("ENV", self.env) if self.is_factory else self.env, env_kwargs=self.env_kwargs())
        except (gym.error.Error, ImportError) as error:
            raise UsageError(f"ENV {self.env!r} is neither a Gymnasium id nor module:factory. {error}") from error

    @contextlib.contextmanager
    def construction_errors(self) -> Iterator[None]:
        """Around the making of envs: wrong --kwargs and missing packages become one line."""
        try:
            yield
        except (TypeError, ValueError, LookupError, OverflowError, ImportError, MemoryError, gym.error.Error) as error:
            raise UsageError(f"ENV {self.env!r} could not be made: {type(error).__name__}: {error}") from error


def resolve(what: str, name: str) -> Callable[..., Any]:
    """The function that `module:name` names."""
    module, _, attribute = name.rpartition(":")
    if not module or module.startswith("."):
        raise UsageError(f"{what} must be module:name, got {name!r}")
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise UsageError(f"{what} {name!r} was not found: {error}") from error
    if not callable(found):
        raise UsageError(f"{what} {name!r} must be a function or a class, but it is {found!r}")
    return found
