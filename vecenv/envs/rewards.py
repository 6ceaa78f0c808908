"""Rewards of any shape: the space that an env's rewards have, and how one is written to the result block."""

from __future__ import annotations

import functools
import math
import reprlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.data.layout import Misfit
from vecenv.data.tensors import to_numpy
from vecenv.envs.foreign import is_a


class RewardMisfit(Misfit):
    pass


@functools.cache  # a Box takes longer to make than a cheap env
def unbounded(shape: tuple[int, ...] = ()) -> gym.spaces.Box:
    return gym.spaces.Box(-np.inf, np.inf, shape, np.float64)


def space_of(env: Any) -> gym.spaces.Box:
    """The outermost `reward_space` that has a shape, as MO-Gymnasium declares them, or else that of one number."""
    while not isinstance(space := getattr(env, "reward_space", None), gym.Space) or space.shape is None:
        # MO-Gymnasium's LinearReward makes one number of a vector, and declares nothing.
        if not isinstance(env, gym.Wrapper) or is_a(env, "mo_gymnasium", "LinearReward"):
            return unbounded()
        env = env.env
    return space if isinstance(space, gym.spaces.Box) else unbounded(space.shape)


def space_of_batch(envs: Any) -> gym.spaces.Box:
    """That of one env of a vector env."""
    space = getattr(envs, "single_reward_space", None) or getattr(envs.unwrapped, "single_reward_space", None)
    return space if isinstance(space, gym.spaces.Box) else unbounded()


def conformed(reward: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`reward` as an array of this shape. An array of one number passes for a number, as in Gymnasium."""
    try:
        array = np.asarray(to_numpy(reward))
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind in "biuf" and (array.shape == shape or (array.size == 1 and not shape)):
        return array.reshape(shape)
    found = reprlib.repr(reward)
    if array.dtype.kind in "biuf":
        space = f"gymnasium.spaces.Box(-np.inf, np.inf, {array.shape})"
        found = f"shape {array.shape}. If that is meant, give the outermost env or wrapper `reward_space = {space}`"
    raise RewardMisfit((), f"shape {shape}" if shape else "one number", found)


class Tap:
    """Adds up the rewards that enter a NormalizeReward, of an env or a vector env, so that returns can be true ones.

    It stands in for the `step` of the layer beneath, since one more wrapper would show in the env's spec.
    """

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step
        self.total: Any = 0.0  # since its reader last cleared it. A wrapper above may repeat an action

    @classmethod
    def of(cls, env: Any) -> Tap | None:
        """The tap beneath the innermost layer that normalises rewards, or None if none does."""
        beneath = None
        while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
            if "return_rms" in vars(env):
                beneath = env.env
            env = env.env
        if beneath is None:
            return None
        if not isinstance(beneath.step, cls):
            beneath.step = cls(beneath.step)  # type: ignore[method-assign]
        return beneath.step  # type: ignore[return-value]

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        self.total = self.total + np.asarray(to_numpy(result[1]), np.float64)
        return result

    def read(self, shape: tuple[int, ...]) -> Any:
        """The total in this shape. It is not known, and so NaN, where a wrapper above changes the rewards' shape."""
        if isinstance(self.total, float) and not self.total:
            return np.zeros(shape)
        return np.reshape(self.total, shape) if np.size(self.total) == math.prod(shape) else np.full(shape, np.nan)


def rows(rewards: np.ndarray) -> Any:
    """Takes `[row] = reward` for a reward in its usual form. Raises TypeError or ValueError for any other."""
    # A memoryview is quicker than an array for one item, and refuses None and strings.
    return rewards.data if rewards.ndim == 1 else _Vectors(rewards)


class _Vectors:
    def __init__(self, rewards: np.ndarray) -> None:
        self._rewards, self._shape = rewards, rewards.shape[1:]

    def __setitem__(self, row: int, reward: Any) -> None:
        if type(reward) is not np.ndarray or reward.shape != self._shape or reward.dtype.kind != "f":
            raise TypeError  # NumPy would broadcast it, or parse it
        self._rewards[row] = reward
