"""Other libraries' vector envs: tensors, vector rewards, autoreset modes that are not declared, and ALE."""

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

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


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
    def __init__(self, envs):
        self.num_envs, self.reset, self.step = envs.num_envs, envs.reset, envs.step
        self.single_observation_space = envs.single_observation_space
        self.single_action_space = envs.single_action_space


@pytest.mark.parametrize("mode", MODES)
def test_an_undeclared_mode_is_refused_until_it_is_stated(mode, monkeypatch):
    monkeypatch.setitem(gym.vector.VectorEnv.metadata, "autoreset_mode", NEXT)  # as ALE does
    envs = Undeclared(sync(mode))
    for one in (envs, wrappers.ClipReward(envs, 0, 99)):
        with pytest.raises(ValueError, match="declares no.*Pass autoreset_mode='NextStep'"):
            vecenv.Collector(one)
    buffer = buffer_for(envs, info_keys=["t"])
    vecenv.Collector(envs, Vandal(), buffer, pass_context=True, autoreset_mode=mode.value).collect(episodes=4)
    assert len(assert_true_rows(buffer, [3, 5]).obs) == 16


def test_a_stated_mode_must_be_one_and_fit_the_declared_one():
    for stated, message in [("next", "must be 'NextStep'.*'next'"), ("SameStep", "declares.*NEXT_STEP")]:
        with pytest.raises(ValueError, match=message):
            vecenv.Collector(sync(NEXT), autoreset_mode=stated)
    assert vecenv.Collector(sync(NEXT), autoreset_mode=NEXT).collect(episodes=2).steps == 8


@pytest.mark.parametrize("mode", [NEXT, SAME])
@pytest.mark.parametrize(
    "options", [{"life_loss_info": True}, {"episodic_life": True}, {"life_loss_info": True, "limit": 81}]
)
@pytest.mark.slow
def test_ales_lost_lives_give_the_true_rows(mode, options):
    from ale_py.vector_env import AtariVectorEnv

    def breakout(mode, count, limit=9999, **options):
        small = {"img_height": 24, "img_width": 24, "num_threads": 1, "noop_max": 0}
        return AtariVectorEnv(
            "breakout", count, autoreset_mode=mode, max_num_frames_per_episode=limit, **small, **options
        )

    envs = breakout(mode, 2, **options)
    buffer = buffer_for(envs, info_keys=["lives"])
    stats = vecenv.Collector(envs, lambda obs: np.ones(len(obs), np.int64), buffer, seed=0).collect(steps=280)
    rows = buffer.get(buffer.ids())
    assert stats.steps == len(rows) and len(stats.final_infos) == (rows.terminated | rows.truncated).sum() > 5
    # The oracle steps alone, and knows a reset by the empty frames of a new stack.
    alone = breakout(NEXT, 1, **options)
    obs = alone.reset(seed=0)[0]
    for at in np.flatnonzero(rows.env_id == 0):
        next_obs, _, terminated, _, info = alone.step(np.array([1]))
        if not next_obs[0, :3].any():
            obs = next_obs
            next_obs, _, terminated, _, info = alone.step(np.array([1]))
        assert_same((rows.obs[at], rows.next_obs[at], rows.terminated[at]), (obs[0], next_obs[0], terminated[0]))
        if rows.next_info["_lives"][at]:
            assert rows.next_info["lives"][at] == info["lives"][0]
        else:
            assert mode is SAME and (rows.terminated[at] or rows.truncated[at])
        obs = next_obs
    assert "episodic_life" in options or "limit" in options or stats.final_infos[0]["lives"] == 4


@pytest.mark.parametrize("by_key", [False, True])
def test_supersuit_is_told_what_to_declare_and_then_works(by_key):
    import supersuit

    from tests.integrations.teams import Skirmish

    class Scored(Skirmish):
        def step(self, actions):
            *outcome, infos = super().step(actions)
            return *outcome, {agent: info | {"score": self.t} for agent, info in infos.items()}

    game = Scored(lifetimes=(3, 3), nested=by_key)
    envs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(game), 2, base_class="gymnasium")
    with pytest.raises(TypeError, match="single_observation_space.*SuperSuit"):
        vecenv.Collector(envs)
    envs.single_observation_space, envs.single_action_space = envs.observation_space, envs.action_space
    buffer = buffer_for(envs)
    with pytest.raises(ValueError, match="autoreset_mode=.*SameStep"):
        vecenv.Collector(envs, buffer=buffer)
    stats = vecenv.Collector(envs, buffer=buffer, autoreset_mode="SameStep").collect(episodes=8)
    rows = buffer.get(buffer.ids())
    obs, next_obs = (part["observation"] if by_key else part for part in (rows.obs, rows.next_obs))
    assert (next_obs - obs == [0, 0, 1]).all() and (rows.terminated | rows.truncated).sum() == 8
    assert list(stats.final_infos) == [{"score": 3}] * 8  # SuperSuit has put the reset's "t" over the last step's


def test_returns_that_cannot_be_known_are_refused():
    envs = gym.vector.AsyncVectorEnv([lambda: gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))])
    with pytest.raises(ValueError, match="NormalizeReward.*ShmemVectorEnv"):
        vecenv.Collector(envs)
    envs.close()
