"""Checkpoints: what comes back, what a failed save leaves, and what a bad file is told."""

import copy
import fractions
import json
import os
import pickle
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import CHOICE, POINT, assert_same, filled, points, step, traced_memory
from tests.buffers.test_replay import VARIABLE
from tests.support import ROOT
from tests.systems import full_disk
from vecenv import Prioritized, RateLimiter, ReplayBuffer
from vecenv.buffers.checkpoint.containers import Array, write_file
from vecenv.data.layout import Layout, object_array

DATA = ROOT / "tests/data"
FORMATS = pytest.mark.parametrize("name", ["buffer.ckpt", "buffer.h5"])


def version_1_buffer(compress=True):
    """What the files in tests/data hold. They were written by the first release, and must never be written again."""
    space = spaces.Dict({"a/b": spaces.Box(0, 255, (2, 12, 12), np.uint8), "é.": POINT, "text": spaces.Text(4)})
    options = {"frame_stack": {"a/b": 2}, "compress": compress, "info_keys": "all", "max_uses": 50, "max_staleness": 9}
    sampler, limiter = Prioritized(anneal_steps=10), RateLimiter(2, tolerance=500)
    buffer = ReplayBuffer(7, space, CHOICE, sampler=sampler, limiter=limiter, seed=1, **options)

    def obs(t):
        frames = np.array([[t, t + 1], [t + 100, t + 101]], np.uint8)[..., None, None] * np.ones((12, 12), np.uint8)
        return {"a/b": frames, "é.": points(t, (0, 1)), "text": (f"a{t}", f"b{t}")}

    for t in range(5):
        buffer.version = t
        pair, state = np.full(2, t, np.int64), np.full((2, 3), t, np.int64)
        named = {"info": {"x/y": {"": pair}}, "next_info": {3: ["s", None]}, "extras": {"h": state}}
        buffer.add(obs(t), [t, t], [t, -t], obs(t + 1), [t == 1, False], [t == 3, False], priority=t + 1, **named)
        buffer.sample(3)
    return buffer


def assert_twins(loaded, buffer):
    assert_same(loaded.get(loaded.ids()), buffer.get(buffer.ids()))
    for _ in range(3):
        assert vars(loaded.stats()) | {"nbytes": 0} == vars(buffer.stats()) | {"nbytes": 0}
        assert_same(loaded.sample(5, n_step=2), buffer.sample(5, n_step=2))
        assert_same(loaded.sample_sequences(2, 3, burn_in=1), buffer.sample_sequences(2, 3, burn_in=1))
        assert_same(loaded.sample_timesteps(2, 3).as_dict(), buffer.sample_timesteps(2, 3).as_dict())
        assert_same(loaded.sample_episodes(1), buffer.sample_episodes(1))
    assert loaded.limiter == buffer.limiter and loaded.core.gate.counts() == buffer.core.gate.counts()


@pytest.mark.parametrize("name", ["version1.ckpt", "version1.h5"])
def test_version_1_files_still_load(name):
    assert_twins(ReplayBuffer.load(DATA / name), version_1_buffer())


def version_2_buffer():
    """What version2.ckpt and version2.h5 hold. They must never be written again."""
    space = spaces.Dict(last=spaces.Box(0, 255, (2, 3, 4), np.uint8), first=spaces.Box(0, 255, (4, 2, 3), np.uint8))
    options = {"frame_stack": 2, "stack_axis": {"last": -1, "first": 0}, "reward_space": spaces.Box(-9, 9, (2,))}
    buffer = ReplayBuffer(4, space, CHOICE, limiter=RateLimiter(), seed=1, **options)

    def obs(t):
        frames = np.arange(12 * t, 12 * t + 24).reshape(1, 4, 2, 3)
        return {"last": np.moveaxis(frames, 1, -1), "first": frames}

    for t in range(5):
        buffer.add(obs(t), [t], [[t, -t]], obs(t + 1), [t in (1, 3)], [False])
    return buffer


@pytest.mark.parametrize("name", ["version2.ckpt", "version2.h5"])
def test_version_2_files_still_load(name):
    assert_twins(ReplayBuffer.load(DATA / name), version_2_buffer())
    versions = [each.state_dict()["header"]["version"] for each in (version_1_buffer(), version_2_buffer())]
    assert versions == [1, 2]


@FORMATS
def test_a_loaded_buffer_draws_the_same_batches(tmp_path, name):
    buffer = version_1_buffer(compress=name.endswith(".h5"))
    buffer.save(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_bytes().startswith(b"\x89HDF") == name.endswith(".h5")
    assert_twins(ReplayBuffer.load(tmp_path / name), buffer)


def test_copies_and_state_dicts():
    buffer = version_1_buffer(compress=False)
    assert_twins(copy.deepcopy(buffer), buffer)
    target = version_1_buffer(compress=False)
    target.load_state_dict(pickle.loads(pickle.dumps(buffer.state_dict())))
    assert target.sampler.beta == buffer.sampler.beta
    assert_twins(target, buffer)


def test_damaged_limiter_counts_change_nothing():
    target, broken = (filled(count, 3, limiter=RateLimiter()) for count in (3, 2))
    before, state = target.state_dict(), broken.state_dict()
    state["header"]["state"]["limiter"] = {"insert": 2}
    with pytest.raises(ValueError, match=r"is damaged: .*inserts"):
        target.load_state_dict(state)
    assert_same(target.state_dict(), before)


def test_load_state_dict_may_change_the_compression_but_no_other_option():
    space, frames = spaces.Box(0, 255, (300,), np.uint8), np.arange(600).reshape(2, 300) // 7
    packed, plain = ReplayBuffer(5, space, CHOICE, compress=True), ReplayBuffer(5, space, CHOICE)
    packed.add(frames, [0, 0], [0, 0], frames + 1, [0, 0], [0, 0])
    plain.load_state_dict(packed.state_dict())
    packed.load_state_dict(plain.state_dict())
    assert packed.get([0, 1]).next_obs.tolist() == (frames + 1).tolist()
    target = filled(3)
    with pytest.raises(ValueError, match="with capacity=4, but this one has capacity=3"):
        target.load_state_dict(filled(4).state_dict())
    with pytest.raises(ValueError, match="not a vecenv checkpoint"):
        target.load_state_dict({"weights": 1})
    broken = filled(2, capacity=3).state_dict()
    del broken["arrays"]["frames/0"]
    with pytest.raises(ValueError, match="lacks the array 'frames/0'"):
        target.load_state_dict(broken)
    assert_same(target.state_dict(), filled(3).state_dict())


@FORMATS
def test_gymnasiums_spaces_and_plain_objects_need_no_pickle(tmp_path, name):
    actions = spaces.Dict(
        [("z", spaces.MultiDiscrete([2, 3], start=[1, 1])), ("a", spaces.Box(np.float32([0, -1]), 2))]
    )
    buffer = ReplayBuffer(3, VARIABLE, actions, info_keys="all")
    VARIABLE.seed(0)
    obs, action = Layout(VARIABLE).stack([VARIABLE.sample()]), Layout(actions).stack([actions.sample()])
    things = [
        None,
        "é",
        [1, (2.5, b"x")],
        {1: {"a"}},
        np.eye(2),
        np.float16(3),
        2**70,
        1j,
        np.array(["a"]),
        float("inf"),
    ]
    buffer.add(obs, action, [0], obs, [0], [0], info={"things": object_array([things])})
    buffer.save(tmp_path / name)
    loaded = ReplayBuffer.load(tmp_path / name)
    assert (loaded.observation_space, loaded.action_space, list(loaded.action_space)) == (VARIABLE, actions, ["z", "a"])
    assert_same(loaded.get([0]), buffer.get([0]))


@FORMATS
def test_other_objects_load_only_with_allow_pickle(tmp_path, name):
    buffer = ReplayBuffer(3, POINT, CHOICE)
    buffer.add(*step(0), extras={"third": [fractions.Fraction(1, 3)], "text": ['{"pickle": 1}']})
    with pytest.warns(UserWarning, match=r"pickled: extras\['third'\] \(a fractions.Fraction\)\. ") as caught:
        buffer.save(tmp_path / name)
    assert [each.filename for each in caught] == [__file__]
    with pytest.raises(ValueError, match=r"pickled fractions\.Fraction.*allow_pickle=True"):
        ReplayBuffer.load(tmp_path / name)
    assert ReplayBuffer.load(tmp_path / name, allow_pickle=True).get([0]).extras["third"][0] * 3 == 1


class Anything(spaces.Space):
    pass


def test_save_names_each_place_that_is_pickled(tmp_path):
    space, half = spaces.Dict(odd=Anything()), [[fractions.Fraction(1, 2)]]
    buffer = ReplayBuffer(3, space, Anything(), info_keys="all")
    buffer.add({"odd": half}, half, [0], {"odd": half}, [0], [0], next_info={"a": {"b": half[0]}, half[0][0]: [1]})
    with pytest.warns(UserWarning, match="allow_pickle=True") as caught:
        buffer.save(tmp_path / "file")
    for place in ("observation_space", "action_space", "action", "obs['odd']", "next_info['a/b']", "key of next_info"):
        assert f" {place} (a " in str(caught[0].message)


@FORMATS
def test_saving_and_loading_need_no_second_copy(tmp_path, name):
    buffer, frame = ReplayBuffer(60, spaces.Box(0, 255, (10**6,), np.uint8), CHOICE), np.ones((1, 10**6), np.uint8)
    for _ in range(60):
        buffer.add(frame, [0], [0], frame, [0], [0])
    with traced_memory() as peak:  # which does not see the buffers' own mappings
        buffer.save(tmp_path / name)
        assert len(ReplayBuffer.load(tmp_path / name)) == 60
    assert peak[0] < 30e6


@FORMATS
@pytest.mark.parametrize("room", [100, 5000, 300_000])
@pytest.mark.posix
def test_a_full_disk_leaves_the_previous_file(tmp_path, name, room):
    filled(3).save(tmp_path / name)
    buffer = filled(20_000)
    with full_disk(room), pytest.raises(OSError, match=f"cannot save the buffer: File too large.*{name}"):
        buffer.save(tmp_path / name)
    assert os.listdir(tmp_path) == [name] and len(ReplayBuffer.load(tmp_path / name)) == 3


@FORMATS
@pytest.mark.posix
def test_a_kill_in_mid_save_leaves_the_previous_file(tmp_path, name):
    filled(3).save(tmp_path / name)
    script = (  # the kernel ends the process at its 300,000th byte
        "import resource, signal, sys; from tests.buffers.support import filled; buffer = filled(20_000);"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)); buffer.save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / name], cwd=ROOT).returncode == -signal.SIGXFSZ
    assert len(ReplayBuffer.load(tmp_path / name)) == 3


@FORMATS
@pytest.mark.parametrize("kept", [0, 2, 100, -3000, -1])
def test_truncated_files(tmp_path, name, kept):
    filled(100).save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name}.* truncated"):
        ReplayBuffer.load(path)


def test_foreign_files(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(filled(2)))
    np.savez(tmp_path / "arrays.npz", a=[1])
    with pytest.importorskip("h5py").File(tmp_path / "other.h5", "w") as file:
        file["a"] = [1]
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as file:
        file.writestr("header.json", json.dumps([1]))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="not a vecenv checkpoint"):
            ReplayBuffer.load(path)
    with pytest.raises(FileNotFoundError):
        ReplayBuffer.load(tmp_path / "missing")


@FORMATS
def test_a_flipped_bit_is_noticed(tmp_path, name):
    filled(5000).save(path := tmp_path / name)
    data = bytearray(path.read_bytes())
    data[-20_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"damaged.*CRC"):
        ReplayBuffer.load(path)


@FORMATS
@pytest.mark.parametrize(
    ("place", "value", "error", "message"),
    [
        ("header.version", 5, ValueError, "version 5, newer than .* upgrade vecenv"),
        ("header.contents.end", 10**12, ValueError, "calls for 'rows/reward'"),
        ("header.contents.pools.0.frames", 10**12, ValueError, "declares 1000000000000 frames"),
        ("header.options.capacity", 2, ValueError, "5 rows in a capacity of 2"),
        ("header.options.capacity", 10**15, MemoryError, "needs about"),
        ("header.options.observation_space.Box.2", {"tuple": [10**15]}, ValueError, "Box of shape"),
        ("header.options.directory", "elsewhere", ValueError, "has the options"),
        ("arrays.pools/0/obs", np.full(5, 99, np.int64), ValueError, "point outside"),
        ("arrays.rows/previous", np.arange(5, dtype=np.int64), ValueError, "links"),
        ("arrays.rows/priority", np.full(5, np.nan), ValueError, "its priorities must be finite"),
    ],
)
def test_files_that_declare_what_they_do_not_hold(tmp_path, name, place, value, error, message):
    state = target = filled(5, sampler=Prioritized()).state_dict()
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
    for key in parents:
        target = target[key]
    target[last] = value
    arrays = [Array(key, array.shape, array.dtype, [array]) for key, array in state["arrays"].items()]
    write_file(str(tmp_path / name), state["header"], arrays)
    with pytest.raises(error, match=message):
        ReplayBuffer.load(tmp_path / name)


@FORMATS
def test_an_array_without_its_bytes(tmp_path, name):
    header = filled(5).state_dict()["header"]
    header["contents"]["end"] = header["options"]["capacity"] = 10**12
    write_file(str(tmp_path / name), header, [Array("rows/reward", (10**12,), np.dtype("f4"), [])])
    with pytest.raises(ValueError, match="holds only 0 bytes"):
        ReplayBuffer.load(tmp_path / name)


def test_a_sharded_checkpoint_names_its_own_loader():
    with pytest.raises(ValueError, match=r"ShardedReplay\.load"):
        ReplayBuffer.load(DATA / "sharded-v1/replay.ckpt")
