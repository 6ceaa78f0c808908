"""Envs of other libraries: which library one is from, and the line that makes a Gymnasium env of it."""

from __future__ import annotations

import inspect
from typing import Any

_TEAM = "with `from vecenv.integrations.pettingzoo import Team`"
AEC = (
    "a PettingZoo AEC env, whose agents take turns. Write `Team(module.parallel_env())`, or for a turn-based game "
    "`Team(pettingzoo.utils.conversions.turn_based_aec_to_parallel(env))`"
)


def is_a(env: Any, library: str, name: str) -> bool:
    """`isinstance`, with no import of the library."""
    return any(kind.__name__ == name and kind.__module__.partition(".")[0] == library for kind in type(env).__mro__)


def old_gym_wrapper(env: Any) -> str | None:
    """The name of Shimmy's wrapper for an env of OpenAI's gym, and None for any other."""
    if not is_a(env, "gym", "Env"):
        return None
    seeds_in_reset = "seed" in inspect.signature(env.unwrapped.reset).parameters
    return "GymV26CompatibilityV0" if seeds_in_reset else "GymV21CompatibilityV0"


def refusal(env: Any) -> TypeError:
    """The error for a factory that returned `env`, which is no Gymnasium env."""
    if is_a(env, "gymnasium", "VectorEnv"):
        what = "a vector env. For one in each worker, write `vecenv.make(vecenv.Batched(lambda ids: ...), num_envs)`"
    elif wrapper := old_gym_wrapper(env):
        what = f"an env of OpenAI's old `gym`. Install Shimmy, and return `shimmy.{wrapper}(env=env)`"
    elif is_a(env, "dm_env", "Environment"):
        what = (
            "a `dm_env` environment. Install Shimmy, and return `shimmy.DmControlCompatibilityV0(env)` for dm_control's"
        )
    elif is_a(env, "pettingzoo", "ParallelEnv"):
        what = f"a PettingZoo parallel env. Return `Team(env)`, {_TEAM}"
    elif is_a(env, "pettingzoo", "AECEnv"):
        what = f"{AEC}, {_TEAM}"
    else:
        return TypeError(f"the factory must return a gymnasium.Env, got {env!r}")
    return TypeError(f"the factory must return a gymnasium.Env, but its {type(env).__name__} is {what}")
