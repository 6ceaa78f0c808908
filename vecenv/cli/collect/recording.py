"""Collecting the amount that was asked for, and keeping --out: its saves, and going on from it under --resume."""

from __future__ import annotations

import contextlib
import json
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vecenv.cli.collect import storage
from vecenv.cli.collect.job import Job
from vecenv.cli.targets import Target, UsageError
from vecenv.runs import archive, load_run

# Steps of each env between two looks at the clock and the signals. Fixed, since the order of actors' rows follows it.
_ROUNDS = 32
_SAVE_EVERY = 300.0  # seconds


class Recording:
    """`parts` are the collector and, if it runs in this process, the policy. The counts include earlier runs'."""

    def __init__(self, job: Job, envs: Any, parts: dict[str, Any]) -> None:
        self._job, self._parts, self._collector = job, parts, parts["collector"]
        self.steps = self._saved_steps = 0
        self.seconds = 0.0  # of this run's collecting
        self.returns: list[Any] = []
        self.lengths: list[int] = []
        self.signal: str | None = None  # the one that stopped it
        self._interruptible = False
        self._superseded: Path | None = None  # a file that the next save makes needless
        if job.resume and job.out and job.out.exists():
            self._go_on_from(job.out)
        elif job.dataset:
            self._collector.buffer = dataset = storage.dataset(job, envs)
            self.steps, records = len(dataset), list(dataset.records())
            self.returns, self.lengths = [one.total_reward for one in records], [one.length for one in records]
        else:
            self._collector.buffer = storage.new_buffer(job, envs)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The first SIGINT or SIGTERM stops the collecting. None of them can then cut the saving short.

        Under --resume, so do the other signals by which a scheduler warns a job, where the system has them.
        """

        def handle(number: int, frame: Any) -> None:
            self.signal = signal.Signals(number).name
            if self._interruptible:
                self._interruptible = False
                raise KeyboardInterrupt

        names = {"SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"} if self._job.resume else {"SIGINT", "SIGTERM"}
        previous = {number: signal.signal(number, handle) for number in signal.Signals if number.name in names}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def collect(self) -> None:
        job, started = self._job, time.perf_counter()
        try:
            if job.resume:
                self._collect_in_slices()
            elif left := self._left():
                self._interruptible = True
                self._count(self._collector.collect(**{"steps" if job.steps else "episodes": left}, progress=True))
        except KeyboardInterrupt:
            self.signal = self.signal or "SIGINT"
        finally:  # also when an env or the policy has failed: the steps so far are good
            self._interruptible = False
            self.seconds = time.perf_counter() - started
            self._count(self._collector.poll())
            if job.dataset:
                self._collector.buffer.close()  # which writes the unfinished episodes
            elif self._save():
                print(f"saved {len(self._collector.buffer):,} steps to {job.out}", file=sys.stderr)

    def _collect_in_slices(self) -> None:
        job = self._job
        seconds = _SAVE_EVERY if job.save_every is None else job.save_every
        wanted, due = job.steps or job.episodes or 0, time.monotonic() + seconds
        unit, most = ("step", _ROUNDS * job.num_envs) if job.steps else ("episode", job.num_envs)
        with tqdm(total=wanted, initial=wanted - self._left(), unit=unit) as bar:
            while (left := self._left()) and not self.signal:
                self._count(self._collector.collect(**{f"{unit}s": min(left, most)}))
                bar.update(left - self._left())
                if time.monotonic() > due:
                    self._save()
                    due = time.monotonic() + seconds

    def _left(self) -> int:
        job = self._job
        return max(0, int(job.steps - self.steps if job.steps else job.episodes - len(self.lengths)))

    def _count(self, stats: Any) -> None:
        self.steps += stats.steps
        self.returns += stats.episode_returns.tolist()
        self.lengths += stats.episode_lengths.tolist()

    def _save(self) -> bool:
        job, buffer = self._job, self._collector.buffer
        if not job.out or not len(buffer) or self.steps == self._saved_steps:  # an earlier file beats an empty one
            return False
        parts = {"buffer": buffer}
        if job.resume:
            counts = {"steps": self.steps, "returns": self.returns, "lengths": self.lengths}
            parts |= self._parts | counts | {"settings": job.settings()}
        archive.write(str(job.out), parts, fitted=not job.capacity)
        if self._superseded:
            self._superseded.unlink(missing_ok=True)
        self._saved_steps = self.steps
        return True

    def _go_on_from(self, out: Path) -> None:
        job = self._job
        try:
            try:
                skipped = dict.fromkeys(("buffer", "collector", "policy"))
                saved = load_run(out, allow_pickle=job.allow_pickle, **skipped)
            except archive.NotARun:
                saved = self._go_on_from_pair(out)
            else:
                if "settings" not in saved:
                    raise ValueError("it was not collected with --resume")
                job.require_same(saved["settings"])
                self._collector.buffer = storage.saved_buffer(job, out)
                load_run(out, allow_pickle=job.allow_pickle, buffer=None, **self._parts)
                if "policy" in self._parts and not self._parts["policy"].whole:
                    print("the policy did not come back whole, so the envs start fresh episodes", file=sys.stderr)
                    self._collector.reset()
        except (OSError, ValueError) as error:
            why, way_out = str(error), "Repeat its flags, delete it, or give another --out"
            if "allow_pickle=True" in why:
                why, way_out = why.partition("; if you trust")[0], "If you trust it, pass --allow-pickle"
            raise UsageError(f"--resume cannot go on from {str(out)!r}: {why}. {way_out}") from error
        self.steps, self.returns, self.lengths = saved["steps"], saved["returns"], saved["lengths"]
        self._saved_steps = self.steps

    def _go_on_from_pair(self, out: Path) -> dict[str, Any]:
        """Release 0.2 kept a checkpoint, and beside it the last two states, one of which has its fingerprint."""
        if not (path := out.with_name(f"{out.name}.state")).exists():
            raise ValueError("it was not collected with --resume")
        self._collector.buffer = buffer = storage.saved_buffer(self._job, out)
        try:
            entries = json.loads(path.read_text())
            entries = [one for one in entries if buffer.core.matches(one["buffer"])]
            flags, totals, state = (entries[0][name] for name in ("flags", "totals", "collector"))
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path.name!r} is damaged, or was saved beside another buffer") from error
        self._job.require_same(flags | {"--kwargs": Target("", flags["--kwargs"]).env_kwargs()})
        self._collector.load_state_dict(state, allow_pickle=self._job.allow_pickle)
        self._superseded = path
        returns, lengths = ([episode[place] for episode in totals["episodes"]] for place in (0, 1))
        return {"steps": totals["steps"], "returns": returns, "lengths": lengths}
