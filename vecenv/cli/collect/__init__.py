"""Step envs into a replay buffer or a dataset. On Ctrl-C or SIGTERM, what was collected is reported and saved.

While it collects for --out, large observations wait in a scratch file beside FILE. Under --resume, FILE is a saved run,
and a signal is answered once each env has taken up to 32 more steps, or under --episodes finished its episode. --minari
is written by the run that finishes.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import signal
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from vecenv.buffers import ReplayBuffer
from vecenv.cli import common
from vecenv.cli.collect.job import Job
from vecenv.cli.collect.policy import Policy
from vecenv.cli.collect.recording import Recording
from vecenv.cli.common import MOST_STEPS, between
from vecenv.cli.targets import UsageError, mistakes, policy_maker
from vecenv.collection.actors import Actors
from vecenv.collection.collector import Collector
from vecenv.evaluation.report import plain
from vecenv.runner.backends import make
from vecenv.system.machine import process_tree_memory


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser)
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--steps", type=between(1, MOST_STEPS), metavar="N", help="collect at least N steps")
    amount.add_argument("--episodes", type=between(1, MOST_STEPS), metavar="N", help="collect exactly N episodes")
    common.add_policy_arguments(parser)
    parser.add_argument("--seed", type=between(0, math.inf), metavar="S", help="seeds the envs and the random policy")
    parser.add_argument("--capacity", type=between(1, MOST_STEPS), metavar="N", help="keep only the newest N steps")
    parser.add_argument("--out", metavar="FILE", type=Path, help="save the buffer, for ReplayBuffer.load")
    parser.add_argument("--dataset", metavar="DIR", type=Path, help="record a Dataset, and go on where it stopped")
    parser.add_argument("--images", choices=["exact", "video"], help="how --dataset stores frames; video is lossy")
    parser.add_argument("--info-keys", nargs="*", metavar="KEY", help="save only these keys of the infos, not all")
    parser.add_argument("--resume", action="store_true", help="go on from --out if it exists, and keep saving to it")
    parser.add_argument("--save-every", type=between(0, common.MOST_SECONDS, float), metavar="S", help="seconds (300)")
    parser.add_argument("--allow-pickle", action="store_true", help="let --resume unpickle, which can run any code")
    parser.add_argument("--minari", metavar="ID", help="write the whole episodes as a Minari dataset, such as mine-v0")


def run(args: argparse.Namespace) -> int:
    with common.only_results_on_stdout(args.json):
        result = _collect(Job(args))
    result["out"] = str(args.out) if args.out and result["stored_steps"] else None
    result["dataset"] = args.dataset and str(args.dataset)
    common.say(json.dumps(result) if args.json else _render(result))
    return 128 + getattr(signal, result["interrupted"]) if result["interrupted"] else 0


def _collect(job: Job) -> dict[str, Any]:
    factory, make_policy = job.target.factory(), policy_maker(job.policy)
    policy = Policy(job, make_policy) if make_policy else None  # under --actors too, so that a mistake is found here
    job.check()
    resumable = job.resume and not job.target.is_batched
    options = {"backend": job.backend, "num_workers": job.num_workers, "resumable": resumable}
    with job.target.construction_errors():
        envs: Any = (
            Actors(factory, job.num_envs, make_policy, seed=job.seed, **options)
            if job.actors
            else make(factory, job.num_envs, **options)
        )
    with contextlib.closing(envs):
        job.check_spaces(envs)
        parts: dict[str, Any] = {"collector": envs if job.actors else Collector(envs, policy, seed=job.seed)}
        if policy and not job.actors:
            parts["policy"] = policy
        recording = Recording(job, envs, parts)
        with contextlib.closing(parts["collector"].buffer) as buffer, recording.catching_signals():
            before = recording.steps
            recording.collect()
            seconds, memory = recording.seconds, process_tree_memory(psutil.Process())
            if job.capacity and buffer.stats().evicted and (job.out or job.minari):
                print(f"only the newest {len(buffer)} of {recording.steps} steps were kept", file=sys.stderr)
            return {
                "env": job.target.env,
                "backend": job.backend,
                "num_envs": envs.num_envs,
                "num_workers": envs.num_workers,
                "steps": recording.steps,
                "seconds": seconds,
                "steps_per_second": (recording.steps - before) / seconds if seconds else 0.0,
                "episodes": len(recording.returns),
                "mean_return": plain(np.mean(recording.returns, axis=0)) if recording.returns else None,
                "episode_returns": plain(recording.returns),
                "episode_lengths": recording.lengths,
                "stored_steps": len(buffer),
                "buffer_bytes": 0 if job.dataset else buffer.nbytes,
                "memory_bytes": memory,
                "minari": _write_dataset(job, buffer, recording) if job.minari else None,
                "interrupted": recording.signal,
            }


def _write_dataset(job: Job, buffer: ReplayBuffer, recording: Recording) -> str | None:
    from vecenv.integrations.minari import to_dataset

    if recording.signal and (job.resume or job.dataset or not recording.lengths):  # a later run needs the id
        print(f"the run was stopped too early, so {job.minari!r} was not written", file=sys.stderr)
        return None
    if not recording.lengths:
        raise UsageError(f"no episode finished, so {job.minari!r} was not written. Use --episodes")
    plain_id = job.target.env in gym.registry and not job.target.kwargs  # so that Minari can make the env again
    with mistakes(ValueError, lead=f"--minari {job.minari!r} was not written: "):
        to_dataset(buffer, str(job.minari), **({"env": job.target.env} if plain_id else {}))
    return str(job.minari)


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
        f"{result['stored_steps']:,} steps; " * (not result["dataset"])
        + f"{result['memory_bytes'] / 1e6:,.0f} MB in use by all processes",
        "stopped": result["interrupted"] and f"by {result['interrupted']}",
        "saved": result["out"] or result["dataset"],
        "minari": result["minari"],
    }
    return "\n".join(f"{name:<8} {text}" for name, text in rows.items() if text)
