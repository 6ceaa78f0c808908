"""The interface on Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import mmap
import os
import platform
import select
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing import heap, reduction
from typing import Any

import psutil

from vecenv.system import reaper

# Mailboxes need memory barriers, which Python lacks. x86 keeps stores in order, and there a lock is a full fence.
ORDERED_STORES = platform.machine() in ("x86_64", "AMD64")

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


def copy_access(old: os.stat_result, fd: int) -> None:
    """Give a new file the mode of the one that it replaces, and its group and owner, as far as that is permitted."""
    with contextlib.suppress(OSError):
        os.fchown(fd, -1, old.st_gid)
        os.fchown(fd, old.st_uid, -1)
    with contextlib.suppress(PermissionError):  # a file system that has no modes
        os.fchmod(fd, old.st_mode & 0o777)


def read_at(fd: int, size: int, offset: int) -> bytes:
    return os.pread(fd, size, offset)


def write_at(fd: int, data: Any, offset: int) -> int:
    """Returns the number of bytes written, which may be fewer than all."""
    return os.pwrite(fd, data, offset)


def anonymous_file() -> int:
    """An empty file that goes away with its last descriptor. On Linux it is memory, whatever the size of /dev/shm."""
    if hasattr(os, "memfd_create"):
        return _past_stdio(os.memfd_create("vecenv"))
    with tempfile.TemporaryFile() as file:
        return _past_stdio(os.dup(file.fileno()))


def reserve(fd: int, size: int) -> None:
    """Give a new file its pages now, or raise `OSError`: running out later would be a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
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
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def core_finder() -> Callable[[], int]:
    """A quick function that gives the calling thread's core. Only where there are `allowed_cores`."""
    return ctypes.PyDLL(None).sched_getcpu


def move_to_core(core: int) -> None:
    """Move this thread to the core, and leave it free to be moved again."""
    if core in (allowed := os.sched_getaffinity(0)):
        with contextlib.suppress(OSError):  # the core has just been taken away
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)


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


# Worker processes

# Simulators and X servers use SIGUSR1 and SIGUSR2 themselves.
_DUMP_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
_HINTS = {
    signal.SIGSEGV: ", a crash in native code",
    signal.SIGKILL: ", often the kernel's answer to running out of memory (see dmesg)",
}


def launch(module: str, fds: Sequence[int], environment: Mapping[str, str], path: Sequence[str]) -> Any:
    """A fresh interpreter that imports from `path` and runs `module.main(*fds)`. A descriptor of -1 stays so."""
    # A process group of its own keeps Ctrl-C away and gathers the envs' children. A session would too, but Linux
    # schedules sessions as separate groups, between which a yield does nothing.
    boot = f"import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[1:]; from {module} import main; main(*{[*fds]})"
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return subprocess.Popen(
        [sys.executable, *flags, "-c", boot, *path],
        stdin=subprocess.DEVNULL,
        pass_fds=[fd for fd in fds if fd >= 0],
        env={**os.environ, **environment},
    )


def inheritable(fd: int) -> int:
    """The descriptor, fit to stand among a `multiprocessing.Process`'s arguments."""
    return _Inherited(fd) if fd >= 0 else fd


class _Inherited(int):
    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(int(self)),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())


def leave_parent() -> None:
    """In a `multiprocessing` child: become like one from `launch`, with none of the parent's signal handling."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)


def become_worker(fds: Iterable[int], dump_fd: int) -> None:
    """Keep these descriptors from the envs' children, and write stacks to `dump_fd` on a crash or when asked."""
    # Ctrl-C is the parent's to handle. A handler, since envs' own children would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda number, stack: None)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # this is a background process group, and envs may print
    for fd in fds:
        if fd >= 0:
            os.set_inheritable(fd, False)
    faulthandler.enable(dump_fd)
    faulthandler.register(_DUMP_SIGNAL, dump_fd)


def ask_for_stack(pid: int) -> None:
    """Have a worker write its stack. Its signal handler does that without the GIL."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _DUMP_SIGNAL)


def describe_exit(code: int) -> str:
    """How a process ended, to follow its name."""
    if code >= 0:
        return f"exited with exit code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}{_HINTS.get(-code, '')}"  # type: ignore[call-overload]


class Guard:
    """Ends workers with all that they started: when asked, or from a process of its own if this one dies."""

    def __init__(self, path: Sequence[str]) -> None:
        self._watched: dict[int, tuple[psutil.Process, str]] = {}
        command = [sys.executable, "-I", "-S", reaper.__file__, str(os.getpid()), *path]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )
        close_on_fork(self._process.stdin)

    def watch(self, pid: int, tag: str) -> None:
        """`tag` names a variable in the worker's environment, by which its offspring are known."""
        self._watched[pid] = (psutil.Process(pid), tag)
        self._tell(f"+{pid} {tag}")

    def end(self, pids: Iterable[int]) -> None:
        """End these workers now. One that was ended before is passed over."""
        workers = {pid: self._watched[pid] for pid in pids if pid in self._watched}
        # The pid of a worker that has been reaped may be another process's by now. Its tag is then all that is matched.
        reused = {pid for pid, (process, _) in workers.items() if not process.is_running() and psutil.pid_exists(pid)}
        reaper.sweep({-pid if pid in reused else pid: tag for pid, (_, tag) in workers.items()})
        for pid, (_, tag) in workers.items():
            del self._watched[pid]
            self._tell(f"-{pid} {tag}")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()

    def _tell(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # someone killed the guard; the runner works without it
            self._process.stdin.write(f"{line}\n".encode())
