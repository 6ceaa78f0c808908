"""What kind of env a command was given, and the line that suits it."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from vecenv.cli.targets import Target
from vecenv.envs.bindings import layers_of
from vecenv.runner.backends import make

_WAITING = 0.25  # an env that sleeps, and computes for less than this share of its time, waits


@dataclass
class Profile:
    """Of one env. Times are in seconds."""

    build: float = 0.0
    steps: list[float] = field(default_factory=list)
    resets: list[float] = field(default_factory=list)
    blocks: bool = False  # its plain `step` mostly waits
    is_async: bool = False
    is_batch: bool = False  # the times are then of a batch of one
    has_batch: bool = False


def profile(target: Target, seconds: float) -> Profile:
    """Makes one env, and steps it for that long, at least once."""
    found = Profile(is_batch=target.is_batched)
    with target.construction_errors():
        factory, start = target.factory(), time.perf_counter()
        runner: Any = make(factory, backend="dummy", autoreset_mode="NextStep" if found.is_batch else "Disabled")
    found.build = time.perf_counter() - start
    with runner:
        env = runner
        if not found.is_batch:
            (own,) = runner.envs
            moves = [move for layer in layers_of(own) for move in (type(layer).reset, type(layer).step)]
            found.is_async = any(map(inspect.iscoroutinefunction, moves))
            found.has_batch = not target.is_factory and bool(getattr(own.spec, "vector_entry_point", None))
            env = runner if found.is_async else own  # which the runner's own time does not blur
        _timed(found.resets, env.reset, seed=0)
        while len(found.resets) < 4 and sum(found.resets) < seconds:
            _timed(found.resets, env.reset)
        start, computed, slept = time.perf_counter(), time.process_time(), _sleeps()
        while time.perf_counter() < start + seconds or not found.steps:
            if any(_timed(found.steps, env.step, env.action_space.sample())[2:4]):
                _timed(found.resets, env.reset)
        # On a busy machine any env gets little CPU time, but only one that waits gives its core up.
        idle = time.process_time() - computed < _WAITING * (time.perf_counter() - start)
        found.blocks = env is not runner and idle and _sleeps() - slept > len(found.steps) / 100
    found.steps, found.resets = (times[1:] or times for times in (found.steps, found.resets))  # the first are checked
    return found


def _timed(times: list[float], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    start, result = time.perf_counter(), call(*args, **kwargs)
    times.append(time.perf_counter() - start)
    return result


def _sleeps() -> int:
    return int(psutil.Process().num_ctx_switches().voluntary)


def for_env(target: Target, num_envs: int, seconds: float = 0.5) -> list[str]:
    return sentences(target, num_envs, profile(target, seconds))


def sentences(target: Target, num_envs: int, found: Profile) -> list[str]:
    said = []
    ready = "With wait_num= in the Collector, a slow step holds up no other env"
    if found.is_async:
        said.append(f"This env is async, so each worker runs many at once. {ready}: {make_line(target, num_envs)}")
    if found.blocks:
        said.append(
            f"This env waits for most of its {1000 * np.mean(found.steps):.1f} ms a step, so many can share a core, "
            f"each on a thread of its own. {ready}: {make_line(target, num_envs, threaded=True)}"
        )
    if found.has_batch:
        said.append(
            "This id also has a native batch, which is usually faster. It is another implementation, whose "
            f"observations and episodes can differ: {make_line(target, num_envs, batched=True)}"
        )
    return said


def make_line(target: Target, num_envs: int, batched: bool = False, **options: Any) -> str:
    """Python that makes these envs, from the current folder."""
    module, _, name = target.spelled_out().rpartition(":")
    env, lead = repr(target.spelled_out()), ""
    if target.is_factory:
        env, lead = f"{module}.{name}", f"import {module}; "
    if (file := target.reference.file()) and (root := file.parents[module.count(".")]) != Path.cwd():
        lead = f"import sys; sys.path.insert(0, {str(root)!r}); {lead}"
    if kwargs := target.env_kwargs():
        options["env_kwargs"] = kwargs
    if batched or target.env.startswith("batched:"):
        env = f"vecenv.Batched({env})"
    words = [env, f"num_envs={num_envs}", *(f"{key}={value!r}" for key, value in options.items())]
    return f"{lead}vecenv.make({', '.join(words)})"
