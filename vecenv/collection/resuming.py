"""A collector's state: its envs, their episodes under way, and where those have got to in the buffer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv import states
from vecenv.buffers.base import Buffer
from vecenv.collection import memory
from vecenv.collection.driver import Driver
from vecenv.resume import layers, version1
from vecenv.resume.snapshots import Tracker, saves_itself
from vecenv.runner import VectorEnv
from vecenv.runner.vector_env import loader_of, state_within_run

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
        return ["the state was saved beside a sharded buffer, whose open segments are cut. The episodes go on"]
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


def track(envs: Any) -> Tracker:
    """Of the vector wrappers, and of another library's envs if they save themselves."""
    return layers.tracker(_saved_layers(envs), outside=[envs.unwrapped])


def save(driver: Driver, tracker: Tracker, collecting: bool) -> tuple[dict[str, Any], states.State | None]:
    """The content of a `Collector`'s state, and the state of its runner."""
    envs = driver.envs
    base = envs.unwrapped
    content = {
        "identity": _identity(envs),
        "progress": driver.progress(),
        "turn": driver.turn(with_obs=bool(tracker.roots)),
        "segments": driver.recorder.saved(),
        "buffer": fingerprint(driver.buffer),
        "layers": tracker.take(),
    }
    if not isinstance(base, VectorEnv):
        return content, None
    return content, state_within_run(base) if collecting else base.state_dict()


def loader(driver: Driver, tracker: Tracker, content: Mapping[str, Any], allow_pickle: bool) -> Loader:
    """Refuses a state of other envs before anything has changed."""
    envs = driver.envs
    states.require_same(content["identity"], _identity(envs), "this Collector")
    memory.require_fit(driver.initial_state, content["progress"])
    load_runner = None if content["envs"] is None else loader_of(envs.unwrapped, content["envs"], allow_pickle)

    def load() -> list[str]:
        progress, turn = content["progress"], content["turn"]
        driver.forget()
        if load_runner is not None and envs is envs.unwrapped:
            obs, restored = load_runner()
            exact, infos, notes = restored.exact, restored.infos, [restored.warning] if restored.warning else []
        else:
            obs, (same, notes) = turn["obs"], _load_layers(driver, tracker, content, load_runner)
            exact, infos = np.full(envs.num_envs, same), [{}] * envs.num_envs
            progress = [one | {"whole": one["whole"] and same and obs is not None} for one in progress]
        mismatch = other_buffer(driver.buffer, content["buffer"])
        notes = [*notes, *mismatch, *driver.recorder.load(content["segments"], exact, linked=not mismatch)]
        driver.go_on(obs, progress, exact, infos, turn)
        return notes

    return load


def _load_layers(
    driver: Driver, tracker: Tracker, content: Mapping[str, Any], load_runner: Any
) -> tuple[bool, list[str]]:
    """Under vector wrappers, or another library's envs. Says whether the episodes go on, which all do or none."""
    envs, own = driver.envs, _saved_layers(driver.envs)
    asked = load_runner is None and saves_itself(envs.unwrapped)
    if content["progress"][0]["seed"] is None:  # else the run had yet to begin, with that seed
        driver.reset_unseen(content["turn"]["last_seed"])  # wrappers and other libraries refuse a step before a reset
    if content["version"] == 1:
        version1.load_layers(own, content["layers"])
        left = [*content["unsaved"], *sorted(own.keys() ^ content["layers"].keys())]
    else:
        left = sorted({*content["layers"]["unsaved"], *tracker.restore(content["layers"])})
    notes = []
    if left:
        notes.append(
            f"the state does not cover {', '.join(left)}. Give a wrapper state_dict and load_state_dict methods"
        )
    if load_runner is not None:
        restored = load_runner()[1]
        if restored.warning:
            rest = ". Under a vector wrapper, so will all the others" * bool(restored.exact.any())
            notes.append(restored.warning + rest)
        return bool(restored.exact.all()), notes
    if not asked:
        notes.append(
            f"{type(envs.unwrapped).__name__} cannot be saved, so its envs start afresh with new seeds, without the "
            "attributes set on them or their own wrappers' running statistics. Use vecenv.make(..., resumable=True)"
        )
    return asked, notes


def _saved_layers(envs: Any) -> layers.Layers:
    asked = not isinstance(envs.unwrapped, VectorEnv) and saves_itself(envs.unwrapped)
    return layers.of(envs) if asked else layers.wrappers(envs)


def _identity(envs: Any) -> dict[str, Any]:
    base = envs.unwrapped
    name = getattr(getattr(base, "spec", None), "id", None) or type(base).__name__
    return {
        "envs": "a vecenv runner" if isinstance(base, VectorEnv) else name,
        "num_envs": envs.num_envs,
        "observation_space": states.described(envs.single_observation_space),
        "action_space": states.described(envs.single_action_space),
    }
