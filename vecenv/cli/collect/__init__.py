"""Step envs into a replay buffer. On Ctrl-C or SIGTERM, what was collected is reported and saved."""

from __future__ import annotations

import argparse
import json
import math
import signal
from pathlib import Path
from typing import Any

import numpy as np

from vecenv.cli import common
from vecenv.cli.collect import job
from vecenv.cli.common import MOST_STEPS, between
from vecenv.cli.targets import Target
from vecenv.runner.backends import BACKENDS

_DEFAULT_ENVS = 8
_JOB_FLAGS = (
    "backend",
    "steps",
    "episodes",
    "policy",
    "seed",
    "capacity",
    "out",
    "minari",
    "actors",
    "resume",
    "save_every",
)


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser)
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--steps", type=between(1, MOST_STEPS), metavar="N", help="collect at least N steps")
    amount.add_argument("--episodes", type=between(1, MOST_STEPS), metavar="N", help="collect exactly N episodes")
    parser.add_argument("--policy", metavar="MODULE:NAME", help="a function from observations to actions; else random")
    parser.add_argument("--seed", type=between(0, math.inf), metavar="S", help="seeds the envs and the random policy")
    parser.add_argument("--backend", choices=list(BACKENDS), default="shmem")
    parser.add_argument("--actors", action="store_true", help="run the policy in every worker, beside its envs")
    parser.add_argument("--capacity", type=between(1, MOST_STEPS), metavar="N", help="keep only the newest N steps")
    parser.add_argument("--out", metavar="FILE", type=Path, help="save the buffer, for ReplayBuffer.load")
    parser.add_argument("--resume", action="store_true", help="go on from --out if it exists, and keep saving to it")
    parser.add_argument("--save-every", type=between(0, common.MOST_SECONDS, float), metavar="S", help="seconds (300)")
    parser.add_argument("--minari", metavar="ID", help="write the whole episodes as a Minari dataset, such as mine-v0")


def run(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in _JOB_FLAGS}
    with common.only_results_on_stdout(args.json):
        result = job.collect(job.Job(Target(args.env, args.kwargs), args.num_envs or _DEFAULT_ENVS, **given))
    print(json.dumps(result) if args.json else _render(result))
    return 128 + getattr(signal, result["interrupted"]) if result["interrupted"] else 0


def _shown(value: Any) -> str:
    """A number, or the values of a vector reward."""
    return f"[{', '.join(map(_shown, value))}]" if np.ndim(value) else f"{value:.2f}"


def _render(result: dict[str, Any]) -> str:
    returns = np.array(result["episode_returns"], float)
    rows = {
        "envs": "{num_envs} x {env}, backend {backend}, workers: {num_workers}".format(**result),
        "steps": "{steps:,} in {seconds:.2f} s: {steps_per_second:,.0f} steps per second".format(**result),
        "returns": f"mean {_shown(returns.mean(0))}, min {_shown(returns.min(0))}, max {_shown(returns.max(0))} over "
        f"{len(returns):,} episodes of {np.mean(result['episode_lengths']):.1f} steps"
        if len(returns)
        else "no episode finished",
        "memory": f"{result['buffer_bytes'] / 1e6:,.1f} MB reserved for a buffer that holds "
        f"{result['stored_steps']:,} steps; {result['memory_bytes'] / 1e6:,.0f} MB in use by all processes",
        "stopped": result["interrupted"] and f"by {result['interrupted']}",
        "saved": result["out"],
        "minari": result["minari"],
    }
    return "\n".join(f"{name:<8} {text}" for name, text in rows.items() if text)
