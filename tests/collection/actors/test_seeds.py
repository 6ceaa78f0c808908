import random

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support import assert_same


def runs(make_policy, env, seeds, **options):
    for seed in seeds:
        with vecenv.Actors(env, 2, make_policy, seed=seed, **options) as actors:
            spaces = actors.single_observation_space, actors.single_action_space
            actors.buffer = buffer = vecenv.ReplayBuffer(99, *spaces)
            actors.collect(steps=6)
            yield buffer.get(buffer.ids())


@pytest.mark.slow
def test_a_seed_repeats_envs_that_draw_from_global_streams():
    def make():
        built = np.random.rand() + random.random()
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: built + np.random.rand())

    before = np.random.get_state()[1:3], random.getstate()
    first, second, other = (rows.reward for rows in runs(None, make, (1, 1, 2), num_workers=2))
    assert_same(first, second)
    assert len({*first, *other}) == 12
    assert_same((np.random.get_state()[1:3], random.getstate()), before)


@pytest.mark.slow
def test_a_seed_repeats_a_policy_that_imports_torch_as_it_is_made():
    def make_policy(actor):
        import torch

        built = torch.nn.Linear(1, 1).bias
        return lambda obs: vecenv.Decision(np.zeros(2, int), {"drawn": built + torch.rand(2)})

    first, second = (rows.extras["drawn"] for rows in runs(make_policy, "CartPole-v1", (1, 1), num_workers=1))
    assert_same(first, second)


def test_env_ids_are_int64_whatever_numpys_own_integer_is():
    def make_policy(actor):
        def policy(obs, context):
            assert actor.env_ids.dtype == context.env_ids.dtype == np.int64
            return np.zeros(len(obs), int)

        return policy

    (rows,) = runs(make_policy, "CartPole-v1", [0], backend="dummy", pass_context=True)
    assert len(rows) == 6
