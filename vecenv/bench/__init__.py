"""The work of `vecenv bench`: workloads, contenders, the race between them, and one module for each suite."""
