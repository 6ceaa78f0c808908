"""`caller_steps=True`: the first group in the caller's process, and the others in workers."""

import gc
import os
from functools import partial

import numpy as np
import pytest

import vecenv
from tests.envs import Faulty, counters, one_faulty
from tests.support import MODES, assert_equals_loop
from tests.systems import open_files
from vecenv.runner.backends import env_factory


@pytest.fixture
def mixed(build):
    return partial(build, "shmem", caller_steps=True)


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize(
    ("factories", "mode"),
    [([env_factory("CartPole-v1")] * 5, MODES[0]), (counters([2, 3, 4, 5, 7], width=39_000), MODES[1])],
)
@pytest.mark.slow
def test_equals_a_loop(mixed, factories, mode, workers):
    assert_equals_loop(mixed(factories, autoreset_mode=mode, num_workers=workers), factories, 100)


def test_only_the_first_group_is_here_and_first_ready_serves_both(mixed):
    envs = mixed(counters([10**6] * 4))
    assert envs.num_workers == 2 and [pid == os.getpid() for pid in envs.call("pid")] == [True, True, False, False]
    envs.reset()
    ids, steps = np.arange(4), np.zeros(4, int)
    while steps.min() < 20:
        envs.send(np.zeros(len(ids), int), ids)
        obs, _, _, _, info = envs.recv(wait_num=1)
        ids = info["env_id"]
        steps[ids] += 1
        assert obs.tolist() == [[i, 0, steps[i]] for i in ids]


@pytest.mark.parametrize(("culprit", "fault", "error"), [(0, "raise", ZeroDivisionError), (3, "sigkill", RuntimeError)])
@pytest.mark.slow
def test_failures_are_named_and_restarted(mixed, culprit, fault, error):
    factories, actions = one_faulty(culprit, length=9, phase="step", fault=fault, at=4), np.zeros(4, int)
    envs, patient = mixed(factories), mixed(factories, max_restarts=1)
    for runner in (envs, patient):
        runner.reset()
        for _ in range(4):
            runner.step(actions)
    with pytest.raises(error) as caught:
        envs.step(actions)
    assert caught.value.env_ids == [culprit]
    with pytest.warns(RuntimeWarning, match="restarting"):
        obs, _, _, truncated, info = patient.step(actions)
    assert truncated[culprit] and info["restarted"][culprit] and obs[[culprit, 1], 2].tolist() == [4, 5]


def test_reset_after_ctrl_c_in_the_callers_own_env(mixed):
    def interrupt(env):
        def step(action):
            del env.step
            raise KeyboardInterrupt

        env.step = step

    envs, actions = mixed(counters([9] * 4)), np.zeros(4, int)
    envs.reset()
    envs.step(actions)
    envs.call_at([1], "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        envs.step(actions)
    assert envs.reset()[0].tolist() == [[i, 1, 0] for i in range(4)]
    assert envs.step(actions)[0].tolist() == [[i, 1, 1] for i in range(4)]


def test_the_callers_envs_are_closed(mixed):
    with pytest.raises(ZeroDivisionError):
        mixed([partial(Faulty, 0, "close", "raise"), partial(Faulty, 1)]).close()


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="env_timeout=1.*caller_steps=True"):
        vecenv.make("CartPole-v1", 2, caller_steps=True, env_timeout=1)
    with pytest.raises(TypeError, match="caller_steps must be True or False, got 'no'"):
        vecenv.make("CartPole-v1", 2, caller_steps="no")
    with pytest.raises(TypeError, match="caller_steps=True.*backend='shmem'"):
        vecenv.make("CartPole-v1", 2, backend="subproc", caller_steps=True)


@pytest.mark.slow
def test_a_wait_that_the_callers_envs_outlast_still_returns(mixed):
    envs = mixed([*counters([9], delay=0.5), *counters([9])])
    envs.reset()
    envs.step_async([0, 0])
    assert envs.step_wait(0.05)[1].tolist() == [1, 1]


@pytest.mark.slow
def test_close_frees_the_block(mixed):
    gc.collect()
    before = open_files()
    envs = mixed(counters([9] * 2, width=39_000))
    envs.reset()
    envs.close()
    assert open_files() == before
