"""Measure vecenv beside a bare loop and the peers that are installed, taking turns in one run.

With no ENV it runs the standard workloads. With one, it finds the fastest settings for that env.

The JSON has each race under "workloads", or with several --conditions under "conditions" and the name of each. A race's
"runners" have a "name", their "steps_per_second", that of each of their "turns", and "x_best_peer" with its "spread".
With an ENV, "fastest" has the options that won, "make" the line, and "notes" the advice.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import platform
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from vecenv import arguments
from vecenv.cli import common
from vecenv.cli.bench import (
    charts,
    datasets,
    evaluating,
    features,
    race,
    replay,
    report,
    sb3,
    shapes,
    tuning,
    workloads,
)
from vecenv.cli.bench.hosts import Failed
from vecenv.cli.bench.task import Condition, Inference, Plan, Suite, installed
from vecenv.cli.common import MOST_SECONDS, between
from vecenv.cli.targets import UsageError, mistakes
from vecenv.system.machine import usable_cores

_MOST_PROCESSES = 1024
_PACKAGES = "vecenv numpy gymnasium stable-baselines3 tianshou torchrl torch numba cpprb"
_PACKAGES += " ray ale-py mujoco envpool lerobot"
_CONDITIONS = {
    "plain": Condition(),
    "busy": Condition(busy=1),
    "policy": Condition(policy=True),
    "policy-busy": Condition(policy=True, busy=1),
    "policy1-busy": Condition(policy=True, threads=1, busy=1),
    "policy1": Condition(policy=True, threads=1),
}
_HEADLINE = list(_CONDITIONS)[:5]
_POLICY = "policy policy_ms threads conditions"


class _Choice(NamedTuple):
    suite: Callable[[argparse.Namespace, Plan], Suite]
    help: str = ""
    refuses: str = _POLICY  # flags that would have no effect
    needs: str = ""  # each a module and its extra
    seconds: float = 0.1
    timeout: float = 60.0
    rounds: int = 0  # else it follows from the conditions


_STANDARD = _Choice(workloads.suite, refuses="")
_OF_AN_ENV = _Choice(tuning.suite, refuses="conditions")
_FLAGS = {
    "shapes": _Choice(shapes.suite, "measure envs that wait, native batches and actors", seconds=0.3, rounds=5),
    "evaluate": _Choice(evaluating.suite, "measure evaluation on camera envs", f"{_POLICY} warm_up", rounds=3),
    "replay": _Choice(replay.suite, "measure the replay buffer"),
    "dataset": _Choice(
        datasets.suite, "measure datasets of rendered frames", f"{_POLICY} warm_up", "mujoco:envs av:video", rounds=5
    ),
    "sb3": _Choice(
        sb3.suite,
        "measure training and replay memory under Stable-Baselines3",
        refuses="policy policy_ms conditions",
        needs="stable_baselines3:sb3 mujoco:envs ale_py:envs cv2:envs lz4:compress",
    ),
    "startup": _Choice(
        features.startup, "measure the start-up time and memory of 64 envs", f"{_POLICY} busy warm_up", timeout=600.0
    ),
    "groups": _Choice(
        features.groups, "measure a collector in two groups beside one in lockstep", needs="ale_py:envs", seconds=0.4
    ),
    "actors": _Choice(features.actors, "measure actors that collect with a policy into a buffer", seconds=0.5),
    "teams": _Choice(features.teams, "measure a PettingZoo env beside SuperSuit", needs="mpe2:envs", seconds=0.4),
    "resume": _Choice(features.resume, "measure what resumable=True costs, and the time to load", seconds=0.2),
    "charts": _Choice(
        charts.suite, "draw throughput against size and against step cost", f"{_POLICY} busy only", "matplotlib:plot"
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser, optional=True)
    add = parser.add_argument
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--only", nargs="+", metavar="NAME", help="contenders, by the first word or last words of a name, or 'peers'")

    add = parser.add_argument_group("the loop").add_argument
    add("--policy", action="store_true", help="a torch MLP, with a small CNN for images, acts")
    add("--policy-ms", type=between(0, MOST_SECONDS, float), metavar="MS", help="or this much inference a step")
    add("--threads", type=between(1, _MOST_PROCESSES), metavar="N", help="torch's threads (its default)")
    add("--busy", type=between(0, _MOST_PROCESSES), metavar="N", help="other processes that compute all the while")
    named = f"several loops in one run: {', '.join(_CONDITIONS)}. With no NAME, the first {len(_HEADLINE)}"
    add("--conditions", nargs="*", choices=list(_CONDITIONS), metavar="NAME", help=named)

    add, seconds = parser.add_argument_group("timing").add_argument, between(0.001, MOST_SECONDS, float)
    add("--seconds", type=seconds, help="length of a turn (0.1, or 0.2 with a policy or other load)")
    add("--rounds", type=between(1, 10**6), help="turns for each contender (11, or 7 with a policy or other load)")
    add("--warm-up", type=between(0, MOST_SECONDS, float), metavar="S", help="before the turns (3 turns' time)")
    add("--timeout", type=seconds, metavar="S", help="after which a peer that gives no answer is left out (60)")

    add = parser.add_argument_group("what to measure").add_mutually_exclusive_group().add_argument
    names = list(workloads.WORKLOADS)
    add("--workloads", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    values: dict[str, dict[str, Any]] = {
        "shapes": {"nargs": "*", "metavar": "NAME"},
        "sb3": {"nargs": "*", "choices": list(sb3.TASKS), "metavar": "ID"},
        "actors": {"nargs": "*", "choices": features.ACTORS_WORKLOADS, "metavar": "NAME"},
        "charts": {"metavar": "DIR"},
    }
    for name, choice in _FLAGS.items():
        add(f"--{name}", help=choice.help, **values.get(name, {"action": "store_const", "const": True}))


def run(args: argparse.Namespace) -> int:
    name = next((name for name in _FLAGS if getattr(args, name) is not None), None)
    choice = _FLAGS[name] if name else _OF_AN_ENV if args.env else _STANDARD
    _refuse_idle_flags(args, name, choice)
    try:
        with common.only_results_on_stdout(args.json):
            plan = _plan(args, choice)
            _require(choice, plan, f"vecenv bench --{name}" if name else "a benchmark with a policy")
            setup = _setup(args, plan)
            found, text = _measure(choice.suite(args, plan), plan, args)
    except Failed as error:
        print(f"vecenv bench: error: {error}", file=sys.stderr)
        return 1
    common.say(json.dumps({"setup": setup, **found}) if args.json else text)
    return 0


def _refuse_idle_flags(args: argparse.Namespace, name: str | None, choice: _Choice) -> None:
    def given(names: str) -> str:
        values = {f"--{name.replace('_', '-')}": getattr(args, name) for name in names.split()}
        return " and ".join(flag for flag, value in values.items() if value or value == [])

    if args.env and (name or args.workloads):
        raise UsageError(f"--{name or 'workloads'} has envs of its own, so leave out ENV {args.env!r}")
    if not args.env and (flags := given("kwargs num_envs")):
        raise UsageError(f"{flags} would have no effect here. Give an ENV, or leave it out")
    if flags := given(choice.refuses):
        raise UsageError(f"{flags} would have no effect with {f'--{name}' if name else 'an ENV'}. Leave it out")
    for one, others in [("conditions", "policy policy_ms threads busy"), ("policy", "policy_ms"), ("json", "markdown")]:
        if given(one) and given(others):
            raise UsageError(f"{given(one)} cannot be used with {given(others)}. Leave one out")
    if args.threads and not (name or args.policy or args.policy_ms):
        raise UsageError("--threads would have no effect without a policy. Add --policy, or leave it out")


def _plan(args: argparse.Namespace, choice: _Choice) -> Plan:
    if args.conditions is None:
        layers = Inference().layers_for(args.policy_ms) if args.policy_ms else 0
        conditions = [Condition(args.policy or args.actors is not None, args.threads, args.busy or 0, layers)]
    else:
        conditions = [_CONDITIONS[name] for name in dict.fromkeys(args.conditions or _HEADLINE)]
    # Beside a policy or other load a step takes longer, and a runner needs more of them to adapt.
    loaded = conditions != [Condition()]
    seconds = args.seconds or max(choice.seconds, 0.2 if loaded else 0.0)
    return Plan(
        seconds,
        rounds=args.rounds or choice.rounds or (7 if loaded else 11),
        warm_up=3 * seconds if args.warm_up is None else args.warm_up,
        lead_in=seconds / 5,
        timeout=args.timeout or choice.timeout,
        conditions=tuple(conditions),
        only=tuple(args.only or ()),
        heats=loaded and choice is _STANDARD,
    )


def _require(choice: _Choice, plan: Plan, purpose: str) -> None:
    needs = dict(pair.split(":") for pair in choice.needs.split())
    if any(one.policy or one.threads for one in plan.conditions):
        needs["torch"] = "torch"
    for module, extra in needs.items():
        if not installed(module):  # importing takes seconds, so it is tried only for its error
            with mistakes(ModuleNotFoundError):
                arguments.require(module, extra, purpose)


def _setup(args: argparse.Namespace, plan: Plan) -> dict[str, Any]:
    """The machine and the plan, which are also shown at once."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    setup = {"cores": usable_cores(), "system": f"{platform.system()} {platform.machine()}", "versions": versions}
    setup |= {"seconds": plan.seconds, "rounds": plan.rounds, "warm_up": plan.warm_up}
    setup |= {"policy_ms": args.policy_ms or 0.0, "policy": Inference.library_name() if args.policy_ms else None}
    if not args.json:
        text = "{cores} cores, {system}. Medians of {rounds} turns of {seconds:g} s"
        if args.policy_ms:
            text += ", with {policy_ms:g} ms of {policy} inference a step"
        common.say(f"{text.format(**setup)}.\n{', '.join(map(' '.join, versions.items()))}\n")
    return setup | {"conditions": [condition.name for condition in plan.conditions]}


def _measure(suite: Suite, plan: Plan, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """What to print at the end, for JSON and as text. Plain tables are shown as they come."""
    if not args.env:  # whose suite may have left some out for being slow
        race.require_known([one for each in suite.races.values() for one in each.contenders], plan.only)
    conditions: dict[str, report.Results] = {condition.name: {} for condition in plan.conditions}
    skipped = {}
    for title, each in suite.races.items():
        if not race.chosen(each.contenders, plan.only):
            continue
        try:
            for condition, result in zip(conditions, race.run(title, each, plan), strict=True):
                conditions[condition][title] = result
                if not (args.json or args.markdown):
                    heading = title if plan.conditions == (Condition(),) else f"{title}, {condition}"
                    common.say(f"{report.text(heading, result)}\n")
        except (ImportError, gym.error.DependencyNotInstalled) as error:  # from its env; a contender's is a `Failed`
            skipped[title] = " ".join(str(error).split())
    first = conditions[plan.conditions[0].name]
    extra, conclusion = suite.conclude(first)
    texts = [report.markdown(*each) for each in conditions.items()] if args.markdown else []
    texts += [] if args.env else [report.summary(conditions)]
    texts += [*(f"{title}: skipped. {why}" for title, why in skipped.items()), conclusion]
    found = {"conditions": conditions} if len(conditions) > 1 else {"workloads": first}
    return {**found, "skipped": skipped, **extra}, "\n\n".join(filter(None, texts))
