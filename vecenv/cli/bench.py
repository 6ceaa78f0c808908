"""Measure vecenv beside a bare loop and the peers that are installed, taking turns in one run.

With no ENV it runs the standard workloads. With one, it finds the fastest settings for that env.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vecenv.bench import env, race, standard
from vecenv.bench.measure import machine
from vecenv.bench.workloads import WORKLOADS
from vecenv.cli import common
from vecenv.cli.common import MOST_SECONDS, between
from vecenv.targets import Target, UsageError

# Each is a module of vecenv.bench with `run(seconds, rounds)` and `render(result)`.
_SUITES = {
    "replay": "measure the replay buffer",
    "sb3": "measure training and replay memory under Stable-Baselines3",
    "startup": "measure the start-up time and memory of 64 envs",
}


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser, optional=True)
    parser.add_argument(
        "--policy-ms", type=between(0, MOST_SECONDS, float), default=0.0, metavar="MS", help="inference a step"
    )
    parser.add_argument(
        "--seconds", type=between(0.001, MOST_SECONDS, float), default=0.1, help="length of a turn (0.1)"
    )
    parser.add_argument("--rounds", type=between(1, 10**6), default=11, help="turns for each contender (11)")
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
    with common.only_results_on_stdout(args.json):
        think, library = race.thinker(args.policy_ms)
        setup = machine() | {
            "seconds": args.seconds,
            "rounds": args.rounds,
            "policy_ms": args.policy_ms,
            "policy": library,
        }
        show(_render_setup(setup))
        if suite:
            module = importlib.import_module(f"vecenv.bench.{suite}")
            try:
                result = module.run(args.seconds, args.rounds, *([args.charts] if args.charts else []))
            except (ModuleNotFoundError, FileExistsError, NotADirectoryError, PermissionError) as error:
                raise UsageError(str(error)) from error
            text = module.render(result)
        elif args.env:
            result = env.run(args.seconds, args.rounds, Target(args.env, args.kwargs), args.num_envs, think)
            text = env.render(result)
        else:
            result = standard.run(args.seconds, args.rounds, args.workloads, think, show)
            text = standard.render(result)
    print(json.dumps({"setup": setup, **result}) if args.json else text)
    return 0


def _render_setup(setup: dict[str, Any]) -> str:
    text = "{cores} cores, {system}. Medians of {rounds} turns of {seconds:g} s".format(**setup)
    text += ", with {policy_ms:g} ms of {policy} inference a step".format(**setup) if setup["policy"] else ""
    return f"{text}.\n{', '.join(f'{name} {version}' for name, version in setup['versions'].items())}"
