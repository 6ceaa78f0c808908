"""What is particular to the Ray runner. It shares the other backends' tests through the `backend` fixtures."""

import builtins
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import psutil
import pytest

import vecenv
from tests.envs import Counter, Parent, counters, one_faulty
from tests.ray_cluster import add_node, private_home
from tests.runner.test_closing import Closer, closed
from tests.runner.test_faults import FAULTS
from tests.support import alive, eventually, printed, run_script

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]


@pytest.mark.parametrize("fault", ["stubborn", "segfault", "os_exit", "hang_with_gil"])
def test_faults_are_named(build, fault):
    expected, words = FAULTS[fault]
    envs = build("ray", one_faulty(phase="step", fault=fault), env_timeout=1, num_workers=1)
    envs.reset()
    with pytest.raises(expected) as caught:
        envs.step([0] * 4)
    assert all(word in printed(caught.value) for word in ["env 3, in step", *words])


def test_close_frees_stuck_actors_and_leaves_ray():
    import ray

    factories = [partial(Parent, i, "step", "hang_with_gil") for i in range(5)]
    envs = vecenv.RayVectorEnv(factories, actor_options={"num_cpus": 2})
    assert envs.num_workers == 2 and eventually(lambda: "CPU" not in ray.available_resources())
    pids = [pid for some in envs.call("pids") for pid in some]
    envs.send([0] * 5)
    with pytest.warns(RuntimeWarning, match="still in step"):
        envs.close(timeout=0.5)
    assert not any(map(alive, pids))
    assert ray.is_initialized() and eventually(lambda: ray.available_resources().get("CPU") == 4)


def test_close_waits_for_working_envs_and_passes_over_a_hung_one(tmp_path):
    factories = [partial(Closer, 0, tmp_path, "hang"), partial(Closer, 1, tmp_path, "child", 6)]
    envs = vecenv.RayVectorEnv(factories, num_workers=1)
    with pytest.warns(RuntimeWarning, match="env 0 was still in close"):
        envs.close()
    assert closed(tmp_path) == [1]


def test_what_cannot_be_placed_is_an_error():
    with pytest.raises(vecenv.VecEnvError, match="cannot place.*'GPU': 1.*room for 0"):
        vecenv.make("CartPole-v1", backend="ray", actor_options={"num_gpus": 1})
    with pytest.raises(vecenv.VecEnvError, match="cannot place.*'rig': 1.*after 0.5 s"):
        vecenv.make("CartPole-v1", backend="ray", actor_options={"resources": {"rig": 1}}, placement_timeout=0.5)
    for name, value in {"max_task_retries": 1, "max_concurrency": 2, "get_if_exists": True}.items():
        with pytest.raises(ValueError, match=name):
            vecenv.make("CartPole-v1", backend="ray", actor_options={name: value})


def test_actors_reserve_only_what_is_asked(build):
    import ray

    options = {"memory": 2**20, "runtime_env": {"env_vars": {"RIG": "7"}}}
    envs = build("ray", counters([5]), actor_options=options)
    assert psutil.Process(envs.call("pid")[0]).environ()["RIG"] == "7"

    def reserved():
        free = ray.available_resources()
        return {name: total - free.get(name, 0) for name, total in ray.cluster_resources().items()}

    assert eventually(lambda: (reserved()["memory"], reserved()["CPU"]) == (2**20, 0))


ABANDONED = """
import functools, ray, vecenv
from tests.envs import Parent
from vecenv.integrations.ray import ShardedReplay

def refuses(use):
    try:
        use()
    except RuntimeError as error:
        return "Ray was shut down" in str(error)

envs = vecenv.RayVectorEnv([functools.partial(Parent, 0, "step", "hang_with_gil")])
replay = ShardedReplay(1, 10, envs.single_observation_space, envs.single_action_space)
pids = envs.call("pids")[0]
ray.shutdown()
assert refuses(envs.reset) and refuses(replay.ids) and not ray.is_initialized()
ray.init()
assert refuses(envs.reset) and refuses(replay.ids)
envs.close(), replay.close()
print("pids", *pids)
"""


def test_what_outlives_its_ray_says_so_and_leaves_no_process(cluster):
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    done = subprocess.run([sys.executable, "-c", ABANDONED], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    pids = [int(pid) for pid in done.stdout.partition("pids")[2].split()[:3]]
    try:
        assert len(pids) == 3 and eventually(lambda: not any(map(alive, pids)), 15)
    finally:
        for pid in filter(alive, pids):
            os.kill(pid, signal.SIGKILL)


def test_with_no_ray_the_runner_starts_a_private_one(tmp_path):
    import ray

    if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 59):
        pytest.skip("an older Ray is never started")
    source = """
        import psutil, ray, vecenv
        with vecenv.make("CartPole-v1", 64, backend="ray") as envs:
            print(envs.reset()[0].shape, envs.num_workers == ray.cluster_resources()["CPU"])
        pids = {child.pid for child in psutil.Process().children(recursive=True)}
        sockets = [one for one in psutil.net_connections() if one.pid in pids]
        hosts = {one.laddr.ip.removeprefix("::ffff:") for one in sockets if one.status == "LISTEN"}
        print(ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN, *hosts)
    """
    with private_home():
        assert run_script(tmp_path, source).splitlines()[-2:] == ["(64, 4) True", "True 127.0.0.1"]


def test_a_frozen_actor_is_timed_out_and_replaced(build, monkeypatch):
    monkeypatch.setattr("vecenv.workers.ray.pool._FROZEN", 2.0)
    envs = build("ray", counters([9]), env_timeout=0.5, max_restarts=1)
    envs.reset()
    worker = psutil.Process(envs.call("pid")[0])
    actor = worker.parent()
    actor.suspend()
    try:
        with pytest.warns(RuntimeWarning, match="restarting env 0.*actor gave no answer within env_timeout=0.5"):
            assert envs.step([0])[4]["restarted"].tolist() == [True]
        assert envs.call("pid")[0] != worker.pid
    finally:
        if alive(actor.pid):
            actor.resume()
    assert eventually(lambda: not alive(actor.pid) and not alive(worker.pid), 20)


def test_a_node_is_removed_in_mid_collection(cluster, build):
    node = add_node(cluster, resources={"rig": 1})
    rigged = build("ray", counters([5]), actor_options={"resources": {"rig": 1}})
    envs = build("ray", counters([5] * 4), max_restarts=1)
    rigged.reset()
    pids = envs.call("pid")
    buffer = vecenv.ReplayBuffer(1000, envs.single_observation_space, envs.single_action_space)
    calls = []

    def policy(obs):
        calls.append(len(obs))
        if len(calls) == 13:
            cluster.remove_node(node, allow_graceful=False)
            assert eventually(lambda: not all(map(alive, pids)), 30)
        return obs[:, 0] * 10 + obs[:, 2]

    with pytest.warns(RuntimeWarning, match="restarting"):
        stats = vecenv.Collector(envs, policy, buffer).collect(steps=200)
    rows = buffer.get(buffer.ids(), n_step=3)
    assert stats.restarts == 2 and set(stats.episode_lengths) == {5} and len(rows.obs) == stats.steps
    assert (rows.obs[:, 0] == rows.env_id).all() and (rows.action == rows.env_id * 10 + rows.obs[:, 2]).all()
    assert (rows.next_obs - rows.obs == np.outer(rows.steps, [0, 0, 1])).all()
    assert os.getpid() not in envs.call("pid")
    with pytest.raises(vecenv.WorkerDied, match="env 0"):
        rigged.step([0])


def test_each_worker_has_its_variables(build):
    envs = build("ray", counters([9, 9]), worker_env_vars=lambda number: {"DEVICE": str(number)})
    assert envs.call("run", lambda env: os.environ["DEVICE"]) == ("0", "1")


def test_envs_that_wait_do_so_side_by_side():
    class Meeting(Counter):
        def step(self, action):
            vars(builtins).setdefault("barrier", threading.Barrier(6)).wait(30)
            return super().step(action)

    with vecenv.make(Meeting, 6, backend="ray", num_workers=1, threaded=True) as envs:
        envs.reset()
        envs.send([0] * 6)
        assert envs.recv()[4]["env_id"].tolist() == list(range(6))
