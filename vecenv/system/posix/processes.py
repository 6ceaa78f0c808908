"""Worker processes on Linux and macOS: how they are started, and what they do first."""

# ruff: noqa: SLF001
from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import termios
from collections.abc import Mapping, Sequence
from multiprocessing import reduction
from typing import Any

from vecenv.system.features import LINUX
from vecenv.system.posix import signals

# Simulators and X servers use SIGUSR1 and SIGUSR2 themselves.
_DUMP_SIGNAL = signal.SIGRTMAX if LINUX else signal.SIGUSR2
_HINTS = {
    signal.SIGSEGV: ", a crash in native code",
    signal.SIGKILL: ", often the kernel's answer to running out of memory (see dmesg)",
}


def launch(
    module: str,
    channel: socket.socket,
    files: Sequence[int],
    environment: Mapping[str, str],
    path: Sequence[str],
    folder: str | None,
) -> Any:
    """A fresh interpreter that imports from `path` and runs `module.main` on the descriptors of the socket and files.

    One of -1 stays so.
    """
    fds = [channel.fileno(), *files]
    # A process group of its own keeps Ctrl-C away and gathers the envs' children. A session would too, but Linux
    # schedules sessions as separate groups, between which a yield does nothing.
    boot = f"import os, sys; os.setpgid(0, 0); sys.path[:] = sys.argv[1:]; from {module} import main; main(*{fds})"
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    with signals.held_from_children():
        return subprocess.Popen(
            [sys.executable, *flags, "-c", boot, *path],
            stdin=subprocess.DEVNULL,
            pass_fds=[fd for fd in fds if fd >= 0],
            env=environment,
            cwd=folder,
        )


def drop_sentinels(process: Any) -> None:
    """Close the two pipes that `multiprocessing` keeps to a child. Its exit code comes by `waitpid`, with no pipe."""
    if process._popen.method != "forkserver":  # whose children are the server's
        process._popen.finalizer()


def inheritable(channel: socket.socket, files: Sequence[int]) -> Any:
    """An argument for a `multiprocessing.Process`, which arrives as the list of their descriptors."""
    return [_Inherited(fd) if fd >= 0 else fd for fd in (channel.fileno(), *files)]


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
    if os.isatty(0):
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)


def become_worker(fds: Sequence[int], dump_fd: int) -> None:
    """Keep these descriptors from the envs' children, and write stacks to `dump_fd` on a crash or when asked."""
    # Ctrl-C is the parent's to handle. A handler, since envs' own children would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda number, stack: None)
    parent = multiprocessing.parent_process()  # not the system's, under a fork server
    signals.outlive_warnings((parent and parent.pid) or os.getppid())
    _leave_terminal()
    for fd in fds:
        if fd >= 0:
            os.set_inheritable(fd, False)
    faulthandler.enable(dump_fd)
    faulthandler.register(_DUMP_SIGNAL, dump_fd)


def _leave_terminal() -> None:
    """This is a background process group, which a terminal stops at its first prompt. Have a prompt fail instead."""
    for number in (signal.SIGTTOU, signal.SIGTTIN):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


def ask_for_stack(pid: int) -> None:
    """Have a worker write its stack. Its signal handler does that without the GIL."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _DUMP_SIGNAL)


def interrupt(pid: int) -> None:
    """Have a worker run its handler of SIGINT."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGINT)


def asked_stack(dump: str) -> str:
    """Of what a worker wrote upon `ask_for_stack`, the part to show."""
    return dump


def describe_exit(code: int) -> str:
    """How a process ended, to follow its name."""
    if code >= 0:
        return f"exited with exit code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}{_HINTS.get(-code, '')}"  # type: ignore[call-overload]
