"""Linux's limits on a process's cores and memory, a container's among them. Other systems report none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

from vecenv.system.features import LINUX

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
_RECLAIMABLE = ("inactive_file", "active_file", "slab_reclaimable")  # caches, which the kernel drops to make room


def core_quotas() -> Iterator[int]:
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            yield math.ceil(int(quota[0]) / int(quota[1]))


def memory_quotas() -> Iterator[int]:
    """The bytes that are left under each limit."""
    for group in _groups("memory"):
        # Past `memory.high` a process is not killed, but throttled until it all but stands still.
        limits = [int(word) for name in _MEMORY_LIMITS for word in _words(group / name) if word.isdigit()]
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limits and used:
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            reclaimable = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in _RECLAIMABLE)
            yield min(limits) - int(used[0]) + reclaimable
    if LINUX:
        import resource  # which Windows lacks

        address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
        if address_space != resource.RLIM_INFINITY:
            yield address_space - psutil.Process().memory_info().vms


def process_memory(process: psutil.Process) -> int:
    """Resident bytes. Linux divides shared pages among their users (PSS)."""
    try:
        return int(process.memory_full_info().pss if LINUX else process.memory_info().rss)
    except psutil.Error:  # it has just ended, or is another user's
        return 0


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
