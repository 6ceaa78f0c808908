"""Stacks along any axis."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation

from tests.buffers.support import CHOICE, assert_same
from tests.envs import Counter
from vecenv import Actors, Batch, Decision, Normalizer, ReplayBuffer, RolloutBuffer
from vecenv.buffers.intake.chunks import ChunkReceiver, ChunkSink

pytestmark = pytest.mark.filterwarnings("error:frame_stack")


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize("way", ["extend", "chunks", "disk", "rollout"])
@pytest.mark.parametrize(
    ("frame", "axis"), [((3, 8, 7), 0), ((3, 8, 7), None), ((8, 7, 3), -1), ((8, 7, 1), 2), ((4, 2, 5), 1), ((5,), 0)]
)
def test_each_frame_is_stored_once_and_comes_back(tmp_path, way, frame, axis):
    frames = np.random.default_rng(0).integers(0, 256, (11, *frame), np.uint8)[[0, 0, *range(11)]]
    stacks = np.stack([np.concatenate(frames[t : t + 3], axis or 0) for t in range(11)])
    batch = Batch(stacks[:-1], np.arange(10), np.zeros(10), stacks[1:], np.arange(10) == 9, np.zeros(10, bool))
    shape = image(*stacks.shape[1:]), CHOICE
    options = {"frame_stack": 3, "stack_axis": axis} | (
        {"directory": tmp_path, "compress": True} if way == "disk" else {}
    )
    buffer = RolloutBuffer(*shape, **options) if way == "rollout" else ReplayBuffer(10, *shape, **options)
    if way == "extend":
        buffer.extend(batch)
    else:
        writer = (sink := ChunkSink(buffer.core.config) if way == "chunks" else buffer).writer()
        writer.start(stacks[:1])
        for t in range(10):
            writer.append(*list(batch[t : t + 1].as_dict().values())[1:6])
        if way == "chunks":
            ChunkReceiver(buffer.core).add(sink.take())
    stored = buffer.get(buffer.ids())
    assert_same((stored.obs, stored.next_obs), (batch.obs, batch.next_obs))
    assert buffer.core.store.pools[0].in_rows().sum() == 11 and stored.obs.flags.c_contiguous
    assert buffer.get([]).obs.shape == (0, *stacks.shape[1:])
    if way != "rollout":
        assert_same(buffer.sample_timesteps(1, 11).obs[0], stacks)
        kept_raw = way == "disk" and frames[0].size > 100  # noise, in a frame large enough to be compressed
        assert buffer.state_dict()["header"]["version"] == (4 if kept_raw else 2)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((84, 84, 4), {"frame_stack": 4}, "say which axis holds them: stack_axis=-1 for the last, or 0 for the first"),
        ((84, 84, 9), {"frame_stack": 4, "stack_axis": -1}, r"4 frames on axis 2, but .* \(84, 84, 9\)"),
        ((84, 84, 9), {"frame_stack": 3, "stack_axis": 3}, "stack_axis must be from -3 to 2"),
        ((84, 84, 9), {"stack_axis": -1}, "stack_axis=-1 needs a frame_stack"),
        ((84, 84, 9), {"frame_stack": 3, "stack_axis": {"eye": 0}}, "stack_axis names 'eye'"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        ReplayBuffer(5, image(*shape), CHOICE, **options)


def test_actors_fill_a_stack_on_the_last_axis_and_get_a_normalizer_with_their_weights():
    def env():
        stacked = FrameStackObservation(Counter(), 3)
        return TransformObservation(stacked, np.transpose, spaces.Box(-np.inf, np.inf, (3, 3)))

    class Policy:
        def __init__(self, actor):
            self.normalizer = Normalizer(spaces.Box(-np.inf, np.inf, (3, 3)))

        def load_state_dict(self, weights):
            self.normalizer.load_state_dict(weights["normalizer"])

        def __call__(self, obs):
            return Decision(np.zeros(len(obs), int), {"scaled": self.normalizer(obs)})

    with Actors(env, 2, Policy, num_workers=1) as actors:
        own = actors.single_observation_space, actors.single_action_space
        actors.buffer, normalizer = ReplayBuffer(99, *own, frame_stack=3, stack_axis=-1), Normalizer(own[0])
        normalizer.update(np.arange(18).reshape(2, 3, 3))
        actors.set_weights({"normalizer": normalizer.state_dict()})
        actors.collect(steps=20)
        batch = actors.buffer.get(actors.buffer.ids())
    assert_same(batch.extras["scaled"], normalizer(batch.obs))
    assert len(batch) == 20 and (batch.next_obs[:, 2, -1] == batch.obs[:, 2, -1] + 1).all()


@pytest.mark.parametrize(("shape", "depth"), [((9, 6, 6), 3), ((12, 8, 8), 4)])
def test_small_square_frames_are_on_the_first_axis_by_default(shape, depth):
    space = spaces.Box(0, 255, shape, np.uint8)
    default, given = (ReplayBuffer(9, space, CHOICE, frame_stack=depth, stack_axis=axis) for axis in (None, 0))
    assert default.state_dict()["header"]["options"] == given.state_dict()["header"]["options"]
