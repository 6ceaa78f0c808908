"""`vecenv bench --shapes`: envs that wait, that come as a native batch, and that compute, beside what people pick."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import vecenv
from vecenv.cli.bench import features, runners
from vecenv.cli.bench.envs import CARTPOLE, AsyncWaiting, Synthetic, Waiting
from vecenv.cli.bench.task import Condition, Contender, Figures, Plan, Race, Suite, Task, Turn
from vecenv.cli.bench.workloads import ASYNC, SYNC, WORKLOADS, ours
from vecenv.cli.targets import UsageError

_CARTPOLE, _PONG = "CartPole-v1", "ale_py:ALE/Pong-v5"
_STEADY, _TAILED = (0.005, 0.005, 0.0), (0.049, 0.4, 0.1)  # as `Waiting` takes them
_STACKS = partial(Synthetic, gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6))  # Pong's spaces


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    races = _races(plan)
    if unknown := [name for name in args.shapes if name not in races]:
        raise UsageError(f"--shapes {unknown[0]!r} is none of {', '.join(races)}")
    return Suite({name: races[name] for name in args.shapes or races})


def _races(plan: Plan) -> dict[str, Race]:
    def first_ready(name: str, **options: Any) -> Contender:
        start = partial(runners.first_ready, wait_num=16, **options)
        return Contender(name, "ours", partial(runners.weighed, start))

    def stepping(name: str, role: Any, make: Any, needs: str | None = None) -> Contender:
        return Contender(name, role, partial(runners.vector, make=make), needs)

    def storing(name: str, make: Any, needs: str | None = None, **options: Any) -> Contender:
        return Contender(name, "ours", partial(runners.collector, make=make, **options), needs)

    def batched(env: str, **options: Any) -> Any:
        return partial(runners.make, source=vecenv.Batched(env), **options)

    steady = [ours("shmem"), ours("shmem", threaded=True), ASYNC, _ideal(_STEADY)]
    plain = Contender("plain asyncio", "peer", partial(runners.weighed, _asyncio))
    awaited = [first_ready("vecenv, first ready"), plain, _ideal(_TAILED)]
    threaded = [first_ready("vecenv threaded=True, first ready", threaded=True), _ideal(_TAILED)]
    collecting = [
        storing("vecenv Collector of gym.make_vec", partial(_native, _CARTPOLE)),
        storing("vecenv Collector of Batched, dummy", batched(_CARTPOLE, backend="dummy")),
        Contender("a loop that fills NumPy arrays", "baseline", _filling),
    ]
    batches = [
        stepping("vecenv Batched", "ours", batched(_CARTPOLE)),
        stepping("vecenv Batched, dummy", "ours", batched(_CARTPOLE, backend="dummy")),
        stepping("gym.make_vec", "peer", partial(_native, _CARTPOLE)),
        stepping("EnvPool", "peer", partial(_envpool, _CARTPOLE), "envpool"),
    ]
    in_actors = partial(features.acting, source=vecenv.Batched(_PONG), make_policy=None, frame_stack=4)
    pong = [
        storing("vecenv Collector of Batched, storing", batched(_PONG), "ale_py", frame_stack=4),
        Contender("vecenv Actors of Batched, storing", "ours", in_actors, "ale_py"),
        stepping("ALE's vector env", "peer", partial(_native, _PONG), "ale_py"),
        stepping("EnvPool", "tuned", partial(_envpool, "Pong-v5"), "envpool"),  # so that ratios are to ALE's
    ]
    starting = [features.starting("vecenv shmem", "vecenv", "ShmemVectorEnv", "num_workers=32"), features.ASYNC_START]
    acting = [Contender("vecenv Actors", "ours", features.acting, "torch"), replace(SYNC, needs="torch")]

    # Between turns every env comes to rest, so the lead-in must outlast the slowest step.
    tailed = replace(plan, seconds=3 * plan.seconds, lead_in=2 * plan.seconds, warm_up=0.0)
    thinking = replace(plan, conditions=(Condition(policy=True),))
    return {
        "waiting32": Race(Task(partial(Waiting, *_STEADY), 32), steady),
        "async512": Race(Task(partial(AsyncWaiting, *_TAILED), 512), awaited, tailed),
        "threaded256": Race(Task(partial(Waiting, *_TAILED), 256), threaded, tailed),
        "start32": Race(Task(CARTPOLE, 32), starting, plan.cold()),
        "collect-batch64": Race(Task(CARTPOLE, 64), collecting),
        "collect-batch4096": Race(Task(CARTPOLE, 4096), collecting),
        "batch64": Race(Task(CARTPOLE, 64), batches),
        "batch32768": Race(Task(CARTPOLE, 32768), batches[:3]),
        "batch-pong16": Race(Task(_STACKS, 16), pong),
        **{f"actors-{name}": Race(WORKLOADS[name].task, acting, thinking) for name in features.ACTORS_WORKLOADS},
    }


def _native(env: str, task: Task) -> Any:
    return gym.make_vec(env, task.num_envs)


def _envpool(env: str, task: Task) -> Any:
    import envpool

    return envpool.make_gymnasium(env, num_envs=task.num_envs)


def _ideal(waits: tuple[float, float, float]) -> Contender:
    """By arithmetic: every env is always in a step, and a step is nothing but its wait."""
    usual, longest, share = waits

    def start(task: Task) -> contextlib.AbstractContextManager[Turn]:
        figures = {"steps_per_second": task.num_envs / (usual + share * (longest - usual))}
        return contextlib.nullcontext(lambda seconds: figures)

    return Contender("limit", "reference", start)


@contextlib.contextmanager
def _asyncio(task: Task) -> Iterator[Turn]:
    """A task for each env, and no batches."""
    steps = 0

    async def play(env: Any) -> None:
        nonlocal steps
        while True:
            await env.step(0)
            steps += 1

    def turn(seconds: float) -> Figures:
        before, start = steps, time.perf_counter()
        while steps == before:
            loop.run_until_complete(asyncio.sleep(seconds))
        return {"steps_per_second": (steps - before) / (time.perf_counter() - start)}

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        players = [loop.create_task(play(factory())) for factory in task.factories]
        yield turn
        for player in players:
            player.cancel()
        loop.run_until_complete(asyncio.wait(players))


@contextlib.contextmanager
def _filling(task: Task) -> Iterator[Turn]:
    """The least that stores transitions. It keeps the filler steps too, though they are not counted."""
    with contextlib.closing(_native(_CARTPOLE, task)) as envs:
        obs, length = envs.reset(seed=0)[0], task.buffer_steps // task.num_envs
        action = task.actions()[0]
        columns = [np.zeros((length, *one.shape), one.dtype) for one in (obs, action, *envs.step(action)[:4])]
        rows = itertools.cycle(range(length))

        def step(actions: Any) -> Any:
            nonlocal obs
            row, result = next(rows), envs.step(actions)
            for column, values in zip(columns, (obs, actions, *result[:4]), strict=True):
                column[row] = values
            obs = result[0]
            return result[2:4]

        yield task.stepping(step, lambda policy: policy(obs), task.real_steps)
