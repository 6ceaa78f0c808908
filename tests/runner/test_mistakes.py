"""A caller's mistake costs one clear error, and never the runner."""

import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded

import vecenv
from tests.envs import Sampler, counters
from tests.support import assert_same, printed


@pytest.mark.filterwarnings("error:restarting")
@pytest.mark.parametrize("restarts", [0, 1])
def test_the_runner_outlives_each_mistake(build, backend, restarts):
    factories = [partial(gym.make, "CartPole-v1")] * 2
    envs, oracle = build(backend, factories, max_restarts=restarts), gym.vector.SyncVectorEnv(factories)
    for mistake, error, text in [
        (lambda: envs.step(np.array([0, 1])), ResetNeeded, "before its first reset"),
        (lambda: envs.step([0, None]), vecenv.SpaceMismatch, "expected numbers, found None"),
        (lambda: envs.step(["left", "right"]), vecenv.SpaceMismatch, "expected numbers, found 'left'"),
        (lambda: envs.send(np.array(["0", "1"])), vecenv.SpaceMismatch, "expected numbers"),
        (lambda: envs.step_async(np.array([1, {}])), vecenv.SpaceMismatch, "expected numbers, found {}"),
        (lambda: envs.step([0, [1, [0]]]), vecenv.SpaceMismatch, "expected shape (), found [1, [0]]"),
        (lambda: envs.step(None), TypeError, "actions must be a batch"),
        (lambda: envs.reset(options=3), TypeError, "options must be None or a dict, got 3"),
        (lambda: envs.reset(options="low"), AttributeError, "options must be None or a dict, got 'low'"),
    ]:
        with pytest.raises(error) as caught:
            mistake()
        assert text in printed(caught.value)
        assert_same(envs.reset(seed=1), oracle.reset(seed=1))
        assert_same(envs.step([0, 1]), oracle.step([0, 1]))


def test_reset_waits_out_a_pending_step(build, backend):
    envs = build(backend, counters([9, 9]))
    envs.reset()
    envs.step_async([1, 2])
    for refused in (envs.reset_async, partial(envs.reset, env_ids=[0])):
        with pytest.raises(AlreadyPendingCallError):
            refused()
    assert envs.reset()[0].tolist() == [[0, 1, 0], [1, 1, 0]]
    with pytest.raises(NoAsyncCallError):
        envs.step_wait()
    assert envs.step([3, 4])[1].tolist() == [1.03, 1.04]


def test_a_misspelt_name_warns_once_and_is_set(build, backend):
    envs = build(backend, [lambda one=one: gym.Wrapper(one()) for one in counters([9, 9])])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        envs.set_attr("length", 5)
        envs.set_attr("lenght", 6, env_ids=[1])
        envs.set_attr("lenght", 7)
    [warning] = [one for one in caught if one.category is UserWarning]
    assert "env 1 had no attribute 'lenght'" in str(warning.message) and warning.filename == __file__
    assert envs.get_attr("lenght") == (7, 7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dummy", "shmem"])
def test_tensors_as_actions(build, name):
    import torch

    envs = build(name, [partial(Sampler, spaces.Dict(a=spaces.Box(-1, 1, (2,))))] * 2)
    values = torch.tensor([[0.5, 0.25], [-1.0, 0.125]], requires_grad=True)
    for actions in (values, values.bfloat16(), list(values.bfloat16())):
        envs.reset(seed=0)
        envs.step({"a": actions})
        envs.reset(seed=0)
        envs.send({"a": actions})
        envs.recv()
    assert_same(envs.get_attr("actions")[1], [{"a": np.float32([-1.0, 0.125])}] * 6)
