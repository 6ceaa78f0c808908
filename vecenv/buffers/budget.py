"""Estimating a replay buffer's size before it is made, so that it fails now and not hours into a run."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from vecenv.buffers.frames import Group, groups_of, pool_size
from vecenv.buffers.intake import Intake
from vecenv.buffers.rows import record_dtype
from vecenv.buffers.storage import BLOB_OVERHEAD, SMALLEST_COMPRESSED
from vecenv.buffers.values import warn
from vecenv.machine import available_memory, describe_bytes

_COMPRESSION = 20  # assumed: about what game screens give; camera images give far less
_TREE_BYTES = 19  # a priority, a mass, and a row's share of the nodes above


def estimate(
    capacity: int, intake: Intake, groups: Sequence[Group], tree: bool, compress: bool, on_disk: bool
) -> tuple[int, int]:
    """Bytes in memory and on disk when full, with long episodes and no infos or extras."""
    row = record_dtype([group.stack for group in groups]).itemsize + tree * _TREE_BYTES
    memory, disk = capacity * (row + sum(leaf.nbytes for leaf in intake.actions.leaves)), 0
    for group in groups:
        leaves = [intake.observations.leaves[place] for place in group.places]
        sizes = group.frame_bytes(intake.observations)
        frames = pool_size(capacity, sum(sizes))
        memory += 8 * frames
        for leaf, size in zip(leaves, sizes, strict=True):
            packed = compress and size >= SMALLEST_COMPRESSED
            held = size // _COMPRESSION if packed else size
            if on_disk and leaf.fixed:
                memory, disk = memory + 16 * frames, disk + held * frames
            else:
                memory += (held + packed * (BLOB_OVERHEAD + 8)) * frames
    return memory, disk


def require_room(
    capacity: int, intake: Intake, groups: Sequence[Group], tree: bool, compress: bool, folder: str | None
) -> None:
    memory, disk = estimate(capacity, intake, groups, tree, compress, folder is not None)
    available = available_memory()
    size = f"a ReplayBuffer of capacity={capacity} needs about {describe_bytes(memory)} of memory when full"
    if memory > available:
        ways = _ways_to_fit(capacity, intake, groups, tree, compress, folder is not None, available)
        ways.append(f"a capacity below {capacity * available // memory}")
        raise MemoryError(f"{size}, but {describe_bytes(available)} is available. What would fit: {'; '.join(ways)}")
    if memory > available / 5:
        warn(f"{size}, {memory / available:.0%} of the {describe_bytes(available)} available")
    if folder is not None and disk > (free := shutil.disk_usage(folder).free):
        warn(
            f"a ReplayBuffer of capacity={capacity} needs about {describe_bytes(disk)} in directory={folder!r} when "
            f"full, but {describe_bytes(free)} is free; add will raise OSError when the disk fills"
        )


def _ways_to_fit(
    capacity: int, intake: Intake, groups: Sequence[Group], tree: bool, compress: bool, on_disk: bool, available: int
) -> list[str]:
    layout = intake.observations
    stacks = {leaf.name: leaf.shape[0] for leaf in layout.leaves if len(leaf.shape) >= 3 and 2 <= leaf.shape[0] <= 16}
    options = [
        (f"compress=True (if frames shrink {_COMPRESSION} times, as game screens do)", groups, True, on_disk),
        ("directory=... (frames on disk)", groups, compress, True),
    ]
    if stacks:
        name = f"frame_stack={stacks if layout.nested else stacks['']}"
        stacked = groups_of(layout, stacks)
        options.insert(0, (f"{name} (if axis 0 is a stack of frames)", stacked, compress, on_disk))
        options.append((f"{name} with compress=True", stacked, True, on_disk))
    sizes = [(name, estimate(capacity, intake, each, tree, packed, disk)[0]) for name, each, packed, disk in options]
    return [f"{name}, about {describe_bytes(size)}" for name, size in sizes if size <= available]
