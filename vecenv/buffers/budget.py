"""Estimating a replay buffer's size before it is made, so that it fails now and not hours into a run."""

from __future__ import annotations

import shutil
from typing import Any

from vecenv.buffers.config import Config
from vecenv.buffers.ring.frames import groups_of, pool_size
from vecenv.buffers.ring.rows import record_dtype
from vecenv.buffers.ring.storage import BLOB_OVERHEAD, SMALLEST_COMPRESSED
from vecenv.buffers.values import warn
from vecenv.machine import MEMORY_VARIABLE, available_memory, describe_bytes

_COMPRESSION = 20  # assumed: about what game screens give; camera images give far less
_TREE_BYTES = 19  # a priority, a mass, and a row's share of the nodes above


def estimate(config: Config, *, frame_stack: Any = None, compress: bool = False, disk: bool = False) -> tuple[int, int]:
    """Bytes in memory and on disk when full, with long episodes and no infos or extras. Keywords turn options on."""
    groups = groups_of(config.observations, frame_stack or config.frame_stack)
    row = record_dtype([group.stack for group in groups], config.reward_shape).itemsize
    row += config.needs_tree * _TREE_BYTES
    memory, on_disk = config.capacity * (row + sum(leaf.nbytes for leaf in config.actions.leaves)), 0
    for group in groups:
        sizes = group.frame_bytes(config.observations)
        frames = pool_size(config.capacity, sum(sizes))
        memory += 8 * frames
        for place, size in zip(group.places, sizes, strict=True):
            packed = (compress or config.compress) and size >= SMALLEST_COMPRESSED
            held = size // _COMPRESSION if packed else size
            if (disk or config.directory is not None) and config.observations.leaves[place].fixed:
                memory, on_disk = memory + 16 * frames, on_disk + held * frames
            else:
                memory += (held + packed * (BLOB_OVERHEAD + 8)) * frames
    return memory, on_disk


def require_room(config: Config) -> None:
    (memory, disk), available, folder = estimate(config), available_memory(), config.directory
    needs = f"a ReplayBuffer of capacity={config.capacity} needs about"
    size = f"{needs} {describe_bytes(memory)} of memory when full"
    if memory > available:
        ways = [*_ways_to_fit(config, available), f"a capacity below {config.capacity * available // memory}"]
        raise MemoryError(
            f"{size}, but {describe_bytes(available)} is available (if there is more, set the environment variable "
            f"{MEMORY_VARIABLE} to its bytes). What would fit: {'; '.join(ways)}"
        )
    if memory > available / 5:
        warn(f"{size}, {memory / available:.0%} of the {describe_bytes(available)} available")
    if folder is not None and disk > (free := shutil.disk_usage(folder).free):
        warn(
            f"{needs} {describe_bytes(disk)} in directory={folder!r} when full, but {describe_bytes(free)} is free; "
            "add will raise OSError when the disk fills"
        )


def _ways_to_fit(config: Config, available: int) -> list[str]:
    layout = config.observations
    stacks = {leaf.name: leaf.shape[0] for leaf in layout.leaves if len(leaf.shape) >= 3 and 2 <= leaf.shape[0] <= 16}
    ways: list[tuple[str, dict[str, Any]]] = [
        (f"compress=True (if frames shrink {_COMPRESSION} times, as game screens do)", {"compress": True}),
        ("directory=... (frames on disk)", {"disk": True}),
    ]
    if stacks:
        name = f"frame_stack={stacks if layout.nested else stacks['']}"
        ways.insert(0, (f"{name} (if axis 0 is a stack of frames)", {"frame_stack": stacks}))
        ways.append((f"{name} with compress=True", {"frame_stack": stacks, "compress": True}))
    sizes = [(name, estimate(config, **changes)[0]) for name, changes in ways]
    return [f"{name}, about {describe_bytes(size)}" for name, size in sizes if size <= available]
