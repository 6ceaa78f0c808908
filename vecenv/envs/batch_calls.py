"""Attributes and methods of a native batch, for a caller who asks each env for its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from vecenv.envs.arguments import Call
from vecenv.envs.libraries import wrappers
from vecenv.failures import Phase
from vecenv.resume.tracked import opened


def answer(envs: gym.vector.VectorEnv, ids: range, named: Sequence[int], call: Call) -> list[Any]:
    """A value for each env that is `named`. The call is made once for the batch, and all its envs get that value."""
    function, args = opened(call.function)
    env = _AsEnv(envs, whole=len(set(named)) == len(ids))
    if call.phase is Phase.RENDER:
        frames = envs.render()
        if frames is not None and len(frames) != len(ids):
            raise ValueError(f"the batch's render() gave {len(frames)} frames for {len(ids)} envs")
        return [None if frames is None else frames[i - ids.start] for i in named]
    if call.assign is not None:
        value = call.own[named[0]]
        if not env.whole or any(call.own[i] is not value for i in named):
            raise ValueError(f"a native batch has one {call.name!r} for all its envs. Set one value in all of them")
        return [function(env, opened(value), *args)] * len(named)
    if call.own:
        return [function(env, opened(call.own[i]), *args) for i in named]
    return [function(env, *args)] * len(named)


class _AsEnv:
    """The batch, with as much of an env's interface as calls use."""

    whole: bool  # whether all its envs were named
    _layers: list[Any]

    def __init__(self, envs: gym.vector.VectorEnv, whole: bool) -> None:
        spaces = {"observation_space": envs.single_observation_space, "action_space": envs.single_action_space}
        vars(self).update(spaces, whole=whole, unwrapped=envs.unwrapped, _layers=[*wrappers(envs), envs.unwrapped])

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._layers[0], name, value)

    def has_wrapper_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in self._layers)

    def get_wrapper_attr(self, name: str) -> Any:
        if name in ("observation_space", "action_space", "has_wrapper_attr"):
            return getattr(self, name)
        attribute = getattr(self._holder(name), name)
        if callable(attribute) and not self.whole:
            raise ValueError(f"{name}() would act on a whole native batch, so it cannot be called for a subset of it")
        return attribute

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._holder(name), name, value)

    def _holder(self, name: str) -> Any:
        return next((layer for layer in self._layers if hasattr(layer, name)), self._layers[0])
