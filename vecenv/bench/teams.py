"""`vecenv bench --teams`: a PettingZoo env as a `Team` in our runner, beside SuperSuit's vector env."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from vecenv import arguments
from vecenv.bench import race
from vecenv.bench.measure import Plan, markdown
from vecenv.bench.task import Contender, Task, Turn
from vecenv.bench.workloads import Factory
from vecenv.machine import usable_cores
from vecenv.runner.backends import ShmemVectorEnv


def run(plan: Plan, num_envs: int = 16) -> dict[str, Any]:
    """Steps are those of whole teams. SuperSuit resets in the same step, so ours does too."""
    arguments.require("mpe2", "envs", "vecenv bench --teams")
    entrants = [Contender("vecenv shmem", "ours", _ours, "mpe2")]
    for cpus in sorted({0, min(usable_cores(), num_envs), num_envs} - {1}):  # 1 is the same as 0, its default
        start = functools.partial(_supersuit, cpus)
        entrants.append(Contender(f"SuperSuit num_cpus={cpus}", "tuned" if cpus else "peer", start, "supersuit"))
    return race.race("simple_spread", Task.of(_team_factory, num_envs), entrants, plan)


def _game() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def _team_factory() -> Factory:
    from vecenv.integrations.pettingzoo import Team

    return lambda: Team(_game())


@contextlib.contextmanager
def _ours(task: Task) -> Iterator[Turn]:
    with ShmemVectorEnv(task.factories, autoreset_mode="SameStep") as envs:
        yield _turn(task, envs, task.actions())


@contextlib.contextmanager
def _supersuit(cpus: int, task: Task) -> Iterator[Turn]:
    import supersuit

    one = supersuit.pettingzoo_env_to_vec_env_v1(_game())
    with contextlib.closing(supersuit.concat_vec_envs_v1(one, task.num_envs, cpus, "gymnasium")) as envs:
        yield _turn(task, envs, [batch.reshape(-1) for batch in task.actions()])  # it has a row for each agent


def _turn(task: Task, envs: Any, actions: list[Any]) -> Turn:
    held = envs.reset(seed=0)

    def step(batch: Any) -> int:
        nonlocal held
        held = envs.step(batch)
        return task.num_envs

    return task.turn(step, lambda policy: None, actions=actions)


def render(result: dict[str, Any]) -> str:
    ours = result["runners"][0]
    table = [["{num_envs} x simple_spread".format(**result), "team steps a second", "ours over it (90% interval)"]]
    for row in result["runners"]:
        table.append([row["name"], f"{row['steps_per_second']:,.0f}", "" if row is ours else race.ratio(ours, row)])
    return "\n".join(markdown(table) + race.remarks(result))
