"""The `vecenv` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import textwrap
from collections.abc import Sequence

import vecenv
from vecenv.cli import common
from vecenv.cli.targets import UsageError

# Each is a module with `configure(parser)` and `run(args) -> exit status`.
_COMMANDS = {
    "collect": "step envs into a replay buffer",
    "evaluate": "play an episode for each seed or job, and report the success rate and the returns",
    "show": "describe a dataset or a checkpoint, plot its returns, or film an episode",
    "bench": "measure the runners beside their peers, or find the fastest settings for an env",
    "check": "find what will go wrong with an env before a long run does",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vecenv", description=vecenv.__doc__)
    parser.add_argument("--version", action="version", version=f"vecenv {vecenv.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"vecenv.cli.{name}")
        paragraphs = (module.__doc__ or "").split("\n\n")
        text = "\n\n".join(textwrap.fill(one, 78, break_on_hyphens=False) for one in paragraphs)
        command = commands.add_parser(
            name, help=summary, description=text, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    with common.printing():  # for --help
        args = parser.parse_args(argv)
    sys.path.insert(0, os.getcwd())  # so that module:factory finds the user's own files, as `python -m` would
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell must not cost the results
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(args.run(args))
    except UsageError as error:
        print(f"vecenv {args.command}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
