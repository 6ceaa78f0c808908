"""A second thread reaches the envs, or closes the runner, while the first steps."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError

import vecenv
from tests.envs import counters, one_faulty
from tests.support import alive

ZEROS = np.zeros(4, int)


def lockstep(envs):
    while True:
        yield envs.step(ZEROS)[0]


def in_halves(envs):
    while True:
        envs.step_async(ZEROS)
        yield envs.step_wait()[0]


def first_ready(envs):
    """Some env is in flight at every moment."""
    envs.send(ZEROS)
    while True:
        obs, *_, info = envs.recv(1)
        envs.send([0], info["env_id"])
        yield obs


def curriculum(envs):
    for level in range(20):
        time.sleep(0.001)
        envs.set_attr("length", 10**9 + level)
        envs.set_reset_options({"level": level})
        assert envs.get_attr("length") == (10**9 + level,) * 4
        assert envs.call_at([2], "run", lambda env: env.index) == (2,)


@pytest.mark.parametrize("way", [lockstep, in_halves, first_ready])
def test_a_curriculum_thread_comes_between_steps(build, backend, way):
    envs, steps = build(backend, counters([10**9] * 4)), [0] * 4
    envs.reset()
    with ThreadPoolExecutor(1) as pool:
        done, batches = pool.submit(curriculum, envs), way(envs)
        while not done.done():
            for i, episode, t in next(batches).tolist():
                steps[i] += 1
                assert (episode, t) == (0, steps[i])
        done.result()
    assert sum(steps) > 1


def test_a_curriculum_thread_beside_a_collector(build):
    envs = build("shmem", counters([10**9] * 4))
    collector = vecenv.Collector(envs, seed=0)
    with ThreadPoolExecutor(1) as pool:
        done, steps = pool.submit(curriculum, envs), 0
        while not done.done():
            steps += collector.collect(steps=40).steps
        done.result()
    assert sum(envs.get_attr("t")) == steps


def test_a_waiting_thread_gets_the_next_turn(build):
    envs = build("dummy", counters([10**9] * 4, delay=0.005))
    envs.reset()
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(lambda: [time.sleep(0.001) or envs.get_attr("t")[0] for _ in range(10)])
        while not seen.done():
            envs.step(ZEROS)
    assert np.median(np.diff(seen.result())) <= 2


@pytest.mark.slow
def test_close_ends_another_threads_wait(build, process_backend):
    envs = build(process_backend, one_faulty(phase="step", fault="hang"))
    envs.reset()
    pids = envs.call("pid")
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(envs.step, ZEROS)
        time.sleep(0.2)
        envs.close(terminate=True)
        assert isinstance(step.exception(10), ClosedEnvironmentError)
    assert not any(map(alive, pids))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.posix
def test_a_fork_during_another_threads_step_does_not_inherit_its_turn(build):
    envs = build("dummy", counters([9] * 4, delay=0.1))
    envs.reset()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(envs.step, ZEROS)
        time.sleep(0.1)
        if (pid := os.fork()) == 0:
            os._exit(int(envs.reset()[0][0, 1]))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
