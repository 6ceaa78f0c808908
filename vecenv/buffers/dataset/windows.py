"""Windows of past observations and coming actions, as behaviour cloning with action chunks reads them."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from vecenv.arguments import integer
from vecenv.buffers.batch import nested
from vecenv.buffers.config import require_readable
from vecenv.buffers.dataset.core import DatasetCore
from vecenv.buffers.dataset.store import episodes_of


class Windows:
    """One window for each step, in the order of `ids()`. A DataLoader takes it as a dataset. Get it from `windows`."""

    def __init__(self, core: DatasetCore, obs: int, action: int) -> None:
        obs, action = integer("obs", obs), integer("action", action, 1, 1 << 24)
        require_readable(core.config, obs, {"obs": None})
        self._core, self._behind = core, np.arange(1 - obs, 1, dtype=np.int64)
        self._ahead = np.arange(1, action + 1, dtype=np.int64)

    def __len__(self) -> int:
        return len(self._core)

    def __getitem__(self, place: int) -> dict[str, Any]:
        if not -len(self) <= (place := operator.index(place)) < len(self):
            raise IndexError(f"there is no window {place}: the dataset has {len(self)} steps")
        core, index, window = self._core, self._core.index, {}
        row = core.store.nth(place % len(self))
        number = episodes_of(index, row)
        start, stop = index.starts[number : number + 2] + number  # the episode's first and last entry
        leaves = len(core.config.observations.leaves)
        for name, layout, first_leaf, entries in (
            ("obs", core.config.observations, 0, row + number + self._behind),
            ("action", core.config.actions, leaves, row + number + self._ahead),
        ):
            nearest = np.minimum(np.maximum(entries, start), stop)
            with core.lock:
                columns = [index.column(first_leaf + i, nearest) for i in range(len(layout.leaves))]
            window[name], window[f"{name}_mask"] = nested(layout, columns), entries == nearest
        return window
