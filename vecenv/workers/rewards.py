"""Rewards of any shape: the space that an env's rewards have, and how one is written to the result block."""

from __future__ import annotations

import copy
import functools
import math
import reprlib
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.layout import Misfit
from vecenv.tensors import to_numpy


class RewardMisfit(Misfit):
    pass


@functools.cache  # a Box takes longer to make than a cheap env
def unbounded(shape: tuple[int, ...] = ()) -> gym.spaces.Box:
    return gym.spaces.Box(-np.inf, np.inf, shape, np.float64)


def declared(env: Any) -> tuple[gym.spaces.Box, bool]:
    """The outermost `reward_space`, else that of a number; and whether the env's rewards are sure to have its shape.

    A wrapper that makes one number of a vector, as MO-Gymnasium's LinearReward does, leaves the inner env's space in
    view. And an env that declares a vector of one may well return a number.
    """
    untouched = True
    while not isinstance(space := getattr(env, "reward_space", None), gym.spaces.Box):
        if not isinstance(env, gym.Wrapper):
            return unbounded(), True
        untouched &= type(env).step.__module__.startswith("gymnasium.") and not isinstance(env, gym.RewardWrapper)
        env = env.env
    return space, not space.shape or (untouched and math.prod(space.shape) > 1)


def tried(env: gym.Env[Any, Any], space: gym.spaces.Box) -> gym.spaces.Box:
    """`space`, unless a step shows another shape. The env is no longer as it was made."""
    try:
        env.reset(seed=0)
        actions = copy.deepcopy(env.action_space)
        actions.seed(0)
        shape = np.shape(to_numpy(env.step(actions.sample())[1]))
    except Exception:  # it may need options, or legal actions. A reward that does not fit is refused when it comes
        return space
    return space if shape == space.shape else unbounded(() if math.prod(shape) == 1 else shape)


def conformed(reward: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`reward` as an array of this shape. Any one number passes for any other."""
    try:
        array = np.asarray(to_numpy(reward))
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind in "biuf" and (array.shape == shape or array.size == math.prod(shape) == 1):
        return array.reshape(shape)
    found = reprlib.repr(reward)
    if array.dtype.kind in "biuf":
        space = f"gymnasium.spaces.Box(-np.inf, np.inf, {array.shape})"
        found = f"shape {array.shape}. If that is meant, give the outermost env or wrapper `reward_space = {space}`"
    raise RewardMisfit((), f"shape {shape}" if shape else "one number", found)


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
