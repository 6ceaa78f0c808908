"""`vecenv bench --groups`: a collector in two groups beside one in lockstep, under a policy that waits as on a GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

from vecenv.bench import contenders, race
from vecenv.bench.measure import Plan, markdown
from vecenv.bench.task import Contender, Task, Turn
from vecenv.bench.workloads import WORKLOADS
from vecenv.collection.collector import Collector
from vecenv.runner.backends import ShmemVectorEnv


def run(plan: Plan, workload: str = "pong16") -> dict[str, Any]:
    """The policy sleeps for half of what a step of all the envs takes, which is measured first."""
    task = Task.of(WORKLOADS[workload].factory, WORKLOADS[workload].num_envs)
    alone = race.race(workload, task, [contenders.ours("shmem")], dataclasses.replace(plan, rounds=min(plan.rounds, 5)))
    wait = task.num_envs / alone["runners"][0]["steps_per_second"] / 2
    settings: dict[str, tuple[float, dict[str, Any]]] = {
        "groups=2": (wait, {"groups": 2}),
        "groups=2, half the wait for half the rows": (wait / 2, {"groups": 2}),
        "lockstep": (wait, {}),
    }
    entrants = [Contender(name, "ours", functools.partial(_waiting, *setting)) for name, setting in settings.items()]
    return race.race(workload, task, entrants, plan) | {"workload": workload, "wait_ms": 1000 * wait}


@contextlib.contextmanager
def _waiting(wait: float, options: dict[str, Any], task: Task) -> Iterator[Turn]:
    actions = itertools.cycle(task.actions())

    def policy(obs: Any, context: Any) -> Any:
        time.sleep(wait)
        return next(actions)[: len(context.env_ids)]

    with ShmemVectorEnv(task.factories) as envs:
        collector = Collector(envs, policy, seed=0, pass_context=True, **options)
        yield task.collecting(lambda steps: collector.collect(steps=steps).steps)


def render(result: dict[str, Any]) -> str:
    title = "{workload}, a policy that sleeps {wait_ms:.2f} ms".format(**result)
    lockstep = race.row_of(result, "lockstep")
    rows = [[row["name"], f"{row['steps_per_second']:,.0f}", race.ratio(row, lockstep)] for row in result["runners"]]
    return "\n".join(markdown([[title, "steps a second", "times lockstep (90% interval)"], *rows]))
