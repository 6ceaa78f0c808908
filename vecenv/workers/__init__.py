"""Pools of workers that host any object: in this process, in child processes, or on Ray."""
