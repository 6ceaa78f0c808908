"""What a save does to the file that it replaces, and what a small file can make a load spend."""

import os
import stat

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import CHOICE, assert_same, filled, traced_memory
from vecenv import ReplayBuffer
from vecenv.buffers.checkpoint.containers import Array, write_file


@pytest.mark.parametrize("make", ["mkfifo", "mkdir"])
@pytest.mark.parametrize("name", ["special", "link"])
@pytest.mark.posix
def test_only_a_regular_file_is_replaced(tmp_path, make, name):
    getattr(os, make)(tmp_path / "special")
    (tmp_path / "link").symlink_to("special")
    before = (tmp_path / "special").stat().st_mode
    with pytest.raises(OSError, match=f"folder, pipe or device .* regular file.*{name}"):
        filled(2).save(tmp_path / name)
    assert (tmp_path / name).stat().st_mode == before and sorted(os.listdir(tmp_path)) == ["link", "special"]


@pytest.mark.parametrize("name", ["buffer.ckpt", "buffer.h5"])
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
@pytest.mark.posix
def test_the_mode_and_owner_are_kept(tmp_path, name, mode):
    path, plain = tmp_path / name, tmp_path / "plain"
    filled(2).save(path)
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    owner = (12345, 54321) if os.geteuid() == 0 else (os.geteuid(), path.stat().st_gid)
    os.chown(path, *owner)
    path.chmod(mode)
    filled(3).save(path)
    status = path.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)
    assert len(ReplayBuffer.load(path)) == 3


@pytest.mark.posix
def test_a_folder_that_cannot_be_used_is_reported_by_the_name_given(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="cannot save the buffer") as caught:
        filled(2).save(tmp_path / "loop" / "replay")
    assert caught.value.filename == str(tmp_path / "loop" / "replay")


@pytest.mark.filterwarnings("ignore:a ReplayBuffer of capacity")
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("claim", ["observation_space", "action_space", "bounds"])
def test_a_huge_box_in_a_small_file_is_refused_before_it_takes_memory(tmp_path, claim, compress):
    space, rows = spaces.Box(0, 255, (200,), np.uint8), np.ones((1, 200), np.uint8)
    buffer = ReplayBuffer(1, space, space, compress=compress)
    buffer.add(rows, rows, [0], rows, [0], [0])
    state = buffer.state_dict()
    box = state["header"]["options"]["observation_space" if claim == "bounds" else claim]["Box"]
    box[2] = {"tuple": [20_000_000]}
    if claim == "bounds":
        box[0] = {"array": ["|u1", [1], "AA=="]}
    arrays = [Array(key, array.shape, array.dtype, [array]) for key, array in state["arrays"].items()]
    write_file(str(tmp_path / "small"), state["header"], arrays)
    with traced_memory() as peak:
        with pytest.raises(ValueError, match=r"is damaged: .*20000000"):
            ReplayBuffer.load(tmp_path / "small")
        with pytest.raises(ValueError, match="20000000"):
            buffer.load_state_dict(state)
    assert peak[0] < 2e6


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 255, "u1"), (-np.inf, 1.5, "f4"), (0, 1, "?")])
def test_a_loaded_box_is_like_any_other(tmp_path, shape, low, high, dtype):
    space = spaces.Box(low, high, shape, dtype)
    ReplayBuffer(1, space, CHOICE).save(tmp_path / "empty")
    loaded = ReplayBuffer.load(tmp_path / "empty").observation_space
    assert loaded == space and loaded.low.flags.writeable and loaded.sample() in space
    for name in ("low", "high", "bounded_below", "bounded_above", "shape"):
        assert_same(np.asarray(getattr(loaded, name)), np.asarray(getattr(space, name)))
