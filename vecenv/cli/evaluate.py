"""Play one episode for each seed or job, and report the success rate and the returns.

A run that is stopped prints the episodes that it finished. A file of jobs may be UTF-8, UTF-16 or UTF-32, and a mistake
in it is named by its line before any episode is played.

The JSON is the report's to_dict(), with "env", the "groups" of --by, and whether the run is "complete".
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import inspect
import io
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import vecenv
from vecenv.cli import common
from vecenv.cli.common import between
from vecenv.cli.targets import Reference, Target, UsageError, mistakes, policy_maker
from vecenv.data.episodes import Job
from vecenv.evaluation import Report
from vecenv.evaluation.filming import Filming
from vecenv.evaluation.report import plain

_DEFAULT_ENVS, _DEFAULT_EPISODES, _MOST_JOBS = 8, 100, 10**7
_EXAMPLE = '{"seed": 0, "options": {"task": 1}}'


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--episodes", type=between(1, _MOST_JOBS), metavar="N", help=f"play N seeds ({_DEFAULT_EPISODES})")
    add("--seeds", nargs="+", type=_seeds, metavar="S", help="play these seeds, such as 7 or 0-49")
    add("--jobs", type=Path, metavar="FILE", help=f"JSON Lines, each such as {_EXAMPLE}")
    add = parser.add_argument
    add("--seed", type=between(0, sys.maxsize), metavar="S", help="the first seed of --episodes (0)")
    common.add_policy_arguments(parser)
    add("--chunk", type=between(1, 10**6), metavar="K", help="the policy gives K actions at a time")
    add("--by", nargs="+", metavar="OPTION", help="a row of the table for each value of these options, or of env")
    add("--video", type=Path, metavar="DIR", help="write a video of each episode there")
    add("--video-episodes", type=_filmed, default="all", metavar="WHICH", help="all, failed, or N for the first N")
    add("--video-keys", nargs="+", metavar="KEY", help="film these images of the observation, and not render()")


def _seeds(text: str) -> range:
    if match := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text):
        seeds = range(int(match[1]), int(match[2] or match[1]) + 1)
        if 0 < len(seeds) <= _MOST_JOBS:
            return seeds
    raise argparse.ArgumentTypeError(f"must be a seed, or a range of up to {_MOST_JOBS:,} such as 0-49, got {text!r}")


def _filmed(text: str) -> int | str:
    if text not in ("all", "failed") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be all, failed or a number, got {text!r}")
    return int(text) if text.isdecimal() else text


def run(args: argparse.Namespace) -> int:
    if args.seed is not None and (args.seeds or args.jobs):
        raise UsageError("--seed would have no effect, since each job has its own. Leave it out")
    if not args.video and (args.video_keys or args.video_episodes != "all"):
        raise UsageError("--video-episodes and --video-keys need a folder. Add --video DIR")
    args.video = args.video and args.video.absolute()  # the user's code may change the working directory
    try:
        with common.only_results_on_stdout(args.json):
            report = _evaluate(args)
    except BaseException as error:
        if finished := getattr(error, "report", None):
            print(f"stopped after {len(finished):,} episodes", file=sys.stderr)
            with contextlib.suppress(SystemExit):  # a reader that has left must not hide the failure
                _print(finished, args, complete=False)
        raise
    _print(report, args, complete=True)
    return 0


def _evaluate(args: argparse.Namespace) -> Report:
    factory_of = functools.cache(functools.partial(_factory, args))  # one object, so that an env is kept between jobs
    if args.jobs:
        jobs = read_jobs(args.jobs, factory_of)
    else:
        first = args.seed or 0
        ranges = args.seeds or [range(first, first + (args.episodes or _DEFAULT_EPISODES))]
        jobs = [Job(seed) for seeds in ranges for seed in seeds]
    known = [*dict.fromkeys(name for job in jobs for name in job.options or ()), "seed", "env"]
    if unknown := [name for name in args.by or () if name not in known]:
        raise UsageError(f"--by {unknown[0]!r} is no option of the jobs. Choose from {', '.join(known)}")
    make_policy = policy_maker(args.policy and Reference("--policy", args.policy))
    policy = make_policy(None) if make_policy else None  # under --actors too, so that a mistake is found here
    factory, count = factory_of(args.env), args.num_envs or min(max(_DEFAULT_ENVS, args.num_workers or 0), len(jobs))
    options = {"backend": args.backend, "num_workers": args.num_workers}
    chunk = {"chunk": args.chunk} if args.chunk else {}
    envs: Any
    with Target(args.env, args.kwargs).construction_errors():
        if args.actors:
            envs, policy, chunk = vecenv.Actors(factory, count, make_policy, **options, **chunk), None, {}
        else:
            envs = vecenv.make(factory, count, **options)
    with contextlib.closing(envs):
        if args.video:
            with mistakes(ValueError, OSError, ImportError, lead="--video: "):
                Filming(envs, args.video, args.video_episodes, args.video_keys, None)
        video = {"video_episodes": args.video_episodes, "video_keys": args.video_keys}
        return vecenv.evaluate(envs, policy, jobs, args.video, **video, **chunk)


@dataclasses.dataclass(frozen=True)
class _Named:
    """A factory that a report shows as it was typed."""

    name: str
    factory: Callable[[], Any]

    def __call__(self) -> Any:
        return self.factory()

    def __repr__(self) -> str:
        return self.name


def _factory(args: argparse.Namespace, env: str) -> _Named:
    """For --video, an env that can render is told to."""
    target = Target(env, args.kwargs)
    if target.is_batched:
        raise UsageError(
            f"ENV {env!r} is a native batch, which cannot give each episode its own seed. Name a single env"
        )
    factory, kwargs = target.factory(), target.env_kwargs()
    if args.video and not args.video_keys and "render_mode" not in kwargs:
        if target.is_factory:
            renders = "render_mode" in inspect.signature(Reference("ENV", target.spelled_out()).function()).parameters
        else:
            with target.construction_errors(), contextlib.closing(factory()) as one:
                renders = "rgb_array" in one.metadata.get("render_modes", ())
        if renders:
            factory = Target(env, repr(kwargs | {"render_mode": "rgb_array"})).factory()
    return _Named(env, factory)


def read_jobs(path: Path, factory_of: Callable[[str], Any]) -> list[Job]:
    """All of them, so that a mistake is found before the first episode."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UsageError(f"--jobs {str(path)!r} could not be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        number = len(re.split("\r\n?|\n", error.object[: error.start].decode(error.encoding)))
        raise UsageError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8") from error
    jobs = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line := line.lstrip("\ufeff").strip():  # files that were joined keep their byte-order marks
                jobs.append(_job(json.loads(line, object_pairs_hook=_each_once), factory_of))
        except json.JSONDecodeError as error:
            problem = (
                f"{error.msg} at {line[error.pos :][:20]!r}. Each line must be one job in JSON, such as {_EXAMPLE}"
            )
            raise UsageError(f"{path}, line {number}: {problem}") from error
        except (UsageError, ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: {error}") from error
    if not jobs:
        raise UsageError(f"{path} has no job. Write one on each line, such as {_EXAMPLE}")
    return jobs


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise UsageError(f"a key is given twice among {[key for key, _ in pairs]}")
    return found


def _job(value: Any, factory_of: Callable[[str], Any]) -> Job:
    fields = {"seed": value} if type(value) is int else value
    if not isinstance(fields, dict):
        raise UsageError(f"each line must be one seed or job, such as {_EXAMPLE}, got {json.dumps(value)[:60]}")
    if unknown := [key for key in fields if key not in ("seed", "options", "env")]:
        raise UsageError(
            f'a job has "seed", "options" and "env", got {unknown[0]!r}. What reset takes goes in "options"'
        )
    seed, options, env = map(fields.get, ("seed", "options", "env"))
    if isinstance(seed, float) and seed.is_integer() and seed < 2**53:  # as pandas writes a column with a gap
        seed = int(seed)
    if seed is not None and (type(seed) is not int or seed < 0):
        raise UsageError(f'"seed" must be an integer of at least 0, got {json.dumps(seed)}')
    if options is not None and (not isinstance(options, dict) or "reset_mask" in options):
        raise UsageError(f'"options" must be an object without "reset_mask", got {json.dumps(options)}')
    if env is not None and not isinstance(env, str):
        raise UsageError(f'"env" must be a Gymnasium id, module:factory or file.py, got {json.dumps(env)}')
    return Job(seed, options, None if env is None else factory_of(env))


def _print(report: Report, args: argparse.Namespace, complete: bool) -> None:
    groups = None
    with contextlib.suppress(KeyError):  # it was stopped before any job with that option had finished
        groups = report.by(*args.by) if args.by else None
    if args.json:
        rows = [{"value": plain(value), **group.summary()} for value, group in (groups or {}).items()]
        common.say(json.dumps({"env": args.env, "complete": complete, "groups": rows, **report.to_dict()}))
        return
    common.say(groups or report)
    if args.video:
        common.say(f"{sum(map(bool, report.videos)):,} videos in {args.video}")
