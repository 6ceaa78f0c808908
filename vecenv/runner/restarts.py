"""Rebuilding envs and replacing workers: what the parent remembers for that, and how many failures it still allows."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.data.layout import object_array
from vecenv.data.packing import Packed, snapshot, unpack
from vecenv.envs.arguments import RebuildSpec, ResetArgs, Result
from vecenv.envs.results import SPARE, Kind, ResultBlock
from vecenv.errors import VecEnvError, name_envs
from vecenv.failures import Failure
from vecenv.resume.journal import INTERRUPTED, RESTARTING, Journal, set_attr
from vecenv.runner.jobs import Job
from vecenv.runner.options import Options
from vecenv.workers.messages import Request
from vecenv.workers.pool import Pool, Worker

# Beyond `env_timeout`, rebuilding an env may take this many times the runner's first start-up, and these seconds.
_REBUILD_FACTOR, _REBUILD_SECONDS = 10, 10.0

Unanswered = list[tuple[Job, Request]]


class Restarts:
    """A part of the dispatcher, which is moving whenever this posts a request."""

    def __init__(self, pool: Pool, options: Options, num_envs: int) -> None:
        n, self._pool, self._options, self._created = num_envs, pool, options, time.monotonic()
        self.on = False  # not while the envs are first built
        self.count = 0  # envs rebuilt after a failure
        self.own_failures = np.zeros(n, int)  # in a row
        self._idle_failures = np.zeros(n, int)  # deaths of its worker that were no env's doing
        self._unfinished: set[Worker] = set()  # being replaced: it may run, and not know what its envs were
        self._attributes: list[dict[str, tuple[Callable[..., Any], Packed]]] = [{}] * n  # replaced, never changed
        self._reset_options: dict[int, Packed | None] = {}
        self._seeds: list[Any] = [np.random.SeedSequence().entropy] * n  # each becomes a SeedSequence when it is used
        self._sources: dict[int, Packed] = {}  # of the envs that a job has swapped
        self._everyone, self._never_reset = np.arange(n), set(range(n))
        self._observed, self._flags = np.zeros(n, bool), np.zeros((n, 2), bool)
        copies = options.resumable and options.max_restarts
        self._journal = Journal(range(n), options.rules.most_steps) if copies else None  # as of the last replies

    def begin(self, attachment: Request, block: ResultBlock | None) -> None:
        """The start-up is over. A new worker gets this request first, and the envs' results are in this block."""
        self._pool.limit_construction(_REBUILD_FACTOR * (time.monotonic() - self._created) + _REBUILD_SECONDS)
        self._attachment, self._block, self.on = attachment, block, self._options.max_restarts > 0
        # A copy of its own, since a failing worker may have half written the slot, or the caller may hold it.
        self._last_obs = block.plan.observations.empty(block.plan.num_envs) if block and self.on else []

    def end(self) -> None:
        self._attachment, self._block, self._last_obs = Request(""), None, []

    # What the envs have been told, and have done

    def note_seeds(self, seeds: Mapping[int, int | None]) -> None:
        """These envs are being reset."""
        self._never_reset.difference_update(seeds)
        for i, seed in seeds.items():
            if seed is not None:
                self._seeds[i] = seed

    def note_envs(self, args: ResetArgs) -> None:
        """Which of the envs that are being reset are to be a job's."""
        if args.envs or self._sources:
            self._sources = {i: one for i, one in self._sources.items() if i not in args.seeds} | {**args.envs}

    def never_reset(self, ids: Iterable[int]) -> bool:
        return self._never_reset.issuperset(ids)

    def unused_seed(self, i: int, spend: bool = True) -> int:
        sequence = self._sequence(i) if spend else np.random.SeedSequence(**self._sequence(i).state)
        return int(sequence.spawn(1)[0].generate_state(1)[0] >> 1)

    def _sequence(self, i: int) -> np.random.SeedSequence:
        if not isinstance(self._seeds[i], np.random.SeedSequence):
            self._seeds[i] = np.random.SeedSequence(self._seeds[i], spawn_key=(i,))
        return self._seeds[i]  # type: ignore[no-any-return]

    def note_attribute(self, i: int, name: str, assign: Callable[..., None], value: Packed) -> None:
        # A rebuilt env gets them in the order in which they were last set.
        others = {other: entry for other, entry in self._attributes[i].items() if other != name}
        self._attributes[i] = others | {name: (assign, value)}

    def note_reset_options(self, options: Mapping[int, Packed | None]) -> None:
        self._reset_options.update(options)

    def note_results(self, ids: Sequence[int], slot: int) -> None:
        """These envs have good results in the block. Called only where restarts are on."""
        block: Any = self._block
        rows = slice(ids.start, ids.stop) if isinstance(ids, range) else np.array(ids, np.intp)
        for last, column in zip(self._last_obs, block.columns[slot], strict=True):
            last[rows] = object_array(snapshot(list(column[rows]))) if last.dtype == object else column[rows]
        self._flags[rows, 0], self._flags[rows, 1] = block.terminated[rows], block.truncated[rows]
        self._observed[rows] = True
        self.note_steps(self._everyone[rows][block.kind[rows] == Kind.STEP])

    def note_steps(self, ids: Any) -> None:
        """Only a real step clears the counts, or an env that can be reset but not stepped would never stop."""
        self.own_failures[ids] = self._idle_failures[ids] = 0

    def follow(self, entries: Any) -> None:
        if self._journal is not None:
            self._journal.follow(entries)

    # Answering failures

    def charge(self, ids: list[int], phase: str) -> bool:
        """Count a failure, and say whether a restart may answer it."""
        if not self.on or phase == "close":  # that is of an env which is being discarded for a failure already counted
            return self.on
        counts = self._idle_failures if phase == "idle" else self.own_failures
        counts[ids] += 1
        return bool(counts[ids].max() <= self._options.max_restarts)

    def rebuild(self, worker: Worker, failures: Sequence[Failure], again: Unanswered) -> None:
        """Answer failures that have been charged, and that left their worker alive."""
        if failed := [i for failure in failures for i in failure.env_ids]:
            self._rebuild(worker, failed, again, failed, announce=True)
        for failure in failures:
            announce_restart(failure.env_ids, str(failure))

    def replace(self, worker: Worker, error: VecEnvError | None) -> list[int]:
        """A worker is dead or stuck; with no `error`, after an interrupt. Returns the envs that are played back."""
        again, culprits = [*worker.unanswered], [*worker.ids]
        for job, _ in again:
            job.waiting -= 1
        if error is not None:
            culprits = error.env_ids if error.phase != "idle" else []
            fatal = [entry for entry in again if entry[0].tried_once]
            if fatal and error.phase in ("call", "render"):
                again.remove(fatal[0])
                fatal[0][0].note_error(culprits[0], error)
        self._unfinished.add(worker)
        self._pool.replace(worker)
        _Preparing(()).post(self._pool, [(worker, self._attachment)])
        spared = self._rebuild(worker, [*worker.ids], again, culprits, announce=error is not None)
        self._unfinished.discard(worker)
        return spared

    def stuck(self) -> list[Worker]:
        """After an interrupt, drop every request. Returns the workers that must be replaced for that."""
        silent = self._pool.resync()
        if self._journal is not None:  # it lacks what the replies held, until each env's next checkpoint
            self._journal.forget(range(len(self._seeds)), INTERRUPTED)
        return [worker for worker in self._pool.workers if worker in silent or worker in self._unfinished]

    def _rebuild(
        self, worker: Worker, ids: list[int], again: Unanswered, culprits: list[int], announce: bool
    ) -> list[int]:
        """Have these envs rebuilt, and ask again for what they still owe."""
        journal = self._journal
        spared = [] if journal is None else [i for i in ids if i not in culprits and not journal[i].unresumable_reason]
        if announce:
            self.count += len(ids) - len(spared)
        specs = {i: self._spec(i, announce, i in spared) for i in ids}
        _Preparing(()).post(self._pool, [(worker, Request("rebuild", (specs,)))])
        for job, request in again:
            if repeated := job.again(request, culprits, spared):
                job.post(self._pool, [(worker, repeated)])
        return spared

    def _spec(self, i: int, announce: bool, spared: bool) -> RebuildSpec:
        spec = RebuildSpec(self.unused_seed(i), self._attributes[i], self._reset_options.get(i), announce)
        spec = spec._replace(source=self._sources.get(i))
        if self._journal is not None:
            if not spared:
                self._journal[i].forget(RESTARTING)  # now, since the new worker may die before it answers
            spec = spec._replace(record=self._journal[i].copy())
        if self._block is None or not self._observed[i]:
            return spec
        last_obs = self._block.plan.observations.unflatten([column[i] for column in self._last_obs])
        terminated, truncated = self._flags[i].tolist()
        mid_episode = self._options.autoreset_mode is AutoresetMode.SAME_STEP or not (terminated or truncated)
        return spec._replace(
            last_obs=self._pool.pack_copy(last_obs), flags=(terminated, truncated), mid_episode=mid_episode
        )

    # Saving and loading

    def reset_options(self, i: int) -> Packed | None:
        return self._reset_options.get(i)

    def saved(self, i: int) -> dict[str, Any]:
        options = self._reset_options.get(i)
        return {
            "attributes": {name: unpack(value) for name, (_, value) in self._attributes[i].items()},
            "reset_options": None if options is None else unpack(options),
            "new_seeds": self._sequence(i).state,
        }

    def load(self, i: int, saved: Mapping[str, Any]) -> None:
        """The env counts as never reset, until `note_seeds` says otherwise."""
        pack = self._pool.pack
        self._reset_options[i] = None if saved["reset_options"] is None else pack(saved["reset_options"])
        self._seeds[i] = np.random.SeedSequence(**saved["new_seeds"])
        self._never_reset.add(i)
        self._observed[i] = False
        if self._options.resumable:  # the worker then builds the env anew if it has had any
            self._attributes[i] = {}
        for name, value in saved["attributes"].items():
            self.note_attribute(i, name, set_attr, pack(value))

    def note_loaded(self) -> None:
        """The loaded envs' results are in the block."""
        if self.on:
            self.note_results([i for i in range(len(self._seeds)) if i not in self._never_reset], SPARE)


class _Preparing(Job):
    """Of a new worker, or of envs that are rebuilt. Nobody waits for it, so its failure goes to whoever is waiting."""

    phase = "construct"

    def receive(self, worker: Worker, request: Request, result: Result, rows: Any) -> None:
        for failure in result.failures:
            raise failure.exception()

    def again(self, request: Request, culprits: list[int], spared: Sequence[int]) -> None:
        """The next worker gets its own."""


def announce_restart(ids: Iterable[int], cause: str, spared: Sequence[int] = ()) -> None:
    back = f", and playing {name_envs(spared)} back to the same step" if spared else ""
    text = f"restarting {name_envs(ids)}{back}. Cause: {cause}"
    # With a registry of its own, since Python's would hide every repeat of the same text.
    warnings.warn_explicit(text, RuntimeWarning, "vecenv", 0, __name__, {})
