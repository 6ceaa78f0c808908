"""`vecenv bench --resume`: what `resumable=True` costs a step, and how long a load takes beside playing its steps."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

from vecenv.bench import measure, standard
from vecenv.bench.measure import Plan, markdown
from vecenv.bench.task import Task
from vecenv.bench.workloads import action_table
from vecenv.runner import VectorEnv
from vecenv.runner.backends import ShmemVectorEnv

_NAMES = ("cheetah16", "cartpole64")
_SETTINGS: dict[str, dict[str, Any]] = {"plain": {}, "resumable": {"resumable": True}}


def run(plan: Plan) -> dict[str, Any]:
    skipped: dict[str, str] = {}
    results = {name: _measure(name, task, plan) for name, task in standard.tasks(_NAMES, skipped).items()}
    return {"workloads": results, "skipped": skipped}


def _measure(name: str, task: Task, plan: Plan) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        runners = {key: stack.enter_context(ShmemVectorEnv(task.factories, **one)) for key, one in _SETTINGS.items()}
        turns = {key: _stepping(envs) for key, envs in runners.items()}
        for turn in turns.values():
            turn(plan.warm_up)
        led_in = {key: functools.partial(measure.led_in, turn) for key, turn in turns.items()}
        speeds = measure.in_turns(name, led_in, plan.seconds, plan.rounds)
        loads = [_load(runners["resumable"], turns["resumable"], plan.seconds) for _ in range(min(plan.rounds, 7))]
    medians = {key: statistics.median(figures) for key, figures in speeds.items()}
    low, high = measure.interval(speeds["resumable"], speeds["plain"])
    steps, seconds = map(statistics.median, zip(*loads, strict=True))
    cost = {"cost": 1 - medians["resumable"] / medians["plain"], "interval": [1 - high, 1 - low]}
    return medians | cost | {"open_steps": steps, "load_ms": 1000 * seconds, "play_ms": 1000 * steps / medians["plain"]}


def _stepping(envs: VectorEnv) -> Callable[[float], float]:
    actions = itertools.cycle(action_table(envs.action_space))
    envs.reset(seed=0)

    def turn(seconds: float) -> float:
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < seconds:
            envs.step(next(actions))
            steps += envs.num_envs
        return steps / (time.perf_counter() - start)

    return turn


def _load(envs: VectorEnv, turn: Callable[[float], float], seconds: float) -> tuple[int, float]:
    """The steps of the open episodes at some moment, and the seconds that loading them takes."""
    turn(seconds)
    state, start = envs.state_dict(), time.perf_counter()
    envs.load_state_dict(state)
    return sum(dict(env["dict"])["steps"] for env in state["envs"]), time.perf_counter() - start


def render(result: dict[str, Any]) -> str:
    head = ["", "steps a second", "with `resumable`", "cost (90% interval)", "open steps", "load", "playing them"]
    cells = "{plain:,.0f}|{resumable:,.0f}|{cost:.1%} ({interval[0]:.1%} to {interval[1]:.1%})|{open_steps:,.0f}|"
    cells += "{load_ms:.0f} ms|{play_ms:.0f} ms"
    rows = [[name, *cells.format(**one).split("|")] for name, one in result["workloads"].items()]
    return "\n".join(
        [*markdown([head, *rows]), *(f"{name}: skipped. {why}" for name, why in result["skipped"].items())]
    )
