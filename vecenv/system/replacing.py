"""Replacing a file so that its name always holds the old one or the whole new one, and a kill leaves no litter."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import stat
from collections.abc import Iterator
from typing import IO

import psutil

from vecenv import system
from vecenv.system.features import LINUX

_PARTIAL = re.compile(r"\.(?P<name>.*)\.(?P<pid>\d{1,9})-[0-9a-f]{8}\.partial")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file that takes the place, mode and owner of `path` if the block ends well.

    On Linux it has no name until it is whole. Elsewhere it is a hidden `.partial` file, and the next call for that
    path deletes any whose process has ended.
    """
    folder, name = os.path.split(target := os.path.realpath(path))
    partial = os.path.join(folder, f".{name[:50]}.{os.getpid()}-{secrets.token_hex(4)}.partial")
    old = _replaceable(path)
    mode = 0o666 if old is None else 0o600  # nobody else may open it before it has the old file's mode
    _delete_abandoned(folder, name[:50])
    try:
        nameless = _nameless(folder, mode)
        with nameless or open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old is not None:
                system.copy_access(old, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless:  # only with a `dir_fd`, which an absolute path makes idle, does Python follow that link
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
        system.replace_file(partial, target)
    except OSError as error:
        if error.filename == partial:
            error.filename = path
        raise
    finally:
        with contextlib.suppress(OSError):  # what kept it from being made must not replace the error above
            os.unlink(partial)


def _nameless(folder: str, mode: int) -> IO[bytes] | None:
    """None where the system or the file system has no such files."""
    if LINUX and hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return open(folder, "r+b", opener=lambda name, _: os.open(name, os.O_TMPFILE | os.O_RDWR, mode))
    return None


def _replaceable(path: str) -> os.stat_result | None:
    """The status of the file that will be replaced, if there is one."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        code = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL
        raise OSError(code, "a folder, pipe or device has this name, and a save would replace it. Name a regular file")
    return status


def _delete_abandoned(folder: str, name: str) -> None:
    with contextlib.suppress(OSError):
        for match in map(_PARTIAL.fullmatch, os.listdir(folder)):
            if match and match["name"] == name and not psutil.pid_exists(int(match["pid"])):
                os.unlink(os.path.join(folder, match[0]))
