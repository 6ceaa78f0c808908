"""What release 0.2 pickled still loads. The files were written by that release, and are never made again."""

import pickle

import numpy as np
import pytest

import vecenv
from tests.support import ROOT
from tests.test_pickles import assert_rows, pytestmark  # noqa: F401

FOLDER = ROOT / "tests/data/pickles-0.2"


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_buffers_and_batches():
    buffer = load("ReplayBuffer")
    assert_rows(buffer.get(buffer.ids()))
    assert_rows(load("Batch"))
    assert load("ReplayBuffer-stacked").sample_episodes(1)[0].next_obs[:, 1, 0, 0].tolist() == [2, 3, 4, 5, 6]


def test_sb3s_replay_buffer():
    pytest.importorskip("stable_baselines3")
    batch = load("sb3.ReplayBuffer").sample(20)
    assert (batch.next_observations - batch.observations).tolist() == [[0, 1]] * 20


def test_a_normalizer_goes_on():
    normalizer = load("Normalizer")  # of [1, 2] and [3, 6]
    assert normalizer(np.float32([3, 0])) == pytest.approx([1, -2])
    normalizer.update(np.float32([[5, 4], [7, 4]]))
    assert normalizer(np.float32([4, 4])) == pytest.approx([0, 0])


def test_settings_and_records():
    assert load("RateLimiter") == vecenv.RateLimiter(2, min_size=3, tolerance=500)
    assert repr(load("Prioritized")) == repr(vecenv.Prioritized(0.5, 0.25, anneal_steps=10))
    assert repr(load("Hindsight")) == repr(vecenv.Hindsight(np.subtract))
    assert load("ReplayStats").stored == 6 and load("ShardedStats").stored == 7 and load("EpisodeOver").env_ids == [0]
    assert load("CollectStats").episode_returns.tolist() == [8, 9] and load("Context").first.all()
    assert load("Decision").extras["value"].tolist() == [2, 3]


def test_classes_and_functions_by_name():
    names = load("names")
    assert len(names) == 23 and all(value is getattr(vecenv, name) for name, value in names.items())
