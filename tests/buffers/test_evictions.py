"""Each row is in the buffer or has reached `on_evict`, once, however the callback fails."""

import pytest

import vecenv
from tests.buffers.support import CHOICE, POINT, filled, step
from tests.envs import Counter
from vecenv import RateLimited, RateLimiter, ReplayBuffer


def archive(spaces=(POINT, CHOICE)):
    """It takes three rows, and then one for each that is sampled."""
    return ReplayBuffer(999, *spaces, limiter=RateLimiter(1, tolerance=2, timeout=0))


def actions(*buffers):
    return [action for buffer in buffers for action in buffer.get(buffer.ids()).action.tolist()]


def test_rate_limited_always_means_that_the_step_was_not_stored():
    other, refusals = archive(), 0
    buffer = filled(2, on_evict=other.extend)
    for t in range(2, 12):
        try:
            buffer.add(*step(t))
        except RateLimited:
            refusals += 1
            other.sample(2)
            buffer.add(*step(t))
    other.sample(2)
    buffer.close()
    assert refusals > 2 and actions(other, buffer) == list(range(12))


def test_a_collector_stores_each_step_once():
    with vecenv.DummyVectorEnv([lambda: Counter(0, 1000)]) as envs:
        spaces = envs.single_observation_space, envs.single_action_space
        other = archive(spaces)
        buffer, refusals = ReplayBuffer(2, *spaces, on_evict=other.extend), 0
        collector = vecenv.Collector(envs, lambda obs: obs[:, 2], buffer)
        while refusals < 5 or len(other) + 2 < buffer.stats().added:
            try:
                collector.collect(steps=1)
            except RateLimited:
                refusals += 1
                other.sample(2)
    assert actions(other, buffer) == list(range(buffer.stats().added))


@pytest.mark.parametrize("again", [lambda b: b.add(*step(3)), ReplayBuffer.clear, lambda b: b.writer().flush()])
def test_rows_that_the_callback_failed_on_are_offered_again(again):
    def on_evict(batch):
        if errors:
            raise errors.pop()
        left.extend(batch.action.tolist())

    left, errors = [], [OSError("full")]
    buffer = filled(2, on_evict=on_evict)
    with pytest.raises(OSError, match="full"):
        buffer.add(*step(2))
    again(buffer)
    assert left + actions(buffer) == list(range(buffer.stats().added))


def test_refused_rows_are_not_dropped_in_silence():
    other = archive()
    other.close()
    buffer = filled(2, on_evict=other.extend)
    buffer.add(*step(2))
    with pytest.warns(RuntimeWarning, match="dropped with 1 evicted rows"):
        del buffer
