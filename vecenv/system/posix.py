"""The interface on Linux and macOS."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from typing import Any

# Memory and files


def private_pages(size: int) -> mmap.mmap:
    """Zeroed pages that cost nothing until they are written. Raises `OSError` where there are none."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        # Writing a frame to fresh 4 kB pages costs several times the copy itself. A kernel may decline.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def grow_pages(pages: mmap.mmap, size: int) -> bool:
    """Enlarge `private_pages` with no second copy, and say whether that could be done. They may move."""
    if sys.platform != "linux":
        return False
    try:
        pages.resize(size)
    except (BufferError, OSError):  # a view of them is alive
        return False
    return True


def read_at(fd: int, size: int, offset: int) -> bytes:
    return os.pread(fd, size, offset)


def write_at(fd: int, data: Any, offset: int) -> int:
    """Returns the number of bytes written, which may be fewer than all."""
    return os.pwrite(fd, data, offset)
