"""Which env seeds a buffer remembers."""

import pickle

import pytest

from tests.buffers.support import CHOICE, POINT, step
from vecenv import ReplayBuffer, RolloutBuffer


@pytest.mark.parametrize("make", [lambda: ReplayBuffer(9, POINT, CHOICE), lambda: RolloutBuffer(POINT, CHOICE)])
def test_each_load_moves_on_to_seeds_that_are_all_new(make):
    buffer, used = make(), []
    for seed, count in [(0, 8), (0, 8), (1, 8), (30, 2), (5, 7), (24, 6)]:
        first = buffer.seeds.unseen(seed, count)
        buffer.seeds.note(first, count)
        assert buffer.seeds.unseen(first, count) == first
        used.append(first)
        state, buffer = buffer.state_dict(), make()
        buffer.load_state_dict(state)
    assert used == [0, 8, 16, 30, 32, 24]


@pytest.mark.parametrize(("listed", "expected"), [({"seeds": [3]}, [7, 7]), ({"seeds": []}, [1, 7]), ({}, [2**30] * 2)])
def test_checkpoints_that_list_first_seeds_or_none(listed, expected):
    buffer = ReplayBuffer(9, POINT, CHOICE)
    buffer.add(*step(0, range(4)))
    state = buffer.state_dict()
    del state["header"]["state"]["seed_ranges"]
    state["header"]["state"] |= listed
    buffer.load_state_dict(state)
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        assert [each.seeds.unseen(seed, 4) for seed in (1, 7)] == expected
