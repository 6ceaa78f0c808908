"""Data that says where it came from, and a comparison that overlooks nothing."""

import contextlib
import dataclasses
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
from gymnasium import spaces

from vecenv import Batch, ReplayBuffer

POINT = spaces.Box(-np.inf, np.inf, (2,), np.float32)
CHOICE = spaces.Discrete(1000)


def points(t, envs):
    """The observation of each env at time t is (env, t)."""
    return np.array([[env, t] for env in envs], np.float32)


def step(t, envs=(0,), terminated=False, truncated=False):
    """The six arguments of `add` for step t, whose action and reward are t."""
    count = len(envs)
    flags = np.full(count, terminated), np.full(count, truncated)
    return points(t, envs), np.full(count, t % 1000), np.full(count, float(t)), points(t + 1, envs), *flags


def steps(count, episode=10**9):
    """One env's first steps, as a batch. An episode terminates every `episode` steps."""
    t = np.arange(count)
    obs = np.stack([0 * t, t], axis=1).astype(np.float32)
    next_obs = obs + np.float32([0, 1])
    return Batch(obs, t % 1000, t.astype(np.float32), next_obs, t % episode == episode - 1, np.zeros(count, bool))


def filled(count, capacity=None, episode=10**9, **options):
    buffer = ReplayBuffer(capacity or count, POINT, CHOICE, **{"seed": 0} | options)
    buffer.extend(steps(count, episode))
    return buffer


@contextlib.contextmanager
def traced_memory():
    """A list, to which the block's peak in bytes is added."""
    tracemalloc.start()
    try:
        yield (peak := [])
        peak.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def open_files_in(folder):
    """This process's, those without a name included. Only Linux says."""
    targets = map(os.path.realpath, Path("/proc/self/fd").glob("*")) if sys.platform == "linux" else []
    return [target for target in targets if target.startswith(f"{folder}/")]


def assert_same(found, expected, where="batch"):
    if isinstance(expected, Batch):
        for field in dataclasses.fields(Batch):
            assert_same(getattr(found, field.name), getattr(expected, field.name), f"{where}.{field.name}")
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (tuple, list)):
        assert isinstance(found, type(expected)) and len(found) == len(expected), where
        for i, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{where}[{i}]")
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), where
        if expected.dtype == object:
            assert_same(list(found.flat), list(expected.flat), where)
        else:
            assert found.tobytes() == expected.tobytes(), f"{where}: {found} is not {expected}"
    else:
        assert type(found) is type(expected) and found == expected, f"{where}: {found!r} is not {expected!r}"
