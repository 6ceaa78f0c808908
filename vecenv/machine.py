"""How many cores and how much memory this process may use, containers' limits included."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from vecenv import system

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(system.allowed_cores()) or os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def available_memory() -> int:
    """Bytes that this process can still take before the machine, its cgroup or its address space runs out."""
    available = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            reclaimable = int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
            available = min(available, int(limit[0]) - int(used[0]) + reclaimable)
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
            yield from (_CGROUPS / controllers / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
