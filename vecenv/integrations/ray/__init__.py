"""A replay buffer spread over a Ray cluster."""

from vecenv.arguments import require
from vecenv.errors import ShardLost

require("ray", "ray", "ShardedReplay")

from vecenv.integrations.ray.replay import ShardedReplay  # noqa: E402

__all__ = ["ShardLost", "ShardedReplay"]
