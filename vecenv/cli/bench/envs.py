"""The envs that the benchmarks run."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecenv.data.layout import Layout

Factory = Callable[[], gym.Env[Any, Any]]

CARTPOLE = functools.partial(gym.make, "CartPole-v1")
CHEETAH = functools.partial(gym.make, "HalfCheetah-v5")
HUMANOID = functools.partial(gym.make, "Humanoid-v5")
PONG = functools.partial(gym.make, "ale_py:ALE/Pong-v5")


class Synthetic(gym.Env[Any, Any]):
    """Gives the same arrays at every step, marked with the step's number, after `cost` seconds of computing."""

    def __init__(self, space: gym.Space[Any], actions: gym.Space[Any] | None = None, cost: float = 0.0) -> None:
        self.observation_space, self.action_space = space, actions or spaces.Discrete(2)
        self._layout, self._cost, self._steps = Layout(space), cost, 0
        self._arrays = [np.ones(leaf.shape, leaf.dtype) for leaf in self._layout.leaves]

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


class Waiting(Synthetic):
    """Sleeps for `usual` seconds in a step, or in a `share` of them for `longest`."""

    def __init__(self, usual: float, longest: float, share: float) -> None:
        super().__init__(spaces.Box(0, 255, (4,)))
        self._wait = lambda: longest if self.np_random.random() < share else usual

    def step(self, action: Any) -> Any:
        time.sleep(self._wait())
        return super().step(action)


class AsyncWaiting(Waiting):
    async def reset(self, **arguments: Any) -> Any:  # type: ignore[override]
        return super().reset(**arguments)

    async def step(self, action: Any) -> Any:  # type: ignore[override]
        await asyncio.sleep(self._wait())
        return Synthetic.step(self, action)


class Errand(Synthetic):
    """Two cameras, for 20 to 300 steps. The last info says when each step began and ended."""

    def __init__(self, cost: float) -> None:
        super().__init__(spaces.Box(0, 255, (2, 128, 128, 3), np.uint8), cost=cost)

    def reset(self, **arguments: Any) -> Any:
        result = super().reset(**arguments)
        self._spans = np.zeros((self.np_random.integers(20, 301), 2))
        return result

    def step(self, action: Any) -> Any:
        start, obs = time.perf_counter(), super().step(action)[0]
        self._spans[self._steps - 1] = start, time.perf_counter()
        ends = self._steps == len(self._spans)
        return obs, 1.0, ends, False, {"spans": self._spans} if ends else {}


class Fetch(Synthetic):
    """FetchPickAndPlace's spaces and reward."""

    def __init__(self) -> None:
        sizes = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
        goals = spaces.Dict({key: spaces.Box(-9, 9, (size,), np.float64) for key, size in sizes.items()})
        super().__init__(goals, spaces.Box(-1, 1, (4,)))

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)


class Filmed(gym.ObservationWrapper[Any, Any, Any]):
    """HalfCheetah as MuJoCo renders it, from a fixed camera and from one that follows it."""

    def __init__(self, length: int) -> None:
        super().__init__(CHEETAH(max_episode_steps=length))
        image = spaces.Box(0, 255, (128, 128, 3), np.uint8)
        self.observation_space = spaces.Dict(fixed=image, moving=image)
        self._renderer: Any = None

    def observation(self, observation: Any) -> Any:
        import mujoco

        env: Any = self.unwrapped
        self._renderer, frames = self._renderer or mujoco.Renderer(env.model, 128, 128), {}
        fixed = mujoco.MjvCamera()
        fixed.distance, fixed.elevation, fixed.lookat[2] = 3.5, -20, 0.5
        for name, camera in {"fixed": fixed, "moving": "track"}.items():
            self._renderer.update_scene(env.data, camera)
            self._renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False  # slow without a GPU
            frames[name] = self._renderer.render()
        return frames

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
        super().close()


def camera(height: int = 480, width: int = 640) -> Synthetic:
    rgb, depth = spaces.Box(0, 255, (height, width, 3), np.uint8), spaces.Box(0, 255, (height, width))
    return Synthetic(spaces.Dict(camera=spaces.Dict(rgb=rgb, depth=depth), joints=spaces.Box(0, 255, (12,))))


def computing(cost: float) -> Synthetic:
    return Synthetic(spaces.Box(0, 255, (16,)), cost=cost)


def spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def spread_team() -> gym.Env[Any, Any]:
    from vecenv.integrations.pettingzoo import Team

    return Team(spread())
