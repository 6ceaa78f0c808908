"""Episodes as jobs, and action chunks, beside a plain loop."""

import itertools
import os
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support import MODES
from vecenv import Job


class Walk(gym.Env):
    """Observes [seed, step, the sum of its actions]. Its length comes from its seed, or its options."""

    observation_space, action_space = gym.spaces.Box(0, 2**40, (3,), np.int64), gym.spaces.Discrete(50)

    def __init__(self, pay=1.0):
        self.pay, self.steps, self.resets = pay, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options, self.resets = options or {}, self.resets + 1
        self.obs = np.array([self.np_random.integers(99) if seed is None else seed, 0, 0])
        self.length = self.options.get("length", 2 + self.obs[0] % 7)
        while "wait_for" in self.options and not os.path.exists(self.options["wait_for"]):
            time.sleep(0.01)
        return self.obs, {}

    def step(self, action):
        self.obs, self.steps = self.obs + np.array([0, 1, action]), self.steps + 1
        if self.obs[1] == 2 and "fail" in self.options and not os.path.exists(path := self.options["fail"]):
            if self.options.get("once"):
                open(path, "w").close()
            raise OSError("it broke")
        done, odd = self.obs[1] == self.length, bool(self.obs[0] % 2)
        return self.obs, self.pay * action, done and not odd, done and odd, {"sum": int(self.obs[2])}


def policy(obs):
    return (obs[:, 0] + obs[:, 2]) % 50


def chunks(obs):
    return vecenv.Decision(policy(obs)[:, None] // 2 + np.arange(5), {"asked_at": obs[:, 1]})


def by_hand(seed, chunk=None):
    env, actions = Walk(), []
    obs, _ = env.reset(seed=seed)
    while len(actions) < env.length:
        plan = policy(obs[None]) if chunk is None else chunks(obs[None]).action[0, :chunk]
        for action in plan[: env.length - len(actions)]:
            obs = env.step(action)[0]
            actions.append(int(action))
    return actions


def buffer_for(envs, capacity=1000, **options):
    return vecenv.ReplayBuffer(capacity, envs.single_observation_space, envs.single_action_space, **options)


def walks(count, backend="dummy", **options):
    return vecenv.make(Walk, count, backend=backend, **options)


def played(collector, jobs, **options):
    return sorted(collector.run(jobs, **options), key=lambda episode: episode.index)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"wait_num": 2}, {"groups": 2}, {"chunk": 3}, {"chunk": 1, "wait_num": 2}])
def test_each_job_is_played_once_and_whole(mode, options):
    seeds, chunk = [*range(12), 3, 3], options.get("chunk")
    with walks(4, autoreset_mode=mode) as envs:
        collector = vecenv.Collector(envs, chunks if chunk else policy, buffer := buffer_for(envs), **options)
        episodes = played(collector, seeds, keep=True)
        assert sum(envs.get_attr("steps")) == len(buffer) == sum(episode.length for episode in episodes)
        assert sum(envs.get_attr("resets")) == len(seeds)
    for index, (seed, episode) in enumerate(zip(seeds, episodes, strict=True)):
        actions, rows = by_hand(seed, chunk), buffer.get(episode.ids)
        assert (episode.index, episode.seed, episode.options, episode.length) == (index, seed, None, len(actions))
        assert episode.total_reward == sum(actions) and episode.final_info == {"sum": sum(actions)}
        assert episode.terminated == (seed % 2 == 0) and (rows.env_id == episode.env_id).all()
        for batch in (rows, episode.batch):
            assert batch.action.tolist() == actions and (batch.id == episode.ids).all()
            assert (batch.obs[:, 0] == seed).all() and (batch.next_obs[:, 2] == np.cumsum(actions)).all()
            assert not chunk or (batch.extras["asked_at"] == batch.obs[:, 1] // chunk * chunk).all()


def test_random_actions_and_missing_seeds_do_not_depend_on_the_number_of_envs():
    results = []
    for count in (1, 5):
        with walks(count) as envs:
            collector = vecenv.Collector(envs, seed=1)
            episodes = [
                *played(collector, [*range(5), Job(), Job()], keep=True),
                *played(collector, [Job()] * 7, keep=True),
            ]
        results.append([(episode.seed, *episode.batch.action.tolist()) for episode in episodes])
    assert results[0] == results[1] and len(set(results[0])) == 14


def test_jobs_are_read_as_envs_come_free_and_the_loop_can_be_left():
    read = []

    def endless(options):
        for seed in itertools.count():
            read.append(seed)
            options["length"] = 2 + seed
            yield Job(seed, options)

    with walks(3) as envs:
        collector = vecenv.Collector(envs, policy, buffer := buffer_for(envs))
        for episode in collector.run(endless({})):
            assert episode.options == {"length": episode.length} and len(read) <= episode.index + 3
            if episode.index == 4:
                break
        assert len(buffer.episodes()) == 5 and len(envs.get_attr("steps")) == 3
        assert collector.collect(steps=20).steps >= 20
        rows = buffer.get(buffer.ids())
        assert (rows.next_obs[:, :2] == rows.obs[:, :2] + [0, 1]).all()


@pytest.mark.parametrize("disturb", [lambda c: c.collect(steps=5), lambda c: c.envs.reset(), lambda c: c.state_dict()])
@pytest.mark.filterwarnings("ignore:.*resumable")
def test_jobs_under_way_are_played_anew_after_another_use_of_the_envs(disturb):
    with walks(3) as envs:
        collector, results = vecenv.Collector(envs, policy), []
        for episode in collector.run(range(8)):
            results.append((episode.index, episode.total_reward))
            disturb(collector)
    assert sorted(results) == [(seed, sum(by_hand(seed))) for seed in range(8)]


@pytest.mark.parametrize("bad", [None, True, -1, Job(1.5), Job(0, [1]), Job(0, env=3), Job(0, env="Nowhere-v9")])
def test_a_bad_job_is_named_after_the_others_have_finished(bad):
    with walks(2) as envs:
        collector, indexes = vecenv.Collector(envs, policy), []
        with pytest.raises((TypeError, ValueError, gym.error.Error), match="job 3"):
            indexes.extend(episode.index for episode in collector.run([0, 1, 2, bad, 4]))
        assert sorted(indexes) == [0, 1, 2] and len(played(collector, [5])) == 1


@pytest.mark.filterwarnings("ignore:restarting")
@pytest.mark.parametrize("mode", MODES)
def test_a_job_whose_env_fails_is_played_again_but_not_for_ever(tmp_path, mode):
    with walks(2, max_restarts=2, autoreset_mode=mode) as envs:
        collector = vecenv.Collector(envs, policy, buffer := buffer_for(envs))
        episodes = played(collector, [4, Job(5, {"fail": tmp_path / "a", "once": True}), 6], keep=True)
        assert [episode.batch.action.tolist() for episode in episodes] == [by_hand(seed) for seed in (4, 5, 6)]
        assert (tmp_path / "a").exists() and len(buffer.episodes()) == 3
        with pytest.raises(vecenv.VecEnvError, match=r"job 1: .* 3 tries"):
            played(collector, [4, Job(5, {"fail": tmp_path / "b"})])
    with walks(2) as envs, pytest.raises(OSError, match="job 1"):
        played(vecenv.Collector(envs, policy), [4, Job(5, {"fail": tmp_path / "b"})])


def test_a_job_may_have_its_own_env():
    double = partial(Walk, 2.0)
    with walks(2) as envs:
        collector = vecenv.Collector(envs, policy)
        episodes = played(collector, [Job(1, env=env) for env in (None, double, double, None, double)])
        assert [episode.total_reward / sum(by_hand(1)) for episode in episodes] == [1, 2, 2, 1, 2]
        collector.reset()
        assert envs.get_attr("pay") == (1.0, 1.0)


@pytest.mark.slow
def test_a_slow_reset_holds_up_no_other_env(tmp_path):
    with walks(2, "shmem", num_workers=2) as envs:
        order = []
        for episode in vecenv.Collector(envs, policy).run([Job(0, {"wait_for": tmp_path / "go"}), *range(5)]):
            order.append(episode.index)
            if len(order) == 5:
                (tmp_path / "go").touch()
    assert order == [1, 2, 3, 4, 5, 0]


def test_envs_that_step_only_as_a_whole_cannot_play_jobs():
    with pytest.raises(ValueError, match=r"run\(jobs\) needs"):
        vecenv.Collector(gym.vector.SyncVectorEnv([Walk])).run([0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["lockstep", "wait_num", "gymnasium"])
def test_chunks_are_played_open_loop_and_every_step_is_stored(mode, kind):
    sizes = []

    def counted(obs, context):
        sizes.append(len(obs))
        assert (context.first == (obs[:, 1] == 0)).all() and (context.reward == context.action).all()
        return chunks(obs)

    envs = (
        gym.vector.SyncVectorEnv([Walk] * 4, autoreset_mode=mode)
        if kind == "gymnasium"
        else walks(4, autoreset_mode=mode)
    )
    options = {"chunk": 3, "wait_num": 2 if kind == "wait_num" else None, "pass_context": True, "seed": 0}
    collector = vecenv.Collector(envs, counted, buffer := buffer_for(envs), **options)
    stats = [collector.collect(steps=7) for _ in range(20)] + [collector.collect(episodes=6)]
    assert sum(one.steps for one in stats) == len(buffer) and len(stats[-1].episodes) == 6
    episodes = [episode for one in stats for episode in one.episodes]
    assert len(episodes) == len(buffer.episodes()) > 20
    for rows in (buffer.get(episode.ids) for episode in episodes):
        assert rows.action.tolist() == by_hand(int(rows.obs[0, 0]), 3)
    assert kind != "lockstep" or set(sizes[:10]) == {4}
    envs.close()


def test_a_state_holds_the_rest_of_each_chunk():
    def rows(stop):
        with walks(3, resumable=True) as envs, walks(3, resumable=True) as others:
            collector = vecenv.Collector(envs, chunks, buffer := buffer_for(envs), seed=0, chunk=4)
            collector.collect(steps=stop or 1)
            if stop:
                state, collector = collector.state_dict(), vecenv.Collector(others, chunks, buffer, chunk=4)
                collector.load_state_dict(state)
            collector.collect(steps=60)
        batch = buffer.get(buffer.ids()[:60])
        return np.column_stack([batch.obs, batch.action, batch.extras["asked_at"]]).tolist()

    assert all(rows(stop) == rows(0) for stop in (2, 7, 11, 16))


def test_a_short_chunk_is_refused():
    with walks(2) as envs, pytest.raises(vecenv.SpaceMismatch, match=r"\(2, 6 or more\).*\(2, 5\)"):
        vecenv.Collector(envs, chunks, chunk=6).collect(steps=1)
