"""How many cores and how much memory this process may use, containers' limits included."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from vecenv import system

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_RECLAIMABLE = ("inactive_file", "active_file", "slab_reclaimable")  # caches, which the kernel drops to make room
MEMORY_VARIABLE = "VECENV_AVAILABLE_MEMORY"  # the user's word, in place of what is measured


def usable_cores() -> int:
    cores = len(system.allowed_cores()) or os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def available_memory() -> int:
    """Bytes that this process can still take before the machine, its cgroup or its address space runs out."""
    if text := os.environ.get(MEMORY_VARIABLE):
        with contextlib.suppress(ValueError):
            if float(text) > 0:
                return int(min(float(text), 2**63))
        raise ValueError(f"{MEMORY_VARIABLE} must be a number of bytes, such as 16e9, or inf, got {text!r}")
    available = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        # Past `memory.high` a process is not killed, but throttled until it all but stands still.
        limits = [int(word) for name in _MEMORY_LIMITS for word in _words(group / name) if word.isdigit()]
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limits and used:
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            reclaimable = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in _RECLAIMABLE)
            available = min(available, min(limits) - int(used[0]) + reclaimable)
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            available = min(available, address_space - process.memory_info().vms)
    return max(available, 0)


def process_tree_memory(root: psutil.Process) -> int:
    """Bytes used by a process and its descendants, with shared pages divided among their users (PSS) on Linux."""
    return sum(process_memory(process) for process in [root, *root.children(recursive=True)])


def process_memory(process: psutil.Process) -> int:
    try:
        usage = process.memory_full_info()
    except psutil.Error:  # it has just ended, or is another user's
        return 0
    return int(getattr(usage, "pss", usage.rss))


def describe_bytes(count: float) -> str:
    """Say "2.15 GB (2150400000 bytes)"."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit} ({int(count)} bytes)"
    return f"{int(count)} bytes"


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders, version 1 and 2, with their ancestors: a limit on any of them binds."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            # A mount of several controllers may name them in another order, or have a link for each.
            orders = map(",".join, itertools.permutations(controllers.split(",")[:3]))
            for mount in {controllers, controllers and controller, *orders}:
                yield from (_CGROUPS / mount / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
