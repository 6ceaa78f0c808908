"""Whatever stops a collector, it stores no false or doubled row, and the next call works."""

import numpy as np
import pytest

import vecenv
from tests.collection.support import DISABLED, NEXT, SAME, Vandal, assert_true_rows, buffer_for
from tests.envs import counters
from tests.interrupts import each_interrupt

LENGTHS = [1, 3]
WAYS = [{}, {"wait_num": 1}, {"groups": 2}]


def collector_of(mode=NEXT, way=WAYS[0], capacity=999, lengths=LENGTHS, **options):
    envs = vecenv.DummyVectorEnv(counters(lengths), autoreset_mode=mode)
    spaces = envs.single_observation_space, envs.single_action_space
    buffer = vecenv.ReplayBuffer(capacity, *spaces, info_keys=["t"], **options)
    return vecenv.Collector(envs, Vandal(), buffer, pass_context=True, **way)


def refused(way, lengths=(9, 9)):
    """A collector that holds steps which its limiter has refused."""
    limiter = vecenv.RateLimiter(samples_per_insert=1, min_size=2, tolerance=4, timeout=0.001)
    collector = collector_of(SAME, way, lengths=lengths, limiter=limiter)
    with pytest.raises(vecenv.RateLimited):
        collector.collect(steps=100)
    return collector


def assert_sound(*buffers):
    """Each row is a true step and is stored once, and rows are linked only to their env's next step."""
    seen = []
    for buffer in filter(len, buffers):
        rows, windows = buffer.get(buffer.ids()), buffer.get(buffer.ids(), n_step=3)
        assert (rows.action == rows.obs[:, 0] * 10 + rows.obs[:, 2]).all() and (rows.extras["seen"] == rows.obs).all()
        assert (windows.next_obs - windows.obs == windows.steps[:, None] * [0, 0, 1]).all()
        seen += map(tuple, rows.obs)
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("mode", "way", "goal"),
    [
        (SAME, WAYS[0], {"steps": 2}),
        (DISABLED, WAYS[0], {"steps": 2}),
        (NEXT, WAYS[0], {"episodes": 1}),
        (DISABLED, WAYS[1], {"steps": 2}),
        (NEXT, WAYS[2], {"steps": 2}),
    ],
)
@pytest.mark.slow
def test_ctrl_c_anywhere_in_collect(mode, way, goal):
    collector = collector_of(mode, way, 99_999)
    # The runner's and the buffer's own points are much the same in every way, so lockstep alone takes them all.
    for ctrl_c in each_interrupt(**{"within": "collection"} if way else {}):
        collector.reset()
        collector.collect(steps=1)
        with ctrl_c:
            collector.collect(**goal)
        before = len(collector.buffer)
        assert collector.collect(steps=3).steps == len(collector.buffer) - before
    assert_sound(collector.buffer)


@pytest.mark.parametrize("operation", ["reset", "replace"])
@pytest.mark.slow
def test_ctrl_c_anywhere_with_refused_steps_in_hand(operation):
    for ctrl_c in each_interrupt(within="collection"):
        collector = refused({})
        old, new = collector.buffer, buffer_for(collector.envs)
        old.sample(2), old.sample(2)
        with ctrl_c:
            collector.reset() if operation == "reset" else setattr(collector, "buffer", new)
        collector.collect(steps=2)
        collector.buffer = new
        assert collector.collect(steps=4).steps <= len(new)
        assert_sound(old, new)


@pytest.mark.parametrize("way", WAYS)
def test_refused_steps_wait_with_nothing_in_flight(way):
    collector = refused(way, LENGTHS)
    for _ in range(6):
        assert collector.envs.get_attr("index") == (0, 1)
        collector.buffer.sample(2)
        with pytest.raises(vecenv.RateLimited):
            collector.collect(steps=100)
    assert len(assert_true_rows(collector.buffer, LENGTHS).obs) > 12


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_refused_steps_do_not_hold_up_the_next_buffer(way, closed):
    collector = refused(way)
    old, new = collector.buffer, buffer_for(collector.envs)
    if closed:
        old.close()
        with pytest.raises(vecenv.RateLimited, match="closed"):
            collector.collect(steps=1)
        with pytest.warns(UserWarning, match=r"did not take the last \d steps") as caught:
            collector.buffer = new
        assert caught[0].filename == __file__
    else:
        collector.buffer = new
        assert len(old) == sum(collector.envs.get_attr("t")) == collector.poll().steps
    assert collector.collect(steps=30).steps == len(new)
    assert_sound(new, *[old] * (not closed))


def test_a_buffer_that_is_replaced_gets_the_refused_steps(recwarn):
    collector = refused({})
    old = collector.buffer
    collector.buffer = None
    assert len(old) == sum(collector.envs.get_attr("t")) and not recwarn


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_it_goes_on_after_a_load(way, held):
    collector = refused(way) if held else collector_of(SAME, way, lengths=[9, 9])
    options = {"limiter": collector.buffer.limiter} if held else {}
    held or collector.collect(steps=4)
    collector.buffer.load_state_dict(collector_of(**options).buffer.state_dict())
    assert collector.collect(steps=2).steps == len(collector.buffer)
    assert_sound(collector.buffer)


def test_it_goes_on_after_a_load_in_mid_call():
    collector = collector_of(SAME, lengths=[9, 9])
    empty, inner = collector.buffer.state_dict(), collector.policy

    def policy(obs, context):
        if obs[0, 2] == 2:
            collector.buffer.load_state_dict(empty)
        return inner(obs, context)

    collector.policy = policy
    collector.collect(steps=10)
    assert collector.buffer.get(collector.buffer.ids()).obs[:, 2].tolist() == [3, 3, 4, 4]


@pytest.mark.parametrize("way", WAYS)
def test_a_limiter_behind_on_evict_neither_doubles_nor_loses_a_step(way):
    limiter = vecenv.RateLimiter(samples_per_insert=1, min_size=2, tolerance=6, timeout=0.001)
    other = collector_of(limiter=limiter).buffer
    collector = collector_of(SAME, way, 4, on_evict=other.extend)
    for _ in range(5):
        with pytest.raises(vecenv.RateLimited):
            collector.collect(steps=100)
        other.sample(4)
    collector.buffer.writer().flush()
    assert_sound(other, collector.buffer)
    obs = np.concatenate([buffer.get(buffer.ids()).obs for buffer in (other, collector.buffer)])
    for env, length in enumerate(LENGTHS):
        own = obs[obs[:, 0] == env]
        assert len(other) > 12 and (own[:, 1] * length + own[:, 2] == np.arange(len(own))).all()


@pytest.mark.parametrize("way", WAYS)
def test_a_runtime_error_in_on_evict_is_raised_also_where_an_episode_ends(way):
    failures, evicted = [RuntimeError("CUDA out of memory")], []

    def on_evict(batch):
        if failures:
            raise failures.pop()
        evicted.extend(batch.id)

    collector = collector_of(SAME, way, 4, lengths=[1, 1], on_evict=on_evict)
    with pytest.raises(RuntimeError, match="CUDA"):
        collector.collect(steps=20)
    collector.collect(steps=4)
    assert evicted == list(range(collector.buffer.ids()[0]))


@pytest.mark.parametrize("then", ["episodes", "start"])
def test_episodes_from_before_a_refusal_are_polled_if_no_collect_goes_on_with_them(then):
    collector = refused(WAYS[0], lengths=[1, 1])
    stored = len(collector.buffer)
    collector.buffer.sample(4)
    collector.buffer = None
    if then == "start":
        collector.start()
        collector.stop()
        assert not collector.collect(steps=1).episode_lengths[2:].size
    else:
        assert len(collector.collect(episodes=2).episode_lengths) == 2
    assert len(collector.poll().episode_lengths) > stored > 0


def test_options_that_are_no_dict_are_the_runners_to_judge():
    collector = collector_of()
    with pytest.raises(TypeError, match="options must be None or a dict, got 3"):
        collector.reset(options=3)
    assert collector.collect(steps=4).steps >= 4
