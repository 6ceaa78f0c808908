"""Describe a dataset or a checkpoint without loading its frames, plot its returns, or film an episode."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from vecenv import arguments
from vecenv.buffers.checkpoint import containers, state
from vecenv.buffers.checkpoint.preview import Preview
from vecenv.buffers.columns.memory import spans
from vecenv.buffers.config import Config
from vecenv.buffers.dataset import Dataset
from vecenv.cli.common import between, say
from vecenv.cli.targets import UsageError, mistakes
from vecenv.data.episodes import Episode
from vecenv.data.video import VideoWriter, image_leaves, side_by_side
from vecenv.evaluation.report import SUCCESS_KEYS, plain, successes_of
from vecenv.system.machine import describe_bytes


@dataclasses.dataclass
class Stored:
    kind: str
    config: Config
    steps: int
    disk_bytes: int
    episodes: list[Episode]
    frames: Callable[[int, Episode], Iterable[np.ndarray]]  # of one leaf


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="a dataset's folder, or a checkpoint")
    add("--json", action="store_true", help="print the description as JSON, with every episode")
    add("--plot", type=Path, metavar="FILE", help="draw the returns, as .png, .svg or .pdf")
    add("--video", type=Path, metavar="FILE", help="write an episode as an MP4")
    add("--episode", type=int, metavar="N", help="which one: from 0, or -1 for the last (0)")
    add("--video-keys", nargs="+", metavar="KEY", help="film these arrays of the observation (every image)")
    add("--fps", type=between(0.01, 10_000, float), default=30, help="of the video (30)")
    add("--allow-pickle", action="store_true", help="read pickled spaces, which can run any code")


def run(args: argparse.Namespace) -> int:
    if not args.video and (args.episode is not None or args.video_keys):
        raise UsageError("--episode and --video-keys are for a video. Add --video FILE")
    for flag, target in (("--plot", args.plot), ("--video", args.video)):
        if target and target.resolve() == args.path.resolve():
            raise UsageError(f"{flag} would replace {str(args.path)!r}. Name another file")
    with mistakes(OSError, ValueError, ImportError):
        stored = _dataset(args) if args.path.is_dir() else _checkpoint(args)
        if args.video:
            _film(stored, args)
        if args.plot:
            _plot(stored, args.plot)
    description = _describe(stored)
    say(json.dumps(plain(description)) if args.json else _text(args.path, description))
    for written in filter(None, (args.plot, args.video)):
        print(f"wrote {written}", file=sys.stderr)
    return 0


def _dataset(args: argparse.Namespace) -> Stored:
    data = Dataset(args.path, allow_pickle=args.allow_pickle)
    config, episodes = data.core.config, []
    for episode in data.records():  # only what is shown is kept, since a last info may be large
        episode.final_info = {key: value for key, value in episode.final_info.items() if key in SUCCESS_KEYS}
        episodes.append(episode)

    def frames(place: int, episode: Episode) -> Iterator[np.ndarray]:
        store, ids = data.core.store, np.asarray(episode.ids)
        first = store.rows.field["obs0"][ids[:1]].item()
        for low, high in spans(first, first + len(ids) + 1, config.observations.nbytes):
            yield from store.index.column(place, np.arange(low, high, dtype=np.int64))

    return Stored(f"dataset, {data.images} images", config, len(data), data.disk_bytes, episodes, frames)


def _checkpoint(args: argparse.Namespace) -> Stored:
    def frames(place: int, episode: Episode) -> Any:
        with _preview(args, shard_of[id(episode)]) as preview:
            return preview.frames(place, np.asarray(episode.ids))

    with _opened(args.path) as source:
        kind, sizes = source.header.get("format"), source.header.get("sizes")
        sharded = kind == state.SHARDED_FORMAT
        shards = [i for i, size in enumerate(sizes) if size is not None] if sharded else [None]
    steps, episodes, shard_of = 0, list[Episode](), dict[int, int | None]()
    for shard in shards:
        with _preview(args, shard) as preview:
            config, steps, found = preview.config, steps + preview.steps, [*preview.records(SUCCESS_KEYS)]
        episodes += found
        shard_of |= dict.fromkeys(map(id, found), shard)
    kind = f"checkpoint of {len(shards)} shards" if sharded else f"checkpoint, capacity {config.capacity:,}"
    return Stored(kind, config, steps, os.path.getsize(args.path), episodes, frames)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[containers.Source]:
    with open(path, "rb") as file, state.explaining(repr(str(path))), containers.open_file(file) as source:
        yield source


@contextlib.contextmanager
def _preview(args: argparse.Namespace, shard: int | None) -> Iterator[Preview]:
    """A shard is a checkpoint within the file, and is read from a temporary copy."""
    with _opened(args.path) as source, contextlib.ExitStack() as stack:
        if shard is not None:
            copy = stack.enter_context(tempfile.TemporaryFile())
            pieces = source.read(f"shards/{shard}", (source.header["sizes"][shard],), np.uint8)
            copy.writelines(piece.data for _, piece in pieces)
            copy.seek(0)
            source = stack.enter_context(containers.open_file(copy))
        yield Preview(source, args.allow_pickle)


def _describe(stored: Stored) -> dict[str, Any]:
    config, episodes = stored.config, stored.episodes
    successes = successes_of(episodes)
    return {
        "kind": stored.kind,
        "observation_space": repr(config.observation_space),
        "action_space": repr(config.action_space),
        "reward_shape": config.reward_shape,
        "info_keys": config.info_keys,
        "steps": stored.steps,
        "episodes": len(episodes),
        "disk_bytes": stored.disk_bytes,
        "raw_bytes": stored.steps * (config.step_bytes + config.actions.nbytes),
        "success_rate": None if successes is None else float(successes.mean()),
        "returns": [episode.total_reward for episode in episodes],
        "lengths": [episode.length for episode in episodes],
        "successes": None if successes is None else successes.tolist(),
    }


def _text(path: Path, found: dict[str, Any]) -> str:
    rest = found["steps"] - sum(found["lengths"])
    lines = {
        "observations": found["observation_space"],
        "actions": found["action_space"],
        "steps": f"{found['steps']:,}" + (f", of which {rest:,} are in no whole episode" if rest else ""),
        "size": f"{describe_bytes(found['disk_bytes'])} on disk, {describe_bytes(found['raw_bytes'])} raw",
        "episodes": f"{found['episodes']:,}",
    }
    if found["episodes"]:
        lines |= {"lengths": _spread(found["lengths"]), "returns": _spread(found["returns"])}
    if found["successes"] is not None:
        lines["success"] = f"{found['success_rate']:.1%} ({sum(found['successes']):,} of {found['episodes']:,})"
    return "\n".join([f"{path}: {found['kind']}", *(f"  {name:13} {value}" for name, value in lines.items())])


def _spread(values: list[Any]) -> str:
    mean, least, most = (np.round(figure(values, axis=0), 3).tolist() for figure in (np.mean, np.min, np.max))
    return f"mean {mean}, from {least} to {most}"


def _film(stored: Stored, args: argparse.Namespace) -> None:
    number, count = args.episode or 0, len(stored.episodes)
    if not -count <= number < count:
        raise UsageError(f"there is no episode {number}: {str(args.path)!r} has {count:,} whole ones, counted from 0")
    if not (places := image_leaves(stored.config.observation_space, args.video_keys)):
        raise UsageError(
            f"--video: {stored.config.observation_space} has no image of bytes. Name one with --video-keys"
        )
    args.video.parent.mkdir(parents=True, exist_ok=True)
    with VideoWriter(args.video, args.fps) as video:
        for images in zip(*(stored.frames(place, stored.episodes[number]) for place in places), strict=True):
            video.write(side_by_side(images))


def _plot(stored: Stored, path: Path) -> None:
    if not stored.episodes:
        raise UsageError("--plot: there is no whole episode, and so no return")
    figure = arguments.require("matplotlib.figure", "plot", "--plot").Figure(figsize=(8, 4), layout="constrained")
    returns = np.reshape([episode.total_reward for episode in stored.episodes], (len(stored.episodes), -1))
    axes = figure.subplots()
    axes.plot(returns, ".")
    axes.set(xlabel="episode", ylabel="return")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
