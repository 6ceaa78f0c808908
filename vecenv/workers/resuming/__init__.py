"""Saving envs without pickling them, and bringing them back: from their seeds and actions, or by asking them."""
