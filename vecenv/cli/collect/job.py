"""The work of `vecenv collect`: steps go into a buffer, which is kept as a checkpoint or as a Minari dataset."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from vecenv import arguments
from vecenv.buffers import ReplayBuffer
from vecenv.buffers.checkpoint.containers import is_hdf5
from vecenv.cli.collect.progress import Progress
from vecenv.cli.targets import Target, UsageError, resolve
from vecenv.collection.actors import Actors
from vecenv.collection.collector import Collector
from vecenv.collection.stats import CollectStats
from vecenv.layout import Layout
from vecenv.machine import available_memory, process_tree_memory
from vecenv.runner import VectorEnv
from vecenv.runner.backends import BACKENDS

# With --episodes the number of steps is not known beforehand. Memory is taken only as the buffer fills.
_MOST_STEPS = 10_000_000
_SAVE_EVERY = 300.0  # seconds

Envs = VectorEnv | Actors


@dataclass(frozen=True)
class Job:
    """The command's flags."""

    target: Target
    num_envs: int
    backend: str
    steps: int | None
    episodes: int | None
    policy: str | None
    seed: int | None
    capacity: int | None
    out: Path | None
    minari: str | None
    actors: bool
    resume: bool = False
    save_every: float | None = None


def collect(job: Job) -> dict[str, Any]:
    # The user's module, env or policy may change the working directory, so paths are fixed before any of them runs.
    out = job.out and job.out.absolute()
    if job.minari and os.environ.get("MINARI_DATASETS_PATH"):
        os.environ["MINARI_DATASETS_PATH"] = os.path.abspath(os.environ["MINARI_DATASETS_PATH"])
    factory = job.target.factory()
    policy = resolve("--policy", job.policy) if job.policy else None
    _check_destinations(job, out)
    with job.target.construction_errors():
        envs = (
            _actors(job, factory)
            if job.actors
            else BACKENDS[job.backend]([factory] * job.num_envs, resumable=job.resume)
        )
    with contextlib.closing(envs):
        _check_spaces(job, envs)
        return _collect(job, envs, policy, out)


def _actors(job: Job, factory: Callable[[], Any]) -> Actors:
    name = job.policy  # each actor imports it for itself, so it need not pickle
    make_policy = (lambda actor: resolve("--policy", name)) if name else None
    return Actors(factory, job.num_envs, make_policy, seed=job.seed, backend=job.backend, resumable=job.resume)


def _check_destinations(job: Job, out: Path | None) -> None:
    """Refuse now what could otherwise be refused only after all the collecting."""
    if job.resume and not out:
        raise UsageError("--resume needs --out FILE, which it saves to and goes on from")
    if job.save_every is not None and not job.resume:
        raise UsageError("--save-every would have no effect without --resume. Add that, or leave it out")
    if out and (out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK)):
        raise UsageError(f"--out {str(job.out)!r} must name a file in a folder that exists and can be written to")
    try:
        if job.out and is_hdf5(str(job.out)):
            arguments.require("h5py", "hdf5", "--out with this ending")
        if job.minari:
            from vecenv.integrations.minari import check_new_id

            check_new_id(job.minari)
    except (ImportError, ValueError) as error:
        raise UsageError(str(error)) from error


def _check_spaces(job: Job, envs: Envs) -> None:
    if job.minari:
        from vecenv.integrations.minari import check_spaces

        try:
            check_spaces(envs.single_observation_space, envs.single_action_space, envs.single_reward_space)
        except ValueError as error:
            raise UsageError(f"--minari {job.minari!r} cannot be written: {error}") from error


def _buffer(job: Job, envs: Envs) -> ReplayBuffer:
    spaces = envs.single_observation_space, envs.single_action_space
    step_bytes = sum(Layout(space).nbytes for space in (*spaces, envs.single_reward_space)) + 100
    modest = max(1, min(_MOST_STEPS, int(0.15 * available_memory()) // step_bytes))
    capacity = job.steps + envs.num_envs if job.steps else modest
    if not (job.out or job.minari):
        capacity = min(capacity, modest)  # nothing is kept, so the oldest steps may go
    try:
        return ReplayBuffer(job.capacity or capacity, *spaces, seed=job.seed, reward_space=envs.single_reward_space)
    except MemoryError as error:
        raise UsageError(f"{error} (on the command line: fewer --steps, or --capacity)") from error


def _collect(job: Job, envs: Envs, policy: Callable[..., Any] | None, out: Path | None) -> dict[str, Any]:
    progress = _progress(job, out) if job.resume and out else None
    buffer = progress.buffer(_buffer(job, envs)) if progress else _buffer(job, envs)
    collector = envs if isinstance(envs, Actors) else Collector(envs, policy, seed=job.seed)
    collector.buffer = buffer
    with _signals(job.resume) as caught:
        if progress:
            progress.load(collector)
            stats = progress.collect(collector, envs.num_envs, job.steps, job.episodes, lambda: caught.name)
        else:
            stats = _collect_at_once(job, collector, out, caught)
        memory = process_tree_memory(psutil.Process())
        if len(buffer) < stats.steps - envs.num_envs * bool(caught.name) and (job.out or job.minari):
            print(f"only the newest {len(buffer)} of {stats.steps} steps were kept; see --capacity", file=sys.stderr)
        try:
            dataset = job.minari and _write_dataset(job, buffer, len(stats.episode_returns))
        except UsageError as error:
            if not caught.name:
                raise
            dataset = None  # the run was stopped too early, which is no mistake on the command line
            print(error, file=sys.stderr)
    returns = stats.episode_returns
    return {
        "env": job.target.env,
        "backend": job.backend,
        "num_envs": envs.num_envs,
        "num_workers": envs.num_workers,
        "steps": stats.steps,
        "seconds": stats.seconds,
        "steps_per_second": stats.steps_per_second,
        "episodes": len(returns),
        "mean_return": _finite(returns.mean(axis=0)) if len(returns) else None,
        "episode_returns": [_finite(value) for value in returns],
        "episode_lengths": stats.episode_lengths.tolist(),
        "stored_steps": len(buffer),
        "buffer_bytes": buffer.nbytes,
        "memory_bytes": memory,
        "out": str(job.out) if job.out and len(buffer) else None,
        "minari": dataset,
        "interrupted": caught.name,
    }


def _progress(job: Job, out: Path) -> Progress:
    flags = {"ENV": job.target.env, "--kwargs": job.target.kwargs, "--seed": job.seed, "--actors": job.actors}
    return Progress(out, flags, _SAVE_EVERY if job.save_every is None else job.save_every)


def _collect_at_once(
    job: Job, collector: Collector | Actors, out: Path | None, caught: SimpleNamespace
) -> CollectStats:
    stats, buffer = None, collector.buffer
    try:
        caught.raising = True
        stats = collector.collect(steps=job.steps, episodes=job.episodes, progress=True)
    except KeyboardInterrupt:
        pass
    finally:
        # Also when an env or the policy has failed: the steps so far are good.
        caught.raising = False
        stats = stats or collector.poll()
        if out and len(buffer):  # an earlier file is worth more than an empty one
            buffer.save(out)
            print(f"saved {len(buffer):,} steps to {job.out}", file=sys.stderr)
    return stats


def _write_dataset(job: Job, buffer: ReplayBuffer, episodes: int) -> str:
    from vecenv.integrations.minari import to_dataset

    if not episodes:
        advice = ". Use --episodes" if job.steps else ""
        raise UsageError(f"no episode finished, so {job.minari!r} was not written{advice}")
    plain_id = job.target.env in gym.registry and not job.target.kwargs  # so that Minari can make the env again
    try:
        to_dataset(buffer, str(job.minari), **({"env": job.target.env} if plain_id else {}))
    except ValueError as error:
        raise UsageError(f"--minari {job.minari!r} was not written: {error}") from error
    return str(job.minari)


def _finite(value: Any) -> Any:
    """A number, or lists of them for a vector reward. JSON has no NaN."""
    return np.where(np.isfinite(value), np.asarray(value, object), np.array(None)).tolist()


@contextlib.contextmanager
def _signals(scheduled: bool) -> Iterator[SimpleNamespace]:
    """The first SIGINT or SIGTERM stops the collecting. None of them can then cut the saving short.

    With `scheduled`, so do the other signals by which a scheduler warns a job, where the system has them.
    """
    caught = SimpleNamespace(name=None, raising=False)

    def handle(number: int, frame: Any) -> None:
        caught.name = signal.Signals(number).name
        if caught.raising:
            caught.raising = False
            raise KeyboardInterrupt

    names = {"SIGINT", "SIGTERM", *("SIGUSR1", "SIGUSR2") * scheduled}
    previous = {number: signal.signal(number, handle) for number in signal.Signals if number.name in names}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
