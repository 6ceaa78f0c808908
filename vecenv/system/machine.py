"""How many cores and how much memory this process may use, containers' limits included."""

from __future__ import annotations

import contextlib
import os

import psutil

from vecenv import system

MEMORY_VARIABLE = "VECENV_AVAILABLE_MEMORY"  # the user's word, in place of what is measured


def usable_cores() -> int:
    return max(min([len(system.allowed_cores()) or os.cpu_count() or 1, *system.core_quotas()]), 1)


def available_memory() -> int:
    """Bytes that this process can still take before the machine, its cgroup or its address space runs out."""
    if text := os.environ.get(MEMORY_VARIABLE):
        with contextlib.suppress(ValueError):
            if float(text) > 0:
                return int(min(float(text), 2**63))
        raise ValueError(f"{MEMORY_VARIABLE} must be a number of bytes, such as 16e9, or inf, got {text!r}")
    return max(min([int(psutil.virtual_memory().available), *system.memory_quotas()]), 0)


def process_tree_memory(root: psutil.Process) -> int:
    """Bytes used by a process and its descendants, with shared pages divided among their users (PSS) on Linux."""
    return sum(system.process_memory(process) for process in [root, *root.children(recursive=True)])


def describe_bytes(count: float) -> str:
    """Say "2.15 GB (2150400000 bytes)"."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit} ({int(count)} bytes)"
    return f"{int(count)} bytes"
