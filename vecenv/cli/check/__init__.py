"""Find what will go wrong with an env before a long run does. Exits with status 1 on a fault.

The env runs only in worker processes, so one that hangs or crashes is reported like any other.

On a slow env, checks that would take the run past about 45 seconds are left out and named, unless --steps is given. A
native batch is checked as one env of it. --num-envs is how many envs share a process in the shared-state check.

The JSON has "env", "ok", "complete", "resumable" (null where a fault hides it), "steps", "episodes", "notes", and
"findings", each with "check", "severity", "problem" and "advice".
"""

from __future__ import annotations

import argparse
import json
import textwrap
from typing import Any

from vecenv.cli import common
from vecenv.cli.check import trial
from vecenv.cli.common import MOST_SECONDS, MOST_STEPS, between
from vecenv.cli.targets import Target


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser)
    parser.add_argument(
        "--steps",
        type=between(1, MOST_STEPS),
        metavar="N",
        help=f"random steps to examine (default: at least {trial.STEPS}, or {trial.SECONDS:g} s)",
    )
    parser.add_argument(
        "--timeout",
        type=between(0.1, MOST_SECONDS, float),
        default=15.0,
        metavar="S",
        help="seconds after which making, resetting or stepping the env counts as a hang (default: %(default)g)",
    )
    parser.add_argument("--strict", action="store_true", help="exit with status 1 on a warning too")


def run(args: argparse.Namespace) -> int:
    with common.only_results_on_stdout(args.json):
        result = trial.run(Target(args.env, args.kwargs), args.num_envs, args.steps, args.timeout, args.strict)
    common.say(json.dumps(result) if args.json else _render(result))
    return 0 if result["ok"] else 1


def _render(result: dict[str, Any]) -> str:
    lines = []
    for finding in result["findings"]:
        first, _, rest = finding["problem"].partition("\n")
        lines.append(f"{finding['severity'].upper()} [{finding['check']}] {first}")
        lines += [textwrap.indent(rest.strip("\n"), "    ")] * bool(rest)
        lines += [f"  What to do: {finding['advice']}.", ""]
    lines += [f"NOTE {note}\n" for note in result["notes"]]
    severities = [finding["severity"] for finding in result["findings"]]
    found = " and ".join(_counted(severities.count(kind), kind) for kind in ("fault", "warning"))
    verdict = "ok" if result["ok"] else "failed"
    played = f"{_counted(result['steps'], 'step')}, {_counted(result['episodes'], 'episode')}"
    if result["resumable"] is not None:
        lines.append(f"With resumable=True it {'can' if result['resumable'] else 'cannot'} be resumed exactly.")
    lines.append(f"{result['env']}: {verdict}, with {found} ({played})")
    if not result["complete"]:
        lines.append("The remaining checks need an env that runs.")
    return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
