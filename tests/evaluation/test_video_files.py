import numpy as np
import pytest
from gymnasium import spaces

from vecenv.data.video import VideoWriter, as_rgb, image_leaves, side_by_side

av = pytest.importorskip("av")
ORANGE = np.full((9, 11, 3), [250, 120, 10], np.uint8)


def test_a_video_is_what_browsers_play_and_has_every_frame_in_its_colours(tmp_path):
    path = tmp_path / "a: b%d.mp4"
    with VideoWriter(path, fps=12.5) as video:
        for step in range(20):
            video.write(np.full((33, 47, 3), [10 * step, 200, 30], np.uint8))
        assert not path.exists()
    assert list(tmp_path.iterdir()) == [path]
    data = path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")  # it plays while it downloads
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12.5)
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in file.decode(stream)])
    assert frames.shape == (20, 34, 48, 3)
    np.testing.assert_allclose(frames.mean((1, 2)), [[10 * step, 200, 30] for step in range(20)], atol=5)


def test_a_video_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="must be an image, got NoneType"), VideoWriter(tmp_path / "a.mp4") as video:
        video.write(ORANGE)
        video.write(None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "frame",
    [
        ORANGE / 255,
        np.moveaxis(ORANGE, 2, 0),
        np.dstack([ORANGE, ORANGE[..., :1]]),
        np.stack([0 * ORANGE, ORANGE]),
        np.moveaxis(np.dstack([0 * ORANGE, ORANGE]), 2, 0),
    ],
    ids=["floats", "channels first", "RGBA", "stack", "stacked channels"],
)
def test_every_form_of_an_image_is_the_same_frame(frame):
    np.testing.assert_array_equal(as_rgb(frame), ORANGE)


def test_gray_stacks_and_depth_stand_side_by_side():
    stack = np.arange(4, dtype=np.uint8)[:, None, None] * np.ones((4, 8, 8), np.uint8)
    joined = side_by_side([stack, np.array([[0, 2.5, 10, np.inf]])])
    assert joined.shape == (8, 12, 3) and joined[0, 7:, 0].tolist() == [3, 0, 64, 255, 0]


def test_images_are_found_or_named():
    cameras = spaces.Dict(depth=spaces.Box(0, 9, (8, 8)), rgb=spaces.Box(0, 255, (8, 8, 3), np.uint8))
    space = spaces.Dict(camera=cameras, joints=spaces.Box(0, 1, (3,)))
    assert image_leaves(space) == [1] and image_leaves(space, ["camera/rgb", "camera/depth"]) == [1, 0]
    with pytest.raises(ValueError, match="camera/rgb.*got 'joints'"):
        image_leaves(space, "joints")
