"""A dataset into LeRobot's files."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vecenv import arguments
from vecenv.buffers.columns.memory import spans
from vecenv.buffers.dataset import Dataset
from vecenv.data import codec, infos
from vecenv.data.episodes import Episode
from vecenv.data.layout import Layout, Leaf
from vecenv.data.video import VideoWriter
from vecenv.integrations.lerobot import features
from vecenv.integrations.lerobot.features import Feature

_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_CHUNK, _DATA_MB, _VIDEO_MB = 1000, 100, 200  # files in a folder, and about the size of each
_SHRINK = 50  # what a video is taken to be smaller than its frames, since its size is known only at the end
_SAMPLE = 20_000  # rows that quantiles are taken of, at the least


def to_dataset(
    data: Dataset,
    root: str | os.PathLike[str],
    fps: int = 20,
    keys: Mapping[str, str] | None = None,
    *,
    images: str | None = None,
    task: str = "",
) -> None:
    """Write the whole episodes to the new folder `root`, one at a time.

    `keys` gives features other names than the default ones, as in `{"pixels/top": "observation.images.front"}`.
    `images` is "exact" (PNG) or "video" (lossy), by default as in `data`. An episode's task is `options["task"]`, or
    else `task`.

    Notes:
    - Infos and extras are left out, with a warning. The spaces, records and last observations go in "meta/vecenv.json"
      and "meta/vecenv_episodes.parquet", which LeRobot ignores.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"data must be a vecenv.Dataset, got {data!r}")
    if (images := data.images if images is None else images) not in ("exact", "video"):
        raise ValueError(f"images must be 'exact' or 'video' (lossy), got {images!r}")
    if not len(data.episodes()):
        raise ValueError(f"{data!r} has no whole episode, so nothing was written")
    export = _Export(data, Path(root), arguments.integer("fps", fps), dict(keys or {}), images)
    if export.root.exists():
        raise FileExistsError(f"root={os.fspath(root)!r} exists already. Name a new folder")
    try:
        with export.files:
            for episode in data.records():
                export.add(episode, str((episode.options or {}).get("task", task)))
        export.finish()
    except BaseException:
        shutil.rmtree(export.root, ignore_errors=True)
        raise
    if export.left_out:
        warnings.warn(
            f"LeRobot's format has no place for these, so they were left out: {export.left_out}", stacklevel=2
        )


def _default_name(what: str, leaf: Leaf) -> str:
    path, image = ".".join(map(str, leaf.path)), what == "observation" and features.is_image(leaf)
    if not path:
        return "action" if what == "action" else "observation.image" if image else "observation.state"
    return f"{what}.images.{path}" if image and not path.startswith("image") else f"{what}.{path}"


class _Export:
    def __init__(self, data: Dataset, root: Path, fps: int, keys: dict[str, str], images: str) -> None:
        self._data, self.root, self._fps = data, root, fps
        self._layouts = Layout(data.observation_space), Layout(data.action_space)
        self._obs = [
            Feature.of(keys.get(leaf.name) or _default_name("observation", leaf), leaf, images)
            for leaf in self._layouts[0].leaves
        ]
        self._actions = [Feature.of(_default_name("action", leaf), leaf, "exact") for leaf in self._layouts[1].leaves]
        if unknown := keys.keys() - (known := {leaf.name for leaf in self._layouts[0].leaves}):
            raise ValueError(f"keys names {sorted(unknown)}, but the observations have {sorted(known)}")
        kinds = zip(
            features.OUTCOMES + features.INDICES, ["float32", *["bool"] * 3, "float32", *["int64"] * 4], strict=True
        )
        shapes = {"next.reward": data.reward_space.shape}
        self._features = [
            *self._obs,
            *self._actions,
            *(Feature(name, kind, shapes.get(name, ())) for name, kind in kinds),
        ]
        names = [feature.name for feature in self._features]
        if bad := [name for name in names if "/" in name or "\\" in name or names.count(name) > 1]:
            raise ValueError(
                f"each feature needs a name of its own with no slash, unlike {bad[0]!r}. Give one in keys="
            )
        self.files = contextlib.ExitStack()
        self.left_out: set[str] = set()
        self._tasks: dict[str, int] = {}
        self._episodes: list[dict[str, Any]] = []
        self._own: Any = None  # the writer of what the format has no place for
        self._total = {feature.name: _Summary() for feature in self._features if feature.dtype != "string"}
        self._frames = self._file_frames = 0
        self._number, self._videos = -1, dict[str, VideoWriter]()
        self._table: Any = None
        self._current = self.files.enter_context(contextlib.ExitStack())  # the files of this number

    def add(self, episode: Episode, task: str) -> None:
        ids, number, start = np.asarray(episode.ids), len(self._episodes), self._frames
        if self._is_full():
            self._next_files()
        summaries, pieces, actions = {name: _Summary() for name in self._total}, [], []
        success = bool(episode.final_info.get("is_success", episode.final_info.get("success", False)))
        for low, high in spans(0, len(ids), self._layouts[0].nbytes + 64):
            batch, t, count = self._data.get(ids[low:high]), np.arange(low, high, dtype=np.int64), high - low
            for name in ("info", "next_info", "extras"):
                kept = (key for key, *_ in infos.columns(getattr(batch, name) or {}) if key != "obs_unknown")
                self.left_out.update(f"{name.removeprefix('next_')}[{key!r}]" for key in kept)
            done = batch.terminated | batch.truncated
            actions.append(self._layouts[1].columns(batch.action, count))
            columns = [*self._layouts[0].columns(batch.obs, count), *actions[-1]]
            columns += [batch.reward, done, batch.truncated, done & success, (t / self._fps).astype(np.float32), t]
            columns += [
                np.full(count, number),
                start + t,
                np.full(count, self._tasks.setdefault(task, len(self._tasks))),
            ]
            pieces.append(self._table_of(columns, summaries))
        table = pa.concat_tables(pieces)
        self._table = self._table or self._current.enter_context(pq.ParquetWriter(self._path(_DATA), table.schema))
        self._table.write_table(table, row_group_size=len(ids))
        self._note(len(ids), task, summaries)
        whole = {one.name: np.concatenate(parts) for one, *parts in zip(self._actions, *actions, strict=True)}
        self._keep_rest(episode, batch[-1:], features.fingerprint(whole))

    def _table_of(self, columns: list[np.ndarray], summaries: dict[str, _Summary]) -> Any:
        arrays = {}
        for feature, column in zip(self._features, columns, strict=True):
            rows = feature.stored(column if feature.visual or column.dtype == object else column.astype(feature.dtype))
            if feature.name in summaries:
                summaries[feature.name].add(rows, feature.visual)
                self._total[feature.name].add(rows, feature.visual)
            if feature.dtype != "video":
                arrays[feature.name] = feature.to_arrow(rows)
                continue
            for frame in rows:
                self._videos[feature.name].write(frame)
        return pa.table(arrays)

    def _note(self, length: int, task: str, summaries: dict[str, _Summary]) -> None:
        chunk, file = divmod(self._number, _CHUNK)
        row = {"episode_index": len(self._episodes), "tasks": [task], "length": length}
        row |= {"data/chunk_index": chunk, "data/file_index": file}
        row |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + length}
        for name in self._videos:
            times = {
                "from_timestamp": self._file_frames / self._fps,
                "to_timestamp": (self._file_frames + length) / self._fps,
            }
            row |= {
                f"videos/{name}/{key}": value
                for key, value in {"chunk_index": chunk, "file_index": file, **times}.items()
            }
        for name, summary in summaries.items():
            row |= {f"stats/{name}/{key}": value for key, value in summary.stats().items()}
        self._episodes.append(row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0})
        self._frames, self._file_frames = self._frames + length, self._file_frames + length

    def _keep_rest(self, episode: Episode, last: Any, fingerprint: int) -> None:
        told = {"seed": episode.seed, "options": episode.options, "final_info": episode.final_info}
        told |= {"env_id": episode.env_id, "terminated": episode.terminated, "truncated": bool(last.truncated[0])}
        known = not (last.next_info or {}).get("obs_unknown", [False])[0]
        arrays = {"fingerprint": [fingerprint], "known": [known], "record": [json.dumps(codec.encode(told))]}
        for feature, column in zip(self._obs, self._layouts[0].columns(last.next_obs, 1), strict=True):
            arrays[f"last.{feature.name}"] = feature.to_arrow(feature.stored(column))
        table = pa.table(arrays)
        if self._own is None:
            self._own = self.files.enter_context(pq.ParquetWriter(self._path(features.OWN_EPISODES), table.schema))
        self._own.write_table(table)

    def _is_full(self) -> bool:
        if self._table is None:
            return True
        frames = max((math.prod(one.shape) for one in self._obs if one.dtype == "video"), default=0) * self._file_frames
        return self._path(_DATA).stat().st_size > _DATA_MB << 20 or frames / _SHRINK > _VIDEO_MB << 20

    def _next_files(self) -> None:
        self._current.close()
        self._number, self._table, self._file_frames = self._number + 1, None, 0
        for name in (one.name for one in self._obs if one.dtype == "video"):
            # LeRobot seeks for every frame that it reads, so every other is a key frame, as in its own files.
            self._videos[name] = self._current.enter_context(VideoWriter(self._path(_VIDEO, name), self._fps, gop=2))

    def _path(self, template: str, video_key: str = "") -> Path:
        chunk, file = divmod(self._number, _CHUNK)
        path = self.root / template.format(chunk_index=chunk, file_index=file, video_key=video_key)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def finish(self) -> None:
        """The file that makes the folder a dataset comes last."""
        pq.write_table(
            pa.Table.from_pylist(self._episodes), self._path(f"{features.EPISODES}/chunk-000/file-000.parquet")
        )
        tasks = pa.table({"task_index": [*self._tasks.values()], "task": [*self._tasks]})
        pq.write_table(tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_INDEX)}), self._path(features.TASKS))
        data, count = self._data, len(self._episodes)
        own = {"version": 1, "spaces": [data.observation_space, data.action_space, data.reward_space]}
        own |= {"observations": [one.name for one in self._obs], "actions": [one.name for one in self._actions]}
        info = {
            "codebase_version": features.VERSION,
            "robot_type": None,
            "fps": self._fps,
            "features": {feature.name: feature.described() for feature in self._features},
            "total_episodes": count,
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "splits": {"train": f"0:{count}"},
            "chunks_size": _CHUNK,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "data_path": _DATA,
            "video_path": _VIDEO if self._videos else None,
        }
        stats = {name: summary.stats() for name, summary in self._total.items()}
        for name, content in {
            features.OWN_HEADER: codec.encode(own),
            "meta/stats.json": stats,
            features.INFO: info,
        }.items():
            self._path(name).write_text(json.dumps(content, indent=1), encoding="utf-8")


# What makes pandas, by which LeRobot reads the tasks, take their text as the index.
_TASKS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    ],
}


class _Summary:
    """A feature's statistics along its last axis. Those of images are of some pixels, scaled to 0..1, as in LeRobot."""

    def __init__(self) -> None:
        self._frames = self._count = 0
        self._stride, self._sample = 1, list[np.ndarray]()
        self._low: Any = np.inf
        self._high: Any = -np.inf
        self._mean: Any = 0.0
        self._squares: Any = 0.0  # of the deviations from the mean

    def add(self, rows: np.ndarray, visual: bool) -> None:
        self._frames, self._shape = self._frames + len(rows), (3, 1, 1) if visual else rows.shape[-1:]
        values = (rows[:, ::4, ::4] / 255 if visual else rows.astype(np.float64)).reshape(-1, rows.shape[-1])
        self._sample.append(values[-self._count % self._stride :: self._stride].copy())
        if sum(map(len, self._sample)) > 2 * _SAMPLE:
            sample = np.concatenate(self._sample)
            self._sample, self._stride = [sample[:: (step := len(sample) // _SAMPLE)].copy()], self._stride * step
        count, shift = self._count + len(values), values.mean(0) - self._mean
        self._squares = self._squares + values.var(0) * len(values) + shift**2 * self._count * len(values) / count
        self._mean, self._count = self._mean + shift * len(values) / count, count
        self._low, self._high = np.minimum(self._low, values.min(0)), np.maximum(self._high, values.max(0))

    def stats(self) -> dict[str, Any]:
        stats = {"min": self._low, "max": self._high, "mean": self._mean, "std": np.sqrt(self._squares / self._count)}
        shares = (1, 10, 50, 90, 99)
        quantiles = np.percentile(np.concatenate(self._sample), shares, axis=0)
        stats |= {f"q{share:02d}": values for share, values in zip(shares, quantiles, strict=True)}
        return {key: values.reshape(self._shape).tolist() for key, values in stats.items()} | {"count": [self._frames]}
