"""A checkpoint's episodes, read from its small arrays with no buffer built and no frame loaded."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv.buffers.checkpoint import state
from vecenv.buffers.checkpoint.containers import Source, read_whole
from vecenv.buffers.columns.memory import spans
from vecenv.buffers.config import Config
from vecenv.buffers.store.lineage import climb
from vecenv.buffers.store.rows import MID_EPISODE
from vecenv.buffers.store.storage import unpacked
from vecenv.data import codec
from vecenv.data.episodes import Episode


class Preview:
    """Its episodes' `ids` count from the oldest row in the file."""

    def __init__(self, source: Source, allow_pickle: bool) -> None:
        self._source, self._allow_pickle = source, allow_pickle
        if source.header.get("format") != state.FORMAT and "run" in source.header:
            raise state.Refused("holds a run with no sole replay buffer. Load it, and save one buffer")
        self.config = Config(**state.arguments(state.header_options(source.header, state.FORMAT, allow_pickle)))
        self._contents = source.header["contents"]
        self.steps = int(self._contents["end"] - self._contents["oldest"])

    def records(self, info_keys: tuple[str, ...]) -> Iterator[Episode]:
        """Of the whole episodes, oldest first. Each `final_info` has only these keys."""
        first, terminated, truncated = (
            self._column(f"rows/{name}", bool) for name in ("first", "terminated", "truncated")
        )
        previous, env_ids = (self._column(f"rows/{name}", np.int64) for name in ("previous", "env_id"))
        rewards, places = self._column("rows/reward", np.float32, self.config.reward_shape), np.arange(self.steps)
        parents = previous - self._contents["oldest"]
        if (parents >= places).any():
            raise ValueError("its rows' links are not valid")
        tops, _ = climb(np.where(first | (parents < 0), places, parents))
        order = tops.argsort(kind="stable")
        segments = np.split(order, np.diff(tops[order]).nonzero()[0] + 1) if self.steps else []
        began, ended = first & (previous != MID_EPISODE), terminated | truncated
        episodes = [ids for ids in segments if began[ids[0]] and ended[ids[-1]]]
        infos = self._next_infos(info_keys, [int(ids[-1]) for ids in episodes])
        for index, (ids, info) in enumerate(zip(episodes, infos, strict=True)):
            total, ending = rewards[ids].sum(axis=0, dtype=np.float64), bool(terminated[ids[-1]])
            yield Episode(index, None, None, int(env_ids[ids[0]]), len(ids), total, ending, info, ids)

    def frames(self, place: int, ids: np.ndarray) -> list[np.ndarray]:
        """One leaf of an episode's observations. Of a stack, only the newest frame."""
        number, group = next(pair for pair in enumerate(self.config.groups) if place in pair[1].places)
        obs, next_obs = (self._column(f"pools/{number}/{side}", np.int64, group.stack) for side in ("obs", "next_obs"))
        wanted = np.concatenate([obs[ids[:1]], next_obs[ids]]).reshape(len(ids) + 1, -1)[:, -1].tolist()
        leaf, pool = self.config.observations.leaves[place], self._contents["pools"][number]
        name, shape = f"frames/{place}", group.frame_shape(leaf)
        if not pool["lz4"][group.places.index(place)]:
            return self._picked(name, (pool["frames"], *shape), leaf.dtype, wanted)
        size = math.prod(shape) * leaf.dtype.itemsize
        blobs = self._blobs(name, pool["frames"], wanted)
        return [np.frombuffer(unpacked(blob, size), leaf.dtype).reshape(shape) for blob in blobs]

    def _next_infos(self, keys: tuple[str, ...], rows: list[int]) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{} for _ in rows]
        for number, column in enumerate(self._contents["next_info"]):
            if len(path := column["path"]) > 1 or path[0] not in keys or column["dict"]:
                continue
            mask, name = self._column(f"next_info/{number}/mask", bool), f"next_info/{number}/values"
            places = mask.cumsum() - 1 if self.config.stride > 1 else np.arange(self.steps)
            count, wanted = int(places[-1]) + 1 if rows else 0, places[rows][mask[rows]].tolist()
            if not wanted:
                continue
            if column["dtype"] == "|O":
                values = [
                    codec.decode(json.loads(blob), self._allow_pickle) for blob in self._blobs(name, count, wanted)
                ]
            else:
                values = self._picked(name, (count, *column["shape"]), codec.plain_dtype(column["dtype"]), wanted)
            for info, value in zip(itertools.compress(infos, mask[rows]), values, strict=True):
                info[path[0]] = value
        return infos

    def _column(self, name: str, dtype: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
        return read_whole(self._source, name, (self.steps, *shape), dtype)

    def _picked(self, name: str, shape: tuple[int, ...], dtype: Any, wanted: list[int]) -> list[Any]:
        found, rows = {}, np.unique(wanted)
        for low, piece in self._source.read(name, shape, dtype):
            found.update({row: piece[row - low].copy() for row in rows[(rows >= low) & (rows < low + len(piece))]})
        return [found[row] for row in wanted]

    def _blobs(self, name: str, count: int, wanted: list[int]) -> list[bytes]:
        offsets = np.append(0, read_whole(self._source, f"{name}/lengths", (count,), np.int64).cumsum()).tolist()
        starts = {offsets[row] for row in wanted}
        cuts = {*starts, *(offsets[row + 1] for row in wanted), offsets[-1]}
        cuts |= {offsets[low] for low, _ in spans(0, count, offsets[-1] // count)}  # so that no piece is large
        pieces = self._source.read(f"{name}/bytes", (offsets[-1],), np.uint8, itertools.pairwise(sorted(cuts)))
        found = {low: piece.tobytes() for low, piece in pieces if low in starts}
        return [found[offsets[row]] for row in wanted]
