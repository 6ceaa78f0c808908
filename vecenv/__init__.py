"""Fast, exact parallel Gymnasium environments, with a collector and a replay buffer."""

from vecenv.buffers import Batch, Prioritized, RateLimiter, ReplayBuffer, RolloutBuffer
from vecenv.errors import EnvError, EnvTimeout, NotEnoughData, RateLimited, SpaceMismatch, VecEnvError, WorkerDied

__all__ = [
    "Batch",
    "EnvError",
    "EnvTimeout",
    "NotEnoughData",
    "Prioritized",
    "RateLimited",
    "RateLimiter",
    "ReplayBuffer",
    "RolloutBuffer",
    "SpaceMismatch",
    "VecEnvError",
    "WorkerDied",
]
