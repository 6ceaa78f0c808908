import os
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.datasets.support import (
    ACTION,
    CAMERA,
    OBS,
    Tagged,
    demonstration,
    demonstrations,
    observation,
    picture,
    require_same,
    require_true,
)
from vecenv import Dataset, ReplayBuffer
from vecenv.buffers.dataset import frames


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A recorded dataset, and a buffer that has the same rows under the same ids."""
    path = tmp_path_factory.mktemp("data")

    def policy(obs):
        return vecenv.Decision(obs["achieved_goal"] / 1e6, extras={"logp": obs["achieved_goal"][:, 1]})

    with Dataset.create(path, OBS, ACTION, info_keys="all") as data, vecenv.make(Tagged, 3, backend="dummy") as envs:
        vecenv.Collector(envs, policy, data, seed=0).collect(steps=150)
    data, buffer = Dataset(path, seed=0), ReplayBuffer(200, OBS, ACTION, info_keys="all", seed=0)
    buffer.extend(data.get(data.ids()))
    return data, buffer


@pytest.mark.parametrize("n_step", [1, 4])
def test_transitions_are_a_buffers(pair, n_step):
    data, buffer = pair
    batch = data.sample(64, n_step=n_step, gamma=0.5)
    require_same(batch, buffer.get(batch.id, n_step=n_step, gamma=0.5))
    np.testing.assert_equal(data.episodes(), buffer.episodes())
    assert len(data.get([])) == 0


@pytest.mark.parametrize(
    "draw",
    [
        lambda source, **where: source.sample_sequences(1, 6, burn_in=2, **where),
        lambda source, **where: source.sample_sequences(1, 12, burn_in=7, cross_episodes=True, padding="edge", **where),
        lambda source, **where: source.sample_sequences(1, 3, burn_in=1, padding="none", **where),
        lambda source, **where: source.sample_timesteps(1, 11, **where),
    ],
)
def test_sequences_and_timesteps_are_a_buffers(pair, draw):
    data, buffer = pair
    for _ in range(20):
        batch = draw(data)
        require_same(batch, draw(buffer, sample_range=slice(batch.id[0], batch.id[0] + 1)))


def test_hindsight_takes_goals_from_later_in_the_same_episode(pair):
    hindsight = vecenv.Hindsight(lambda achieved, desired, info: desired[:, 1] - achieved[:, 1], ratio=1)
    batch = pair[0].sample(64, hindsight=hindsight)
    (tags, times), (goal_tags, goal_times) = batch.next_obs["achieved_goal"].T, batch.obs["desired_goal"].T
    assert (tags == goal_tags).all() and (batch.reward == goal_times - times).all()
    assert batch.reward.min() == 0 < batch.reward.max()


def test_a_view_reads_only_its_episodes_under_the_same_ids(pair):
    data = pair[0]
    good = data.filter(lambda episode: episode.final_info["is_success"])
    wanted = [ids for ids in data.episodes() if data.get(ids).terminated[-1]]
    np.testing.assert_equal(good.episodes(), wanted)
    assert good.ids().tolist() == np.concatenate(wanted).tolist() and len(good) == len(good.ids()) < len(data)
    assert set(good.sample(2000).id) == set(good.ids())
    assert set(good.sample_sequences(64, 20, burn_in=9, cross_episodes=True).step_id.flat) <= {-1, *good.ids()}
    assert all(episode.terminated[-1] for episode in good.sample_episodes(8))
    with pytest.raises(IndexError, match="leaves out"):
        good.get(data.ids())
    with pytest.raises(vecenv.NotEnoughData):
        data.filter(lambda episode: False).sample(1)


def test_windows_repeat_the_nearest_entry_and_decode_only_their_frames(tmp_path, monkeypatch):
    lengths, decoded, decode = [5, 1, 30], [], frames.Exact._bytes
    monkeypatch.setattr(frames.Exact, "_bytes", lambda self, blob: decoded.append(1) or decode(self, blob))
    windows = demonstrations(tmp_path, lengths).filter(lambda episode: episode.index > 0).windows(obs=2, action=4)
    assert len(windows) == 31 and not decoded
    steps = [(tag, time) for tag in (1, 2) for time in range(lengths[tag])]
    for window, (tag, time) in zip(windows, steps, strict=True):
        times, ahead = [max(time - 1, 0), time], np.arange(time, time + 4)
        assert window["obs"]["words"] == tuple(observation(tag, each)["words"] for each in times)
        np.testing.assert_array_equal(window["obs"]["camera"], [picture(tag, each) for each in times])
        assert window["action"].tolist() == [[tag, min(each, lengths[tag] - 1)] for each in ahead]
        assert window["obs_mask"].tolist() == [time > 0, True]
        assert window["action_mask"].tolist() == (ahead < lengths[tag]).tolist()
    assert len(decoded) <= 31 * 2 * 4  # two frames of two leaves, and their keys


def test_opening_reads_no_part_and_writes_nothing(tmp_path, monkeypatch):
    demonstrations(tmp_path, [3, 4])
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with monkeypatch.context() as patch:
        patch.setattr("vecenv.system.read_at", None)
        patch.setattr("zipfile.ZipFile", None)
        data = Dataset(tmp_path)
        assert len(data) == 7 and len(data.episodes()) == 2
    require_true(data.sample(8))
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with pytest.raises(RuntimeError, match="append=True"):
        data.add_episode(*demonstration(0, 1))


def test_a_pickle_holds_no_frames_and_goes_on_with_the_same_draws(tmp_path):
    data = demonstrations(tmp_path, [300])
    pickled = pickle.dumps(data)
    assert len(pickled) < 5000
    require_same(pickle.loads(pickled).sample(8), data.sample(8))


class Draws:
    def __init__(self, data):
        self.data, self.windows = data, data.windows(2, 3)

    def __len__(self):
        return 2

    def __getitem__(self, place):
        return self.data.sample(8).id, self.windows[place]


@pytest.mark.slow
@pytest.mark.parametrize("context", ["spawn", *["fork"] * hasattr(os, "fork")])
def test_loader_workers_share_the_files_and_draw_apart(tmp_path, context):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("av")
    with Dataset.create(tmp_path, CAMERA, ACTION, images="video") as data:
        data.add_episode([picture(0, time) for time in range(41)], np.zeros((40, 2)))
        data.sample(1)
        first, second = torch.utils.data.DataLoader(Draws(data), num_workers=2, multiprocessing_context=context)
    assert first[0].tolist() != second[0].tolist()
    np.testing.assert_array_equal(second[1]["obs"][0], data.get([0, 1]).obs)


@pytest.mark.parametrize("shape", [(32, 33, 3), (3, 32, 33), (2, 32, 33, 3)])
def test_video_is_near_and_all_else_is_exact(tmp_path, shape):
    pytest.importorskip("av")
    images = np.array([picture(0, time) for time in range(10)])
    images = {(3, 32, 33): np.moveaxis(images, -1, 1), (2, 32, 33, 3): np.stack([images, 255 - images], 1)}.get(
        shape, images
    )
    depth = np.random.default_rng(0).integers(256, size=(10, 40, 40), dtype=np.uint8)
    space = spaces.Tuple([spaces.Box(0, 255, shape, np.uint8), spaces.Box(0, 255, (40, 40), np.uint8)])
    with Dataset.create(tmp_path, space, ACTION, images="video") as data:
        for _ in range(2):
            data.add_episode((images, depth), np.zeros((9, 2)))
        batch, again = data.sample(40), data.get(data.ids())
    assert np.abs(batch.obs[0].astype(int) - images[batch.id % 9]).mean(axis=(1, 2, 3)).max() < 4
    np.testing.assert_array_equal(batch.obs[0], again.obs[0][batch.id])
    np.testing.assert_array_equal(batch.next_obs[1], depth[batch.id % 9 + 1])


@pytest.mark.parametrize(("noisy", "most"), [(False, 0.1), (True, 1.01)])
def test_a_fixed_scene_shrinks_and_noise_does_not_grow(tmp_path, noisy, most):
    images = np.random.default_rng(0).integers(256, size=(300 if noisy else 1, 64, 64, 3), dtype=np.uint8)
    images = np.broadcast_to(images, (300, 64, 64, 3)).copy()
    for time, image in enumerate(images):
        image[time % 60 : time % 60 + 4, :4] = 0
    with Dataset.create(tmp_path, spaces.Box(0, 255, (64, 64, 3), np.uint8), ACTION) as data:
        data.add_episode(images, np.zeros((299, 2)))
        np.testing.assert_array_equal(data.get(data.ids()).next_obs, images[1:])
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) < most * images.nbytes


def test_fields_decode_only_what_they_name(pair, monkeypatch):
    data, buffer = pair
    monkeypatch.setattr(frames.Exact, "decode", None)
    fields = ["reward", "obs/achieved_goal", "next_info/time", "extras"]
    require_same(data.get(data.ids(), fields=fields), buffer.get(data.ids(), fields=fields))


def test_a_mix_draws_from_a_dataset_beside_a_buffer(pair):
    batch = vecenv.Mix(list(pair), [0.25, 0.75]).sample(32)
    require_true(batch)
    assert np.bincount(batch.source).tolist() == [8, 24]
