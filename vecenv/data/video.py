"""Frames into a video that a browser plays: H.264 in MP4, encoded as they come."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv import arguments
from vecenv.data.layout import Layout

# With no lookahead and one thread an encoder holds a few frames, so that many can be open at once.
_ENCODER = {"preset": "veryfast", "tune": "zerolatency", "crf": "20", "threads": "1"}
_BT601 = 6  # how FFmpeg converts RGB. Untagged, a browser would read a large video as BT.709
_SMALLEST_SIDE = 8  # of an array that counts as an image without being named


class VideoWriter:
    """The file gets its name at `close`. A `with` block that raises leaves none."""

    def __init__(self, path: str | os.PathLike[str], fps: float = 30, gop: int = 250) -> None:
        """At most `gop` frames lie between two key frames."""
        self._options = _ENCODER | {"g": str(gop)}
        self._av: Any = arguments.require("av", "video", "writing a video")
        self._rate = Fraction(arguments.number("fps", fps, 0.01, 10_000)).limit_denominator(1001)
        self._path = Path(path).absolute()
        self._partial = self._path.with_name(f".{self._path.name[:50]}.{secrets.token_hex(4)}.partial")
        self._file: Any = None
        self._stream: Any = None

    def write(self, frame: Any) -> None:
        """Add any frame that `as_rgb` takes. One of another size than the first is scaled."""
        rgb = as_rgb(frame)
        rgb = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")  # 4:2:0 needs even sides
        if self._file is None:
            self._file = self._av.open(str(self._partial), "w", "mp4", container_options={"movflags": "faststart"})
            self._stream = stream = self._file.add_stream("libx264", self._rate, self._options)
            stream.height, stream.width, stream.pix_fmt = rgb.shape[0], rgb.shape[1], "yuv420p"
            stream.codec_context.colorspace = _BT601
        self._file.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(rgb, format="rgb24")))

    def close(self) -> None:
        try:
            if self._file is not None:
                self._file.mux(self._stream.encode())
                self._file.close()
                os.replace(self._partial, self._path)
        finally:
            self.discard()

    def discard(self) -> None:
        file, self._file, self._stream = self._file, None, None
        if file is not None:
            with contextlib.suppress(self._av.FFmpegError):
                file.close()
            self._partial.unlink(missing_ok=True)

    def __enter__(self) -> VideoWriter:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()


def as_rgb(frame: Any) -> np.ndarray:
    """A gray, RGB or RGBA image, channels first or last, or the newest of a stack, as (height, width, 3) bytes.

    Other types than uint8 run from black at 0 to white at 1, or at the frame's own extremes where it passes those.
    """
    image = np.asarray(frame)
    if not 2 <= image.ndim <= 4 or image.dtype.kind not in "biuf" or not image.size:
        raise ValueError(f"a frame must be an image, got {type(frame).__name__} of shape {image.shape}")
    image = np.atleast_3d(image[-1] if image.ndim == 4 else image)
    if image.shape[2] not in (1, 3, 4) and image.shape[0] < image.shape[2]:
        image = np.moveaxis(image, 0, 2)
    elif image.shape[2] == 4:
        image = image[..., :3]
    image = image[..., -3:] if image.shape[2] % 3 == 0 else image[..., -1:].repeat(3, 2)
    if image.dtype == np.uint8:
        return image
    image = np.nan_to_num(image.astype(np.float64), posinf=0, neginf=0)
    low, high = min(image.min(), 0), max(image.max(), 1)
    return np.round(255 * (image - low) / (high - low)).astype(np.uint8)


def side_by_side(frames: Sequence[Any]) -> np.ndarray:
    images = [as_rgb(frame) for frame in frames]
    height = max(map(len, images))
    return np.hstack([np.pad(image, [(0, height - len(image)), (0, 0), (0, 0)]) for image in images])


def image_leaves(space: gym.Space[Any], keys: str | Sequence[str] | None = None) -> list[int]:
    """The places among `Layout(space).leaves` of the arrays with these names, or else of every image of bytes."""
    leaves = Layout(space).leaves
    arrays = {leaf.name: place for place, leaf in enumerate(leaves) if 2 <= len(leaf.shape) <= 4}
    if keys is None:
        large = [place for place in arrays.values() if sorted(leaves[place].shape)[-2] >= _SMALLEST_SIDE]
        return [place for place in large if leaves[place].dtype == np.uint8]
    names = [keys] if isinstance(keys, str) else list(keys)
    if not names or not set(names) <= set(arrays):
        raise ValueError(f"the keys of a video must be among the observation's images, {list(arrays)}, got {keys!r}")
    return [arrays[name] for name in names]
