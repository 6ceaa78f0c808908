"""How another process comes by the descriptor of an anonymous file.

On Linux it opens the owner's entry in /proc, which costs the owner nothing. Where that is missing or forbidden, it asks
a thread of the owner's, over a socket in a folder that only their user can enter.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import secrets
import socket
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from vecenv.system import interrupts
from vecenv.system.features import LINUX
from vecenv.system.forks import close_on_fork
from vecenv.system.posix import signals
from vecenv.system.posix.files import past_stdio
from vecenv.system.posix.waiting import Poller, socket_pair

_PR_GET_DUMPABLE = 3
_KEY_SIZE = 16
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LONGEST_FOLDER = 70  # bytes: a socket's whole path must fit in 104


class Handle(NamedTuple):
    path: str  # in /proc, or of the owner's socket
    boot: str | None  # with a path in /proc, which every machine has: what tells this one from the others
    key: bytes  # what to ask the socket for. A file system on disk soon gives an inode to another file.
    inode: tuple[int, int]  # since the owner may have given the descriptor's number to another file by now


class Offer:
    """Other processes of this user can open the file for as long as this lives."""

    def __init__(self, fd: int) -> None:
        self.fd, self._key = fd, secrets.token_bytes(_KEY_SIZE)
        self._server: _Server | None = None

    def handle(self) -> Handle:
        inode = _inode(self.fd)
        # Others are kept out of /proc/PID/fd of a process that is not dumpable, as after it has changed its user.
        if LINUX and ctypes.CDLL(None).prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1:
            with contextlib.suppress(OSError):
                path = f"/proc/{os.readlink('/proc/self')}/fd/{self.fd}"  # /proc may be of another pid namespace
                os.close(os.open(path, os.O_RDWR))
                return Handle(path, _BOOT_ID.read_text(), self._key, inode)
        if self._server is None or self._server.pid != os.getpid():
            self._server = _servers.get(os.getpid()) or _Server()
            self._server.offers[self._key] = self
        return Handle(self._server.path, None, self._key, inode)


def open_offer(handle: Handle) -> int:
    """A descriptor of this process's own. Raises `OSError` on another machine, and once the offer is gone."""
    if handle.boot is None:
        fds = _ask(handle)
    elif handle.boot == _BOOT_ID.read_text() and _inode(handle.path) == handle.inode:
        fds = [os.open(handle.path, os.O_RDWR)]
    else:
        fds = []
    for fd in fds:
        if _inode(fd) == handle.inode:
            os.set_inheritable(fd, False)
            return past_stdio(fd)
        os.close(fd)
    raise FileNotFoundError(errno.ENOENT, "the shared memory is gone, or on another machine")


def _inode(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _ask(handle: Handle) -> list[int]:
    with socket.socket(socket.AF_UNIX) as owner:
        owner.setblocking(True)  # whatever `setdefaulttimeout` says
        owner.connect(handle.path)
        owner.sendall(handle.key)
        return socket.recv_fds(owner, 1, 1)[1]


class _Server:
    """A thread that hands out descriptors, for as long as an offer refers to this.

    A shell waits beside it to remove the socket's folder, so that a kill leaves none. Both end when `hold` is closed.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.offers: weakref.WeakValueDictionary[bytes, Offer] = weakref.WeakValueDictionary()
        temporary = tempfile.gettempdir()
        parent = temporary if len(os.fsencode(temporary)) <= _LONGEST_FOLDER else "/tmp"
        folder = os.path.join(parent, f"vecenv-{secrets.token_hex(8)}")
        self.path = os.path.join(folder, "s")
        with interrupts.deferred(), signals.held_from_children(), contextlib.ExitStack() as undo:
            hold, held = map(undo.enter_context, socket_pair())
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            for end in (hold, held, listener):
                close_on_fork(end)
            command = ["/bin/sh", "-c", 'read -r _; command -p rm -rf -- "$0"', folder]
            undo.callback(subprocess.Popen(command, stdin=held.fileno(), start_new_session=True).wait)
            undo.callback(hold.close)
            os.mkdir(folder, 0o700)
            listener.bind(self.path)
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)
            arguments = (listener, held, self.offers)
            thread = threading.Thread(target=_serve, args=arguments, name="vecenv-shared-memory", daemon=True)
            thread.start()
            weakref.finalize(self, _stop, self.pid, undo.pop_all(), hold, thread).atexit = False
        _servers[self.pid] = self


_servers: weakref.WeakValueDictionary[int, _Server] = weakref.WeakValueDictionary()  # by pid: a fork has no thread


def _serve(listener: socket.socket, held: socket.socket, offers: Any) -> None:
    poller, listening = Poller(), listener.fileno()
    poller.add(listening)
    poller.add(held.fileno())
    while listener.fileno() >= 0 and [fd for fd, _ in poller.poll(None)] == [listening]:
        with contextlib.suppress(OSError), listener.accept()[0] as asker:  # it may have died
            asker.setblocking(True)
            # No reference to the offer is kept, or it could not end this thread.
            if (fd := getattr(offers.get(asker.recv(_KEY_SIZE, socket.MSG_WAITALL)), "fd", None)) is not None:
                socket.send_fds(asker, [b"."], [fd])


def _stop(pid: int, parts: contextlib.ExitStack, hold: socket.socket, thread: threading.Thread) -> None:
    if pid == os.getpid():
        hold.shutdown(socket.SHUT_RDWR)
        if thread is not threading.current_thread():  # a finalizer may run anywhere
            thread.join(1.0)
        parts.close()
