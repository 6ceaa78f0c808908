"""Workers start from wherever users run Python."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
import threadpoolctl

import vecenv
from tests.envs import Counter, counters
from tests.support import run_script, slow

IN_MAIN = """
import dataclasses, gymnasium as gym, vecenv

@dataclasses.dataclass
class Note:
    text: str

class Oops(Exception):
    pass

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(9)
    def reset(self, *, seed=None, options=None):
        return 7, {"note": Note("hello")}
    def step(self, action):
        raise Oops()

gym.register("Mine-v0", Mine)
with vecenv.ShmemVectorEnv([lambda: gym.make("Mine-v0")] * 2, context=CONTEXT) as envs:
    obs, info = envs.reset()
    try:
        envs.step([0, 0])
    except Oops:
        print(obs.tolist(), info["note"][1] == Note("hello"))
"""


@pytest.mark.parametrize("context", [None, "fork"])
@pytest.mark.slow
def test_unguarded_script(tmp_path, context):
    assert run_script(tmp_path, IN_MAIN.replace("CONTEXT", repr(context))) == "[7, 7] True\n"


@pytest.mark.slow
def test_python_dash_c(tmp_path):
    command = [sys.executable, "-c", IN_MAIN.replace("CONTEXT", "None")]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60) == "[7, 7] True\n"


@pytest.mark.slow
def test_notebook_kernel(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(cwd=str(tmp_path))
    client, messages = manager.blocking_client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        client.execute_interactive(IN_MAIN.replace("CONTEXT", "None"), timeout=60, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "[7, 7] True" in "".join(message["content"].get("text", "") for message in messages)


@pytest.mark.slow
def test_workers_import_only_what_their_env_needs(tmp_path):
    (tmp_path / "heavy.py").write_text("import torch, gymnasium\nclass Heavy(gymnasium.Env): pass")
    source = """
        import sys, threading, vecenv
        assert not {"torch", "numba", "ray", "h5py"} & set(sys.modules)
        import ale_py, heavy, gymnasium as gym
        gym.register("Heavy-v0", heavy.Heavy)
        gym.register("Locked-v0", "x:y", kwargs={"lock": threading.Lock()})

        class Spy(gym.Wrapper):
            def loaded(self):
                return "torch" in sys.modules

        with vecenv.ShmemVectorEnv([lambda: Spy(gym.make("ALE/Pong-v5"))] * 2, num_workers=1) as envs:
            print(envs.call("loaded"))
    """
    assert run_script(tmp_path, source) == "(False, False)\n"


def start_a_process(env):
    child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(0,))
    child.start(), child.join()
    return child.exitcode


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("context", [None, "fork", slow("spawn"), "forkserver"])
@pytest.mark.parametrize("name", [slow("subproc"), "shmem"])
@pytest.mark.slow
def test_contexts(build, name, context):
    np.random.seed(0)
    envs = build(name, counters([9, 9]), context=context)
    envs.reset()
    assert envs.step([1, 2])[1].tolist() == [1.01, 1.02]
    assert len({os.getpid(), *envs.call("pid")}) == 3
    assert len({np.random.random(), *envs.call("run", lambda env: np.random.random())}) == 3
    threads = envs.call("run", lambda env: {pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
    assert threads == ({1}, {1})
    assert envs.call_at([0], "run", start_a_process) == (0,)


@pytest.mark.parametrize(("threads", "expected"), [(2, "2"), (None, "5")])
def test_worker_threads(build, monkeypatch, threads, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    envs = build("shmem", counters([9]), worker_threads=threads, context=None)
    assert envs.call("run", lambda env: os.environ["OMP_NUM_THREADS"]) == (expected,)


def test_workers_start_side_by_side(build, process_backend, tmp_path):
    def meet(i):
        (tmp_path / str(i)).touch()
        while len(list(tmp_path.iterdir())) < 3:
            time.sleep(0.01)
        return Counter(i)

    assert build(process_backend, [partial(meet, i) for i in range(3)], num_workers=3).get_attr("index") == (0, 1, 2)


def test_unpicklable_factory_is_named(build, process_backend):
    lock = threading.Lock()
    with pytest.raises(vecenv.EnvError, match="env 1, in construct: its factory.*_thread.lock.*context='fork'"):
        build(process_backend, [Counter, lambda: lock and Counter()])


@pytest.mark.slow
def test_a_class_of_the_script_is_not_overwritten_by_its_return(tmp_path):
    source = """
        import vecenv
        from tests.envs import Counter
        LIMIT = 1

        class Config:
            level = 1
            def limit(self):
                return LIMIT

        with vecenv.ShmemVectorEnv([lambda: Counter(Config.level)]) as envs:
            Config.level = LIMIT = 5
            [back] = envs.call("run", lambda env: Config())
            print(type(back) is Config, Config.level, Config().limit())
            LIMIT = 6
            print(Config().limit())
    """
    assert run_script(tmp_path, source) == "True 5 5\n6\n"


@pytest.mark.slow
def test_closed_standard_input(tmp_path):
    source = """
        import os, vecenv
        os.close(0)
        print(vecenv.make("CartPole-v1", 2).reset()[0].shape)
    """
    assert run_script(tmp_path, source) == "(2, 4)\n"


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_a_forked_worker_leaves_the_parents_garbage_alone(build, tmp_path):
    class Client:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    gc.disable()
    try:
        client = Client()
        client.itself = client
        del client
        build("shmem", [Counter], context="fork").call("run", lambda env: gc.collect())
    finally:
        gc.enable()
    gc.collect()
    assert os.listdir(tmp_path) == [str(os.getpid())]


def variables_of(env):
    """As the process began with them, and its parent."""
    process = psutil.Process()
    return process.environ().get("DEVICE"), os.environ["OMP_NUM_THREADS"], process.ppid()


@pytest.mark.parametrize(
    ("given", "expected"),
    [slow([{"DEVICE": "0"}, {"DEVICE": "1"}], "0101"), slow(lambda number: {"DEVICE": str(number)}, "0123"),
     slow({"DEVICE": "7"}, "7777")],
)  # fmt: skip
def test_each_worker_starts_with_its_variables_and_so_does_its_replacement(build, given, expected):
    envs = build("shmem", counters([9] * 4), num_workers=4, worker_env_vars=given, max_restarts=1)
    with pytest.warns(RuntimeWarning), pytest.raises(vecenv.WorkerDied, match="exit code 7"):
        envs.call_at([3], "run", lambda env: os._exit(7))
    assert envs.call("run", variables_of) == tuple((device, "1", os.getpid()) for device in expected)


@pytest.mark.slow
def test_actors_get_their_variables():
    given = [{"OMP_NUM_THREADS": "3"}, {"OMP_NUM_THREADS": "4"}]
    with vecenv.Actors(counters([9, 9]), num_workers=2, worker_env_vars=given) as actors:
        assert actors.call("run", lambda env: os.environ["OMP_NUM_THREADS"]) == ("3", "4")


@pytest.mark.parametrize("given", [{"A": 0}, [], "A=0", lambda number: None, {"A=": "0"}])
def test_bad_variables_are_refused(build, given):
    with pytest.raises((TypeError, ValueError), match="worker_env_vars"):
        build("shmem", [Counter], worker_env_vars=given)
    with pytest.raises(ValueError, match="worker_env_vars cannot be set by the dummy backend"):
        build("dummy", [Counter], worker_env_vars={})


@pytest.mark.slow
def test_more_workers_than_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setenv("VECENV_AVAILABLE_MEMORY", "4e9")
    with pytest.raises(MemoryError, match="100000 workers need"):
        vecenv.make(Counter, 10**5, num_workers=10**5)


@pytest.mark.slow
@pytest.mark.posix
def test_a_start_that_runs_out_of_descriptors_leaves_nothing(tmp_path):
    source = """
        import resource, psutil, vecenv
        before = psutil.Process().num_fds()
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        try:
            vecenv.make("CartPole-v1", 20, num_workers=20)
        except OSError as error:
            print(error.strerror, psutil.Process().children(), psutil.Process().num_fds() - before)
    """
    assert run_script(tmp_path, source) == "Too many open files [] 0\n"
