"""What a worker steps: a group of envs, and the block that its results are written to."""
