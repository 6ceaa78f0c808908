import json

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.datasets.support import ACTION, OBS, Tagged, picture
from tests.support import ROOT
from vecenv.buffers.dataset.frames import Exact
from vecenv.cli import main

KINDS = {
    "dataset": None,
    "plain.ckpt": {},
    "packed.h5": {"compress": True},
    "strided.ckpt": {"stride": 2},
}


@pytest.fixture(params=KINDS)
def stored(request, tmp_path):
    """A path, and the whole episodes that it holds. A buffer has wrapped, and so lost the starts of some."""
    path, options = tmp_path / request.param, KINDS[request.param]
    if options is None:
        buffer = vecenv.Dataset.create(path, OBS, ACTION, info_keys="all")
    else:
        buffer = vecenv.ReplayBuffer(70, OBS, ACTION, info_keys="all", **options)
    with vecenv.DummyVectorEnv([Tagged] * 3) as envs:
        vecenv.Collector(envs, None, buffer, seed=0).collect(steps=99)
    if options is None:
        buffer.close()
    else:
        buffer.save(path)
    return str(path), len(buffer), [buffer.get(ids) for ids in buffer.episodes()]


def test_it_describes_the_episodes_and_decodes_no_frame(stored, capsys, monkeypatch):
    path, steps, episodes = stored
    monkeypatch.setattr(Exact, "decode", None)
    assert main(["show", path, "--json"]) == 0
    found, won = json.loads(capsys.readouterr().out), [bool(each.terminated[-1]) for each in episodes]
    assert (found["steps"], found["lengths"], found["successes"]) == (steps, list(map(len, episodes)), won)
    assert found["returns"] == [each.reward.sum() for each in episodes]
    assert main(["show", path]) == 0
    assert f"({sum(won)} of {len(won)})" in capsys.readouterr().out


def test_it_adds_up_a_checkpoints_shards(tmp_path, capsys):
    path = ROOT / "tests/data/sharded-v1/replay.ckpt"
    with np.load(path) as file:
        for name in (name for name in file if "shards/" in name):
            file[name].tofile(tmp_path / name[7:])
    shards = [vecenv.ReplayBuffer.load(each) for each in sorted(tmp_path.iterdir())]
    assert main(["show", str(path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["steps"] == sum(map(len, shards)) > 0 and len(shards) > 1
    assert found["lengths"] == [len(ids) for shard in shards for ids in shard.episodes()]


def filmed(path):
    with pytest.importorskip("av").open(path) as video:
        return np.array([frame.to_ndarray(format="rgb24") for frame in video.decode()], int)


def test_it_films_any_episode(stored, tmp_path):
    path, _, episodes = stored
    video = str(tmp_path / "new" / "one.mp4")
    assert main(["show", path, "--episode", "-2", "--video", video]) == 0
    tag = int(episodes[-2].obs["achieved_goal"][0, 0])
    expected = [picture(tag, time) for time in range(len(episodes[-2]) + 1)]
    assert np.abs(filmed(video)[:, :, :33] - expected).mean(axis=(1, 2, 3)).max() < 2


@pytest.mark.slow
def test_it_films_a_stacks_newest_frames_and_plots_rewards_of_any_shape(tmp_path):
    space, rewards = spaces.Box(0, 255, (2, 16, 16), np.uint8), spaces.Box(0, 1, (2,))
    buffer = vecenv.ReplayBuffer(9, space, spaces.Discrete(2), frame_stack=2, reward_space=rewards)
    stacks = np.broadcast_to(np.array([[0, 50], [50, 100], [100, 150]], np.uint8)[..., None, None], (3, *space.shape))
    buffer.extend(vecenv.Batch(stacks[:2], [0, 0], np.ones((2, 2)), stacks[1:], [False, True], [False] * 2))
    buffer.save(path := tmp_path / "stacked")
    assert main(["show", str(path), "--video", f"{path}.mp4", "--plot", f"{path}.png"]) == 0
    np.testing.assert_allclose(filmed(f"{path}.mp4").mean(axis=(1, 2, 3)), [50, 100, 150], atol=2)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing", "No such file"),
        (".", "no dataset"),
        ("data/dataset.json", "not a vecenv checkpoint"),
        ("data --episode 0", "Add --video"),
        ("data --video a.mp4 --episode 1", "no episode 1"),
        ("data --video a.mp4", "has no image"),
        ("empty --plot a.png", "no whole episode"),
        ("empty --video empty", "would replace"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    with vecenv.Dataset.create("data", spaces.Discrete(2), spaces.Discrete(2)) as data:
        data.add_episode([0, 1], [0])
    vecenv.ReplayBuffer(9, OBS, ACTION).save("empty")
    assert main(["show", *words.split()]) == 2
    assert message in capsys.readouterr().err
