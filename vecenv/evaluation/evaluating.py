"""`evaluate`: a collector's `run`, with a progress bar, videos and a report."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from vecenv.buffers.dataset import Dataset
from vecenv.collection.actors import Actors
from vecenv.collection.collector import Collector
from vecenv.data.episodes import Episode, Job
from vecenv.errors import VecEnvError
from vecenv.evaluation.filming import Filming
from vecenv.evaluation.report import Report, success_of, successes_of


def evaluate(
    envs: Any,
    policy: Any = None,
    jobs: Iterable[Job | int] | None = None,
    video: str | os.PathLike[str] | None = None,
    *,
    video_episodes: int | str = "all",
    video_keys: str | Sequence[str] | None = None,
    video_fps: float | None = None,
    keep: bool = False,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Play each job, or seed, once. `policy` and `options` are a `Collector`'s; `Actors` take only the jobs.

    `video` is a folder for videos of "all" the episodes, the first n, or the "failed" ones. They show `render()`, or
    else the observation's images, or those of `video_keys`. `keep` gives each episode its steps. An exception that
    ends the evaluation has the finished episodes in its attribute `report`.

    Notes:
    - A slow policy gets all the envs in one batch. A quick one is asked as each worker finishes, unless `wait_num` is
      given. Envs that a collector steps in the background are refused.
    - `Actors` encode the videos, so on several machines all must see the folder. Their dataset records the steps, but a
      learner's buffer gets them only if it is passed as `buffer=`.
    - A video is H.264, named as "episode-000001.mp4", and replaces a file of that name. It has every frame from the
      reset's on, at `video_fps`, or else the env's `render_fps` or 30. `video_keys`, such as "camera/depth", lie side
      by side.
    """
    from tqdm.auto import tqdm

    if isinstance(envs, Actors) and jobs is None and not callable(policy):
        policy, jobs = None, policy
    if not isinstance(jobs, Iterable) or isinstance(jobs, (str, bytes, Mapping, set, frozenset)):
        raise TypeError(f"jobs must be vecenv.Job objects or seeds, in order, such as range(100), got {jobs!r}")
    if video is None and (video_episodes != "all" or video_keys is not None or video_fps is not None):
        raise ValueError("video_episodes, video_keys and video_fps need a folder. Give one as video=")
    player = _player(envs, policy, options)
    filming = None if video is None else Filming(envs, video, video_episodes, video_keys, video_fps)
    episodes: list[Episode] = []
    named_envs: list[Any] = []
    played: Any = player.run(_noting_envs(jobs, named_envs), keep=keep, observer=filming)
    bar = tqdm(total=operator.length_hint(jobs) or None, unit="episode", disable=not progress)
    # A learner must not train on its own test. A dataset is there to record.
    own, hits = player.buffer, 0
    buffer = options.get("buffer", own if isinstance(own, Dataset) else None)
    try:
        with bar, _writing_to(player, buffer), contextlib.closing(played):
            for episode in played:
                episodes.append(episode)
                if (success := success_of(episode)) is not None:
                    hits += success
                    bar.set_postfix(success=f"{hits / len(episodes):.1%}", refresh=False)
                bar.update()
    except BaseException as error:
        vars(error)["report"] = _report(episodes, named_envs, filming)
        raise
    return _report(episodes, named_envs, filming)


def _player(envs: Any, policy: Any, options: dict[str, Any]) -> Collector | Actors:
    if not isinstance(envs, Actors):
        return Collector(envs, policy, **options)
    if given := [name for name in options if name != "buffer"] + ["policy"] * (policy is not None):
        raise TypeError(f"Actors keep the {given[0]} that they were made with, so call evaluate(actors, jobs)")
    return envs


@contextlib.contextmanager
def _writing_to(player: Collector | Actors, buffer: Any) -> Iterator[None]:
    if buffer is (own := player.buffer):
        yield
        return
    player.buffer = buffer
    try:
        yield
    except BaseException:
        with contextlib.suppress(VecEnvError):  # actors that have failed can only be closed
            player.buffer = own
        raise
    player.buffer = own


def _noting_envs(jobs: Iterable[Any], named_envs: list[Any]) -> Iterator[Any]:
    for job in jobs:
        named_envs.append(job.env if isinstance(job, Job) else None)
        yield job


def _report(episodes: list[Episode], named_envs: list[Any], filming: Filming | None) -> Report:
    episodes = sorted(episodes, key=operator.attrgetter("index"))
    videos = [None if filming is None else filming.video_of(episode) for episode in episodes]
    return Report(episodes, successes_of(episodes), videos, [named_envs[episode.index] for episode in episodes])
