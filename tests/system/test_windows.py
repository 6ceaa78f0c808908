"""What only Windows does: job objects, console events, exit statuses, a venv's launcher, and files that are in use."""

import os
import subprocess
import sys
import tempfile
import threading
import venv
from pathlib import Path

import pytest

import vecenv
from tests.buffers.support import filled
from tests.envs import Counter, counters
from tests.support import ROOT, alive, eventually, start_script
from tests.systems import SLEEPER, WINDOWS
from vecenv import ReplayBuffer

pytestmark = pytest.mark.skipif(not WINDOWS, reason="needs Windows")

STUCK = """
    import ctypes, functools, os, threading, vecenv
    from tests.envs import Parent
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # whoever started the tests may ignore Ctrl-C
    ctrl_c = lambda: ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
    kill = lambda: os.kill(os.getpid(), 9)
    envs = vecenv.ShmemVectorEnv([functools.partial(Parent, 0, "step", "hang_with_gil")])
    envs.reset()
    print(*envs.call("pids")[0])
    envs.step_async([0])
    threading.Thread(target=lambda: (input(), {ending}()), daemon=True).start()
    envs.step_wait()
"""


def start_on_a_console(tmp_path, source):
    """One of its own, so that its Ctrl-C does not reach the tests. Its temporary files go to `tmp_path / "temp"`."""
    (temp := tmp_path / "temp").mkdir()
    options = {"creationflags": subprocess.CREATE_NO_WINDOW, "env": os.environ | {"TMPDIR": str(temp)}}
    return start_script(tmp_path, source, stdin=subprocess.PIPE, **options)


@pytest.mark.parametrize("ending", ["ctrl_c", "kill"])
def test_ctrl_c_and_a_kill_leave_no_process_or_file(tmp_path, ending):
    with start_on_a_console(tmp_path, STUCK.format(ending=ending)) as process:
        pids = [int(pid) for pid in process.stdout.readline().split()]
        assert len(pids) == 3 and all(map(alive, pids)) and len(os.listdir(tmp_path / "temp")) == 2
        errors = process.communicate("\n", timeout=30)[1]
    assert errors.count("Traceback") == errors.count("\nKeyboardInterrupt") == (ending == "ctrl_c")
    assert eventually(lambda: not any(map(alive, pids)) and not os.listdir(tmp_path / "temp"))


@pytest.mark.parametrize("context", [None, "spawn"])
def test_workers_outlive_console_events_that_the_parent_handles(tmp_path, context):
    source = f"""
        import ctypes, signal, time, vecenv
        from tests.envs import Counter
        if __name__ == "__main__":
            ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
            with vecenv.ShmemVectorEnv([Counter], context={context!r}) as envs:
                try:
                    ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
                    time.sleep(30)
                except KeyboardInterrupt:
                    time.sleep(0.3)
                    envs.call("run", lambda env: signal.raise_signal(signal.SIGBREAK))  # Wine cannot send Ctrl-Break
                    print(envs.reset()[0].shape)
    """
    with start_on_a_console(tmp_path, source) as process:
        assert process.communicate(timeout=60) == ("(1, 3)\n", "")


def test_ctrl_c_ends_a_wait_for_the_limiter(tmp_path):
    source = """
        import signal, threading, vecenv
        from tests.buffers.support import filled
        buffer = filled(1, capacity=9, limiter=vecenv.RateLimiter(min_size=5, timeout=None))
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        buffer.sample(1)
    """
    with start_script(tmp_path, source) as process:
        assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")


def start_an_orphan(env):
    """Detached, in a group of its own, and with a parent that has gone."""
    flags = subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP
    starter = f"import subprocess as s; print(s.Popen({SLEEPER}, creationflags={flags}, stdout=s.DEVNULL).pid)"
    return int(subprocess.check_output([sys.executable, "-S", "-c", starter]))


def test_orphans_end_with_their_own_worker(build):
    envs = build("shmem", counters([9, 9]))
    first, second = envs.call("run", start_an_orphan)
    with pytest.raises(vecenv.WorkerDied):
        envs.call_at([0], "run", lambda env: os._exit(1))
    assert not alive(first) and alive(second)
    envs.close()
    assert not alive(second)


@pytest.mark.parametrize(
    ("code", "words"),
    [(0xC0000005, "access violation.*0xC0000005"), (0xC0001234, "exit status 0xC0001234"), (259, "exit code 259")],
)
def test_exit_statuses_are_named(build, code, words):
    envs = build("shmem", counters([9]))
    with pytest.raises(vecenv.WorkerDied, match=f"env 0, in call: .*{words}"):
        envs.call("run", lambda env: os._exit(code - 2**32 * (code >= 2**31)))


def test_a_venvs_workers_are_its_own_and_have_no_launcher(tmp_path):
    venv.create(tmp_path / "my venv é", system_site_packages=True)
    source = f"""if True:
        import sys; sys.path.append({str(ROOT)!r})
        import psutil, vecenv
        from tests.envs import Counter
        with vecenv.ShmemVectorEnv([Counter]) as envs:
            assert list(envs.call("pid")) == [child.pid for child in psutil.Process().children(recursive=True)]
            assert envs.call("run", lambda env: (sys.prefix, sys.executable)) == ((sys.prefix, sys.executable),)
            assert sys.prefix != sys.base_prefix and sys.executable != sys._base_executable
    """
    subprocess.run([tmp_path / "my venv é/Scripts/python.exe", "-c", source], check=True, timeout=100)


def test_the_temporary_folder_may_have_any_name(build, tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë's 温度").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with build("shmem", [Counter]) as envs:
        assert envs.reset()[0].tolist() == [[0, 0, 0]] and len(os.listdir(folder)) == 2
    assert not os.listdir(folder)


def test_a_save_waits_for_a_program_that_has_the_file_open_for_a_moment(tmp_path):
    filled(2).save(path := tmp_path / "buffer")
    with open(path, "rb") as held:
        threading.Timer(0.3, held.close).start()
        filled(3).save(path)
    assert len(ReplayBuffer.load(path)) == 3 and os.listdir(tmp_path) == ["buffer"]


def test_a_save_that_cannot_replace_the_file_keeps_both(tmp_path):
    filled(2).save(path := tmp_path / "buffer")
    with open(path, "rb"), pytest.raises(PermissionError, match="a program has it open") as caught:
        filled(3).save(path)
    kept = Path(caught.value.strerror.partition("The new one is ")[2])
    assert [len(ReplayBuffer.load(one)) for one in (path, kept)] == [2, 3] and len(os.listdir(tmp_path)) == 2
