"""What the parent and an actor say to each other, as the payloads and values of an actor's own requests."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.buffers.intake.chunks import Chunk
from vecenv.buffers.store.sharing import Slots
from vecenv.collection.actors.jobs import Dealt
from vecenv.collection.actors.weights import Shipped
from vecenv.collection.stats import CollectStats
from vecenv.data.layout import Layout
from vecenv.data.packing import Packed


@dataclass(frozen=True)
class ActorInfo:
    """The argument of `make_policy`: an actor's number, a seed of its own (another after a restart), and its envs."""

    index: int
    seed: int
    env_ids: np.ndarray


class Blueprint(NamedTuple):
    """What every actor is made from, beside its envs."""

    make_policy: Packed | None
    takes_context: bool
    initial_state: Any
    chunk: int | None
    seed: int | None


class Setup(NamedTuple):
    """What the actors learn of each other's envs, once those are built."""

    observations: Layout
    actions: Layout
    reward_shape: tuple[int, ...]
    mode: AutoresetMode
    first_ready: bool  # each env finishes by itself


class Reset(NamedTuple):
    seed: int | None = None
    options: dict[int, Packed] | None = None  # by env id
    reseeds: bool = False  # the policy is made anew from this seed, which takes the place of the run's


class Quota(NamedTuple):
    """An actor's part of one `collect`, or of a run in the background. A round is as many steps as it has envs."""

    number: int
    rounds: float
    block: int  # a chunk never spans a multiple of this many rounds
    seconds: float  # nor takes much longer than this
    reset: Reset | None = None  # start new episodes first
    jobs: bytes | None = None  # a pickled `Feed`, where jobs are played
    # How far it has got. Only an actor that does not know this quota's number reads them.
    done: int = 0
    owed: np.ndarray | None = None  # episodes of each env, or None where steps are counted


class Collect(NamedTuple):
    """Collect one chunk. What an actor was told before is left out; if it is new since, it answers `untold`."""

    actor: int
    quota: Quota
    sink_number: int
    sink: Packed | None  # a SinkPlan, or None for no buffer
    weights: Shipped | None
    version: int | None  # of the rows that they decide; None for the buffer's own
    granted: Slots
    dealt: dict[int, Dealt]  # by row


class SavedActor(NamedTuple):
    """An actor's part of a state, beside its envs'. A state of version 1 has only `streams`."""

    streams: dict[str, Any]  # the global ones
    drew: bool  # from those, or from a generator of the policy's
    policy: dict[str, Any] | None = None
    remembers: bool = False  # its policy may hold something of the episodes under way
    unsaved: tuple[str, ...] = ()  # parts of its policy
    has_weights: bool = False  # its policy has taken the newest


class LoadActor(NamedTuple):
    """The envs have been loaded: go on from there. The answer is whether the policy is the saved one."""

    progress: list[dict[str, Any]] | None  # the driver's; None where the actors could not be asked
    exact: np.ndarray  # the envs that are where they were
    infos: list[dict[str, Any]]
    saved: SavedActor
    own: bool  # `saved` is of an actor with these very envs. Else it only sums up those that had them
    seed: int  # not used before, for what cannot go on
    weights: Shipped | None


class CollectResult(NamedTuple):
    held: Slots
    untold: bool = False
    chunk: Chunk | None = None
    stats: CollectStats | None = None
    done: int = 0
    owed: np.ndarray | None = None
    finished: bool = False  # the quota is met
    lingers: bool = False  # steps are still in flight
