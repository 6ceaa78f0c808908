"""Large arrays as blobs. Each stands alone, or needs just one other of its episode: the key, `back` entries ago."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction

import numpy as np
import zstandard

from vecenv.arguments import require
from vecenv.data.layout import Leaf

_SMALLEST_FRAME = 1024  # bytes; a smaller array lies in its entry's row
_SMALLEST_SIDE = 32  # pixels; a smaller grid of bytes is seldom a picture
_FURTHEST_KEY = 255
_COMPARE_EVERY = 8  # frames, between two tries of both ways to use a key
_BY_DICTIONARY = b"\0"  # begins such a blob, as no Zstandard frame does
_X264 = {
    "crf": "30",
    "preset": "veryfast",
    "tune": "zerolatency",
    "forced-idr": "1",
    "x264-params": "scenecut=0:keyint=infinite",
}

Encode = Callable[[np.ndarray, int], tuple[bytes, int]]  # (one env's frame, its time in the episode) -> (blob, back)


def codec_of(leaf: Leaf, images: str) -> str:
    """How a new dataset stores this leaf."""
    if not leaf.fixed:
        return "json"
    if images == "video" and leaf.dtype == np.uint8 and _colour_axis(leaf.shape) is not None:
        return "h264"
    return "zstd" if leaf.nbytes >= _SMALLEST_FRAME else "row"


def _colour_axis(shape: tuple[int, ...]) -> int | None:
    """Of an RGB image or a stack of them."""
    for axis, sides in ((-1, shape[-3:-1]), (-3, shape[-2:])):
        if len(shape) >= 3 and shape[axis] == 3 and min(sides) >= _SMALLEST_SIDE:
            return axis
    return None


class Exact:
    """Zstandard of the frame: alone, minus the key, or with the key as its dictionary. Noise stays as it is.

    A difference suits a sensor's small changes everywhere. Where something moves, it pays for both of its places.
    """

    def __init__(self, leaf: Leaf) -> None:
        self._leaf, self._size = leaf, leaf.nbytes
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._decompress = zstandard.ZstdDecompressor().decompress

    def encoder(self) -> Encode:
        return _ExactEncoder(self._compressor).encode

    def decode(self, key: bytes, blobs: Iterable[bytes | None]) -> Iterator[np.ndarray]:
        """The frames of some blobs that share a key. None stands for the key itself."""
        base = self._bytes(key)
        for blob in blobs:
            if blob is None:
                frame = base
            elif blob[:1] == _BY_DICTIONARY:
                frame = self._inflate(blob[1:], zstandard.ZstdDecompressor(_dictionary(base)).decompress)
            else:
                frame = base + self._bytes(blob)
            yield frame.view(self._leaf.dtype).reshape(self._leaf.shape)

    def _bytes(self, blob: bytes) -> np.ndarray:
        return np.frombuffer(blob, np.uint8) if len(blob) == self._size else self._inflate(blob, self._decompress)

    def _inflate(self, blob: bytes, decompress: Callable[[bytes], bytes]) -> np.ndarray:
        if zstandard.frame_content_size(blob) != self._size:
            raise ValueError(f"a frame of {self._leaf.name!r} does not declare its {self._size} bytes")
        return np.frombuffer(decompress(blob), np.uint8)


class _ExactEncoder:
    """One env's key, and the way to use it that did better at the last try."""

    def __init__(self, compressor: zstandard.ZstdCompressor) -> None:
        self._compressor = compressor
        self._key, self._key_time = np.empty(0, np.uint8), 0
        self._spent = 0  # bytes, on the key and the frames that use it
        self._keyed: zstandard.ZstdCompressor | None = None  # with the key as its dictionary
        self._dictionary_won = False

    def encode(self, frame: np.ndarray, time: int) -> tuple[bytes, int]:
        raw, back = frame.reshape(-1).view(np.uint8), time - self._key_time
        if time and back <= _FURTHEST_KEY:
            blob = self._with_key(raw, compare=time % _COMPARE_EVERY == 1)
            if len(blob) * back < self._spent:  # a key serves for as long as it lowers the mean size
                self._spent += len(blob)
                return blob, back
        if len(blob := self._compress(raw)) >= len(raw):
            blob = raw.tobytes()
        self._key, self._key_time, self._spent, self._keyed = raw.copy(), time, len(blob), None
        return blob, 0

    def _with_key(self, raw: np.ndarray, compare: bool) -> bytes:
        if not compare:
            return self._by_dictionary(raw) if self._dictionary_won else self._compress(raw - self._key)
        by_difference, by_dictionary = self._compress(raw - self._key), self._by_dictionary(raw)
        self._dictionary_won = len(by_dictionary) < len(by_difference)
        return by_dictionary if self._dictionary_won else by_difference

    def _by_dictionary(self, raw: np.ndarray) -> bytes:
        self._keyed = self._keyed or zstandard.ZstdCompressor(level=3, dict_data=_dictionary(self._key))
        return _BY_DICTIONARY + self._keyed.compress(raw.data)

    def _compress(self, raw: np.ndarray) -> bytes:
        """A copy, since what Zstandard returns keeps the memory of a whole frame, however short it is."""
        return memoryview(self._compressor.compress(raw.data)).tobytes()


def _dictionary(key: np.ndarray) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(key.tobytes(), zstandard.DICT_TYPE_RAWCONTENT)


class Video:
    """H.264 in pairs of a key frame and one predicted from it. A stack of images is one tall picture."""

    def __init__(self, leaf: Leaf) -> None:
        self._av = require("av", "video", 'a dataset with images="video"')
        self._axis = _colour_axis(leaf.shape) or -1
        self._shape = np.moveaxis(np.empty(leaf.shape, np.uint8), self._axis, -1).shape
        self._height, self._width = int(np.prod(self._shape[:-2])), self._shape[-2]
        self._decoder = self._av.CodecContext.create("h264", "r")
        self._decoder.thread_count = 1  # more would hold frames back, and would not survive a fork
        reformat = self._av.video.reformatter.VideoReformatter().reformat
        threaded = "threads" in (reformat.__doc__ or "")  # as newer releases are
        self._reformat = functools.partial(reformat, threads=1) if threaded else reformat

    def encoder(self) -> Encode:
        padding = ((0, self._height % 2), (0, self._width % 2), (0, 0))  # colour is kept for 2 x 2 pixels
        codec, kinds = self._av.CodecContext.create("libx264", "w"), self._av.video.frame.PictureType
        codec.height, codec.width = self._height + padding[0][1], self._width + padding[1][1]
        codec.pix_fmt, codec.time_base, codec.framerate = "yuv420p", Fraction(1, 30), Fraction(30)
        codec.thread_count, codec.options, count = 1, dict(_X264), 0

        def encode(frame: np.ndarray, time: int) -> tuple[bytes, int]:
            nonlocal count
            pixels = np.moveaxis(frame, self._axis, -1).reshape(self._height, self._width, 3)
            picture = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(np.pad(pixels, padding, "edge")), "rgb24")
            picture = self._reformat(picture, format="yuv420p")
            picture.pts, picture.pict_type, count = count, kinds.P if time % 2 else kinds.I, count + 1
            (packet,) = codec.encode(picture)
            return bytes(packet), int(not packet.is_keyframe)

        return encode

    def decode(self, key: bytes, blobs: Iterable[bytes | None]) -> Iterator[np.ndarray]:
        (base,) = self._decoder.decode(self._av.Packet(key))
        for blob in blobs:
            (picture,) = [base] if blob is None else self._decoder.decode(self._av.Packet(blob))
            pixels = self._reformat(picture, format="rgb24").to_ndarray()[: self._height, : self._width]
            yield np.moveaxis(pixels.reshape(self._shape), -1, self._axis)


CODECS: dict[str, type[Exact] | type[Video]] = {"zstd": Exact, "h264": Video}
