"""`vecenv bench --dataset`: recording rendered frames, their size on disk, and reading them beside LeRobot."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import vecenv
from vecenv import Dataset
from vecenv.cli.bench import runners
from vecenv.cli.bench.envs import Filmed
from vecenv.cli.bench.task import Contender, Plan, Race, Suite, Task, Turn, repeating, timing

_EPISODES, _LENGTH = 8, 100
_OBS, _ACTIONS, _BATCH, _BATCHES, _FPS = 2, 16, 32, 16, 20
_KINDS = ("exact", "video")


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    task, folder = Task(partial(Filmed, _LENGTH), 2), tempfile.TemporaryDirectory(prefix="vecenv-bench-")
    root = Path(folder.name)
    try:
        episodes = _rendered(task)
    except Exception as error:  # as the env raised it, and each GL library has errors of its own
        folder.cleanup()
        why = f"Skipped, since no renderer started. Try MUJOCO_GL=osmesa or egl. {error!r:.200}"
        return Suite({}, lambda results: ({"skipped": {"dataset": why}}, why))

    shrinks = {}
    for images in _KINDS:
        _write(root / images, task.spaces, episodes, images)
        for camera, space in task.spaces[0].items():
            name, alone = f"{camera} camera, {images}", [(obs[camera], action) for obs, action in episodes]
            size = _write(root / name, (space, task.spaces[1]), alone, images)
            shrinks[name] = sum(frames.nbytes for frames, _ in alone) / size
    _write(root / "many", task.spaces, episodes * 10, "exact")

    def conclude(results: Any) -> tuple[dict[str, Any], str]:
        folder.cleanup()
        lines = [f"{name}: {times:.1f} times smaller than raw" for name, times in shrinks.items()]
        return {"times_smaller": shrinks}, "\n".join(lines)

    return Suite(_races(task, root, plan), conclude)


def _races(task: Task, root: Path, plan: Plan) -> dict[str, Race]:
    def loading(name: str, role: Any, windows: Any, path: Path, needs: str = "torch") -> Contender:
        return Contender(name, role, partial(_loading, partial(windows, path)), needs)

    recording = [Contender(f"vecenv, {one}", "ours", partial(_recording, root / f"new {one}", one)) for one in _KINDS]
    recording.append(Contender("into memory", "baseline", partial(_recording, None, "")))
    reading = [loading(f"vecenv, {one}", "ours", _windows, root / one) for one in _KINDS]
    reading.append(loading("LeRobot", "peer", _lerobot, root / "exact", "lerobot"))
    sizes: list[Any] = [(f"vecenv, {10 * _EPISODES} episodes", "ours", root / "many")]
    sizes.append((f"{_EPISODES} episodes", "baseline", root / "exact"))
    by_size = [loading(name, role, _windows, path) for name, role, path in sizes]
    opening = [Contender(name, role, partial(_opening, path)) for name, role, path in sizes]
    return {  # the first race says what the hosts have imported beforehand, and torch takes seconds
        "windows through a DataLoader": Race(task, reading, plan.cold()),
        "windows, by size": Race(task, by_size, plan.cold()),
        "recording": Race(task, recording, plan.cold()),
        "opening, by size": Race(task, opening),
    }


def _rendered(task: Task) -> list[tuple[Any, Any]]:
    """Each episode's observations and actions. In workers, since a renderer may crash its process."""
    with runners.make(task) as envs:
        buffer = vecenv.ReplayBuffer(2 * _EPISODES * _LENGTH, envs.single_observation_space, envs.single_action_space)
        vecenv.Collector(envs, None, buffer, seed=0).collect(episodes=_EPISODES)
    return [(batch.obs, batch.action) for batch in map(buffer.get, buffer.episodes())]


def _write(path: Path, spaces: Any, episodes: list[tuple[Any, Any]], images: Any) -> int:
    with Dataset.create(path, *spaces, images=images) as data:
        for obs, action in episodes:
            data.add_episode(obs=obs, action=action)
    return data.disk_bytes


@contextlib.contextmanager
def _recording(path: Path | None, images: Any, task: Task) -> Iterator[Turn]:
    """A turn is an episode of each env, so it ends only once all its frames are on disk."""
    store = Dataset.create(path, *task.spaces, images=images) if path else vecenv.ReplayBuffer(2000, *task.spaces)
    with contextlib.closing(store), runners.make(task) as envs:
        collector = vecenv.Collector(envs, None, store, seed=0)
        yield repeating(lambda: collector.collect(episodes=task.num_envs).steps, least=1)


def _opening(path: Path, task: Task) -> Any:
    return contextlib.nullcontext(timing(lambda: Dataset(path).close(), 1))


@contextlib.contextmanager
def _loading(windows: Callable[[], Any], task: Task) -> Iterator[Turn]:
    """A turn is a whole pass, so that no batch is made ready off the clock."""
    from torch.utils.data import DataLoader, RandomSampler

    sampler = RandomSampler(data := windows(), replacement=True, num_samples=_BATCH * _BATCHES)
    loader = DataLoader(data, _BATCH, sampler=sampler, num_workers=2, persistent_workers=True)
    turn = repeating(lambda: sum(len(batch["action"]) for batch in loader), least=1)
    turn(0.0)
    yield turn


def _windows(path: Path) -> Any:
    return Dataset(path).windows(obs=_OBS, action=_ACTIONS)


def _lerobot(path: Path) -> Any:
    """Video, as it records by default, and read as uint8, which is faster than its default."""
    root = path.with_name("lerobot")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(path.with_name("cache")))
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    from vecenv.integrations.lerobot import to_dataset

    to_dataset(Dataset(path), root, _FPS, images="video")
    times = {f"observation.images.{key}": range(1 - _OBS, 1) for key in ("fixed", "moving")}
    seconds = {key: [step / _FPS for step in steps] for key, steps in (times | {"action": range(_ACTIONS)}).items()}
    return LeRobotDataset("vecenv/bench", root, delta_timestamps=seconds, return_uint8=True)
