"""A rollout buffer's state: the arrays of a checkpoint, in the plain envelope of `vecenv.states`."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv import states
from vecenv.buffers.checkpoint import containers
from vecenv.buffers.checkpoint.contents import Export, Import
from vecenv.buffers.checkpoint.state import explaining, pickle_notice
from vecenv.buffers.config import Config
from vecenv.buffers.core import Core
from vecenv.buffers.values import warn
from vecenv.interrupts import deferred

_KIND = "RolloutBuffer"


def to_state(core: Core, estimates: Any) -> states.State:
    """The caller holds the lock, here and below."""
    export = Export(core.store, None)
    saved = containers.write_dict({"contents": export.description()}, export.arrays())
    if export.pickled:
        warn(pickle_notice("the state", export.pickled))
    rest = {"rng": core.rng.bit_generator.state, "estimates": estimates}
    return states.sealed(_KIND, _identity(core.config) | saved | rest)


def restore(core: Core, state: Any, allow_pickle: bool) -> Any:
    """Replace the contents, and return the estimates. If anything fails, the buffer keeps those it had."""
    content = states.opened(_KIND, state, allow_pickle)
    states.require_same(content, _identity(core.config), "this buffer")
    store, rng = core.new_store(), np.random.Generator(np.random.PCG64())
    with explaining("state"):
        contents = Import(containers.DictSource(content), allow_pickle, core.config.reward_shape)
        store.make_room(len(content["arrays"]["rows/reward"]))
        contents.fill(store, None)
        rng.bit_generator.state = content["rng"]
    with deferred():
        core.replace_store(store, rng=rng)
    return content["estimates"]


def _identity(config: Config) -> dict[str, Any]:
    return {
        "observation_space": states.described(config.observation_space),
        "action_space": states.described(config.action_space),
        "reward_shape": config.reward_shape,
        "info_keys": config.info_keys if config.info_keys == "all" else set(config.info_keys),
        "frame_stack": [(group.places, group.stack) for group in config.groups],
        "stack_axis": config.stack_axis,
    }
