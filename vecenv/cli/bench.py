"""Measure vecenv beside a bare loop and the peers that are installed, taking turns in one run.

With no ENV it runs the standard workloads. With one, it finds the fastest settings for that env.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from vecenv import arguments
from vecenv.bench import actors, env, sb3, standard
from vecenv.bench.conditions import CONDITIONS, HEADLINE, PLAIN, Condition, Inference
from vecenv.bench.measure import Plan, machine
from vecenv.bench.workloads import WORKLOADS
from vecenv.cli import common
from vecenv.cli.common import MOST_SECONDS, between
from vecenv.targets import Target, UsageError

_MOST_PROCESSES = 1024


class _Suite(NamedTuple):
    """A module of vecenv.bench with `run(plan)` and `render(result)`."""

    summary: str
    flags: str  # those of `_OPTIONAL` that it heeds
    seconds: float = 0.1
    timeout: float = 60.0


_OPTIONAL = "policy policy_ms threads busy conditions only markdown warm_up timeout"
_SUITES = {
    "replay": _Suite("measure the replay buffer", ""),
    "sb3": _Suite("measure training and replay memory under Stable-Baselines3", "threads busy only warm_up timeout"),
    "startup": _Suite("measure the start-up time and memory of 64 envs", "timeout", timeout=600.0),
    "groups": _Suite("measure a collector in two groups beside one in lockstep", "busy warm_up timeout", seconds=0.4),
    "actors": _Suite("measure actors that collect with a policy into a buffer", "busy warm_up timeout", seconds=0.5),
    "teams": _Suite("measure a PettingZoo env beside SuperSuit", "busy warm_up timeout", seconds=0.4),
    "resume": _Suite("measure what resumable=True costs, and the time to load", "warm_up", seconds=0.2),
    "charts": _Suite("draw throughput against size and against step cost", "warm_up timeout"),
}
_OF_AN_ENV = _Suite("", "policy policy_ms threads busy only warm_up timeout")
_STANDARD = _Suite("", _OPTIONAL)


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser, optional=True)
    add, seconds = parser.add_argument, between(0.001, MOST_SECONDS, float)
    add("--markdown", action="store_true", default=None, help="print the workloads' tables as Markdown")
    add("--only", nargs="+", metavar="NAME", help="contenders, by the first word or last words of a name, or 'peers'")

    add = parser.add_argument_group("the loop").add_argument
    add("--policy", action="store_true", default=None, help="a torch MLP, with a small CNN for images, acts")
    add("--policy-ms", type=between(0, MOST_SECONDS, float), metavar="MS", help="or this much inference a step")
    add("--threads", type=between(1, _MOST_PROCESSES), metavar="N", help="torch's threads (its default)")
    add("--busy", type=between(0, _MOST_PROCESSES), metavar="N", help="other processes that compute all the while")
    named = f"several loops in one run: {', '.join(CONDITIONS)}. With no NAME, the first {len(HEADLINE)}"
    add("--conditions", nargs="*", choices=list(CONDITIONS), metavar="NAME", help=named)

    add = parser.add_argument_group("timing").add_argument
    add("--seconds", type=seconds, help="length of a turn (0.1, or 0.2 with a policy or other load)")
    add("--rounds", type=between(1, 10**6), help="turns for each contender (11, or 7 with a policy or other load)")
    add(
        "--warm-up",
        type=between(0, MOST_SECONDS, float),
        metavar="S",
        help="before a contender's turns (3 turns' time)",
    )
    add("--timeout", type=seconds, metavar="S", help="after which a peer that gives no answer is left out (60)")

    add = parser.add_argument_group("what to measure").add_mutually_exclusive_group().add_argument
    add("--workloads", nargs="+", choices=list(WORKLOADS), metavar="NAME", help=", ".join(WORKLOADS))
    values: dict[str, dict[str, Any]] = {
        "sb3": {"nargs": "*", "choices": sb3.ENVS, "metavar": "ID"},
        "actors": {"nargs": "*", "choices": actors.NAMES, "metavar": "NAME"},
        "charts": {"nargs": 1, "type": _absolute, "metavar": "DIR"},
    }
    for name, suite in _SUITES.items():
        add(f"--{name}", help=suite.summary, **values.get(name, {"action": "store_const", "const": []}))


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def run(args: argparse.Namespace) -> int:
    name = next((name for name in _SUITES if getattr(args, name) is not None), None)
    suite = _SUITES[name] if name else _OF_AN_ENV if args.env else _STANDARD
    _refuse_idle_flags(args, name, suite)
    show: Callable[[str], None] = (lambda text: None) if args.json else lambda text: print(f"{text}\n", flush=True)
    with common.only_results_on_stdout(args.json):
        plan = _plan(args, suite)
        setup = machine() | {"seconds": plan.seconds, "rounds": plan.rounds, "warm_up": plan.warm_up}
        setup |= {"policy_ms": args.policy_ms or 0.0, "policy": Inference.library_name() if args.policy_ms else None}
        setup |= {"conditions": [condition.name for condition in plan.conditions]}
        show(_render_setup(setup))
        if name:
            module = importlib.import_module(f"vecenv.bench.{name}")
            values = getattr(args, name)
            try:
                result = module.run(plan, *(values if name == "charts" else [values] * bool(values)))
            except (ModuleNotFoundError, FileExistsError, NotADirectoryError, PermissionError) as error:
                raise UsageError(str(error)) from error
            text = module.render(result)
        elif args.env:
            result = env.run(plan, Target(args.env, args.kwargs), args.num_envs)
            text = env.render(result)
        else:
            result = standard.run(plan, args.workloads, (lambda text: None) if args.markdown else show)
            text = standard.render_markdown(result) if args.markdown else standard.render(result)
    print(json.dumps({"setup": setup, **result}) if args.json else text)
    return 0


def _refuse_idle_flags(args: argparse.Namespace, name: str | None, suite: _Suite) -> None:
    def given(names: str) -> str:
        values = {f"--{name.replace('_', '-')}": getattr(args, name) for name in names.split()}
        return " and ".join(flag for flag, value in values.items() if value or value == [])

    if args.env and (name or args.workloads):
        raise UsageError(f"--{name or 'workloads'} has envs of its own, so leave out ENV {args.env!r}")
    if not args.env and (flags := given("kwargs num_envs")):
        raise UsageError(f"{flags} would have no effect here. Give an ENV, or leave it out")
    if flags := given(" ".join(flag for flag in _OPTIONAL.split() if flag not in suite.flags.split())):
        raise UsageError(f"{flags} would have no effect with {f'--{name}' if name else 'an ENV'}. Leave it out")
    for one, others in {
        "conditions": "policy policy_ms threads busy",
        "policy": "policy_ms",
        "json": "markdown",
    }.items():
        if given(one) and given(others):
            raise UsageError(f"{given(one)} cannot be used with {given(others)}. Leave one out")
    if args.threads and not (name or args.policy or args.policy_ms):
        raise UsageError("--threads would have no effect without a policy. Add --policy, or leave it out")


def _plan(args: argparse.Namespace, suite: _Suite) -> Plan:
    if args.conditions is None:
        layers = Inference().layers_for(args.policy_ms) if args.policy_ms else 0
        conditions = [Condition(bool(args.policy), args.threads, args.busy or 0, layers)]
    else:
        conditions = [CONDITIONS[name] for name in dict.fromkeys(args.conditions or HEADLINE)]
    # Importing torch takes seconds and this process never runs it, so that is tried only to report its absence.
    if any(one.policy or one.threads for one in conditions) and not importlib.util.find_spec("torch"):
        try:
            arguments.require("torch", "torch", "a benchmark with a policy")
        except ModuleNotFoundError as error:
            raise UsageError(str(error)) from error
    # Beside a policy or other load a step takes longer, and a runner needs more of them to adapt.
    loaded = conditions != [PLAIN]
    seconds = args.seconds or max(suite.seconds, 0.2 * loaded)
    return Plan(
        seconds,
        args.rounds or (7 if loaded else 11),
        3 * seconds if args.warm_up is None else args.warm_up,
        args.timeout or suite.timeout,
        tuple(conditions),
        tuple(args.only or ()),
        heats=loaded and suite is _STANDARD,
    )


def _render_setup(setup: dict[str, Any]) -> str:
    text = "{cores} cores, {system}. Medians of {rounds} turns of {seconds:g} s".format(**setup)
    text += ", with {policy_ms:g} ms of {policy} inference a step".format(**setup) if setup["policy"] else ""
    return f"{text}.\n{', '.join(f'{name} {version}' for name, version in setup['versions'].items())}"
