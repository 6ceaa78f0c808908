"""Memory, sockets, cores and forks on Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os
import select
import socket
import tempfile
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import heap
from typing import IO, Any

import psutil

from vecenv.system.features import LINUX

# Memory and files

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MADV_POPULATE_WRITE = 1, 23


def private_pages(size: int) -> mmap.mmap:
    """Zeroed pages that cost nothing until they are written. Raises `OSError` where there are none."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if LINUX:
        # Writing a frame to fresh 4 kB pages costs several times the copy itself. A kernel may decline.
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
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
        return _past_stdio(fd)
    with tempfile.TemporaryFile() as file:
        return _past_stdio(os.dup(file.fileno()))


def share_file(fd: int) -> Any:
    """A handle that other processes of this machine may be able to open, for as long as `fd` is open here."""
    return f"/proc/{os.getpid()}/fd/{fd}"


def open_shared(handle: Any) -> int:
    """Raises `OSError` where the system has no such handles, or keeps them from this process."""
    if not LINUX:
        raise OSError(errno.ENOTSUP, "this system cannot open another process's file")
    return _past_stdio(os.open(handle, os.O_RDWR))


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


def _past_stdio(fd: int) -> int:
    """Renumber a descriptor that took the place of a closed stdin, stdout or stderr, which a child would replace."""
    if fd > 2:
        return fd
    try:
        return _past_stdio(os.dup(fd))
    finally:
        os.close(fd)


# Waiting


class Poller:
    """Sockets that are waited on together, until one can be read."""

    def __init__(self) -> None:
        self._poller = select.poll()
        self.remove, self.poll = self._poller.unregister, self._poller.poll  # poll(milliseconds) -> [(fd, events)]

    def add(self, fd: int) -> None:
        self._poller.register(fd, select.POLLIN)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    one, other = (socket.socket(fileno=_past_stdio(end.detach())) for end in socket.socketpair())
    return one, other


def wait_for_socket(fd: int, seconds: float | None, *, read: bool = False, write: bool = False) -> None:
    """Until the socket can be read or written, or the time is up."""
    poller = select.poll()
    poller.register(fd, read * select.POLLIN | write * select.POLLOUT)
    poller.poll(None if seconds is None else seconds * 1000)


# Cores

yield_core = os.sched_yield


def allowed_cores() -> list[int]:
    """The cores that this thread may run on, or none where the system does not say."""
    return sorted(os.sched_getaffinity(0)) if LINUX else []


def core_finder() -> Callable[[], int]:
    """A quick function that gives the calling thread's core. It gives 0 where there are no `allowed_cores`."""
    return ctypes.PyDLL(None).sched_getcpu if allowed_cores() else int


def move_to_core(core: int) -> None:
    """Move this thread to the core, and leave it free to be moved again."""
    on_core(core, bool, None)


def on_core(core: int, function: Callable[[Any], Any], argument: Any) -> Any:
    """`function(argument)`, with this thread confined to the core. None, with no call, if it may not run there."""
    if core not in (allowed := os.sched_getaffinity(0)):
        return None
    try:
        os.sched_setaffinity(0, {core})
    except OSError:  # the core has just been taken away
        return None
    try:
        return function(argument)
    finally:
        if os.sched_getaffinity(0) == {core}:  # or else someone has set it meanwhile
            os.sched_setaffinity(0, allowed)


def any_computing(processes: Sequence[psutil.Process]) -> bool:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.status() == psutil.STATUS_RUNNING:
                return True
    return False


# Forks

at_fork = os.register_at_fork
_closed_on_fork: weakref.WeakSet[Any] = weakref.WeakSet()


def close_on_fork(end: Any) -> None:
    """Have forked children close the parent's end of a channel. One that kept it would hide the parent's death."""
    _closed_on_fork.add(end)


def _close_ends() -> None:
    for end in list(_closed_on_fork):
        end.close()


at_fork(after_in_child=_close_ends)
