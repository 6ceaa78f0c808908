"""How long `close` waits: for each env, while it works, and no longer."""

import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest

import vecenv
from tests.envs import Counter
from tests.support import alive, run_script
from tests.systems import press_ctrl_c
from vecenv.workers.process import closing

pytestmark = pytest.mark.slow

BURN = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass\n"


class Closer(Counter):
    """Spends `seconds` of its `close` in the way that `how` names, and then leaves a file."""

    def __init__(self, index, folder, how, seconds=600):
        super().__init__(index)
        self.folder, self.how, self.seconds = folder, how, seconds

    def close(self):
        end, done = time.monotonic() + self.seconds, self.folder / f"{self.index}.done"
        burner = [sys.executable, "-S", "-c", BURN.format(self.seconds) + f"open({str(done)!r}, 'w')"]
        if self.how == "leave_child":
            self.child = subprocess.Popen(burner)
            return
        if self.how == "child":
            subprocess.run(burner, check=True)
        while time.monotonic() < end:
            if self.how == "write":
                with open(self.folder / "video", "a") as file:
                    file.write("frame")
            if self.how != "compute":
                time.sleep(0.05)
        done.touch()


def closed(folder):
    return sorted(int(path.stem) for path in folder.glob("*.done"))


@pytest.fixture
def brief(monkeypatch):
    """Half the usual patience."""
    monkeypatch.setattr(closing, "PATIENCE", 1.5)
    monkeypatch.setattr(closing, "_LOOK_EVERY", 0.2)


def test_each_env_has_its_own_time(build, tmp_path, brief):
    build("shmem", [partial(Closer, i, tmp_path, "sleep", 0.3) for i in range(8)], num_workers=1).close()
    assert closed(tmp_path) == list(range(8))


def test_each_env_of_an_actor_has_its_own_time(tmp_path, brief):
    vecenv.Actors([partial(Closer, i, tmp_path, "sleep", 0.3) for i in range(8)], num_workers=1).close()
    assert closed(tmp_path) == list(range(8))


def test_the_wait_goes_on_while_an_env_or_its_child_works(build, tmp_path, brief):
    ways = ["compute", "child"] + ["write"] * hasattr(psutil.Process, "io_counters")
    build("subproc", [partial(Closer, i, tmp_path, how, 3) for i, how in enumerate(ways)], num_workers=3).close()
    assert closed(tmp_path) == list(range(len(ways)))


def test_a_child_that_is_left_working_may_finish(build, tmp_path, brief):
    build("shmem", [partial(Closer, 0, tmp_path, "leave_child", 3.5)]).close()
    assert closed(tmp_path) == [0]


def test_a_child_that_is_left_computing_for_ever_is_ended(build, tmp_path, monkeypatch):
    monkeypatch.setattr(closing, "_LONGEST_SILENCE", 1.0)
    build("shmem", [partial(Closer, 0, tmp_path, "leave_child")]).close()
    assert closed(tmp_path) == []


@pytest.mark.posix
def test_a_hung_env_costs_the_others_nothing_and_two_in_a_row_end_the_worker(build, tmp_path, brief):
    factories = [partial(Closer, i, tmp_path, "hang", seconds) for i, seconds in enumerate([600, 0, 600, 600, 600])]
    envs = build("shmem", factories, num_workers=1)
    pid = envs.call("pid")[0]
    with pytest.warns(RuntimeWarning) as caught:
        envs.close()
    named = [str(one.message).partition(" was still in close")[0] for one in caught]
    assert named == ["env 0", "env 2", "the worker of env 3"]
    assert closed(tmp_path) == [1] and not alive(pid)


def test_a_step_that_computes_for_ever_is_no_work(build, brief):
    envs = build("shmem", [Counter])
    envs.call_async("run", lambda env: exec(BURN.format(600)))
    with pytest.warns(Warning) as caught:
        envs.close()
    assert "still in call" in str(caught[0].message)


@pytest.mark.parametrize("end", ["timeout", "ctrl_c"])
def test_a_timeout_or_ctrl_c_ends_a_close_that_works(build, tmp_path, end):
    envs = build("shmem", [partial(Closer, 0, tmp_path, "compute")])
    pid = envs.call("pid")[0]
    if end == "timeout":
        with pytest.warns(RuntimeWarning, match="env 0 was still in close 0.3 s after"):
            envs.close(timeout=0.3)
    else:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, press_ctrl_c).start()
            envs.close()
    assert envs.closed and not alive(pid)


def test_envs_have_their_time_when_dropped_and_at_exit(tmp_path):
    source = """
        import functools, pathlib, vecenv
        from tests.runner.test_closing import Closer, closed, closing
        closing.PATIENCE, here = 1.5, pathlib.Path.cwd()
        def six(first):
            return [functools.partial(Closer, first + i, here, "sleep", 0.3) for i in range(6)]
        vecenv.make(six(0), num_workers=1)
        assert closed(here) == list(range(6))
        kept = vecenv.make(six(6), num_workers=1)
    """
    run_script(tmp_path, source)
    assert closed(tmp_path) == list(range(12))
