"""`vecenv bench --charts DIR`: throughput against the size of the observation, and against the cost of a step."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from vecenv import arguments
from vecenv.bench import race
from vecenv.bench.contenders import RACES
from vecenv.bench.measure import Plan
from vecenv.bench.task import Task
from vecenv.bench.workloads import busy, camera
from vecenv.machine import usable_cores

_ENVS = 8
_SHAPES = [(2, 4), (10, 14), (36, 40), (120, 120), (360, 400), (1000, 1143)]  # 100 B to 8 MB
_COSTS = [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3]
_LINES: dict[str, dict[str, Any]] = {
    "vecenv shmem": {"color": "#0b5cad", "linewidth": 2.8, "marker": "o"},
    "vecenv dummy": {"color": "#6db1ea", "marker": "o"},
    "Gymnasium SyncVectorEnv": {"color": "#d95f02", "marker": "s"},
    "Gymnasium AsyncVectorEnv": {"color": "#d95f02", "marker": "s", "linestyle": "--"},
    "Gymnasium AsyncVectorEnv copy=False": {"color": "#d95f02", "marker": "s", "linestyle": ":"},
    "SB3 SubprocVecEnv": {"color": "#1b9e77", "marker": "^", "linestyle": "--"},
    "Tianshou ShmemVectorEnv": {"color": "#7570b3", "marker": "v", "linestyle": "--"},
}


def run(plan: Plan, folder: Path) -> dict[str, Any]:
    figure = arguments.require("matplotlib.figure", "plot", "--charts").Figure
    folder.mkdir(parents=True, exist_ok=True)
    entrants = [contender for contender in RACES["step"] if contender.name in _LINES]

    def measure(env: Any, *args: Any) -> dict[str, Any]:
        return race.race(
            f"{env.__name__} {args}", Task.of(lambda: functools.partial(env, *args), _ENVS), entrants, plan
        )

    sizes = [measure(camera, *shape) for shape in _SHAPES]
    costs = [measure(busy, cost) | {"step_us": cost * 1e6} for cost in _COSTS]
    charts = {
        "observation-size.png": (sizes, "observation_bytes", "bytes in one nested observation"),
        "step-cost.png": (costs, "step_us", "microseconds of computing in one env step"),
    }
    for name, (points, key, label) in charts.items():
        _draw(figure(figsize=(11, 4.4), layout="constrained"), points, key, label).savefig(folder / name, dpi=100)
    return {"observation_size": sizes, "step_cost": costs, "files": [str(folder / name) for name in charts]}


def _draw(figure: Any, points: list[dict[str, Any]], key: str, label: str) -> Any:
    absolute, relative = figure.subplots(1, 2)
    rates = [{row["name"]: row["steps_per_second"] for row in point["runners"]} for point in points]
    for name, style in _LINES.items():
        have = [(point[key], rate) for point, rate in zip(points, rates, strict=True) if name in rate]
        if have:
            x = [at for at, _ in have]
            absolute.loglog(x, [rate[name] for _, rate in have], label=name, markersize=4, **style)
            ratios = [rate[name] / rate["Gymnasium SyncVectorEnv"] for _, rate in have]
            relative.semilogx(x, ratios, markersize=4, **style)
    for axes, title in ((absolute, "env steps a second"), (relative, "times Gymnasium's SyncVectorEnv")):
        axes.set(xlabel=label, ylabel=title)
        axes.grid(alpha=0.3)
    relative.set_ylim(bottom=0)
    figure.suptitle(f"{_ENVS} envs on {usable_cores()} cores; higher is better")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def render(result: dict[str, Any]) -> str:
    remarks = [line for point in result["observation_size"] + result["step_cost"] for line in race.remarks(point)]
    return "\n".join([*dict.fromkeys(remarks), *(f"wrote {path}" for path in result["files"])])
