import os
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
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
from tests.envs import Counter, Sampler, counters, one_faulty
from tests.support import MODES, assert_same
from tests.systems import KILL

RUNNERS = {
    "dummy": vecenv.DummyVectorEnv,
    "shmem": vecenv.ShmemVectorEnv,
    "statistics": lambda *a, **k: wrappers.RecordEpisodeStatistics(vecenv.DummyVectorEnv(*a, **k)),
    "listed": lambda *a, **k: wrappers.DictInfoToList(vecenv.DummyVectorEnv(*a, **k)),
    "sync": partial(gym.vector.SyncVectorEnv, copy=False),
    "async": partial(gym.vector.AsyncVectorEnv, copy=False),
}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("runner", RUNNERS)
def test_episodes_of_three_and_five_in_every_mode(runner, mode):
    envs = RUNNERS[runner]([lambda i=i, n=n: Copying(Counter(i, n)) for i, n in enumerate([3, 5])], autoreset_mode=mode)
    buffer, policy = buffer_for(envs, info_keys=["t"]), Vandal()
    collector = vecenv.Collector(envs, policy, buffer, pass_context=True)
    stats = collector.collect(episodes=5)
    assert stats.steps == len(assert_true_rows(buffer, [3, 5]).obs) == 3 * 3 + 2 * 5
    assert sorted(stats.episode_lengths) == [3, 3, 3, 5, 5]
    assert sorted(stats.episode_returns) == pytest.approx([6.03] * 3 + [15.6] * 2)
    assert [info["t"] for info in stats.final_infos] == list(stats.episode_lengths)
    calls = [collector.collect(steps=7) for _ in range(6)]
    assert all(7 <= call.steps <= 8 for call in calls)
    assert len(assert_true_rows(buffer, [3, 5]).obs) == 19 + sum(call.steps for call in calls)
    assert {int(n) for call in calls for n in call.episode_lengths} == {3, 5}
    assert mode is NEXT or set(policy.batches) == {2}
    envs.close()


@pytest.mark.parametrize("mode", MODES)
def test_first_ready(build, backend, mode):
    lengths = [1, 2, 3, 4, 5]
    factories = [partial(Counter, i, n, delay=0.002 * (i == 4)) for i, n in enumerate(lengths)]
    envs = build(backend, factories, autoreset_mode=mode, num_workers=3)
    buffer = buffer_for(envs, info_keys=["t"])
    collector = vecenv.Collector(envs, Vandal(), buffer, wait_num=2, pass_context=True)
    assert sorted(collector.collect(episodes=7).episode_lengths) == [1, 1, 2, 2, 3, 4, 5]
    steps = [collector.collect(steps=40).steps for _ in range(3)]
    assert all(40 <= n < 45 for n in steps) and envs.get_attr("index") == (0, 1, 2, 3, 4)
    assert len(assert_true_rows(buffer, lengths).obs) == 18 + sum(steps)


@pytest.mark.slow
def test_the_random_policy_is_seeded_and_the_same_in_every_mode():
    def actions(mode, seed):
        with vecenv.make("CartPole-v1", 3, backend="dummy", autoreset_mode=mode) as envs:
            buffer = buffer_for(envs)
            vecenv.Collector(envs, buffer=buffer, seed=seed).collect(episodes=90)
        rows = buffer.get(buffer.ids())
        order = np.argsort(rows.env_id, kind="stable")
        return rows.action[order], rows.obs[order], rows.next_obs[order]

    first = actions(NEXT, 1)
    for mode in MODES:
        assert_same(actions(mode, 1), first)
    assert 0.4 < first[0].mean() < 0.6 and first[0].tolist() != actions(NEXT, 2)[0].tolist()


@pytest.mark.parametrize("mode", MODES)
def test_any_space_reaches_the_buffer(build, mode):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (2,), np.uint8), more=spaces.Tuple([spaces.Text(4), spaces.Discrete(3)])
    )
    envs = build("shmem", [partial(Sampler, space)] * 3, autoreset_mode=mode)
    buffer = buffer_for(envs)
    vecenv.Collector(envs, buffer=buffer, seed=0).collect(steps=60)
    rows = buffer.get(buffer.ids())
    env = Sampler(space)
    obs = env.reset(seed=1)[0]
    for at, action in zip(np.flatnonzero(rows.env_id == 1), envs.get_attr("actions")[1], strict=True):
        next_obs, _, done, _, _ = env.step(action)
        texts = [part["more"][0][at] for part in (rows.obs, rows.action, rows.next_obs)]
        assert texts == [part["more"][0] for part in (obs, action, next_obs)]
        assert_same(rows.next_obs["image"][at], next_obs["image"])
        obs = env.reset()[0] if done else next_obs


def test_wrappers_are_not_bypassed(build):
    envs = build("dummy", counters([2, 3]), autoreset_mode=DISABLED)
    envs = wrappers.TransformReward(wrappers.TransformObservation(envs, lambda obs: obs + 100), np.negative)
    buffer = buffer_for(envs)
    vecenv.Collector(envs, buffer=buffer).collect(steps=20)
    rows = buffer.get(buffer.ids())
    assert rows.obs.min() == 100 and rows.reward.max() < 0 and (rows.next_obs - rows.obs == [0, 0, 1]).all()
    with pytest.raises(ValueError, match="wait_num=1.*wrapper"):
        vecenv.Collector(envs, wait_num=1)


def test_gymnasiums_native_cartpole():
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    buffer = buffer_for(envs)
    stats = vecenv.Collector(envs, buffer=buffer, seed=0).collect(steps=500)
    rows = buffer.get(buffer.ids())
    assert (rows.reward == 1).all() and rows.terminated.sum() == len(stats.episode_returns) > 5
    assert np.allclose(rows.next_obs[:, 0], rows.obs[:, 0] + 0.02 * rows.obs[:, 1], atol=1e-5)


@pytest.mark.parametrize("mode", MODES[:2])
def test_ales_own_vector_env(mode):
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv("pong", 2, max_num_frames_per_episode=80, autoreset_mode=mode)
    buffer = buffer_for(envs, info_keys=["episode_frame_number"])
    stats = vecenv.Collector(envs, buffer=buffer, seed=0).collect(episodes=6)
    rows = buffer.get(buffer.ids())
    assert rows.truncated.sum() == 6 and len(rows.obs) == stats.episode_lengths.sum()
    assert (rows.next_obs[:, :3] == rows.obs[:, 1:]).all()
    envs.close()


@pytest.mark.parametrize("each_env", [False, True])
def test_running_normalisation_warns_once(each_env, recwarn):
    envs = vecenv.make("CartPole-v1", 2, backend="dummy", wrappers=[gym.wrappers.NormalizeReward] * each_env)
    envs = envs if each_env else wrappers.NormalizeObservation(envs)
    rollout = vecenv.RolloutBuffer(envs.single_observation_space, envs.single_action_space)
    vecenv.Collector(envs, buffer=rollout).collect(steps=5)
    collector = vecenv.Collector(envs, buffer=buffer_for(envs))
    collector.collect(steps=5), collector.collect(steps=5)
    assert sum("old scales" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("swap", [False, True])
def test_goes_on_mid_episode_after_the_buffer_is_cleared_or_swapped(build, swap):
    envs = build("dummy", counters([9, 9]))
    collector = vecenv.Collector(envs, buffer=buffer_for(envs))
    collector.collect(steps=4)
    if swap:
        collector.buffer = buffer_for(envs)
    collector.buffer.clear()
    collector.collect(steps=2)
    assert collector.buffer.get(collector.buffer.ids()).obs.tolist() == [[0, 0, 2], [1, 0, 2]]
    collector.collect(steps=40)
    assert {len(episode.reward) for episode in collector.buffer.sample_episodes(20)} == {9}


def test_a_rate_limit_drops_no_step(build):
    envs = build("dummy", counters([3, 5]))
    limiter = vecenv.RateLimiter(samples_per_insert=1, min_size=4, tolerance=8, timeout=0.01)
    buffer = buffer_for(envs, info_keys=["t"], limiter=limiter)
    collector = vecenv.Collector(envs, Vandal(), buffer, pass_context=True)
    for _ in range(5):
        with pytest.raises(vecenv.RateLimited):
            collector.collect(steps=100)
        buffer.sample(4)
    assert len(assert_true_rows(buffer, [3, 5]).obs) > 20


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.parametrize("wait_num", [None, 2])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_restarts_invent_nothing(build, tmp_path, mode, wait_num):
    (tmp_path / "strike").touch()
    factories = one_faulty(length=5, phase="step", fault="raise", at=2, budget=tmp_path)
    envs = build("shmem", factories, autoreset_mode=mode, max_restarts=1)
    buffer = buffer_for(envs)
    collector = vecenv.Collector(envs, buffer=buffer, wait_num=wait_num)
    first = collector.collect(episodes=8)
    assert first.restarts == 1 and first.episode_lengths.tolist() == [5] * 8 and first.steps == 42
    second = collector.collect(steps=6)
    os.kill(envs.call("pid")[0], KILL)
    third = collector.collect(episodes=4) if wait_num else collector.collect(steps=100)
    assert third.restarts == 2 and set(third.episode_lengths) == {5}
    rows = buffer.get(buffer.ids(), n_step=4)
    assert len(rows.obs) == first.steps + second.steps + third.steps
    assert (rows.next_obs - rows.obs == rows.steps[:, None] * [0, 0, 1]).all()
    assert (rows.next_obs[rows.truncated | rows.terminated, 2] == 5).all()


def test_progress_and_bad_arguments(build, capsys):
    collector = vecenv.Collector(build("dummy", counters([3, 3])))
    collector.collect(steps=10)
    assert not capsys.readouterr().err
    collector.collect(episodes=4, progress=True)
    assert "4/4" in capsys.readouterr().err
    for arguments in ({}, {"steps": 1, "episodes": 1}, {"steps": 0}, {"episodes": -1}):
        with pytest.raises(ValueError, match="steps|episodes"):
            collector.collect(**arguments)
    collector.policy = lambda obs: np.zeros(3, int)
    with pytest.raises(vecenv.SpaceMismatch, match=r"policy's action.*\(2,\).*\(3,\)"):
        collector.collect(steps=1)


def test_a_step_held_by_a_rate_limit_is_a_copy_and_its_episodes_are_reported(build):
    envs = build("dummy", counters([3, 5]))
    limiter = vecenv.RateLimiter(samples_per_insert=1, min_size=4, tolerance=12, timeout=0.01)
    buffer, policy = buffer_for(envs, info_keys=["t"], limiter=limiter), Vandal()
    collector = vecenv.Collector(envs, policy, buffer, pass_context=True)
    with pytest.raises(vecenv.RateLimited):
        collector.collect(steps=100)
    policy.action[:], policy.seen[:] = 77, 77
    buffer.sample(8)
    stats = collector.collect(steps=1)
    rows = assert_true_rows(buffer, [3, 5])
    assert len(stats.episode_lengths) == (rows.terminated | rows.truncated).sum() > 1


@pytest.mark.parametrize("wait_num", [None, 2])
@pytest.mark.parametrize(("extra", "complaint"), [(np.zeros(9), "9 rows"), ((np.zeros(2), np.zeros(2)), "tuple")])
def test_extras_with_other_rows_are_refused(build, wait_num, extra, complaint):
    envs = build("dummy", counters([3, 3]))
    policy = lambda obs: vecenv.Decision(obs[:, 2], {"deep": {"state": extra}})  # noqa: E731
    with pytest.raises((TypeError, ValueError), match=f"'state'.*{complaint}"):
        vecenv.Collector(envs, policy, buffer_for(envs), wait_num=wait_num).collect(steps=4)


def test_an_envs_own_restarted_key(build):
    plain, restarting = (build("dummy", counters([5]), max_restarts=n) for n in (0, 1))
    for envs in (plain, restarting):
        envs.call("run", lambda env: env.info.update(restarted=True))
    stats = vecenv.Collector(plain).collect(episodes=2)
    assert stats.episode_lengths.tolist() == [5, 5] and stats.restarts == 0
    with pytest.raises(vecenv.EnvError, match="restarted.*Rename"):
        restarting.reset()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["lockstep", "wait_num", "groups", "wrapped"])
def test_every_reset_of_the_collectors_has_the_options_that_were_set(build, mode, way):
    runner = build("dummy", counters([2, 3]), autoreset_mode=mode)
    runner.set_reset_options([{"level": 0}, {"level": 1}])
    envs = wrappers.TransformReward(runner, np.negative) if way == "wrapped" else runner
    collector = vecenv.Collector(envs, **{"wait_num": {"wait_num": 1}, "groups": {"groups": 2}}.get(way, {}))
    collector.collect(steps=12), collector.collect(episodes=4), collector.collect(episodes=2)
    for i, resets in enumerate(runner.get_attr("resets")):
        assert len(resets) > 4 and all(options == {"level": i} for _, options in resets)
    collector.reset(options={"level": 9})
    runner.reset()
    assert [options for _, options in runner.get_attr("resets")[0][-2:]] == [{"level": 9}, None]


class Legal(spaces.Discrete):
    def __init__(self, env):
        super().__init__(100)
        self.env = env

    def sample(self):
        return 10 * self.env.t + int(self.np_random.integers(10))


class Board(Counter):
    """Only the moves from 10 t to 10 t + 9 are legal."""

    def __init__(self, index):
        super().__init__(index, 3 + index)
        self.action_space = Legal(self)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.slow
def test_random_actions_come_from_each_envs_own_space():
    def collected(runner, mode, **options):
        envs = RUNNERS[runner]([lambda i=i: Copying(Board(i)) for i in range(2)], autoreset_mode=mode)
        buffer = vecenv.ReplayBuffer(99, envs.single_observation_space, spaces.Discrete(100))
        vecenv.Collector(envs, buffer=buffer, seed=3, **options).collect(episodes=6)
        envs.close()
        return rows_by_env(buffer)

    first = _, obs, action, *_ = collected("dummy", NEXT)
    assert (action // 10 == obs[:, 2]).all() and len(set(action % 10)) > 5
    for runner, mode in [("shmem", SAME), ("statistics", DISABLED), ("sync", NEXT), ("async", SAME)]:
        assert_same(collected(runner, mode), first)
    assert_same(collected("dummy", DISABLED, wait_num=1), first)
    assert_same(collected("dummy", SAME, groups=2), first)


@pytest.mark.parametrize("options", [{}, {"wait_num": 1}, {"groups": 2}])
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_tensors_as_actions_and_extras(library, options):
    xp = array_library(library)

    def policy(obs):
        value = xp.asarray(obs[:, :1] * 0 + 0.5, dtype=xp.bfloat16)
        value = value.requires_grad_() * 1 if library == "torch" else value
        return vecenv.Decision(value, {"value": value, "deep": {"value": value}})

    envs = vecenv.make("Pendulum-v1", 2, backend="dummy")
    buffer = buffer_for(envs)
    vecenv.Collector(envs, policy, buffer, **options).collect(steps=6)
    rows = buffer.get(buffer.ids())
    for column in (rows.action, rows.extras["value"], rows.extras["deep"]["value"]):
        assert_same(column, np.full((6, 1), 0.5, np.float32))
