"""Steps that reach a buffer in chunks are those that its own writer would have stored."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.buffers.support import CHOICE, POINT, assert_same, points, step
from tests.envs import Counter
from vecenv import RateLimited, RateLimiter, ReplayBuffer, RolloutBuffer
from vecenv.buffers.intake.chunks import ChunkReceiver, ChunkSink

STACKED = spaces.Dict(stack=spaces.Box(0, 10**6, (3, 2), np.int64), text=spaces.Text(9))


def ends_of(buffer, first_env=0):
    return ChunkSink(buffer.core.config), ChunkReceiver(buffer.core, first_env)


def contents(buffer):
    """Every row with its links, and none of the numbers that say where its frames lie."""
    arrays = buffer.state_dict()["arrays"]
    batch = buffer.get(buffer.ids(), n_step=3)
    for tree in (batch.info, batch.next_info, batch.extras):  # a key that no stored row has is not worth a column
        for key in [key for key in tree if key[0] != "_" and not tree[f"_{key}"].any()]:
            del tree[key], tree[f"_{key}"]
    return batch, {name: array for name, array in arrays.items() if name.startswith("rows/")}, len(arrays["frames/0"])


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([1, 7, 500]), st.sampled_from([0.05, 0.3, 1]))
@pytest.mark.slow
def test_any_chunks_give_the_writers_rows_links_and_evictions(seed, capacity, sending):
    left = [], []
    plain, chunked = (
        ReplayBuffer(capacity, STACKED, CHOICE, frame_stack={"stack": 3}, info_keys="all", on_evict=each.append)
        for each in left
    )
    (sink, receiver), rng = ends_of(chunked), np.random.default_rng(seed)
    writers, stacks = (plain.writer(), sink.writer()), {}

    def obs(envs):
        return {"stack": np.array([stacks[env] for env in envs]), "text": tuple(str(stacks[env][-1]) for env in envs)}

    for t in range(40):
        envs = rng.choice([0, 1, 2, 70_000], rng.integers(1, 5), replace=False).tolist()
        starting = [env for env in envs if env not in stacks or rng.random() < 0.1]
        stacks.update({env: [[env, -t]] * 3 for env in starting})
        mid_episode, (terminated, truncated) = rng.random(len(starting)) < 0.3, rng.random((2, len(envs))) < 0.1
        for writer in writers if starting else ():
            writer.start(obs(starting), env_ids=starting, info={"t": [-t] * len(starting)}, mid_episode=mid_episode)
        stacks.update({env: [*stacks[env][1:], [env, t + 1]] for env in envs})
        named = {"env_ids": envs, "next_info": {"t": [t] * len(envs)}, "extras": {"e": envs} if t % 3 else None}
        for writer in writers:
            writer.append([t] * len(envs), [t] * len(envs), obs(envs), terminated, truncated, **named)
        for env in np.array(envs)[terminated | truncated]:
            del stacks[env]
        if rng.random() < sending or t == 39:
            assert receiver.add(pickle.loads(pickle.dumps(sink.take())))[-1] == plain.ids()[-1]
    assert_same(contents(chunked), contents(plain))
    assert_same(*([np.concatenate([b.obs["stack"] for b in each])] if each else [] for each in left))


def test_a_collector_fills_a_rollout_buffer_through_a_sink():
    shape = Counter().observation_space, Counter().action_space
    plain, chunked = RolloutBuffer(*shape), RolloutBuffer(*shape)
    sink, receiver = ends_of(chunked, first_env=10)
    for buffer in (plain, sink):
        with vecenv.DummyVectorEnv([partial(Counter, env, 3 + env) for env in range(3)]) as envs:
            collector = vecenv.Collector(envs, lambda obs: obs.sum(axis=1) % 100, buffer)
            for _ in range(5):
                collector.collect(steps=12)
                if buffer is sink:
                    receiver.add(sink.take())
    expected = plain.get(plain.ids(), n_step=9)
    expected.env_id += 10
    assert_same(chunked.get(chunked.ids(), n_step=9), expected)


def chunks_of(sink, count, odd=None):
    """One env's episode, two steps to a chunk."""
    writer = sink.writer()
    writer.start(points(0, [0]))
    for t in range(2 * count):
        writer.append(*step(t, terminated=t == 2 * count - 1)[1:], extras={"x": np.zeros((1, 3))} if t == odd else None)
        if t % 2:
            yield sink.take()


def test_a_chunk_that_the_limiter_refused_can_be_offered_again():
    buffer = ReplayBuffer(9, POINT, CHOICE, limiter=RateLimiter(1, tolerance=2, timeout=0))
    sink, receiver = ends_of(buffer)
    first, second = chunks_of(sink, 2)
    receiver.add(first)
    with pytest.raises(RateLimited):
        receiver.add(second)
    buffer.sample(1)
    buffer.version = 9
    receiver.add(second, version=7)
    assert buffer.get([0], n_step=9).next_obs.tolist() == [[0, 4]]
    assert buffer.state_dict()["arrays"]["rows/version"].tolist() == [0, 0, 7, 7]


def test_after_refused_rows_the_episode_goes_on_as_a_new_segment():
    buffer = ReplayBuffer(9, POINT, CHOICE)
    buffer.add(*step(0, [5]), env_ids=[5], extras={"x": np.zeros((1, 2))})
    sink, receiver = ends_of(buffer)
    first, second, third = chunks_of(sink, 3, odd=2)
    receiver.add(first)
    with pytest.raises(ValueError, match=r"extras\['x'\] has shape \(3,\)"):
        receiver.add(second)
    receiver.add(third)
    batch = buffer.get([1, 3], n_step=9)
    assert (batch.obs[:, 1].tolist(), batch.next_obs[:, 1].tolist()) == ([0, 4], [2, 6])
    assert not list(buffer.core.whole_episodes())


@pytest.mark.parametrize("gap", ["lost", "load"])
def test_a_chunk_is_never_joined_to_the_wrong_observation(gap):
    buffer = ReplayBuffer(9, POINT, CHOICE)
    sink, receiver = ends_of(buffer)
    first, second, third = chunks_of(sink, 3)
    receiver.add(first)
    if gap == "load":
        buffer.load_state_dict(buffer.state_dict())
    with pytest.raises(RuntimeError, match="goes on from one that never arrived"):
        receiver.add(third if gap == "lost" else second)
    assert len(buffer) == 2
