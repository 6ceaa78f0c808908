"""Env groups in child processes on this machine."""
