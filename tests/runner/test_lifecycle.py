"""Nothing is left behind, and tight machines work."""

import gc
import json
import os
import signal
import subprocess
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Faulty, Parent, Scripted, counters
from tests.support import alive, eventually, run_script, slow, start_script
from tests.systems import open_files, press_ctrl_c
from vecenv import system
from vecenv.runner.backends import BACKENDS
from vecenv.system import machine
from vecenv.system.features import LINUX


def family(envs):
    return [pid for pids in envs.call("pids") for pid in pids]


@pytest.mark.parametrize("end", ["close", "terminate", "drop", "crash"])
@pytest.mark.parametrize("name", [slow("subproc"), "shmem"])
@pytest.mark.slow
def test_no_process_or_descriptor_outlives(name, end):
    me = psutil.Process()
    gc.collect()
    before = open_files(), set(me.children())
    envs = BACKENDS[name]([partial(Parent, i, "step", "sigkill") for i in range(2)])
    pids = family(envs)
    if end == "crash":
        with pytest.raises(vecenv.WorkerDied):
            envs.step([0], env_ids=[0])
    gc.disable()
    try:
        if end == "drop":
            del envs
        else:
            envs.close(terminate=end == "terminate")
        assert not any(map(alive, pids))
        assert open_files() <= before[0] and set(me.children()) <= before[1]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["subproc", "shmem"])
def test_a_failed_constructor_leaves_nothing(name):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ZeroDivisionError):
        BACKENDS[name]([partial(Parent, 0), partial(Faulty, 1, "construct", "raise")], num_workers=1)
    assert set(psutil.Process().children(recursive=True)) <= before


def hide_processes(env):
    """A child with a session and an environment of its own, a daemon that is the same, and one that only forked."""
    pids = [subprocess.Popen(["sleep", "600"], start_new_session=True, env={}).pid]
    daemon = "sleep 600 >/dev/null 2>&1 & echo $!"
    pids.append(int(subprocess.check_output(daemon, shell=True, start_new_session=True, env={})))
    read, write = os.pipe()
    if os.fork() == 0:
        os.setsid()
        if pid := os.fork():
            os.write(write, b"%d" % pid)
        else:
            time.sleep(600)
        os._exit(0)
    return [*pids, int(os.read(read, 20))]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("context", [slow(None), "fork", slow("spawn"), "forkserver"])
@pytest.mark.posix
@pytest.mark.skipif(not LINUX, reason="only Linux has a mark that no offspring can drop")
@pytest.mark.slow
def test_hidden_offspring_end_after_a_close_or_a_crash(build, context):
    envs = build("shmem", counters([9, 9]), context=context)
    first, second = envs.call("run", hide_processes)
    assert all(map(alive, first + second))
    with pytest.raises(vecenv.WorkerDied):
        envs.call_at([0], "run", lambda env: os._exit(1))
    assert not any(map(alive, first)) and all(map(alive, second))
    envs.close()
    assert not any(map(alive, second))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("context", [None, "fork", "spawn"])
@pytest.mark.posix
@pytest.mark.slow
def test_three_descriptors_for_each_worker(tmp_path, context):
    """In a process of its own, where no other test's leftovers close meanwhile."""
    source = f"""
        import multiprocessing.resource_tracker, vecenv
        from tests.envs import counters
        from tests.systems import open_files
        if __name__ == "__main__":
            multiprocessing.resource_tracker.ensure_running()  # which spawn would start, once for the whole process
            before = open_files()
            with vecenv.ShmemVectorEnv(counters([9]), context={context!r}):
                print(open_files() - before)
    """
    assert int(run_script(tmp_path, source)) == 3 + 3


@pytest.mark.slow
def test_close_lets_envs_close(build, backend, tmp_path):
    class Tidy(Faulty):
        def close(self):
            time.sleep(0.2)
            (tmp_path / str(self.index)).touch()

    build(backend, [partial(Tidy, i) for i in range(3)]).close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


STUCK = """
    import functools, json, multiprocessing, os, time, psutil, vecenv
    from tests.envs import Parent
    if __name__ == "__main__":
        fns = [functools.partial(Parent, i, "step", "hang_with_gil") for i in range(2)]
        envs = vecenv.ShmemVectorEnv(fns, context={context!r})
        envs.reset()
        envs.step_async([0, 0])
        time.sleep(0.2)
        print(json.dumps([p.pid for p in psutil.Process().children(recursive=True)]))
        {then}
"""


@pytest.mark.parametrize(
    ("ending", "context"),
    [("SIGKILL", None), slow("exit", None), slow("exit", "fork"), slow("SIGTERM", None), slow("SIGINT", None),
     slow("SIGKILL", "fork"), slow("SIGKILL", "forkserver")],
)  # fmt: skip
@pytest.mark.posix
@pytest.mark.slow
def test_the_parent_ends_while_workers_are_stuck(tmp_path, ending, context):
    source = STUCK.format(context=context, then="pass" if ending == "exit" else "envs.step_wait()")
    with start_script(tmp_path, source, start_new_session=True) as process:
        pids = json.loads(process.stdout.readline())
        assert len(pids) >= 6
        if ending != "exit":
            time.sleep(0.1)
            os.killpg(process.pid, getattr(signal, ending))
        errors = process.communicate(timeout=15)[1]
    assert eventually(lambda: not any(map(alive, pids)))
    assert errors.count("Traceback") == (ending == "SIGINT")


@pytest.fixture
def interrupt():
    """`interrupt(seconds)` is a Ctrl-C that comes later."""
    return lambda seconds: threading.Timer(seconds, press_ctrl_c).start()


def test_reset_after_ctrl_c_has_no_stale_replies(build, backend, interrupt):
    envs = build(backend, counters([10**9] * 4, width=39_000))
    envs.reset()
    for episode in range(1, 25):
        with pytest.raises(KeyboardInterrupt):
            interrupt(0.002 + episode * 0.0003)
            while True:
                envs.step([0] * 4)
        assert envs.reset()[0][:, -3:].tolist() == [[i, episode, 0] for i in range(4)]
        assert envs.step([0] * 4)[0][:, -3:].tolist() == [[i, episode, 1] for i in range(4)]


@pytest.mark.parametrize("width", [3, 39_000])
@pytest.mark.slow
def test_reset_after_ctrl_c_in_the_usual_step(build, interrupt, width):
    """Arrays of actions and no infos, which take the shortest way."""
    envs, actions = build("shmem", counters([10**9] * 4, width=width), info_keys=()), np.zeros(4, int)
    envs.reset()
    for episode in range(1, 60):
        with pytest.raises(KeyboardInterrupt):
            interrupt(0.002 + episode * 0.0001)
            while True:
                envs.step(actions)
        assert envs.reset()[0][:, -3:].tolist() == [[i, episode, 0] for i in range(4)]
        for t in range(1, 5):
            assert envs.step(actions)[0][:, -3:].tolist() == [[i, episode, t] for i in range(4)]


@pytest.mark.slow
def test_reset_after_ctrl_c_replaces_a_stuck_worker(build, process_backend, interrupt):
    envs = build(process_backend, [partial(Faulty, 0), partial(Faulty, 1, "step", "hang", at=1)])
    envs.set_attr("length", 7)
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(KeyboardInterrupt):
        interrupt(0.2)
        envs.step([0, 0])
    with pytest.raises(vecenv.VecEnvError, match=r"interrupted.*reset\(\)"):
        envs.step([0, 0])
    with pytest.warns(RuntimeWarning, match="restarting env 1"):
        assert envs.reset()[0].tolist() == [[0, 1, 0], [1, 0, 0]]
    assert envs.get_attr("length") == (7, 7) and envs.step([0, 0])[1].tolist() == [1, 1]


@pytest.mark.slow
def test_outlives_the_thread_that_made_it_and_idles(build):
    made = []
    thread = threading.Thread(target=lambda: made.append(build("shmem", counters([9, 9]))))
    thread.start(), thread.join()
    envs = made[0]
    envs.reset()
    for _ in range(200):
        envs.step([0, 0])
    workers = [psutil.Process(pid) for pid in envs.call("pid")]
    before = [sum(worker.cpu_times()[:2]) for worker in workers]
    time.sleep(1.5)
    assert all(sum(worker.cpu_times()[:2]) - used < 0.03 for worker, used in zip(workers, before, strict=True))
    assert envs.reset()[0].shape == (2, 3)


@pytest.mark.slow
@pytest.mark.posix
def test_a_hundred_runners_and_few_descriptors(tmp_path):
    run_script(
        tmp_path,
        """
        import resource, psutil, vecenv
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        before, kept = psutil.Process().num_fds(), []
        for i in range(100):
            with vecenv.make("CartPole-v1", 2, backend=("shmem", "subproc")[i % 2], context="fork") as envs:
                kept.append((envs, envs.reset(), envs.step(envs.action_space.sample())))
        assert psutil.Process().num_fds() == before
        with vecenv.make("CartPole-v1", 500, num_workers=7) as envs:
            envs.reset()
            assert envs.step(envs.action_space.sample())[0].shape == (500, 4)
        """,
    )


@pytest.mark.slow
@pytest.mark.posix
def test_large_observations_do_not_use_dev_shm(build):
    envs = build("shmem", counters([9] * 25, width=1_000_000))
    assert envs.reset()[0][:, 0].tolist() == list(range(25))
    worker = psutil.Process(envs.call("pid")[0])
    assert not [entry for entry in worker.memory_maps() if entry.path.startswith("/dev/shm")]


def test_what_cannot_fit_is_refused(build, backend):
    count = machine.available_memory() // 10**8 + 1
    with pytest.raises(MemoryError, match=r"need .* \(\d+ bytes\) of memory, and .* \(\d+ bytes\) is available"):
        build(backend, [partial(Unbuilt, spaces.MultiBinary(10**8))] * count)


class Unbuilt(Scripted):
    def __init__(self, space):
        self.observation_space, self.action_space = space, spaces.Discrete(2)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000", "a/memory.max": "900",
                     "a/memory.current": "500", "a/memory.stat": "inactive_file 100"}),
        ("1:cpu,cpuacct:/gone\n2:memory:/gone", {"cpu,cpuacct/cpu.cfs_quota_us": "100000",
         "cpu,cpuacct/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "600",
         "memory/memory.usage_in_bytes": "100"}),
    ],
)  # fmt: skip
def test_container_limits(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system.quotas, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system.quotas, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.usable_cores(), machine.available_memory()) == (1, 500)


@pytest.mark.slow
def test_close_after_the_exit_hook_closes_no_other_file(tmp_path):
    source = """
        import atexit, os

        @atexit.register
        def last():
            files = [open(os.devnull) for _ in range(12)]
            envs.close()
            print(len([os.fstat(file.fileno()) for file in files]))

        import vecenv
        envs = vecenv.make("CartPole-v1", 2)
    """
    assert run_script(tmp_path, source) == "12\n"
