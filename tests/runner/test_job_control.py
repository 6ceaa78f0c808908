"""The runner as part of a job: stopped and continued, warned by a scheduler, and on a terminal."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

import vecenv
from tests.envs import counters
from tests.support import alive, eventually, start_script
from vecenv.system.features import LINUX

pytestmark = pytest.mark.posix

WARNINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGUSR1", "SIGUSR2")]


def job_of(process):
    me = psutil.Process(process.pid)
    return [me, *me.children(recursive=True)]


def signal_all(job, number):
    for process in job:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.slow
def test_a_stopped_job_goes_on_with_no_timeout(tmp_path):
    source = """
        import time, vecenv
        from tests.envs import Counter

        def work(doing):
            time.sleep(0.15)
            print(doing)
            for _ in range(5):
                time.sleep(0.03)

        class Slow(Counter):
            def step(self, action):
                work("stepping")
                return super().step(action)

            def close(self):
                work("closing")

        envs = vecenv.ShmemVectorEnv([Slow], env_timeout=1, context="fork")
        envs.reset()
        envs.step([0])
        envs.close(timeout=1)
    """
    with start_script(tmp_path, source) as process:
        for doing in ("stepping\n", "closing\n"):
            assert process.stdout.readline() == doing
            signal_all(job := job_of(process), signal.SIGSTOP)
            time.sleep(1.1)
            signal_all(job, signal.SIGCONT)
        assert process.communicate(timeout=30)[1] == "" and process.returncode == 0


JOB = """
    import functools, signal, vecenv
    from tests.envs import Counter

    class Tidy(Counter):
        def close(self):
            print("closed")

    heard = []
    envs = vecenv.ShmemVectorEnv([functools.partial(Tidy, length=10**9)], context={context!r})
    for number in {handled}:
        signal.signal(number, lambda number, stack: heard.append(number))
    envs.reset()
    print("ready")
    steps = 0
    while len(heard) < 3:
        envs.step([0])
        steps += 1
    input()
    print(envs.get_attr("t") == (steps,))
    envs.close()
"""


@pytest.mark.parametrize("context", [None, "fork"])
@pytest.mark.slow
def test_workers_and_guard_outlive_what_the_parent_handles(tmp_path, context):
    source = JOB.format(context=context, handled=[*map(int, WARNINGS)])
    with start_script(tmp_path, source, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        job = job_of(process)
        for number in WARNINGS:
            signal_all(job, number)
        time.sleep(0.2)
        assert len(job) == 3 and all(alive(one.pid) for one in job)
        assert process.communicate("\n", timeout=30) == ("True\nclosed\n", "")
    assert not any(alive(one.pid) for one in job)


@pytest.mark.parametrize("number", WARNINGS[:2])
def test_with_no_handler_the_whole_job_ends(tmp_path, number):
    with start_script(tmp_path, JOB.format(context="fork", handled=[])) as process:
        assert process.stdout.readline() == "ready\n"
        signal_all(job := job_of(process), number)
        assert process.wait(10) == -number
    assert eventually(lambda: not any(alive(one.pid) for one in job))


@pytest.mark.skipif(not LINUX, reason="elsewhere the workers always live through SIGTERM")
def test_a_worker_can_still_be_killed_by_hand(build):
    previous = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        envs = build("shmem", counters([9]))
        os.kill(pid := envs.call("pid")[0], signal.SIGTERM)
        assert eventually(lambda: not alive(pid))
    finally:
        signal.signal(signal.SIGTERM, previous)
    with pytest.raises(vecenv.WorkerDied, match="SIGTERM"):
        envs.reset()


def try_signals(env):
    ends = []
    for number in WARNINGS:
        started = subprocess.Popen(["sleep", "30"])
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,))
        forked.start()
        os.kill(forked.pid, number), started.send_signal(number)
        forked.join(10)
        ends.append((-started.wait(10), -forked.exitcode))
    heard = threading.Event()
    previous = signal.signal(signal.SIGUSR1, lambda *arguments: (previous(*arguments), heard.set()))
    signal.raise_signal(signal.SIGUSR1)
    return ends, heard.is_set()


@pytest.mark.parametrize("context", [None, "forkserver"])
@pytest.mark.slow
def test_an_envs_handlers_and_children_are_not_disturbed(build, context):
    previous = signal.signal(signal.SIGUSR2, lambda *_: None)
    try:
        [(ends, heard)] = build("shmem", counters([9]), context=context).call("run", try_signals)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert ends == [(number, number) for number in WARNINGS] and heard


@pytest.mark.slow
def test_an_env_that_prompts_fails_and_does_not_hang(tmp_path):
    source = """
        import fcntl, getpass, os, termios, vecenv
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for context in (None, "fork"):
            for prompt in (getpass.getpass, input, lambda: open("/dev/tty").read(), lambda: os.read(0, 1)[0]):
                try:
                    vecenv.make(prompt, context=context)
                except (EOFError, OSError, IndexError) as error:
                    print(error.phase)
    """
    ours, theirs = os.openpty()
    with open(ours), open(theirs), start_script(tmp_path, source, stdin=theirs, start_new_session=True) as process:
        assert process.communicate(timeout=60)[0].split() == ["construct"] * 8
