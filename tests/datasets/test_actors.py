"""A dataset under actors that are slow, or far away."""

import time
from functools import partial

import gymnasium as gym
import pytest

import vecenv
from tests.datasets.support import ACTION, OBS, Tagged, require_true
from tests.support import eventually
from vecenv import Dataset


class Stuck(Tagged):
    """The env of seed 0 is slow from its first step, and any env after its first episode, until another is on disk."""

    def __init__(self, folder):
        self.folder, self.resets = folder, 0

    def reset(self, *, seed=None, options=None):
        self.resets, self.first = self.resets + 1, seed == 0
        return super().reset(seed=seed)

    def step(self, action):
        time.sleep(0.01)
        if self.first or self.resets > 1:
            assert eventually(lambda: len(vecenv.Dataset(self.folder)))
        return super().step(action)


@pytest.mark.slow
def test_an_episode_waits_neither_for_its_next_step_nor_for_another_actor(tmp_path):
    with (
        vecenv.Dataset.create(tmp_path, OBS, ACTION) as data,
        vecenv.Actors(lambda: Stuck(tmp_path), 2, None, data, backend="shmem", num_workers=2, seed=0) as actors,
    ):
        assert actors.collect(steps=40).steps == 40
    assert len(data) == 40


@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("backend", ["ray"])
def test_a_clusters_nodes_need_not_share_the_folder(tmp_path, cluster, backend):
    with (
        vecenv.Dataset.create(tmp_path, OBS, ACTION) as data,
        vecenv.Actors(Tagged, 4, None, data, backend=backend, num_workers=2, seed=0) as actors,
    ):
        assert actors.collect(episodes=12).steps == len(data)
    require_true(data.get(data.ids()))
    (only,) = tmp_path.glob("parts/*")  # this process's
    assert len(data.episodes()) == 12 and only.is_dir()


class Stalling(gym.Env):
    """Ten episodes of one step, and then a step that lasts until a file appears."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, signal):
        self.signal, self.steps = signal, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        while self.steps > 10 and not self.signal.exists():
            time.sleep(0.01)
        return 1, 0.0, True, False, {}


def test_episodes_that_end_in_a_burst_do_not_wait_for_a_slow_step(tmp_path):
    data = Dataset.create(tmp_path / "data", Stalling.observation_space, Stalling.action_space)
    with data, vecenv.Actors(partial(Stalling, tmp_path / "go"), 1, buffer=data) as actors, actors.running():
        try:
            assert eventually(lambda: len(Dataset(data.path)) == 10)
        finally:
            (tmp_path / "go").touch()
