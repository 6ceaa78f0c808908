"""The buffer that `vecenv collect` fills. What is to be saved is never dropped, unless --capacity asks for that."""

from __future__ import annotations

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from vecenv.buffers import ReplayBuffer
from vecenv.buffers.base import Buffer
from vecenv.buffers.checkpoint import state as checkpoint
from vecenv.buffers.config import Config, require_room
from vecenv.buffers.core import ReplayCore
from vecenv.buffers.dataset import Dataset
from vecenv.cli.collect.job import Job
from vecenv.cli.targets import UsageError, mistakes
from vecenv.data.layout import Layout
from vecenv.system.machine import available_memory
from vecenv.system.replacing import replacing

_MEMORY_SHARE = 0.15  # of what is available, for observations; more than that wait in scratch files
_SMALLEST_ON_DISK = 1000  # bytes of an observation; a smaller one saves little beside the rest of its row
_ROW_BYTES = 100  # about, beside the observation, action and reward
_MOST_UNSAVED = 10_000_000  # steps


class _Growing(ReplayBuffer):
    """Its capacity is only the room that it starts with. It is filled and saved, and never drawn from."""

    def __init__(self, capacity: int, **options: Any) -> None:
        require_room(config := Config(capacity, **options))
        Buffer.__init__(self, ReplayCore(config, grows=True))


def _spaces(envs: Any) -> dict[str, Any]:
    return {f"{name}_space": getattr(envs, f"single_{name}_space") for name in ("observation", "action", "reward")}


def _options(job: Job, envs: Any) -> dict[str, Any]:
    return _spaces(envs) | {"seed": job.seed, "info_keys": "all" if job.info_keys is None else job.info_keys}


def dataset(job: Job, envs: Any) -> Dataset:
    """Its folder also keeps the flags that say whose episodes these are."""
    path, flags = job.dataset / "collect.json", {name: job.settings()[name] for name in ("ENV", "--policy")}
    flags["--kwargs"] = repr(sorted(job.target.env_kwargs().items()))
    with mistakes(OSError, ValueError, ImportError, lead=f"--dataset {str(job.dataset)!r} cannot be recorded into: "):
        if path.exists() and (saved := json.loads(path.read_text())) != flags:
            raise ValueError(f"it was collected with {saved}, and this run has {flags}; name another folder")
        options: Any = _options(job, envs) | {"images": job.images or "exact", "allow_pickle": job.allow_pickle}
        with contextlib.suppress(FileNotFoundError):  # a flag that is left out is as the folder has it
            earlier = Dataset(job.dataset, allow_pickle=job.allow_pickle)
            options["images"] = job.images or earlier.images
            options["info_keys"] = earlier.info_keys if job.info_keys is None else job.info_keys
        found = Dataset.create(job.dataset, exist_ok=True, **options)
        with replacing(str(path)) as file:
            file.write(json.dumps(flags).encode())
    return found


def new_buffer(job: Job, envs: Any) -> ReplayBuffer:
    if job.out or job.minari:
        return _buffer(job, _options(job, envs))
    spaces = _spaces(envs)
    step_bytes = sum(Layout(space).nbytes for space in spaces.values()) + _ROW_BYTES
    modest = max(1, min(_MOST_UNSAVED, int(_MEMORY_SHARE * available_memory()) // step_bytes))
    wanted = job.steps + job.num_envs if job.steps else modest
    return _made(ReplayBuffer, job.capacity or min(wanted, modest), spaces)


def saved_buffer(job: Job, path: Path) -> ReplayBuffer:
    with checkpoint.from_file(str(path), job.allow_pickle) as saved:
        options, rows = saved.arguments(), saved.least_capacity()
    del options["capacity"]
    buffer = _buffer(job, options, rows)  # outside the block, where a refusal would count as damage to the file
    with checkpoint.from_file(str(path), job.allow_pickle) as saved:
        saved.restore(buffer.core)
    return buffer


def _buffer(job: Job, options: dict[str, Any], rows: int = 0) -> ReplayBuffer:
    steps = job.capacity or (job.steps and job.steps + job.num_envs)  # under --episodes, nobody knows how many
    obs_bytes = Layout(options["observation_space"]).nbytes
    if obs_bytes >= _SMALLEST_ON_DISK and (not steps or steps * obs_bytes > _MEMORY_SHARE * available_memory()):
        options = options | {"directory": job.out.parent if job.out else tempfile.gettempdir()}
    return _made(ReplayBuffer if job.capacity else _Growing, max(steps or job.num_envs, rows), options)


def _made(kind: type[ReplayBuffer], capacity: int, options: dict[str, Any]) -> ReplayBuffer:
    try:
        return kind(capacity, **options)
    except MemoryError as error:
        raise UsageError(f"{error} (on the command line: fewer --steps, or --capacity)") from error
