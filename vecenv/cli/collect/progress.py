"""`vecenv collect --resume`: collecting in slices, and a pair of files that belong together wherever a kill lands.

The state file is replaced first, and holds both the new state and the one before. The buffer's file is replaced second.
So whichever buffer is found, one of the two states has its fingerprint.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vecenv.buffers import ReplayBuffer
from vecenv.cli.targets import UsageError
from vecenv.collection import resuming
from vecenv.collection.stats import CollectStats, Totals

# Steps of each env between two looks at the clock and the signals. Fixed, since the order of actors' rows follows it.
_ROUNDS = 32


class Progress:
    """`flags` are those that a later run must repeat."""

    def __init__(self, out: Path, flags: dict[str, Any], seconds: float) -> None:
        self._out, self._flags, self._seconds = out, flags, seconds
        self._path = out.with_name(f"{out.name}.state")
        self._last: dict[str, Any] | None = None  # the entry that belongs to the buffer's file
        self._totals = Totals()
        self._episodes = 0

    def buffer(self, new: ReplayBuffer) -> ReplayBuffer:
        """The saved buffer, with at least the room of the `new` one; or that, where there is none."""
        if not self._out.exists():
            return new
        try:
            entries = json.loads(self._path.read_text())
            buffer = ReplayBuffer.load(self._out, allow_pickle=True)  # the env's own spaces may need it
            self._last = next((one for one in entries if not resuming.other_buffer(buffer, one["buffer"])), None)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise self._refusal(f"it and {self._path.name!r} cannot both be read ({error})") from error
        if self._last is None:
            raise self._refusal(f"{self._path.name!r} was saved beside another buffer")
        for name, value in self._flags.items():
            if (saved := self._last["flags"].get(name)) != value:
                raise self._refusal(f"it was collected with {name}={saved!r}, and this run has {name}={value!r}")
        if new.capacity <= buffer.capacity:
            return buffer
        state = buffer.state_dict()
        state["header"]["options"]["capacity"] = new.capacity
        new.load_state_dict(state)
        return new

    def load(self, collector: Any) -> None:
        if self._last is not None:
            try:
                collector.load_state_dict(self._last["collector"], allow_pickle=True)
            except ValueError as error:
                raise self._refusal(str(error)) from error
            self._totals.load(self._last["totals"])
            self._episodes = len(self._last["totals"]["episodes"])

    def collect(
        self, collector: Any, num_envs: int, steps: int | None, episodes: int | None, stopped: Callable[[], Any]
    ) -> CollectStats:
        """Until the amount is reached, earlier runs' included, or `stopped()`. Saves at intervals and at the end."""
        totals, due = self._totals, time.monotonic() + self._seconds
        before, wanted = totals.steps, steps or episodes or 0

        def done() -> int:
            return totals.steps if steps else self._episodes

        with (
            totals.timing(),
            tqdm(total=wanted, initial=min(done(), wanted), unit="step" if steps else "episode") as bar,
        ):
            while (left := wanted - done()) > 0 and not stopped():
                amount = {"steps": min(left, _ROUNDS * num_envs)} if steps else {"episodes": min(left, num_envs)}
                stats = collector.collect(**amount)
                stats.final_infos = [{}] * len(stats.final_infos)
                totals.add(stats)
                self._episodes += len(stats.final_infos)
                bar.update(min(done(), wanted) - bar.n)
                if time.monotonic() > due:
                    self._save(collector)
                    due = time.monotonic() + self._seconds
        if totals.steps > before:
            self._save(collector)
        stats = totals.take()
        stats.steps_per_second = (stats.steps - before) / stats.seconds
        return stats

    def _save(self, collector: Any) -> None:
        entry = {"flags": self._flags, "totals": self._totals.saved(), "collector": collector.state_dict()}
        entry["buffer"] = resuming.fingerprint(collector.buffer)
        draft = self._path.with_name(f".{self._path.name}.partial")
        with draft.open("w") as file:
            json.dump([entry, self._last] if self._last else [entry], file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
        collector.buffer.save(self._out)
        self._last = entry

    def _refusal(self, why: str) -> UsageError:
        return UsageError(f"--resume cannot go on from {str(self._out)!r}: {why}. Delete it, or give another --out")
