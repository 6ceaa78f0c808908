"""A replay buffer spread over a Ray cluster."""

from vecenv.errors import ShardLost
from vecenv.integrations.ray.replay import ShardedReplay

__all__ = ["ShardLost", "ShardedReplay"]
