"""A rollout buffer's state: the arrays of a checkpoint, in the plain envelope of `vecenv.data.states`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv.arguments import integer
from vecenv.buffers.checkpoint import containers
from vecenv.buffers.checkpoint.contents import Export, Import
from vecenv.buffers.checkpoint.state import Refused, explaining, pickle_notice
from vecenv.buffers.columns.values import warn
from vecenv.buffers.config import Config
from vecenv.buffers.core import Estimates, RolloutCore
from vecenv.buffers.store.provenance import Seeds
from vecenv.data import codec, states
from vecenv.system.interrupts import deferred

_KIND = "RolloutBuffer"


def to_state(core: RolloutCore) -> states.State:
    with core.lock:
        contents = Export(core.store, None)
        saved = containers.write_dict({"contents": contents.description()}, contents.arrays()) | _rest(core)
    if contents.pickled:
        warn(pickle_notice("the state", contents.pickled))
    return states.sealed(_KIND, saved)


def restore(core: RolloutCore, state: Any, allow_pickle: bool) -> None:
    """Replace the contents. If anything fails, the buffer keeps those it had."""
    content = states.opened(_KIND, state, allow_pickle)
    states.require_same(content, _identity(core.config), "this buffer")
    with explaining("state"):
        adopt = _read(core, content, containers.DictSource(content), allow_pickle)
    adopt()


def export(core: RolloutCore) -> tuple[dict[str, Any], Export]:
    """A header and arrays for a container. The caller holds the lock until the arrays are consumed."""
    contents = Export(core.store, None)
    return {"contents": contents.description(), "state": codec.encode(_rest(core))}, contents


def staged(core: RolloutCore, source: containers.Source, allow_pickle: bool) -> Callable[[], None]:
    """Read and check what `export` gave. The buffer changes only when the result is called."""
    content = codec.decode(source.header["state"], allow_pickle)
    try:
        states.require_same(content, _identity(core.config), "this buffer")
    except ValueError as error:
        raise Refused(f"does not fit: {error}") from None
    return _read(core, content, source, allow_pickle)


def _read(core: RolloutCore, content: Any, source: containers.Source, allow_pickle: bool) -> Callable[[], None]:
    store, rng = core.new_store(), np.random.Generator(np.random.PCG64())
    contents = Import(source, allow_pickle, core.config.reward_shape)
    store.make_room(contents.count)
    contents.fill(store, None)
    store.rows.any_drawn = bool(store.rows.uses.any())
    store.rows.version = integer("learner_version", content.get("learner_version", 0), 0, 2**62)
    rng.bit_generator.state = content["rng"]
    estimates = None if content["estimates"] is None else Estimates(*content["estimates"])
    seeds = Seeds.loaded(content, 0)

    def adopt() -> None:
        with core.lock, deferred():
            core.replace_store(store, rng=rng, estimates=estimates, seeds=seeds)

    return adopt


def _rest(core: RolloutCore) -> dict[str, Any]:
    estimates = None if core.estimates is None else tuple(core.estimates)
    own = {"rng": core.rng.bit_generator.state, "estimates": estimates, "learner_version": core.store.rows.version}
    return _identity(core.config) | core.seeds.state() | own


def _identity(config: Config) -> dict[str, Any]:
    return {
        "observation_space": states.described(config.observation_space),
        "action_space": states.described(config.action_space),
        "reward_shape": config.reward_shape,
        "info_keys": config.info_keys if config.info_keys == "all" else set(config.info_keys),
        "frame_stack": [(group.places, group.stack) for group in config.groups],
        "stack_axis": config.stack_axis,
    }
