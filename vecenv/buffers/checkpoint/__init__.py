"""Saving and loading a replay buffer. docs/formats.md is the format's specification."""
