import fractions
import json
import zlib

import numpy as np
import pytest
import zstandard
from gymnasium import spaces

from tests.datasets.support import ACTION, OBS, demonstration, demonstrations, require_true
from tests.support import ROOT
from vecenv import Dataset


def test_the_sample_of_version_1_opens():
    data = Dataset(ROOT / "tests/data/dataset-v1").verified()
    require_true(data.get(data.ids()))
    assert [(each.length, each.final_info) for each in data.records()] == [(3, {"tag": 0}), (5, {"tag": 1})]


def test_a_part_reads_with_numpy_and_zstandard_as_documented(tmp_path):
    scene = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    scenes = np.stack([scene + np.uint8(time) for time in range(9)] + [np.roll(scene, time, 0) for time in range(1, 9)])
    with Dataset.create(tmp_path, spaces.Box(0, 255, scene.shape, np.uint8), spaces.Discrete(2)) as data:
        data.add_episode(obs=scenes, action=np.zeros(16, int))
        np.testing.assert_array_equal(data.get(data.ids()).next_obs, scenes[1:])
        assert data.disk_bytes < scenes.nbytes / 4  # brightening suits a difference, and moving a dictionary
    with np.load(next(tmp_path.rglob("*.zip"))) as part:
        rows, blobs = part["entries"], part["blobs.bin"]
        assert json.loads(part["contents.json"])[1]["episodes"][0][1] == 16
    frames = []
    for offset, size, checksum, back in rows["obs0"].tolist():
        blob = blobs[offset : offset + size]
        assert zlib.crc32(blob) == checksum
        if back and blob[0] == 0:
            key = zstandard.ZstdCompressionDict(frames[-back].tobytes(), zstandard.DICT_TYPE_RAWCONTENT)
            frames.append(np.frombuffer(zstandard.ZstdDecompressor(key).decompress(blob[1:]), np.uint8))
        else:
            raw = blob if size == scene.size else zstandard.decompress(blob)
            frames.append(np.frombuffer(raw, np.uint8) + (frames[-back] if back else 0))
    np.testing.assert_array_equal(frames, scenes.reshape(17, -1))


@pytest.mark.slow
def test_any_changed_byte_is_named_or_harmless_and_other_episodes_read(tmp_path):
    demonstrations(tmp_path, [2, 3, 4])
    path = sorted(tmp_path.rglob("*.zip"))[1]
    good, caught = path.read_bytes(), 0
    for place in range(0, len(good), 41):
        path.write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        data = Dataset(tmp_path)
        require_true(data.get([0, 1, 5, 8]))
        try:
            require_true(data.get([2, 3, 4]))
            assert [each.final_info["tag"] for each in data.records()] == [0, 1, 2]
        except ValueError as error:
            caught += path.name in str(error)
            with pytest.warns(UserWarning, match=path.name):
                assert data.verified().ids().tolist() == [0, 1, 5, 6, 7, 8]
    assert caught > 10


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:600])])
def test_a_missing_or_short_file_is_named_on_opening(tmp_path, harm):
    demonstrations(tmp_path, [2, 3, 4])
    harm(path := sorted(tmp_path.rglob("*.zip"))[1])
    with pytest.warns(UserWarning, match=path.name):
        data = Dataset(tmp_path)
    require_true(data.sample(32))
    assert data.ids().tolist() == [0, 1, 5, 6, 7, 8]
    with pytest.raises(ValueError, match=path.name):
        data.get([3])


def test_a_damaged_index_loses_nothing(tmp_path):
    demonstrations(tmp_path, [2, 3, 4])
    index = next(tmp_path.rglob("index.jsonl"))
    index.write_bytes(index.read_bytes().replace(b",2,0,", b",1,0,")[:-30])
    assert list(map(len, Dataset(tmp_path).episodes())) == [2, 3, 4]


def test_a_bad_header_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no dataset"):
        Dataset(tmp_path)
    demonstrations(tmp_path, [])
    header = tmp_path / "dataset.json"
    text = json.dumps(json.loads(header.read_text())[1] | {"version": 2})
    for checksum, message in ((0, r"dataset\.json is damaged"), (zlib.crc32(text.encode()), "Upgrade vecenv")):
        header.write_text(f"[{checksum},{text}]")
        with pytest.raises(ValueError, match=message):
            Dataset(tmp_path)


def test_no_pickle_is_loaded_unless_allowed(tmp_path):
    half = fractions.Fraction(1, 2)
    with Dataset.create(tmp_path, OBS, ACTION) as data:
        data.add_episode(*demonstration(0, 1), extras={"odd": [half]}, final_info={"odd": half})
    assert next(Dataset(tmp_path).records()).final_info == {"odd": repr(half)}
    with pytest.raises(ValueError, match="allow_pickle=True"):
        Dataset(tmp_path).get([0])
    assert Dataset(tmp_path, allow_pickle=True).get([0]).extras["odd"][0] == half
