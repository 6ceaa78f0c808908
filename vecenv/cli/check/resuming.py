"""Whether an env can be resumed exactly: a run is saved, loaded in another process, and compared as both go on."""

from __future__ import annotations

import functools
import time
import warnings
from typing import Any

from vecenv.cli.check.audit import Finding
from vecenv.cli.targets import Target
from vecenv.data import codec
from vecenv.runner import VectorEnv
from vecenv.runner.backends import ShmemVectorEnv

# Before the stop and after it, a run goes on past its steps until this many episodes have ended, or for this long.
_EPISODES, _SECONDS = 4, 3.0
_ADVICE = (
    "Keep all that lasts from one episode to the next in the env's own attributes, as plain data; or give the env, or "
    "the wrapper that keeps it, state_dict and load_state_dict methods"
)


def finding(target: Target, steps: int, timeout: float) -> Finding | None:
    options: dict[str, Any] = {"resumable": True, "env_timeout": timeout, "info_keys": ()}
    runner = functools.partial(ShmemVectorEnv, [functools.partial(_made, target)], **options)
    with runner() as first, runner() as second, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first.reset(seed=0)
        first.action_space.seed(0)
        before, _ = _play([first], steps)
        if not second.load_state_dict(first.state_dict(), allow_pickle=True)[1]["resumed"].all():
            why = str(caught[-1].message).partition("(env 0: ")[2].rpartition("). ")[0] or "started afresh"
        elif (where := _play([first, second], steps)[1]) is not None:
            why = f"came back, but gave other results {where}"
        else:
            return None
    return Finding(
        "resume", "warning", f"it cannot be resumed exactly: stopped after {before} steps, it {why}", _ADVICE
    )


def _made(target: Target) -> Any:
    warnings.filterwarnings("ignore", module="gymnasium.utils.passive_env_checker")  # reported already
    return target.factory()()


def _play(runners: list[VectorEnv], steps: int) -> tuple[int, str | None]:
    """Give all the same actions. Returns the steps taken, and where the results first differ, if they do."""
    deadline, taken, episodes = time.monotonic() + _SECONDS, 0, 0
    while taken < steps or (episodes < _EPISODES and time.monotonic() < deadline):
        actions = runners[0].action_space.sample()
        results = [envs.step(actions)[:4] for envs in runners]
        taken += 1
        if len({repr(codec.encode(result)) for result in results}) > 1:
            return taken, f"{taken} steps later, when {episodes} more episodes had ended"
        _, _, terminated, truncated = results[0]
        episodes += bool(terminated[0] or truncated[0])
    return taken, None
