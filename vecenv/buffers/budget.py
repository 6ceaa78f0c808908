"""Estimating a replay buffer's size before it is made, so that it fails now and not hours into a run."""

from __future__ import annotations

import shutil

from vecenv.buffers.config import Config
from vecenv.buffers.ring.frames import pool_size
from vecenv.buffers.ring.rows import record_dtype
from vecenv.buffers.ring.runs import Kind, Window
from vecenv.buffers.ring.storage import BLOB_OVERHEAD, SMALLEST_COMPRESSED
from vecenv.buffers.values import warn
from vecenv.machine import MEMORY_VARIABLE, available_memory, describe_bytes

_COMPRESSION = 20  # assumed: about what game screens give; camera images give far less
_TREE_BYTES = 19  # a priority, a mass, and a row's share of the nodes above
_READ_OVERHEAD = 160  # bytes for each step that is read: its record, ids, flags and the like
_UNCHECKED_BYTES = 256 << 20


def estimate(config: Config, *, compress: bool = False, disk: bool = False) -> tuple[int, int]:
    """Bytes in memory and on disk when full, with long episodes and no infos or extras. Keywords turn options on."""
    row = record_dtype([group.stack for group in config.groups], config.reward_shape).itemsize
    if config.needs_tree:
        row += _TREE_BYTES
    memory, on_disk = config.capacity * (row + config.actions.nbytes), 0
    for group in config.groups:
        sizes = group.frame_bytes(config.observations)
        frames = pool_size(config.capacity, sum(sizes))
        memory += 8 * frames
        for place, size in zip(group.places, sizes, strict=True):
            packed = (compress or config.compress) and size >= SMALLEST_COMPRESSED
            held = size // _COMPRESSION if packed else size
            if (disk or config.directory is not None) and config.observations.leaves[place].fixed:
                memory, on_disk = memory + 16 * frames, on_disk + held * frames
            else:
                memory += (held + BLOB_OVERHEAD + 8 if packed else held) * frames
    return memory, on_disk


def require_room(config: Config) -> None:
    (memory, disk), available, folder = estimate(config), available_memory(), config.directory
    needs = f"a ReplayBuffer of capacity={config.capacity} needs about"
    size = f"{needs} {describe_bytes(memory)} of memory when full"
    if memory > available:
        ways = [*_ways_to_fit(config, available), f"a capacity below {config.capacity * available // memory}"]
        raise MemoryError(
            f"{size}, but {describe_bytes(available)} is available (if there is more, set the environment variable "
            f"{MEMORY_VARIABLE} to its bytes). What would fit: {'; '.join(ways)}. "
            "If an observation is a stack of frames, frame_stack= stores each frame once"
        )
    if memory > available / 5:
        warn(f"{size}, {memory / available:.0%} of the {describe_bytes(available)} available")
    if folder is not None and disk > (free := shutil.disk_usage(folder).free):
        warn(
            f"{needs} {describe_bytes(disk)} in directory={folder!r} when full, but {describe_bytes(free)} is free; "
            "add will raise OSError when the disk fills"
        )


def _ways_to_fit(config: Config, available: int) -> list[str]:
    sizes = {
        f"compress=True (if frames shrink {_COMPRESSION} times, as game screens do)": estimate(config, compress=True),
        "directory=... (frames on disk)": estimate(config, disk=True),
    }
    return [f"{way}, about {describe_bytes(size)}" for way, (size, _) in sizes.items() if size <= available]


def unchecked_steps(config: Config) -> int:
    """A read of up to this many steps is too small to be worth measuring the free memory for."""
    return _UNCHECKED_BYTES // _read_bytes(config)


def require_readable(config: Config, steps: int, window: Window | None = None) -> None:
    """Refuse a read that no amount of waiting would make possible."""
    if window is not None:
        most = 2 * config.capacity if window.kind is Kind.TIMESTEPS else config.capacity  # each row may end an episode
        if window.burn_in + window.length > most:
            raise ValueError(
                f"length={window.length} and burn_in={window.burn_in} are more than a buffer of capacity="
                f"{config.capacity} can ever hold in a row; ask for a shorter length"
            )
    if steps > unchecked_steps(config) and (size := steps * _read_bytes(config)) > (available := available_memory()):
        raise MemoryError(
            f"a read of {steps} steps needs about {describe_bytes(min(size, 2**100))}, but "
            f"{describe_bytes(available)} is available; ask for a smaller batch_size, count, length or burn_in"
        )


def _read_bytes(config: Config) -> int:
    return 2 * config.observations.nbytes + config.actions.nbytes + _READ_OVERHEAD
