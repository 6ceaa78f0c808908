"""Moving rows from one buffer to another. Whole moves are checked against the list, in test_model."""

import dataclasses
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import CHOICE, POINT, filled, step
from vecenv import Batch, ReplayBuffer


def times(buffer):
    return [buffer.get(ids).action.tolist() for ids in buffer.episodes()]


@pytest.mark.parametrize(
    "pieces",
    [
        lambda batch: [batch],
        lambda batch: [batch[:1], batch[1:4], batch[4:]],
        lambda batch: [Batch.concatenate([batch[:5], batch[5:]]).map(np.copy)],
        lambda batch: [pickle.loads(pickle.dumps(dataclasses.replace(batch, id=None, extras={})))],
    ],
)
def test_the_remains_of_an_episode_are_not_a_whole_one(pieces):
    small, large = filled(12, capacity=10, episode=4), ReplayBuffer(50, POINT, CHOICE)
    for piece in pieces(small.get(small.ids())):
        large.extend(piece)
    assert times(large) == times(small) == [[4, 5, 6, 7], [8, 9, 10, 11]]
    assert large.sample_timesteps(1, 13).last.sum() == 3


def test_rows_that_are_left_out_or_repeated():
    source, target = filled(12, episode=3), ReplayBuffer(50, POINT, CHOICE)
    batch = source.get([0, 1, 2, 6, 7, 8, 9, 11])
    target.extend(Batch.concatenate([batch, batch]))
    assert times(target) == [[0, 1, 2], [6, 7, 8]] * 2
    assert target.sample_timesteps(1, 9, sample_range=slice(1)).action.tolist() == [[0, 1, 2, 0, 6, 7, 8, 0, 9]]


def test_chunks_from_short_lived_buffers_still_join():
    target, chunks = ReplayBuffer(50, POINT, CHOICE), []
    for t in range(4):
        (local := ReplayBuffer(5, POINT, CHOICE)).add(*step(t, terminated=t == 3))
        chunks.append(local.get(local.ids()))
    for batch in (chunks[0], chunks[1], Batch.concatenate(chunks[2:])):
        target.extend(batch)
    assert times(target) == [[0, 1, 2, 3]]


def test_two_writers_of_one_env_id_into_a_smaller_buffer():
    space = spaces.Box(0, 255, (40_000,), np.uint8)  # so large that `extend` goes in pieces
    large, small = (ReplayBuffer(capacity, space, CHOICE) for capacity in (60, 21))
    writers = large.writer(), large.writer()
    for t in range(30):
        for own, writer in enumerate(writers):
            if t % 5 == 0:
                writer.start(np.full((1, 40_000), 100 * own + t))
            writer.append([100 * own + t], [0], np.full((1, 40_000), 100 * own + t + 1), [t % 5 == 4], [False])
    small.extend(large.get(large.ids()))
    assert times(small) == times(large)[-4:]
    moved, kept = (each.get(small.ids(), n_step=9) for each in (small, large))
    assert np.array_equal(moved.obs, kept.obs) and np.array_equal(moved.next_obs, kept.next_obs)
