"""`max_staleness` with rows that arrive out of version order. The oracle is each row's own version."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.buffers.support import CHOICE, POINT, assert_same, points, step
from vecenv import NotEnoughData, Prioritized, ReplayBuffer
from vecenv.buffers.intake.chunks import ChunkReceiver, ChunkSink


class Source:
    """One env, whose episodes have three steps, and whose version trails the buffer's."""

    def __init__(self, buffer, env):
        self.sink, self.receiver = ChunkSink(buffer.core.config), ChunkReceiver(buffer.core, env)
        self.writer, self.t, self.version = self.sink.writer(), 0, 0

    def send(self, count):
        for t in range(self.t, self.t + count):
            if t % 3 == 0:
                self.writer.start(points(t, [0]))
            self.writer.append(*step(t, terminated=t % 3 == 2)[1:])
        self.t += count
        return self.receiver.add(self.sink.take(), version=self.version).tolist()


def drawn(draw):
    try:
        return set(draw())
    except NotEnoughData:
        return set()


@pytest.mark.parametrize("options", [{}, {"max_uses": 10**9}, {"sampler": Prioritized()}])
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32), capacity=st.sampled_from([8, 25]), most=st.sampled_from([0, 1, 3]))
@pytest.mark.slow
def test_just_the_fresh_rows_are_drawn(options, seed, capacity, most):
    rng, buffer = np.random.default_rng(seed), ReplayBuffer(capacity, POINT, CHOICE, max_staleness=most, **options)
    sources, versions = [Source(buffer, env) for env in range(3)], {}
    for turn in range(40):
        buffer.version += int(rng.random() < 0.35)
        source = sources[rng.integers(3)]
        source.version = buffer.version if rng.random() < 0.5 else source.version
        versions.update(dict.fromkeys(source.send(int(rng.integers(1, 5))), source.version))
        if turn == 25:
            buffer.clear()
        if rng.random() < 0.5:
            continue  # so that what follows the rows has more to catch up with
        ids = buffer.ids().tolist()
        fresh = {row for row in ids if versions[row] >= buffer.version - most}
        whole = {each.id[0] for each in buffer.core.whole_episodes() if fresh.issuperset(each.id)}
        twin, within = pickle.loads(pickle.dumps(buffer)), slice(*rng.integers(-9, 9, 2), rng.choice([1, 1, -2]))
        found = []
        for each in (buffer, twin):
            assert (each.stats().eligible, each.can_sample()) == (len(fresh), bool(fresh))
            assert drawn(lambda each=each: each.sample(800).id) == fresh
            assert drawn(lambda b=each, r=within: b.sample(800, sample_range=r).id) == fresh & set(ids[within])
            found.append(drawn(lambda each=each: [episode.id[0] for episode in each.sample_episodes(6)]))
            assert found[-1] <= whole and bool(found[-1]) == bool(whole)
        assert_same(*found)


def test_a_chunk_is_not_newer_than_its_buffer():
    buffer = ReplayBuffer(9, POINT, CHOICE)
    source, buffer.version = Source(buffer, 0), 2
    source.version = 5
    source.send(1)
    assert buffer.state_dict()["arrays"]["rows/version"].tolist() == [2]
