"""A dataset as the buffers' reading code sees it: a core whose store lies on disk, and whose draws are uniform."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.buffers.columns.values import warn
from vecenv.buffers.config import require_readable
from vecenv.buffers.core import ReplayCore, require_held
from vecenv.buffers.dataset.files import DamagedFile, Part, contents_of
from vecenv.buffers.dataset.index import Index
from vecenv.buffers.dataset.recording import Recording
from vecenv.buffers.dataset.store import DiskStore, episodes_of
from vecenv.buffers.sampling.samplers import Sampler
from vecenv.errors import NotEnoughData


class DiskSampler(Sampler):
    def __init__(self, store: Any, rng: np.random.Generator) -> None:
        super().__init__(store.rows, rng, None)
        self._store: DiskStore = store

    def eligible(self) -> int:
        return self._store.size

    def can_draw(self, count: int, within: slice | None = None) -> bool:
        return bool(self._places(within))

    def propose(self, count: int, within: slice | None) -> np.ndarray:
        if not (places := self._places(within)):
            return np.empty(0, np.int64)
        return self._store.nth(places.start + places.step * self.rng.integers(len(places), size=count))

    def candidates(self, within: slice | None) -> tuple[np.ndarray, np.ndarray]:
        places = self._places(within)
        return self._store.nth(np.arange(places.start, places.stop, places.step)), np.ones(len(places))

    def use(self, slots: np.ndarray) -> None:
        """Draws are not counted."""

    def _places(self, within: slice | None) -> range:
        return range(self._store.size)[within or slice(None)]


class DatasetCore(ReplayCore):
    store: Any  # a `DiskStore`

    def __init__(self, index: Index, chosen: np.ndarray, seed: Any = None) -> None:
        self.index, self.chosen = index, chosen
        self.recording: Recording | None = None
        self._taken = 0  # of its parts
        super().__init__(index.header.config)
        self.rng.bit_generator.state = np.random.PCG64(seed).state

    def __len__(self) -> int:
        return int(self.store.size)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy reads the same files, and appends nothing."""
        with self.lock:
            return DatasetCore, (self.index, self.chosen), {"copies": self.copies, "rng": self.rng.bit_generator.state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.copies, self.rng.bit_generator.state = state["copies"], state["rng"]

    def view(self, index: Index, chosen: np.ndarray) -> DatasetCore:
        """It has this core's lock, which guards the index that they share, and draws of its own."""
        with self.lock:
            view = DatasetCore(index, chosen, self.rng.integers(1 << 62))
        view.lock = self.lock
        return view

    def new_store(self) -> Any:
        return DiskStore(self.index, self.chosen)

    def new_sampler(self, store: Any, rng: np.random.Generator) -> Sampler:
        return DiskSampler(store, rng)

    def catch_up(self) -> None:
        """Take in the episodes that this process has written since. They come last, so no id changes."""
        if self.recording is None or self.recording.written == self._taken:
            return
        with self.lock:
            paths = [*map(self.recording.path_of, range(self._taken, written := self.recording.written))]
            index = Index(self.index.header, [*self.index.parts, *(Part(path, contents_of(path)) for path in paths)])
            store = DiskStore(index, np.append(self.chosen, index.complete[len(self.chosen) :]))
            sampler = self.new_sampler(store, self.rng)
            vars(self).update(index=index, chosen=store.chosen, store=store, sampler=sampler, _runs={}, _taken=written)

    def ids_of_episode(self, key: int) -> np.ndarray:
        """Of the episode for whose steps a writer returned this key."""
        if self.recording is not None and self.index.numbers(np.array([key]))[0] < 0:
            self.recording.flush()
            self.catch_up()
        with self.lock:
            (number,) = self.index.numbers(np.array([key])).tolist()
            return self.store.ids_of(number) if number >= 0 else np.empty(0, np.int64)

    def require_stored(self, ids: np.ndarray) -> None:
        require_held(ids, range(self.store.rows.end), "the dataset")
        numbers = episodes_of(self.index, ids)
        for number in numbers[~self.chosen[numbers]][:1].tolist():
            self.index.require_intact(number)
            raise IndexError(f"id {ids[numbers == number][0]} belongs to an episode that this view leaves out")

    def episode_ids(self) -> list[np.ndarray]:
        return [self.store.ids_of(number) for number in self.store.whole]

    def draw_episodes(self, count: int) -> list[np.ndarray]:
        if not len(self.store.whole):
            self.feeders.require_fed()
            raise NotEnoughData(f"cannot draw {count} episodes: the dataset has no whole one")
        require_readable(self.config, count, {})
        numbers = self.rng.choice(self.store.whole, count)
        require_readable(self.config, int(self.index.episodes["length"][numbers].sum()), {})
        return [self.store.ids_of(number) for number in numbers]


def without_damaged(index: Index, chosen: np.ndarray, suspects: np.ndarray, notes: list[str]) -> np.ndarray:
    """`chosen`, less those of the `suspects` that cannot be read. It warns of them, and of the `notes`."""
    kept, by_file = chosen.copy(), {}
    for number in suspects.tolist():
        try:
            index.require_intact(number)
        except DamagedFile as error:
            kept[number], by_file[error.path] = False, error.damage
    if notes := [*notes, *(f"{path} is damaged: {damage}" for path, damage in by_file.items())]:
        warn(f"{'. '.join(notes)}. {kept.sum()} episodes can be read, and {(kept != chosen).sum()} more are left out")
    return kept
