"""Memory and files on Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import tempfile
from multiprocessing import heap
from typing import IO, Any

from vecenv.system.features import LINUX

_LIBC = ctypes.CDLL(None, use_errno=True)
# Linux's numbers. A Python that was built against old headers, as conda-forge's is, lacks their names.
_MFD_CLOEXEC, _MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 1, 14, 23


def private_pages(size: int) -> mmap.mmap:
    """Zeroed pages that cost nothing until they are written. Raises `OSError` where there are none."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if LINUX:
        # Writing a frame to fresh 4 kB pages costs several times the copy itself. A kernel may decline.
        with contextlib.suppress(OSError):
            pages.madvise(_MADV_HUGEPAGE)
    return pages


def grow_pages(pages: mmap.mmap, size: int) -> bool:
    """Enlarge `private_pages` with no second copy, and say whether that could be done. They may move."""
    if not LINUX:
        return False
    try:
        pages.resize(size)
    except (BufferError, OSError):  # a view of them is alive
        return False
    return True


def populate(array: Any) -> None:
    """Map a contiguous array's pages for writing in one call, and not by a fault for each. It changes no value.

    Only Linux does so, from 5.14 on.
    """
    if LINUX:
        start = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
        size = array.ctypes.data + array.nbytes - start
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)


def copy_access(old: os.stat_result, fd: int) -> None:
    """Give a new file the mode of the one that it replaces, and its group and owner, as far as that is permitted."""
    with contextlib.suppress(OSError):
        os.fchown(fd, -1, old.st_gid)
        os.fchown(fd, old.st_uid, -1)
    with contextlib.suppress(PermissionError):  # a file system that has no modes
        os.fchmod(fd, old.st_mode & 0o777)


def read_at(fd: int, size: int, offset: int) -> bytes:
    """This and `write_at` are for one thread at a time, and may move the file's offset."""
    return os.pread(fd, size, offset)


def write_at(fd: int, data: Any, offset: int) -> int:
    """Returns the number of bytes written, which may be fewer than all."""
    return os.pwrite(fd, data, offset)


def open_to_read(path: str) -> IO[bytes]:
    """A file that `replace_file` may replace meanwhile."""
    return open(path, "rb")


def replace_file(new: str, old: str) -> None:
    os.replace(new, old)


def anonymous_file() -> int:
    """An empty file that goes away with its last descriptor. On Linux it is memory, whatever the size of /dev/shm."""
    # libc's, since a Python that was built for an older one, as conda-forge's is, lacks os.memfd_create.
    if LINUX and (create := getattr(_LIBC, "memfd_create", None)):
        if (fd := create(b"vecenv", _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return past_stdio(fd)
    with tempfile.TemporaryFile() as file:
        return past_stdio(os.dup(file.fileno()))


def extend_file(fd: int, size: int) -> None:
    """Add zeros, which take no memory until they are written."""
    if size > os.fstat(fd).st_size:
        os.ftruncate(fd, size)


def reserve(fd: int, size: int) -> None:
    """Give a new file its pages now, or raise `OSError`: running out later would be a SIGBUS."""
    if LINUX:
        os.posix_fallocate(fd, 0, size)
        return
    for offset in range(0, size, 1 << 20):
        os.pwrite(fd, bytes(min(1 << 20, size - offset)), offset)


def map_shared(fd: int, size: int) -> Any:
    """The file as a ctypes array, which keeps the mapping alive. `fd` stays the caller's to close.

    This is how `multiprocessing.RawArray` builds its arrays, but on an arena of our own. Its heap serves the whole
    process, keeps descriptors for ever, reserves no pages, and cannot be handed to a worker that is already running.
    """
    arena = heap.Arena(size, fd)  # type: ignore[call-arg]
    return (ctypes.c_ubyte * size).from_buffer(arena.buffer)


def past_stdio(fd: int) -> int:
    """Renumber a descriptor that took the place of a closed stdin, stdout or stderr, which a child would replace."""
    if fd > 2:
        return fd
    try:
        return past_stdio(os.dup(fd))
    finally:
        os.close(fd)
