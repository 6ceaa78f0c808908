"""Many cheap envs are counted and stored several rounds at once, with the results of one round at a time."""

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.envs import counters


def cartpoles():
    return gym.make_vec("CartPole-v1", 40, max_episode_steps=25)


def counting():
    return vecenv.make(counters([1, 2, 3, 7] * 4), backend="dummy")


def in_step():
    return vecenv.make(counters([2] * 16), backend="dummy")


def collected(make_envs, capacity, one_at_a_time, acts):
    envs, calls = make_envs(), []
    buffer = vecenv.ReplayBuffer(capacity, envs.single_observation_space, envs.single_action_space)

    def policy(obs, context=None):
        calls.append(len(obs))
        action, obs[:] = (obs[:, 0] * 1000).astype(np.int32) % 2, -1
        if acts == "fails" and len(calls) == 90:
            raise KeyError
        return vecenv.Decision(action, {"call": np.full(len(obs), len(calls))} if len(calls) % 97 == 0 else None)

    collector = vecenv.Collector(envs, acts and policy, buffer, seed=3, pass_context=one_at_a_time)
    results = []
    for rounds in (70, 1, 5, 80, 4):
        try:
            stats = collector.collect(steps=rounds * envs.num_envs)
        except KeyError:
            stats = collector.poll()
        buffer.version += 1
        results += [
            stats.steps,
            [vars(episode) for episode in stats.episodes],
            buffer.state_dict()["arrays"]["rows/previous"],
        ]
        results.append(buffer.get(buffer.ids()).as_dict())
    envs.close()
    return results, calls, buffer.episodes()


@pytest.mark.slow
@pytest.mark.parametrize("acts", [None, "well", "fails"])
@pytest.mark.parametrize(
    ("make_envs", "capacity"), [(cartpoles, 9000), (cartpoles, 301), (counting, 999), (in_step, 50)]
)
def test_rows_and_episodes_are_the_same(make_envs, capacity, acts):
    np.testing.assert_equal(collected(make_envs, capacity, False, acts), collected(make_envs, capacity, True, acts))
