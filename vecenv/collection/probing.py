"""What the collector has to find out about a vector env that may not be ours."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from vecenv.runner import VectorEnv


class Traits(NamedTuple):
    mode: AutoresetMode
    bare: bool  # our own, with no vector wrapper: it changes and keeps no action, and takes `env_ids`
    ours: bool  # its results are the caller's own
    restarts: bool  # it marks rebuilt envs with info["restarted"]
    first_env: int = 0  # what policies and errors call its env 0, where it is one actor's slice of the envs


def traits_of(envs: gym.vector.VectorEnv) -> Traits:
    base = envs.unwrapped
    restarts = isinstance(base, VectorEnv) and base.max_restarts > 0
    return Traits(autoreset_mode(envs), isinstance(envs, VectorEnv), isinstance(base, VectorEnv), restarts)


def autoreset_mode(envs: gym.vector.VectorEnv) -> AutoresetMode:
    base = envs.unwrapped
    mode = envs.metadata.get("autoreset_mode")
    # Before Gymnasium 1.4, runners of one env class shared one metadata dict, so the newest overwrote the others'.
    if envs.metadata is base.metadata and isinstance(getattr(base, "autoreset_mode", None), AutoresetMode):
        mode = base.autoreset_mode  # type: ignore[attr-defined]
    if mode is None:
        warnings.warn(
            f"{envs} has no metadata['autoreset_mode'], so it is taken to be Gymnasium's default, NEXT_STEP. "
            "If it is not, set that key, or wrong transitions will be stored at the ends of episodes",
            stacklevel=4,
        )
        return AutoresetMode.NEXT_STEP
    return AutoresetMode(mode)


def has_running_normalisation(envs: gym.vector.VectorEnv) -> bool:
    """Whether a wrapper, of the vector or of its envs, scales by statistics that are still changing."""
    layer: Any = envs
    while isinstance(layer, gym.vector.VectorWrapper):
        if getattr(layer, "update_running_mean", False):
            return True
        layer = layer.env
    # Asked in two steps, since a missing attribute ends the workers of Gymnasium's AsyncVectorEnv.
    if not hasattr(layer, "call") or not any(present := layer.call("has_wrapper_attr", "update_running_mean")):
        return False
    return not all(present) or any(layer.call("update_running_mean"))
