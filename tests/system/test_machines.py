"""Pythons and systems that differ from the usual."""

import os
import subprocess
import zipfile

import psutil
import pytest

from tests.envs import Parent
from tests.support import ROOT, alive, eventually, start_script
from tests.systems import KILL, WINDOWS
from vecenv import system
from vecenv.system.features import LINUX


@pytest.mark.skipif(not LINUX, reason="only Linux has memfd")
def test_the_block_is_memory_where_python_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(system.anonymous_file()) as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:vecenv")
        assert not os.get_inheritable(file.fileno())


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
