import contextlib
import errno
import functools
import gc
import os
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.datasets.support import ACTION, OBS, Tagged, demonstration, require_true
from tests.support import ROOT
from vecenv import Dataset
from vecenv.buffers.dataset import recording, writer


@pytest.fixture(params=["collector", "dummy", pytest.param("shmem", marks=pytest.mark.slow)])
def feed(request, tmp_path):
    """A new dataset, and a collector or actors that fill it."""
    with Dataset.create(tmp_path, OBS, ACTION, info_keys=["time"]) as data:
        if request.param == "collector":
            with vecenv.make(Tagged, 4, backend="dummy") as envs:
                yield data, vecenv.Collector(envs, None, data, seed=0)
        else:
            with vecenv.Actors(Tagged, 4, None, data, backend=request.param, num_workers=2, seed=0) as actors:
                yield data, actors


def test_collected_episodes_are_whole_true_and_on_disk(feed):
    data, source = feed
    stats = source.collect(episodes=20)
    opened = Dataset(data.path)
    assert len(opened.episodes()) == 20 and len(opened) == len(data) == stats.steps
    for episode in opened.records():
        require_true(batch := opened.get(episode.ids))
        assert batch.next_info["time"].tolist() == batch.reward.tolist() == list(range(1, episode.length + 1))
        assert episode.total_reward == batch.reward.sum() and episode.env_id == batch.env_id[0]
        assert episode.final_info["is_success"] == episode.terminated == batch.terminated[-1] != batch.truncated[-1]
    assert {episode.env_id for episode in opened.records()} == {0, 1, 2, 3}


def test_close_keeps_unfinished_episodes_as_cut_segments(feed):
    data, source = feed
    steps = sum(source.collect(steps=10).steps for _ in range(5))
    whole = len(data)
    data.close()
    require_true(batch := Dataset(data.path).get(data.ids()))
    assert whole == sum(map(len, data.episodes())) < len(batch) == steps
    with pytest.raises(RuntimeError, match="closed"):
        source.collect(steps=10)


def test_a_background_is_read_while_it_records(feed):
    data, source = feed
    with source.running():
        while not len(Dataset(data.path)) or not data.can_sample():
            time.sleep(0.05)
        require_true(data.sample(8))
    data.close()
    assert len(data) == source.poll().steps


def test_a_demonstration_needs_no_rewards_flags_or_last_observation(tmp_path):
    with Dataset.create(tmp_path, spaces.Discrete(9), spaces.Discrete(9)) as data:
        data.add_episode([1, 2, 3], [4, 5, 6], info={"is_success": [False, False, True]})
        data.add_episode([1, 2, 3], [4, 5], [0.5, 1], terminated=False, seed=7, options={"task": "a"})
        data.add_episode([7, 8], [0], terminated=False, truncated=False)
    batch, (first, second) = data.get(data.ids()), data.records()
    assert batch.next_obs.tolist() == [2, 3, 3, 2, 3, 8] and batch.reward.tolist() == [0, 0, 0, 0.5, 1, 0]
    assert batch.terminated.nonzero()[0] == batch.next_info["obs_unknown"].nonzero()[0] == 2
    assert batch.truncated.nonzero()[0] == 4 and first.final_info == {"is_success": True}
    assert (second.seed, second.options, second.total_reward, second.terminated) == (7, {"task": "a"}, 1.5, False)


def test_any_space_reward_shape_and_changing_extras(tmp_path):
    space = spaces.Tuple([spaces.Sequence(spaces.Discrete(3)), spaces.MultiBinary(2)], seed=0)
    action, rewards = spaces.Dict(say=spaces.Text(3), move=spaces.Discrete(2)), spaces.Box(0, 9, (2, 2))
    obs, acts = (((0,), (), (1, 2)), np.eye(3, 2, dtype=np.int8)), {"say": ("a", "bc"), "move": np.array([1, 0])}
    with Dataset.create(tmp_path, space, action, reward_space=rewards) as data:
        for extras in ({"n": [1, 2]}, {"n": [0.5, 1.5], "list": [[1], [2, 3]]}, None):
            data.add_episode(obs, acts, np.arange(8).reshape(2, 2, 2), extras=extras)
    batch = Dataset(tmp_path).get([4, 0, 3])
    assert batch.next_obs[0] == ((), (), (1, 2)) and batch.action["say"] == ("a", "a", "bc")
    assert batch.extras["n"].tolist() == [0, 1, 1.5] and batch.extras["_n"].tolist() == [False, True, True]
    assert batch.extras["list"].tolist() == [None, None, [2, 3]] and batch.reward[2].tolist() == [[4, 5], [6, 7]]
    assert data.get([5]).extras.keys() == batch.extras.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3, 4], [1, 2]), "got 2 and 4"),
        (([1], []), "got 0 and 1"),
        (([1.5, 2], [1]), "obs"),
        (([1, 2], [1], [1, 2]), "reward"),
        (([1, 2], [1], None, [True]), "True or False"),
        (([1, 2], 1), "a row for each step"),
    ],
)
def test_a_bad_episode_is_refused_and_leaves_nothing(tmp_path, arguments, message):
    data = Dataset.create(tmp_path, spaces.Discrete(9), spaces.Discrete(9))
    with data, pytest.raises((TypeError, ValueError), match=message):
        data.add_episode(*arguments)
    assert len(Dataset(tmp_path)) == 0


def test_create_replaces_nothing(tmp_path):
    Dataset.create(tmp_path, OBS, ACTION).add_episode(*demonstration(0, 2))
    with pytest.raises(FileExistsError, match="exist_ok"):
        Dataset.create(tmp_path, OBS, ACTION)
    with pytest.raises(ValueError, match=r"another info_keys, \(\) and not 'all'.*append=True"):
        Dataset.create(tmp_path, OBS, ACTION, info_keys="all", exist_ok=True)
    with pytest.raises(ValueError, match=r"another reward_shape, \(\) and not \(2,\); and another images"):
        Dataset.create(tmp_path, OBS, ACTION, reward_space=spaces.Box(0, 1, (2,)), images="video", exist_ok=True)
    with pytest.raises(ValueError, match="another action_space"):
        Dataset.create(tmp_path, OBS, spaces.Box(-1, 1, (3,)), exist_ok=True)
    assert len(Dataset.create(tmp_path, OBS, ACTION, exist_ok=True)) == 2


@pytest.mark.slow
def test_memory_stays_flat_in_a_long_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_PART_BYTES", 1 << 19)
    monkeypatch.setattr(writer, "_QUEUED_BYTES", 1 << 19)
    noise = np.random.default_rng(0).integers(256, size=(301, 1, 65536), dtype=np.uint8)
    with Dataset.create(tmp_path, spaces.Box(0, 255, (65536,), np.uint8), spaces.Discrete(2)) as data:
        (stream := data.writer()).start(noise[0])
        tracemalloc.start()
        for frame in noise[1:]:
            stream.append([0], [0], frame, [False], [False])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < noise.nbytes / 3
    np.testing.assert_array_equal(data.get(data.ids()).next_obs, noise[1:, 0])


def test_a_full_disk_is_raised_and_loses_nothing(feed, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    data, source = feed
    source.collect(episodes=4)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="cannot write to the dataset: No space"):
            source.collect(episodes=4)
        assert len(Dataset(data.path).episodes()) == 4
    source.collect(episodes=4)
    data.close()
    assert len(data.episodes()) == 8 + len(source.poll().episode_lengths)
    require_true(data.get(data.ids()))


TASK = """
import sys, vecenv
from tests.datasets.support import *
data, first = vecenv.Dataset.create(sys.argv[1], OBS, ACTION, exist_ok=True), int(sys.argv[2])
for tag in range(first, first + 900):
    data.add_episode(*demonstration(tag, 5))
    print(tag, flush=True)
"""


@pytest.mark.slow
def test_tasks_share_a_folder_and_a_kill_loses_no_written_episode(tmp_path):
    commands = [[sys.executable, "-c", TASK, tmp_path, str(first)] for first in (0, 1000)]
    tasks, reported = [subprocess.Popen(each, cwd=ROOT, stdout=subprocess.PIPE) for each in commands], set()
    for task in tasks:
        with task:
            reported.update(int(task.stdout.readline()) for _ in range(10))
            task.kill()
            reported.update(map(int, task.stdout))
    with Dataset(tmp_path, append=True) as data:
        before = data.get(data.ids())
        data.add_episode(*demonstration(5000, 2))
    require_true(before)
    assert reported <= set(before.action[:, 0].tolist()) and len(before) == 5 * len(set(before.action[:, 0]))
    assert Dataset(tmp_path).get(data.ids()).action.tolist() == [*before.action.tolist(), [5000, 0], [5000, 1]]


def test_appending_with_the_same_seed_repeats_no_episode(tmp_path):
    for _ in range(3):
        with Dataset.create(tmp_path, OBS, ACTION, exist_ok=True) as data, vecenv.DummyVectorEnv([Tagged] * 2) as envs:
            vecenv.Collector(envs, None, data, seed=0).collect(episodes=2)
    assert len(set(data.get(data.ids()).obs["desired_goal"][:, 0])) == 6


def test_a_dataset_that_is_dropped_keeps_its_steps(tmp_path):
    with vecenv.DummyVectorEnv([Tagged]) as envs:
        vecenv.Collector(envs, None, Dataset.create(tmp_path, OBS, ACTION), seed=0).collect(steps=2)
    gc.collect()
    while len(Dataset(tmp_path)) != 2:
        time.sleep(0.05)


def test_jobs_are_recorded_with_their_seeds_and_know_their_rows(feed):
    data, source = feed
    played = list(source.run(vecenv.Job(seed=seed, options={"task": seed % 2}) for seed in range(9)))
    stored = {each.seed: each for each in Dataset(data.path).records()}
    assert sorted(stored) == list(range(9))
    for episode in played:
        record, tag = stored[episode.seed], Tagged().reset(seed=episode.seed)[1]["tag"]
        assert (record.index, record.options, record.env_id) == (episode.index, episode.options, episode.env_id)
        assert record.ids.tolist() == episode.ids.tolist()
        assert data.get(episode.ids).obs["achieved_goal"].tolist() == [[tag, time] for time in range(episode.length)]
    for episode in source.collect(episodes=5).episodes:
        assert data.get(episode.ids).reward.sum() == episode.total_reward


@pytest.mark.parametrize("kind", ["collector", "actors"])
def test_a_loaded_state_goes_on_in_segments_that_are_not_whole(tmp_path, kind):
    state, steps = None, 0
    for _ in range(2):
        with Dataset.create(tmp_path, OBS, ACTION, exist_ok=True) as data, contextlib.ExitStack() as stack:
            options = {"backend": "dummy", "resumable": True}
            if kind == "actors":
                source = stack.enter_context(vecenv.Actors(Tagged, 2, None, data, seed=0, max_restarts=1, **options))
            else:
                source = vecenv.Collector(stack.enter_context(vecenv.make(Tagged, 2, **options)), None, data, seed=0)
            if state:
                with pytest.warns(UserWarning, match="dataset"):
                    source.load_state_dict(state)
            steps += source.collect(steps=30).steps
            state = source.state_dict()
    require_true(data.get(data.ids()))
    assert len(data) == steps and {data.get(ids).obs["achieved_goal"][0, 1] for ids in data.episodes()} == {0}


BACKGROUND = """
import sys, time, vecenv
from tests.datasets.support import *
data = vecenv.Dataset.create(sys.argv[1], OBS, ACTION)
collector = vecenv.Collector(vecenv.DummyVectorEnv([Tagged] * 2), None, data)
collector.start()
while len(data) < 50:
    time.sleep(0.05)
print(collector.poll().steps)
"""


@pytest.mark.slow
def test_a_script_that_never_closes_keeps_its_steps(tmp_path):
    done = subprocess.run([sys.executable, "-c", BACKGROUND, tmp_path], cwd=ROOT, capture_output=True, check=True)
    data = Dataset(tmp_path).verified()
    assert len(data) >= int(done.stdout) and not done.stderr
    require_true(data.sample(32))


def test_an_evaluation_is_recorded(tmp_path):
    with Dataset.create(tmp_path, OBS, ACTION) as data, vecenv.DummyVectorEnv([Tagged] * 2) as envs:
        report = vecenv.evaluate(envs, None, range(7), buffer=data)
    won = Dataset(tmp_path).filter(lambda episode: episode.final_info["is_success"])
    assert sorted(each.seed for each in won.records()) == np.flatnonzero(report.successes).tolist()
    assert len(data) == sum(report.lengths)


class Crashes(Tagged):
    def __init__(self, marker):
        self.marker = marker

    def step(self, action):
        if self.time == 2 and not self.marker.exists():
            self.marker.touch()
            os._exit(1)
        return super().step(action)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*restart")
def test_a_job_whose_actor_is_lost_is_stored_once(tmp_path):
    make = functools.partial(Crashes, tmp_path / "crashed")
    with Dataset.create(tmp_path, OBS, ACTION) as data, vecenv.Actors(make, 2, None, data, max_restarts=2) as actors:
        assert len(list(actors.run(map(vecenv.Job, range(6))))) == 6
    assert sorted(each.seed for each in data.records()) == list(range(6)) and (tmp_path / "crashed").exists()
    require_true(data.get(data.ids()))


@pytest.mark.parametrize("record", [{"seed": "7"}, {"options": 3}, {"final_info": [1]}])
def test_a_bad_record_is_refused(tmp_path, record):
    with Dataset.create(tmp_path, OBS, ACTION) as data, pytest.raises(TypeError, match=next(iter(record))):
        data.add_episode(*demonstration(0, 2), **record)
    assert not len(Dataset(tmp_path))
