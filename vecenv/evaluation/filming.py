"""A video for each chosen episode, written by whichever process plays the job."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vecenv import arguments
from vecenv.data.episodes import Episode
from vecenv.data.layout import Layout
from vecenv.data.video import VideoWriter, image_leaves, side_by_side
from vecenv.evaluation.report import success_of

_FPS = 30  # for an env that names none


class Filming:
    """An observer of `run`. Each actor gets a copy, so it pickles until it has seen a frame."""

    def __init__(self, envs: Any, folder: Any, episodes: int | str, keys: Any, fps: float | None) -> None:
        if not isinstance(folder, (str, os.PathLike)) or str(folder).lower().endswith(".mp4"):
            raise ValueError(f"video must be a folder, which gets a file for each episode, got {folder!r}")
        if isinstance(episodes, str) and episodes not in ("all", "failed"):
            raise ValueError(f"video_episodes must be 'all', 'failed' or a number, got {episodes!r}")
        arguments.require("av", "video", "a video")
        self._only_failed = episodes == "failed"
        self._count = math.inf if isinstance(episodes, str) else arguments.integer("video_episodes", episodes, 0)
        mode, metadata = (_attribute(envs, name) for name in ("render_mode", "metadata"))
        fps = metadata.get("render_fps") or _FPS if fps is None else fps
        self._fps = arguments.number("video_fps", fps, 0.01, 10_000)
        self._layout, self._leaves = Layout(envs.single_observation_space), []
        if keys is not None or mode != "rgb_array":
            self._leaves = image_leaves(envs.single_observation_space, keys)
            if not self._leaves:
                raise ValueError(
                    f"a video needs frames, but the envs' render_mode is {mode!r} and they observe no image of bytes. "
                    "Make them with env_kwargs={'render_mode': 'rgb_array'}, or name arrays with video_keys"
                )
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._writers: dict[int, VideoWriter] = {}  # by job

    def video_of(self, episode: Episode) -> Path | None:
        wanted = episode.index < self._count and not (self._only_failed and success_of(episode))
        return self._path(episode.index) if wanted else None

    def _path(self, index: int) -> Path:
        return self._folder / f"episode-{index:06d}.mp4"

    def see(self, indices: np.ndarray, first: np.ndarray, obs: Any, render: Callable[[Any], Sequence[Any]]) -> None:
        if not len(rows := np.flatnonzero(indices < self._count)):
            return
        if self._leaves:
            columns = self._layout.flatten(obs)
            frames: Sequence[Any] = [side_by_side([columns[leaf][row] for leaf in self._leaves]) for row in rows]
        else:
            frames = render(rows)
        for index, starts, frame in zip(indices[rows].tolist(), first[rows], frames, strict=True):
            if frame is None:
                raise ValueError(f"job {index}: render() gave no frame. Make its env with render_mode='rgb_array'")
            if starts:
                if index in self._writers:  # its env crashed
                    self._writers[index].discard()
                self._writers[index] = VideoWriter(self._path(index), self._fps)
            self._writers[index].write(frame)

    def end(self, episode: Episode) -> None:
        if episode.index not in self._writers:
            return
        if self.video_of(episode):
            self._writers[episode.index].close()
        else:
            self._writers[episode.index].discard()
            self._path(episode.index).unlink(missing_ok=True)  # an earlier evaluation's would pass for a failure
        del self._writers[episode.index]

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].discard()


def _attribute(envs: Any, name: str) -> Any:
    """A vector env has it, and `Actors` ask their first env."""
    return getattr(envs, name) if hasattr(envs, name) else envs.get_attr(name, [0])[0]
