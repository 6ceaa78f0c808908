"""The idle threads of torch and NumPy, which spin for milliseconds after each operation in case another follows.

They hold the cores that workers need. Each class here is a way to take one library's threads off them, and none
changes its settings.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

from vecenv import system

_T = TypeVar("_T")
_SOFT_PAUSE = 1
_LOOK_EVERY = 1.0  # seconds between looks for a pool
_CROWD_STAYS = 0.1  # seconds with no step, and at most twice that
_FORKED_WITH_NO_EXEC = 0x40  # among a Linux process's flags
_SEMAPHORE_WORDS = 8  # room for any C library's sem_t
_LOADED_BEFORE_TORCH_IN = None if "torch" in sys.modules else os.getpid()


class OpenMP:
    """The calling thread's pool in GNU OpenMP, which torch uses on Linux.

    Its threads are parked: they get a parallel region whose only work is to sleep on a semaphore. That costs one
    wake-up, where ending them and starting them again costs more than a batch of cheap steps.
    """

    # A fork copies a pool but not its threads, and whatever then uses it waits for ever.
    inherited = False

    def __init__(self) -> None:
        self.end_before_forks()
        self._semaphore = (ctypes.c_int64 * _SEMAPHORE_WORDS)()
        self._thread, self._next_look = 0, 0.0  # the thread that was found to have a pool

    def active(self) -> bool:
        """Whether this thread has a pool. No call tells, but a region starts threads only where there is none."""
        library = None if self.inherited else _openmp()
        if library is None or (helpers := library.omp_get_max_threads() - 1) < 1:
            return False
        if self._thread != threading.get_ident() and time.monotonic() > self._next_look:
            self._next_look, process = time.monotonic() + _LOOK_EVERY, psutil.Process()
            before = process.num_threads()
            self._parked(bool, 0.0)
            if process.num_threads() - before < helpers:
                self._thread = threading.get_ident()
            else:
                self.end()
        return self._thread == threading.get_ident()

    def without(self, wait: Callable[[float], _T], timeout: float) -> _T:
        """`wait(timeout)`, which must run none of the user's code: torch would have one thread there."""
        return self._parked(wait, timeout) if self._thread == threading.get_ident() else wait(timeout)

    def _parked(self, wait: Callable[[float], _T], timeout: float) -> _T:
        library, libc = _openmp(), _libc()
        if library.omp_get_level():
            return wait(timeout)
        libc.sem_init(self._semaphore, 0, 0)
        try:
            library.GOMP_parallel_start(libc.sem_wait, self._semaphore, 0)
            return wait(timeout)
        finally:
            try:
                self._wake(library, libc)
            except BaseException:  # an interrupt, which must not leave this thread in the region
                self._wake(library, libc)
                raise

    def _wake(self, library: Any, libc: Any) -> None:
        if library.omp_get_level():
            for _ in range(library.omp_get_num_threads() - 1):
                libc.sem_post(self._semaphore)
            library.GOMP_parallel_end()

    @classmethod
    @functools.cache
    def end_before_forks(cls) -> None:
        """From now on, no child inherits a pool. A process that was forked before, with torch loaded, may have."""
        cls.inherited = "torch" in sys.modules and os.getpid() != _LOADED_BEFORE_TORCH_IN and _forked()
        system.at_fork(before=cls.end)

    @classmethod
    def end(cls) -> None:
        """End the threads. The next parallel operation starts them again."""
        if not cls.inherited and (library := _openmp()):
            library.omp_pause_resource_all(_SOFT_PAUSE)


class Crowd:
    """Makes GNU OpenMP's threads sleep whenever they wait, also for each other, as they should beside other load.

    OpenMP does that by itself while it has more threads than cores, and cannot know of other processes. So a thread of
    ours holds a team that only sleeps. It leaves when steps stop coming.
    """

    def __init__(self) -> None:
        self._holder: tuple[threading.Thread, threading.Event] | None = None
        self._wanted = False

    def keep(self) -> None:
        self._wanted = True
        if not (self._holder and self._holder[0].is_alive()):
            leave = threading.Event()
            size = max(len(system.allowed_cores()) - _openmp().omp_get_max_threads(), 0) + 2
            holder = threading.Thread(target=self._hold, args=(size, leave), name="vecenv-crowd", daemon=True)
            self._holder = (holder, leave)
            with contextlib.suppress(RuntimeError):  # no thread can be started, so the tactic gains nothing
                holder.start()

    def dismiss(self) -> None:
        if self._holder:
            holder, leave = self._holder
            leave.set()
            if holder.is_alive() and holder is not threading.current_thread():  # a finalizer may run anywhere
                holder.join()
            self._holder = None

    def _hold(self, size: int, leave: threading.Event) -> None:
        _openmp().GOMP_parallel(_libc().getpid, None, size, 0)
        while not leave.wait(_CROWD_STAYS) and self._wanted:
            self._wanted = False
        OpenMP.end()


class OpenBLAS:
    """NumPy's pool, which serves the whole process. Its threads are ended as for a fork, and restart when needed."""

    @staticmethod
    def active() -> bool:
        library = _openblas()
        return library is not None and _alone() and bool(ctypes.c_int.in_dll(library, "blas_server_avail"))

    def without(self, wait: Callable[[float], _T], timeout: float) -> _T:
        self.end()
        return wait(timeout)

    @staticmethod
    def end() -> None:
        if _alone() and (library := _openblas()):  # another thread could be in the middle of a product
            library.blas_thread_shutdown_()


def _alone() -> bool:
    return len(sys._current_frames()) == 1  # noqa: SLF001 (a documented function)


@functools.cache
def _libc() -> Any:
    return ctypes.PyDLL(None)


@functools.cache
def _linked(module: Any, *needs: str) -> Any:
    """The symbols of an extension module and of the libraries that it links, if these are among them."""
    try:
        library = ctypes.PyDLL(module.__file__)
        operator.attrgetter(*needs)(library)
    except (AttributeError, OSError):
        return None
    return library


def _openmp() -> Any:
    return _gnu_openmp(module) if (module := sys.modules.get("torch._C")) else None


@functools.cache
def _gnu_openmp(module: Any) -> Any:
    library = _linked(module, "GOMP_parallel_start", "omp_pause_resource_all")
    return None if hasattr(library, "kmp_get_blocktime") else library  # LLVM's and Intel's have GNU's names too


def _openblas() -> Any:
    return _linked(sys.modules.get("numpy.linalg._umath_linalg"), "blas_thread_shutdown_", "blas_server_avail")


def _forked() -> bool:
    try:
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITH_NO_EXEC)
    except OSError:
        return True
