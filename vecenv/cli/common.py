"""The flags that the commands share, and the care of their standard output."""

from __future__ import annotations

import argparse
import contextlib
import errno
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from vecenv.runner.backends import BACKENDS

# Far past any real run, and far below where a count leaves int64 or a timeout overflows the system's clock.
MOST_STEPS, MOST_ENVS, MOST_SECONDS = 10**15, 10**6, 10**6
_READER_GONE = 141  # the status that a shell gives a command which SIGPIPE has ended


def add_env_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    forms = "a Gymnasium id, module:factory, file.py or file.py:factory; or batched:ID for a native batch"
    parser.add_argument("env", metavar="ENV", nargs="?" if optional else None, help=forms)
    parser.add_argument("--kwargs", metavar="JSON", help="arguments for the env, such as '{\"g\": 3.7}'")
    parser.add_argument("--num-envs", type=between(1, MOST_ENVS), metavar="N", help="how many envs to run")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--policy", metavar="MODULE:NAME", help="or FILE.py:NAME, a function that acts; else random")
    add("--backend", choices=list(BACKENDS), default="shmem")
    add("--num-workers", type=between(1, MOST_ENVS), metavar="N", help="over which the envs are split (by the cores)")
    add("--actors", action="store_true", help="run the policy in every worker, beside its envs")


def between(minimum: float, maximum: float, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if minimum <= (value := kind(text)) <= maximum:
                return value
        bounds = f"of at least {minimum}" + f" and at most {maximum:,}" * (maximum < math.inf)
        raise argparse.ArgumentTypeError(
            f"must be {'an integer' if kind is int else 'a number'} {bounds}, got {text!r}"
        )

    return parse


@contextlib.contextmanager
def only_results_on_stdout(enabled: bool) -> Iterator[None]:
    """For --json: send what envs and their workers print to stderr meanwhile."""
    if not enabled:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """Exit quietly if the reader of stdout has left, as `head` does. No env may run within: its pipes are its own."""
    try:
        try:
            yield
        finally:
            print(end="", flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is Windows's word for it
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would complain of its last flush
        raise SystemExit(_READER_GONE) from None


def say(text: object) -> None:
    with printing():
        print(text)
