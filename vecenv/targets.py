"""Where bench/ finds these until it lies in cli/."""

from vecenv.cli.targets import Target, UsageError

__all__ = ["Target", "UsageError"]
