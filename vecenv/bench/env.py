"""`vecenv bench ENV`: the fastest settings for a user's env, and what the env itself costs."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

from vecenv.bench import contenders, race
from vecenv.bench.contenders import Contender, Task, Turn
from vecenv.bench.measure import aligned
from vecenv.bench.workloads import Factory, action_table
from vecenv.machine import process_memory, usable_cores
from vecenv.targets import Target

_PERCENTILES = (50, 90, 99, 100)
# A simpler setting wins unless another beats it by more than the noise.
_MARGIN = 1.03
# An env that computes for less than this share of its time gains from a worker of its own, up to this many.
_WAITING, _MOST_WORKERS = 0.25, 64


def run(
    seconds: float, rounds: int, target: Target, num_envs: int | None, think: Callable[[], object] | None
) -> dict[str, Any]:
    factory = target.factory()
    with target.construction_errors():
        task = Task.of(factory, num_envs or max(8, 2 * usable_cores()), think)
    costs, computing = _costs(factory, 2 * seconds)
    settings, memory = _settings(task.num_envs, usable_cores(), computing), {}

    @contextlib.contextmanager
    def weighed(contender: Contender, task: Task) -> Iterator[Turn]:
        me = psutil.Process()
        others, before = set(me.children(recursive=True)), me.memory_info().rss
        with contender.start(task) as turn:
            turn(0.0)
            grown = max(0, me.memory_info().rss - before)
            memory[contender.name] = grown + sum(map(process_memory, set(me.children(recursive=True)) - others))
            yield turn

    ours = [contenders.ours(**setting) for setting in settings]
    entrants = [Contender(one.name, one.role, functools.partial(weighed, one)) for one in ours]
    # Every contender keeps its own envs alive, and a user's may be large, so of the peers only Gymnasium runs.
    result = race.race(task, [*entrants, *contenders.GYMNASIUM, *contenders.REFERENCES], seconds, rounds)
    rows = result["runners"][: len(settings)]
    for row in rows:
        row["memory_mb"] = memory[row["name"]] / 1e6
    fastest = max(row["steps_per_second"] for row in rows)
    best = next(s for s, row in zip(settings, rows, strict=True) if row["steps_per_second"] * _MARGIN >= fastest)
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
