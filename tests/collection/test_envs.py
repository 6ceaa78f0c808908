"""Other libraries' vector envs: tensors, vector rewards, and autoreset modes that are not declared."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers

import vecenv
from tests.collection.support import (
    DISABLED,
    NEXT,
    SAME,
    Copying,
    Vandal,
    array_library,
    assert_true_rows,
    buffer_for,
    rows_by_env,
)
from tests.envs import Counter
from tests.support import MODES, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:.*no metadata")


def sync(mode, lengths=(3, 5)):
    factories = [lambda i=i, n=n: Copying(Counter(i, n)) for i, n in enumerate(lengths)]
    return gym.vector.SyncVectorEnv(factories, autoreset_mode=mode, copy=False)


class InTensors(gym.vector.VectorWrapper):
    """As a simulator on an accelerator, it takes nothing but tensors."""

    def __init__(self, env, xp):
        super().__init__(env)
        self.xp = xp

    def out(self, value):
        if isinstance(value, dict):
            return {key: self.out(item) for key, item in value.items()}
        if value.dtype == object:
            return np.fromiter((item if item is None else self.out(item) for item in value), object)
        return self.xp.asarray(value.copy())

    def reset(self, **arguments):
        return tuple(map(self.out, self.env.reset(**arguments)))

    def step(self, actions):
        assert type(actions) is type(self.xp.zeros(1))
        return tuple(map(self.out, self.env.step(np.asarray(actions))))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_the_policy_sees_tensors_and_the_buffer_gets_arrays(library, mode):
    xp, inner = array_library(library), Vandal()
    envs = InTensors(sync(mode), xp)

    def policy(obs, context):
        assert type(obs) is type(context.info["t"]) is type(xp.zeros(1))
        context.info = {"t": np.asarray(context.info["t"])}
        decision = inner(np.array(obs.tolist()), context)
        if library == "torch":
            obs[:] = -1
        return vecenv.Decision(xp.asarray(decision.action), decision.extras)

    buffer = buffer_for(envs, info_keys=["t"])
    stats = vecenv.Collector(envs, policy, buffer, pass_context=True).collect(episodes=4)
    assert len(assert_true_rows(buffer, [3, 5]).obs) == 16
    assert sorted(stats.episode_returns) == pytest.approx([6.03] * 2 + [15.6] * 2)


@pytest.mark.parametrize("mode", [NEXT, DISABLED])
@pytest.mark.parametrize("at_random", [False, True])
def test_numpy_to_torch(mode, at_random):
    pytest.importorskip("array_api_compat")

    def collected(wrap, policy):
        envs = wrap(vecenv.make("CartPole-v1", 3, backend="dummy", autoreset_mode=mode))
        collector = vecenv.Collector(envs, None if at_random else policy, buffer_for(envs), seed=0)
        return collector.collect(steps=200).episode_returns, rows_by_env(collector.buffer)

    plain = collected(lambda envs: envs, lambda obs: (obs[:, 2] > 0).astype(int))
    assert_same(collected(wrappers.NumpyToTorch, lambda obs: (obs[:, 2] > 0).long()), plain)


@pytest.mark.parametrize("runner", ["theirs", "ours"])
def test_vector_returns_on_mo_gymnasium(runner):
    import mo_gymnasium
    from mo_gymnasium.wrappers.vector import MOSyncVectorEnv

    factories = [lambda: mo_gymnasium.make("deep-sea-treasure-v0")] * 3
    envs = (MOSyncVectorEnv if runner == "theirs" else vecenv.DummyVectorEnv)(factories)
    buffer = buffer_for(envs, reward_space=factories[0]().unwrapped.reward_space)
    collector = vecenv.Collector(envs, lambda obs: np.full(len(obs), 3), buffer, seed=0)
    assert collector.collect(steps=1).episode_returns.shape == (0, 2)
    buffer.clear()
    collector.policy = None
    stats = collector.collect(episodes=9)
    assert (stats.episode_returns[:, 1] == -stats.episode_lengths).all() and stats.episode_returns[:, 0].all()
    assert stats.episode_returns.sum(0) == pytest.approx(buffer.get(buffer.ids()).reward.sum(0))


class Undeclared(gym.vector.VectorEnv):
    def __init__(self, envs, hidden=()):
        self.envs, self.hidden, self.num_envs, self.reset = envs, hidden, envs.num_envs, envs.reset
        self.single_observation_space = envs.single_observation_space
        self.single_action_space = envs.single_action_space
        self.metadata = {}

    def step(self, actions):
        *outcome, info = self.envs.step(actions)
        return *outcome, {key: value for key, value in info.items() if key.lstrip("_") not in self.hidden}


@pytest.mark.parametrize("lengths", [(3, 5), (1, 1), (1, 2)])
def test_an_undeclared_next_step_env_works(lengths):
    envs = Undeclared(sync(NEXT, lengths))
    with pytest.warns(UserWarning, match="no metadata"):
        collector = vecenv.Collector(envs, Vandal(), buffer_for(envs, info_keys=["t"]), pass_context=True)
    steps = 0
    for goal in [{"episodes": 2}] + [{"steps": 3}] * 8:
        steps += collector.collect(**goal).steps
        assert len(assert_true_rows(collector.buffer, lengths).obs) == steps


def test_an_undeclared_env_may_have_its_rewards_shifted():
    envs = wrappers.TransformReward(Undeclared(sync(NEXT)), lambda reward: reward - 1)
    assert vecenv.Collector(envs).collect(episodes=4).steps == 16


@pytest.mark.parametrize("goal", [{"steps": 6}, {"steps": 99}, {"episodes": 1}])
@pytest.mark.parametrize("hidden", [(), ("final_obs", "final_info")])
def test_an_undeclared_same_step_env_is_refused_with_nothing_false_stored(hidden, goal):
    envs = Undeclared(sync(SAME), hidden)
    collector = vecenv.Collector(envs, buffer=buffer_for(envs))
    for _ in range(2):
        with pytest.raises(ValueError, match="does not behave as NEXT_STEP.*env 0.*'autoreset_mode': 'SameStep'"):
            collector.collect(**goal)
    rows = collector.buffer.get(collector.buffer.ids())
    assert (rows.next_obs - rows.obs == [0, 0, 1]).all()


@pytest.mark.parametrize("by_key", [False, True])
def test_supersuit_is_told_what_to_declare_and_then_works(by_key):
    import supersuit

    from tests.integrations.teams import Skirmish

    game = Skirmish(lifetimes=(3, 3), nested=by_key)
    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(game), 2, base_class="gymnasium")
    with pytest.raises(TypeError, match="single_observation_space.*SuperSuit"):
        vecenv.Collector(envs)
    envs.single_observation_space, envs.single_action_space = envs.observation_space, envs.action_space
    buffer = buffer_for(envs)
    with pytest.raises(ValueError, match="terminal_observation.*SameStep"):
        vecenv.Collector(envs, buffer=buffer).collect(steps=40)
    envs.metadata = {**envs.metadata, "autoreset_mode": "SameStep"}
    stats = vecenv.Collector(envs, buffer=buffer).collect(episodes=8)
    rows = buffer.get(buffer.ids())
    obs, next_obs = (part["observation"] if by_key else part for part in (rows.obs, rows.next_obs))
    assert (next_obs - obs == [0, 0, 1]).all() and (rows.terminated | rows.truncated).sum() == 8
    assert [set(info) for info in stats.final_infos] == [{"t", "action_mask"}] * 8
