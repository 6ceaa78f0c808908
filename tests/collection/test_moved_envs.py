"""Envs that something else resets, steps or loads give no false row."""

import copy
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers

import vecenv
from tests.collection.support import Copying, buffer_for
from tests.envs import Counter

FACTORIES = [lambda i=i: Copying(Counter(i, 9)) for i in range(2)]
WAYS = {
    "lockstep": (vecenv.DummyVectorEnv, {}),
    "wait_num": (vecenv.DummyVectorEnv, {"wait_num": 2}),
    "groups": (vecenv.DummyVectorEnv, {"groups": 2}),
    "wrapped": (lambda factories: wrappers.ClipReward(vecenv.DummyVectorEnv(factories), 0, 99), {}),
    "sync": (gym.vector.SyncVectorEnv, {}),
}
MOVES = {
    "reset": lambda envs: envs.reset(),
    "reset_one": lambda envs: envs.reset(options={"reset_mask": np.array([False, True])}),
    "step": lambda envs: envs.unwrapped.step(np.zeros(2, int)),
    "evaluate": lambda envs: vecenv.Collector(Borrowing(envs, 0, 1)).collect(steps=2),
}


class Borrowing(wrappers.ClipReward):
    def close(self):
        """Gymnasium 1.1 closes the envs of a wrapper that is dropped."""


def collector_of(way, policy=None):
    make, options = WAYS[way]
    envs = make(FACTORIES)
    return vecenv.Collector(envs, policy, buffer_for(envs), **options)


def steps_of(buffer):
    """Of env 0, having checked that no window joins rows that do not follow each other."""
    rows = buffer.get(buffer.ids(), n_step=3)
    assert (rows.next_obs - rows.obs == rows.steps[:, None] * [0, 0, 1]).all()
    return rows.obs[rows.env_id == 0, 2].tolist()


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("way", WAYS)
def test_fresh_episodes_follow_a_move_and_only_a_move(way, move):
    collector = collector_of(way)
    collector.collect(steps=4)
    collector.envs.unwrapped.get_attr("action_space")
    collector.collect(steps=2)
    MOVES[move](collector.envs)
    assert collector.collect(steps=18).episode_lengths.tolist() == [9, 9]
    assert steps_of(collector.buffer) == [0, 1, 2, *range(9)]


@pytest.mark.parametrize("saved", [False, True])
def test_a_load_of_the_runner_is_a_move_and_a_state_knows_of_it(saved):
    envs = vecenv.make("CartPole-v1", 1, backend="dummy", resumable=True)
    collector = vecenv.Collector(envs, None, buffer_for(envs), seed=0)
    collector.collect(steps=2)
    state = envs.state_dict()
    collector.collect(steps=2)
    envs.load_state_dict(state)
    if saved:
        collector.load_state_dict(collector.state_dict())
    collector.collect(steps=2)
    assert collector.buffer.get(collector.buffer.ids(), n_step=9).steps.tolist() == [4, 3, 2, 1, 2, 1]


@pytest.mark.parametrize("way", WAYS)
def test_a_move_during_a_call_is_an_error(way):
    def policy(obs):
        if obs[0, 1:].tolist() == [0, 2]:
            collector.envs.reset()
        return obs[:, 2]

    collector = collector_of(way, policy)
    with pytest.raises(RuntimeError, match="reset or stepped by something else"):
        collector.collect(steps=10)
    collector.collect(steps=4)
    assert steps_of(collector.buffer) == [0, 1, 0, 1]


def test_nothing_changes_a_collector_that_another_thread_collects_with():
    entered, release = threading.Event(), threading.Event()
    collector = collector_of("lockstep", lambda obs: (entered.set(), release.wait(20), obs[:, 2])[-1])
    state = collector.state_dict()
    thread = threading.Thread(target=collector.collect, args=(6,))
    thread.start()
    assert entered.wait(20)
    for call in (
        lambda: collector.collect(steps=1),
        collector.start,
        collector.reset,
        lambda: collector.load_state_dict(state),
        lambda: setattr(collector, "buffer", None),
    ):
        with pytest.raises(RuntimeError, match=r"already in collect\(\)"):
            call()
    release.set()
    thread.join(20)
    assert steps_of(collector.buffer) == [0, 1, 2]


def test_envs_cannot_be_assigned_and_a_policy_is_checked():
    collector = collector_of("lockstep")
    with pytest.raises(AttributeError, match="Make another"):
        collector.envs = vecenv.DummyVectorEnv(FACTORIES)
    with pytest.raises(TypeError, match="policy must be.*got 3"):
        collector.policy = 3


def test_a_copy_of_another_librarys_envs_is_on_its_own():
    collector = collector_of("sync")
    collector.collect(steps=4)
    copy.deepcopy(collector.envs).reset()
    collector.collect(steps=2)
    assert steps_of(collector.buffer) == [0, 1, 2]
