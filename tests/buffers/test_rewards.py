"""Rewards of any shape. The oracle is a scalar buffer for each component."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import CHOICE, POINT, assert_same, filled, points, step, steps
from vecenv import Batch, Prioritized, ReplayBuffer, RolloutBuffer, SpaceMismatch
from vecenv.buffers.config import estimate
from vecenv.buffers.intake.chunks import ChunkReceiver, ChunkSink

SHAPES = pytest.mark.parametrize("shape", [(1,), (3,), (2, 3)])


def space_of(shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


def scales_of(shape):
    return 2.0 ** np.arange(np.prod(shape)).reshape(shape)  # powers of two, so that scaling is exact


def scaled(batch, shape):
    names = [name for name in ("reward", "advantage", "value_target") if getattr(batch, name) is not None]
    scales = scales_of(shape).astype(np.float32)
    return dataclasses.replace(batch, **{name: np.multiply.outer(getattr(batch, name), scales) for name in names})


def write(writer, shape, envs=(0, 1, 2)):
    for t in range(20):
        obs, action, reward, *rest = step(t, envs, terminated=t % 7 == 6)
        if t % 7 == 0:
            writer.start(obs)
        writer.append(action, np.multiply.outer(reward, scales_of(shape)), *rest)


@SHAPES
@pytest.mark.parametrize("way", ["writer", "extend", "chunks"])
def test_every_read_gains_the_rewards_axes(tmp_path, shape, way):
    scalar, vector = (
        ReplayBuffer(50, POINT, CHOICE, reward_space=space, sampler=Prioritized(), seed=0)
        for space in (None, space_of(shape))
    )
    whole = ReplayBuffer(60, POINT, CHOICE)
    write(scalar.writer(), ())
    write(whole.writer(), ())
    if way == "writer":
        write(vector.writer(), shape)
    elif way == "extend":
        vector.extend(scaled(whole.get(whole.ids()), shape))
    else:
        sink = ChunkSink(vector.core.config)
        assert sink.reward_space == space_of(shape)
        write(sink.writer(), shape)
        ChunkReceiver(vector.core).add(sink.take())
    vector.save(tmp_path / "file")
    vector = ReplayBuffer.load(tmp_path / "file")
    assert vector.reward_space == space_of(shape) and scalar.reward_space.shape == ()
    for read in (
        lambda buffer: buffer.sample(3, n_step=3),  # as many rows and steps as the reward has components
        lambda buffer: buffer.get(buffer.ids(), n_step=4),
        lambda buffer: Batch.concatenate([buffer.sample_sequences(3, 5, burn_in=2)] * 2),
        lambda buffer: buffer.sample_episodes(1)[0],
    ):
        assert_same(read(vector), scaled(read(scalar), shape))


@SHAPES
def test_values_and_advantages(shape):
    rollouts = []
    for own in ((), shape):
        batch, scales = scaled(steps(11, episode=4), own), scales_of(own)
        batch.extras = {"value": np.multiply.outer(np.sin(np.arange(11)), scales)}
        rollouts.append(RolloutBuffer(POINT, CHOICE, reward_space=space_of(own), seed=0))
        rollouts[-1].extend(batch)
        rollouts[-1].compute_advantages(lambda batch, s=scales: np.multiply.outer(batch.next_obs[:, 1], s))
    for length in (None, 3):
        for scalar, vector in zip(*(each.minibatches(2, length) for each in rollouts), strict=True):
            assert_same(vector, dataclasses.replace(scaled(scalar, shape), extras=vector.extras))
    with pytest.raises(ValueError, match=r"value_fn must have the reward's shape \(.*got shape \(1,\)"):
        rollouts[1].compute_advantages(lambda batch: batch.next_obs[:, 1])


@pytest.mark.parametrize(("own", "given"), [((), (3,)), ((3,), ()), ((3,), (2,))])
def test_a_reward_of_another_shape_is_told_the_line_to_write(own, given):
    buffer = ReplayBuffer(9, POINT, CHOICE, reward_space=space_of(own))
    obs, action, _, *rest = step(0, range(3))
    (writer := buffer.writer()).start(points(0, range(3)))
    for call in (lambda *args: buffer.add(obs, *args), writer.append):
        with pytest.raises(SpaceMismatch, match=r"reward_space=envs\.single_reward_space") as caught:
            call(action, np.zeros((3, *given)), *rest)
        assert f"Box(-np.inf, np.inf, {given})" in str(caught.value) and not len(buffer)
    with pytest.raises(TypeError, match=r"reward_space must be one env's Box.*Discrete"):
        ReplayBuffer(9, POINT, CHOICE, reward_space=CHOICE)


def test_the_budget_counts_rewards():
    small, large = (ReplayBuffer(1000, POINT, CHOICE, reward_space=space_of(shape)) for shape in ((), (101,)))
    assert estimate(large.core.config)[0] - estimate(small.core.config)[0] == 400_000
    assert large.nbytes - small.nbytes == 400_000


def test_only_vector_rewards_need_format_2():
    scalar, vector = (ReplayBuffer(3, POINT, CHOICE, reward_space=space_of(shape)) for shape in ((), (2,)))
    assert [each.state_dict()["header"]["version"] for each in (scalar, vector)] == [1, 2]
    scalar.load_state_dict(filled(3).state_dict())
    for target, source in ((scalar, vector), (vector, scalar)):
        with pytest.raises(ValueError, match="with reward_space="):
            target.load_state_dict(source.state_dict())
