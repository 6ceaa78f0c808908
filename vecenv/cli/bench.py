"""Measure vecenv beside a bare loop and the peers that are installed, taking turns in one run.

With no ENV it runs the standard workloads. With one, it finds the fastest settings for that env.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym

from vecenv.cli import bench_env, race, targets
from vecenv.cli.contenders import RACES, Task
from vecenv.cli.targets import UsageError, at_least
from vecenv.cli.workloads import WORKLOADS
from vecenv.machine import usable_cores

# Each is a module bench_NAME with `run(seconds, rounds)` and `render(result)`.
_SUITES = {
    "replay": "measure the replay buffer",
    "sb3": "measure training and replay memory under Stable-Baselines3",
    "startup": "measure the start-up time and memory of 64 envs",
}
_PACKAGES = "vecenv numpy gymnasium stable-baselines3 tianshou torchrl torch numba cpprb ray ale-py mujoco"


def configure(parser: argparse.ArgumentParser) -> None:
    targets.add_env_arguments(parser, optional=True)
    parser.add_argument("--policy-ms", type=at_least(0, float), default=0.0, metavar="MS", help="inference a step")
    parser.add_argument("--seconds", type=at_least(0.001, float), default=0.1, help="length of a turn (0.1)")
    parser.add_argument("--rounds", type=at_least(1), default=11, help="turns for each contender (11)")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), metavar="NAME", help=", ".join(WORKLOADS))
    for name, summary in _SUITES.items():
        which.add_argument(f"--{name}", action="store_const", const=name, dest="suite", help=summary)
    which.add_argument("--charts", type=Path, metavar="DIR", help="draw throughput against size and against step cost")


def run(args: argparse.Namespace) -> int:
    suite = "charts" if args.charts else args.suite
    if args.env and (suite or args.workloads):
        raise UsageError(f"--{suite or 'workloads'} has envs of its own, so leave out ENV {args.env!r}")
    unused = {"--kwargs": args.kwargs, "--num-envs": args.num_envs, "--policy-ms": suite and args.policy_ms}
    if not args.env and (given := [flag for flag, value in unused.items() if value]):
        raise UsageError(f"{' and '.join(given)} would have no effect here. Give an ENV, or leave it out")
    show: Callable[[str], None] = (lambda text: None) if args.json else lambda text: print(f"{text}\n", flush=True)
    with targets.only_results_on_stdout(args.json):
        think, library = race.thinker(args.policy_ms)
        setup = _setup(args, library)
        show(_render_setup(setup))
        if suite:
            module = importlib.import_module(f"vecenv.cli.bench_{suite}")
            try:
                result = module.run(args.seconds, args.rounds, *([args.charts] if args.charts else []))
            except (ModuleNotFoundError, FileExistsError, NotADirectoryError, PermissionError) as error:
                raise UsageError(str(error)) from error
            text = module.render(result)
        elif args.env:
            result = bench_env.run(args, think)
            text = bench_env.render(result)
        else:
            result, text = _workloads(args, think, show)
    print(json.dumps({"setup": setup, **result}) if args.json else text)
    return 0


def _workloads(args: argparse.Namespace, think: Any, show: Callable[[str], None]) -> tuple[dict[str, Any], str]:
    results, skipped, summary = {}, {}, []
    standard = [name for name, w in WORKLOADS.items() if w.standard and (w.race == "step" or not think)]
    for name in args.workloads or standard:
        workload = WORKLOADS[name]
        if think and workload.race == "collect":
            raise UsageError(f"--policy-ms cannot be used with the workload {name}")
        try:
            task = Task.of(workload.factory(), workload.num_envs, think)
        except (ImportError, gym.error.DependencyNotInstalled) as error:
            skipped[name] = " ".join(str(error).split())
            summary.append(f"{name}: skipped. {skipped[name]}")
            continue
        results[name] = result = race.race(task, RACES[workload.race], args.seconds, args.rounds)
        show(race.render(name, result))
        if result["best_peer"]:
            first = result["runners"][0]
            summary.append(f"{name}: {first['name']} is {first['x_best_peer']:.2f}x {result['best_peer']}")
    return {"workloads": results, "skipped": skipped}, "\n".join(summary)


def _setup(args: argparse.Namespace, library: str | None) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    machine = {"cores": usable_cores(), "system": f"{platform.system()} {platform.machine()}", "versions": versions}
    return machine | {"seconds": args.seconds, "rounds": args.rounds, "policy_ms": args.policy_ms, "policy": library}


def _render_setup(setup: dict[str, Any]) -> str:
    text = "{cores} cores, {system}. Medians of {rounds} turns of {seconds:g} s".format(**setup)
    text += ", with {policy_ms:g} ms of {policy} inference a step".format(**setup) if setup["policy"] else ""
    return f"{text}.\n{', '.join(f'{name} {version}' for name, version in setup['versions'].items())}"
