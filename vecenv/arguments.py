"""Checks of users' arguments. Each returns the plain value, or raises an error that names the argument."""

from __future__ import annotations

import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np


def integer(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not minimum <= value <= maximum:
        bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return int(value)


def number(name: str, value: Any, minimum: float = 0.0, maximum: float = math.inf, *, above: bool = False) -> float:
    """A real number in [minimum, maximum], or in (minimum, maximum] with `above`. NaN is refused."""
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    result = float(value)
    if not minimum <= result <= maximum or (above and result == minimum):
        bounds = f"{'above' if above else 'at least'} {minimum:g}"
        raise ValueError(f"{name} must be {bounds}{f' and at most {maximum:g}' * (maximum < math.inf)}, got {value}")
    return result


def env_id_list(env_ids: Any, num_envs: float = math.inf) -> list[int]:
    """Distinct env ids below `num_envs`, in the order given."""
    ids = env_ids.tolist() if hasattr(env_ids, "tolist") else env_ids
    if isinstance(ids, (str, bytes, set, frozenset, dict)) or not isinstance(ids, Iterable):
        raise TypeError(f"env_ids must be a sequence of integers, such as [0, 2], got {env_ids!r}")
    ids = list(ids)
    if not set(map(type, ids)) <= {int}:
        if any(isinstance(i, bool) or not isinstance(i, (int, np.integer)) for i in ids):
            raise TypeError(f"env_ids must be integers, got {env_ids!r}; for a mask, pass np.flatnonzero(mask)")
        ids = [int(i) for i in ids]
    if ids and (min(ids) < 0 or max(ids) >= num_envs):
        bounds = "0 or more" if num_envs == math.inf else f"from 0 to {num_envs - 1}"
        raise ValueError(f"env_ids must be {bounds}, got {ids}")
    if len(set(ids)) != len(ids):
        raise ValueError(f"env_ids must name each env at most once, got {ids}")
    return ids


def info_key_set(info_keys: Any) -> frozenset[Any] | None:
    """The top-level info keys to keep, or None for all of them."""
    if isinstance(info_keys, str) and info_keys == "all":
        return None
    if isinstance(info_keys, (str, bytes)) or not isinstance(info_keys, Iterable):
        raise ValueError(f"info_keys must be 'all' or a list of keys, such as ['lives'], got {info_keys!r}")
    return frozenset(info_keys)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {module} ({error}). Install the extra vecenv[{extra}]: "
            f'in a checkout of vecenv, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
