"""Fast, exact parallel Gymnasium environments, with a collector and a replay buffer."""

from vecenv.backends import DummyVectorEnv, RayVectorEnv, ShmemVectorEnv, SubprocVectorEnv, make
from vecenv.buffers import Batch, Prioritized, RateLimiter, ReplayBuffer, RolloutBuffer
from vecenv.collector import Collector
from vecenv.errors import EnvError, EnvTimeout, NotEnoughData, RateLimited, SpaceMismatch, VecEnvError, WorkerDied
from vecenv.policies import Decision
from vecenv.runner import VectorEnv

__all__ = [
    "Batch",
    "Collector",
    "Decision",
    "DummyVectorEnv",
    "EnvError",
    "EnvTimeout",
    "NotEnoughData",
    "Prioritized",
    "RateLimited",
    "RateLimiter",
    "RayVectorEnv",
    "ReplayBuffer",
    "RolloutBuffer",
    "ShmemVectorEnv",
    "SpaceMismatch",
    "SubprocVectorEnv",
    "VecEnvError",
    "VectorEnv",
    "WorkerDied",
    "make",
]
