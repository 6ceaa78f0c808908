"""The functions of kernel32 that the standard library does not offer. Each raises `OSError` where it fails."""

from __future__ import annotations

import ctypes
from ctypes import c_size_t
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT
from typing import Any

# An instance of our own: the prototypes on `ctypes.windll` are shared with every other library.
_KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
_INVALID_HANDLE = HANDLE(-1).value


def _check(result: Any, *_: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _check_file(result: Any, *_: Any) -> Any:
    """Only this kind of handle fails as all ones. As an affinity mask, that is all of 64 cores."""
    return _check(result != _INVALID_HANDLE and result)


def _function(name: str, result: Any, *arguments: Any, check: Any = _check) -> Any:
    function = _KERNEL[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


close_handle = _function("CloseHandle", BOOL, HANDLE)

create_file = _function("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, check=_check_file)

create_event = _function("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
open_event = _function("OpenEventW", HANDLE, DWORD, BOOL, LPCWSTR)
set_event = _function("SetEvent", BOOL, HANDLE)
register_wait = _function("RegisterWaitForSingleObject", BOOL, LPVOID, HANDLE, LPVOID, LPVOID, DWORD, DWORD)
set_control_handler = _function("SetConsoleCtrlHandler", BOOL, LPVOID, BOOL)

open_process = _function("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
set_job_information = _function("SetInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD)
query_job_information = _function("QueryInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID)
assign_to_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
terminate_job = _function("TerminateJobObject", BOOL, HANDLE, UINT)

current_thread = _function("GetCurrentThread", HANDLE)
set_thread_affinity = _function("SetThreadAffinityMask", c_size_t, HANDLE, c_size_t)

# These cannot fail, and are too quick to let go of the GIL for.
_QUICK = ctypes.PyDLL("kernel32")
switch_to_thread, current_core = _QUICK.SwitchToThread, _QUICK.GetCurrentProcessorNumber
