"""Fast, exact parallel Gymnasium environments, with a collector and a replay buffer."""

from vecenv.errors import EnvError, EnvTimeout, NotEnoughData, RateLimited, SpaceMismatch, VecEnvError, WorkerDied

__all__ = [
    "EnvError",
    "EnvTimeout",
    "NotEnoughData",
    "RateLimited",
    "SpaceMismatch",
    "VecEnvError",
    "WorkerDied",
]
