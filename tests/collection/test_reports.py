"""The figures and infos that a collector reports and stores are the envs' own."""

import os
import pickle
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers

import vecenv
from tests.collection.support import SAME, Copying, buffer_for
from tests.envs import Counter, counters
from tests.support import MODES, eventually
from tests.systems import KILL

WAYS = [{}, {"wait_num": 1}, {"groups": 2}]


def zeros(obs):
    return np.zeros(len(obs), int)


def plain():
    return Copying(Counter(0, 3))


def scaled():
    return gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(plain()), 0, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("runner", "factories", "on_top", "way"),
    [
        *[(vecenv.DummyVectorEnv, [scaled, plain], False, way) for way in WAYS],
        (vecenv.DummyVectorEnv, [plain, plain], True, {}),
        (vecenv.DummyVectorEnv, [scaled, scaled], True, {}),
        (gym.vector.SyncVectorEnv, [scaled, plain], False, {}),
        (gym.vector.SyncVectorEnv, [scaled, plain], True, {}),
    ],
)
def test_returns_are_those_from_beneath_normalize_reward(runner, factories, on_top, way, mode, recwarn):
    envs = runner(factories, autoreset_mode=mode)
    envs = wrappers.NormalizeReward(envs) if on_top else envs
    rollout = vecenv.RolloutBuffer(envs.single_observation_space, envs.single_action_space)
    assert vecenv.Collector(envs, zeros, rollout, **way).collect(episodes=6).episode_returns.tolist() == [6] * 6
    assert rollout.get(rollout.ids()).reward.sum() != 36 and not recwarn


class Reporting(gym.Wrapper):
    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], {"episode": "next", "env_id": 70}

    def step(self, action):
        return *self.env.step(action)[:4], {"env_id": 70, "goal": 7, "_goal": False}


@pytest.mark.parametrize("way", [*WAYS, "actors"])
def test_a_last_info_is_just_what_the_last_step_gave(way):
    envs = vecenv.make(lambda: Reporting(plain()), 2, backend="dummy", autoreset_mode=SAME)
    buffer = buffer_for(envs, info_keys=["env_id", "episode"])
    if way == "actors":
        source = vecenv.Actors(lambda: Reporting(plain()), 2, None, buffer, backend="dummy")
    else:
        source = vecenv.Collector(envs, None, buffer, **way)
    assert source.collect(episodes=4).final_infos == [{"env_id": 70, "goal": 7, "_goal": False}] * 4
    rows = buffer.get(buffer.ids())
    assert (rows.next_info["env_id"] == 70).all() and not np.any(rows.next_info.get("_episode"))


def test_a_vector_wrappers_summary_belongs_to_the_episode_that_ended():
    envs = wrappers.RecordEpisodeStatistics(vecenv.DummyVectorEnv([plain], autoreset_mode=SAME), stats_key="summary")
    buffer = buffer_for(envs, info_keys=["summary"])
    stats = vecenv.Collector(envs, zeros, buffer).collect(episodes=2)
    rows = buffer.get(buffer.ids())
    second = envs.return_queue[1] if gym.__version__.startswith("1.1.") else 6  # that version miscounts it
    assert [info["summary"]["r"] for info in stats.final_infos] == [6, second]
    assert (rows.next_info["_summary"] == rows.terminated).all() and not np.any(rows.info.get("_summary"))


@pytest.mark.parametrize("way", WAYS)
def test_steps_that_the_buffer_refuses_are_not_counted(way):
    def policy(obs):
        return vecenv.Decision(obs[:, 2], {"wide": np.zeros((len(obs), 1 + (obs[0, 2] > 1)))})

    envs = vecenv.DummyVectorEnv(counters([9, 9]))
    collector = vecenv.Collector(envs, policy, buffer_for(envs), **way)
    with pytest.raises(ValueError, match="keep the shape"):
        collector.collect(steps=18)
    assert collector.poll().steps == len(collector.buffer) > 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_poll_counts_no_step_that_a_limiter_holds_and_hears_of_a_dead_worker(build, way):
    envs = build("shmem", counters([9, 9]), num_workers=1)
    buffer = buffer_for(envs, limiter=vecenv.RateLimiter(1, min_size=2, tolerance=4))
    collector, pid = vecenv.Collector(envs, None, buffer, **way), envs.call("pid")[0]
    with pytest.raises(vecenv.WorkerDied), collector.running():
        assert eventually(lambda: sum(envs.get_attr("t")) > len(buffer) == 6)
        assert collector.poll().steps == 6
        os.kill(pid, KILL)
        eventually(lambda: collector.poll() is None)


@pytest.mark.parametrize("way", [*WAYS, "actors"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_ragged_lists_in_extras_are_stored_at_any_batch_size(way, count):
    def policy(obs):
        return vecenv.Decision(obs[:, 2], {"moves": [list(range(t)) for t in obs[:, 2]]})

    envs = vecenv.DummyVectorEnv(counters([3, 4, 3][:count]))
    if way == "actors":
        source = vecenv.Actors(plain, count, lambda _: policy, buffer_for(envs), backend="dummy")
    else:
        source = vecenv.Collector(envs, policy, buffer_for(envs), **dict.fromkeys(way, min(count, 2)))
    for steps in (1, 1, 20):
        source.collect(steps=steps)
    rows = source.buffer.get(source.buffer.ids())
    assert [list(moves) for moves in rows.extras["moves"]] == [list(range(t)) for t in rows.obs[:, 2]]


class Heavy(gym.Wrapper):
    def step(self, action):
        obs, *outcome, _ = self.env.step(action)
        return obs, *outcome, {"episode": int(obs[1]), "video": [np.zeros(1 << 20, np.uint8)]}


def test_a_background_that_is_not_polled_keeps_only_the_newest_infos():
    envs = vecenv.DummyVectorEnv([lambda: Heavy(Counter(0, 1))])
    collector = vecenv.Collector(envs, zeros, buffer_for(envs))
    with collector.running():
        assert eventually(lambda: len(collector.buffer) > 80)
    with pytest.warns(UserWarning, match="newest 32 MB of final_infos"):
        stats = collector.poll()
    count = len(collector.buffer)
    assert stats.episode_returns.tolist() == [1] * count and len(stats.final_infos) == count
    assert [info["episode"] for info in stats.final_infos if info] == list(range(count - 31, count))


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
@pytest.mark.slow
def test_a_background_keeps_the_torch_mode_in_which_it_was_started(mode):
    torch, seen = pytest.importorskip("torch"), set()

    def policy(obs):
        seen.add((torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
        return zeros(obs)

    collector = vecenv.Collector(vecenv.DummyVectorEnv([plain]), policy)
    with getattr(torch, mode)():
        collector.start()
    collector.buffer = buffer_for(collector.envs)
    assert eventually(lambda: len(collector.buffer))
    collector.stop()
    assert seen == {(mode == "enable_grad", mode == "inference_mode")}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"wait_num": 2}, {"groups": 2}])
def test_episodes_are_joined_to_their_rows(mode, options):
    with vecenv.make(counters([2, 3, 5, 7]), backend="dummy", autoreset_mode=mode) as envs:
        buffer = vecenv.ReplayBuffer(500, envs.single_observation_space, envs.single_action_space)
        collector = vecenv.Collector(envs, lambda obs: obs[:, 2], buffer, **options)
        collector.reset(seed=10, options=[{"task": i} for i in range(4)])
        collector.collect(steps=3)
        stats = collector.collect(steps=300)
    assert "final_infos" not in vars(stats) and "episodes" not in vars(stats)
    assert [episode.length for episode in stats.episodes] == stats.episode_lengths.tolist() != []
    for place, episode in enumerate(pickle.loads(pickle.dumps(stats)).episodes):
        rows, i = buffer.get(episode.ids), episode.env_id
        assert rows.obs.tolist() == [[i, rows.obs[0, 1], t] for t in range([2, 3, 5, 7][i])]
        assert (episode.index, episode.terminated, episode.final_info["who"]) == (place, i % 2 == 0, i)
        assert episode.total_reward == stats.episode_returns[place] == pytest.approx(rows.reward.sum())
        assert (episode.seed, episode.options) == ((None, None) if rows.obs[0, 1] else (10 + i, {"task": i}))


def test_an_episode_has_only_the_ids_that_the_buffer_still_holds():
    with vecenv.make(counters([4]), backend="dummy") as envs:
        buffer = vecenv.ReplayBuffer(6, envs.single_observation_space, envs.single_action_space)
        episodes = vecenv.Collector(envs, buffer=buffer).collect(episodes=3).episodes
        assert [episode.ids.tolist() for episode in episodes] == [[], [6, 7], [8, 9, 10, 11]]
        assert vecenv.Collector(envs).collect(episodes=1).episodes[0].ids is None


@pytest.mark.slow
def test_the_time_is_put_down_to_what_took_it():
    def slow(obs):
        time.sleep(0.02)
        return obs[:, 2]

    with vecenv.make(counters([4], delay=0.01), backend="dummy") as envs:
        limiter = vecenv.RateLimiter(max_adds_per_second=4)
        buffer = vecenv.ReplayBuffer(9, envs.single_observation_space, envs.single_action_space, limiter=limiter)
        stats = vecenv.Collector(envs, slow, buffer).collect(steps=3)
    times = stats.seconds_in
    assert times["envs"] >= 0.03 and times["policy"] >= 0.06 and times["limiter"] > times["buffer"] > 0
    assert sum(times.values()) <= stats.seconds


@pytest.mark.parametrize("options", [{}, {"wait_num": 2}, {"groups": 3}])
@pytest.mark.slow
def test_a_decision_gives_its_rows_their_priorities(options):
    with vecenv.make(counters([2, 3, 5]), backend="dummy") as envs:
        spaces = envs.single_observation_space, envs.single_action_space
        buffer = vecenv.ReplayBuffer(99, *spaces, sampler=vecenv.Prioritized())
        vecenv.Collector(
            envs, lambda obs: vecenv.Decision(obs[:, 2], priority=obs.sum(1) + 1.0), buffer, **options
        ).collect(steps=40)
        with pytest.raises(ValueError, match="priority must be"):
            vecenv.Collector(envs, lambda obs: vecenv.Decision(obs[:, 2], priority=[1, 2]), buffer).collect(steps=1)
    assert np.allclose(
        buffer.get(buffer.ids(), fields=["priority"]).priority, buffer.get(buffer.ids()).obs.sum(1) + 1, rtol=1e-4
    )
