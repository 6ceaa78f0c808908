"""The suites that each measure one feature: actors, groups, teams, resuming and start-up."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psutil

import vecenv
from vecenv.cli.bench import race, runners
from vecenv.cli.bench.envs import CARTPOLE, spread_team
from vecenv.cli.bench.task import Contender, Figures, Plan, Race, Suite, Task, Turn, installed
from vecenv.cli.bench.workloads import LIMIT, SYNC, WORKLOADS, ours
from vecenv.system.machine import usable_cores

ACTORS_WORKLOADS = ("cartpole64", "cheetah16", "pong16", "camera8")


def actors(args: argparse.Namespace, plan: Plan) -> Suite:
    collecting = [
        Contender("vecenv Actors", "ours", acting),
        Contender("vecenv Actors, in the background", "ours", partial(acting, background=True)),
        replace(LIMIT, threads=1),
        SYNC,
        replace(SYNC, name=f"{SYNC.name}, 1 thread", role="tuned", threads=1),
    ]
    sending = [
        Contender("vecenv set_weights", "ours", _sending),
        Contender("one copy", "baseline", partial(_sending, only_copy=True)),
    ]
    races = {name: Race(WORKLOADS[name].task, collecting) for name in args.actors or ACTORS_WORKLOADS}
    return Suite(races | {"weights of 10 MB": Race(Task(CARTPOLE, 8), sending)})


def groups(args: argparse.Namespace, plan: Plan) -> Suite:
    """The policy sleeps for half of what a step of all the envs takes, which is measured first."""
    task = WORKLOADS["pong16"].task
    (alone,) = race.run("pong16", Race(task, [ours("shmem")]), replace(plan, rounds=min(plan.rounds, 5), only=()))
    wait = task.num_envs / alone["runners"][0]["steps_per_second"] / 2
    start = partial(runners.collector, store=False, wait=wait)
    contenders = [
        Contender("groups=2", "ours", partial(start, groups=2)),
        Contender("groups=2, half the wait for half the rows", "ours", partial(start, groups=2, wait=wait / 2)),
        Contender("lockstep", "baseline", start),
    ]
    note = {"wait_ms": 1000 * wait}, f"The policy sleeps {1000 * wait:.2f} ms."
    return Suite({"pong16": Race(task, contenders)}, lambda results: note)


def teams(args: argparse.Namespace, plan: Plan) -> Suite:
    """Steps are those of whole teams. SuperSuit resets in the same step, so ours does too."""
    task = Task(spread_team, 16)
    contenders = [Contender("vecenv shmem", "ours", partial(runners.vector, autoreset_mode="SameStep"), "mpe2")]
    for cpus in sorted({0, min(usable_cores(), task.num_envs), task.num_envs} - {1}):  # 1 is 0, its default
        start = partial(runners.supersuit, num_cpus=cpus)
        contenders.append(Contender(f"SuperSuit num_cpus={cpus}", "tuned" if cpus else "peer", start, "supersuit"))
    return Suite({"simple_spread16": Race(task, contenders)})


def resume(args: argparse.Namespace, plan: Plan) -> Suite:
    contenders = [Contender("resumable", "ours", _resumable), Contender("plain", "baseline", runners.vector)]
    return Suite({name: Race(WORKLOADS[name].task, contenders) for name in ("cheetah16", "cartpole64")})


def startup(args: argparse.Namespace, plan: Plan) -> Suite:
    contenders = [starting("vecenv shmem", "vecenv", "ShmemVectorEnv"), ASYNC_START]
    if installed("stable_baselines3"):  # not as `needs`: the hosts would load it, and share pages with it
        contenders.append(starting("SB3 SubprocVecEnv", "stable_baselines3.common.vec_env", "SubprocVecEnv"))
    return Suite({"cartpole64": Race(WORKLOADS["cartpole64"].task, contenders, plan.cold())})


def _policy_of(task: Task, actor: Any) -> Any:
    return task.new_policy(len(actor.env_ids))


@contextlib.contextmanager
def acting(
    task: Task, background: bool = False, source: Any = None, make_policy: Any = _policy_of, **buffer_options: Any
) -> Iterator[Turn]:
    make_policy = make_policy and partial(make_policy, task)
    with vecenv.Actors(source or task.factory, task.num_envs, make_policy, seed=0) as team:
        spaces = team.single_observation_space, team.single_action_space
        team.buffer = vecenv.ReplayBuffer(task.buffer_steps, *spaces, **buffer_options)
        collect = task.collecting(lambda steps: team.collect(steps=steps).steps)
        team.collect(steps=min(2 * task.buffer_steps, 100 * task.num_envs))  # large frames wrap around
        children = psutil.Process().children(recursive=True)

        def cpu_seconds() -> np.ndarray:
            return np.array([time.process_time(), sum(sum(child.cpu_times()[:2]) for child in children)])

        def run_for(seconds: float) -> Figures:
            with team.running():
                time.sleep(seconds)
            return {"steps_per_second": team.poll().steps_per_second}

        def turn(seconds: float) -> Figures:
            before, figures = cpu_seconds(), (run_for if background else collect)(seconds)
            parent, theirs = cpu_seconds() - before
            # The system counts other processes' time in hundredths of a second.
            return figures | {"parent_share": parent / max(theirs, 0.01)}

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
def _sending(task: Task, only_copy: bool = False) -> Iterator[Turn]:
    source = np.ones((10, 250_000), np.float32)
    weights, spare = {f"layer{i}": row for i, row in enumerate(source)}, source.copy()
    with vecenv.Actors(task.factory, task.num_envs, _Receiver, seed=0) as team:
        call = partial(np.copyto, spare, source) if only_copy else partial(team.set_weights, weights)

        def turn(seconds: float) -> Figures:
            times: list[float] = []
            deadline = time.perf_counter() + seconds
            while time.perf_counter() < deadline or not times:
                team.set_weights(weights)
                team.collect(steps=task.num_envs)  # the actors load the weights, which leaves the caches as in a run
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            return {"steps_per_second": 1 / statistics.median(times), "us": 1e6 * statistics.median(times)}

        yield turn


@contextlib.contextmanager
def _resumable(task: Task) -> Iterator[Turn]:
    with runners.make(task, resumable=True) as envs:
        steps, seconds = map(statistics.median, zip(*itertools.islice(_loads(envs, task), 7), strict=True))
        stepping = runners.lockstep(envs, task)

        def turn(length: float) -> Figures:
            figures = stepping(length)
            play_ms = 1000 * steps / figures["steps_per_second"]
            return figures | {"open_steps": steps, "load_ms": 1000 * seconds, "play_ms": play_ms}

        yield turn


def _loads(envs: Any, task: Task) -> Iterator[tuple[int, float]]:
    """After every 150 steps, the steps of the unfinished episodes, and the seconds that loading them takes."""
    actions, ages, ended = itertools.cycle(task.actions()), np.zeros(task.num_envs, int), False
    envs.reset(seed=0)
    while True:
        for _ in range(150):
            ages = np.where(ended, 0, ages + 1)
            ended = np.logical_or(*envs.step(next(actions))[2:4])
        state, start = envs.state_dict(), time.perf_counter()
        envs.load_state_dict(state)
        yield int(ages.sum()), time.perf_counter() - start


# The time leaves out the interpreter's own imports. The memory is the PSS of all its processes.
_START_UP = """
import functools, time, gymnasium, psutil
from vecenv.system.machine import process_tree_memory
from {module} import {runner}
start = time.perf_counter()
envs = {runner}([functools.partial(gymnasium.make, "CartPole-v1")] * {num_envs}, {options})
envs.reset()
print(time.perf_counter() - start, process_tree_memory(psutil.Process()))
envs.close()
"""


@contextlib.contextmanager
def _starting(module: str, runner: str, options: str, task: Task) -> Iterator[Turn]:
    """Each turn is one start, in a new interpreter. A runner that takes over ten seconds is measured once."""
    code = _START_UP.format(module=module, runner=runner, options=options, num_envs=task.num_envs)
    seconds = 0.0

    def turn(_: float) -> Figures:
        nonlocal seconds
        if seconds > 10:
            return {}
        seconds, memory = map(float, subprocess.check_output([sys.executable, "-c", code]).split()[-2:])
        return {"steps_per_second": 1 / seconds, "seconds": seconds, "memory_mb": memory / 1e6}

    yield turn


def starting(name: str, module: str, runner: str, options: str = "") -> Contender:
    return Contender(name, "ours" if module == "vecenv" else "peer", partial(_starting, module, runner, options))


ASYNC_START = starting("Gymnasium AsyncVectorEnv", "gymnasium.vector", "AsyncVectorEnv")
