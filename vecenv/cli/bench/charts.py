"""`vecenv bench --charts DIR`: throughput against the size of the observation, and against the cost of a step."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from vecenv.cli.bench.envs import camera, computing
from vecenv.cli.bench.race import Result
from vecenv.cli.bench.task import Plan, Race, Suite, Task
from vecenv.cli.bench.workloads import STEPPING, SYNC
from vecenv.cli.targets import mistakes
from vecenv.system.machine import usable_cores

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


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    folder = Path(args.charts).absolute()
    with mistakes(OSError, lead="--charts needs a folder that it can write to: "):
        folder.mkdir(parents=True, exist_ok=True)
    sizes = {f"camera of {height}x{width}": partial(camera, height, width) for height, width in _SHAPES}
    costs = {f"steps of {1e6 * cost:g} us": partial(computing, cost) for cost in _COSTS}

    def conclude(results: dict[str, Result]) -> tuple[dict[str, Any], str]:
        by_size = {results[title]["observation_bytes"]: results[title] for title in sizes}
        by_cost = {1e6 * cost: results[title] for cost, title in zip(_COSTS, costs, strict=True)}
        files = [str(folder / "observation-size.png"), str(folder / "step-cost.png")]
        _draw(by_size, "bytes in one nested observation", files[0])
        _draw(by_cost, "microseconds of computing in one env step", files[1])
        return {"files": files}, "\n".join(f"wrote {path}" for path in files)

    contenders = [one for one in STEPPING if one.name in _LINES]
    return Suite({title: Race(Task(env, _ENVS), contenders) for title, env in (sizes | costs).items()}, conclude)


def _draw(points: dict[float, Result], label: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    rates = {x: {row["name"]: row["steps_per_second"] for row in point["runners"]} for x, point in points.items()}
    for name, style in _LINES.items():
        if xs := [x for x in rates if name in rates[x] and SYNC.name in rates[x]]:
            absolute.loglog(xs, [rates[x][name] for x in xs], label=name, markersize=4, **style)
            relative.semilogx(xs, [rates[x][name] / rates[x][SYNC.name] for x in xs], markersize=4, **style)
    for axes, title in ((absolute, "env steps a second"), (relative, "times Gymnasium's SyncVectorEnv")):
        axes.set(xlabel=label, ylabel=title)
        axes.grid(alpha=0.3)
    relative.set_ylim(bottom=0)
    figure.suptitle(f"{_ENVS} envs on {usable_cores()} cores; higher is better")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)
