"""Whether an env can be resumed exactly: a run is saved, loaded in another process, and compared as both go on."""

from __future__ import annotations

import functools
import time
import warnings
from typing import Any

from vecenv import states
from vecenv.cli.check.audit import Finding
from vecenv.cli.targets import Target
from vecenv.layout import Layout
from vecenv.runner import VectorEnv
from vecenv.runner.backends import ShmemVectorEnv

_SECONDS = 1.0  # of stepping, before the stop
_ADVICE = (
    "Have reset(seed=...) clear all that earlier episodes left behind; or give the env, or the wrapper that keeps it, "
    "state_dict and load_state_dict methods. As it is, a resumed run may start fresh episodes or differ from here on"
)


def finding(target: Target, steps: int, timeout: float) -> Finding | None:
    options: dict[str, Any] = {"resumable": True, "env_timeout": timeout, "info_keys": ()}
    runner = functools.partial(ShmemVectorEnv, [functools.partial(_made, target)], **options)
    with runner() as first, runner() as second, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first.reset(seed=0)
        steps = len(_play(first, steps, _SECONDS))
        if not second.load_state_dict(first.state_dict(), allow_pickle=True)[1]["resumed"].all():
            why = str(caught[-1].message).partition("(env 0: ")[2].rpartition("). ")[0]
        elif _play(first, steps) != _play(second, steps):
            why = "came back with the same observation, but then gave other results"
        else:
            return None
    return Finding("resume", "warning", f"it cannot be resumed exactly: stopped after {steps} steps, it {why}", _ADVICE)


def _made(target: Target) -> Any:
    warnings.filterwarnings("ignore", module="gymnasium.utils.passive_env_checker")  # reported already
    return target.factory()()


def _play(envs: VectorEnv, steps: int, seconds: float = float("inf")) -> list[int]:
    """A checksum of each step's results."""
    layout, deadline = Layout(envs.single_observation_space), time.monotonic() + seconds
    sums: list[int] = []
    envs.action_space.seed(steps)
    while len(sums) < steps and time.monotonic() < deadline:
        obs, *outcome, _ = envs.step(envs.action_space.sample())
        sums.append(states.checksum([states.digest(layout, next(layout.values(layout.flatten(obs), 1))), outcome]))
    return sums
