import os
import sys

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.envs import Counter, Faulty, counters, one_faulty, strike
from tests.support import MODES, alive, eventually
from tests.systems import KILL
from vecenv.system.features import ORDERED_STORES

NEXT, SAME, DISABLED = MODES


@pytest.fixture
def budget(tmp_path):
    def budget(strikes):
        for i in range(strikes):
            (tmp_path / str(i)).touch()
        return tmp_path

    return budget


# The whole table runs on shmem, and a diagonal of it on the backends that differ only in transport.
DIAGONAL = [("raise", SAME), ("segfault", NEXT), ("hang", DISABLED)]
LOSSES = [
    *(("shmem", fault, mode) for fault, _ in DIAGONAL for mode in MODES),
    *(("dummy", "raise", mode) for mode in MODES),
    *(("subproc", *case) for case in DIAGONAL),
    *(pytest.param("ray", *case, marks=pytest.mark.xdist_group("ray")) for case in DIAGONAL),
]


@pytest.mark.parametrize(("backend", "fault", "mode"), LOSSES, indirect=["backend"])
@pytest.mark.slow
def test_lost_envs_are_truncated_and_rebuilt(build, backend, budget, fault, mode):
    factories = one_faulty(length=9, phase="step", fault=fault, at=1, budget=budget(1))
    factories = [lambda f=f: f(width=39_000) for f in factories]
    envs = build(backend, factories, max_restarts=1, autoreset_mode=mode, env_timeout=0.5 if fault == "hang" else None)
    envs.reset(seed=0)
    envs.set_attr("length", [5, 6, 7, 8])
    envs.set_reset_options({"level": 2})
    envs.step([0] * 4)[0][:] = -1
    with pytest.warns(RuntimeWarning, match="restarting.*env 3, in step"):
        obs, reward, terminated, truncated, info = envs.step([0] * 4)
    lost = [False, False, fault != "raise", True]
    assert truncated.tolist() == info["restarted"].tolist() == lost and not terminated.any()
    assert reward.tolist() == [0.0 if gone else 2.0 for gone in lost]
    assert (info["final_obs"] if mode is SAME else obs)[3][-3:].tolist() == [3, 0, 1]
    if mode is DISABLED:
        envs.reset(options={"reset_mask": truncated, "level": 2})
    obs, _, _, _, info = envs.step([0] * 4)
    assert "restarted" not in info
    assert obs[3, :3].tolist() == [3, 0, int(mode is not NEXT)] and obs[0, 2] == 3
    assert envs.get_attr("length") == (5, 6, 7, 8)
    [(seed, options)] = envs.get_attr("resets")[3]
    assert seed not in (None, 0, 1, 2, 3) and options == {"level": 2}


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.parametrize(("fault", "error"), [("raise", ZeroDivisionError), ("os_exit", vecenv.WorkerDied)])
@pytest.mark.slow
def test_failures_in_a_row_run_out(build, budget, fault, error):
    folder = budget(9)
    envs = build("shmem", one_faulty(phase="step", fault=fault, budget=folder), max_restarts=2)
    envs.reset()
    with pytest.raises(error, match="max_restarts=2"):
        for _ in range(20):
            envs.step([0] * 4)
    assert len(list(folder.iterdir())) == 6


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_a_good_step_clears_the_count(build, budget):
    folder = budget(4)
    envs = build("shmem", one_faulty(phase="step", fault="os_exit", at=1, budget=folder), max_restarts=1)
    envs.reset()
    assert sum("restarted" in envs.step([0] * 4)[4] for _ in range(16)) == 4


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.parametrize("fault", ["raise", "os_exit"])
@pytest.mark.parametrize("phase", ["reset", "autoreset"])
@pytest.mark.slow
def test_a_failed_reset_is_done_again(build, budget, phase, fault):
    envs = build("shmem", one_faulty(length=1, phase=phase, fault=fault, budget=budget(1)), max_restarts=1)
    obs, info = envs.reset(seed=10)
    if phase == "autoreset":
        envs.step([0] * 4)
        obs, _, _, truncated, info = envs.step([0] * 4)
        assert not truncated.any()
    assert info["restarted"][3] and obs[:, 2].tolist() == [0] * 4
    assert envs.np_random_seed[3] != 13 and (phase == "autoreset" or envs.np_random_seed[2] == 12)


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_idle_death_then_call_and_first_ready(build, process_backend):
    envs = build(process_backend, counters([9] * 4), max_restarts=1)
    envs.reset()
    kill_first_worker(envs)
    assert envs.get_attr("index") == (0, 1, 2, 3)
    envs.send([0] * 4)
    assert envs.recv()[3].tolist() == [True, True, False, False]


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_a_call_that_kills_is_raised_and_the_envs_go_on(build):
    envs = build("shmem", one_faulty(phase="call", fault="segfault"), max_restarts=1)
    envs.reset()
    with pytest.raises(vecenv.WorkerDied, match="env 3, in call"):
        envs.call("poke")
    assert envs.step([0] * 4)[4]["restarted"].tolist() == [False, False, True, True]


def kill_first_worker(envs):
    os.kill(pid := envs.call("run", lambda env: os.getpid())[0], KILL)
    assert eventually(lambda: not alive(pid))


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.parametrize("name", ["subproc", "shmem"])
@pytest.mark.slow
def test_an_ended_env_keeps_its_final_state_through_a_death(build, name):
    envs = build(name, counters([1, 9]), max_restarts=1, autoreset_mode=DISABLED, num_workers=1)
    envs.reset()
    envs.step([0, 0])
    kill_first_worker(envs)
    assert envs.reset(options={"reset_mask": np.array([False, True])})[0].tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(gym.error.ResetNeeded, match="env 0"):
        envs.step([0, 0])


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_a_rebuilt_env_can_render(build):
    envs = build("shmem", [lambda: gym.wrappers.OrderEnforcing(Counter(7))], max_restarts=1)
    envs.reset()
    kill_first_worker(envs)
    assert envs.step([0])[3].all() and envs.render()[0].max() == 7


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.slow
def test_a_rebuild_that_hangs_is_bounded(build, tmp_path, monkeypatch):
    def factory():
        if (tmp_path / "built").exists():
            strike("hang")
        (tmp_path / "built").touch()
        return Faulty(0, "step", "raise")

    monkeypatch.setattr("vecenv.runner.restarts._REBUILD_FACTOR", 0)
    monkeypatch.setattr("vecenv.runner.restarts._REBUILD_SECONDS", 0.5)
    envs = build("shmem", [factory], max_restarts=1, env_timeout=0.5)
    envs.reset()
    with pytest.raises(vecenv.EnvTimeout, match="env 0, in construct(?s:.*)in factory"):
        envs.step([0])


@pytest.mark.filterwarnings("ignore:restarting", "ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("context", [None, "fork", "forkserver"])
@pytest.mark.slow
def test_a_new_worker_starts_as_the_first_did(build, monkeypatch, tmp_path, context):
    def surroundings(env):
        return os.getcwd(), os.environ.get("LEVEL"), os.environ.get("LATER"), sys.path, sys.argv

    monkeypatch.setenv("LEVEL", "first")
    envs = build("shmem", counters([9]), max_restarts=1, context=context)
    [before] = envs.call("run", surroundings)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "second"), monkeypatch.setenv("LATER", "1")
    monkeypatch.syspath_prepend(tmp_path), monkeypatch.setattr(sys, "argv", ["other"])
    kill_first_worker(envs)
    assert envs.call("run", surroundings) == (before,) and before[1] == "first"


@pytest.mark.skipif(not ORDERED_STORES, reason="needs the mailboxes")
@pytest.mark.slow
def test_the_usual_step_after_a_fatal_call_is_not_given_the_rebuilds_reply(build):
    factories = one_faulty(length=99, phase="call", fault="sigkill")
    envs, actions = build("shmem", factories, max_restarts=1, info_keys=()), np.zeros(4, int)
    envs.reset()
    for _ in range(3):
        envs.step(actions)
    with pytest.warns(RuntimeWarning, match="restarting"), pytest.raises(vecenv.WorkerDied):
        envs.call_at([3], "poke")
    # As after any quick call, so that the new worker answers through its mailbox.
    waiter = envs._dispatcher.pool._processes.waiter
    waiter._watch(True)
    assert eventually(waiter.unread)
    obs, _, _, truncated, info = envs.step(actions)
    assert obs[:, 2].tolist() == [4, 4, 3, 3]
    assert truncated.tolist() == info["restarted"].tolist() == [False, False, True, True]
