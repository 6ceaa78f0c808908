"""`vecenv bench ENV`: the fastest settings for a user's env, and what the env itself costs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv.bench import contenders, race
from vecenv.bench.measure import Plan, aligned
from vecenv.bench.task import Task
from vecenv.bench.workloads import Factory, action_table
from vecenv.machine import usable_cores
from vecenv.targets import Target, UsageError

_PERCENTILES = (50, 90, 99, 100)
# A simpler setting wins unless another beats it by more than the noise.
_MARGIN = 1.03
# An env that computes for less than this share of its time gains from a worker of its own, up to this many.
_WAITING, _MOST_WORKERS = 0.25, 64


def run(plan: Plan, target: Target, num_envs: int | None) -> dict[str, Any]:
    with target.construction_errors():
        task = Task.of(target.factory, num_envs or max(8, 2 * usable_cores()))
    costs, computing = _costs(target.factory(), 2 * plan.seconds)
    settings = {contenders.ours(**one): one for one in _settings(task.num_envs, usable_cores(), computing)}
    # Every contender keeps its own envs alive, and a user's may be large, so of the peers only Gymnasium runs.
    entrants = [*settings, *contenders.GYMNASIUM, *contenders.REFERENCES]
    race.check_names(entrants, plan.only)
    if not race.chosen(settings, plan.only):
        raise UsageError(f"--only {' '.join(plan.only)} leaves none of our settings to choose from. Add 'vecenv'")
    result = race.race(target.env, task, entrants, plan, weigh=True)
    speeds = [(one, row["steps_per_second"]) for c, one in settings.items() if (row := race.row_of(result, c.name))]
    best = next(one for one, speed in speeds if speed * _MARGIN >= max(speed for _, speed in speeds))
    return result | costs | {"env": target.env, "fastest": best, "make": _make_line(target, task.num_envs, best)}


def _settings(num_envs: int, cores: int, computing: float) -> list[dict[str, Any]]:
    """The simplest first."""
    counts = [max(1, cores // 2), cores, 2 * cores, 4 * cores, *[_MOST_WORKERS] * (computing < _WAITING)]
    return [
        {"backend": "dummy"},
        *({"backend": "shmem", "num_workers": count} for count in sorted({min(count, num_envs) for count in counts})),
        {"backend": "subproc", "num_workers": min(cores, num_envs)},
    ]


def _costs(factory: Factory, seconds: float) -> tuple[dict[str, dict[str, float]], float]:
    """Percentiles of one env's step and reset, in milliseconds, and the share of its time that it spends computing."""
    steps: list[float] = []
    resets: list[float] = []

    def timed(times: list[float], call: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = call(*args)
        times.append(1000 * (time.perf_counter() - start))
        return result

    with contextlib.closing(factory()) as env:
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
    env, lead = repr(target.env), ""
    if target.is_factory:
        module, _, name = target.env.rpartition(":")
        env, lead = f"{module}.{name}", f"import {module}; "
    kwargs = target.env_kwargs()
    options = {"num_envs": num_envs, **setting, **({"env_kwargs": kwargs} if kwargs else {})}
    return f"{lead}vecenv.make({env}, {', '.join(f'{key}={value!r}' for key, value in options.items())})"


def render(result: dict[str, Any]) -> str:
    table = [["one env, ms", "median", "90%", "99%", "slowest"]]
    table += [[f"  {name}", *(f"{ms:.3f}" for ms in result[f"{name}_ms"].values())] for name in ("step", "reset")]
    title = f"{result['num_envs']} x {result['env']}"
    return "\n\n".join([race.render(title, result), "\n".join(aligned(table)), f"Fastest:\n{result['make']}"])
