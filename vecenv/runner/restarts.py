"""What the parent remembers of each env in order to rebuild it, and how many failures in a row it has had."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.layout import object_array
from vecenv.packing import Packed, Packer, snapshot
from vecenv.workers.env_group import Revival
from vecenv.workers.options import Options
from vecenv.workers.results import Slots


class Ledger:
    def __init__(self, slots: Slots, options: Options) -> None:
        n = slots.plan.num_envs
        self._slots, self._layout, self._limit = slots, slots.plan.observations, options.max_restarts
        self._same_step = options.autoreset_mode is AutoresetMode.SAME_STEP
        self.attributes: list[dict[str, tuple[Callable[..., None], Packed]]] = [{} for _ in range(n)]
        self.reset_options: list[Packed | None] = [None] * n
        self._seeds = [np.random.SeedSequence() for _ in range(n)]
        # A copy of its own, since a failing worker may have half written the slot, or the caller may hold it.
        self._last_obs = self._layout.empty(n if self._limit else 0)
        self._observed, self._under_way, self._flags = np.zeros(n, bool), np.zeros(n, bool), np.zeros((n, 2), bool)
        self._own_failures = np.zeros(n, int)
        self._idle_failures = np.zeros(n, int)  # deaths of its worker that were no env's doing

    def note_seeds(self, seeds: Mapping[int, int | None]) -> None:
        for i, seed in seeds.items():
            if seed is not None:
                self._seeds[i] = np.random.SeedSequence(seed, spawn_key=(i,))

    def note_results(self, ids: list[int], slot: int, stepped: bool, restarted: Sequence[int]) -> None:
        """Record the envs' good results. Called only where restarts are on."""
        slots = self._slots
        for last, column in zip(self._last_obs, slots.columns[slot], strict=True):
            last[ids] = object_array(snapshot(list(column[ids]))) if last.dtype == object else column[ids]
        self._flags[ids, 0], self._flags[ids, 1], self._observed[ids] = (
            slots.terminated[ids],
            slots.truncated[ids],
            True,
        )
        if stepped:
            # Only a true step clears the count, or an env that can be built and reset but not stepped would never stop.
            healthy = [i for i in ids if self._under_way[i] and i not in restarted]
            self._own_failures[healthy] = self._idle_failures[healthy] = 0
        self._under_way[ids] = self._same_step or ~(slots.terminated[ids] | slots.truncated[ids])

    def charge(self, ids: list[int], phase: str) -> bool:
        """Count a failure, and say whether a restart may answer it."""
        if phase == "close":  # of an env that is being discarded for a failure already counted
            return self._limit > 0
        counts = self._idle_failures if phase == "idle" else self._own_failures
        counts[ids] += 1
        return bool(counts[ids].max() <= self._limit)

    def revival(self, i: int, seal: Packer, announce: bool) -> Revival:
        seed = int(self._seeds[i].spawn(1)[0].generate_state(1)[0] >> 1)
        last_obs = None
        if self._observed[i]:
            last_obs = seal(self._layout.unflatten([column[i] for column in self._last_obs]))
        flags = (bool(self._flags[i, 0]), bool(self._flags[i, 1]))
        return Revival(
            seed, dict(self.attributes[i]), self.reset_options[i], last_obs, flags, bool(self._under_way[i]), announce
        )
