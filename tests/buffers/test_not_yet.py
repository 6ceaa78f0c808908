"""What a learner hears when a draw cannot be made: not yet, never, or that its feeder is dead."""

import contextlib
import sys
import threading
import time

import pytest

from tests.buffers.support import CHOICE, POINT, filled, step
from vecenv import (
    Actors,
    Collector,
    NotEnoughData,
    Prioritized,
    RateLimited,
    RateLimiter,
    ReplayBuffer,
    RolloutBuffer,
    make,
)
from vecenv.buffers.limits.feeders import Feeder

DRAWS = {
    "sample": lambda buffer: buffer.sample(2),
    "sequences": lambda buffer: buffer.sample_sequences(2, 8, padding="none"),
    "timesteps": lambda buffer: buffer.sample_timesteps(2, 8),
    "episodes": lambda buffer: buffer.sample_episodes(2),
}
QUESTIONS = {"can": lambda buffer: buffer.can_sample(), "can_length": lambda buffer: buffer.can_sample(2, length=8)}


@pytest.mark.parametrize("limiter", [None, RateLimiter(min_size=5, timeout=20)])
@pytest.mark.parametrize("call", DRAWS | QUESTIONS)
def test_every_not_yet_raises_the_failure_once_no_feeder_is_left(call, limiter):
    buffer = ReplayBuffer(20, POINT, CHOICE, limiter=limiter)
    feeders = Feeder(buffer), Feeder(buffer)
    feeders[0].fail(KeyError("the cause"))
    assert not buffer.can_sample()
    feeders[1].fail(KeyError("the cause"))
    with pytest.raises(KeyError, match="the cause"):
        (DRAWS | QUESTIONS)[call](buffer)


def test_an_empty_rollout_raises_the_failure_too():
    (feeder := Feeder(rollout := RolloutBuffer(POINT, CHOICE))).fail(KeyError("the cause"))
    with pytest.raises(KeyError, match="the cause"):
        rollout.minibatches(2)
    feeder.leave()
    with pytest.raises(NotEnoughData):
        rollout.minibatches(2)


@contextlib.contextmanager
def feeding(buffer):
    def feed():
        feeder.take_over_thread()
        for t in range(500):
            buffer.add(*step(t, terminated=t % 10 == 9))

    feeder, thread = Feeder(buffer), threading.Thread(target=feed)
    thread.start()
    try:
        yield
    finally:
        feeder.stop()
        thread.join()


@pytest.mark.parametrize("call", DRAWS)
def test_an_admitted_draw_waits_for_the_rows_of_a_living_feeder(call):
    buffer = ReplayBuffer(999, POINT, CHOICE, max_staleness=0, limiter=RateLimiter(64, timeout=20))
    with feeding(buffer):
        for _ in range(3):
            buffer.version += 1  # no row is left to draw
            assert len(DRAWS[call](buffer)) == 2


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (lambda buffer, feeder: feeder.fail(KeyError()), KeyError),
        (lambda buffer, feeder: feeder.stop(), NotEnoughData),
        (lambda buffer, feeder: buffer.close(), RateLimited),
    ],
)
def test_that_wait_ends_with_the_feeder_or_the_buffer(end, error):
    buffer = filled(3, 20, limiter=RateLimiter(timeout=None))
    threading.Timer(0.05, end, (buffer, feeder := Feeder(buffer))).start()
    with pytest.raises(error):
        buffer.sample_timesteps(2, 8)
    feeder.leave()


def test_that_wait_ends_at_the_limiters_timeout_and_says_what_is_missing():
    feeder = Feeder(buffer := filled(3, 20, limiter=RateLimiter(timeout=0.01)))
    with pytest.raises(RateLimited, match=r"timeout=0\.01 .* 8 timesteps"):
        buffer.sample_timesteps(2, 8)
    with pytest.raises(NotEnoughData, match="sample_range"):
        buffer.sample(2, sample_range=slice(0))
    feeder.leave()


@pytest.mark.parametrize("sampler", [None, Prioritized()])
def test_asking_about_a_length_changes_no_draw(sampler):
    asked, other = (filled(400, episode=5, sampler=sampler) for _ in range(2))
    assert asked.can_sample(4, length=8) and asked.can_sample(4, length=5, padding="none")
    assert not asked.can_sample(4, length=6, padding="none")
    assert asked.sample(9).id.tolist() == other.sample(9).id.tolist()
    with pytest.raises(ValueError, match="both its length and its padding"):
        asked.can_sample(4, length=8, burn_in=2)


@pytest.mark.parametrize("size", [10**11, sys.maxsize, 10**400], ids=["large", "maxsize", "beyond floats"])
@pytest.mark.parametrize(
    "read",
    [
        lambda buffer, size: buffer.sample(size),
        lambda buffer, size: buffer.sample_sequences(size, 2),
        lambda buffer, size: buffer.sample_sequences(2, size),
        lambda buffer, size: buffer.sample_sequences(2, size, padding="none"),
        lambda buffer, size: buffer.sample_sequences(2, 2, burn_in=size),
        lambda buffer, size: buffer.sample_timesteps(size, 2),
        lambda buffer, size: buffer.sample_timesteps(2, size),
        lambda buffer, size: buffer.sample_episodes(size),
        lambda buffer, size: buffer.can_sample(size),
        lambda buffer, size: buffer.can_sample(2, length=size),
    ],
)
def test_an_absurd_read_is_refused_and_counts_for_nothing(read, size):
    buffer = filled(20, episode=5)
    with pytest.raises((MemoryError, ValueError), match=r"ask for a (smaller|shorter)"):
        read(buffer, size)
    assert buffer.stats().sampled == 0 and buffer.get([0], n_step=size).steps.tolist() == [5]


def test_absurd_minibatches_are_refused():
    rollout = RolloutBuffer(POINT, CHOICE)
    rollout.add(*step(0))
    with pytest.raises(MemoryError, match="ask for a smaller"):
        rollout.minibatches(1, length=sys.maxsize)


def test_a_batch_that_max_uses_can_never_fill_is_not_waited_for():
    feeder = Feeder(buffer := filled(3, max_uses=1, limiter=RateLimiter(timeout=None)))
    with pytest.raises(NotEnoughData, match="max_uses"):
        buffer.sample(4)
    feeder.leave()


@pytest.mark.parametrize("kind", ["collector", "actors"])
def test_a_learner_that_keeps_asking_hears_of_a_failed_policy(kind):
    def policy(obs):
        raise KeyError("the cause")

    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(make("CartPole-v1", 2, backend="dummy"))
        buffer = ReplayBuffer(99, envs.single_observation_space, envs.single_action_space)
        if kind == "actors":
            source = stack.enter_context(Actors("CartPole-v1", 2, lambda _: policy, buffer, backend="dummy"))
        else:
            source = Collector(envs, policy, buffer)
        source.start()
        with pytest.raises(Exception, match="the cause"):
            while not buffer.can_sample():
                time.sleep(0.005)
        with pytest.raises(Exception, match="the cause"):
            source.stop()
