"""The arguments that the commands share, and the envs and functions that they name."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym

from vecenv.runner.backends import env_factory


class UsageError(Exception):
    """A mistake on the command line. It is shown as one line, with no traceback."""


def add_env_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument("env", metavar="ENV", nargs="?" if optional else None, help="a Gymnasium id, or module:factory")
    parser.add_argument("--kwargs", metavar="JSON", help="arguments for the env, such as '{\"g\": 3.7}'")
    parser.add_argument("--num-envs", type=at_least(1), metavar="N", help="how many envs to run")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def at_least(minimum: float, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if minimum <= (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(
            f"must be {'an integer' if kind is int else 'a number'} of at least {minimum}, got {text!r}"
        )

    return parse


def env_kwargs(text: str | None) -> dict[str, Any]:
    """--kwargs, as JSON or as a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse("{}" if text is None else text)
            if isinstance(value, dict) and all(isinstance(key, str) for key in value):
                return value
    raise UsageError(f"""--kwargs must be a JSON object, such as '{{"g": 3.7}}', got {text!r}""")


def resolve_env(name: str) -> str | Callable[..., Any]:
    """The id or the factory that ENV names. Gymnasium's own `module:Id-v0` is an id."""
    module, _, attribute = name.rpartition(":")
    if module and all(part.isidentifier() for part in attribute.split(".")):
        return resolve("ENV", name)
    return name


def factory_of(args: argparse.Namespace) -> Callable[[], Any]:
    """A function that makes one env of the command line's."""
    try:
        return env_factory(resolve_env(args.env), env_kwargs=env_kwargs(args.kwargs))
    except (gym.error.Error, ImportError) as error:
        raise UsageError(f"ENV {args.env!r} is neither a Gymnasium id nor module:factory. {error}") from error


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


@contextlib.contextmanager
def construction_errors(args: argparse.Namespace) -> Iterator[None]:
    """Around the making of envs: wrong --kwargs and missing packages become one line."""
    try:
        yield
    except (TypeError, ValueError, LookupError, ImportError, MemoryError, gym.error.Error) as error:
        raise UsageError(f"ENV {args.env!r} could not be made: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def only_results_on_stdout(enabled: bool) -> Iterator[None]:
    """For --json: send what envs and their workers print to stderr meanwhile."""
    if not enabled:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
