"""Time limits that do not run while this process is stopped."""

from __future__ import annotations

import time


class Countdown:
    """A limit on a wait for another process, to be looked at every few hundredths of a second.

    No clock of the system stands still between SIGSTOP and SIGCONT. So a gap between two looks, in which the other
    process may have been stopped with us, counts as no more than a tenth of the limit, or 0.1 s.
    """

    def __init__(self, seconds: float) -> None:
        self._left, self._longest_gap = seconds, max(0.1, seconds / 10)
        self._looked = time.monotonic()

    def over(self, extra: float = 0.0) -> bool:
        """Whether the time is up, and `extra` seconds more."""
        last, self._looked = self._looked, time.monotonic()
        self._left -= min(self._looked - last, self._longest_gap)
        return self._left + extra <= 0
