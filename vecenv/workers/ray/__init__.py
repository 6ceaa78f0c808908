"""Env groups on a Ray cluster."""
