"""`initial_state`, and the context's state, reward and action."""

import collections
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.collection.support import array_library, buffer_for
from tests.envs import Sampler, counters
from tests.resuming.envs import Walk, carried
from tests.support import MODES, assert_same

Pair = collections.namedtuple("Pair", ["h", "c"])
WAYS = [{}, {"wait_num": 2}, {"groups": 2}]


def counting(obs, context):
    """Its state is 5 plus the steps that the env has taken, and 7 plus the env's id times as many."""
    env, t, state = obs[:, 0], obs[:, 2], context.state
    assert state["pair"].h.tolist() == [[5 + n] * 2 for n in t] and state["pair"].c.tolist() == (7 + env * t).tolist()
    assert (context.action == np.where(t, env * 10 + t, 0)).all() and context.action.dtype == np.int64
    assert np.allclose(context.reward, t + context.action / 100)
    context.reward[:] = context.action[:] = -1
    pair = state["pair"].h + 1, state["pair"].c + context.xp(env)
    return vecenv.Decision(env * 10 + t + 1, {"h": state["pair"].h}, state={"pair": pair})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_each_env_has_its_own_state_which_starts_anew_with_each_episode(library, way, mode):
    xp = array_library(library)
    initial = {"pair": Pair(xp.full((2,), 5.0), xp.asarray(7))}

    def policy(obs, context):
        assert type(context.state["pair"].h) is type(initial["pair"].h)
        context.xp = lambda values: xp.asarray(values.copy())
        return counting(obs, context)

    envs = vecenv.DummyVectorEnv(counters([1, 3, 4]), autoreset_mode=mode)
    collector = vecenv.Collector(envs, policy, buffer_for(envs), initial_state=initial, **way)
    collector.collect(steps=7), collector.collect(steps=7), collector.collect(episodes=4)
    rows = collector.buffer.get(collector.buffer.ids())
    assert (rows.extras["h"][:, 0] == 5 + rows.obs[:, 2]).all() and initial["pair"].h.tolist() == [5, 5]


def test_a_torch_state_keeps_no_graph_and_works_in_any_mode():
    torch = pytest.importorskip("torch")
    cell = torch.nn.GRUCell(3, 4).to(torch.bfloat16)

    def policy(obs, context):
        assert not context.state.requires_grad and context.state.dtype == torch.bfloat16
        return vecenv.Decision(obs[:, 2], state=cell(torch.tensor(obs, dtype=torch.bfloat16), context.state))

    with torch.inference_mode():
        initial = torch.zeros(4, dtype=torch.bfloat16)
        collector = vecenv.Collector(vecenv.DummyVectorEnv(counters([3, 4])), policy, initial_state=initial)
        collector.collect(steps=4)
    assert collector.collect(steps=20).steps >= 20


def test_the_last_action_has_the_spaces_nesting_and_the_reward_its_shape():
    space, seen = spaces.Dict(a=spaces.Box(1, 2, (2,)), b=spaces.Text(3)), []

    class Paid(gym.Wrapper):
        reward_space = spaces.Box(0, 9, (2,))

        def step(self, action):
            return self.env.step(action)[0], np.array([3.0, 4.0]), False, False, {}

    def policy(obs, context):
        seen.append((context.state, context.reward.tolist(), context.action["a"].tolist(), context.action["b"]))
        return {"a": np.full((1, 2), 1.5, np.float32), "b": ("hi",)}

    envs = vecenv.DummyVectorEnv([lambda: Paid(Sampler(space))])
    vecenv.Collector(envs, policy, pass_context=True).collect(steps=2)
    assert seen == [(None, [[0, 0]], [[0, 0]], (None,)), (None, [[3, 4]], [[1.5, 1.5]], ("hi",))]


@pytest.mark.parametrize(
    ("initial", "state", "message"),
    [
        (np.zeros(3), None, r"must return vecenv.Decision\(action, state="),
        (np.zeros(3), np.zeros(3), r"state has shape \(3,\), but must have \(2, 3\)"),
        ({"h": 0.0}, {"c": np.zeros(2)}, r"keys \['h'\]"),
        ((0.0, 0.0), np.zeros((2, 2)), "tuple or list of 2"),
        (np.zeros(3, np.int64), np.zeros((2, 3)), "dtype float64 where initial_state has int64"),
        (None, np.zeros(2), "only if you pass initial_state"),
        ({"h": "text"}, None, r"initial_state\['h'\] must be an array"),
        ({}, None, "holds no array"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(initial, state, message):
    envs, policy = vecenv.DummyVectorEnv(counters([3, 3])), lambda obs, *_: vecenv.Decision(obs[:, 2], state=state)
    with pytest.raises((TypeError, ValueError), match=message):
        vecenv.Collector(envs, policy, initial_state=initial).collect(steps=2)


def remembering(obs, context):
    state = 0.9 * np.asarray(context.state) + obs[:, :2] + context.reward[:, None] + context.action
    return vecenv.Decision(np.sin(state).astype(np.float32), {"first": context.first}, state=state)


def walking(policy=remembering, mode=MODES[0], **options):
    envs = vecenv.make(Walk, 3, backend="dummy", resumable=True, autoreset_mode=mode)
    return vecenv.Collector(envs, policy, seed=0, **options)


@pytest.mark.parametrize(
    ("mode", "way", "library"),
    [*zip(MODES, [{}, {"wait_num": 3}, {"groups": 2}], ["numpy", "numpy", "torch"], strict=True)],
)
def test_the_state_is_saved_with_the_collector(mode, way, library):
    make = partial(walking, mode=mode, initial_state=array_library(library).ones(2), **way)
    stopped, unbroken, returns = make(), make(), []
    for _ in range(15):
        state, stopped = carried(stopped.state_dict()), make()
        stopped.load_state_dict(state)
        returns.append([one.collect(steps=6).episode_returns for one in (stopped, unbroken)])
        assert_same(*returns[-1])
    assert sum(len(ours) for ours, _ in returns) > 6
    with pytest.raises(ValueError, match=r"shapes \[\(2,\)\], but the receiver's has \[\(3,\)\]"):
        walking(initial_state=np.ones(3)).load_state_dict(state)


@pytest.mark.parametrize("loaded", [False, True])
def test_a_policy_never_takes_over_an_episode_that_it_has_no_state_for(loaded):
    collector = walking(None, initial_state=np.ones(2))
    if loaded:
        (stateless := walking(None)).collect(steps=3)
        collector.load_state_dict(stateless.state_dict())
    else:
        collector.collect(steps=3)
    collector.policy, collector.buffer = remembering, buffer_for(collector.envs)
    collector.collect(steps=6)
    assert collector.buffer.get(collector.buffer.ids()).extras["first"].tolist() == [True] * 3 + [False] * 3
