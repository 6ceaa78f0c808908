"""What the parent remembers of each env in order to rebuild it, and how many failures in a row it has had."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv import infos
from vecenv.errors import name_envs
from vecenv.layout import object_array
from vecenv.packing import Packed, Packer, snapshot, unpack
from vecenv.resume.journal import INTERRUPTED, RESTARTING, Journal, set_attr
from vecenv.workers.options import Options
from vecenv.workers.protocol import WRITES_ROWS, RebuildSpec, Request, Verb
from vecenv.workers.results import ResultBlock


class RestartLog:
    def __init__(self, num_envs: int, options: Options) -> None:
        n, self._limit, self._resumable = num_envs, options.max_restarts, options.resumable
        self._same_step = options.autoreset_mode is AutoresetMode.SAME_STEP
        self._attributes: list[dict[str, tuple[Callable[..., Any], Packed]]] = [{} for _ in range(n)]
        self._reset_options: dict[int, Packed | None] = {}
        self._seeds = [np.random.SeedSequence() for _ in range(n)]
        self._observed, self._mid_episode, self._flags = np.zeros(n, bool), np.zeros(n, bool), np.zeros((n, 2), bool)
        self._never_reset = set(range(n))
        # The workers' journals, as of their last replies.
        self.journal = Journal(range(n), options.rules.most_steps) if options.resumable and self._limit else None
        self.restarts = 0  # envs rebuilt after a failure
        self._own_failures = np.zeros(n, int)
        self._idle_failures = np.zeros(n, int)  # deaths of its worker that were no env's doing

    def watch(self, block: ResultBlock | None) -> None:
        """Take the envs' results from this block. None lets it go."""
        self._block: Any = block
        # A copy of its own, since a failing worker may have half written the slot, or the caller may hold it.
        self._last_obs = block.plan.observations.empty(block.plan.num_envs) if block and self._limit else []

    def note_seeds(self, seeds: Mapping[int, int | None]) -> None:
        """These envs are being reset."""
        self._never_reset.difference_update(seeds)
        for i, seed in seeds.items():
            if seed is not None:
                self._seeds[i] = np.random.SeedSequence(seed, spawn_key=(i,))

    def never_reset(self, ids: Iterable[int]) -> bool:
        return self._never_reset.issuperset(ids)

    def note_attribute(self, i: int, name: str, assign: Callable[..., None], value: Packed) -> None:
        # A rebuilt env gets them in the order in which they were last set.
        others = {other: entry for other, entry in self._attributes[i].items() if other != name}
        self._attributes[i] = others | {name: (assign, value)}

    def note_reset_options(self, options: Mapping[int, Packed | None]) -> None:
        self._reset_options.update(options)

    def note_reply(self, request: Request, good: list[int], packed_infos: Any) -> None:
        """The envs `good` have answered a reset or a step."""
        if request.verb is Verb.RESET:
            self.note_results([i for i in good if i in request.payload.seeds], request.slot, False, ())
        else:
            self.note_results(good, request.slot, True, infos.reporters(packed_infos, "restarted"))

    def note_results(self, ids: list[int], slot: int, stepped: bool, restarted: Sequence[int]) -> None:
        """Record the envs' good results. Called only where restarts are on."""
        block = self._block
        for last, column in zip(self._last_obs, block.columns[slot], strict=True):
            last[ids] = object_array(snapshot(list(column[ids]))) if last.dtype == object else column[ids]
        terminated, truncated = block.terminated[ids], block.truncated[ids]
        self._flags[ids, 0], self._flags[ids, 1], self._observed[ids] = terminated, truncated, True
        if stepped:
            # Only a true step clears the count, or an env that can be built and reset but not stepped would never stop.
            self.note_steps([i for i in ids if self._mid_episode[i] and i not in restarted])
        self._mid_episode[ids] = self._same_step or ~(terminated | truncated)

    def note_steps(self, ids: list[int]) -> None:
        """These envs have taken a real step, which clears their counts of failures in a row."""
        self._own_failures[ids] = self._idle_failures[ids] = 0

    def charge(self, ids: list[int], phase: str) -> bool:
        """Count a failure, and say whether a restart may answer it."""
        if phase == "close":  # of an env that is being discarded for a failure already counted
            return self._limit > 0
        counts = self._idle_failures if phase == "idle" else self._own_failures
        counts[ids] += 1
        return bool(counts[ids].max() <= self._limit)

    def bystanders(self, ids: Iterable[int], culprits: list[int]) -> list[int]:
        """Those of a lost worker's envs that can be played back to where they were."""
        journal = self.journal
        return [] if journal is None else [i for i in ids if i not in culprits and not journal[i].unresumable_reason]

    def note_dropped_replies(self) -> None:
        """The journal lacks what they held, until each env's next checkpoint."""
        if self.journal is not None:
            self.journal.forget(range(len(self._seeds)), INTERRUPTED)

    def rebuild_request(self, ids: list[int], pack: Packer, announce: bool, spared: Sequence[int] = ()) -> Request:
        self.restarts += announce * (len(ids) - len(spared))
        return Request(Verb.REBUILD, {i: self._spec(i, pack, announce, i in spared) for i in ids}, ids)

    def unused_seed(self, i: int, spend: bool = True) -> int:
        sequence = self._seeds[i] if spend else _sequence(self._seeds[i].state)
        return int(sequence.spawn(1)[0].generate_state(1)[0] >> 1)

    def _spec(self, i: int, pack: Packer, announce: bool, spared: bool) -> RebuildSpec:
        spec = RebuildSpec(self.unused_seed(i), self._attributes[i], self._reset_options.get(i), announce)
        if self.journal is not None:
            if not spared:
                self.journal[i].forget(RESTARTING)  # now, since the new worker may die before it answers
            spec = spec._replace(record=self.journal[i].copy())
        if not self._observed[i]:
            return spec
        last_obs = pack(self._block.plan.observations.unflatten([column[i] for column in self._last_obs]))
        terminated, truncated = self._flags[i].tolist()
        return spec._replace(last_obs=last_obs, flags=(terminated, truncated), mid_episode=bool(self._mid_episode[i]))

    @staticmethod
    def repeated(request: Request, culprits: list[int], spared: Sequence[int] = ()) -> Request:
        """A request as it is made again of envs that have been rebuilt."""
        if request.verb is Verb.RESET:  # the seed that an env was given may be what breaks it
            seeds = {i: None if i in culprits else seed for i, seed in request.payload.seeds.items()}
            return request._replace(payload=request.payload._replace(seeds=seeds))
        if request.verb is Verb.RESTORE:
            marked = {i: one._replace(harmful=True) for i, one in request.payload.items() if i in culprits}
            return request._replace(payload=request.payload | marked)
        return request._replace(payload=None) if request.verb in WRITES_ROWS and not spared else request

    # Saving and loading

    def reset_options(self, i: int) -> Packed | None:
        return self._reset_options.get(i)

    def saved(self, i: int) -> dict[str, Any]:
        options = self._reset_options.get(i)
        return {
            "attributes": {name: unpack(value) for name, (_, value) in self._attributes[i].items()},
            "reset_options": None if options is None else unpack(options),
            "new_seeds": self._seeds[i].state,
        }

    def load(self, i: int, saved: Mapping[str, Any], pack: Packer) -> None:
        """The env counts as never reset, until `note_seeds` says otherwise."""
        self._reset_options[i] = None if saved["reset_options"] is None else pack(saved["reset_options"])
        self._seeds[i] = _sequence(saved["new_seeds"])
        self._never_reset.add(i)
        self._observed[i] = self._mid_episode[i] = False
        if self._resumable:  # the worker then builds the env anew if it has had any
            self._attributes[i] = {}
        for name, value in saved["attributes"].items():
            self.note_attribute(i, name, set_attr, pack(value))


def _sequence(state: Any) -> np.random.SeedSequence:
    return np.random.SeedSequence(**state)


def announce_restart(ids: Iterable[int], cause: str, spared: Sequence[int] = ()) -> None:
    back = f", and playing {name_envs(spared)} back to the same step" if spared else ""
    text = f"restarting {name_envs(ids)}{back}. Cause: {cause}"
    # With a registry of its own, since Python's would hide every repeat of the same text.
    warnings.warn_explicit(text, RuntimeWarning, "vecenv", 0, __name__, {})
