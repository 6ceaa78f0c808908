"""Memory and files on Windows. `posix/files.py` says what each function is for."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import msvcrt
import os
import secrets
import tempfile
import time
from typing import IO, Any

from vecenv.system.windows import kernel

_READ, _WRITE = 0x8000_0000, 0x4000_0000
_SHARE_ALL = 7  # others may read, write, and delete or rename
_OPEN_EXISTING = 3
# Seconds. Virus scanners, indexers and backup programs open a file for a moment.
_REPLACE_PATIENCE = 3.0
# Of the anonymous files, by descriptor. Windows cannot tell a file's path on some RAM disks.
_paths: dict[int, str] = {}


def private_pages(size: int) -> mmap.mmap:
    """They count against the system's commit limit at once."""
    return mmap.mmap(-1, size)


def grow_pages(pages: mmap.mmap, size: int) -> bool:
    return False


def populate(array: Any) -> None:
    """Pages are mapped as they are touched."""


def copy_access(old: os.stat_result, fd: int) -> None:
    """A new file takes its folder's permissions."""


def read_at(fd: int, size: int, offset: int) -> bytes:
    os.lseek(fd, offset, os.SEEK_SET)
    return os.read(fd, size)


def write_at(fd: int, data: Any, offset: int) -> int:
    os.lseek(fd, offset, os.SEEK_SET)
    return os.write(fd, data)


def open_to_read(path: str) -> IO[bytes]:
    return open(path, "rb", opener=lambda name, _: _open(name, _READ, os.O_RDONLY))


def _open(path: str, access: int, flags: int) -> int:
    """As `os.open`, which would keep others from deleting the file, and refuses one that is deleted on closing."""
    try:
        handle = kernel.create_file(path, access, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno or errno.EINVAL), path) from None
    return int(msvcrt.open_osfhandle(handle, flags | os.O_NOINHERIT))


def replace_file(new: str, old: str) -> None:
    """Where `old` stays in another program's hands, `new` is kept beside it, under a name that the error gives."""
    deadline = time.monotonic() + _REPLACE_PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return os.replace(new, old)
        with contextlib.suppress(PermissionError):
            return _swap(new, old)
        time.sleep(0.05)
    os.rename(new, kept := f"{old}.{secrets.token_hex(4)}.new")
    raise PermissionError(errno.EACCES, f"the file is read-only, or a program has it open. The new one is {kept}")


def _swap(new: str, old: str) -> None:
    """A file that is open by `open_to_read` cannot be replaced, but it can be renamed and deleted."""
    if not os.access(old, os.W_OK):
        raise PermissionError
    os.rename(old, aside := f"{old}.{secrets.token_hex(4)}.old")
    try:
        os.replace(new, old)
    except OSError:
        os.rename(aside, old)
        raise
    with contextlib.suppress(OSError):  # the save has succeeded
        os.unlink(aside)


def anonymous_file() -> int:
    """A temporary file. Windows keeps such a one in memory while it can, and deletes it however its users end."""
    path = os.path.join(tempfile.gettempdir(), f"vecenv-{secrets.token_hex(16)}")
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED)
    _paths[fd] = path
    return fd


def share_file(fd: int) -> str:
    return _paths[fd]


def open_shared(handle: Any) -> int:
    # Appending, since `mmap` rewinds a file, and a worker's stack dumps go after what is mapped.
    return _open(handle, _READ | _WRITE, os.O_APPEND)


def extend_file(fd: int, size: int) -> None:
    """By mapping it, which is allowed while others have it mapped, and takes the room on disk but writes nothing."""
    if size > os.fstat(fd).st_size:
        try:
            mmap.mmap(fd, size).close()
        except OSError as error:
            where = f"shared memory needs {size} bytes in {tempfile.gettempdir()}, the folder that TEMP names"
            raise OSError(error.errno, f"{where}: {error.strerror}") from None


reserve = extend_file


def map_shared(fd: int, size: int) -> Any:
    return (ctypes.c_ubyte * size).from_buffer(mmap.mmap(fd, size))
