"""From a policy, through the envs, into a buffer."""
