"""Actors over native batches, and over envs that wait."""

import asyncio
import contextlib
import os
import threading
import time
from functools import partial

import numpy as np
import pytest

import vecenv
from tests.collection.actors.support import fill
from tests.collection.test_jobs import Walk, policy
from tests.resuming.envs import carried
from tests.runner.batches import Counters
from tests.support import assert_same, eventually, slow
from vecenv.system.features import LINUX


def counting(actor):
    return lambda obs: obs[:, 2] + 1


def assert_true_steps(buffer):
    rows = buffer.get(buffer.ids())
    assert (rows.env_id == rows.obs[:, 0]).all() and (rows.next_obs == rows.obs + np.array([0, 0, 1])).all()
    assert (rows.reward == rows.obs[:, 2] + 1).all() and (rows.terminated == (rows.reward == 2 + rows.env_id % 3)).all()


@pytest.mark.parametrize(
    ("mode", "backend"),
    [("NextStep", "dummy"), ("SameStep", "dummy"), ("Disabled", "dummy"), slow("NextStep", "shmem")],
)
def test_a_batch_gives_only_real_steps(actors_of, mode, backend):
    actors = actors_of(counting, vecenv.Batched(partial(Counters, mode=mode)), 6, backend)
    buffer = fill(actors, info_keys=["t"])
    stats = actors.collect(steps=3000)
    assert 3000 <= stats.steps == len(buffer) < 3006
    assert_same(buffer.get(buffer.ids()).next_info["t"], buffer.get(buffer.ids()).next_obs[:, 2])
    episodes = actors.collect(episodes=12).episodes
    assert sorted((e.env_id, e.length, len(e.ids)) for e in episodes) == [
        (i, 2 + i % 3, 2 + i % 3) for i in range(6) for _ in range(2)
    ]
    with pytest.warns(UserWarning, match="native batch"):
        actors.load_state_dict(carried(actors.state_dict()))
    with actors.running():
        time.sleep(0.02)
    assert_true_steps(buffer)
    for refused in (partial(actors.run, range(3)), partial(actors.reset, options=[{}] * 6)):
        with pytest.raises(ValueError, match="cannot be used with Batched"):
            refused()


def test_a_batch_gives_the_rows_of_a_collector(actors_of):
    batch = vecenv.Batched("CartPole-v1")
    ours = fill(actors := actors_of(None, batch, 16, "dummy"))
    actors.collect(steps=2000)
    with vecenv.make(batch, 16, backend="dummy") as envs:
        theirs = vecenv.ReplayBuffer(9999, envs.single_observation_space, envs.single_action_space)
        vecenv.Collector(envs, None, theirs, seed=0).collect(steps=2000)
    assert_same(*((rows.obs, rows.action, rows.next_obs) for rows in (one.get(one.ids()) for one in (ours, theirs))))


@pytest.mark.parametrize(("fault", "backend"), [("raise", "dummy"), slow("exit", "shmem")])
def test_a_batch_that_fails_is_rebuilt(actors_of, tmp_path, fault, backend):
    def make_policy(actor):
        def act(obs):
            fatal = not actor.index and obs[:, 1].max() == 4 and not (tmp_path / "done").exists()
            return (tmp_path / "done").touch() or np.full(len(obs), 99) if fatal else obs[:, 2] + 1

        return act

    actors = actors_of(make_policy, vecenv.Batched(partial(Counters, fault=fault)), 6, backend, max_restarts=1)
    buffer = fill(actors)
    with pytest.warns(RuntimeWarning, match="restarting"):
        stats = actors.collect(steps=300)
    assert stats.restarts == 6 // actors.num_workers and 300 <= stats.steps == len(buffer)
    assert_true_steps(buffer)


class Gated(Walk):
    """The env whose seed is 0 waits in its first step until the gate opens."""

    gate = threading.Event()

    def step(self, action):
        if self.obs[0] == 0:
            Gated.gate.wait(30)
        return super().step(action)


class AsyncGated(Walk):
    async def step(self, action):
        while self.obs[0] == 0 and not Gated.gate.is_set():
            await asyncio.sleep(0.005)
        return Walk.step(self, action)


class Weighted:
    weights = 0

    def load_state_dict(self, weights):
        self.weights = weights

    def __call__(self, obs):
        return np.full(len(obs), self.weights)


@pytest.mark.parametrize("options", [{"env": Gated, "threaded": True}, {"env": AsyncGated}])
def test_a_slow_step_holds_up_no_other_and_keeps_the_version_that_decided_it(actors_of, options):
    Gated.gate.clear()
    buffer = fill(actors := actors_of(lambda actor: Weighted(), backend="dummy", **options))
    actors.set_weights(0)
    with actors.running():
        assert eventually(lambda: len(buffer) > 10)
        buffer.version = 1
        actors.set_weights(1)
        assert eventually(lambda: buffer.get(buffer.ids()).action.any())
        assert 0 not in buffer.get(buffer.ids()).env_id
        Gated.gate.set()
    rows = buffer.get(buffer.ids(), fields=["action", "version", "env_id"])
    assert (rows.version == rows.action).all() and rows.action[rows.env_id == 0][0] == 0
    assert np.bincount(rows.env_id).tolist() == list(actors.get_attr("steps"))


class Sleepy(Walk):
    def step(self, action):
        time.sleep(0.002 + 0.002 * (self.obs[0] % 3))
        return super().step(action)


def rows_of(buffer, env):
    rows = buffer.get(buffer.ids()[buffer.get(buffer.ids()).env_id == env], n_step=2)
    return rows.obs, rows.action, rows.next_obs, rows.steps


def test_envs_that_wait_get_their_shares_and_go_on_from_a_state_taken_while_a_limiter_holds(actors_of):
    make = partial(actors_of, lambda actor: policy, backend="dummy", resumable=True)
    unbroken, first, second = make(Walk), make(Sleepy, threaded=True), make(Sleepy, threaded=True)
    buffer = fill(first, limiter=vecenv.RateLimiter(1, min_size=40, tolerance=16, timeout=0))
    first.collect(steps=40)
    assert np.bincount(buffer.get(buffer.ids()).env_id).tolist() == [10] * 4
    with pytest.raises(vecenv.RateLimited):
        first.collect(steps=400)
    state = carried(first.state_dict())
    fill(second, limiter=buffer.limiter).load_state_dict(buffer.state_dict())
    second.load_state_dict(state)
    for _ in range(8):
        with contextlib.suppress(vecenv.RateLimited):
            second.collect(steps=400)
        while second.buffer.can_sample(4):
            second.buffer.sample(4)
    assert len(second.buffer) > 2 * len(buffer)
    fill(unbroken), unbroken.collect(steps=800)
    for env in range(4):
        ours = [part[:-1] for part in rows_of(second.buffer, env)]
        assert_same(ours, [part[: len(ours[0])] for part in rows_of(unbroken.buffer, env)])


@pytest.mark.filterwarnings("ignore:restarting env 1")
def test_only_the_waiting_env_that_fails_is_restarted(actors_of, tmp_path):
    actors = actors_of(lambda actor: policy, Sleepy, backend="dummy", threaded=True, max_restarts=1)
    buffer = fill(actors)
    actors.reset(seed=3, options=[{}, {"fail": str(tmp_path / "once"), "once": True}, {}, {}])
    assert actors.collect(steps=60).restarts == 1
    rows = buffer.get(buffer.ids())
    assert np.bincount(rows.env_id).tolist() == [15] * 4 and (rows.next_obs[:, 1] == rows.obs[:, 1] + 1).all()


@pytest.mark.slow
@pytest.mark.skipif(not LINUX, reason="only there do workers fork")
def test_blocking_envs_at_the_defaults_give_the_same_buffer_from_processes_of_their_own():
    class Placed(Sleepy):
        def pid(self):
            return os.getpid()

    buffers = [vecenv.ReplayBuffer(999, Walk.observation_space, Walk.action_space) for _ in range(2)]
    with vecenv.Actors(Placed, 32, lambda actor: policy, buffers[0], seed=0) as spread:
        spread.collect(steps=640)
        assert len(set(spread.call("pid"))) > spread.num_workers or spread.num_workers == 32
    with vecenv.Actors(Walk, 32, lambda actor: policy, buffers[1], seed=0, backend="dummy") as plain:
        plain.collect(steps=640)
    for env in range(32):
        assert_same(*(rows_of(buffer, env) for buffer in buffers))
