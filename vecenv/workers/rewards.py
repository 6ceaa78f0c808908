"""Rewards of any shape: the space that an env's rewards have, and how one is written to the result block."""

from __future__ import annotations

import copy
import functools
import math
import random
import reprlib
from collections.abc import Callable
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
    """The space of the env's rewards, and whether they are sure to have its shape. The env is left as it is.

    A wrapper that makes one number of a vector, as MO-Gymnasium's LinearReward does, leaves the inner env's space in
    view. And an env that declares a vector of one may well return a number, which only `tried` can tell.
    """
    if not isinstance(space := getattr(env, "reward_space", None), gym.spaces.Box):
        if not isinstance(env, gym.Wrapper):
            return unbounded(), True
        space, sure = declared(env.env)
        if sure and space.shape and _may_reshape(env):
            space = _of_shape(space, _shape_through(env, space.shape))
        return space, sure
    return space, not space.shape or math.prod(space.shape) > 1


def tried(env: gym.Env[Any, Any], space: gym.spaces.Box) -> gym.spaces.Box:
    """`space`, unless a step shows another shape. The env is no longer as it was made."""
    try:
        return _of_shape(space, _first_shape(env))
    except Exception:  # it may need options, or legal actions. Any one number passes for any other
        return space


def _may_reshape(wrapper: gym.Wrapper[Any, Any, Any, Any]) -> bool:
    return isinstance(wrapper, gym.RewardWrapper) or not type(wrapper).step.__module__.startswith("gymnasium.")


def _shape_through(wrapper: gym.Wrapper[Any, Any, Any, Any], shape: tuple[int, ...]) -> tuple[int, ...]:
    """What the wrapper makes of a reward of this shape, tried on a copy of it around a stand-in for its env."""
    stand_in, inner = _StandIn(wrapper.env, shape), wrapper.env
    replaced = {id(inner): stand_in}
    while isinstance(inner, gym.Wrapper):
        replaced[id(inner := inner.env)] = stand_in
    try:
        return _first_shape(copy.deepcopy(wrapper, replaced))
    except Exception:  # the usual reward is assumed. A vector is refused when it comes, with the line that declares it
        return ()


class _StandIn(gym.Env[Any, Any]):
    """Has an env's spaces, and copies of its plain attributes. Nothing that is done to it reaches the env."""

    def __init__(self, env: gym.Env[Any, Any], shape: tuple[int, ...]) -> None:
        self._read, self._shape = env.get_wrapper_attr, shape

    def __getattr__(self, name: str) -> Any:
        if isinstance(value := self._read(name), (int, float, str, np.ndarray, np.generic, gym.Space)):
            return copy.deepcopy(value)
        raise AttributeError(name)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), np.ones(self._shape, np.float32), False, False, {}


def _first_shape(env: gym.Env[Any, Any]) -> tuple[int, ...]:
    streams = random.getstate(), np.random.get_state()  # the envs that run may draw from these
    try:
        env.reset(seed=0)
        actions = copy.deepcopy(env.action_space)
        actions.seed(0)
        return np.shape(to_numpy(env.step(actions.sample())[1]))
    finally:
        random.setstate(streams[0])
        np.random.set_state(streams[1])


def _of_shape(space: gym.spaces.Box, shape: tuple[int, ...]) -> gym.spaces.Box:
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
