"""The envs that the benchmarks run. Workers import this module, so it imports little."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecenv.layout import Layout
from vecenv.runner.backends import env_factory

Factory = Callable[[], gym.Env[Any, Any]]


@dataclass(frozen=True)
class Workload:
    env: Any  # an id or a factory
    num_envs: int
    race: str = "step"  # which set of contenders runs it
    standard: bool = True  # whether plain `vecenv bench` runs it

    def factory(self) -> Factory:
        return env_factory(self.env)


class Synthetic(gym.Env[Any, Any]):
    """Gives the same arrays at every step, marked with the step's number, after `cost` seconds of computing."""

    def __init__(self, space: gym.Space[Any], cost: float = 0.0) -> None:
        self.observation_space, self.action_space = space, spaces.Discrete(2)
        layout = Layout(space)
        self._arrays = [np.ones(leaf.shape, leaf.dtype) for leaf in layout.leaves]
        self._layout, self._cost, self._steps = layout, cost, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._layout.unflatten(self._arrays), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        if self._cost:
            end = time.thread_time() + self._cost
            while time.thread_time() < end:
                pass
        for array in self._arrays:
            array.flat[0] = self._steps % 256
        return self._layout.unflatten(self._arrays), 1.0, False, self._steps >= 500, {}


class Straggler(Synthetic):
    """Sleeps 1 ms in a step, and 20 ms in one of twenty."""

    def __init__(self) -> None:
        super().__init__(spaces.Box(0, 255, (4,)))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(0.020 if self.np_random.random() < 0.05 else 0.001)
        return super().step(action)


def camera(height: int = 480, width: int = 640) -> Synthetic:
    images = spaces.Dict(
        rgb=spaces.Box(0, 255, (height, width, 3), np.uint8), depth=spaces.Box(0, 255, (height, width))
    )
    return Synthetic(spaces.Dict(camera=images, joints=spaces.Box(0, 255, (12,))))


def busy(cost: float) -> Synthetic:
    return Synthetic(spaces.Box(0, 255, (16,)), cost)


WORKLOADS = {
    "cartpole8": Workload("CartPole-v1", 8),
    "cartpole64": Workload("CartPole-v1", 64),
    "cheetah16": Workload("HalfCheetah-v5", 16),
    "pong16": Workload("ALE/Pong-v5", 16),
    "camera8": Workload(camera, 8),
    "stragglers": Workload(Straggler, 8, "first-ready"),
    "collect-cartpole64": Workload("CartPole-v1", 64, "collect"),
    "collect-camera8": Workload(camera, 8, "collect"),
    "cartpole640": Workload("CartPole-v1", 640, "scale", standard=False),
    "two-cartpole64": Workload("CartPole-v1", 64, "two", standard=False),
    "ray-cartpole64": Workload("CartPole-v1", 64, "ray", standard=False),
    "ray-pong16": Workload("ALE/Pong-v5", 16, "ray", standard=False),
}


def action_table(space: gym.Space[Any], length: int = 257) -> list[Any]:
    """Actions drawn beforehand, so that no contender is timed on `Space.sample`."""
    space.seed(0)
    return [space.sample() for _ in range(length)]
