"""The benchmarks' policy takes any space, and each contender shows it the observations that it holds."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from tests.support import assert_same
from vecenv.bench import contenders, workloads
from vecenv.bench.policy import Policy
from vecenv.bench.task import Task

pytestmark = pytest.mark.slow


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("observations", "actions", "images"),
    [
        (spaces.Box(-1, 1, (17,), np.float64), spaces.Box(-1, 1, (2, 3)), 0),
        (image(210, 160, 3), spaces.Discrete(6, start=-2), 1),
        (image(4, 84, 84), spaces.MultiDiscrete([2, 3]), 1),
        (workloads.camera(96, 128).observation_space, spaces.Discrete(2), 2),
        (spaces.Tuple([spaces.Text(3), image(7, 7, 3), spaces.Discrete(3)]), spaces.Dict(a=spaces.Discrete(2)), 0),
    ],
)
def test_every_contender_gets_the_same_valid_actions(observations, actions, images):
    batch = batch_space(observations, 4).sample()
    one, other = (Policy(observations, actions, 4) for _ in range(2))
    chosen = one(batch)
    assert batch_space(actions, 4).contains(chosen) and len(one.network.images) == images
    assert_same(other(batch), chosen)


def test_the_mlp_is_256_by_256_and_its_output_decides():
    policy = Policy(spaces.Box(-1, 1, (4,)), spaces.Discrete(2), 64)
    weights = {name: value.numpy().copy() for name, value in policy.network.state_dict().items()}
    assert [value.shape for value in weights.values()][::2] == [(256, 4), (256, 256), (2, 256)]
    obs = np.zeros((64, 4), np.float32)
    assert set(policy(obs)) == {0, 1}
    policy.load_state_dict(weights | {"mlp.4.bias": np.array([0, 100], np.float32)})
    assert set(policy(obs)) == {1}


@pytest.mark.parametrize(
    "name", ["vecenv dummy", "Gymnasium SyncVectorEnv", "SB3 DummyVecEnv", "Tianshou DummyVectorEnv"]
)
def test_the_policy_sees_each_new_observation(name):
    (contender,) = (one for one in contenders.RACES["step"] if one.name == name)
    pytest.importorskip(contender.needs or "vecenv")
    task, seen = Task.of(lambda: lambda: workloads.camera(24, 24), 2), []

    class Watching(Policy):
        def act(self, columns):
            seen.append([int(np.ravel(column[1])[0]) for column in columns])  # each is marked with its step
            return super().act(columns)

    task = dataclasses.replace(task, policy=Watching(task.observation_space, task.action_space, 2))
    with contender.start(task) as turn:
        turn(0.0), turn(0.0)
    assert seen[1:] == [[step] * 3 for step in (1, 2, 3)]
