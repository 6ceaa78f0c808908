"""Estimating a replay buffer's size before it is made, so that it fails now and not hours into a run."""

from __future__ import annotations

import shutil
from typing import Any

from vecenv.buffers.config import Config
from vecenv.buffers.ring.frames import pool_size
from vecenv.buffers.ring.groups import groups_of
from vecenv.buffers.ring.rows import record_dtype
from vecenv.buffers.ring.storage import BLOB_OVERHEAD, SMALLEST_COMPRESSED
from vecenv.buffers.values import warn
from vecenv.layout import Leaf
from vecenv.machine import MEMORY_VARIABLE, available_memory, describe_bytes

_COMPRESSION = 20  # assumed: about what game screens give; camera images give far less
_TREE_BYTES = 19  # a priority, a mass, and a row's share of the nodes above


def estimate(config: Config, *, stacks: Any = None, compress: bool = False, disk: bool = False) -> tuple[int, int]:
    """Bytes in memory and on disk when full, with long episodes and no infos or extras. Keywords turn options on."""
    groups = config.groups if stacks is None else groups_of(config.observations, *stacks)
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
    stacks = _stacks(config)
    ways: list[tuple[str, dict[str, Any]]] = [
        *((f"{name} (if {reading})", {"stacks": options}) for name, reading, options in stacks),
        (f"compress=True (if frames shrink {_COMPRESSION} times, as game screens do)", {"compress": True}),
        ("directory=... (frames on disk)", {"disk": True}),
        *((f"{name} with compress=True", {"stacks": options, "compress": True}) for name, _, options in stacks),
    ]
    sizes = [(name, estimate(config, **changes)[0]) for name, changes in ways]
    return [f"{name}, about {describe_bytes(size)}" for name, size in sizes if size <= available]


def _stacks(config: Config) -> list[tuple[str, str, Any]]:
    """Each way to read the unstacked images as stacks: as it is written, what it assumes, and its two options.

    A shape cannot say whether 9 channels are 3 colour frames or 9 grey ones, so both are named.
    """
    layout, found = config.observations, dict[str, tuple[str, str, Any]]()
    images = [leaf for leaf in layout.leaves if len(leaf.shape) >= 3 and leaf.name not in config.frame_stack]
    for colour in (True, False):
        guesses = {leaf: guess for leaf in images if (guess := _guess(leaf, colour))}
        depths = config.frame_stack | {leaf.name: depth for leaf, (depth, _, _) in guesses.items()}
        axes = config.stack_axis | {
            leaf.name: axis for leaf, (k, axis, _) in guesses.items() if axis or k != leaf.shape[0]
        }
        if guesses:
            name = f"frame_stack={depths if layout.nested else depths['']}"
            name += f", stack_axis={axes if layout.nested else axes['']}" if axes else ""
            readings = dict.fromkeys(f"axis {axis} is {depth} {kind}" for depth, axis, kind in guesses.values())
            found.setdefault(name, (name, " and ".join(readings), (depths, axes)))
    return list(found.values())


def _guess(leaf: Leaf, colour: bool) -> tuple[int, int, str] | None:
    """A depth, an axis, and the kind of frame."""
    axis = 0 if leaf.shape[0] <= 16 or leaf.shape[0] < leaf.shape[-1] else -1
    size = leaf.shape[axis]
    if colour and size % 3 == 0 and 6 <= size <= 48 and (axis or len(leaf.shape) == 3):
        return size // 3, axis, "RGB frames"
    return (size, axis, "frames") if 2 <= size <= 16 and (axis, size) != (-1, 3) else None
