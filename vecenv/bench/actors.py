"""`vecenv bench --actors`: actors that collect into a buffer, beside the most that the cores allow and a plain loop."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import psutil

import vecenv
from vecenv import arguments
from vecenv.bench import contenders, race, standard
from vecenv.bench.measure import Plan, markdown
from vecenv.bench.task import Contender, Task, Turn
from vecenv.bench.workloads import WORKLOADS
from vecenv.buffers import ReplayBuffer

NAMES = ("cartpole64", "cheetah16", "pong16", "camera8")
_OURS, _LOOP = "vecenv Actors", contenders.GYMNASIUM[0]
_LEAN_LOOP = dataclasses.replace(_LOOP, name=f"{_LOOP.name}, 1 thread", role="tuned", threads=1)
_BACKGROUND = f"{_OURS}, in the background"
_WEIGHTS = (10, 250_000)  # arrays, and float32 in each: 10 MB


def run(plan: Plan, names: Sequence[str] = NAMES) -> dict[str, Any]:
    arguments.require("torch", "torch", "vecenv bench --actors")
    (condition,) = plan.conditions
    acting = dataclasses.replace(plan, conditions=(dataclasses.replace(condition, policy=True),))
    ours = [Contender(name, "ours", functools.partial(_collecting, name != _OURS)) for name in (_OURS, _BACKGROUND)]
    field = [*ours, dataclasses.replace(contenders.LIMIT, threads=1), _LOOP, _LEAN_LOOP]
    skipped: dict[str, str] = {}
    results = {name: race.race(name, task, field, acting) for name, task in standard.tasks(names, skipped).items()}
    sender = Contender(_OURS, "ours", _sending)
    (sent,) = race.race("set_weights", Task.of(WORKLOADS["cartpole8"].factory, 8), [sender], plan)["runners"]
    weights = {key: sent[key] for key in ("bytes", "set_weights_ms", "copy_ms", "copies")}
    return {"workloads": results, "weights": weights, "skipped": skipped}


def _policy_of(task: Task, actor: Any) -> Any:
    return dataclasses.replace(task, num_envs=len(actor.env_ids)).new_policy()


@contextlib.contextmanager
def _collecting(background: bool, task: Task) -> Iterator[Turn]:
    buffer = ReplayBuffer(task.buffer_steps, task.observation_space, task.action_space)
    with vecenv.Actors(task.find_factory(), task.num_envs, functools.partial(_policy_of, task), buffer, seed=0) as team:
        collect = task.collecting(lambda steps: team.collect(steps=steps).steps)
        team.collect(steps=min(2 * task.buffer_steps, 100 * task.num_envs))  # large frames wrap around
        children = psutil.Process().children(recursive=True)

        def cpu_seconds() -> np.ndarray:
            return np.array([time.process_time(), sum(sum(child.cpu_times()[:2]) for child in children)])

        def run_for(seconds: float) -> float:
            with team.running():
                time.sleep(seconds)
            return team.poll().steps_per_second

        def turn(seconds: float) -> dict[str, float]:
            before, rate = cpu_seconds(), (run_for if background else collect)(seconds)
            parent, theirs = cpu_seconds() - before
            # The system counts other processes' time in hundredths of a second.
            return {"steps_per_second": rate, "parent_share": parent / max(theirs, 0.01)}

        yield turn


class _Receiver:
    """A policy that copies its weights, as a network does, and costs nothing else."""

    def __init__(self, actor: Any) -> None:
        self._weights: dict[str, np.ndarray] = {}

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        return np.zeros(len(obs), np.int64)

    def load_state_dict(self, weights: dict[str, Any]) -> None:
        self._weights = {name: np.array(value) for name, value in weights.items()}


@contextlib.contextmanager
def _sending(task: Task) -> Iterator[Turn]:
    source = np.ones(_WEIGHTS, np.float32)
    weights, spare = {f"layer{i}": row for i, row in enumerate(source)}, source.copy()
    with vecenv.Actors(task.find_factory(), task.num_envs, _Receiver, seed=0) as team:

        def milliseconds(call: Any, *args: Any) -> float:
            team.collect(steps=task.num_envs)  # the actors load the weights, which leaves the caches as in a run
            start = time.perf_counter()
            call(*args)
            return 1000 * (time.perf_counter() - start)

        def turn(seconds: float) -> dict[str, float]:
            times: list[tuple[float, float]] = []
            deadline = time.perf_counter() + seconds
            while time.perf_counter() < deadline or not times:
                times.append((milliseconds(team.set_weights, weights), milliseconds(np.copyto, spare, source)))
            sent, copied = map(statistics.median, zip(*times, strict=True))
            figures = {"bytes": source.nbytes, "set_weights_ms": sent, "copy_ms": copied, "copies": sent / copied}
            return figures | {"steps_per_second": 1000 / sent}

        yield turn


def render(result: dict[str, Any]) -> str:
    others = {"of the limit": "limit", "times `SyncVectorEnv`": _LOOP.name, "the same at 1 thread": _LEAN_LOOP.name}
    titles = ["steps a second", *others, "the parent's CPU time, of the actors'"]
    ways = {_OURS: "`collect`", _BACKGROUND: "background"}
    columns = [["actors (90% interval)", *(f"{way}: {title}" for way in ways.values() for title in titles)]]
    remarks = [f"{name}: skipped. {why}" for name, why in result["skipped"].items()]
    for name, one in result["workloads"].items():
        columns.append([name])
        for ours in (race.row_of(one, way) for way in ways):
            rows = [(race.row_of(one, other), ".0%" if other == "limit" else ".2f") for other in others.values()]
            ratios = [race.ratio(ours, row, form) if row else "" for row, form in rows]
            columns[-1] += [f"{ours['steps_per_second']:,.0f}", *ratios, f"{ours['parent_share']:.1%}"]
        remarks += [f"{name}:{line[1:]}" for line in race.remarks(one)]
    weights = "set_weights of {0:g} MB takes {set_weights_ms:.2f} ms, {copies:.2f} times one copy ({copy_ms:.2f} ms)"
    last = weights.format(result["weights"]["bytes"] / 1e6, **result["weights"])
    return "\n".join([*markdown(list(zip(*columns, strict=True))), "", *remarks, last])
