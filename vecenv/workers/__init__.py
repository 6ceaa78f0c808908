"""How a request reaches a group of envs, and how its results come back."""
