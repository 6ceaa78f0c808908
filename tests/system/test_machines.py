"""Pythons and systems that differ from the usual."""

import collections
import contextlib
import ctypes
import errno
import os
import runpy
import socket
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import psutil
import pytest

from tests.envs import Parent
from tests.support import ROOT, alive, eventually, run_script, start_script
from tests.systems import KILL, WINDOWS, WINE
from vecenv import system
from vecenv.system import sockets
from vecenv.system.features import LINUX
from vecenv.workers.process.channel import MAILBOX_SIZE, Channel


@pytest.mark.skipif(not LINUX, reason="only Linux has memfd")
def test_the_block_is_memory_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(system.anonymous_file()) as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:vecenv")
        assert not os.get_inheritable(file.fileno())


@pytest.mark.slow
def test_clean_up_goes_on_where_an_environment_cannot_be_read(build, monkeypatch):
    def as_on_macos(process):
        raise SystemError("<built-in function proc_environ> returned a result with an exception set")

    envs = build("shmem", [lambda: Parent(0)])
    [pids] = envs.call("pids")
    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "environ", as_on_macos)
        envs.close()
    escaped = [pid for pid in pids if alive(pid)]
    for pid in escaped:
        os.kill(pid, KILL)
    assert escaped == ([] if LINUX or WINDOWS else pids[2:])  # only its environment told of the one in its own session


@pytest.mark.posix
@pytest.mark.slow
def test_the_guard_works_from_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as archive:
        for path in (ROOT / "vecenv").rglob("*.py"):
            archive.write(path, path.relative_to(ROOT))
    source = """
        sys.path.insert(0, "packages.zip")
        import vecenv
        from tests.envs import Parent
        envs = vecenv.ShmemVectorEnv([lambda: Parent(0)], context="fork")
        print(vecenv.__file__, *envs.call("pids")[0])
        input()
    """
    with start_script(tmp_path, source, stdin=subprocess.PIPE) as process:
        file, *pids = process.stdout.readline().split()
        process.kill()
    assert "packages.zip" in file and len(pids) == 3
    assert eventually(lambda: not any(alive(int(pid)) for pid in pids))


@pytest.mark.slow
@pytest.mark.skipif(not LINUX, reason="only Linux has these names")
def test_a_python_that_lacks_linuxs_newer_names(tmp_path):
    source = """
        import mmap, resource
        for module, name in [(resource, "prlimit"), (mmap, "MADV_HUGEPAGE")]:
            vars(module).pop(name, None)
        import vecenv
        from tests.envs import Counter
        from tests.runner.test_lifecycle import alive, hide_processes
        with vecenv.make(Counter) as envs:
            vecenv.ReplayBuffer(100_000, envs.single_observation_space, envs.single_action_space)
            [hidden] = envs.call("run", hide_processes)
        assert not any(map(alive, hidden))
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("intruder", [False, True])
def test_the_ends_of_a_pair_on_loopback_must_be_each_others(monkeypatch, intruder):
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        clients = [stack.enter_context(socket.create_connection(listener.getsockname())) for _ in range(1 + intruder)]
        ends = stack.enter_context(listener.accept()[0]), clients[-1]
        monkeypatch.setattr(socket, "socketpair", lambda: ends)
        if intruder:
            with pytest.raises(ConnectionError, match="another program"):
                sockets.pair()
            assert [end.fileno() for end in ends] == [-1, -1]
        else:
            assert all(end.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for end in sockets.pair())


def test_a_channel_opens_on_a_socket_that_takes_no_more_options():
    class AsOnMacOS(socket.socket):
        def setsockopt(self, *arguments):
            raise OSError(errno.EINVAL, "Invalid argument")

    ours, theirs = system.socket_pair()
    ours.close()
    with AsOnMacOS(fileno=theirs.detach()) as end, pytest.raises(EOFError):
        Channel(end, *(memoryview(bytearray(MAILBOX_SIZE)) for _ in range(2))).receive()


@pytest.mark.skipif(WINE, reason="Wine gives the caller's own processor time for every process")
def test_a_busy_process_is_told_from_one_that_sleeps_where_all_are_called_running(monkeypatch):
    monkeypatch.setattr(system.activity, "LINUX", False)
    monkeypatch.setattr(psutil.Process, "status", lambda process: psutil.STATUS_RUNNING)
    command = [sys._base_executable, "-S", "-c", "input()\nwhile True: pass"]  # on Windows, a venv's only launches it
    with subprocess.Popen(command, stdin=subprocess.PIPE) as one:
        try:
            processes = [psutil.Process(one.pid)]
            assert eventually(lambda: not system.any_computing(processes))
            os.write(one.stdin.fileno(), b"\n")
            assert eventually(lambda: system.any_computing(processes))
        finally:
            one.kill()


def test_on_windows_a_mask_of_all_64_cores_is_no_failure(monkeypatch):
    monkeypatch.setattr(ctypes, "WinDLL", lambda *_, **__: collections.defaultdict(SimpleNamespace), raising=False)
    monkeypatch.setattr(ctypes, "PyDLL", lambda _: SimpleNamespace(SwitchToThread=0, GetCurrentProcessorNumber=0))
    monkeypatch.setattr(ctypes, "WinError", OSError, raising=False)
    monkeypatch.setattr(ctypes, "get_last_error", int, raising=False)
    kernel, ones = runpy.run_path(str(ROOT / "vecenv/system/windows/kernel.py")), ctypes.c_size_t(-1).value
    assert kernel["set_thread_affinity"].errcheck(ones) == ones and kernel["create_file"].errcheck(8) == 8
    for name, result in [("set_thread_affinity", 0), ("create_file", ones)]:
        with pytest.raises(OSError):
            kernel[name].errcheck(result)
