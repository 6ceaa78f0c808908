"""Step envs into a replay buffer. On Ctrl-C or SIGTERM, what was collected is reported and saved."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from vecenv import arguments
from vecenv.buffers import ReplayBuffer
from vecenv.buffers.containers import is_hdf5
from vecenv.cli import targets
from vecenv.cli.targets import UsageError, at_least
from vecenv.collection.collector import Collector
from vecenv.layout import Layout
from vecenv.machine import available_memory, process_tree_memory
from vecenv.runner import VectorEnv
from vecenv.runner.backends import BACKENDS

_DEFAULT_ENVS = 8
# With --episodes the number of steps is not known beforehand. Memory is taken only as the buffer fills.
_MOST_STEPS = 10_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    targets.add_env_arguments(parser)
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--steps", type=at_least(1), metavar="N", help="collect at least N steps")
    amount.add_argument("--episodes", type=at_least(1), metavar="N", help="collect exactly N episodes")
    parser.add_argument("--policy", metavar="MODULE:NAME", help="a function from observations to actions; else random")
    parser.add_argument("--seed", type=at_least(0), metavar="S", help="seeds the envs and the random policy")
    parser.add_argument("--backend", choices=list(BACKENDS), default="shmem")
    parser.add_argument("--capacity", type=at_least(1), metavar="N", help="keep only the newest N steps")
    parser.add_argument("--out", metavar="FILE", type=Path, help="save the buffer, for ReplayBuffer.load")
    parser.add_argument("--minari", metavar="ID", help="write the whole episodes as a Minari dataset, such as mine-v0")


def run(args: argparse.Namespace) -> int:
    with targets.only_results_on_stdout(args.json):
        factory = targets.factory_of(args)
        policy = targets.resolve("--policy", args.policy) if args.policy else None
        _check_destinations(args)
        with targets.construction_errors(args):
            envs = BACKENDS[args.backend]([factory] * (args.num_envs or _DEFAULT_ENVS))
        try:
            _check_spaces(args, envs)
            result = _collect(args, envs, policy)
        finally:
            envs.close()
    print(json.dumps(result) if args.json else _render(result))
    return 128 + getattr(signal, result["interrupted"]) if result["interrupted"] else 0


def _check_destinations(args: argparse.Namespace) -> None:
    """Refuse now what could otherwise be refused only after all the collecting."""
    if args.out and (args.out.is_dir() or not args.out.parent.is_dir() or not os.access(args.out.parent, os.W_OK)):
        raise UsageError(f"--out {str(args.out)!r} must name a file in a folder that exists and can be written to")
    try:
        if args.out and is_hdf5(str(args.out)):
            arguments.require("h5py", "hdf5", "--out with this ending")
        if args.minari:
            from vecenv.integrations.minari import check_new_id

            check_new_id(args.minari)
    except (ImportError, ValueError) as error:
        raise UsageError(str(error)) from error


def _check_spaces(args: argparse.Namespace, envs: VectorEnv) -> None:
    if args.minari:
        from vecenv.integrations.minari import check_spaces

        try:
            check_spaces(envs.single_observation_space, envs.single_action_space)
        except ValueError as error:
            raise UsageError(f"--minari {args.minari!r} cannot be written: {error}") from error


def _buffer(args: argparse.Namespace, envs: VectorEnv) -> ReplayBuffer:
    spaces = envs.single_observation_space, envs.single_action_space
    step_bytes = sum(Layout(space).nbytes for space in spaces) + 100
    modest = max(1, min(_MOST_STEPS, int(0.15 * available_memory()) // step_bytes))
    capacity = args.steps + envs.num_envs if args.steps else modest
    if not (args.out or args.minari):
        capacity = min(capacity, modest)  # nothing is kept, so the oldest steps may go
    try:
        return ReplayBuffer(args.capacity or capacity, *spaces, seed=args.seed)
    except MemoryError as error:
        raise UsageError(f"{error} (on the command line: fewer --steps, or --capacity)") from error


def _collect(args: argparse.Namespace, envs: VectorEnv, policy: Callable[..., Any] | None) -> dict[str, Any]:
    buffer = _buffer(args, envs)
    collector = Collector(envs, policy, buffer, seed=args.seed)
    with _signals() as caught:
        started = time.perf_counter()
        try:
            caught.raising = True
            collector.collect(steps=args.steps, episodes=args.episodes, progress=True)
        except KeyboardInterrupt:
            pass
        finally:
            # Also when an env or the policy has failed: the steps so far are good.
            caught.raising = False
            stats = collector._tally.stats(time.perf_counter() - started)
            memory = process_tree_memory(psutil.Process())
            if args.out and len(buffer):  # an earlier file is worth more than an empty one
                buffer.save(args.out)
                print(f"saved {len(buffer):,} steps to {args.out}", file=sys.stderr)
        if len(buffer) < stats.steps - envs.num_envs * bool(caught.name) and (args.out or args.minari):
            print(f"only the newest {len(buffer)} of {stats.steps} steps were kept; see --capacity", file=sys.stderr)
        try:
            dataset = args.minari and _write_dataset(args, buffer, len(stats.episode_returns))
        except UsageError as error:
            if not caught.name:
                raise
            dataset = None  # the run was stopped too early, which is no mistake on the command line
            print(error, file=sys.stderr)
    returns = stats.episode_returns
    return {
        "env": args.env,
        "backend": args.backend,
        "num_envs": envs.num_envs,
        "num_workers": envs.num_workers,
        "steps": stats.steps,
        "seconds": stats.seconds,
        "steps_per_second": stats.steps_per_second,
        "episodes": len(returns),
        "mean_return": _finite(returns.mean()) if len(returns) else None,
        "episode_returns": [_finite(value) for value in returns],
        "episode_lengths": stats.episode_lengths.tolist(),
        "stored_steps": len(buffer),
        "buffer_bytes": buffer.nbytes,
        "memory_bytes": memory,
        "out": str(args.out) if args.out and len(buffer) else None,
        "minari": dataset,
        "interrupted": caught.name,
    }


def _write_dataset(args: argparse.Namespace, buffer: ReplayBuffer, episodes: int) -> str:
    from vecenv.integrations.minari import to_dataset

    if not episodes:
        advice = ". Use --episodes" if args.steps else ""
        raise UsageError(f"no episode finished, so {args.minari!r} was not written{advice}")
    plain_id = args.env in gym.registry and not args.kwargs  # so that Minari can make the env again
    try:
        to_dataset(buffer, args.minari, **({"env": args.env} if plain_id else {}))
    except ValueError as error:
        raise UsageError(f"--minari {args.minari!r} was not written: {error}") from error
    return str(args.minari)


def _finite(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if np.isfinite(value) else None


@contextlib.contextmanager
def _signals() -> Iterator[argparse.Namespace]:
    """The first SIGINT or SIGTERM stops the collecting. None of them can then cut the saving short."""
    caught = argparse.Namespace(name=None, raising=False)

    def handle(number: int, frame: Any) -> None:
        caught.name = signal.Signals(number).name
        if caught.raising:
            caught.raising = False
            raise KeyboardInterrupt

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _render(result: dict[str, Any]) -> str:
    returns = np.array(result["episode_returns"], float)
    rows = {
        "envs": "{num_envs} x {env}, backend {backend}, workers: {num_workers}".format(**result),
        "steps": "{steps:,} in {seconds:.2f} s: {steps_per_second:,.0f} steps per second".format(**result),
        "returns": f"mean {returns.mean():.2f}, min {returns.min():.2f}, max {returns.max():.2f} over "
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
