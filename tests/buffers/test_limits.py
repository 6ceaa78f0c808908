"""Limits, rate limiting, threads, stats and the monitor."""

import contextlib
import logging.handlers
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.buffers.support import CHOICE, POINT, assert_same, filled, points, step, steps
from vecenv import NotEnoughData, Prioritized, RateLimited, RateLimiter, ReplayBuffer
from vecenv.buffers import Monitor
from vecenv.system import TIMER_TICK


@pytest.mark.parametrize("sampler", [None, Prioritized()])
def test_one_use_makes_a_queue(sampler):
    buffer = filled(100, max_uses=1, sampler=sampler)
    drawn = [*buffer.sample(45).id, *buffer.sample(45).id]
    assert buffer.can_sample(10) and not buffer.can_sample(11)
    with pytest.raises(NotEnoughData, match="10 are eligible"):
        buffer.sample(11)
    assert sorted([*drawn, *buffer.sample(10).id]) == list(range(100))


def test_version_cannot_revive_stale_rows():
    buffer = filled(3, max_staleness=1)
    buffer.version = 5
    with pytest.raises(ValueError, match="cannot go back from 5 to 0"):
        buffer.version = 0
    buffer.clear()
    buffer.version = 0
    buffer.add(*step(0))
    assert buffer.sample(1).id.tolist() == [3]


def test_the_ratio_window_by_hand():
    buffer = ReplayBuffer(99, POINT, CHOICE, limiter=RateLimiter(2, min_size=5, tolerance=4, timeout=0))
    with pytest.raises(RateLimited, match="fewer than min_size=5"):
        buffer.sample(1)
    for t in range(7):
        assert buffer.can_sample(1) == (t >= 5)
        buffer.add(*step(t))
    with pytest.raises(RateLimited, match="must sample first"):
        buffer.add(*step(7), extras={"new": [1]})
    assert buffer.sample_sequences(2, 3, burn_in=9).extras == {}
    assert buffer.can_sample(2) and not buffer.can_sample(3)
    with pytest.raises(RateLimited, match="must add first"):
        buffer.sample(3)
    with pytest.raises(ValueError, match=r"too narrow .* at least 4\.5"):
        buffer.sample(7)
    buffer.add(*step(7))
    assert buffer.get([6], n_step=2).steps.tolist() == [2]


@pytest.mark.parametrize("ask", [lambda b: b.can_sample(1), lambda b: b.sample(1), lambda b: b.sample_episodes(1)])
def test_a_sampler_with_nothing_to_draw_lets_one_add_pass_the_ratio(ask):
    buffer = filled(4, 99, max_staleness=0, limiter=RateLimiter(1, min_size=2, tolerance=2, timeout=0))
    with pytest.raises(NotEnoughData):
        buffer.sample(1, sample_range=slice(0))
    with pytest.raises(RateLimited, match="must sample first"):
        buffer.add(*step(4))
    buffer.version = 1
    with contextlib.suppress(NotEnoughData):
        ask(buffer)
    assert buffer.add(*step(4)).tolist() == [4]
    with pytest.raises(RateLimited, match="5 steps were added and 0 sampled"):
        buffer.add(*step(5))


def test_episodes_longer_than_the_ratio_window_get_finished():
    buffer = filled(2, 99, limiter=RateLimiter(1, min_size=2, timeout=30))
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(lambda: [buffer.add(*step(t, terminated=t == 19)) for t in range(2, 20)])
        episodes = []
        while not episodes and not (adding.done() and adding.exception()):
            with contextlib.suppress(NotEnoughData):
                episodes = buffer.sample_episodes(1)
        adding.result()
    assert episodes[0].id.tolist() == list(range(20))


def test_rows_added_while_clear_reports_are_kept():
    def on_evict(batch):
        left.extend(batch.id)
        pool.submit(buffer.add, *step(3)).result(30)  # it would wait for ever if the lock were held

    left, buffer = [], filled(3, 9, on_evict=on_evict)
    with ThreadPoolExecutor(1) as pool:
        buffer.clear()
    assert (left, buffer.ids().tolist()) == ([0, 1, 2], [3])


def test_a_bulk_load_is_admitted_below_min_size_and_episodes_count_their_steps():
    buffer = filled(100, episode=5, limiter=RateLimiter(1, min_size=50, tolerance=10, timeout=0))
    for _ in range(6):
        buffer.sample_episodes(2)
    with pytest.raises(RateLimited, match="100 steps were added and 60 sampled"):
        buffer.sample_episodes(1)


def test_rates_admit_one_batch_and_hold_the_next():
    limiter = RateLimiter(max_adds_per_second=0.01, max_samples_per_second=0.01, timeout=0.01)
    buffer = filled(5, limiter=limiter)
    buffer.sample(2)
    with pytest.raises(RateLimited, match=r"max_adds_per_second admits the next call in [45]\d\d seconds"):
        buffer.add(*step(5))
    with pytest.raises(RateLimited, match=r"max_samples_per_second admits the next call in [12]\d\d seconds"):
        buffer.sample(1)


def test_a_rate_waits_and_drops_nothing():
    buffer, start = ReplayBuffer(9, POINT, CHOICE, limiter=RateLimiter(max_adds_per_second=50)), time.monotonic()
    for t in range(6):
        buffer.add(*step(t))
    # A lower bound, which a slow machine cannot break.
    assert len(buffer) == 6 and time.monotonic() - start > 0.08 - 3 * TIMER_TICK


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples_per_insert": 0}, "samples_per_insert must be above 0"),
        ({"samples_per_insert": np.inf}, "must be finite"),
        ({"min_size": 0}, "min_size"),
        ({"tolerance": 5}, "needs samples_per_insert"),
        ({"samples_per_insert": 8, "tolerance": 4}, "too narrow"),
        ({"max_adds_per_second": -1}, "max_adds_per_second"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_limiters(options, message):
    with pytest.raises(ValueError, match=message):
        RateLimiter(**options)


@pytest.mark.parametrize("tolerance", [None, 20])
def test_threads_see_whole_rows_and_hold_the_ratio(tolerance, tmp_path):
    limiter = RateLimiter(4, min_size=10, tolerance=tolerance, timeout=None)
    buffer = ReplayBuffer(50, POINT, CHOICE, sampler=Prioritized(), limiter=limiter)

    def check(batch):
        assert_same(batch.obs, np.float32([batch.env_id, batch.action]).T.copy())
        assert_same(batch.next_obs, np.float32([batch.env_id, batch.action + batch.steps]).T.copy())

    def collect(envs):
        writer = buffer.writer()
        writer.start(points(0, envs), env_ids=envs)
        for t in range(300):
            writer.append(*step(t, envs)[1:], env_ids=envs)

    def learn():
        with pytest.raises(RateLimited, match="closed"):
            while True:
                check(batch := buffer.sample(16, n_step=3))
                buffer.update_priorities(batch.id, batch.reward)
                stats = buffer.stats()
                assert abs(stats.added * 4 - stats.sampled - 40) <= (tolerance or 2 * 4 + 16)

    def save():
        for _ in range(5):
            buffer.save(tmp_path / "buffer")
            loaded = ReplayBuffer.load(tmp_path / "buffer")
            check(loaded.get(loaded.ids(), n_step=3))

    with ThreadPoolExecutor(5) as pool:
        learners = [pool.submit(learn), pool.submit(learn)]
        try:
            for job in [pool.submit(collect, [0, 1]), pool.submit(collect, [2, 3]), pool.submit(save)]:
                job.result(60)
        finally:
            buffer.close()
        for job in learners:
            job.result(60)
    assert buffer.stats().added == 1200


def test_stats_of_recent_draws():
    buffer = filled(2, capacity=4, sampler=Prioritized(alpha=0))
    assert buffer.stats().uses_mean is None and not buffer.stats().evicting
    buffer.version = 3
    buffer.extend(steps(2), priority=5)
    buffer.sample(4)
    buffer.sample(4)
    stats = buffer.stats()
    assert (stats.priority_mean, stats.priority_max, stats.uses_mean, stats.uses_max) == (3, 5, 1.5, 2)
    assert (stats.staleness_mean, stats.staleness_max, stats.version, stats.beta) == (1.5, 3, 3, 0.4)


def test_the_monitor_logs_periodically_and_ends_with_its_buffer():
    records, logger, buffer = queue.Queue(), logging.Logger("test"), filled(7)
    logger.addHandler(logging.handlers.QueueHandler(records))
    monitor = Monitor(buffer, logger, interval=0.01)
    for _ in range(2):
        assert "stored=7 " in records.get(timeout=60).getMessage()
    del buffer
    monitor._thread.join(60)
    assert not monitor._thread.is_alive()


@pytest.mark.slow
def test_the_monitor_writes_to_tensorboard(tmp_path):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    buffer = filled(7)
    with tensorboard.SummaryWriter(tmp_path) as writer, Monitor(buffer, writer, interval=1000):
        buffer.sample(5)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("replay/sampled")] == [(7, 5)]
    assert events.Scalars("replay/samples_per_second")[0].value > 0 == events.Scalars("replay/adds_per_second")[0].value
    with pytest.raises(TypeError, match="add_scalar"):
        Monitor(buffer, "runs/")
