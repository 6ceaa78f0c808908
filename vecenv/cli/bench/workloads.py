"""`vecenv bench`: the workloads, and who runs each."""

from __future__ import annotations

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

from vecenv.cli.bench import runners
from vecenv.cli.bench.envs import CARTPOLE, CHEETAH, PONG, Waiting, camera
from vecenv.cli.bench.task import Condition, Contender, Plan, Race, Suite, Task
from vecenv.cli.targets import UsageError
from vecenv.system.machine import usable_cores


def _name(library: str, kind: str, options: dict[str, Any]) -> str:
    return " ".join([library, kind, *(f"{key}={value}" for key, value in options.items())])


def ours(backend: str, **options: Any) -> Contender:
    start = partial(runners.vector, backend=backend, **options)
    return Contender(_name("vecenv", backend, options), "ours", start, optional="threaded" in options)


def _gymnasium(kind: str, **options: Any) -> Contender:
    start = partial(runners.vector, make=runners.gymnasium, kind=kind, **options)
    return Contender(_name("Gymnasium", kind, options), "tuned" if options else "peer", start)


def _tianshou(kind: str, loop: Any = runners.tianshou, **options: Any) -> Contender:
    return Contender(_name("Tianshou", kind, options), "peer", partial(loop, kind=kind, **options), "tianshou.env")


SYNC, ASYNC = _gymnasium("SyncVectorEnv"), _gymnasium("AsyncVectorEnv")
BARE_LOOP = Contender("bare loop", "reference", runners.bare_loop)
LIMIT = Contender("limit", "reference", runners.bare_loop, copies=usable_cores(), splits=True)
_TIANSHOU = ("DummyVectorEnv", "SubprocVectorEnv", "ShmemVectorEnv")

STEPPING = [
    ours("shmem"),
    ours("shmem", caller_steps=True),
    ours("subproc"),
    ours("dummy"),
    SYNC,
    ASYNC,
    _gymnasium("SyncVectorEnv", copy=False),
    _gymnasium("AsyncVectorEnv", copy=False),
    Contender("SB3 DummyVecEnv", "peer", partial(runners.sb3, kind="DummyVecEnv"), "stable_baselines3"),
    Contender("SB3 SubprocVecEnv", "peer", partial(runners.sb3, kind="SubprocVecEnv"), "stable_baselines3"),
    *map(_tianshou, _TIANSHOU),
    Contender("TorchRL ParallelEnv", "peer", runners.torchrl, "torchrl.envs"),
    BARE_LOOP,
    LIMIT,
]
_FIRST_READY = [  # for 2 of 8: at any moment about half of the stragglers are in a long step
    Contender("vecenv shmem wait_num=2", "ours", partial(runners.first_ready, wait_num=2, num_workers=8)),
    ours("shmem", num_workers=8),
    _tianshou("SubprocVectorEnv", wait_num=2),
]
_COLLECTING = [
    Contender("vecenv shmem", "ours", runners.collector),
    Contender("vecenv dummy", "ours", partial(runners.collector, make=partial(runners.make, backend="dummy"))),
    *(_tianshou(kind, runners.tianshou_collector) for kind in _TIANSHOU),
]
_SCALING = [replace(one, name=f"{one.name}, {n} envs", num_envs=n) for n in (640, 64) for one in (ours("shmem"), LIMIT)]
_TWO_AT_ONCE = [replace(one, copies=2) for one in (ours("shmem"), SYNC, BARE_LOOP)]
_ON_RAY = [replace(ours("ray"), needs="ray"), ours("shmem"), _tianshou("RayVectorEnv")]

_STANDARD = {
    "cartpole8": Race(Task(CARTPOLE, 8), STEPPING),
    "cartpole64": Race(Task(CARTPOLE, 64), STEPPING),
    "cheetah16": Race(Task(CHEETAH, 16), STEPPING),
    "pong16": Race(Task(PONG, 16), STEPPING),
    "camera8": Race(Task(camera, 8), STEPPING),
    "stragglers": Race(Task(partial(Waiting, 0.001, 0.02, 0.05), 8), _FIRST_READY),
    "collect-cartpole64": Race(Task(CARTPOLE, 64), _COLLECTING),
    "collect-camera8": Race(Task(camera, 8), _COLLECTING),
}
WORKLOADS = _STANDARD | {
    "cartpole640": Race(Task(CARTPOLE, 640), _SCALING),
    "two-cartpole64": Race(Task(CARTPOLE, 64), _TWO_AT_ONCE),
    "ray-cartpole64": Race(Task(CARTPOLE, 64), _ON_RAY),
    "ray-pong16": Race(Task(PONG, 16), _ON_RAY),
}


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    plain = plan.conditions == (Condition(),)
    names = args.workloads or [name for name, race in _STANDARD.items() if plain or race.contenders is STEPPING]
    for name in names:
        if args.policy_ms and WORKLOADS[name].contenders is _COLLECTING:
            raise UsageError(f"--policy-ms cannot be used with the workload {name}")
    return Suite({name: WORKLOADS[name] for name in names})
