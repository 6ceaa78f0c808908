"""LeRobot's format. `scripts/test-lerobot` wrote the sample, and has the real `lerobot` read what we write."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support import ROOT, assert_same

pq = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("av")
from vecenv.integrations import lerobot  # noqa: E402
from vecenv.integrations.lerobot import writing  # noqa: E402

SAMPLE = ROOT / "tests/data/lerobot-v3"
OBSERVATIONS = spaces.Dict(
    state=spaces.Box(-9, 9, (2,)),
    pixels=spaces.Dict(top=spaces.Box(0, 255, (32, 48, 3), np.uint8), wrist=spaces.Box(0, 255, (3, 9, 9), np.uint8)),
    depth=spaces.Box(0, 99, (2, 3), np.uint16),
    gear=spaces.Discrete(9),
    said=spaces.Text(9),
)


def recorded(path, lengths=(3, 1, 4), **options):
    """Every value tells its episode and step. The last episode's last observation is unknown."""
    with vecenv.Dataset.create(path, OBSERVATIONS, spaces.Box(-9, 9, (2,)), **options) as data:
        for e, length in enumerate(lengths):
            t = np.arange(length + (e < len(lengths) - 1))
            shade = (60 * e + 12 * t + 20).astype(np.uint8)[:, None, None, None]
            obs = {
                "state": np.float32([[e, i] for i in t]),
                "pixels": {
                    "top": shade + np.zeros((32, 48, 3), np.uint8),
                    "wrist": shade + np.arange(9, dtype=np.uint8) + np.zeros((3, 9, 1), np.uint8),
                },
                "depth": (t[:, None, None] + np.arange(6).reshape(2, 3)).astype(np.uint16),
                "gear": t,
                "said": tuple(f"e{e}t{i}" for i in t),
            }
            told = {"seed": e, "options": {"task": f"task {e % 2}"}, "final_info": {"is_success": e == 0}}
            data.add_episode(obs, obs["state"][:length] + 0.5, t[:length] / 2, terminated=e != 1, env_id=e, **told)
    return data


def test_a_round_trip_keeps_every_step_last_observation_and_record(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_DATA_MB", 0)  # a file for each episode
    data = recorded(tmp_path / "ours")
    lerobot.to_dataset(data, tmp_path / "theirs", keys={"pixels/top": "observation.images.front"})
    back = lerobot.from_dataset(tmp_path / "theirs", tmp_path / "back")
    assert back.observation_space == data.observation_space and len([*tmp_path.glob("theirs/data/*/*")]) == 3
    assert_same(back.get(back.ids()).as_dict(), data.get(data.ids()).as_dict())
    assert [repr(one) for one in back.records()] == [repr(one) for one in data.records()]
    stats = json.loads((tmp_path / "theirs/meta/stats.json").read_text())
    states = data.get(data.ids()).obs["state"]
    assert stats["observation.state"]["std"] == pytest.approx(states.std(0)) and stats["action"]["count"] == [8]
    assert np.shape(stats["observation.images.front"]["mean"]) == (3, 1, 1)


def test_videos_come_back_in_their_places(tmp_path):
    data = recorded(tmp_path / "ours")
    lerobot.to_dataset(data, tmp_path / "theirs", fps=30, images="video")
    back = lerobot.from_dataset(tmp_path / "theirs", tmp_path / "back")
    ours, theirs = (one.get(one.ids()).next_obs["pixels"] for one in (data, back))
    assert len([*tmp_path.glob("theirs/videos/*/*/*.mp4")]) == 1
    assert np.abs(ours["top"].astype(int) - theirs["top"]).max() <= 3 and np.array_equal(ours["wrist"], theirs["wrist"])


def test_what_lerobot_wrote(tmp_path):
    data = lerobot.from_dataset(SAMPLE, tmp_path / "ours")
    batch, steps = data.get(data.ids()), [(e, t) for e, length in enumerate([3, 5]) for t in range(length)]
    assert batch.obs["state"].tolist() == [[e, t, 0] for e, t in steps] and batch.reward.tolist() == [
        t for _, t in steps
    ]
    assert batch.obs["grid"][:, 0].tolist() == [[e, t] for e, t in steps] and batch.action[:, 1].tolist() == [
        -t for _, t in steps
    ]
    assert batch.obs["images.wrist"][:, 0, 0, 0].tolist() == [10 * e + t for e, t in steps]
    assert batch.obs["images.top"].mean((1, 2, 3)) == pytest.approx([100 * e + 20 * t + 20 for e, t in steps], abs=4)
    assert np.flatnonzero(batch.next_info["obs_unknown"]).tolist() == [2, 7]
    told = [(one.options["task"], one.terminated, one.final_info["is_success"]) for one in data.records()]
    assert told == [("push", False, False), ("lift", True, True)]


def test_an_episode_that_was_deleted_lends_nothing_to_the_others(tmp_path):
    lerobot.to_dataset(recorded(tmp_path / "ours"), root := tmp_path / "theirs")
    file = root / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(file).slice(1), file)
    back = lerobot.from_dataset(root, tmp_path / "back")
    assert [one.seed for one in back.records()] == [1, 2] and back.get([0]).next_obs["said"] == ("e1t1",)


def test_mistakes_leave_no_folder(tmp_path):
    data, root = recorded(tmp_path / "ours"), tmp_path / "theirs"
    with pytest.raises(ValueError, match="keys names.*front.*pixels/top"):
        lerobot.to_dataset(data, root, keys={"front": "x"})
    with pytest.raises(ValueError, match="name of its own.*'action'"):
        lerobot.to_dataset(data, root, keys={"state": "action"})
    with pytest.raises(FileExistsError, match="root="):
        lerobot.to_dataset(data, tmp_path / "ours")
    with pytest.raises(FileNotFoundError, match="no LeRobot dataset"):
        lerobot.from_dataset(root, tmp_path / "back")
    shutil.copytree(SAMPLE, root)
    next(root.glob("videos/*/*/*")).unlink()
    with pytest.raises(FileNotFoundError, match="file-000.mp4"):
        lerobot.from_dataset(root, tmp_path / "back")
    assert not (tmp_path / "back").exists() and len(vecenv.Dataset(tmp_path / "ours")) == 8


@pytest.mark.slow
@pytest.mark.parametrize("images", ["exact", "video"])
def test_a_long_episode_is_never_in_memory(tmp_path, monkeypatch, images):
    frames = np.broadcast_to(np.uint8(9), (401, 128, 128, 3))
    with vecenv.Dataset.create(
        tmp_path / "ours", spaces.Box(0, 255, (128, 128, 3), np.uint8), spaces.Discrete(2)
    ) as data:
        data.add_episode(frames, [0] * 400)
    lerobot.to_dataset(data, tmp_path / "theirs", images=images)
    monkeypatch.setattr("vecenv.buffers.columns.memory.CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr("vecenv.buffers.dataset.writer._QUEUED_BYTES", 1 << 18)
    lerobot.from_dataset(SAMPLE, tmp_path / "first")  # so that no import is counted
    tracemalloc.start()
    try:
        assert len(lerobot.from_dataset(tmp_path / "theirs", tmp_path / "back")) == 400
        assert tracemalloc.get_traced_memory()[1] < frames.nbytes / 4
    finally:
        tracemalloc.stop()
