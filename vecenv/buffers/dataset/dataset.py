"""The dataset."""

from __future__ import annotations

import functools
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer
from vecenv.buffers.config import Config, Path
from vecenv.buffers.dataset import files
from vecenv.buffers.dataset.core import DatasetCore, without_damaged
from vecenv.buffers.dataset.episodes import add_episode
from vecenv.buffers.dataset.frames import CODECS
from vecenv.buffers.dataset.index import Index
from vecenv.buffers.dataset.recording import Recording
from vecenv.buffers.dataset.windows import Windows
from vecenv.buffers.dataset.writer import DatasetWriter
from vecenv.buffers.limits.feeders import Feeders
from vecenv.buffers.reader import Replay
from vecenv.buffers.sampling import forks
from vecenv.buffers.store.provenance import Seeds
from vecenv.data.episodes import Episode
from vecenv.system.interrupts import deferred
from vecenv.system.replacing import replacing


class Dataset(Replay):
    """Episodes in a folder, read in place as a replay buffer is. It is thread-safe, and other processes can share it.

    With `append`, it also takes a buffer's place under a collector. Any number of processes may append at once. It
    shows the episodes that had ended when it was opened, and those that it adds itself. `seed` is for draws. No code
    in the folder runs unless `allow_pickle`.

    Notes:
    - Frames are encoded by a thread, in the actors where there are any. Under `Actors`, an episode's last step includes
      the reset that follows it, and a seed repeats each env's episodes, but not their order.
    - "exact" is Zstandard, of a frame or of what sets it apart from an earlier one, for arrays from 1 kB. "video" takes
      any uint8 array of 3 channels, first or last, and at least 32 x 32.
    - An info, an extra or a space that only pickle can hold needs `allow_pickle`. In an episode's record, such a value
      is kept as its `repr`.
    """

    def __init__(
        self, path: Path, append: bool = False, *, seed: int | None = None, allow_pickle: bool = False
    ) -> None:
        if not isinstance(append, (bool, np.bool_)):
            raise TypeError(f"append must be True or False, got {append!r}")
        self.path = os.path.abspath(os.fsdecode(path))
        header, notes = files.Header.read(self.path, allow_pickle), list[str]()
        index = Index(header, files.find_parts(self.path, header, notes))
        chosen = without_damaged(index, np.ones(len(index.episodes), bool), index.suspects(), notes)
        self._core = DatasetCore(index, chosen, None if seed is None else integer("seed", seed, 0))
        forks.send_apart(type(self))
        if append:
            if not os.access(self.path, os.W_OK):
                raise PermissionError(f"cannot append to {self.path}, which is read-only; open it with append=False")
            recording = Recording(self.path, header, index.parts)
            self._core.recording, self._core.seeds = recording, recording.seeds
            weakref.finalize(self, recording.abandon).atexit = False

    @classmethod
    def create(
        cls,
        path: Path,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        images: str = "exact",
        reward_space: spaces.Box | None = None,
        info_keys: Any = (),
        exist_ok: bool = False,
        seed: int | None = None,
        allow_pickle: bool = False,
    ) -> Dataset:
        """A new dataset, open for appending. The spaces, which are one env's, and `info_keys` are as a buffer's.

        With `images="video"`, RGB observations are lossy H.264; all else is always exact. With `exist_ok`, one that
        was created alike is appended to, so that every task of a job can make this same call.
        """
        if images not in ("exact", "video"):
            raise ValueError(f"images must be 'exact' or 'video' (lossy), got {images!r}")
        config = Config(1, observation_space, action_space, reward_space=reward_space, info_keys=info_keys, seed=seed)
        header, folder = files.Header.of(config, images), os.path.abspath(os.fsdecode(path))
        for name, leaf in zip(header.codecs, header.leaves, strict=True):
            if name in CODECS:
                CODECS[name](leaf)  # a missing extra fails here, and leaves no folder
        os.makedirs(folder, exist_ok=True)
        if not os.path.exists(name := os.path.join(folder, files.HEADER)):
            with replacing(name) as file:
                file.write(files.sealed(header.content))
            allow_pickle = True  # what it reads, this process has written
        elif not exist_ok:
            raise FileExistsError(f"{folder} is a dataset already. To add to it, pass exist_ok=True")
        if differences := files.Header.read(folder, allow_pickle).differences(header):
            raise ValueError(
                f"the dataset at {folder} has another {'; and another '.join(differences)}. Name another folder, or "
                "add to it as it is with Dataset(path, append=True)"
            )
        return cls(folder, True, seed=seed, allow_pickle=allow_pickle)

    @property
    def core(self) -> DatasetCore:  # type: ignore[override]
        self._core.catch_up()
        return self._core

    @property
    def feeders(self) -> Feeders:
        return self._core.feeders

    @property
    def seeds(self) -> Seeds:
        return self._core.seeds

    @property
    def images(self) -> str:
        """How RGB observations are stored: "exact" or "video"."""
        return str(self._core.index.header.images)

    @property
    def disk_bytes(self) -> int:
        """Of all the episodes' files, whatever a view leaves out."""
        return sum(part.contents["size"] for part in self.core.index.parts)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} steps and {len(self.core.store.whole)} whole episodes at {self.path}>"

    def __enter__(self) -> Dataset:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Write all that is left, with unfinished episodes as cut segments, and take no more. It can still be read."""
        if self._core.recording is not None:
            self._core.recording.close()
        with self._core.lock:
            self._core.index.close()

    # Writing

    @property
    def recording(self) -> Recording:
        """For vecenv's own modules."""
        if self._core.recording is None:
            raise RuntimeError(
                f"this dataset is only for reading. To add to it, use Dataset({self.path!r}, append=True)"
            )
        return self._core.recording

    def writer(self) -> DatasetWriter:
        """A new set of streams into this dataset, as a buffer's `writer` is. `append` returns no row ids."""
        return self.recording.writer()

    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: Any = None,
        terminated: bool = True,
        *,
        truncated: bool | None = None,
        info: Any = None,
        extras: Any = None,
        env_id: int = 0,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        final_info: dict[str, Any] | None = None,
    ) -> None:
        """Write an episode of T actions, which is on disk when this returns. Each argument has time as its first axis.

        `obs` and `info` have T + 1 rows, or T if the last observation is unknown. The last step's `next_obs` then
        repeats its `obs`, and has `next_info["obs_unknown"]`. Rewards are 0 unless given. An episode that is not
        `terminated` is `truncated`, unless that is False too, which makes it a cut segment.
        """
        record = {"seed": seed, "options": options, "final_info": final_info}
        ending = terminated, not terminated if truncated is None else truncated
        add_episode(self.recording, integer("env_id", env_id, 0), obs, action, reward, ending, info, extras, record)

    # Reading

    def ids(self) -> np.ndarray:
        """The ids of all steps, episode by episode. A view has the ids of the dataset that it was made from."""
        store = self.core.store
        return np.asarray(store.nth(np.arange(store.size)))

    def records(self) -> Iterator[Episode]:
        """The record of each whole episode, in the order of `episodes()`. No frame is read."""
        store = self.core.store
        for place, number in enumerate(store.whole.tolist()):
            _, length, env_id, terminated, *_ = store.index.episodes[number].tolist()
            ids = store.ids_of(number)
            with self._core.lock:
                told = store.index.record(number)
                if (total := told.get("total_reward")) is None:
                    total = store.rows.field["reward"][ids].sum(axis=0, dtype=np.float64)
            total, final_info = total if np.ndim(total) else float(total), told.get("final_info") or {}
            job = place if told.get("index") is None else told["index"], told.get("seed"), told.get("options")
            yield Episode(*job, env_id, length, total, terminated > 0, final_info, ids)

    def filter(self, keep: Callable[[Episode], Any]) -> Dataset:
        """A view of the whole episodes whose records pass `keep`. It copies nothing, and does not grow."""
        if not callable(keep):
            raise TypeError(
                f"filter takes a function of an Episode, such as lambda e: e.total_reward > 0, got {keep!r}"
            )
        firsts = [episode.ids[0] for episode in self.records() if episode.ids is not None and keep(episode)]
        index = self.core.index
        return self._view(index, np.isin(index.starts[:-1], firsts))

    def verified(self) -> Dataset:
        """Check every stored byte, warn of each damaged file by name, and return a view of what can be read."""
        store = self.core.store
        with self._core.lock:
            return self._view(store.index, without_damaged(store.index, store.chosen, store.numbers, []))

    def windows(self, obs: int = 1, action: int = 1) -> Windows:
        """For each step, a dict of the last `obs` observations up to its own, and `action` actions from its own on.

        At an episode's edges the nearest entry is repeated, and `obs_mask` or `action_mask` is False.
        """
        store = self.core.store
        return Windows(self._view(store.index, store.chosen).core, obs, action)

    def _view(self, index: Index, chosen: np.ndarray) -> Dataset:
        view = object.__new__(type(self))
        view.path, view._core = self.path, self._core.view(index, chosen)
        return view

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_core": self.core}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        forks.send_apart(type(self))


def imported(path: Path, episodes: Iterable[dict[str, Any]], **options: Any) -> Dataset:
    """A new dataset, from the arguments of `add_episode` for each. If that fails, no half is left to pass for it."""
    if os.path.exists(path) and os.listdir(path):
        raise FileExistsError(f"path={os.fspath(path)!r} exists already. Name a new folder")
    try:
        with Dataset.create(path, **options) as data, deferred() as allow:
            for episode in episodes:
                allow(functools.partial(data.add_episode, **episode))
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise
    return data
