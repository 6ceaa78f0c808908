"""LeRobot's files into a dataset."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow.parquet as pq
from gymnasium import spaces

from vecenv.buffers.dataset import Dataset
from vecenv.buffers.dataset.dataset import imported
from vecenv.buffers.dataset.episodes import Stream
from vecenv.data import codec
from vecenv.data.layout import Layout
from vecenv.integrations.lerobot import features
from vecenv.integrations.lerobot.features import Feature


def from_dataset(root: str | os.PathLike[str], path: str | os.PathLike[str], **options: Any) -> Dataset:
    """The episodes of the LeRobot folder `root`, one at a time, in a new `Dataset` at `path`, which gets `options`.

    Observations are a Dict of the features named "observation.KEY", and other features are extras. A folder that
    `to_dataset` wrote comes back with its own spaces, last observations and records.

    Notes:
    - An episode is terminated where "next.done" or "next.success" says so, and else truncated. Depth videos are
      refused.
    """
    source = _Source(Path(root))
    options |= {"observation_space": source.observations.space, "action_space": source.actions.space}
    return imported(path, source.episodes(), **{"reward_space": source.reward_space} | options)


class _Source:
    def __init__(self, root: Path) -> None:
        if not (root / features.INFO).is_file():
            raise FileNotFoundError(f"root={str(root)!r} has no {features.INFO}, so it is no LeRobot dataset")
        self._root, self._info = root, json.loads((root / features.INFO).read_bytes())
        found = self._info.get("codebase_version"), self._info.get("storage_format") or "parquet"
        if found[0] != features.VERSION or found[1] not in ("parquet", "lerobot"):
            raise ValueError(f"{root} has format {found}. Convert it to {features.VERSION} with LeRobot's own script")
        self._features = {name: _feature(name, one) for name, one in self._info["features"].items()}
        self._own: dict[int, list[int]] = {}  # the rows of our own table, by their fingerprints
        if (root / features.OWN_HEADER).exists():
            self._read_own()
        else:
            self._derive_spaces()

    def _derive_spaces(self) -> None:
        self._obs = [one for name, one in self._features.items() if name.startswith("observation.")]
        self._actions = [one for name, one in self._features.items() if name.partition(".")[0] == "action"]
        if not self._obs or not self._actions:
            raise ValueError(f"{self._root} needs features named observation.* and action, but has {[*self._features]}")
        self.observations = Layout(spaces.Dict([(one.name.partition(".")[2], _space(one)) for one in self._obs]))
        actions = [(one.name.partition(".")[2], _space(one)) for one in self._actions]
        self.actions = Layout(actions[0][1] if len(actions) == 1 else spaces.Dict(actions))
        reward = self._features.get("next.reward")
        shape = reward.shape if reward and reward.shape != (1,) else ()
        self.reward_space = spaces.Box(-np.inf, np.inf, shape)

    def _read_own(self) -> None:
        own = codec.decode(json.loads((self._root / features.OWN_HEADER).read_bytes()), allow_pickle=False)
        if own["version"] != 1:
            raise ValueError(f"{self._root / features.OWN_HEADER} is of a newer vecenv. Upgrade to read it")
        if not self._features.keys() >= {*own["observations"], *own["actions"]}:  # some were removed since
            return self._derive_spaces()
        self.observations, self.actions, self.reward_space = *map(Layout, own["spaces"][:2]), own["spaces"][2]
        self._obs, self._actions = (
            [self._features[name]._replace(shape=leaf.shape) for name, leaf in zip(names, layout.leaves, strict=True)]
            for names, layout in ((own["observations"], self.observations), (own["actions"], self.actions))
        )
        marks = pq.read_table(self._root / features.OWN_EPISODES, columns=["fingerprint"])["fingerprint"].to_pylist()
        self._in_order = len(marks) == self._info["total_episodes"]
        for row, mark in enumerate(marks):
            self._own.setdefault(mark, []).append(row)

    def episodes(self) -> Iterator[dict[str, Any]]:
        """The arguments of `add_episode` for each."""
        for file in sorted((self._root / features.EPISODES).glob("*/*.parquet")):
            names = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
            for row in pq.read_table(file, columns=names).to_pylist():
                yield self._episode(row)

    def _episode(self, row: dict[str, Any]) -> dict[str, Any]:
        file, length = self._path("data", row, "data"), row["length"]
        table = pq.read_table(file, filters=[("episode_index", "=", row["episode_index"])]).sort_by("frame_index")
        if len(table) != length:
            raise ValueError(f"{file} has {len(table)} of the {length} frames of episode {row['episode_index']}")

        def rows(one: Feature) -> Iterator[np.ndarray]:
            if one.dtype == "video":
                return self._frames(one, row)
            step = 1 if one.visual else length
            return (each for t in range(0, length, step) for each in one.from_arrow(table[one.name][t : t + step]))

        actions, last = {one.name: one.from_arrow(table[one.name]) for one in self._actions}, None
        taken = {*features.INDICES, *actions, *(one.name for one in self._obs)}
        extras = {name: np.array([*rows(one)]) for name, one in self._features.items() if name not in taken}
        reward, done, truncated, success = (extras.pop(name, None) for name in features.OUTCOMES)
        ended = any(flags is not None and flags[-1].all() for flags in (done, success))
        told: dict[str, Any] = {"terminated": ended and not (truncated is not None and truncated[-1].all())}
        told |= {"final_info": {} if success is None else {"is_success": bool(success.any())}}
        told |= {"options": {"task": row["tasks"][0] if len(row["tasks"]) == 1 else row["tasks"]}}
        if (own := self._own_row(row["episode_index"], features.fingerprint(actions))) is not None:
            told = codec.decode(json.loads(own["record"][0].as_py()), allow_pickle=False)
            if own["known"][0].as_py():
                last = [one.from_arrow(own[f"last.{one.name}"])[0] for one in self._obs]
        leaves = [_ending_with(rows(one), last and last[i]) for i, one in enumerate(self._obs)]

        def take(low: int, high: int) -> list[np.ndarray]:
            pairs = zip(leaves, self.observations.leaves, strict=True)
            return [np.array([*itertools.islice(each, high - low)], leaf.dtype) for each, leaf in pairs]

        return told | {
            "obs": Stream(length + bool(last), take),
            "action": self.actions.batch([*actions.values()]),
            "reward": None if reward is None else reward.reshape(length, *self.reward_space.shape),
            "extras": extras or None,
        }

    def _own_row(self, number: int, fingerprint: int) -> Any:
        """None where episodes were deleted or added, and it cannot be told which of ours this is."""
        rows = self._own.get(fingerprint, [])
        if not (len(rows) == 1 or (number in rows and self._in_order)):
            return None
        with pq.ParquetFile(self._root / features.OWN_EPISODES) as file:
            return file.read_row_group(rows[0] if len(rows) == 1 else number)

    def _frames(self, feature: Feature, row: dict[str, Any]) -> Iterator[np.ndarray]:
        prefix, half = f"videos/{feature.name}", 0.5 / self._info["fps"]
        path, start = self._path("video", row, prefix, video_key=feature.name), row[f"{prefix}/from_timestamp"]
        count = 0
        with av.open(str(path), "r", "mp4") as file:
            file.seek(int(max(start - half, 0) * av.time_base))
            for frame in file.decode(video=0):
                if abs(frame.time - start - 2 * half * count) < half:
                    yield feature.restored(frame.to_ndarray(format="rgb24")[None])[0]
                    if (count := count + 1) == row["length"]:
                        return
        raise ValueError(f"{path} has {count} of the {row['length']} frames of episode {row['episode_index']}")

    def _path(self, kind: str, row: dict[str, Any], prefix: str, **more: str) -> Path:
        indices = {key: row[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
        name = Path(self._info[f"{kind}_path"].format(**indices, **more))
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"{self._root / features.INFO} names {name}, which lies outside the dataset")
        return self._root / name


def _ending_with(rows: Iterator[np.ndarray], last: Any) -> Iterator[np.ndarray]:
    """Where `last` is None, the one before it is repeated."""
    for row in rows:
        yield row
    yield row if last is None else last


def _feature(name: str, described: dict[str, Any]) -> Feature:
    feature = Feature(name, described["dtype"], tuple(described["shape"]))
    if feature.visual:
        if len(shape := feature.shape) == 3 and 3 in (shape[0], shape[2]):
            return feature._replace(shape=feature.stored_shape)
    elif feature.dtype == "string":
        return feature._replace(shape=())
    elif feature.dtype in np.sctypeDict:
        return feature
    raise ValueError(
        f"the feature {name!r} is {feature.dtype} of shape {feature.shape}, and only numbers, text and RGB images can "
        "be read. Remove it with LeRobot's dataset tools"
    )


def _space(feature: Feature) -> spaces.Space[Any]:
    if feature.dtype == "string":
        return spaces.Text(2**16, min_length=0)
    dtype = np.dtype(np.uint8 if feature.visual else feature.dtype)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, feature.shape, dtype.type)
    return (
        spaces.Box(0, 1, feature.shape, np.bool_)
        if dtype.kind == "b"
        else spaces.Box(-np.inf, np.inf, feature.shape, dtype.type)
    )
