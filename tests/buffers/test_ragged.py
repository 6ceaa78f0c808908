"""Extras and infos that do not fit one array, or Gymnasium's names for masks."""

import numpy as np
import pytest

from tests.buffers.support import CHOICE, POINT, filled, step
from vecenv import ReplayBuffer
from vecenv.data import infos


@pytest.mark.parametrize("item", [list, np.array])
@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_ragged_lists_are_stored_whatever_the_batch_size(size, item):
    buffer, lists = ReplayBuffer(9, POINT, CHOICE), [[1, 2], [3, 4], [], [5], [6, 7, 8], [9, 9, 9]]
    for low in range(0, 6, size):
        buffer.add(*step(low, range(size)), extras={"legal": [item(each) for each in lists[low : low + size]]})
    assert [list(each) for each in buffer.get(buffer.ids()).extras["legal"]] == lists


def test_ragged_lists_update_extras_on_two_axes():
    buffer = filled(4)
    buffer.update_extras([[0, 1], [2, 3]], {"legal": [[[1], [2, 3]], [[], [4]]]})
    assert buffer.get(buffer.ids()).extras["legal"].tolist() == [[1], [2, 3], [], [4]]


def test_an_info_may_have_both_a_key_and_the_name_of_its_mask():
    buffer, rows = ReplayBuffer(9, POINT, CHOICE, info_keys="all"), [{"goal": 7, "_goal": False}, {"_goal": True}]
    buffer.add(*step(0, range(2)), next_info=infos.from_rows(enumerate(rows), 2))
    assert [infos.row(buffer.get([0, 1]).next_info, row) for row in range(2)] == rows
