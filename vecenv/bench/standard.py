"""`vecenv bench`: the standard workloads, each raced among our runners and their peers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from vecenv.bench import race
from vecenv.bench.conditions import PLAIN
from vecenv.bench.contenders import RACES
from vecenv.bench.measure import Plan, markdown
from vecenv.bench.task import Task
from vecenv.bench.workloads import WORKLOADS
from vecenv.targets import UsageError

Results = dict[str, dict[str, Any]]  # by workload


def run(plan: Plan, names: Sequence[str] | None, show: Callable[[str], None]) -> dict[str, Any]:
    """Results are under "workloads", or with several conditions under "conditions" and the name of each."""
    plain = plan.conditions == (PLAIN,)
    names = names or [name for name, one in WORKLOADS.items() if one.standard and (plain or one.race == "step")]
    for name in names:
        if WORKLOADS[name].race == "collect" and any(condition.layers for condition in plan.conditions):
            raise UsageError(f"--policy-ms cannot be used with the workload {name}")
    race.check_names([one for name in names for one in RACES[WORKLOADS[name].race]], plan.only)
    results: dict[str, Results] = {condition.name: {} for condition in plan.conditions}
    skipped: dict[str, str] = {}
    for name, task in tasks(names, skipped).items():
        for result in race.races(name, task, RACES[WORKLOADS[name].race], plan):
            results[result["condition"]][name] = result
            show(race.render(name if plain else f"{name}, {result['condition']}", result))
    found = {"conditions": results} if len(results) > 1 else {"workloads": results[plan.conditions[0].name]}
    return {**found, "skipped": skipped}


def tasks(names: Sequence[str], skipped: dict[str, str]) -> dict[str, Task]:
    """Of the workloads whose envs are installed. The others go into `skipped`."""
    found = {}
    for name in names:
        try:
            found[name] = Task.of(WORKLOADS[name].factory, WORKLOADS[name].num_envs)
        except (ImportError, gym.error.DependencyNotInstalled) as error:
            skipped[name] = " ".join(str(error).split())
    return found


def render(result: dict[str, Any]) -> str:
    lines = _headline(result["conditions"]) if "conditions" in result else []
    for name, one in result.get("workloads", {}).items():
        if one["best_peer"]:
            first = one["runners"][0]
            lines.append(f"{name}: {first['name']} is {first['x_best_peer']:.2f}x {one['best_peer']}")
    return "\n".join(lines + [f"{name}: skipped. {why}" for name, why in result["skipped"].items()])


def render_markdown(result: dict[str, Any]) -> str:
    """A table of every contender's speed for each condition, and then the summary."""
    tables = []
    for results in result.get("conditions", {"": result.get("workloads")}).values():
        if results:
            names = dict.fromkeys(row["name"] for one in results.values() for row in one["runners"])
            table = [[f"steps a second; {next(iter(results.values()))['condition']}", *results]]
            table += [[name, *(_speed(one, name) for one in results.values())] for name in names]
            remarks = dict.fromkeys(f"{name}:{line[1:]}" for name, one in results.items() for line in race.remarks(one))
            tables += ["\n".join(markdown(table)), "\n".join(remarks)]
    return "\n\n".join(filter(None, [*tables, render(result)]))


def _speed(result: dict[str, Any], name: str) -> str:
    if not (row := race.row_of(result, name)):
        return ""
    if row["role"] == "ours" and (best := race.row_of(result, result["best_peer"])):
        return f"**{row['steps_per_second']:,.0f}**, {race.ratio(row, best)}"
    return f"{row['steps_per_second']:,.0f}"


def _headline(conditions: dict[str, Results]) -> list[str]:
    def cell(result: dict[str, Any]) -> str:
        best = race.row_of(result, result["best_peer"])
        return race.ratio(result["runners"][0], best) if best else ""

    first = next(iter(conditions.values()))
    who = " or ".join(dict.fromkeys(one["runners"][0]["name"] for one in first.values() if one["runners"]))
    rows = [[name, *map(cell, results.values())] for name, results in conditions.items()]
    return markdown([[f"{who}, times the best peer (90% interval)", *first], *rows])
