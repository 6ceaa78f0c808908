"""A buffer's options, checked once, and the size that they come to. Checkpoints, shards and chunks work from them."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.arguments import info_key_set, integer
from vecenv.buffers.batch import Batch
from vecenv.buffers.columns.fields import Fields, covers
from vecenv.buffers.columns.memory import assign_together
from vecenv.buffers.columns.values import warn
from vecenv.buffers.limits.rate import RateLimiter, require_compatible
from vecenv.buffers.sampling.priorities import Prioritized
from vecenv.buffers.store.frames import pool_size
from vecenv.buffers.store.groups import LeafGroup, groups_of
from vecenv.buffers.store.rows import record_dtype
from vecenv.buffers.store.storage import BLOB_OVERHEAD, SMALLEST_COMPRESSED, lz4
from vecenv.data.layout import Layout
from vecenv.system.machine import MEMORY_VARIABLE, available_memory, describe_bytes

Path = str | os.PathLike[str]
OnEvict = Callable[[Batch], object] | None

# The options that say what a row is. The others say where rows are kept, how they are drawn, and when they leave.
_ROW_OPTIONS = ("observation_space", "action_space", "reward_space", "frame_stack", "stack_axis", "info_keys")
_COMPRESSION = 20  # assumed: about what game screens give; camera images give far less
_STEP_OVERHEAD = 160  # bytes for each step that is read: its record, ids, flags and the like
_UNCHECKED_BYTES = 256 << 20
_TREE_BYTES = 19  # a priority, a mass, and a row's share of the nodes above


@dataclass(frozen=True, eq=False)
class Config:
    """`ReplayBuffer`'s arguments, each in one normal form. A buffer that grows starts with room for `capacity` rows."""

    capacity: int
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    sampler: Prioritized | None = None
    frame_stack: Any = None  # becomes {leaf's name: k}
    compress: bool = False
    directory: Any = None  # becomes an absolute path
    info_keys: Any = ()  # becomes "all", or a sorted tuple
    max_uses: int | None = None
    max_staleness: int | None = None
    on_evict: OnEvict = None
    seed: int | np.random.SeedSequence | None = None
    limiter: RateLimiter | None = None
    reward_space: Any = None  # becomes a Box
    stack_axis: Any = None  # becomes {leaf's name: axis}, for the stacked leaves that are not [k, *frame]
    stride: int = 1

    observations: Layout = field(init=False)
    actions: Layout = field(init=False)
    groups: list[LeafGroup] = field(init=False)

    def __post_init__(self) -> None:
        capacity = integer("capacity", self.capacity)
        observations = _layout("observation_space", self.observation_space)
        actions, keys = _layout("action_space", self.action_space), info_key_set(self.info_keys)
        groups = groups_of(observations, self.frame_stack, self.stack_axis)
        stacked = {observations.leaves[group.places[0]].name: group for group in groups if group.stack}
        if self.sampler is not None and not isinstance(self.sampler, Prioritized):
            raise TypeError(f"sampler must be None (uniform) or a vecenv.Prioritized(), got {self.sampler!r}")
        if not isinstance(self.compress, (bool, np.bool_)):
            raise TypeError(f"compress must be True or False, got {self.compress!r}")
        require_unsaved(self.directory, self.on_evict)
        seeded = self.seed is not None and not isinstance(self.seed, np.random.SeedSequence)
        assign_together(
            self,
            capacity=capacity,
            stride=integer("stride", self.stride, 1, 2**62),
            frame_stack={name: group.stack[0] for name, group in stacked.items()},
            stack_axis={name: group.axis for name, group in stacked.items() if group.axis is not None},
            compress=bool(self.compress),
            directory=None if self.directory is None else os.path.abspath(self.directory),
            info_keys="all" if keys is None else tuple(sorted(keys, key=repr)),
            max_uses=None if self.max_uses is None else integer("max_uses", self.max_uses, 1, 2**62),
            max_staleness=None if self.max_staleness is None else integer("max_staleness", self.max_staleness, 0),
            seed=integer("seed", self.seed, 0) if seeded else self.seed,
            observations=observations,
            actions=actions,
            groups=groups,
            reward_space=_reward_space(self.reward_space),
        )
        if self.limiter is not None:
            require_compatible(self.limiter, capacity, self.max_uses)
        if self.compress:
            lz4()

    @property
    def needs_tree(self) -> bool:
        return self.sampler is not None or self.max_uses is not None or self.stride > 1

    @functools.cached_property
    def unchecked_steps(self) -> int:
        """A read of up to so many is not worth measuring the free memory for."""
        return _UNCHECKED_BYTES // (2 * self.observations.nbytes + self.actions.nbytes + _STEP_OVERHEAD)

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return tuple(self.reward_space.shape)

    @property
    def step_bytes(self) -> int:
        """Of the frames that a step in mid-episode adds."""
        return sum(sum(group.frame_bytes(self.observations)) for group in self.groups)

    def arguments(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.init}

    def bare(self, capacity: int = 16) -> Config:
        """For a plain store of the same rows. It holds no callback, so it can go to another process."""
        return Config(capacity, **{name: getattr(self, name) for name in _ROW_OPTIONS})


def require_unsaved(directory: Any, on_evict: Any) -> None:
    """Check the options that no checkpoint holds."""
    if directory is not None and not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"directory must be a path or None, got {directory!r}")
    if on_evict is not None and not callable(on_evict):
        raise TypeError(f"on_evict must be a function that takes a Batch, or None, got {on_evict!r}")


def _reward_space(space: Any) -> spaces.Box:
    if space is None:
        return spaces.Box(-np.inf, np.inf, (), np.float32)
    if not isinstance(space, spaces.Box):
        raise TypeError(f"reward_space must be one env's Box, such as envs.single_reward_space, got {space!r}")
    return space


def _layout(name: str, space: Any) -> Layout:
    if not isinstance(space, spaces.Space):
        raise TypeError(f"{name} must be one env's gymnasium.Space, such as envs.single_{name}, got {space!r}")
    return Layout(space)


def estimate(config: Config, *, compress: bool = False, disk: bool = False) -> tuple[int, int]:
    """Bytes in memory and on disk when full, with long episodes and no infos or extras. Keywords turn options on."""
    row = record_dtype([group.stack for group in config.groups], config.reward_shape).itemsize
    if config.needs_tree:
        row += _TREE_BYTES + 8 * (config.stride > 1)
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
    """So that a replay buffer fails now, and not hours into a run."""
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


def require_readable(config: Config, steps: int, fields: Fields) -> None:
    """Refuse a read that would not fit in memory."""
    if steps <= config.unchecked_steps:
        return
    size = _STEP_OVERHEAD
    for name, layout in (("obs", config.observations), ("next_obs", config.observations), ("action", config.actions)):
        size += sum(leaf.nbytes for leaf in layout.leaves if name in fields and covers(fields[name], leaf.path))
    if steps * size > max(_UNCHECKED_BYTES, available := available_memory()):
        raise MemoryError(
            f"a read of {steps} steps needs about {describe_bytes(min(steps * size, 2**100))}, but "
            f"{describe_bytes(available)} is available; ask for a smaller batch_size, count, length or burn_in, or for "
            "only some fields="
        )
