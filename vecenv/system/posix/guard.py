"""The parent's side of `reaper.py`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import psutil

from vecenv.system.features import LINUX
from vecenv.system.forks import close_on_fork
from vecenv.system.posix import reaper, signals

# Imported and not run as a file, which it is not inside a zip; and by itself, since the package would load NumPy.
_BOOT = "import sys; sys.path += sys.argv[2:]; import reaper; reaper.guard(int(sys.argv[1]))"


class Guard:
    """Ends workers with all that they started: when asked, or from a process of its own if this one dies."""

    def __init__(self, path: Sequence[str]) -> None:
        self._watched: dict[int, tuple[psutil.Process, str]] = {}
        command = [sys.executable, "-I", "-S", "-c", _BOOT, str(os.getpid()), os.path.dirname(reaper.__file__), *path]
        with signals.held_from_children():  # for good: it ends when this process does
            self._process: Any = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
            )
        close_on_fork(self._process.stdin)

    def watch(self, pid: int, tag: str, nested: bool) -> None:
        """`tag` names a variable in the worker's environment, by which its offspring are known.

        The worker must have started nothing yet. A `nested` one keeps the brand of the worker that this process is.
        """
        if LINUX and not nested:
            reaper.brand(pid, tag)
        self._watched[pid] = (psutil.Process(pid), tag)
        self._tell(f"+{pid} {tag}")

    def family(self, pids: Iterable[int]) -> list[psutil.Process]:
        """These workers and all that they started, as far as they run."""
        return reaper.family_of(self._tags(pids))

    def end(self, pids: Iterable[int]) -> None:
        """End these workers now. One that was ended before is passed over."""
        watched = [pid for pid in pids if pid in self._watched]
        reaper.sweep(self._tags(watched))
        for pid in watched:
            self._tell(f"-{pid} {self._watched.pop(pid)[1]}")

    def _tags(self, pids: Iterable[int]) -> dict[int, str]:
        workers = {pid: self._watched[pid] for pid in pids if pid in self._watched}
        # The pid of a worker that has been reaped may be another process's by now. Its tag is then all that is matched.
        reused = {pid for pid, (process, _) in workers.items() if not process.is_running() and psutil.pid_exists(pid)}
        return {-pid if pid in reused else pid: tag for pid, (_, tag) in workers.items()}

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()

    def _tell(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # someone killed the guard; the runner works without it
            self._process.stdin.write(f"{line}\n".encode())
