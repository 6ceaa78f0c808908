"""What a save does to the file that it replaces, and what a small file can make a load spend."""

import os
import pickle
import stat
from fractions import Fraction

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import CHOICE, POINT, assert_same, filled, step, traced_memory
from tests.support import start_script
from vecenv import Prioritized, ReplayBuffer
from vecenv.buffers.checkpoint.containers import Array, write_file
from vecenv.system.features import LINUX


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


@pytest.mark.parametrize("nameless", [True, False] if hasattr(os, "O_TMPFILE") and LINUX else [False])
def test_a_kill_leaves_no_frames_and_no_partial_file_for_good(tmp_path, nameless):
    (folder := tmp_path / "run").mkdir()
    filled(2).save(path := folder / "replay")
    source = f"""
        import os, time
        from tests.buffers.support import filled
        buffer = filled(3, directory={str(folder)!r})
        if not {nameless}:
            vars(os).pop("O_TMPFILE", None)
        os.fsync = lambda fd: (print("saving", flush=True), time.sleep(99))
        buffer.save({str(path)!r})
    """
    with start_script(tmp_path, source) as process:
        assert process.stdout.readline() == "saving\n"
        process.kill()
        process.wait()
    assert len(ReplayBuffer.load(path)) == 2 and len(os.listdir(folder)) == (1 if nameless else 2)
    filled(4).save(path)
    assert os.listdir(folder) == ["replay"]


@pytest.mark.parametrize("capacity", [10, 13, 500])
def test_a_file_opens_in_any_capacity_that_holds_its_rows(tmp_path, capacity):
    buffer = filled(25, 10, episode=4, sampler=Prioritized(alpha=1, eps=0))
    buffer.update_priorities(buffer.ids(), np.where(buffer.ids() == 21, 1, 0))
    buffer.save(tmp_path / "replay")
    loaded = ReplayBuffer.load(tmp_path / "replay", capacity=capacity)
    assert loaded.capacity == capacity and set(loaded.sample(9).id) == {21}
    assert_same(loaded.get(loaded.ids(), n_step=3), buffer.get(buffer.ids(), n_step=3))
    assert loaded.add(*step(0)).tolist() == [25] and len(loaded) == min(capacity, 11)
    with pytest.raises(ValueError, match=r"replay' holds 10 rows.* at least 10, got capacity=9"):
        ReplayBuffer.load(tmp_path / "replay", capacity=9)


def test_the_memory_error_names_the_capacity_that_the_rows_need(tmp_path, monkeypatch):
    filled(7, 10**6).save(tmp_path / "replay")
    monkeypatch.setenv("VECENV_AVAILABLE_MEMORY", "1e7")
    with pytest.raises(MemoryError, match=r"load\(path, capacity=7\)"):
        ReplayBuffer.load(tmp_path / "replay")
    assert len(ReplayBuffer.load(tmp_path / "replay", capacity=7)) == 7


def test_a_state_is_unpickled_only_when_that_is_allowed():
    source, target = ReplayBuffer(3, POINT, CHOICE), filled(2, 3)
    source.add(*step(0), extras={"share": [Fraction(1, 3)]})
    with pytest.raises(ValueError, match=r"pickled .*Fraction.* allow_pickle=True"):
        target.load_state_dict(source.state_dict())
    assert len(target) == 2
    target.load_state_dict(source.state_dict(), allow_pickle=True)
    for each in (target, pickle.loads(pickle.dumps(source))):
        assert each.get([0]).extras["share"].tolist() == [Fraction(1, 3)]
