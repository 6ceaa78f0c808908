"""How every benchmark is timed and shown: contenders take turns in one run, and medians are compared."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import random
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from vecenv.bench.conditions import PLAIN, Condition
from vecenv.machine import usable_cores

Key = TypeVar("Key")
_LONGEST_SPIN = 0.3  # seconds
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_PACKAGES = "vecenv numpy gymnasium stable-baselines3 tianshou torchrl torch numba cpprb ray ale-py mujoco"


@dataclass(frozen=True)
class Plan:
    """How to measure."""

    seconds: float  # of a turn
    rounds: int
    warm_up: float = 0.0  # seconds for each contender under each condition, in which a runner can adapt to it
    timeout: float = 60.0
    conditions: tuple[Condition, ...] = (PLAIN,)
    only: tuple[str, ...] = ()  # names of contenders; all if there are none
    heats: bool = False  # peers that are far behind the best one get only a few turns


def progress(title: str, total: int) -> Any:
    """A bar on stderr. A log gets few of its lines."""
    return tqdm(desc=title, total=total, leave=False, bar_format=_BAR, mininterval=0.2 if sys.stderr.isatty() else 10)


def in_turns(
    title: str, turns: Mapping[Key, Callable[[float], Any]], seconds: float, rounds: int
) -> dict[Key, list[Any]]:
    """What each `turn(seconds)` measures in each round. Each round has a new order."""
    figures: dict[Key, list[Any]] = {name: [] for name in turns}
    shuffler = random.Random(0)
    with progress(title, rounds * len(turns)) as bar:
        for _ in range(rounds):
            for name, turn in shuffler.sample(list(turns.items()), len(turns)):
                figures[name].append(turn(seconds))
                bar.update()
    return figures


def led_in(turn: Callable[[float], Any], seconds: float) -> Any:
    """A turn, after a short one that compiles and refills the caches. Returns once this process's threads rest."""
    turn(seconds / 5)
    figure = turn(seconds)
    wait_until(_threads_rest)
    return figure


def _threads_rest() -> bool:
    # Beside other load, a thread that spins may have no core for a moment. Asking for longer would slow every turn.
    before = time.process_time() - time.thread_time()
    time.sleep(0.01)
    return time.process_time() - time.thread_time() - before < 0.0005


def wait_until(resting: Callable[[], bool]) -> bool:
    """False if they still do not rest after the longest that idle OpenMP and BLAS threads spin."""
    deadline = time.monotonic() + _LONGEST_SPIN
    while not resting():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def interval(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """Where 90% of the ratios of medians fall when the rounds are drawn again at random (the bootstrap)."""
    rounds = np.random.default_rng(0).integers(len(ours), size=(1000, len(ours)))
    one, other = (np.median(np.array(speeds)[rounds], axis=1) for speeds in (ours, theirs))
    low, high = np.percentile(one / other, [5, 95])
    return float(low), float(high)


class Timings(dict[Any, float]):
    """The median of each contender's times. Ours is the first."""

    def __init__(self, turns: Mapping[Any, Sequence[float]]) -> None:
        super().__init__({name: float(np.median(times)) for name, times in turns.items()})
        self._turns = turns

    def speed_ups(self) -> dict[Any, str]:
        """Ours over each of the others, such as "1.31x (1.25-1.40)"."""
        ours, *others = self
        return {
            name: "{:.2f}x ({:.2f}-{:.2f})".format(
                self[name] / self[ours], *interval(self._turns[name], self._turns[ours])
            )
            for name in others
        }


def markdown(table: Sequence[Sequence[str]]) -> list[str]:
    head, *rows = (f"| {' | '.join(row)} |" for row in table)
    return [head, "|---|" + "--:|" * (len(table[0]) - 1), *rows]


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in table]


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"cores": usable_cores(), "system": f"{platform.system()} {platform.machine()}", "versions": versions}
