"""What a group's methods are given, and what they return."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from vecenv.data.packing import Packed
from vecenv.failures import Failure, Phase

Ids = list[int] | None  # None for all of the group's envs

# One leaf's actions, as one of:
#   dtype            the rows are in the block, to be read as that dtype
#   (dtype, bytes)   the rows of an array, for a worker that shares no memory
#   (None, packed)   a list of items: Python values, or those of a leaf of no fixed size
ActionPart = str | tuple[str, bytes] | tuple[None, Packed]


class Rules(NamedTuple):
    """What a group needs to know of the runner's options."""

    autoreset_mode: AutoresetMode
    info_keys: frozenset[Any] | None
    keep_going: bool  # after one env fails, go on to the others: the parent will restart it
    most_steps: int = 0  # of an episode in the journal; 0 without `resumable`
    hosted_policy: bool = False  # its results are read in its own process, by an actor
    mode_stated: bool = True  # else a native batch keeps its own mode
    threaded: bool = False
    timeout: float | None = None  # `env_timeout`, which envs that run side by side must keep for themselves
    may_fork: bool = False  # the number of processes was left open


class Result(NamedTuple):
    """None in its place says that there is nothing beyond what was written to the block."""

    values: Any = None  # packed infos, or packed values by env id
    objects: dict[int, list[Packed]] | None = None  # by leaf, the observations that have no fixed size
    failures: tuple[Failure, ...] = ()
    finished: float = 0.0  # by `time.perf_counter`
    journal: Any = None  # its new entries, where the parent keeps a copy
    advice: Mapping[str, str] | None = None  # warnings by topic, of which the user gets each once


class Description(NamedTuple):
    """One env's, from `build`."""

    observation_space: Any
    action_space: Any
    reward_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    normalised: bool  # its rewards are
    batch: BatchDescription | None = None


class BatchDescription(NamedTuple):
    autoreset_mode: AutoresetMode  # of its results
    first_seed: int | None  # where that was fixed at construction


class Call(NamedTuple):
    """Run `function(env, *own, *args)` on each env, where `own` is its value if it has one."""

    phase: Phase
    name: str  # what errors call it
    function: Packed  # with its args
    own: Mapping[int, Packed]
    # For the recorder.
    assign: Callable[..., None] | None = None  # it sets the attribute `name` to the env's own value, in this way
    arguments: Packed | None = None  # it reads the attribute `name`, and calls a method with these (args, kwargs)


class ResetArgs(NamedTuple):
    seeds: Mapping[int, int | None]  # of the envs to reset; the others that are named repeat their last observation
    options: Mapping[int, Packed]
    standing: bool = False  # an env that has options for its autoresets gets those instead
    envs: Mapping[int, Packed] = {}  # a job's factory or EnvSpec. Any other env that is reset is the runner's own again


class RebuildSpec(NamedTuple):
    """What an env is rebuilt from."""

    seed: int
    attributes: dict[str, tuple[Callable[..., None], Packed]]  # name -> (assign(env, value, name), value)
    reset_options: Packed | None
    announce: bool  # its next result is LOST, and has info["restarted"]
    last_obs: Packed | None = None  # None where the env was never reset
    flags: tuple[bool, bool] = (False, False)  # terminated and truncated, of its last result
    mid_episode: bool = False
    record: Any = None  # from the journal, of an env that is to be played back to where it was
    source: Packed | None = None  # from `ResetArgs.envs`, of an env that had been swapped
