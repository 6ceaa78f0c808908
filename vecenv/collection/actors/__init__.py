"""Workers that each have a policy of their own, and step their envs with no waiting for the others."""

from vecenv.collection.actors.actors import Actors

__all__ = ["Actors"]
