"""When rows may be added and drawn, and when they leave: rate, staleness and eviction."""

from vecenv.buffers.limits.rate import RateLimiter

__all__ = ["RateLimiter"]  # stored pickles name it here
