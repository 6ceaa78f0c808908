"""A replay buffer's state as a header and arrays. docs/checkpoints.md is the format's specification.

Every later release must read every earlier version: a change to what is written needs a new `VERSION`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vecenv.arguments import integer, number
from vecenv.buffers import codec, containers
from vecenv.buffers.containers import Array, Foreign, Source
from vecenv.buffers.contents import Export, Import
from vecenv.buffers.limits import RateLimiter
from vecenv.buffers.samplers import Prioritized, TreeSampler
from vecenv.buffers.stats import Draws
from vecenv.layout import Layout

if TYPE_CHECKING:
    from vecenv.buffers.replay import ReplayBuffer

FORMAT, VERSION = "vecenv.ReplayBuffer", 1


class Refused(ValueError):
    """A checkpoint is sound, but cannot be loaded here. The message is complete."""


def save(buffer: ReplayBuffer, path: str) -> None:
    with buffer._lock:
        containers.write_file(path, *_export(buffer))


def load(kind: type[ReplayBuffer], path: str, allow_pickle: bool, **unsaved: Any) -> ReplayBuffer:
    """A new buffer from a file. `unsaved` are the constructor's arguments that no checkpoint holds."""
    with open(path, "rb") as file, explaining(repr(path)), containers.open_file(file) as source:
        buffer = kind(**arguments(_saved_options(source, allow_pickle)), **unsaved)
        _restore(buffer, source, allow_pickle)
    return buffer


def to_dict(buffer: ReplayBuffer) -> dict[str, Any]:
    with buffer._lock:
        return containers.write_dict(*_export(buffer))


def load_dict(buffer: ReplayBuffer, state: dict[str, Any]) -> None:
    with buffer._lock, explaining("state"):
        source = containers.DictSource(state)
        _require_same_options(buffer, _saved_options(source, True))
        _restore(buffer, source, True)


def unpickle(buffer: ReplayBuffer, state: dict[str, Any], initialise: Callable[..., None]) -> None:
    """Fill a bare object, which `initialise(buffer, **options)` first makes into an empty buffer."""
    with explaining("the pickled buffer"):
        source = containers.DictSource(state)
        initialise(buffer, **arguments(_saved_options(source, True)), directory=state.get("directory"))
        _restore(buffer, source, True)


def _export(buffer: ReplayBuffer) -> tuple[dict[str, Any], Iterator[Array]]:
    """The caller holds the buffer's lock until the arrays are consumed."""
    sampler, rows = buffer._sampler, buffer._store.rows
    state: dict[str, Any] = {
        "version": rows.version,
        "rng": sampler.rng.bit_generator.state,
        "sampled": buffer._draws.sampled,
        "stale_updates": buffer._draws.stale_updates,
        "evicted_uses": rows.evicted_uses,
        "evicted_used": rows.evicted_used,
        "recent": buffer._draws.totals(),
        "limiter": None if buffer._gate is None else buffer._gate.counts(),
        "priorities": None,
    }
    priorities = None
    if isinstance(sampler, TreeSampler) and sampler.annealing is not None:
        sampler.catch_up()
        priorities, state["priorities"] = sampler.priorities, {"largest": sampler.largest, **sampler.annealing.state()}
    contents = Export(buffer._store, priorities)
    header = new_header(FORMAT, VERSION, options_of(buffer)) | {"state": state, "contents": contents.description()}
    return json.loads(json.dumps(header)), contents.arrays()


def options_of(buffer: ReplayBuffer) -> dict[str, Any]:
    """The constructor's arguments that a checkpoint holds, with the sampler and limiter as dicts."""
    leaves, keys = buffer._intake.observations.leaves, buffer.info_keys
    return {
        "capacity": buffer.capacity,
        "observation_space": buffer.observation_space,
        "action_space": buffer.action_space,
        "sampler": None if buffer.sampler is None else buffer.sampler._settings(),
        "frame_stack": {leaves[group.places[0]].name: group.stack[0] for group in buffer._groups if group.stack},
        "compress": buffer._compress,
        "info_keys": keys if keys == "all" else list(keys),
        "max_uses": buffer._max_uses,
        "max_staleness": buffer._max_staleness,
        "limiter": None if buffer.limiter is None else dataclasses.asdict(buffer.limiter),
    }


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turn whatever goes wrong with a checkpoint's content into one ValueError that names it and the cause."""
    try:
        yield
    except Foreign:
        raise ValueError(f"{what} is not a vecenv checkpoint: it was not made by ReplayBuffer") from None
    except codec.NeedsPickle as error:
        raise ValueError(
            f"{what} holds a pickled {error}, and unpickling can run any code; if you trust it, pass allow_pickle=True"
        ) from None
    except Refused as error:
        raise ValueError(f"{what} {error}") from None
    except (MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # that is a bad offset
            raise
        cause = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"{what} is damaged: {cause}") from error


def new_header(kind: str, version: int, options: dict[str, Any]) -> dict[str, Any]:
    """What the header of every kind of checkpoint starts with."""
    encoded = {name: codec.encode(value) for name, value in options.items()}
    return {"format": kind, "version": version, "options": encoded}


def header_options(header: Any, kind: str, newest: int, allow_pickle: bool) -> dict[str, Any]:
    """The options that `new_header` was given. A header of another kind is `Foreign`."""
    if not isinstance(header, Mapping) or header.get("format") != kind:
        raise Foreign
    if integer("its version", header["version"]) > newest:
        raise Refused(
            f"has format version {header['version']}, newer than the version {newest} that this vecenv reads; "
            "upgrade vecenv"
        )
    return {name: codec.decode(value, allow_pickle) for name, value in header["options"].items()}


def _saved_options(source: Source, allow_pickle: bool) -> dict[str, Any]:
    options = header_options(source.header, FORMAT, VERSION, allow_pickle)
    Import(source, allow_pickle)  # a size that the file does not hold is refused before a buffer is built for it
    return options


def arguments(options: dict[str, Any]) -> dict[str, Any]:
    if options.keys() & {"directory", "on_evict", "seed"}:
        raise ValueError(f"it has the options {list(options)}")
    sampler, limiter = options["sampler"], options["limiter"]
    return options | {"sampler": sampler and Prioritized(**sampler), "limiter": limiter and RateLimiter(**limiter)}


def _require_same_options(buffer: ReplayBuffer, saved: dict[str, Any]) -> None:
    for name, own in options_of(buffer).items():
        theirs = saved[name]
        if name == "sampler" and own and theirs:
            theirs = theirs | {"beta": own["beta"]}  # beta is state
        differs = name != "compress" and own != theirs
        if name.endswith("_space"):  # == overlooks the order of a Dict's keys, which numbers the leaves
            differs |= [leaf.path for leaf in Layout(own).leaves] != [leaf.path for leaf in Layout(theirs).leaves]
        if differs:
            raise Refused(
                f"is of a buffer with {name}={saved[name]}, but this one has {name}={own}; build it with the same "
                "options, or use save and ReplayBuffer.load, which carry them"
            )


def _restore(buffer: ReplayBuffer, source: Source, allow_pickle: bool) -> None:
    """Replace the buffer's contents. If anything fails, it keeps those it had."""
    state = source.header["state"]
    store, sampler = buffer._build(None)
    rows, annealing = store.rows, sampler.annealing
    try:
        priorities = sampler.priorities if isinstance(sampler, TreeSampler) and annealing else None
        Import(source, allow_pickle).fill(store, priorities)
        sampler.rng.bit_generator.state = state["rng"]
        rows.version = integer("version", state["version"], -(2**62), 2**62)
        sampler.set_version(rows.version)
        draws = Draws(state["recent"])
        draws.sampled, draws.stale_updates, rows.evicted_uses, rows.evicted_used = (
            integer(name, state[name], 0) for name in ("sampled", "stale_updates", "evicted_uses", "evicted_used")
        )
        rows.any_drawn = True
        names = () if buffer._gate is None else buffer._gate.counts()
        counts = {name: integer(name, state["limiter"][name], 0) for name in names}
        if isinstance(sampler, TreeSampler) and annealing is not None:
            saved = dict(state["priorities"])
            for _, slots in rows.chunks(rows.oldest, rows.end):
                sampler.check("its priorities", sampler.priorities[slots], len(slots))
            sampler.largest, sampler.prioritized_to = number("largest", saved.pop("largest"), 1, 1e300), rows.end
            annealing.restore(**saved)
    except BaseException:
        store.close()
        raise
    buffer._adopt(store, sampler, draws, counts)
