"""What the tests do differently on Windows. A test of something that only POSIX has is marked `pytest.mark.posix`."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import psutil

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
FORK = None if WINDOWS else "fork"  # for sweeps that start hundreds of workers
SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(600)"] if WINDOWS else ["sleep", "600"]
GUARDS = int(not WINDOWS)  # processes that a runner has beside its workers
# For `os.kill`. On Windows that ends a process at once, with this number as its exit code.
KILL = 9
# What an error says of a worker that got `KILL`, and of one that called `crash`.
KILLED, CRASHED = ("exit code 9", "access violation") if WINDOWS else ("SIGKILL", "SIGSEGV")


def crash():
    if WINDOWS:  # in a thread that starts nowhere, since ctypes would catch the fault in a call of its own
        ctypes.windll.kernel32.CreateThread(None, 0, ctypes.c_void_p(8), None, 0, None)
        time.sleep(60)
    ctypes.string_at(0)


def hang_with_gil():
    for _ in range(2):  # a signal ends the first
        ctypes.PyDLL("kernel32").Sleep(600_000) if WINDOWS else ctypes.PyDLL(None).sleep(600)


def open_files():
    """How many descriptors this process has, or on Windows, handles of files and sockets."""
    from vecenv.buffers.store import readers  # late, since workers import this module

    readers.drop_ended()  # once any test has had frames on disk, a fork's pipe stays until the next fork
    if not WINDOWS:
        return psutil.Process().num_fds()
    return sum(ctypes.windll.kernel32.GetFileType(handle) != 0 for handle in range(4, 1 << 12, 4))


@contextlib.contextmanager
def full_disk(room):
    """No file can grow past so many bytes. POSIX only."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def set_cores(cores):
    psutil.Process().cpu_affinity(list(cores)) if WINDOWS else os.sched_setaffinity(0, cores)


def press_ctrl_c():
    """In the main thread, from any. On POSIX it also ends a system call."""
    signal.raise_signal(signal.SIGINT) if WINDOWS else signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
