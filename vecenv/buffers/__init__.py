"""Replay and rollout buffers over one store: a ring of rows that point into pools of frames."""

from vecenv.buffers.batch import Batch, Timesteps
from vecenv.buffers.limits.rate import RateLimiter
from vecenv.buffers.mix import Mix
from vecenv.buffers.monitor import Monitor
from vecenv.buffers.normalizer import Normalizer
from vecenv.buffers.replay import ReplayBuffer
from vecenv.buffers.rollout import RolloutBuffer
from vecenv.buffers.sampling.hindsight import Hindsight
from vecenv.buffers.sampling.priorities import Prioritized

__all__ = [
    "Batch",
    "Hindsight",
    "Mix",
    "Monitor",
    "Normalizer",
    "Prioritized",
    "RateLimiter",
    "ReplayBuffer",
    "RolloutBuffer",
    "Timesteps",
]
