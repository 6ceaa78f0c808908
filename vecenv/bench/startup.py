"""`vecenv bench --startup`: the time until 64 CartPole envs have been reset, and the memory that they take.

Each runner is measured in a new interpreter, at its defaults. The time leaves out that interpreter's own imports; the
memory is the PSS of all its processes.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from typing import Any

import gymnasium as gym
import psutil

from vecenv.bench import hosts
from vecenv.bench.measure import Plan, aligned, progress
from vecenv.machine import process_tree_memory

_RUNNERS = {
    "vecenv shmem": "vecenv:ShmemVectorEnv",
    "Gymnasium AsyncVectorEnv": "gymnasium.vector:AsyncVectorEnv",
    "SB3 SubprocVecEnv": "stable_baselines3.common.vec_env:SubprocVecEnv",
}


def run(plan: Plan, num_envs: int = 64) -> dict[str, Any]:
    """A runner that takes over ten seconds to start is measured once."""
    runs: dict[str, list[Any]] = {
        name: [] for name, path in _RUNNERS.items() if importlib.util.find_spec(path.split(":")[0].split(".")[0])
    }
    skipped = {}
    with progress("starting", plan.rounds * len(runs)) as bar:
        for _ in range(plan.rounds):
            for name, done in list(runs.items()):
                bar.set_postfix_str(name)
                try:
                    if not done or done[0][0] < 10:
                        done.append(_in_new_interpreter(_RUNNERS[name], num_envs, plan.timeout))
                except subprocess.TimeoutExpired:
                    skipped[name] = f"timed out in construction, after {plan.timeout:g} s (--timeout)"
                    del runs[name]
                bar.update()
    medians = {name: map(statistics.median, zip(*done, strict=True)) for name, done in runs.items()}
    runners = {name: dict(zip(("seconds", "memory_bytes"), both, strict=True)) for name, both in medians.items()}
    for name, done in runs.items():
        runners[name] |= {"least_seconds": min(done)[0], "most_seconds": max(done)[0]}
    return {"num_envs": num_envs, "runners": runners, "skipped": skipped}


def _in_new_interpreter(path: str, num_envs: int, timeout: float) -> Any:
    command = [sys.executable, "-c", f"from {__name__} import measure; measure({path!r}, {num_envs})"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            out = process.communicate(timeout=timeout)[0]
        except BaseException:
            hosts.end(hosts.family(process.pid))
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return json.loads(out.splitlines()[-1])


def measure(path: str, num_envs: int) -> None:
    module, name = path.split(":")
    runner = getattr(importlib.import_module(module), name)
    start = time.perf_counter()
    envs = runner([functools.partial(gym.make, "CartPole-v1")] * num_envs)
    envs.reset()
    print(json.dumps([time.perf_counter() - start, process_tree_memory(psutil.Process())]))
    envs.close()


def render(result: dict[str, Any]) -> str:
    table = [[f"{result['num_envs']} x CartPole-v1", "ready in, s (range)", "memory, MB"]]
    for name, row in result["runners"].items():
        seconds = "{seconds:.2f} ({least_seconds:.2f}-{most_seconds:.2f})".format(**row)
        table.append([f"  {name}", seconds, f"{row['memory_bytes'] / 1e6:,.0f}"])
    return "\n".join(aligned(table) + [f"  skipped {name}: {why}" for name, why in result["skipped"].items()])
