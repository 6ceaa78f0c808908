"""A buffer's compressed frames, and its frames in a file."""

import multiprocessing

import numpy as np
import pytest
from gymnasium import spaces

from tests.support import ROOT
from vecenv import ReplayBuffer

SPACE = spaces.Box(0, 255, (100, 100, 3), np.uint8)


def fill(buffer, seed):
    frames = np.random.default_rng(seed).integers(256, size=(51, 1, *SPACE.shape), dtype=np.uint8)
    writer = buffer.writer()
    writer.start(frames[0])
    for frame in frames[1:]:
        writer.append([0], [0.0], frame, [False], [False])
    return frames[1:, 0]


@pytest.mark.parametrize("on_disk", [False, True])
def test_compression_does_not_enlarge_noise(tmp_path, on_disk):
    buffer = ReplayBuffer(50, SPACE, spaces.Discrete(2), compress=True, directory=tmp_path if on_disk else None)
    frames = fill(buffer, 0)
    size = buffer.stats().disk_bytes if on_disk else buffer.nbytes
    assert size <= 51 * (frames[0].nbytes + (1 if on_disk else 200))
    buffer.save(tmp_path / "saved")
    assert buffer.state_dict()["header"]["version"] == 4
    for each in (buffer, ReplayBuffer.load(tmp_path / "saved")):
        np.testing.assert_array_equal(each.get(each.ids()).next_obs, frames)


def test_the_sample_of_version_4_opens():
    """Its frames are zeros, which shrink, and the bytes from 0 to 255, which do not."""
    step = ReplayBuffer.load(ROOT / "tests/data/version4.ckpt").get([0])
    assert not step.obs.any() and step.next_obs.tolist() == [[*range(256)]]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.parametrize("compress", [False, True])
def test_a_forked_child_reads_what_it_was_forked_with_while_the_parent_overwrites_it(tmp_path, compress):
    buffer = ReplayBuffer(50, SPACE, spaces.Discrete(2), compress=compress, directory=tmp_path)
    context, frames = multiprocessing.get_context("fork"), fill(buffer, 0)

    def child(overwritten):
        assert overwritten.wait(30)
        np.testing.assert_array_equal(buffer.get(buffer.ids()).next_obs, frames)
        with pytest.raises(RuntimeError, match="can only read"):
            fill(buffer, 9)

    for lap in range(4):
        process = context.Process(target=child, args=(overwritten := context.Event(),))
        process.start()
        fill(buffer, 10)
        frames = fill(buffer, lap + 1)
        overwritten.set()
        process.join()
        assert process.exitcode == 0
        np.testing.assert_array_equal(buffer.get(buffer.ids()).next_obs, frames)
    assert buffer.stats().disk_bytes < 2.5 * frames.nbytes
