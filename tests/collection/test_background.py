import gc
import threading
import time

import numpy as np
import pytest

import vecenv
from tests.envs import counters, one_faulty
from tests.support import eventually, run_script

LENGTHS = [3, 5, 4, 7]


@pytest.fixture(params=["collector", "first_ready", "groups", "actors"])
def collecting(request, build):
    """`collecting(factories, **buffer_options)` gives something that fills a new buffer with random steps."""
    schedules = {"first_ready": {"wait_num": 2}, "groups": {"groups": 2}}

    def make(factories, **options):
        if request.param == "actors":
            own = iter(factories)
            actors = vecenv.Actors(lambda: next(own)(), len(factories), backend="dummy", seed=0)
            pair = actors.single_observation_space, actors.single_action_space
            actors.buffer = vecenv.ReplayBuffer(1_000_000, *pair, **options)
            return actors
        envs = build("dummy", factories)
        buffer = vecenv.ReplayBuffer(1_000_000, envs.single_observation_space, envs.single_action_space, **options)
        return vecenv.Collector(envs, None, buffer, seed=0, **schedules.get(request.param, {}))

    return make


def assert_no_gap(*buffers):
    """Together they hold each env's every step, in order."""
    rows = vecenv.Batch.concatenate([buffer.get(buffer.ids()) for buffer in buffers])
    assert (rows.next_obs == rows.obs + np.array([0, 0, 1])).all()
    for i, length in enumerate(LENGTHS):
        own = rows.obs[rows.env_id == i]
        assert own.tolist() == [[i, *divmod(n, length)] for n in range(len(own))]


def test_polls_add_up_to_what_is_stored(collecting):
    source = collecting(counters(LENGTHS))
    before, polls = source.collect(steps=10), []
    for _ in range(2):
        with source.running():
            for _ in range(3):
                wanted = len(source.buffer) + 50
                assert eventually(lambda: len(source.buffer) >= wanted)  # noqa: B023
                polls.append(source.poll())
    polls += [source.poll(), before, source.collect(steps=10)]
    rows = source.buffer.get(source.buffer.ids())
    assert sum(stats.steps for stats in polls) == len(rows) and polls[0].seconds > 0
    assert sum(len(stats.episode_returns) for stats in polls) == (rows.terminated | rows.truncated).sum()
    assert (source.poll().steps, source.poll().seconds) == (0, 0)
    assert_no_gap(source.buffer)


def test_a_limiter_holds_it_back_past_its_timeout_and_stopping_stores_the_rest(collecting):
    source = collecting(counters(LENGTHS), limiter=vecenv.RateLimiter(2, min_size=20, tolerance=40, timeout=0.05))
    buffer = source.buffer
    with source.running():
        assert eventually(lambda: len(buffer) > 30)
        time.sleep(0.3)
        assert len(buffer) <= 20 + 40 / 2
        for _ in range(20):
            assert eventually(lambda: buffer.can_sample(10))
            buffer.sample(10)
        assert eventually(lambda: len(buffer) > 130)
        time.sleep(0.1)
        held = len(buffer)
        assert held <= 20 + (200 + 40) / 2
    assert source.poll().steps == len(buffer) > held
    assert_no_gap(buffer)


def test_a_failure_is_raised_by_sample_poll_and_stop(collecting):
    factories = one_faulty(length=99, phase="step", fault="raise", at=5)
    source = collecting(factories, limiter=vecenv.RateLimiter(min_size=100_000, timeout=None))
    source.start()
    for call in (lambda: source.buffer.sample(1), source.poll, source.stop):
        with pytest.raises(ZeroDivisionError) as caught:
            call()
        assert (caught.value.env_ids, caught.value.phase) == ([3], "step")
    source.stop()
    assert source.poll().steps == len(source.buffer) >= 10


def test_the_block_raises_a_failure_once(collecting):
    source = collecting(one_faulty(phase="step", fault="raise"), limiter=vecenv.RateLimiter(min_size=100_000))
    with pytest.raises(ZeroDivisionError) as caught, source.running():
        source.buffer.sample(1)
    assert caught.value.__context__ is None


def test_calls_out_of_order(collecting):
    source = collecting(counters(LENGTHS))
    source.stop()
    with source.running():
        for call in (source.start, lambda: source.collect(steps=1)):
            with pytest.raises(RuntimeError, match=r"Call stop\(\) first"):
                call()


def test_stop_ends_a_wait_at_the_limiter_of_a_buffer_that_takes_the_evicted_rows(collecting):
    source = collecting(counters(LENGTHS))
    pair = source.buffer.observation_space, source.buffer.action_space
    older = vecenv.ReplayBuffer(1_000_000, *pair, limiter=vecenv.RateLimiter(max_adds_per_second=0.001))
    source.buffer = vecenv.ReplayBuffer(20, *pair, on_evict=older.extend)
    with source.running():
        assert eventually(lambda: len(older))
        time.sleep(0.2)
    assert source.poll().steps == len(older) + 20
    assert_no_gap(older, source.buffer)


def test_it_cannot_be_stopped_from_its_own_thread(collecting):
    source = collecting(counters(LENGTHS))
    pair, limiter = (source.buffer.observation_space, source.buffer.action_space), vecenv.RateLimiter(min_size=20)
    source.buffer = vecenv.ReplayBuffer(20, *pair, limiter=limiter, on_evict=lambda _: source.stop())
    with pytest.raises(RuntimeError, match="would wait for itself"), source.running():
        eventually(lambda: source.poll() is None)


@pytest.mark.parametrize("then", ["background", "episodes"])
def test_what_follows_a_collect_that_the_limiter_cut_short(collecting, then):
    source = collecting(counters(LENGTHS), limiter=vecenv.RateLimiter(1, min_size=200, tolerance=200, timeout=0))
    buffer = source.buffer
    with pytest.raises(vecenv.RateLimited):
        source.collect(steps=1000)
    while buffer.can_sample(10):
        buffer.sample(10)
    if then == "episodes":
        assert source.collect(episodes=2).episode_lengths.tolist() == LENGTHS[:2]
        return
    with source.running():
        pass
    stats, rows = source.poll(), buffer.get(buffer.ids())
    assert (stats.steps, len(stats.episode_returns)) == (len(rows), (rows.terminated | rows.truncated).sum())


def test_the_buffer_is_replaced_while_it_runs(collecting):
    source = collecting(counters(LENGTHS))
    first = source.buffer
    second = vecenv.ReplayBuffer(1_000_000, first.observation_space, first.action_space)
    with source.running():
        assert eventually(lambda: len(first) > 20)
        source.buffer = second
        assert eventually(lambda: len(second) > 20)
    assert_no_gap(first, second)


def test_dropping_it_ends_the_thread(collecting):
    source = collecting(counters(LENGTHS))
    source.start()
    del source
    gc.collect()
    assert eventually(lambda: not any(thread.name == "vecenv-collector" for thread in threading.enumerate()))


@pytest.mark.slow
def test_exit_while_it_waits_for_the_limiter(tmp_path):
    source = """
        import time, vecenv
        envs = vecenv.make("CartPole-v1", 2, num_workers=1)
        limiter = vecenv.RateLimiter(1, timeout=None)
        buffer = vecenv.ReplayBuffer(99, envs.single_observation_space, envs.single_action_space, limiter=limiter)
        collector = vecenv.Collector(envs, None, buffer)
        collector.start()
        print(len(buffer.sample(1)))
    """
    assert run_script(tmp_path, source, timeout=30) == "1\n"
