"""`vecenv bench ENV`: the fastest settings for a user's env, and what the env itself costs."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import vecenv
from vecenv.cli import advice
from vecenv.cli.bench import runners
from vecenv.cli.bench.race import Result, chosen, require_known
from vecenv.cli.bench.task import Contender, Plan, Race, Suite, Task, Turn
from vecenv.cli.bench.workloads import ASYNC, BARE_LOOP, LIMIT, SYNC, ours
from vecenv.cli.targets import Target, UsageError
from vecenv.evaluation.report import aligned
from vecenv.system.machine import usable_cores

_PERCENTILES = (50, 90, 99, 100)
_MARGIN = 1.03  # a simpler setting wins unless another beats it by more than the noise
_MOST_WORKERS = 64  # for envs that wait
_SECONDS, _START = 40.0, 0.5  # for the whole race at the default timing, and for a contender's processes to start


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    target, num_envs = Target(args.env, args.kwargs), args.num_envs or max(8, 2 * usable_cores())
    env = advice.profile(target, 2 * plan.seconds)
    settings = {ours(**one).name: one for one in _settings(num_envs, usable_cores(), env)}
    # By how many envs each steps at once. Each keeps its envs alive, and a user's may be large, so few peers run.
    widths = {ours(**one): _width(one, num_envs, env) for one in settings.values()}
    if env.is_batch:
        whole = partial(runners.vector, make=lambda task: task.factory(range(task.num_envs)))
        widths[Contender("the batch by itself", "peer", whole)] = 1
    elif not env.is_async:
        widths |= {SYNC: 1, ASYNC: num_envs, BARE_LOOP: 1, LIMIT: usable_cores()}
    if env.has_batch:
        make = partial(runners.make, source=vecenv.Batched(target.spelled_out()), env_kwargs=target.env_kwargs())
        widths[Contender("the native batch", "tuned", partial(runners.vector, make=make))] = usable_cores()
    require_known(list(widths), plan.only)
    contenders = chosen(widths, plan.only)
    if not any(one.role == "ours" for one in contenders):
        raise UsageError(f"--only {' '.join(plan.only)} leaves none of our settings to choose from. Add 'vecenv'")
    notes = advice.sentences(target, num_envs, env)
    if not (args.seconds or args.rounds):
        most = num_envs if env.blocks or env.is_async else usable_cores()
        in_turn = {one: math.ceil(num_envs / min(widths[one], most)) for one in contenders}
        contenders, shorter = _in_time(in_turn, env, plan)
        if shorter != plan:
            left_out = ", ".join(one.name for one in in_turn if one not in contenders) or "none"
            notes.insert(
                0, f"To finish within a minute, this was run as --rounds {shorter.rounds}. Left out: {left_out}"
            )
        plan = shorter

    def conclude(results: dict[str, Result]) -> tuple[dict[str, Any], str]:
        result = results.get(target.env, {"runners": []})
        speeds = {row["name"]: row["steps_per_second"] for row in result["runners"] if row["role"] == "ours"}
        fast = (settings[name] for name, speed in speeds.items() if speed * _MARGIN >= max(speeds.values()))
        best = next(fast, {"threaded": True} if env.blocks and not contenders else {})
        found = {"env": target.env, "fastest": best, "make": advice.make_line(target, num_envs, **best), "notes": notes}
        table = [["one env, ms", "median", "90%", "99%", "slowest"]]
        for name, times in [("step", env.steps), ("reset", env.resets)]:
            found[f"{name}_ms"] = costs = {f"p{p}": 1000 * float(np.percentile(times, p)) for p in _PERCENTILES}
            table.append([f"  {name}", *(f"{ms:.3f}" for ms in costs.values())])
        line = f"{'Fastest' if speeds else 'Not measured, but likely the fastest'}:\n{found['make']}"
        return result | found, "\n\n".join([aligned(table), *notes, line])

    started = [replace(one, start=partial(_of_target, one, target)) for one in contenders]
    return Suite({target.env: Race(Task(target.factory(), num_envs), started, plan)}, conclude)


@contextlib.contextmanager
def _of_target(contender: Contender, target: Target, task: Task) -> Iterator[Turn]:
    task.factory = target.factory()  # looking it up here also registers the env's id
    with runners.weighed(contender.start, task) as turn:
        yield turn


def _settings(num_envs: int, cores: int, env: advice.Profile) -> list[dict[str, Any]]:
    """The simplest first."""
    counts = [max(1, cores // 2), cores, 2 * cores, 4 * cores]
    waiting: list[dict[str, Any]] = []
    if env.blocks:
        counts.append(_MOST_WORKERS)
        waiting = [{"backend": "shmem"}, {"backend": "shmem", "threaded": True}]
    return [
        {"backend": "dummy"},
        *({"backend": "shmem", "num_workers": count} for count in sorted({min(count, num_envs) for count in counts})),
        *waiting,
        {"backend": "subproc", "num_workers": min(cores, num_envs)},
    ]


def _width(setting: dict[str, Any], num_envs: int, env: advice.Profile) -> int:
    return num_envs if env.is_async or "threaded" in setting else int(setting.get("num_workers", 1))


def _in_time(in_turn: dict[Contender, int], env: advice.Profile, plan: Plan) -> tuple[list[Contender], Plan]:
    """Who races and how long, given how many envs each steps one after the other. A turn is at least two steps."""
    step, reset = float(np.mean(env.steps)), float(np.mean(env.resets))
    starts = {one: _START + env.build + count * (env.build + reset + 2 * step) for one, count in in_turn.items()}
    turns = {one: max(plan.seconds, 2 * count * step) for one, count in in_turn.items()}
    left = _SECONDS - 2 * env.build - sum(env.resets) - sum(env.steps)
    if sum(starts.values()) + (2 * plan.rounds + 2) * sum(turns.values()) < left:  # with lead-ins and a warm-up
        return list(in_turn), plan
    racing: list[Contender] = []
    for one in sorted(in_turn, key=in_turn.__getitem__):
        if starts[one] + sum(turns[other] for other in [*racing, one]) < left:
            racing.append(one)
            left -= starts[one]
    rounds = int(left // sum(turns[one] for one in racing)) if racing else 1
    plan = replace(plan, rounds=min(rounds, plan.rounds), warm_up=0.0, lead_in=0.0)
    return [one for one in in_turn if one in racing], plan
