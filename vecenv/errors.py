"""The exceptions that vecenv raises."""

from __future__ import annotations

from collections.abc import Iterable


class VecEnvError(RuntimeError):
    """A failure of one or more envs.

    `env_ids` lists the envs at fault. `phase` is what they were doing: "construct", "reset", "step", "autoreset",
    "call", "render", "close" or "idle". An actor's policy says "policy", and a buffer that refuses a value "add".
    """

    def __init__(self, message: str = "", env_ids: Iterable[int] = (), phase: str = "") -> None:
        super().__init__(message)
        self.env_ids = [int(i) for i in env_ids]
        self.phase = phase


class WorkerDied(VecEnvError):
    """The process that held the envs ended."""


class EnvTimeout(VecEnvError):
    """An env spent longer than `env_timeout` in one reset, step or call."""


class SpaceMismatch(VecEnvError, ValueError):
    """A value does not fit its space, or the spaces of two envs do not fit each other."""


class EnvError(VecEnvError):
    """A failure that cannot be raised as its own type, such as an exception or a result that does not pickle."""


class NotEnoughData(RuntimeError):
    """The buffer holds nothing that this kind of sample can draw."""


class RateLimited(RuntimeError):
    """A rate limiter's wait ran past its timeout, or the buffer was closed during it."""


class ShardLost(RuntimeError, RuntimeWarning):
    """A shard's actor died, or cannot be reached. It is a warning where the rest can go on, and is raised where not."""


def name_envs(env_ids: Iterable[int]) -> str:
    """Say "env 3", "envs 3, 5" or "envs 0 to 31"."""
    ids = [int(i) for i in env_ids]
    if len(ids) == 1:
        return f"env {ids[0]}"
    if len(ids) > 8 and ids == list(range(ids[0], ids[-1] + 1)):
        return f"envs {ids[0]} to {ids[-1]}"
    return "envs " + ", ".join(map(str, ids))
