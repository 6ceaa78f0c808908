"""Jobs, chunks of actions and episodes' records under `Actors`, beside a plain loop."""

import itertools
import os
import threading
import time
from functools import partial

import numpy as np
import pytest

import vecenv
from tests.collection.actors.support import fill
from tests.collection.test_jobs import Walk, by_hand, chunks, played, policy
from tests.support import assert_same, slow
from vecenv import Job

pytestmark = pytest.mark.filterwarnings("ignore:restarting")


@pytest.fixture
def walkers(actors_of):
    def walkers(function=policy, backend="dummy", env=Walk, **options):
        return actors_of(function and (lambda actor: function), env, backend=backend, **options)

    return walkers


def assert_by_hand(episodes, seeds, buffer, chunk=None):
    for index, (seed, episode) in enumerate(zip(seeds, episodes, strict=True)):
        actions, rows = by_hand(seed, chunk), buffer.get(episode.ids)
        assert (episode.index, episode.seed, episode.length) == (index, seed, len(actions))
        assert episode.total_reward == sum(actions) and episode.final_info == {"sum": sum(actions)}
        assert rows.action.tolist() == actions and (rows.env_id == episode.env_id).all()
        assert (rows.obs[:, 0] == seed).all() and (rows.next_obs[:, 2] == np.cumsum(actions)).all()


@pytest.mark.parametrize(
    "options",
    [{}, {"chunk": 3}, {"threaded": True}, {"threaded": True, "chunk": 2}, slow({"backend": "shmem", "chunk": 3})],
)
def test_each_job_is_played_once_and_whole(walkers, options):
    seeds, chunk = [*range(12), 3, 3], options.get("chunk")
    buffer = fill(actors := walkers(chunks if chunk else policy, **options))
    episodes = played(actors, seeds, keep=True)
    assert sum(actors.get_attr("steps")) == len(buffer) and sum(actors.get_attr("resets")) == len(seeds)
    assert_by_hand(episodes, seeds, buffer, chunk)
    for episode in episodes:
        assert_same(episode.batch.obs, buffer.get(episode.batch.id).obs)
    assert actors.collect(steps=20).steps == 20


@pytest.mark.parametrize("backend", ["ray"])
def test_jobs_go_to_a_cluster(walkers, cluster, backend):
    buffer = fill(actors := walkers(backend=backend))
    assert_by_hand(played(actors, range(9)), range(9), buffer)


def test_random_actions_and_missing_seeds_are_the_collectors(walkers):
    jobs = [*range(5), Job(), Job(options={"length": 9}), Job(1, env=partial(Walk, pay=2.0)), 1]
    with vecenv.make(Walk, 1, backend="dummy") as envs:
        results = [played(one, jobs, keep=True) for one in (vecenv.Collector(envs, seed=0), walkers(None))]
    theirs, ours = ([(e.seed, e.options, e.total_reward, *e.batch.action.tolist()) for e in one] for one in results)
    assert ours == theirs and ours[-2][2] == 2 * ours[-1][2]


def test_jobs_are_read_as_envs_come_free_and_a_loop_can_be_left_or_go_on_after_other_work(walkers):
    read, buffer = [], fill(actors := walkers())
    for count, _ in enumerate(itertools.islice(actors.run(read.append(s) or s for s in itertools.count()), 9)):
        assert len(read) <= count + 4
    loop = actors.run(range(10))
    episodes = [next(loop)]
    assert actors.collect(steps=8).steps == 8
    assert_by_hand(sorted([*episodes, *loop], key=lambda episode: episode.index), range(10), buffer)


@pytest.mark.slow
def test_a_job_that_is_bad_or_fails_is_named(walkers, tmp_path):
    actors, episodes = walkers(backend="subproc"), []
    with pytest.raises(TypeError, match="job 2"):
        episodes += actors.run([0, 1, Job(options={"lock": threading.Lock()}), 3])
    assert sorted(episode.index for episode in episodes) == [0, 1]
    with pytest.raises(OSError, match="job 5: it broke"):
        played(actors, [*range(5), Job(5, {"fail": str(tmp_path / "never")})])


class Dying(Walk):
    def step(self, action):
        try:
            return super().step(action)
        except OSError:
            os._exit(3)


@pytest.mark.parametrize("options", [{}, {"threaded": True}, slow({"backend": "shmem", "env": Dying})])
def test_a_job_whose_env_crashed_is_played_again_and_counted_once(walkers, tmp_path, options):
    buffer = fill(actors := walkers(max_restarts=2, **options))
    jobs = [Job(s, {"fail": str(tmp_path / str(s)), "once": True} if s in (5, 9) else None) for s in range(12)]
    assert_by_hand(played(actors, jobs), range(12), buffer)
    rows, episodes = buffer.get(buffer.ids()), []
    assert (rows.terminated | rows.truncated).sum() == 12
    with pytest.raises(vecenv.VecEnvError, match="job 1: .* each of 3 tries"):
        episodes += actors.run([4, Job(5, {"fail": str(tmp_path / "never")}), 6])
    assert sorted(episode.index for episode in episodes) == [0, 2]


def test_a_slow_reset_holds_up_no_other_job(walkers, tmp_path):
    order, gate = [], tmp_path / "gate"
    for episode in walkers(threaded=True, num_envs=2).run([Job(0, {"wait_for": str(gate)}), *range(1, 6)]):
        order.append(episode.index)
        if len(order) == 5:
            gate.touch()
    assert order == [1, 2, 3, 4, 5, 0]


def test_evaluate_takes_actors_alone(walkers):
    report = vecenv.evaluate(walkers(), range(9))
    assert report.returns.tolist() == [sum(by_hand(seed)) for seed in range(9)]


def test_chunks_keep_batches_full_and_each_env_gets_its_share(walkers):
    def counting(obs):
        return vecenv.Decision(chunks(obs).action, {"rows": np.full(len(obs), len(obs))})

    buffer = fill(actors := walkers(counting, chunk=3))
    episodes = actors.collect(steps=200).episodes
    rows = buffer.get(buffer.ids())
    assert np.bincount(rows.env_id).tolist() == [50] * 4 and (rows.extras["rows"][:100] == 4).all()
    for episode in episodes:
        rows = buffer.get(episode.ids)
        assert rows.action.tolist() == by_hand(int(rows.obs[0, 0]), 3)


def test_a_step_has_the_version_of_the_weights_that_planned_it(actors_of):
    class Planner:
        def load_state_dict(self, weights):
            self.weights = weights

        def __call__(self, obs):
            return np.full((len(obs), 5), self.weights)

    buffer = fill(actors := actors_of(lambda actor: Planner(), Walk, backend="dummy", chunk=5))
    for version in range(6):
        buffer.version = version
        actors.set_weights(version)
        actors.collect(steps=8)
    rows = buffer.get(buffer.ids(), fields=["action", "version"])
    assert (rows.version == rows.action).all() and (rows.version != np.arange(48) // 8).any()


@pytest.mark.parametrize("backend", ["dummy", slow("shmem")])
def test_episodes_are_joined_to_their_rows(walkers, backend):
    buffer = fill(actors := walkers(backend=backend))
    actors.reset(seed=7, options={"length": 3})
    episodes = actors.collect(steps=100).episodes
    assert [(e.seed, e.options) for e in episodes if e.seed] == [(7 + i, {"length": 3}) for i in range(4)]
    with actors.running():
        time.sleep(0.05)
    for episode in [*episodes, *actors.poll().episodes[:20]]:
        rows = buffer.get(episode.ids)
        assert rows.obs[:, 1].tolist() == [*range(episode.length)] and (rows.env_id == episode.env_id).all()
        assert rows.reward.sum() == episode.total_reward and rows.terminated[-1] == episode.terminated


@pytest.mark.slow
def test_seconds_in_says_what_takes_the_time(walkers):
    actors = walkers(lambda obs: time.sleep(0.01) or policy(obs))
    fill(actors)
    assert actors.collect(steps=40).seconds_in["policy"] >= 0.1
    fill(actors := walkers(), limiter=vecenv.RateLimiter(max_adds_per_second=50))
    assert actors.collect(steps=40).seconds_in["limiter"] >= 0.1
