"""What frames cost, and that they come back exactly."""

import gc
import warnings
import weakref

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from tests.buffers.support import CHOICE, POINT, assert_same, open_files_in, step, traced_memory
from tests.systems import full_disk
from vecenv import Batch, Prioritized, RateLimiter, ReplayBuffer
from vecenv.system.machine import available_memory

STACK, FRAME_BYTES = spaces.Box(0, 255, (4, 84, 84), np.uint8), 84 * 84
IMAGE = spaces.Box(0, 255, (1000, 1000), np.uint8)
NO = np.zeros(1, bool)


@pytest.fixture(scope="module", params=["reset", "zero"])
def pong(request):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    screens = AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    env = gymnasium.wrappers.TimeLimit(FrameStackObservation(screens, 4, padding_type=request.param), 100)
    obs, rows = env.reset(seed=0)[0], []
    for t in range(600):
        next_obs, reward, terminated, truncated, _ = env.step(t % 6)
        rows.append((obs, t % 6, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if truncated else next_obs
    return Batch(*map(np.array, zip(*rows, strict=True)))


@pytest.mark.parametrize("how", ["add", "extend", "writer"])
@pytest.mark.parametrize(("compress", "limit"), [(False, 1.1 * FRAME_BYTES), (True, 600)])
def test_pong_costs_one_frame_a_step(pong, how, compress, limit):
    buffer = ReplayBuffer(500, STACK, CHOICE, frame_stack=4, compress=compress)
    writer, columns = (
        buffer.writer(),
        (pong.obs, pong.action, pong.reward, pong.next_obs, pong.terminated, pong.truncated),
    )
    for t in range(600):
        obs, *rest = (column[t : t + 1] for column in columns)
        if how == "add":
            buffer.add(obs, *rest)
        elif how == "writer":
            writer.start(obs) if t % 100 == 0 else None
            writer.append(*rest)
        elif t % 30 == 0:
            buffer.extend(Batch(*(column[t : t + 30] for column in columns)))
    batch = buffer.get(buffer.ids())
    assert_same((batch.obs, batch.next_obs), (pong.obs[100:], pong.next_obs[100:]))
    assert buffer.nbytes / 500 <= limit


def test_false_stacks_stay_exact_with_one_warning():
    stacks = np.random.default_rng(0).integers(0, 256, (41, 4, 84, 84), np.uint8)
    buffer = ReplayBuffer(30, STACK, CHOICE, frame_stack=4)
    with pytest.warns(UserWarning, match="up to 4 times the memory") as caught:
        for t in range(40):
            buffer.add(stacks[t : t + 1], [0], [0], stacks[t + 1 : t + 2], NO, NO)
    assert len(caught) == 1 and caught[0].filename == __file__
    batch = buffer.get(buffer.ids())
    assert_same((batch.obs, batch.next_obs), (stacks[10:40], stacks[11:]))


def test_the_pool_grows_for_one_step_episodes_and_then_stops():
    buffer, sizes = ReplayBuffer(40_000, POINT, CHOICE), []
    for t in range(200):
        buffer.add(*step(t, range(1000), terminated=True))
        sizes.append(buffer.nbytes)
    batch = buffer.get(buffer.ids())
    assert_same(batch.obs, np.float32([batch.env_id, batch.action]).T.copy())
    assert_same(batch.next_obs, batch.obs + np.float32([0, 1]))
    assert sizes[0] < sizes[50] == sizes[-1]


def test_dropped_writers_pin_nothing_and_a_live_one_keeps_its_frame():
    buffer = ReplayBuffer(2, IMAGE, CHOICE)
    idle, frame, size = buffer.writer(), np.ones((1, 1000, 1000), np.uint8), None
    idle.start(frame * 7)
    for _ in range(30):
        writer = buffer.writer()
        writer.start(frame)
        writer.append([0], [0], frame, NO, NO)
        size = size or buffer.nbytes
    assert buffer.nbytes <= size + 6e6
    assert (buffer.get(idle.append([0], [0], frame, NO, NO)).obs == 7).all()


def test_a_writer_makes_no_temporary_copy():
    buffer, frames = ReplayBuffer(5, IMAGE, CHOICE), np.ones((3, 1000, 1000), np.uint8)
    writer, ends = buffer.writer(), np.array([False, True, False])
    writer.start(frames)
    with traced_memory() as peak:
        for _ in range(9):
            writer.append([0, 0, 0], [0, 0, 0], frames, ends, ends, env_ids=[2, 0, 1])
            writer.start(frames[:1])
    assert peak[0] < 500_000


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_frames_on_disk(tmp_path, compress, ending):
    rng, folder = np.random.default_rng(0), tmp_path / "new" / "frames"
    frames = rng.integers(0, 256, (301, 4, 84, 84), np.uint8) * (
        rng.random((301, 4, 84, 1)) < rng.random((301, 1, 1, 1))
    )
    buffer = ReplayBuffer(20, STACK, CHOICE, directory=folder, compress=compress)
    for t in range(300):
        buffer.add(frames[t : t + 1], [0], [0], frames[t + 1 : t + 2], NO, NO)
    assert_same(buffer.get(buffer.ids()).next_obs, frames[-20:])
    assert buffer.nbytes < FRAME_BYTES and 20 * FRAME_BYTES < buffer.stats().disk_bytes < 70 * 4 * FRAME_BYTES
    assert not psutil.LINUX or len(open_files_in(folder)) == 1
    if ending == "close":
        buffer.close()
        with pytest.raises(RuntimeError, match="deleted its frames"):
            buffer.get([299])
    del buffer
    assert not list(folder.iterdir()) and not open_files_in(folder)


@pytest.mark.posix
def test_a_full_disk_refuses_the_step_and_keeps_the_rest(tmp_path):
    buffer, frame = ReplayBuffer(9, IMAGE, CHOICE, directory=tmp_path), np.ones((1, 1000, 1000), np.uint8)
    writer = buffer.writer()
    writer.start(frame)
    writer.append([0], [0], 2 * frame, NO, NO)
    with full_disk(2_500_000), pytest.raises(OSError, match="cannot store a frame"):
        writer.append([0], [0], 3 * frame, NO, NO)
    writer.append([0], [0], 3 * frame, NO, NO)
    assert_same(buffer.get([0, 1], n_step=2).next_obs, np.concatenate([3 * frame, 3 * frame]))


@pytest.mark.posix
def test_the_part_of_an_extend_that_fits_the_disk_has_its_priorities_and_is_counted(tmp_path):
    options = {"sampler": Prioritized(), "limiter": RateLimiter(1), "directory": tmp_path}
    buffer, frames = ReplayBuffer(9, IMAGE, CHOICE, **options), np.ones((21, 1000, 1000), np.uint8)
    zeros = np.zeros(20, int)
    with full_disk(10_500_000), pytest.raises(OSError, match="cannot store a frame"):
        buffer.extend(Batch(frames[:-1], zeros, zeros, frames[1:], zeros, zeros), np.arange(20))
    state = buffer.state_dict()
    assert state["arrays"]["rows/priority"].tolist() == list(range(9))
    assert state["header"]["state"]["limiter"]["inserts"] == 9


def test_the_size_is_estimated_at_construction():
    frames = available_memory() // FRAME_BYTES
    with pytest.raises(MemoryError, match=r"What would fit: compress=True .* directory=.* capacity .* frame_stack="):
        ReplayBuffer(frames // 2, STACK, CHOICE)
    with pytest.raises(MemoryError, match=r"What would fit: a capacity below \d+\."):
        ReplayBuffer(10**15, POINT, CHOICE)
    with pytest.warns(UserWarning, match=r"[456]\d% of the .* available"):
        ReplayBuffer(frames // 2, STACK, CHOICE, frame_stack=4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ReplayBuffer(frames // 10, STACK, CHOICE, frame_stack=4)


def test_dropping_a_buffer_frees_its_memory_without_the_collector():
    buffer = ReplayBuffer(100, IMAGE, CHOICE, sampler=Prioritized(), limiter=RateLimiter(), info_keys="all")
    writer, frame = buffer.writer(), np.ones((1, 1000, 1000), np.uint8)
    gc.disable()
    try:
        for _ in range(100):
            writer.start(frame, info={"a": [1]})
            writer.append([0], [0], frame, ~NO, NO)
        buffer.sample_episodes(1), buffer.sample(1, n_step=2), buffer.stats()
        alive, before = weakref.ref(buffer), psutil.Process().memory_info().rss
        del buffer, writer
        assert alive() is None and before - psutil.Process().memory_info().rss > 150e6
    finally:
        gc.enable()
