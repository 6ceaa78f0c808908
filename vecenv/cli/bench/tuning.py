"""`vecenv bench ENV`: the fastest settings for a user's env, and what the env itself costs."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from vecenv.cli.bench import report
from vecenv.cli.bench.race import Plan, Result, chosen
from vecenv.cli.bench.task import Contender, Race, Suite, Task, Turn, action_table
from vecenv.cli.bench.workloads import ASYNC, BARE_LOOP, LIMIT, SYNC, ours
from vecenv.cli.targets import Target, UsageError
from vecenv.system.machine import process_tree_memory, usable_cores

_PERCENTILES = (50, 90, 99, 100)
# A simpler setting wins unless another beats it by more than the noise.
_MARGIN = 1.03
# An env that computes for less than this share of its time gains from a worker of its own, up to this many.
_WAITING, _MOST_WORKERS = 0.25, 64


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    target, num_envs = Target(args.env, args.kwargs), args.num_envs or max(8, 2 * usable_cores())
    with target.construction_errors():
        env = target.factory()()
    with contextlib.closing(env):
        costs, computing = _costs(env, 2 * plan.seconds)
    settings = {ours(**one).name: one for one in _settings(num_envs, usable_cores(), computing)}
    # Every contender keeps its own envs alive, and a user's may be large, so of the peers only Gymnasium runs.
    contenders = [*(ours(**one) for one in settings.values()), SYNC, ASYNC, BARE_LOOP, LIMIT]
    if not any(one.role == "ours" for one in chosen(contenders, plan.only)):
        raise UsageError(f"--only {' '.join(plan.only)} leaves none of our settings to choose from. Add 'vecenv'")

    def conclude(results: dict[str, Result]) -> tuple[dict[str, Any], str]:
        result = results[target.env]
        speeds = {row["name"]: row["steps_per_second"] for row in result["runners"] if row["role"] == "ours"}
        best = next(settings[name] for name, speed in speeds.items() if speed * _MARGIN >= max(speeds.values()))
        line = _make_line(target, num_envs, best)
        table = [["one env, ms", "median", "90%", "99%", "slowest"]]
        table += [[f"  {name}", *(f"{ms:.3f}" for ms in costs[f"{name}_ms"].values())] for name in ("step", "reset")]
        found = {"env": target.env, "fastest": best, "make": line}
        return result | costs | found, f"{report.aligned(table)}\n\nFastest:\n{line}"

    weighed = [replace(one, start=partial(_weighed, one, target)) for one in contenders]
    return Suite({target.env: Race(Task(target.factory(), num_envs), weighed)}, conclude)


@contextlib.contextmanager
def _weighed(contender: Contender, target: Target, task: Task) -> Iterator[Turn]:
    task.factory = target.factory()  # looking it up here also registers the env's id
    task.factory().close()  # the env's libraries are not the runner's cost
    before = process_tree_memory(psutil.Process())
    with contender.start(task) as turn:
        turn(0.0)
        memory = max(0, process_tree_memory(psutil.Process()) - before)
        yield lambda seconds: turn(seconds) | {"memory_mb": memory / 1e6}


def _settings(num_envs: int, cores: int, computing: float) -> list[dict[str, Any]]:
    """The simplest first."""
    counts = [max(1, cores // 2), cores, 2 * cores, 4 * cores]
    if computing < _WAITING:
        counts.append(_MOST_WORKERS)
    return [
        {"backend": "dummy"},
        *({"backend": "shmem", "num_workers": count} for count in sorted({min(count, num_envs) for count in counts})),
        {"backend": "subproc", "num_workers": min(cores, num_envs)},
    ]


def _costs(env: Any, seconds: float) -> tuple[dict[str, dict[str, float]], float]:
    """Percentiles of one env's step and reset, in milliseconds, and the share of its time that it spends computing."""
    steps: list[float] = []
    resets: list[float] = []

    def timed(times: list[float], call: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = call(*args)
        times.append(1000 * (time.perf_counter() - start))
        return result

    actions = action_table(env.action_space)
    env.reset(seed=0)
    env.step(actions[0])  # Gymnasium's checker runs in the first of each
    while len(resets) < 3:
        timed(resets, env.reset)
    started, computed = time.perf_counter(), time.thread_time()
    while time.perf_counter() < started + seconds or not steps:
        if any(timed(steps, env.step, actions[len(steps) % len(actions)])[2:4]):
            timed(resets, env.reset)
    computing = (time.thread_time() - computed) / (time.perf_counter() - started)
    percentiles = {
        name: {f"p{p}": float(np.percentile(times, p)) for p in _PERCENTILES}
        for name, times in {"step_ms": steps, "reset_ms": resets}.items()
    }
    return percentiles, computing


def _make_line(target: Target, num_envs: int, setting: dict[str, Any]) -> str:
    module, _, name = target.spelled_out().rpartition(":")
    env, lead = repr(target.spelled_out()), ""
    if target.is_factory:
        env, lead = f"{module}.{name}", f"import {module}; "
    if (file := target.reference.file()) and (root := file.parents[module.count(".")]) != Path.cwd():
        lead = f"import sys; sys.path.insert(0, {str(root)!r}); {lead}"
    kwargs = target.env_kwargs()
    options = {"num_envs": num_envs, **setting, **({"env_kwargs": kwargs} if kwargs else {})}
    return f"{lead}vecenv.make({env}, {', '.join(f'{key}={value!r}' for key, value in options.items())})"
