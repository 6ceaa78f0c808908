"""What a parent and its workers say to each other.

Requests are answered in order, with exactly one reply each: None where there is nothing to say beyond what was written
to the result block. The control verbs are for the worker's process and not its envs, and get no reply.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from vecenv.packing import Packed, pack_for_parent
from vecenv.workers.failures import Failure


class Verb(IntEnum):
    """Each with its request's payload."""

    BUILD = 0  # None
    APPLY = 1  # Call
    SET_RESET_OPTIONS = 2  # env id -> packed options or None
    REBUILD = 3  # env id -> RebuildSpec
    RESET = 4  # ResetArgs
    STEP = 5  # one ActionPart for each leaf; None for envs that were just rebuilt, which ignore their actions
    TIMED_STEP = 6  # as STEP, and its reply always says when it finished
    SETUP = 7  # Setup
    ATTACH = 8  # Attachment
    ECHO = 9  # bytes, to be written back with no framing
    # For an actor. Their payloads are in `collection/actors/messages.py`.
    PREPARE = 10
    COLLECT = 11  # its reply's values are `Collected`
    SAVE_ACTOR = 12
    LOAD_ACTOR = 13
    # For saving and loading the envs.
    CAPTURE = 14  # why no episode may go on, or None
    RESTORE = 15  # env id -> Resumption


WRITES_ROWS = frozenset({Verb.RESET, Verb.STEP, Verb.TIMED_STEP})  # their results are in the block
CONTROL = frozenset({Verb.SETUP, Verb.ATTACH, Verb.ECHO})

# One leaf's actions, as one of:
#   dtype            the rows are in the block, to be read as that dtype
#   (dtype, bytes)   the rows of an array, for a worker that shares no memory
#   (None, packed)   a list of items: Python values, or those of a leaf of no fixed size
ActionPart = str | tuple[str, bytes] | tuple[None, Packed]


class Request(NamedTuple):
    verb: Verb
    payload: Any = None
    ids: list[int] | None = None  # None for all of the worker's envs
    slot: int = 0  # of the block, for the observations

    def encode(self) -> bytes:
        return pickle.dumps((int(self.verb), *self[1:]), pickle.HIGHEST_PROTOCOL)  # plain tuples pickle quicker

    @classmethod
    def decode(cls, data: Any) -> Request:
        verb, *rest = pickle.loads(data)
        return cls(Verb(verb), *rest)


class Reply(NamedTuple):
    values: Any = None  # packed infos, or packed values by env id
    objects: dict[int, list[Packed]] | None = None  # by leaf, the observations that have no fixed size
    failures: tuple[Failure, ...] = ()
    journal: Any = None  # its new entries, where the parent keeps a copy
    finished: float = 0.0  # by `time.perf_counter`

    def encode(self) -> bytes:
        return pack_for_parent(tuple(self))

    @classmethod
    def decode(cls, data: Any) -> Reply:
        return tuple.__new__(cls, pickle.loads(data))


class Collected(NamedTuple):
    stepped: list[int]  # the envs that took a real step
    harvest: bytes


class Phase(IntEnum):
    """What a worker is doing. It writes a `mark` before each call of an env, which outlives a crash or a hang."""

    IDLE = 0
    CONSTRUCT = 1
    RESET = 2
    STEP = 3
    AUTORESET = 4
    CALL = 5
    RENDER = 6
    CLOSE = 7
    POLICY = 8
    MAKE_POLICY = 9

    def mark(self, env_id: int) -> int:
        return env_id * _PHASES + self

    @property
    def label(self) -> str:
        """As in an error's `phase`."""
        return self.name.lower().removeprefix("make_")


_PHASES = len(Phase)


def read_mark(mark: int) -> tuple[int, Phase]:
    return mark // _PHASES, Phase(mark % _PHASES)


class Rules(NamedTuple):
    """What an env group needs to know of the runner's options."""

    autoreset_mode: AutoresetMode
    info_keys: frozenset[Any] | None
    keep_going: bool  # after one env fails, go on to the others: the parent will restart it
    host: bytes | None = None  # a packed `host(group, rules, status, remote)`, which stands in for the group
    most_steps: int = 0  # of an episode in the journal; 0 without `resumable`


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
    seeds: Mapping[int, int | None]  # of the envs to reset; the request's others repeat their last observation
    options: Packed
    doubt: str | None = None  # what is wrong with the options, should an env fail on them
    standing: bool = False  # an env that has options for its autoresets gets those instead


class RebuildSpec(NamedTuple):
    """What an env is rebuilt from."""

    seed: int
    attributes: dict[str, tuple[Callable[..., None], Packed]]  # name -> (assign(env, value, name), value)
    reset_options: Packed | None
    announce: bool  # set info["restarted"]
    last_obs: Packed | None = None  # None where the env was never reset
    flags: tuple[bool, bool] = (False, False)  # terminated and truncated, of its last result
    mid_episode: bool = False
    record: Any = None  # from the journal, of an env that is to be played back to where it was


class Setup(NamedTuple):
    """A worker process's first message."""

    ids: range
    factories: Callable[[int], Callable[[], Any]] | None  # None where they were inherited by fork
    rules: Rules
    argv: list[str]


class Attachment(NamedTuple):
    """Where a worker's results go. It ends the start-up."""

    plan: Packed  # a BlockPlan
    rebuild_grace: float  # seconds beyond `env_timeout` that constructing an env may take from now on
