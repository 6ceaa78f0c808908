"""Saving and loading a replay buffer. docs/checkpoints.md is the format's specification."""
