import numpy as np
import pytest

import vecenv
from tests.evaluation.envs import Errand, act, act_in_chunks, length_of, shade

av = pytest.importorskip("av")
RENDERS = {"env_kwargs": {"render_mode": "rgb_array"}}


def frames_of(path):
    with av.open(str(path)) as file:
        assert file.streams.video[0].average_rate == 10
        return np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def assert_shows(frames, seed):
    """Every frame, from the reset's to the last."""
    expected = [shade(seed, step) for step in range(length_of(seed) + 1)]
    np.testing.assert_allclose(np.median(frames, (1, 2)), expected, atol=8)


@pytest.mark.parametrize("backend", ["dummy", "shmem"])
@pytest.mark.parametrize("actors", [False, True])
def test_each_video_shows_its_own_job_whole(tmp_path, backend, actors):
    if actors:
        with vecenv.Actors(Errand, 3, lambda actor: act_in_chunks, backend=backend, chunk=2, **RENDERS) as envs:
            report = vecenv.evaluate(envs, range(7), video=tmp_path)
    else:
        with vecenv.make(Errand, 3, backend=backend, autoreset_mode="SameStep", **RENDERS) as envs:
            report = vecenv.evaluate(envs, act_in_chunks, range(7), video=tmp_path, chunk=2)
    assert sorted(tmp_path.iterdir()) == report.videos
    for seed, path in enumerate(report.videos):
        frames = frames_of(path)
        assert frames.shape[1:] == (20, 48, 3)
        assert_shows(frames, seed)


@pytest.mark.parametrize(("which", "filmed"), [(2, [0, 1]), ("failed", [1, 3, 5]), (0, [])])
def test_only_the_chosen_episodes_are_filmed(tmp_path, which, filmed):
    with vecenv.make(Errand, 4, backend="dummy", **RENDERS) as envs:
        report = vecenv.evaluate(envs, act, range(6), video=tmp_path, video_episodes=which)
    assert [index for index, path in enumerate(report.videos) if path] == filmed
    assert sorted(tmp_path.iterdir()) == list(filter(None, report.videos))


def test_images_of_the_observation_are_filmed_before_the_policy_can_change_them(tmp_path):
    def scribbling(obs):
        obs["left"][:] = 0
        return act(obs)

    with vecenv.make(Errand, 2, backend="dummy") as envs:
        both = frames_of(vecenv.evaluate(envs, scribbling, range(3), video=tmp_path).videos[2])
        right = frames_of(vecenv.evaluate(envs, act, [4], video=tmp_path, video_keys="right").videos[0])
    assert_shows(both[:, :, :16], 2)
    assert_shows(255 - both[:, :, 16:], 2)
    assert_shows(255 - right, 4)


@pytest.mark.filterwarnings("ignore:.*(restart|rebuil)")
@pytest.mark.slow
def test_a_job_that_is_played_again_is_filmed_again(tmp_path):
    kwargs = {"render_mode": "rgb_array", "crash_once": str(tmp_path / "crashed")}
    with vecenv.make(Errand, 2, num_workers=1, max_restarts=1, env_kwargs=kwargs) as envs:
        report = vecenv.evaluate(envs, act, range(4), video=tmp_path / "videos")
    assert (tmp_path / "crashed").exists() and sorted((tmp_path / "videos").iterdir()) == report.videos
    for seed, path in enumerate(report.videos):
        assert_shows(frames_of(path), seed)


def test_an_interrupt_leaves_only_the_videos_of_finished_episodes(tmp_path):
    def interrupted(obs):
        if obs["step"].max() == 3:
            raise KeyboardInterrupt
        return act(obs)

    with vecenv.make(Errand, 2, backend="dummy") as envs, pytest.raises(KeyboardInterrupt) as raised:
        vecenv.evaluate(envs, interrupted, range(4), video=tmp_path)
    assert list(tmp_path.iterdir()) == raised.value.report.videos == [tmp_path / "episode-000000.mp4"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"video": "videos"}, "render_mode is None.*env_kwargs"),
        ({"video": "one.mp4"}, "must be a folder"),
        ({"video": True}, "must be a folder"),
        ({"video": "videos", "video_episodes": "lost"}, "'all', 'failed' or a number, got 'lost'"),
        ({"video": "videos", "video_fps": 0}, "video_fps"),
        ({"video_episodes": 3}, "need a folder"),
    ],
)
def test_what_cannot_be_filmed_is_refused_at_once(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with vecenv.make("CartPole-v1", 1, backend="dummy") as envs, pytest.raises(ValueError, match=message):
        vecenv.evaluate(envs, None, [0], **options)
    assert not list(tmp_path.iterdir())
