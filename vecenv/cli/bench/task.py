"""What is raced: a task, the conditions around it, and the contenders that take turns at it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from vecenv.cli.bench.envs import Factory
from vecenv.data.layout import Layout
from vecenv.runner.backends import make

Figures = dict[str, float]  # "steps_per_second", and any others that `report.FIGURES` lists
Turn = Callable[[float], Figures]  # works for that many seconds


@dataclass(frozen=True)
class Contender:
    name: str
    # Ratios are to the fastest "peer", a library at its defaults, or "baseline", the plainer way of doing our work.
    # "tuned" is a peer's fastest setting, and a "reference" shows what the machine allows.
    role: Literal["ours", "peer", "tuned", "baseline", "reference"]
    start: Callable[[Task], contextlib.AbstractContextManager[Turn]]
    needs: str | None = None  # a module
    num_envs: int | None = None  # in place of the task's
    copies: int = 1  # that run at once, each in a process of its own; their figures are added
    splits: bool = False  # the copies share out the envs, where otherwise each has as many
    threads: int | None = None  # torch's, whatever the condition
    optional: bool = False  # a setting of ours that an env may refuse

    @property
    def is_peer(self) -> bool:
        return self.role in ("peer", "tuned")


@dataclass(frozen=True)
class Race:
    task: Task
    contenders: Sequence[Contender]  # the summary is about the first
    plan: Plan | None = None  # in place of the suite's


@dataclass(frozen=True)
class Suite:
    races: dict[str, Race]
    # From the results by title, it makes further keys for the JSON, and the text that follows the tables.
    conclude: Callable[[dict[str, Any]], tuple[dict[str, Any], str]] = lambda results: ({}, "")


@dataclass(frozen=True)
class Condition:
    policy: bool = False  # the network of `policy.py` chooses the actions
    threads: int | None = None  # torch's; None leaves its default
    busy: int = 0  # processes that compute all the while
    layers: int = 0  # of `Inference` between the steps, for --policy-ms

    @property
    def thinks(self) -> bool:
        return self.policy or bool(self.layers)

    @property
    def name(self) -> str:
        name = "torch policy" if self.policy else "inference" if self.layers else "no policy"
        if self.threads:
            name += ", 1 thread" if self.threads == 1 else f", {self.threads} threads"
        if self.busy:
            name += ", 1 busy process" if self.busy == 1 else f", {self.busy} busy processes"
        return name


@dataclass(frozen=True)
class Plan:
    """How to measure."""

    seconds: float  # of a turn
    rounds: int
    warm_up: float = 0.0  # seconds for each contender under each condition, in which a runner can adapt to it
    lead_in: float = 0.0  # seconds before each turn, which refill the caches
    timeout: float = 60.0
    conditions: tuple[Condition, ...] = (Condition(),)
    only: tuple[str, ...] = ()  # names of contenders; all if there are none
    heats: bool = False  # peers that are far behind the best one get only a few turns

    def cold(self) -> Plan:
        """For work that is timed once in each turn, from its start."""
        return replace(self, seconds=0.0, warm_up=0.0, lead_in=0.0)


@dataclass
class Task:
    factory: Factory
    num_envs: int
    # These follow the condition, which changes between turns.
    policy: Any = None
    think: Callable[[], object] | None = None

    @functools.cached_property
    def spaces(self) -> tuple[Any, Any]:
        """Of one env's observations and actions."""
        with make(self.factory, backend="dummy") as envs:
            return envs.single_observation_space, envs.single_action_space

    @property
    def factories(self) -> list[Factory]:
        return [self.factory] * self.num_envs

    @property
    def layout(self) -> Layout:
        return Layout(self.spaces[0])

    @property
    def buffer_steps(self) -> int:
        return max(4 * self.num_envs, min(1_000_000, 400_000_000 // max(self.layout.nbytes, 1)))

    def actions(self) -> list[Any]:
        return action_table(batch_space(self.spaces[1], self.num_envs))

    def real_steps(self, flags: Any) -> int:
        """Of a batch with these `terminated` and `truncated`: each episode's end costs a filler step."""
        return self.num_envs - int(np.count_nonzero(flags[0] | flags[1]))

    def new_policy(self, num_envs: int) -> Any:
        from vecenv.cli.bench.policy import Policy

        return Policy(*self.spaces, action_table(batch_space(self.spaces[1], num_envs)), num_envs)

    def enter(self, condition: Condition) -> None:
        self.policy = self.new_policy(self.num_envs) if condition.policy else None
        self.think = functools.partial(Inference(), condition.layers) if condition.layers else None

    def stepping(
        self,
        step: Callable[[Any], Any],
        decide: Callable[[Any], Any],
        count: Callable[[Any], int] = int,
        actions: list[Any] | None = None,
    ) -> Turn:
        """Turns of `step(actions)`. The actions come from `decide(policy)`, or with no policy from a table."""
        table = itertools.cycle(actions or self.actions())

        def act_and_step() -> Any:
            if self.think:
                self.think()
            return step(decide(self.policy) if self.policy else next(table))

        return repeating(act_and_step, count)

    def collecting(self, collect: Callable[[int], int]) -> Turn:
        """Turns of one `collect(steps)`, with as many steps as the last one's speed suggests."""
        start = time.perf_counter()
        rate = collect(min(self.buffer_steps, 100 * self.num_envs)) / (time.perf_counter() - start)

        def turn(seconds: float) -> Figures:
            nonlocal rate
            steps, start = max(2, round(rate * seconds / self.num_envs)) * self.num_envs, time.perf_counter()
            rate = collect(steps) / (time.perf_counter() - start)
            return {"steps_per_second": rate}

        return turn


def repeating(work: Callable[[], Any], count: Callable[[Any], int] = int, least: int = 2) -> Turn:
    """Turns of `work()`. It returns its steps, or a record from which `count` tells them once the clock has stopped."""

    def turn(seconds: float) -> Figures:
        records: list[Any] = []
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or len(records) < least:
            records.append(work())
        return {"steps_per_second": sum(map(count, records)) / elapsed}

    return turn


def timing(call: Callable[[], object], calls: int = 10, **more: float) -> Turn:
    """Turns that give the time of one `call()`, and the figures in `more`. The clock is read after every `calls`."""

    def some_calls() -> int:
        for _ in range(calls):
            call()
        return calls

    def turn(seconds: float) -> Figures:
        figures = repeating(some_calls, least=1)(seconds)
        return figures | more | {"us": 1e6 / figures["steps_per_second"]}

    return turn


def action_table(space: gym.Space[Any]) -> list[Any]:
    """Actions drawn beforehand, so that no contender is timed on `Space.sample`."""
    space.seed(0)
    return [space.sample() for _ in range(257)]


def installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


class Inference:
    """Matrix products that stand in for a policy of a given cost. Its threads are the library's."""

    def __init__(self) -> None:
        self._library: Any = importlib.import_module(self.library_name())
        self._weights, self._inputs = self._library.ones((256, 256)) / 256, self._library.ones((64, 256))

    @staticmethod
    def library_name() -> str:
        return "torch" if installed("torch") else "numpy"

    def __call__(self, layers: int) -> int:
        hidden = self._inputs
        for _ in range(layers):
            hidden = self._library.tanh(hidden @ self._weights)
        return layers

    def layers_for(self, milliseconds: float) -> int:
        """How many take that long on an idle machine."""
        turn = repeating(functools.partial(self, 10))
        return max(1, round(milliseconds / 1000 * max(turn(0.0)["steps_per_second"] for _ in range(30))))
