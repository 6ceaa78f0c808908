"""How every benchmark is timed and shown: contenders take turns in one run, and medians are compared."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from vecenv.machine import usable_cores

Key = TypeVar("Key")
_PACKAGES = "vecenv numpy gymnasium stable-baselines3 tianshou torchrl torch numba cpprb ray ale-py mujoco"


def take_turns(turns: Mapping[Key, Callable[[float], float]], seconds: float, rounds: int) -> dict[Key, float]:
    """The median of what each `turn(seconds)` measures. A short turn first compiles, and refills the caches."""
    figures: dict[Key, list[float]] = {name: [] for name in turns}
    shuffler = random.Random(0)
    for _ in range(rounds):
        # In a new order each round, since some leave threads spinning into the next turn.
        for name, turn in shuffler.sample(list(turns.items()), len(turns)):
            turn(seconds / 5)
            figures[name].append(turn(seconds))
    return {name: statistics.median(each) for name, each in figures.items()}


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table]


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"cores": usable_cores(), "system": f"{platform.system()} {platform.machine()}", "versions": versions}
