"""On Linux, more workers from one that has done its imports: forks of it, which become children of its parent.

The worker forks a go-between, which forks the clones and exits. For that moment the parent is a subreaper, and so
inherits them. It then has their exit codes, as of any child, and no process has to stay behind to collect them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import socket
import struct
import warnings
from collections.abc import Iterator, Sequence

from vecenv.system.features import LINUX
from vecenv.system.forks import at_fork
from vecenv.system.interrupts import new_lock
from vecenv.system.posix.files import past_stdio
from vecenv.system.posix.waiting import wait_for_socket

_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_PID = struct.Struct("q")
_adopting = new_lock()


class Clone:
    """As much of a `subprocess.Popen` as a pool uses."""

    def __init__(self, pid: int) -> None:
        self.pid, self._code = pid, None

    def poll(self) -> int | None:
        if self._code is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, or someone else has waited for it
                pid, status = self.pid, 0
            self._code = os.waitstatus_to_exitcode(status) if pid else None  # type: ignore[assignment]
        return self._code


@functools.cache
def can_clone() -> bool:
    return LINUX and not ctypes.CDLL(None).prctl(_GET_SUBREAPER, ctypes.byref(ctypes.c_int()), 0, 0, 0)


def order_clones(channel: socket.socket, files: Sequence[Sequence[int]]) -> list[Clone]:
    """One for each list of descriptors, from a worker that is in `make_clones`. Raises `EOFError` if it dies."""
    channel.setblocking(True)
    try:
        _read_pid(channel)
        pids = []
        for fds in files:
            socket.send_fds(channel, [b"+"], fds)
            pids.append(_read_pid(channel))
        with _adopting_orphans():
            channel.sendall(b".")
            _read_pid(channel)
    except ConnectionError:
        raise EOFError from None
    finally:
        channel.setblocking(False)
    return [*map(Clone, pids)]


def _read_pid(channel: socket.socket) -> int:
    data = channel.recv(_PID.size, socket.MSG_WAITALL)
    if len(data) < _PID.size:
        raise EOFError
    if (pid := _PID.unpack(data)[0]) < 0:
        raise OSError(-pid, os.strerror(-pid))
    return int(pid)


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    at_fork(after_in_child=_new_lock)
    with _adopting:
        prctl(_GET_SUBREAPER, ctypes.byref(before), 0, 0, 0)
        prctl(_SET_SUBREAPER, 1, 0, 0, 0)
        try:
            yield
        finally:
            prctl(_SET_SUBREAPER, before.value, 0, 0, 0)


def _new_lock() -> None:
    global _adopting
    _adopting = new_lock()


def make_clones(fds: Sequence[int]) -> Sequence[int]:
    """In a worker with these descriptors, its socket's first. Returns here and in each clone, with each one's own."""
    channel = socket.socket(fileno=fds[0])
    channel.setblocking(True)
    with contextlib.suppress(ConnectionError):
        channel.sendall(_PID.pack(os.getpid()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of BLAS's threads, which it ends before a fork
        if go_between := os.fork():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(go_between, 0)
            with contextlib.suppress(ConnectionError):
                channel.sendall(_PID.pack(go_between))
            channel.detach()
            return fds
        try:
            while own := socket.recv_fds(channel, 1, len(fds))[1]:
                if not (pid := os.fork()):
                    os.setpgid(0, 0)
                    for fd in (channel.detach(), *fds[1:]):
                        os.close(fd)
                    wait_for_socket(own[0], None, read=True)  # by then it has its new parent
                    return [*map(past_stdio, own)]
                channel.sendall(_PID.pack(pid))
                for fd in own:
                    os.close(fd)
        except OSError as error:
            with contextlib.suppress(OSError):
                channel.sendall(_PID.pack(-(error.errno or 1)))
        os._exit(0)
