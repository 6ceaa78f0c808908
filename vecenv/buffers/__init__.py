"""Replay and rollout buffers over one store: a ring of rows that point into pools of frames."""

from vecenv.buffers.batch import Batch, Timesteps
from vecenv.buffers.hindsight import Hindsight
from vecenv.buffers.limits import RateLimiter
from vecenv.buffers.monitor import Monitor
from vecenv.buffers.normalizer import Normalizer
from vecenv.buffers.priorities import Prioritized
from vecenv.buffers.replay import ReplayBuffer
from vecenv.buffers.rollout import RolloutBuffer

__all__ = [
    "Batch",
    "Hindsight",
    "Monitor",
    "Normalizer",
    "Prioritized",
    "RateLimiter",
    "ReplayBuffer",
    "RolloutBuffer",
    "Timesteps",
]
