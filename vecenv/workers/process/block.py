"""Shared memory with no name: a ctypes array on a `multiprocessing` arena, as `RawArray` builds them.

`RawArray` itself takes its arenas from one heap for the whole process. That heap keeps their descriptors for ever,
does not reserve their pages, and cannot be handed to a worker that is already running. So each block has its own.
"""

from __future__ import annotations

import ctypes
import os
import tempfile
from multiprocessing import heap
from typing import Any

from vecenv.machine import available_memory, describe_bytes


def anonymous_file() -> int:
    """An empty file that goes away with its last descriptor. On Linux it is memory, whatever the size of /dev/shm."""
    if hasattr(os, "memfd_create"):
        return past_stdio(os.memfd_create("vecenv"))
    with tempfile.TemporaryFile() as file:
        return past_stdio(os.dup(file.fileno()))


def past_stdio(fd: int) -> int:
    """Renumber a descriptor that took the place of a closed stdin, stdout or stderr, which a child would replace."""
    if fd > 2:
        return fd
    try:
        return past_stdio(os.dup(fd))
    finally:
        os.close(fd)


def reserve(fd: int, size: int) -> None:
    """Give the file its pages now: running out later would be a SIGBUS."""
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(fd, 0, size)
        else:
            for offset in range(0, size, 1 << 20):
                os.pwrite(fd, bytes(min(1 << 20, size - offset)), offset)
    except OSError as error:
        raise MemoryError(
            f"the envs need {describe_bytes(size)} of shared memory, which could not be reserved ({error}); "
            f"{describe_bytes(available_memory())} of memory is available. Use fewer envs, or backend='subproc'"
        ) from error


def map_block(fd: int, size: int) -> Any:
    """The file as a ctypes array, which keeps the mapping alive. `fd` stays the caller's to close."""
    arena = heap.Arena(size, fd)  # type: ignore[call-arg]
    return (ctypes.c_ubyte * size).from_buffer(arena.buffer)
