"""Whatever the runner tries, only its speed changes."""

import itertools
import os
import time
from functools import partial

import numpy as np
import psutil
import pytest

import vecenv
from tests.envs import Counter, counters
from tests.support import assert_equals_loop, assert_same, eventually, run_script
from tests.systems import KILL, set_cores
from vecenv import system
from vecenv.system.thread_pools import OpenBLAS, OpenMP
from vecenv.workers.process.chooser import Chooser
from vecenv.workers.process.processes import ProcessSet
from vecenv.workers.process.tactics import APART, SLEEP, SPIN, TOGETHER, Place, Repertoire, Tactic

TACTICS = [SLEEP, SPIN, APART, TOGETHER, Tactic(True, Place.OWN, OpenMP()), Tactic(True, Place.OWN, OpenBLAS())]
RUNNERS = [("shmem", {}), ("subproc", {}), ("shmem", {"caller_steps": True})]


@pytest.fixture
def force(monkeypatch):
    """`force(tactics)` has every runner use them in turn, one for each step."""

    def force(tactics):
        turns = itertools.cycle(tactics)
        monkeypatch.setattr(Chooser, "choose", lambda *_: next(turns))

    return force


@pytest.fixture
def two_cores():
    """So that two workers have a core each."""
    if len(allowed := system.allowed_cores()) < 2:
        pytest.skip("needs two cores, and a system that can place processes")
    set_cores(allowed[:2])
    yield allowed[:2]
    set_cores(allowed)


class Whereabouts(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"core": system.core_finder()(), "allowed": len(system.allowed_cores()), "pid": os.getpid()}


def placed(build, **options):
    envs = build("shmem", [partial(Whereabouts, i, 10**6) for i in range(2)], **options)
    envs.reset()
    return envs, lambda: envs.step(np.zeros(2, int))[4]


@pytest.mark.parametrize(("backend", "options"), RUNNERS)
@pytest.mark.slow
def test_results_do_not_depend_on_the_tactic(build, force, backend, options):
    force([one for pair in itertools.product(TACTICS, repeat=2) for one in pair])  # every change from one to another
    factories = counters([2, 3, 5, 7])
    envs = build(backend, factories, **options)
    loop = assert_equals_loop(envs, factories, 72)
    for start, finish in [(envs.step_async, envs.step_wait), (envs.send, envs.recv)]:
        for _ in range(72):
            start(actions := envs.action_space.sample())
            assert_same(finish()[:4], loop.step(actions)[:4])


@pytest.mark.slow
@pytest.mark.posix
def test_nor_do_they_where_torchs_threads_are_really_parked_or_crowded(tmp_path, two_cores):
    pytest.importorskip("torch", "2.13")
    source = """
        import itertools, threading, torch, vecenv
        from tests.envs import counters
        from tests.support import assert_equals_loop
        from tests.workers.test_tactics import TACTICS
        from vecenv.system import thread_pools
        from vecenv.workers.process.chooser import Chooser
        from vecenv.workers.process.processes import ProcessSet
        from vecenv.workers.process.tactics import ALL_SLEEP

        torch.set_num_threads(2)
        total = (data := torch.rand(1 << 17)).sum()
        assert TACTICS[4].frees.active()
        turns = itertools.cycle(one for pair in itertools.product([*TACTICS, ALL_SLEEP], repeat=2) for one in pair)
        seen, wait = set(), ProcessSet.wait_for_all

        def choose(*_):
            assert data.sum() == total and torch.get_num_threads() == 2
            return next(turns)

        def watched(*arguments, **keywords):
            seen.update(one.name for one in threading.enumerate())
            if thread_pools._openmp().omp_get_level():
                seen.add("parked")
            return wait(*arguments, **keywords)

        Chooser.choose, ProcessSet.wait_for_all = choose, watched
        with vecenv.make(factories := counters([2, 3, 5, 7]), num_workers=2) as envs:
            assert_equals_loop(envs, factories, 98)
        print(*sorted(seen))
    """
    assert {"parked", "vecenv-crowd"} <= set(run_script(tmp_path, source).split())


@pytest.mark.parametrize(("backend", "options"), RUNNERS)
def test_every_way_of_stepping_tries_other_tactics(build, monkeypatch, backend, options):
    seen, steer = set(), ProcessSet.steer
    monkeypatch.setattr(ProcessSet, "steer", lambda self, tactic: (seen.add(tactic), steer(self, tactic)))
    envs, actions = build(backend, counters([3] * 4), **options), np.zeros(4, int)
    collector = vecenv.Collector(envs)
    for step in [
        lambda: collector.collect(steps=40),
        lambda: envs.step(actions),
        lambda: envs.step([0], env_ids=[3]),
        lambda: (envs.step_async(actions), envs.step_wait()),
        lambda: (envs.send(actions), envs.recv()),
    ]:
        seen.clear()
        deadline = time.monotonic() + 30
        while len(seen) < 2:
            assert time.monotonic() < deadline
            step()


@pytest.mark.posix
@pytest.mark.slow
def test_workers_go_where_they_are_told_and_no_env_runs_confined(build, force, two_cores):
    envs, step = placed(build, max_restarts=1)
    pids = step()["pid"].tolist()
    force(TACTICS)
    for _ in range(60):
        info = step()
        assert info["allowed"].tolist() == [2, 2] and info["pid"].tolist() == pids
        assert system.allowed_cores() == two_cores
    for tactic in SPIN, APART:
        force([tactic])
        assert eventually(lambda: step()["core"].tolist() == two_cores)
    force([TOGETHER])
    for core in two_cores:
        os.sched_setaffinity(0, {core})
        assert eventually(lambda: step()["core"].tolist() == [core, core])  # noqa: B023
    os.sched_setaffinity(0, two_cores)
    os.kill(pids[0], KILL)
    force([APART])
    with pytest.warns(RuntimeWarning, match="restarting"):
        step()
    worker = psutil.Process(envs.call("pid")[0])
    assert eventually(lambda: step() and not time.sleep(0.005) and worker.cpu_affinity() == two_cores[:1])


@pytest.mark.slow
def test_idle_workers_use_no_cpu_and_may_run_anywhere(build, force, two_cores):
    envs, step = placed(build)
    workers = [psutil.Process(pid) for pid in envs.call("pid")]

    def resting():
        before = [(one.cpu_times(), one.num_ctx_switches()) for one in workers]
        time.sleep(0.1)
        return before == [(one.cpu_times(), one.num_ctx_switches()) for one in workers]

    for tactic in SPIN, APART, TOGETHER:
        force([tactic])
        step(), step()
        assert eventually(resting, 2)
        assert [one.cpu_affinity() for one in workers] == [two_cores] * 2


def test_only_tactics_that_could_win_are_offered():
    assert {TOGETHER, APART} < set(Repertoire(2, homes=True, movable=True).offers(1e-3))
    assert not {TOGETHER, APART} & set(Repertoire(64, homes=False, movable=True).offers(1e-3))
    assert TOGETHER not in Repertoire(2, homes=False, movable=False).offers(1e-3)


@pytest.mark.posix
@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "2.5.0", reason="its OpenBLAS hides the call that ends them")
def test_numpys_threads_are_ended_only_where_no_other_thread_could_use_them(tmp_path, two_cores):
    out = run_script(
        tmp_path,
        """
        import threading, numpy as np, psutil, threadpoolctl
        from vecenv.system.thread_pools import OpenBLAS
        threadpoolctl.threadpool_limits(2)
        a, threads, pool = np.random.rand(300, 300), psutil.Process().num_threads, OpenBLAS()
        product, settings = a @ a, threadpoolctl.threadpool_info()
        if [(one["internal_api"], one.get("threading_layer")) for one in settings] != [("openblas", "pthreads")]:
            print("another BLAS")
            sys.exit()
        from tests.support import eventually
        assert pool.active() and pool.without(lambda _: eventually(lambda: threads() == 1), 0) and not pool.active()
        assert (a @ a).tobytes() == product.tobytes() and threads() > 1
        assert threadpoolctl.threadpool_info() == settings
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        before = threads()
        assert not pool.active() and pool.without(lambda _: threads(), 0) == before
        """,
    )
    if "another BLAS" in out:
        pytest.skip("NumPy does not use OpenBLAS's own threads")


@pytest.mark.slow
def test_torchs_threads_are_parked_and_left_as_they_were(tmp_path, two_cores):
    if pytest.importorskip("torch").__version__ < "2.13":
        pytest.skip("an older torch may come with an OpenMP that cannot end its threads, as 2.4 does")
    run_script(
        tmp_path,
        """
        import os, threading, time
        from unittest import mock
        os.environ["GOMP_SPINCOUNT"] = "infinite"
        import numpy as np, psutil, torch, vecenv
        from tests.envs import counters
        from tests.interrupts import each_interrupt
        from tests.support import eventually
        from vecenv.system import thread_pools
        from vecenv.workers.process.chooser import Chooser
        from vecenv.workers.process.tactics import ALL_SLEEP

        torch.set_num_threads(2)
        threads, data = psutil.Process().num_threads, torch.rand(1 << 17)
        thread_pools.OpenMP.end()
        before = threads()
        assert not thread_pools.OpenMP().active() and eventually(lambda: threads() == before)  # none is left behind
        total, pool = data.sum(), thread_pools.OpenMP()
        thread_pools.OpenBLAS.end()

        def others_cpu(seconds):
            start = time.process_time()
            time.sleep(seconds)
            return time.process_time() - start

        def as_it_was():
            return torch.get_num_threads() == 2 and not thread_pools._openmp().omp_get_level() and data.sum() == total

        assert pool.active() and pool.without(others_cpu, 0.2) < 0.005 < others_cpu(0.2) and as_it_was()
        for ctrl_c in each_interrupt():
            with ctrl_c:
                pool.without(time.sleep, 0)
            assert as_it_was()

        # A thread that has no pool is given none, and nor is a forked child.
        counts = []
        other = threading.Thread(target=lambda: counts.extend([threads(), pool.without(lambda _: threads(), 0)]))
        other.start(), other.join()
        assert counts[0] == counts[1]
        if not (pid := os.fork()):
            os._exit(thread_pools.OpenMP().active())
        assert os.waitpid(pid, 0)[1] == 0 and as_it_was()

        # Beside a crowd the threads rest after an operation. It leaves when it is not kept, or with its runner.
        crowd, before = thread_pools.Crowd(), threads()
        assert eventually(lambda: crowd.keep() or (as_it_was() and others_cpu(0.05) < 0.002))
        assert eventually(lambda: threads() == before) and as_it_was() and others_cpu(0.2) > 0.005
        with mock.patch.object(Chooser, "choose", lambda *_: ALL_SLEEP), vecenv.make("CartPole-v1") as envs:
            envs.reset()
            envs.step(np.zeros(1, int))
            assert threading.active_count() == 2
        assert threading.active_count() == 1 and eventually(lambda: threads() == before)

        # A runner finds the pool by itself.
        parked, without = [], thread_pools.OpenMP.without
        thread_pools.OpenMP.without = lambda *arguments: (parked.append(1), without(*arguments))[1]
        with vecenv.ShmemVectorEnv(counters([3, 4])) as envs:
            envs.reset()
            while len(parked) < 2:
                envs.step(np.zeros(2, int))
                assert as_it_was()
        """,
    )


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "bench"])
def test_a_forked_process_finds_the_pool_that_is_its_own(tmp_path, two_cores, start):
    if pytest.importorskip("torch").__version__ < "2.13":
        pytest.skip("an older torch may come with an OpenMP that cannot end its threads, as 2.4 does")
    source = f"""
        import os
        if {start == "bench"}:
            import torch, vecenv.cli.bench.hosts
        if not (pid := os.fork()):
            from vecenv.system import thread_pools
            import torch
            torch.set_num_threads(2)
            torch.rand(1 << 17).sum()
            os._exit(not thread_pools.OpenMP().active())
        assert os.waitpid(pid, 0)[1] == 0
    """
    run_script(tmp_path, source)
