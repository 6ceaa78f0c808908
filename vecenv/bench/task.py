"""What a contender is, and the loop in which all of them are timed.

A contender's `start` is a context manager that gives `turn(seconds)`, which runs for that long and returns real env
steps a second. Autoresets' filler steps are not counted. Each result is held until the next arrives, as in training.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import batch_space

from vecenv.bench.conditions import Condition, Inference
from vecenv.bench.workloads import Factory, action_table
from vecenv.layout import Layout

# It may instead return a dict, with "steps_per_second" and other figures of the same turn.
Turn = Callable[[float], Any]


@dataclass
class Task:
    find_factory: Callable[[], Factory]  # called in the contender's process, where it also registers the env's id
    num_envs: int
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    # These follow the condition, which changes between turns.
    policy: Any = None
    think: Callable[[], object] | None = None

    @classmethod
    def of(cls, find_factory: Callable[[], Factory], num_envs: int) -> Task:
        with contextlib.closing(find_factory()()) as env:
            return cls(find_factory, num_envs, env.observation_space, env.action_space)

    @property
    def factories(self) -> list[Factory]:
        return [self.find_factory()] * self.num_envs

    @property
    def observation_bytes(self) -> int:
        return Layout(self.observation_space).nbytes

    @property
    def buffer_steps(self) -> int:
        return max(4 * self.num_envs, min(1_000_000, 400_000_000 // max(self.observation_bytes, 1)))

    def actions(self) -> list[Any]:
        return action_table(batch_space(self.action_space, self.num_envs))

    def new_policy(self) -> Any:
        from vecenv.bench.policy import Policy

        return Policy(self.observation_space, self.action_space, self.num_envs)

    def enter(self, condition: Condition) -> None:
        self.policy = self.new_policy() if condition.policy else None
        self.think = functools.partial(Inference(), condition.layers) if condition.layers else None

    def turn(
        self,
        step: Callable[[Any], Any],
        decide: Callable[[Any], Any],
        real: Callable[[Any], int] = int,
        actions: list[Any] | None = None,
    ) -> Turn:
        """`decide(policy)` gives the actions for the result that is held. With no policy they come from a table.

        `step(actions)` returns a small record, from which `real` tells the real steps once the clock has stopped.
        """
        table = itertools.cycle(actions or self.actions())

        def turn(seconds: float) -> float:
            records: list[Any] = []
            policy, think, start = self.policy, self.think, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds or len(records) < 2:
                if think:
                    think()
                records.append(step(decide(policy) if policy else next(table)))
            return sum(map(real, records)) / elapsed

        return turn

    def collecting(self, collect: Callable[[int], int]) -> Turn:
        """Turns of `collect(steps)`, each as long as the last one's speed suggests."""
        start = time.perf_counter()
        rate = collect(min(self.buffer_steps, 100 * self.num_envs)) / (time.perf_counter() - start)

        def turn(seconds: float) -> float:
            nonlocal rate
            steps, start = max(2, round(rate * seconds / self.num_envs)) * self.num_envs, time.perf_counter()
            rate = collect(steps) / (time.perf_counter() - start)
            return rate

        return turn


@dataclass(frozen=True)
class Contender:
    name: str
    role: str  # "ours", "peer" at its defaults, "tuned" for a peer's fastest setting, or "reference"
    start: Callable[[Task], contextlib.AbstractContextManager[Turn]]
    needs: str | None = None  # a module
    num_envs: int | None = None  # in place of the task's
    copies: int = 1  # that run at once, each in a process of its own; their speeds are added
    splits: bool = False  # the copies share out the envs, where otherwise each has as many
    threads: int | None = None  # torch's, whatever the condition

    @property
    def is_peer(self) -> bool:
        return self.role in ("peer", "tuned")
