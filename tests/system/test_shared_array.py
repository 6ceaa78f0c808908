"""One array for several processes, by /proc and by the socket that stands in for it."""

import ctypes
import gc
import os
import pickle
import subprocess
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from tests.envs import Counter
from tests.support import eventually, start_script
from tests.systems import WINDOWS, open_files
from vecenv.system.features import LINUX
from vecenv.system.shared_array import SharedArray


@pytest.fixture
def temp(monkeypatch):
    """A temporary folder whose path is short enough for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


@pytest.fixture(params=["usual", pytest.param("socket", marks=pytest.mark.posix)])
def way(request, monkeypatch):
    if request.param == "socket":
        monkeypatch.setattr("vecenv.system.posix.offers.LINUX", False)
    return request.param


def test_running_workers_share_it_and_follow_its_growth(build, way):
    envs = build("subproc", [lambda: Counter(0), lambda: Counter(1)])
    array = SharedArray(100, reserve=False)
    early = array.memory
    early[99] = 7
    assert len(pickle.dumps(array)) < 500

    def take(env):
        env.array = array
        array.memory[env.index] = array.memory[99] + env.index

    def follow(env):
        env.array.remap()
        env.array.memory[-1 - env.index] = env.array.memory[env.index]

    envs.call("run", take)
    array.grow(1 << 20)
    envs.call("run", follow)
    assert (early[:3], len(array.memory), array.memory[-3:]) == ([7, 8, 0], 1 << 20, [0, 8, 7])


def test_nothing_is_left_and_an_old_handle_opens_no_other_array(way, temp):
    gc.collect()
    before = open_files(), threading.active_count(), psutil.Process().children()
    kept, array = SharedArray(8), SharedArray(8)
    old, view = array.handle, array.memory
    SharedArray.open(kept.handle).memory[0] = view[0] = 1
    assert (threading.active_count() == before[1]) == (way == "usual" and (LINUX or WINDOWS))
    array.close()
    assert view[0] == kept.memory[0] == 1
    with pytest.raises(ValueError, match="closed"):
        array.grow(16)
    del view
    array = SharedArray(8)  # which takes the same descriptor
    new = array.handle
    with pytest.raises(OSError):
        SharedArray.open(old)
    del array, kept
    with pytest.raises(OSError):
        SharedArray.open(new)
    assert (open_files(), threading.active_count(), psutil.Process().children()) == before and not os.listdir(temp)


@pytest.mark.skipif(not LINUX, reason="needs /proc")
def test_another_machines_handle_is_refused():
    array = SharedArray(8)
    with pytest.raises(OSError, match="another machine"):
        SharedArray.open(array.handle._replace(boot="another"))


@pytest.mark.skipif(not LINUX, reason="needs prctl")
def test_a_process_whose_proc_is_closed_to_others_serves_its_arrays(build):
    envs, array, prctl = build("subproc", [Counter]), SharedArray(8), ctypes.CDLL(None).prctl
    array.memory[3] = 5
    prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
    try:
        assert not array.handle.path.startswith("/proc")
        assert os.stat(os.path.dirname(array.handle.path)).st_mode & 0o777 == 0o700
        assert envs.call("run", lambda env: array.memory[3]) == (5,)
    finally:
        prctl(4, 1, 0, 0, 0)


@pytest.mark.slow
@pytest.mark.posix
def test_a_kill_leaves_nothing_and_a_fork_takes_nothing_away(tmp_path, temp, monkeypatch):
    monkeypatch.setenv("_VECENV_PORTABLE", "1")
    source = """
        import os
        from vecenv.system.shared_array import SharedArray
        array = SharedArray(8)
        handle = array.handle
        if not os.fork():
            SharedArray.open(array.handle).memory[0] = 1
            del array
            os._exit(0)
        os.wait()
        print(SharedArray.open(handle).memory[0])
        input()
    """
    with start_script(tmp_path, source, stdin=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdout.readline() == "1\n" and len(os.listdir(temp)) == 1
        os.killpg(process.pid, 9)
    assert eventually(lambda: not os.listdir(temp))
