"""Envs that wait: on threads, on an event loop, or in forks that a worker makes when it finds out."""

import asyncio
import atexit
import http.client
import http.server
import os
import random
import signal
import socket
import subprocess
import tempfile
import threading
import time
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support import alive, slow
from tests.systems import press_ctrl_c
from vecenv.system.features import LINUX

forking = pytest.mark.skipif(not LINUX, reason="only there do workers fork")


class Simulator(http.server.BaseHTTPRequestHandler):
    """GET /env/t answers 100 * env + t, once that env's gate is open."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        env, t = map(int, self.path.split("/")[1:])
        if env in self.server.held:
            self.server.gate.wait(30)
        time.sleep(0.002)
        self.send_response(200)
        self.send_header("Content-Length", "8")
        self.end_headers()
        self.wfile.write(b"%8d" % (100 * env + t))

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *arguments):
        """A client has gone."""


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Simulator) as server:
        server.held, server.gate = set(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.gate.set()
        server.shutdown()


class Client(gym.Env):
    """Action 1 raises."""

    observation_space = spaces.Dict(at=spaces.Box(0, 1e6, (2,)), text=spaces.Text(20))
    action_space = spaces.Discrete(3)

    def __init__(self, index, port):
        self.index, self.port, self.thread, self.t = index, port, threading.get_ident(), 0
        self.connection = None

    def result(self, body, action=0):
        assert threading.get_ident() == self.thread
        if action == 1:
            raise ZeroDivisionError
        obs = {"at": np.array([int(body), self.np_random.integers(1000)], np.float32), "text": f"t{self.t}"}
        return obs, float(action), self.t == 3 + self.index % 2, False, {"t": self.t}

    def get(self):
        self.connection = self.connection or http.client.HTTPConnection("127.0.0.1", self.port)
        self.connection.request("GET", f"/{self.index}/{self.t}")
        return self.connection.getresponse().read()

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.t = 0
        return self.result(self.get())[::4]

    def step(self, action):
        self.t += 1
        return self.result(self.get(), action)

    def where(self):
        return os.getpid()

    def close(self):
        assert threading.get_ident() == self.thread
        if self.connection:
            self.connection.close()


class AsyncClient(Client):
    async def get(self):
        self.streams = getattr(self, "streams", None) or await asyncio.open_connection("127.0.0.1", self.port)
        self.streams[1].write(f"GET /{self.index}/{self.t} HTTP/1.1\r\n\r\n".encode())
        await self.streams[0].readuntil(b"\r\n\r\n")
        return await self.streams[0].readexactly(8)

    async def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.t = 0
        return self.result(await self.get())[::4]

    async def step(self, action):
        self.t += 1
        return self.result(await self.get(), action)

    async def close(self):
        if hasattr(self, "streams"):
            self.streams[1].close()


KINDS = {"threaded": (Client, {"threaded": True}), "async": (AsyncClient, {}), "forked": (Client, {})}
kinds = pytest.mark.parametrize("kind", ["threaded", "async", pytest.param("forked", marks=forking)])


@pytest.fixture
def make(server, monkeypatch):
    """A runner of clients, whose worker has found out by now that they wait."""
    monkeypatch.setattr("vecenv.workers.process.pool.usable_cores", lambda: 1)
    made = []

    def make(kind, count=4, **options):
        env, own = KINDS[kind]
        made.append(vecenv.make([partial(env, i, server.server_port) for i in range(count)], **own | options))
        made[-1].reset(seed=0)
        for _ in range(4 * (kind == "forked")):
            made[-1].step(np.zeros(count, int))
        return made[-1]

    yield make
    for envs in made:
        envs.close(terminate=True)


def played(envs, steps=12):
    results = [envs.reset(seed=5)]
    results += [envs.step(np.arange(t, t + envs.num_envs) % 2 * 2) for t in range(steps)]
    results += [envs.reset(env_ids=[2]), envs.step([2, 0], env_ids=[3, 1]), envs.get_attr("t")]
    return repr(results)


@pytest.mark.parametrize(
    ("kind", "backend", "mode"),
    [("threaded", "dummy", "NextStep"), ("async", "dummy", "SameStep"), slow("async", "shmem", "NextStep"),
     slow("threaded", "subproc", "SameStep"),
     pytest.param("forked", "shmem", "SameStep", marks=[forking, pytest.mark.slow])],
)  # fmt: skip
def test_the_results_are_those_of_a_plain_loop(make, server, kind, backend, mode):
    options = {"wrappers": [partial(gym.wrappers.TimeLimit, max_episode_steps=3)], "autoreset_mode": mode}
    with vecenv.make([partial(Client, i, server.server_port) for i in range(4)], backend="dummy", **options) as plain:
        expected = played(plain)
    envs = make(kind, backend=backend, **options)
    assert played(envs) == expected
    pids = set(envs.call("where"))
    assert len(pids) == (4 if kind == "forked" else 1)
    envs.close()
    assert backend == "dummy" or not any(map(alive, pids))


@pytest.mark.slow
@kinds
def test_a_slow_env_holds_up_no_other(make, server, kind):
    envs = make(kind)
    server.held.add(0)
    envs.send([0] * 4)
    for _ in range(6):  # through their resets too
        ids = envs.recv(wait_num=3, timeout=20)[4]["env_id"]
        assert sorted(ids) == [1, 2, 3]
        envs.send([0] * 3, ids)
    server.gate.set()
    assert envs.recv()[4]["env_id"].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@kinds
def test_an_error_names_the_one_env(make, kind):
    envs = make(kind)
    envs.reset()
    with pytest.raises(ZeroDivisionError) as caught:
        envs.step([0, 0, 1, 0])
    assert (caught.value.env_ids, caught.value.phase) == ([2], "step")


@pytest.mark.slow
@kinds
def test_a_timeout_names_the_one_env_while_the_others_go_on(make, server, kind):
    envs = make(kind, env_timeout=1)
    envs.reset()
    server.held.add(2)
    envs.send([0] * 4)
    with pytest.raises(vecenv.EnvTimeout, match=r"(?s)env 2, in step.*in get") as caught:
        while True:
            envs.send([0], envs.recv(wait_num=1)[4]["env_id"])
    assert caught.value.env_ids == [2]


@pytest.mark.slow
@kinds
def test_only_the_env_that_failed_is_restarted(make, server, kind):
    envs = make(kind, env_timeout=1, max_restarts=2)
    envs.reset()
    server.held.add(2)
    with pytest.warns(RuntimeWarning) as caught:
        _, _, _, truncated, info = envs.step([0, 1, 0, 0])
    assert sorted(str(one.message)[:17] for one in caught) == ["restarting env 1.", "restarting env 2."]
    assert truncated.tolist() == info["restarted"].tolist() == [False, True, True, False]
    server.gate.set()  # what was given up wakes, and must spoil nothing
    for t in range(2):
        assert envs.step([0] * 4)[0]["at"][:, 0].tolist() == [t + 2, 100 + t, 200 + t, 302 + t]


@pytest.mark.slow
@kinds
def test_a_new_worker_runs_them_as_the_old_one_did(make, kind):
    envs = make(kind, max_restarts=1)
    os.kill(envs.call("where")[0], 9)
    with pytest.warns(RuntimeWarning, match="restarting"):
        envs.step([0] * 4)
    assert envs.reset()[0]["at"][:, 0].tolist() == [0, 100, 200, 300]


@pytest.mark.slow
@kinds
def test_reset_after_an_interrupt_has_no_stale_result(make, kind):
    envs = make(kind)
    for delay in np.linspace(0.005, 0.02, 8):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, press_ctrl_c).start()
            while True:
                envs.step([0] * 4)
        assert envs.reset()[0]["at"][:, 0].tolist() == [0, 100, 200, 300]
        assert envs.step([0] * 4)[0]["at"][:, 0].tolist() == [1, 101, 201, 301]


@pytest.mark.slow
@kinds
def test_actors_store_their_rows(server, monkeypatch, kind):
    monkeypatch.setattr("vecenv.workers.process.pool.usable_cores", lambda: 1)
    env, options = KINDS[kind]
    factories = [partial(env, i, server.server_port) for i in range(4)]
    buffer = vecenv.ReplayBuffer(1000, Client.observation_space, Client.action_space)
    with vecenv.Actors(factories, None, lambda _: lambda obs: np.full(len(obs["at"]), 2), buffer, **options) as actors:
        actors.collect(steps=200)
        assert len(set(actors.call("where"))) == (4 if kind == "forked" else 1)
    rows = buffer.get(buffer.ids())
    assert len(rows.reward) >= 200 and (rows.next_obs["at"][:, 0] == rows.obs["at"][:, 0] + 1).all()


@pytest.mark.slow
@kinds
def test_jobs_and_first_ready_collecting(make, kind):
    envs = make(kind)
    buffer = vecenv.ReplayBuffer(1000, Client.observation_space, Client.action_space)

    def policy(obs):
        return np.full(len(obs["at"]), 2)

    vecenv.Collector(envs, policy, buffer, wait_num=2).collect(steps=60)
    episodes = list(vecenv.Collector(envs, policy, buffer).run(vecenv.Job(seed=seed) for seed in range(10)))
    assert sorted(one.seed for one in episodes) == list(range(10))
    assert all(one.length == 3 + one.env_id % 2 and one.total_reward == 2 * one.length for one in episodes)
    rows = buffer.get(buffer.ids())
    assert (rows.next_obs["at"][:, 0] == rows.obs["at"][:, 0] + 1).all()


class Napper(gym.Env):
    observation_space = action_space = spaces.Discrete(100)

    def __init__(self, bind=lambda env: None):
        self.bound = bind(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        time.sleep(0.002)
        return int(self.np_random.integers(100)), getattr(self, "noise", float)(), False, False, {}

    def where(self):
        return os.getpid()


class AsyncNapper(Napper):
    async def step(self, action):
        await asyncio.sleep(0.001)
        return int(self.np_random.integers(100)), 0.0, False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("env", "options"), [(Napper, {"threaded": True}), (AsyncNapper, {}), (Napper, {})])
def test_a_run_of_them_is_resumed(env, options):
    def run(envs):
        return [envs.step([0] * 6)[0].tolist() for _ in range(5)]

    with warnings.catch_warnings(), vecenv.make(env, 6, resumable=True, **options) as envs:
        warnings.simplefilter("error")
        envs.reset(seed=0)
        run(envs)
        state, expected = envs.state_dict(), run(envs)
        assert envs.load_state_dict(state)[1]["resumed"].all() and run(envs) == expected


def test_an_env_may_need_a_running_loop_to_be_built():
    async def made_later():
        await asyncio.sleep(0)
        return AsyncNapper()

    for factory in (made_later, lambda: AsyncNapper(lambda env: asyncio.get_running_loop())):
        with vecenv.make(factory, 2, backend="dummy") as envs:
            assert envs.reset()[0].tolist() == [0, 0] and envs.step([0, 0])[1].tolist() == [0, 0]


@pytest.mark.parametrize("kind", ["threaded", "async"])
def test_a_slow_env_holds_up_no_other_in_the_callers_process(make, server, kind):
    envs = make(kind, backend="dummy")
    server.held.add(1)
    envs.send([0] * 4)
    assert sorted(envs.recv(wait_num=3, timeout=20)[4]["env_id"]) == [0, 2, 3]
    server.gate.set()
    assert envs.recv()[0]["at"][:, 0].tolist() == [101]


def test_async_envs_run_within_a_notebooks_loop():
    async def cell():
        with vecenv.make(AsyncNapper, 2, backend="dummy") as envs:
            envs.reset()
            return envs.step([0, 0])[1].tolist()

    assert asyncio.run(cell()) == [0, 0]


def share_a_socket(env):
    Napper.shared = getattr(Napper, "shared", None) or socket.socket()
    return Napper.shared


def lock_a_file(env):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    os.lockf(file.fileno(), os.F_LOCK, 0)
    return file


@forking
@pytest.mark.parametrize(
    ("bind", "reason"),
    [
        slow(lambda env: os.getpid(), "the id of its process"),
        slow(lambda env: threading.Timer(60, bool).start(), "a thread or a process"),
        slow(lambda env: subprocess.Popen(["sleep", "60"]), "a thread or a process"),
        slow(lambda env: atexit.register(env.close) and None, "an exit hook"),
        slow(share_a_socket, "not one env's own"),
        slow(lambda env: os.open(os.devnull, os.O_RDONLY), "not one env's own"),
        slow(lambda env: setattr(env, "noise", random.random), "global random stream"),
        slow(lock_a_file, "a file lock"),
        slow(lambda env: signal.alarm(600), "a timer"),
    ],
)
def test_envs_that_are_bound_to_their_process_stay_and_the_user_is_told_once(monkeypatch, bind, reason):
    monkeypatch.setattr("vecenv.workers.process.pool.usable_cores", lambda: 2)
    envs = vecenv.make(partial(Napper, bind), 4)
    envs.reset(seed=0)
    with pytest.warns(RuntimeWarning, match=f"{reason}.*threaded=True") as caught:
        for _ in range(20):
            envs.step([0] * 4)
    assert len(caught) == 1 and len(set(envs.call("where"))) == 2
    envs.close(terminate=True)


TASKS, GENERATOR = list(range(50_000)), np.random.default_rng(0)


class Counting(Napper):
    count = 0

    def noise(self):
        Counting.count += 1
        return Counting.count


class TakingTasks(Napper):
    def reset(self, **arguments):
        self.noise = partial(float, TASKS.pop())
        return super().reset(**arguments)


class DrawingLate(Napper):
    steps = 0

    def noise(self):
        self.steps += 1
        return self.draw() if self.steps > 8 else 0.0

    def draw(self):
        return np.random.rand()


class DrawingLateFromAModule(DrawingLate):
    def draw(self):
        return GENERATOR.random()


class DrawingFromTorch(Napper):
    def __init__(self):
        self.noise = lambda: __import__("torch").rand(1).item()
        self.noise()


@forking
@pytest.mark.slow
@pytest.mark.parametrize("env", [Counting, TakingTasks, DrawingLate, DrawingLateFromAModule, DrawingFromTorch])
def test_envs_that_share_state_give_what_they_give_in_one_worker(monkeypatch, env):
    def rewards(**options):
        with vecenv.make(env, 2, **options) as envs:
            return [(envs.reset(seed=k), [envs.step([0, 0])[1].tolist() for _ in range(6)])[1] for k in range(2)]

    if env is DrawingFromTorch:
        pytest.importorskip("torch")
    monkeypatch.setattr("vecenv.workers.process.pool.usable_cores", lambda: 1)
    with pytest.warns(RuntimeWarning, match="cannot be moved"):
        assert rewards() == rewards(num_workers=1)


class Diarist(Napper):
    """It leaves its file to the interpreter, and writes a summary when it is finalized."""

    def __init__(self, path):
        self.file, self.path, self.steps = open(path, "a"), path, 0  # noqa: SIM115

    def step(self, action):
        self.steps += 1
        self.file.write(f"{self.steps} ")
        return super().step(action)

    def close(self):
        self.path.with_suffix(".count").write_text(str(self.steps))

    __del__ = close


@forking
@pytest.mark.slow
def test_an_env_that_has_moved_writes_its_files_once(monkeypatch, tmp_path):
    monkeypatch.setattr("vecenv.workers.process.pool.usable_cores", lambda: 1)
    with vecenv.make([partial(Diarist, tmp_path / name) for name in "ab"]) as envs:
        envs.reset()
        for _ in range(6):
            envs.step([0, 0])
        assert len(set(envs.call("where"))) == 2
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["1 2 3 4 5 6 ", "6"] * 2


@pytest.mark.slow
def test_a_seed_reaches_the_global_streams_of_threaded_workers():
    with vecenv.make(
        partial(Napper, lambda env: setattr(env, "noise", random.random)), 2, num_workers=2, threaded=True
    ) as envs:
        first, second = ((envs.reset(seed=0), envs.step([0, 0])[1].tolist())[1] for _ in range(2))
    assert first == second and first[0] != first[1]


def test_one_env_object_is_refused_for_two_threads():
    env = Napper()
    with pytest.raises(ValueError, match="the same env object"):
        vecenv.make(lambda: env, 2, backend="dummy", threaded=True)


@pytest.mark.slow
def test_an_explicit_number_of_workers_is_obeyed():
    with vecenv.make(Napper, 4, num_workers=1) as envs:
        envs.reset()
        for _ in range(8):
            envs.step([0] * 4)
        assert len(set(envs.call("where"))) == 1
