"""A leaf of a space as one of LeRobot's features, and its column in a parquet file."""

from __future__ import annotations

import io
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow as pa
from gymnasium import spaces

from vecenv.data.layout import Leaf, object_array

VERSION = "v3.0"
INFO, TASKS, EPISODES = "meta/info.json", "meta/tasks.parquet", "meta/episodes"
# What the format has no place for: the spaces, and each episode's last observation and record. LeRobot ignores these.
OWN_HEADER, OWN_EPISODES = "meta/vecenv.json", "meta/vecenv_episodes.parquet"
INDICES = ("timestamp", "frame_index", "episode_index", "index", "task_index")
OUTCOMES = ("next.reward", "next.done", "next.truncated", "next.success")


class Feature(NamedTuple):
    name: str
    dtype: str  # NumPy's name, "string", "image" (PNG in the parquet file) or "video"
    shape: tuple[int, ...]  # the leaf's

    @classmethod
    def of(cls, name: str, leaf: Leaf, images: str) -> Feature:
        if isinstance(leaf.space, spaces.Text):
            return cls(name, "string", ())
        if not leaf.fixed or len(leaf.shape) > 5:
            raise ValueError(f"LeRobot holds text and arrays of up to 5 axes, so {name} cannot be a {leaf.space}")
        if not is_image(leaf):
            return cls(name, leaf.dtype.name, leaf.shape)
        height, width, _ = cls(name, "image", leaf.shape).stored_shape
        encodable = not (height % 2 or width % 2) and min(height, width) >= 32
        return cls(name, "video" if images == "video" and encodable else "image", leaf.shape)

    @property
    def visual(self) -> bool:
        return self.dtype in ("image", "video")

    @property
    def channels_first(self) -> bool:
        return self.visual and self.shape[2] != 3

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[1:], 3) if self.channels_first else self.shape or (1,)

    def described(self) -> dict[str, Any]:
        names = ["height", "width", "channels"] if self.visual else None
        return {"dtype": self.dtype, "shape": self.stored_shape, "names": names}

    def stored(self, column: np.ndarray) -> np.ndarray:
        """Rows of the leaf, in the stored shape."""
        return np.moveaxis(column, 1, 3) if self.channels_first else column.reshape(len(column), *self.stored_shape)

    def restored(self, rows: np.ndarray) -> np.ndarray:
        return np.moveaxis(rows, 3, 1) if self.channels_first else rows.reshape(len(rows), *self.shape)

    def to_arrow(self, rows: np.ndarray) -> Any:
        """Of `stored` rows. Those of a video become images, as a last observation does."""
        if self.visual:
            kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
            return pa.array([{"bytes": _png(frame)} for frame in rows], kind)
        array = pa.array(rows.ravel(), pa.string() if self.dtype == "string" else None)
        if rows.ndim == 2:
            return array if rows.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(array, rows.shape[1])
        for size in reversed(rows.shape[1:]):
            array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
        return array

    def from_arrow(self, column: Any) -> np.ndarray:
        """Rows of the leaf."""
        if self.visual:
            return self.restored(np.stack([_pixels(one["bytes"]) for one in column.to_pylist()]))
        if self.dtype == "string":
            return object_array(column.to_pylist())
        array = column.combine_chunks()
        array = getattr(array, "storage", array)  # an extension type, once Hugging Face's `datasets` is imported
        while hasattr(array, "flatten"):
            array = array.flatten()
        return np.asarray(array).astype(self.dtype, copy=False).reshape(len(column), *self.shape)


def is_image(leaf: Leaf) -> bool:
    shape = leaf.shape
    return leaf.dtype == np.uint8 and len(shape) == 3 and 3 in (shape[0], shape[2]) and sorted(shape)[1] >= 8


def fingerprint(columns: Mapping[str, np.ndarray]) -> int:
    """Of an episode's actions, by which it is known again after LeRobot's tools have deleted or merged episodes."""
    return zlib.crc32(repr([columns[name].tolist() for name in sorted(columns)]).encode())


def _png(frame: np.ndarray) -> bytes:
    encoder: Any = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt = frame.shape[0], frame.shape[1], "rgb24"
    packets = encoder.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24"))
    return b"".join(map(bytes, [*packets, *encoder.encode()]))


def _pixels(image: bytes) -> np.ndarray:
    with av.open(io.BytesIO(image), "r", "image2pipe") as file:
        return next(file.decode(video=0)).to_ndarray(format="rgb24")
