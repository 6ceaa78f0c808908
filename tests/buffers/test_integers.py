"""Ids are int64 however they were made, also where NumPy's own integer has 32 bits, as NumPy 1's has on Windows."""

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import CHOICE, POINT, filled, points, step, steps
from vecenv import Dataset, Mix, Prioritized, ReplayBuffer, RolloutBuffer
from vecenv.buffers.intake.chunks import ChunkReceiver, ChunkSink


def test_every_way_in_and_out_gives_int64():
    left = []
    plain, evicting, rollout = filled(8), filled(8, on_evict=left.append), RolloutBuffer(POINT, CHOICE)
    sink, writer = ChunkSink(plain.core.config), plain.writer()
    sink.core.add(sink.core.validator.batch(steps(2)), repeats=True)
    writer.start(points(0, [0]))
    ids = [writer.append(*step(0)[1:]), ChunkReceiver(plain.core).add(sink.take()), evicting.add(*step(8))]
    evicting.clear()
    rollout.extend(steps(8))
    sequences = [plain.sample_sequences(2, 3), Mix([plain, plain]).sample_sequences(2, 3), rollout.take(2, 3)]
    ids += [batch.id for batch in (*left, *sequences)] + [batch.step_id for batch in sequences] + [sequences[1].source]
    assert [each.dtype for each in ids] == [np.int64] * 12


@pytest.mark.parametrize("start", [2**31 - 3, 2**32 + 5])
def test_ids_go_on_past_32_bits(start):
    state = filled(6, 7, sampler=Prioritized()).state_dict()
    state["header"]["contents"] |= {"oldest": start, "end": start + 6}
    state["arrays"]["rows/previous"][1:] += start
    buffer = ReplayBuffer(7, POINT, CHOICE, sampler=Prioritized())
    buffer.load_state_dict(state)
    assert buffer.get(buffer.ids()).action.tolist() == [0, 1, 2, 3, 4, 5]
    batch = buffer.sample_sequences(1, 4, sample_range=slice(1, 2))
    assert batch.step_id.tolist() == [[start + 1, start + 2, start + 3, start + 4]]


def test_a_window_is_not_taken_for_an_earlier_read_with_the_same_bytes(tmp_path):
    frames = np.arange(3, dtype=np.uint8)[:, None].repeat(1024, 1)
    with Dataset.create(tmp_path, spaces.Box(0, 255, (1024,), np.uint8), CHOICE) as data:
        data.add_episode(frames, [0, 1])
    assert [window["obs"][:, 0].tolist() for window in data.windows(obs=2)] == [[0, 0], [0, 1]]
