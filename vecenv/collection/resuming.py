"""A collector's state: its envs, their episodes under way, and where those have got to in the buffer."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError

from vecenv.buffers.base import Buffer
from vecenv.collection import memory
from vecenv.collection.driver import Driver
from vecenv.data import states
from vecenv.resume import layers, version1
from vecenv.resume.outside import Outside
from vecenv.resume.snapshots import saves_itself
from vecenv.runner import VectorEnv

Loader = Callable[[], list[str]]  # loads what has been checked, and returns what the user must be told


def fingerprint(buffer: Any) -> dict[str, int] | None:
    """Empty for a buffer in other processes."""
    if not isinstance(buffer, Buffer):
        return None if buffer is None else {}
    return buffer.core.fingerprint()  # type: ignore[no-any-return]


def other_buffer(buffer: Any, saved: dict[str, int] | None) -> list[str]:
    """A warning, unless this is the buffer that had the `saved` fingerprint, or there was none."""
    if saved is None:
        return []
    if not saved:
        return ["the state was saved beside a dataset or sharded buffer, whose open segments are cut. Episodes go on"]
    found = "there is no such buffer here"
    if isinstance(buffer, Buffer):
        if buffer.core.matches(saved):
            return []
        end = buffer.core.fingerprint()["end"]
        found = f"this one has had {'other rows' if end == saved['end'] else end}"
    return [
        f"the buffer is not the one saved beside the state: that had had {saved['end']} rows, and {found}. Its open "
        "segments are cut. Save both with no collecting in between, and load the buffer before the state"
    ]


class CollectorStates:
    """Saves and loads a `Collector`. Its layers are the vector wrappers, and a foreign env that saves itself."""

    def __init__(self, driver: Driver) -> None:
        self._driver, envs = driver, driver.envs
        self._base = base = envs.unwrapped
        self._runner = base if isinstance(base, VectorEnv) else None
        self._asked = self._runner is None and saves_itself(base)
        self._layers = layers.of(envs) if self._asked else layers.wrappers(envs)
        self._tracker = layers.tracker(self._layers, outside=[driver] if self._asked else [driver, base])
        self._outside = Outside(self._layers.values(), self._tracker.made_with("object", "function"))
        tying = {name: one for name, one in self._layers.items() if name != "RecordEpisodeStatistics"}
        self._tying = layers.tracker(tying, outside=[driver, base, *self._layers.values()])
        self._as_made = states.checksum(self._tying.take()["nodes"])

    def save(self, collecting: bool) -> tuple[dict[str, Any], states.State | None]:
        """The content of the state, and the state of the runner."""
        driver, snapshot = self._driver, self._tracker.take()
        snapshot["unsaved"] += self._outside.changed()
        for note in self._shortfalls(snapshot["unsaved"]):
            warnings.warn(note, stacklevel=4)
        content = {
            "identity": _identity(driver.envs),
            "progress": driver.progress(),
            "turn": driver.turn(with_obs=bool(self._layers)),
            "segments": driver.recorder.saved(),
            "buffer": fingerprint(driver.buffer),
            "snapshot": snapshot,
            # Whether the wrappers let one env start afresh without any effect on the others.
            "independent": not snapshot["own"] and states.checksum(self._tying.take()["nodes"]) == self._as_made,
        }
        if self._runner is None:
            return content, None
        try:
            return content, self._runner.state_dict()
        except AlreadyPendingCallError:
            if not collecting:
                raise
            return content, self._runner.states.save_unasked()  # its steps that are in flight are left alone

    def loader(self, content: Mapping[str, Any], allow_pickle: bool) -> Loader:
        """Refuses a state of other envs before anything has changed."""
        driver = self._driver
        states.require_same(content["identity"], _identity(driver.envs), "this Collector")
        memory.require_fit(driver.initial_state, content["progress"])
        load_runner = None if self._runner is None else self._runner.state_loader(content["envs"], allow_pickle)

        def load() -> list[str]:
            progress, turn = content["progress"], content["turn"]
            driver.forget()
            if load_runner is not None and not self._layers and not _layer_names(content):
                obs, restored = load_runner()
                exact, infos, notes = restored.exact, restored.infos, [restored.warning] if restored.warning else []
            else:
                exact, notes = self._load_layers(content, load_runner)
                obs, infos = turn["obs"], [{}] * len(exact)
                if obs is None or not exact.any():
                    progress = [one | {"whole": False} for one in progress]
                elif not exact.all():
                    obs, infos = driver.reset_lost(obs, ~exact)
            mismatch = other_buffer(driver.buffer, content["buffer"])
            notes = [*notes, *mismatch, *driver.recorder.load(content["segments"], exact, linked=not mismatch)]
            driver.go_on(obs, progress, exact, infos, turn)
            return notes

        return load

    def _load_layers(self, content: Mapping[str, Any], load_runner: Any) -> tuple[np.ndarray, list[str]]:
        """Returns the mask of the envs whose episodes go on, and what the user must be told."""
        if content["progress"][0]["seed"] is None:  # else the run had yet to begin, with that seed
            self._driver.reset_unseen(content["turn"]["last_seed"])  # wrappers and others refuse a step before a reset
        if content["version"] > 1:
            left = [*content["snapshot"]["unsaved"], *self._tracker.restore(content["snapshot"])]
        else:
            version1.load_layers(self._layers, content["layers"])
            left = content["unsaved"]
        notes = self._shortfalls([*dict.fromkeys([*left, *sorted(self._layers.keys() ^ _layer_names(content))])])
        exact = np.full(self._base.num_envs, not notes)
        if load_runner is not None:
            restored = load_runner()[1]
            exact &= restored.exact
            notes += [restored.warning] if restored.warning else []
        if exact.any() and not exact.all() and not content.get("independent"):
            exact[:] = False
            notes.append("a vector wrapper keeps state that all the envs share, so all of them start afresh")
        return exact, notes

    def _shortfalls(self, paths: list[str]) -> list[str]:
        notes = []
        if paths:
            notes.append(
                f"the state does not cover {', '.join(paths)}, so a run that loads it starts fresh episodes. Give the "
                "vector wrapper state_dict and load_state_dict methods"
            )
        if self._runner is None and not self._asked:
            notes.append(
                f"{type(self._base).__name__} cannot be saved, so after a load its envs start afresh with new seeds, "
                "without the attributes set on them or their own wrappers' running statistics. Use vecenv.make(..., "
                "resumable=True)"
            )
        return notes


def _layer_names(content: Mapping[str, Any]) -> set[str]:
    return set(content["snapshot"]["roots"] if content["version"] > 1 else content["layers"])


def _identity(envs: Any) -> dict[str, Any]:
    base = envs.unwrapped
    name = getattr(getattr(base, "spec", None), "id", None) or type(base).__name__
    return {
        "envs": "a vecenv runner" if isinstance(base, VectorEnv) else name,
        "num_envs": envs.num_envs,
        "observation_space": states.described(envs.single_observation_space),
        "action_space": states.described(envs.single_action_space),
    }
