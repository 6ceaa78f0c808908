"""The suite's own promises, tried on small suites that use its conftest."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT, alive

pytestmark = pytest.mark.slow

LEAKY = """
import os, pathlib, signal, subprocess, sys, time, vecenv

HERE = pathlib.Path(__file__).parent

def test_fails():
    global envs
    envs = vecenv.make("CartPole-v1")
    orphan = subprocess.check_output("sleep 100 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"], env={})
    HERE.joinpath("pids").write_text(f"{int(orphan)} {child.pid}")
    assert False

def test_runners_still_start():
    with vecenv.make("CartPole-v1") as envs:
        envs.reset()

def test_children_hear_signals():
    for number in (signal.SIGINT, signal.SIGHUP):
        child = subprocess.Popen(["sleep", "100"])
        child.send_signal(number)
        assert child.wait(10) == -number
"""

LACKING = """
import pytest, tests.extras
tests.extras.OPTIONAL.add("absent_extra")

def test_imports():
    import absent_extra

def test_asks():
    pytest.importorskip("absent_extra")

def test_has_a_typo():
    import absent_typo
"""


def summary(folder, source, *flags, **popen):
    (folder / "test_small.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest", folder / "test_small.py", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, **popen)
    return done.stdout.splitlines()[-1].partition(" in ")[0]


def as_a_background_job():
    os.close(0)
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


@pytest.mark.posix
def test_a_background_run_passes_and_its_failure_leaves_no_process(tmp_path):
    assert summary(tmp_path, LEAKY, preexec_fn=as_a_background_job).startswith("1 failed, 2 passed")
    assert not any(alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())


@pytest.mark.parametrize(("flags", "expected"), [([], "1 failed, 2 skipped"), (["--require-extras"], "3 failed")])
def test_only_the_full_run_insists_on_extras(tmp_path, flags, expected):
    assert summary(tmp_path, LACKING, *flags) == expected
