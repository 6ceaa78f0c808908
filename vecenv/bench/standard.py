"""`vecenv bench`: the standard workloads, each raced among our runners and their peers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from vecenv.bench import race
from vecenv.bench.contenders import RACES, Task
from vecenv.bench.workloads import WORKLOADS
from vecenv.targets import UsageError


def run(
    seconds: float, rounds: int, names: Sequence[str] | None, think: Any, show: Callable[[str], None]
) -> dict[str, Any]:
    results, skipped = {}, {}
    standard = [name for name, w in WORKLOADS.items() if w.standard and (w.race == "step" or not think)]
    for name in names or standard:
        workload = WORKLOADS[name]
        if think and workload.race == "collect":
            raise UsageError(f"--policy-ms cannot be used with the workload {name}")
        try:
            task = Task.of(workload.factory(), workload.num_envs, think)
        except (ImportError, gym.error.DependencyNotInstalled) as error:
            skipped[name] = " ".join(str(error).split())
            continue
        results[name] = result = race.race(task, RACES[workload.race], seconds, rounds)
        show(race.render(name, result))
    return {"workloads": results, "skipped": skipped}


def render(result: dict[str, Any]) -> str:
    lines = []
    for name, one in result["workloads"].items():
        if one["best_peer"]:
            first = one["runners"][0]
            lines.append(f"{name}: {first['name']} is {first['x_best_peer']:.2f}x {one['best_peer']}")
    return "\n".join(lines + [f"{name}: skipped. {why}" for name, why in result["skipped"].items()])
