"""`vecenv bench --evaluate`: episodes of unequal lengths on camera envs. A turn plays all the jobs."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from functools import partial

import numpy as np

import vecenv
from vecenv.cli.bench import runners
from vecenv.cli.bench.envs import Errand
from vecenv.cli.bench.task import Contender, Figures, Plan, Race, Suite, Task, Turn, repeating

_JOBS, _STEP_SECONDS = 48, 0.002


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    contenders = [
        Contender("vecenv evaluate", "ours", partial(_evaluating, _JOBS)),
        Contender("Gymnasium AsyncVectorEnv", "peer", partial(_in_batches, _JOBS)),
    ]
    return Suite({"errands8": Race(Task(partial(Errand, _STEP_SECONDS), 8), contenders, plan.cold())})


@contextlib.contextmanager
def _evaluating(jobs: int, task: Task) -> Iterator[Turn]:
    with runners.make(task) as envs:
        reports = []

        def play() -> int:
            reports.append(vecenv.evaluate(envs, lambda obs: np.zeros(len(obs), int), range(jobs), progress=False))
            return int(reports[-1].lengths.sum())

        def turn(seconds: float) -> Figures:
            figures = repeating(play, least=1)(0.0)
            spans = [episode.final_info["spans"] for episode in reports.pop().episodes]
            start, run_out = min(each[0, 0] for each in spans), max(each[0, 0] for each in spans)
            busy = np.diff(np.concatenate(spans).clip(max=run_out)).sum()
            return figures | {"busy": busy / (envs.num_workers * (run_out - start))}

        yield turn


@contextlib.contextmanager
def _in_batches(jobs: int, task: Task) -> Iterator[Turn]:
    """The usual loop, in which each batch waits for its longest episode."""
    with contextlib.closing(runners.gymnasium(task, "AsyncVectorEnv")) as envs:

        def play() -> int:
            steps = 0
            for seed in range(0, jobs, task.num_envs):
                envs.reset(seed=seed)
                playing = np.ones(task.num_envs, bool)
                while playing.any():
                    steps += int(playing.sum())
                    playing &= ~np.logical_or(*envs.step(np.zeros(task.num_envs, int))[2:4])
            return steps

        yield repeating(play, least=1)
