"""A replay buffer's counters."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

RECENT_CALLS = 16


@dataclass(frozen=True)
class ReplayStats:
    """A snapshot from `ReplayBuffer.stats()`. A figure that does not apply, or has no data yet, is None."""

    capacity: int
    stored: int
    eligible: int  # stored rows that can still be drawn
    added: int
    sampled: int  # steps, counted as a limiter counts them
    evicted: int  # cleared rows included
    nbytes: int
    disk_bytes: int
    evicting: bool  # whether any row has left yet
    evicted_uses_mean: float | None  # how often evicted rows had been drawn
    evicted_unused: int  # evicted rows that had never been drawn
    stale_updates: int  # priority updates skipped because their row had left
    version: int
    beta: float | None
    # The rest describe the rows drawn by the last 16 sample calls, as they were when drawn.
    priority_mean: float | None
    priority_max: float | None
    uses_mean: float | None
    uses_max: float | None
    staleness_mean: float | None
    staleness_max: float | None


class Draws:
    """What sampling has done. It only keeps references to arrays that it had made anyway; `summary` does the work."""

    def __init__(self) -> None:
        self.sampled = self.stale_updates = 0
        self.restored: dict[str, float | None] = {}  # a checkpoint's summary, which stands until the next draw
        self._recent: deque[tuple[np.ndarray, int, np.ndarray | None]] = deque(maxlen=RECENT_CALLS)

    def note(self, steps: int, records: np.ndarray, version: int, priorities: np.ndarray | None) -> None:
        self.sampled += steps
        self._recent.append((records, version, priorities))

    def summary(self) -> dict[str, Any]:
        series = {
            "priority": [priorities for _, _, priorities in self._recent if priorities is not None],
            "uses": [records["uses"] for records, _, _ in self._recent],
            "staleness": [version - records["version"] for records, version, _ in self._recent],
        }
        figures = {}
        for name, arrays in series.items():
            for key, reduce in ((f"{name}_mean", np.mean), (f"{name}_max", np.max)):
                earlier = None if self._recent else self.restored.get(key)
                figures[key] = float(reduce(np.concatenate(arrays))) if arrays else earlier
        return figures
