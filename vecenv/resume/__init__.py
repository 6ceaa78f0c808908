"""Saving envs and policies without pickling them, and bringing them back exactly."""
