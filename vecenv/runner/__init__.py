"""The runner: Gymnasium's vector API over any backend."""

from vecenv.runner.vector_env import VectorEnv

__all__ = ["VectorEnv"]
