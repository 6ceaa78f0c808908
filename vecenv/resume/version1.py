"""Reading an env's part of a state of version 1, which held its open episode, its calls and some of its wrappers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from vecenv.data.packing import Packer, pack_data, snapshot
from vecenv.resume import layers
from vecenv.resume.journal import Record, RecordedCall, action_rows
from vecenv.resume.snapshots import saves_itself
from vecenv.resume.tracked import TrackedEnv


def upgraded(saved: dict[str, Any], allow_pickle: bool) -> dict[str, Any]:
    """With the keys that every version has."""
    calls = [*saved["standing"], *(order[1:] for order in saved.get("orders", ()))]
    if (methods := {name for kind, name, _ in calls if kind not in ("set", "reset")}) and not allow_pickle:
        raise ValueError(
            f"state is of version 1, and loading it would call the envs' {', '.join(sorted(map(repr, methods)))} "
            "again; if you trust it, pass allow_pickle=True. Nothing was loaded"
        )
    kept = {name: saved[name] for name in ("name", "seed", "episode", "reset_options", "new_seeds") if name in saved}
    return kept | {
        "version1": saved,
        "attributes": {name: value for kind, name, value in calls if kind == "set"},
        "unresumable_reason": None if "obs" in saved else saved["gap"],
    }


def prepare(tracked: TrackedEnv, saved: dict[str, Any], record: Record, pack: Packer) -> None:
    """Bring the env to just before its episode's reset, and give the record what followed."""
    _repeat(tracked, saved["standing"])
    load_layers(layers.of(tracked.env), saved["memory"] or {})
    orders = [(0, "reset", "reset", saved["options"]), *saved["orders"]]
    episode = dataclasses.replace(record, episode=record.episode - sum(order[1] == "reset" for order in orders))
    for step, kind, name, value in orders:
        episode.episode += kind == "reset"
        record.calls.append((step, _call(kind, name, pack(value))._replace(seed=episode.episode_seed())))
    record.actions, record.unresumable_reason = list(action_rows(saved["actions"], saved["steps"])), None


def finish(tracked: TrackedEnv, saved: dict[str, Any]) -> None:
    """After the episode has been played."""
    every = layers.of(tracked.env)
    load_layers(every, saved["layers"])
    for (name, key), (kind, value) in saved.get("drift", {}).items():
        own: Any = vars(every[name]) if name in every else {}
        if kind == "object" and key in own:
            vars(own[key]).update({name: _thawed(*held) for name, held in value.items()})
        elif kind == "mapping" and key in own:
            own[key].clear()
            own[key].update(dict(value))
        elif kind not in ("object", "mapping"):
            own[key] = _thawed(kind, value)


def ask(tracked: TrackedEnv, saved: dict[str, Any], seed: int) -> str | None:
    """For an env that saves itself. Returns why it cannot go on, if it cannot."""
    every = layers.of(tracked.env)
    if every.keys() != saved["layers"].keys() or saved["unsaved"]:
        return f"was saved without {', '.join([*saved['unsaved'], *(every.keys() ^ saved['layers'].keys())])}"
    _repeat(tracked, saved["standing"])
    with layers.without_recorders(tracked.env):
        tracked.env.reset(seed=seed)  # wrappers refuse a step before a reset
    load_layers(every, saved["layers"])
    return None


def put_back_what_lasts(tracked: TrackedEnv, saved: dict[str, Any]) -> None:
    _repeat(tracked, [*saved["standing"], *(order[1:] for order in saved.get("orders", ()))])
    load_layers(layers.wrappers(tracked.env), saved.get("layers", {}))


def load_layers(named: layers.Layers, saved: Mapping[str, Any]) -> None:
    """From the inside out. Layers that only one side has are passed over."""
    for name, layer in reversed(named.items()):
        state = snapshot(saved.get(name, {}))
        if "own" in state and saves_itself(layer):
            layer.load_state_dict(state["own"])
        for key, (kind, value) in state.get("attributes", {}).items():
            layer.__dict__[key] = _thawed(kind, value)


def _call(kind: str, name: str, value: Any) -> RecordedCall:
    return RecordedCall(kind if kind in ("set", "reset") else "call", name, value)


def _repeat(tracked: TrackedEnv, calls: Iterable[Any]) -> None:
    for kind, name, value in calls:
        if kind == "set":
            tracked.repeat(_call(kind, name, pack_data(value)))
        elif kind not in ("reset", "query"):
            with contextlib.suppress(Exception):  # it may need an episode under way, and then did not outlast its own
                tracked.repeat(_call(kind, name, pack_data(value)))


def _thawed(kind: str, value: Any) -> Any:
    if kind == "statistics":
        vars(statistics := RunningMeanStd()).update(value)
        return statistics
    if kind == "generator":
        (generator := np.random.Generator(np.random.PCG64())).bit_generator.state = value
        return generator
    return deque(*value) if kind == "deque" else value
