"""Which envs wait for which, while jobs are played."""

import itertools
import time

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from vecenv import Job


class Dawdler(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.left, self.seconds = options["steps"], options["seconds"]
        return 0, {}

    def step(self, action):
        time.sleep(self.seconds)
        self.left -= 1
        return 0, 0.0, not self.left, False, {}


def batch_sizes(backend, seconds=0.0, **options):
    sizes = []

    def policy(obs):
        sizes.append(len(obs))
        time.sleep(seconds)
        return obs

    with vecenv.make(Dawdler, 4, backend=backend, **({"num_workers": 2} if backend == "shmem" else {})) as envs:
        vecenv.evaluate(envs, policy, [Job(0, {"steps": 20, "seconds": 0})] * 4, progress=False, **options)
    return sizes


def test_wait_num_sets_the_batches():
    sizes = batch_sizes("dummy", wait_num=2)
    assert max(sizes) == 2 and sum(sizes) == 80


@pytest.mark.slow
def test_a_slow_policy_gets_full_batches():
    assert np.median(batch_sizes("shmem", seconds=0.05)) == 4


@pytest.mark.slow
def test_under_a_quick_policy_no_worker_waits_for_another():
    slow, quick = Job(0, {"steps": 6, "seconds": 0.4}), Job(0, {"steps": 1, "seconds": 0.05})
    with vecenv.make(Dawdler, 2, num_workers=2) as envs:
        episodes = vecenv.Collector(envs).run(itertools.chain([slow], itertools.repeat(quick)))
        assert len([*itertools.takewhile(lambda episode: episode.index, episodes)]) > 8  # in lockstep, 3
