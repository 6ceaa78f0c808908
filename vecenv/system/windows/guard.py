"""Each worker is in a job object, which all that it starts joins, and which none of that can leave."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Iterable, Sequence
from ctypes import c_int64, c_size_t, c_uint32

import psutil

from vecenv.system.windows import kernel

_SET_QUOTA_AND_TERMINATE = 0x0101  # the rights over a process that assigning it takes
_ACCOUNTING, _MEMBERS, _EXTENDED_LIMITS = 1, 3, 9
_KILL_ON_CLOSE = 0x2000
_EXIT_GRACE = 1.0  # seconds


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION"""

    _fields_ = (
        ("times", c_int64 * 2),
        ("flags", c_uint32),
        ("working_set", c_size_t * 2),
        ("processes", c_uint32),
        ("affinity", c_size_t),
        ("classes", c_uint32 * 2),
        ("io", c_int64 * 6),
        ("memory", c_size_t * 4),
    )


class _Accounting(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION"""

    _fields_ = (("times", c_int64 * 4), *((name, c_uint32) for name in ("faults", "total", "active", "terminated")))


class _Members(ctypes.Structure):
    """JOBOBJECT_BASIC_PROCESS_ID_LIST"""

    _fields_ = (("assigned", c_uint32), ("listed", c_uint32), ("pids", c_size_t * 1024))


class Guard:
    """Only this process has the jobs' handles. However it ends, Windows closes them, and that kills what they hold."""

    def __init__(self, path: Sequence[str]) -> None:
        self._jobs: dict[int, int] = {}

    def watch(self, pid: int, tag: str, nested: bool) -> None:
        job = self._jobs[pid] = kernel.create_job(None, None)
        limits = _Limits(flags=_KILL_ON_CLOSE)
        kernel.set_job_information(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        with contextlib.ExitStack() as stack:
            try:
                process = kernel.open_process(_SET_QUOTA_AND_TERMINATE, False, pid)
                stack.callback(kernel.close_handle, process)
                kernel.assign_to_job(job, process)
            except OSError:
                if psutil.pid_exists(pid):  # or else it has died, which its channel tells
                    raise

    def family(self, pids: Iterable[int]) -> list[psutil.Process]:
        """These workers and all that they started, as far as they run."""
        family = []
        for job in [self._jobs[pid] for pid in pids if pid in self._jobs]:
            members = _Members()
            with contextlib.suppress(OSError):  # there are more than it has room for
                kernel.query_job_information(job, _MEMBERS, ctypes.byref(members), ctypes.sizeof(members), None)
            for pid in members.pids[: members.listed]:
                with contextlib.suppress(psutil.Error):
                    family.append(psutil.Process(pid))
        return family

    def end(self, pids: Iterable[int]) -> None:
        jobs = {pid: self._jobs[pid] for pid in pids if pid in self._jobs}
        for job in jobs.values():
            kernel.terminate_job(job, 1)
        deadline = time.monotonic() + _EXIT_GRACE
        while any(map(_active, jobs.values())) and time.monotonic() < deadline:
            time.sleep(0.005)
        for pid in jobs:
            kernel.close_handle(self._jobs.pop(pid))

    def stop(self) -> None:
        self.end(list(self._jobs))


def _active(job: int) -> int:
    counts = _Accounting()
    kernel.query_job_information(job, _ACCOUNTING, ctypes.byref(counts), ctypes.sizeof(counts), None)
    return int(counts.active)
