"""Worker processes on Windows. `posix/processes.py` says what each function is for.

A worker inherits nothing. It opens its files by name, and its socket is shared with it once it has a process id.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import msvcrt
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

from vecenv.system.windows import kernel
from vecenv.system.windows.files import open_shared, share_file

_STACK_EVENT = "vecenv-stack-{pid}"
_EVENT_MODIFY_STATE, _INFINITE, _ONLY_ONCE = 2, 0xFFFF_FFFF, 8
_FIRST_ERROR_STATUS = 0x8000_0000
_STATUSES = {
    0xC000_0005: "an access violation, a crash in native code",
    0xC000_0006: "an error in reading a mapped file",
    0xC000_0017: "running out of memory",
    0xC000_001D: "an illegal instruction",
    0xC000_0094: "a division by zero in native code",
    0xC000_00FD: "a stack overflow",
    0xC000_0135: "a missing DLL",
    0xC000_013A: "Ctrl-C, or the closing of its console",
    0xC000_0142: "a DLL that failed to start",
    0xC000_0374: "a corrupt heap",
    0xC000_0409: "abort() or a failed check in native code",
    0xE06D_7363: "an uncaught C++ exception",
}


def launch(
    module: str,
    channel: socket.socket,
    files: Sequence[int],
    environment: Mapping[str, str],
    path: Sequence[str],
    folder: str | None,
) -> Any:
    boot = (
        f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import open_ends; from {module} import main; "
        f"main(*open_ends(sys.stdin.buffer.read(), {_names(files)!a}))"
    )
    executable = sys._base_executable
    if os.path.normcase(executable) != os.path.normcase(sys.executable):
        # A venv's python.exe only starts the real one, whose process id we need. This tells that one of the venv.
        environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    process: Any = subprocess.Popen(
        [executable, *subprocess._args_from_interpreter_flags(), "-c", boot, *path],
        stdin=subprocess.PIPE,
        env=environment,
        cwd=folder,
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # which keeps Ctrl-C away
    )
    with contextlib.suppress(OSError), process.stdin:  # if it has died already, its channel tells
        process.stdin.write(channel.share(process.pid))
    return process


def _names(files: Sequence[int]) -> list[str | None]:
    return [share_file(fd) if fd >= 0 else None for fd in files]


def open_ends(channel: bytes, files: Sequence[str | None]) -> list[int]:
    """In a worker: its socket's handle, and its files' descriptors."""
    if not channel:  # the parent has died
        sys.exit(1)
    with socket.fromshare(channel) as end:
        end.set_inheritable(False)
        return [end.detach(), *(-1 if name is None else open_shared(name) for name in files)]


def inheritable(channel: socket.socket, files: Sequence[int]) -> Any:
    return _Ends(channel, files)


class _Ends:
    def __init__(self, channel: socket.socket, files: Sequence[int]) -> None:
        self._channel, self._files = channel, files

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        child: Any = get_spawning_popen()  # which runs already
        return open_ends, (self._channel.share(child.pid), _names(self._files))


def drop_sentinels(process: Any) -> None:
    """Its sentinel is its handle, by which the exit code comes."""


def leave_parent() -> None:
    kernel.set_control_handler(None, True)  # ignore Ctrl-C, as a new process group does


def become_worker(fds: Sequence[int], dump_fd: int) -> None:
    # Ctrl-Break reaches every process on the console. If it ends the parent, that ends the workers.
    for number in (signal.SIGINT, signal.SIGBREAK, signal.SIGABRT):
        signal.signal(number, lambda number, stack: None)
    # A box that reports a crash would keep the worker from ending until someone closes it.
    msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    faulthandler.enable(dump_fd)
    # Windows has no signals between processes, and a Python thread would need the GIL. So on an event, a thread of the
    # system's calls C's `raise(SIGABRT)`. Faulthandler writes the stacks, and passes it to the idle handler above.
    event = kernel.create_event(None, False, False, _STACK_EVENT.format(pid=os.getpid()))
    c_raise = ctypes.CDLL("ucrtbase")["raise"]
    kernel.register_wait(ctypes.byref(ctypes.c_void_p()), event, c_raise, signal.SIGABRT.value, _INFINITE, _ONLY_ONCE)


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(OSError):  # it has ended, or is still starting
        event = kernel.open_event(_EVENT_MODIFY_STATE, False, _STACK_EVENT.format(pid=pid))
        try:
            kernel.set_event(event)
        finally:
            kernel.close_handle(event)


def asked_stack(dump: str) -> str:
    return dump.replace("Fatal Python error: Aborted\n\n", "").partition("\n\nExtension modules:")[0]


def describe_exit(code: int) -> str:
    if code in _STATUSES:
        return f"was ended by {_STATUSES[code]} (exit status 0x{code:08X})"
    return f"exited with exit status 0x{code:08X}" if code >= _FIRST_ERROR_STATUS else f"exited with exit code {code}"


def interrupt(pid: int) -> None:
    """Windows has no signals between processes."""
