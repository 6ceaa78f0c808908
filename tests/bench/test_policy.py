"""The benchmarks' policy takes any space, and each contender shows it the observations that it holds."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from tests.support import assert_same
from vecenv.cli.bench.envs import Synthetic, camera
from vecenv.cli.bench.policy import Policy
from vecenv.cli.bench.task import Task
from vecenv.cli.bench.workloads import STEPPING

pytestmark = pytest.mark.slow


def policy_for(observations, actions, num_envs):
    return Task(functools.partial(Synthetic, observations, actions), num_envs).new_policy(num_envs)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("observations", "actions", "images"),
    [
        (spaces.Box(-1, 1, (17,), np.float64), spaces.Box(-1, 1, (2, 3)), 0),
        (image(210, 160, 3), spaces.Discrete(6, start=-2), 1),
        (image(4, 84, 84), spaces.MultiDiscrete([2, 3]), 1),
        (camera(96, 128).observation_space, spaces.Discrete(2), 2),
        (spaces.Tuple([spaces.Text(3), image(7, 7, 3), spaces.Discrete(3)]), spaces.Dict(a=spaces.Discrete(2)), 0),
    ],
)
def test_every_contender_gets_the_same_valid_actions(observations, actions, images):
    batch = batch_space(observations, 4).sample()
    one, other = (policy_for(observations, actions, 4) for _ in range(2))
    chosen = one(batch)
    assert batch_space(actions, 4).contains(chosen) and len(one.network.images) == images
    assert_same(other(batch), chosen)


def test_the_mlp_is_256_by_256_and_its_output_decides():
    policy = policy_for(spaces.Box(-1, 1, (4,)), spaces.Discrete(2), 64)
    weights = policy.network.state_dict()
    assert [value.shape for value in weights.values()][::2] == [(256, 4), (256, 256), (2, 256)]
    obs = np.zeros((64, 4), np.float32)
    assert set(policy(obs)) == {0, 1}
    weights["mlp.4.bias"][1] = 100
    assert set(policy(obs)) == {1}


@pytest.mark.parametrize(
    "name", ["vecenv dummy", "Gymnasium SyncVectorEnv", "SB3 DummyVecEnv", "Tianshou DummyVectorEnv"]
)
def test_the_policy_sees_each_new_observation(name):
    (contender,) = (one for one in STEPPING if one.name == name)
    pytest.importorskip(contender.needs or "vecenv")
    task, seen = Task(lambda: camera(24, 24), 2), []

    class Watching(Policy):
        def act(self, columns):
            seen.append([int(np.ravel(column[1])[0]) for column in columns])  # each is marked with its step
            return super().act(columns)

    task.policy = Watching(*task.spaces, task.actions(), 2)
    with contender.start(task) as turn:
        turn(0.0), turn(0.0)
    assert seen[1:] == [[step] * 3 for step in (1, 2, 3)]
