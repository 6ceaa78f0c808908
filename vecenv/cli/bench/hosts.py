"""Each contender runs in a process of its own, its host.

So none feels another's threads, forks, garbage or settings, and one that hangs or crashes can be ended and reported.
Hosts are forked from a server that has imported the libraries and run nothing, which makes them quick to start.
"""

from __future__ import annotations

import contextlib
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import wait
from typing import Any

import cloudpickle
import psutil

from vecenv import system
from vecenv.cli.bench.task import Condition, Contender, Figures, Task
from vecenv.system.thread_pools import OpenMP

# Peers start a process for each env. Forked, those share the libraries that are loaded already; they step no slower.
FORK = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
_CONTEXT: Any = multiprocessing.get_context("forkserver" if FORK else "spawn")
_CLOSING = 5.0  # seconds
_LONGEST_SPIN = 0.3  # seconds, of idle OpenMP and BLAS threads

OpenMP.end_before_forks()  # in the server, so that a host knows, as a fresh process does, that torch's pool is its own


class Failed(RuntimeError):
    """A contender raised, crashed or hung. The first line says which."""


def preload(modules: Iterable[str]) -> None:
    """Counts until the first host starts. Later ones import for themselves whatever else they need."""
    _CONTEXT.set_forkserver_preload([__name__, *modules])


class Entrant:
    """A contender, as the race sees it. After a failure, and after `close`, none of its processes is left."""

    def __init__(self, contender: Contender, timeout: float) -> None:
        self.contender, self._timeout = contender, timeout
        self.restless = False  # some process of it went on computing after a turn
        self._hosts: list[tuple[Any, Any]] = []  # process, connection
        self._family: list[psutil.Process] = []  # kept, since a host that crashes leaves its workers as orphans

    def start(self, task: Task) -> None:
        copies, num_envs = self.contender.copies, self.contender.num_envs or task.num_envs
        if self.contender.splits:
            copies = min(copies, num_envs)
            num_envs = math.ceil(num_envs / copies)
        for _ in range(copies):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(theirs, dict(os.environ)))
            process.start()
            theirs.close()
            self._hosts.append((process, ours))
        self._ask("in construction", 0.0, "start", self.contender, Task(task.factory, num_envs))
        self._find_family()

    def enter(self, condition: Condition) -> None:
        self._ask("in making the policy", 0.0, "enter", condition)

    def turn(self, seconds: float, lead_in: float) -> Figures:
        """Returns once it has come to rest, so that its spinning threads and workers take nothing from the next."""
        answers = self._ask("in a step", 2 * seconds, "turn", seconds, lead_in)
        self.restless |= not _wait_until(lambda: not system.any_computing(self._family))
        return {key: sum(answer[key] for answer in answers) for key in answers[0]}

    def close(self, kind: Any = None, *_: Any) -> None:
        """Also an exit callback: after an exception, such as Ctrl-C, nothing is waited for."""
        self._find_family()
        try:
            if kind is None and self._hosts:
                for _, connection in self._hosts:
                    connection.send_bytes(b"")
                for process, _ in self._hosts:
                    process.join(_CLOSING)
        finally:
            _end(self._family)
            for process, connection in self._hosts:
                process.join()
                connection.close()
            self._hosts, self._family = [], []

    def _find_family(self) -> None:
        for process, _ in self._hosts:
            self._family = list({*self._family, *_family(process.pid)})

    def _ask(self, doing: str, seconds: float, method: str, *args: Any) -> list[Any]:
        deadline, answers = time.monotonic() + seconds + self._timeout, []
        try:
            for _, connection in self._hosts:
                with contextlib.suppress(OSError):  # its death is reported below
                    connection.send_bytes(cloudpickle.dumps((method, args)))
            for process, connection in self._hosts:
                if not wait([connection, process.sentinel], deadline - time.monotonic()):
                    raise Failed(f"timed out {doing}, after {self._timeout:g} s (--timeout)")
                answers.append(_answer(process, connection, doing))
        except Failed:
            self.close(Failed)
            raise
        return answers


def _answer(process: Any, connection: Any, doing: str) -> Any:
    with contextlib.suppress(EOFError, OSError):
        if connection.poll():
            answer = connection.recv()
            if isinstance(answer, Failed):
                raise answer
            return answer
    process.join()
    raise Failed(f"crashed {doing}, with exit code {process.exitcode}")


def _family(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def _end(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _wait_until(resting: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _LONGEST_SPIN
    while not resting():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


# In the host


class _Host(contextlib.ExitStack):
    def start(self, contender: Contender, task: Task) -> None:
        self._contender, self._task, self._default_threads = contender, task, 0
        self._turn = self.enter_context(contender.start(task))
        gc.freeze()  # a full collection would charge it for the objects of all the libraries

    def enter(self, condition: Condition) -> None:
        self._task.enter(condition)
        if torch := sys.modules.get("torch"):
            self._default_threads = self._default_threads or torch.get_num_threads()
            threads = self._contender.threads or condition.threads or self._default_threads
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)

    def turn(self, seconds: float, lead_in: float) -> Figures:
        if lead_in:
            self._turn(lead_in)
        figures = self._turn(seconds)
        _wait_until(_threads_rest)
        return figures


def _threads_rest() -> bool:
    # Beside other load, a thread that spins may have no core for a moment. Asking for longer would slow every turn.
    before = time.process_time() - time.thread_time()
    time.sleep(0.01)
    return time.process_time() - time.thread_time() - before < 0.0005


def _serve(connection: Any, environment: dict[str, str]) -> None:
    gc.freeze()
    os.environ.clear()  # the server's is as old as the server
    os.environ.update(environment)
    multiprocessing.set_start_method(FORK, force=True)  # for peers that take the default, which would be the server
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    warnings.simplefilter("ignore")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with _Host() as host:
        for request in _requests(connection):
            try:
                method, args = cloudpickle.loads(request)
                answer = getattr(host, method)(*args)
            except Exception as error:
                summary = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
                # Too little memory is the size that was asked for, and no line of code.
                answer = Failed(summary if isinstance(error, MemoryError) else f"{summary}\n{traceback.format_exc()}")
            with contextlib.suppress(OSError):  # the parent has gone
                connection.send(answer)


def _requests(connection: Any) -> Iterator[bytes]:
    try:
        yield from iter(connection.recv_bytes, b"")
    except (EOFError, OSError):
        _end_with_parent()


def _end_with_parent() -> None:
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
    _end(reversed(_family(os.getpid())))
