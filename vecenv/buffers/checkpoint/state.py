"""A replay buffer's state as a header and arrays.

Every later release must read every earlier version: a change that one would misread needs a new `VERSION`. A file
has the lowest version that can describe its buffer, so that earlier releases read all that they can.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from vecenv import system
from vecenv.arguments import integer, number
from vecenv.buffers.checkpoint import containers
from vecenv.buffers.checkpoint.containers import Foreign, Source
from vecenv.buffers.checkpoint.contents import Export, Import
from vecenv.buffers.columns.flat import SPARSE
from vecenv.buffers.config import Config
from vecenv.buffers.core import ReplayCore
from vecenv.buffers.limits.rate import RateLimiter
from vecenv.buffers.sampling.priorities import Prioritized, settings_of
from vecenv.buffers.sampling.samplers import Sampler, TreeSampler
from vecenv.buffers.stats import Draws
from vecenv.buffers.store.provenance import Seeds
from vecenv.buffers.store.rows import Rows
from vecenv.buffers.store.store import Store
from vecenv.data import codec
from vecenv.data.layout import Layout
from vecenv.system.interrupts import deferred

FORMAT, VERSION = "vecenv.ReplayBuffer", 4
SHARDED_FORMAT = "vecenv.ShardedReplay"
_SINCE = {"reward_space": 2, "stack_axis": 2, "stride": 3}  # options that are written only where they are in use
_UNSAVED = {"directory", "on_evict", "seed"}


class Refused(ValueError):
    """A checkpoint is sound, but cannot be loaded here. The message is complete."""


def save(core: ReplayCore, target: str | IO[bytes]) -> dict[str, str]:
    """To a path, or as a zip to an open file. Returns where it holds a pickle, each place with the name of a class."""
    with core.lock:
        header, contents = export(core)
        if isinstance(target, str):
            containers.write_file(target, header, contents.arrays())
        else:
            containers.write_zip(target, json.dumps(header).encode(), contents.arrays())
    keys = {f"a key of {name}": header["contents"][name] for name in SPARSE}
    described = header["options"] | keys
    return {place: name for place, data in described.items() for name in codec.pickled_classes(data)} | contents.pickled


def pickle_notice(path: str, pickled: dict[str, str]) -> str:
    places = ", ".join(f"{place} (a {name})" for place, name in pickled.items())
    return (
        f"{path!r} was saved, but loads only with allow_pickle=True, as these had to be pickled: {places}. To avoid "
        "that, store numbers, text and Gymnasium's own spaces, or leave the key out of info_keys"
    )


def to_dict(core: ReplayCore) -> dict[str, Any]:
    with core.lock:
        header, contents = export(core)
        return containers.write_dict(header, contents.arrays())


@contextlib.contextmanager
def from_file(path: str, allow_pickle: bool) -> Iterator[Saved]:
    with (
        deferred() as allow,
        system.open_to_read(path) as file,
        explaining(repr(path)),
        containers.open_file(file) as source,
    ):
        source.between_pieces = allow
        yield Saved(source, allow_pickle)


@contextlib.contextmanager
def from_dict(state: Any, what: str, allow_pickle: bool) -> Iterator[Saved]:
    with explaining(what):
        yield Saved(containers.DictSource(state), allow_pickle)


def export(core: ReplayCore) -> tuple[dict[str, Any], Export]:
    """The caller holds the buffer's lock until the arrays are consumed."""
    sampler, rows = core.sampler, core.store.rows
    state: dict[str, Any] = {
        "version": rows.version,
        "rng": sampler.rng.bit_generator.state,
        "sampled": core.draws.sampled,
        "stale_updates": core.draws.stale_updates,
        "evicted_uses": rows.evicted_uses,
        "evicted_used": rows.evicted_used,
        "recent": core.draws.totals(),
        "limiter": None if core.gate is None else core.gate.counts(),
        "priorities": None,
        **core.seeds.state(),
    }
    priorities = None
    if isinstance(sampler, TreeSampler) and sampler.annealing is not None:
        sampler.catch_up()
        priorities, state["priorities"] = sampler.priorities, {"largest": sampler.largest, **sampler.annealing.state()}
    contents = Export(core.store, priorities)
    header = new_header(FORMAT, options_of(core.config)) | {"state": state, "contents": contents.description()}
    if any(storage.kept_raw for pool in core.store.pools for storage in pool.storages):
        header["version"] = 4
    return json.loads(json.dumps(header)), contents


def options_of(config: Config) -> dict[str, Any]:
    """The options that a checkpoint holds, with the sampler and limiter as dicts."""
    in_use = {"reward_space": config.reward_shape, "stack_axis": config.stack_axis, "stride": config.stride > 1}
    left_out = _UNSAVED | {name for name in _SINCE if not in_use[name]}
    return {name: value for name, value in config.arguments().items() if name not in left_out} | {
        "sampler": None if config.sampler is None else settings_of(config.sampler),
        "info_keys": config.info_keys if config.info_keys == "all" else list(config.info_keys),
        "limiter": None if config.limiter is None else dataclasses.asdict(config.limiter),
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


def new_header(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    """What the header of every kind of checkpoint starts with."""
    encoded = {name: codec.encode(value) for name, value in options.items()}
    return {"format": kind, "version": max(_SINCE.get(name, 1) for name in options), "options": encoded}


def header_options(header: Any, kind: str, allow_pickle: bool) -> dict[str, Any]:
    """The options that `new_header` was given. A header of another kind is `Foreign`."""
    found = header.get("format") if isinstance(header, Mapping) else None
    if found == SHARDED_FORMAT != kind:
        raise Refused("is the checkpoint of a sharded buffer: open it with vecenv.integrations.ray.ShardedReplay.load")
    if found != kind:
        raise Foreign
    if integer("its version", header["version"]) > VERSION:
        raise Refused(
            f"has format version {header['version']}, newer than the version {VERSION} that this vecenv reads; "
            "upgrade vecenv"
        )
    return {name: codec.decode(value, allow_pickle) for name, value in header["options"].items()}


def arguments(options: dict[str, Any]) -> dict[str, Any]:
    if options.keys() & _UNSAVED:
        raise ValueError(f"it has the options {list(options)}")
    sampler, limiter = options["sampler"], options["limiter"]
    return options | {
        "sampler": None if sampler is None else Prioritized(**sampler),
        "limiter": None if limiter is None else RateLimiter(**limiter),
    }


def _ordered(rows: Rows) -> bool:
    versions = np.concatenate([rows.field["version"][part] for part in rows.stored_slots()])
    return bool((versions[1:] >= versions[:-1]).all())


def _num_envs(rows: Rows) -> int:
    return 1 + max(int(rows.field["env_id"][part].max(initial=-1)) for part in rows.stored_slots())


class Saved:
    """An open checkpoint."""

    def __init__(self, source: Source, allow_pickle: bool) -> None:
        self._options = header_options(source.header, FORMAT, allow_pickle)
        # A size that the file does not hold is refused here, before a buffer is built for it.
        reward_shape = self._options["reward_space"].shape if "reward_space" in self._options else ()
        self._contents, self._state = Import(source, allow_pickle, reward_shape), source.header["state"]

    def arguments(self, capacity: int | None = None) -> dict[str, Any]:
        if capacity is None:
            return arguments(self._options)
        if capacity < self.least_capacity():
            raise Refused(
                f"holds {self._contents.count} rows, and with its options needs a capacity of at least "
                f"{self.least_capacity()}, got capacity={capacity}"
            )
        return arguments(self._options) | {"capacity": capacity}

    def least_capacity(self) -> int:
        limiter = self._options["limiter"]
        return max(self._contents.count, 1 if limiter is None else int(limiter["min_size"]))

    def require_options_of(self, config: Config) -> None:
        unused: dict[str, Any] = dict.fromkeys(_SINCE)
        saved = unused | self._options
        for name, own in (unused | options_of(config)).items():
            theirs = saved[name]
            if name == "sampler" and own and theirs:
                theirs = theirs | {"beta": own["beta"]}  # beta is state
            differs = name != "compress" and own != theirs
            if name in ("observation_space", "action_space"):  # == overlooks a Dict's order, which numbers the leaves
                differs |= [leaf.path for leaf in Layout(own).leaves] != [leaf.path for leaf in Layout(theirs).leaves]
            if differs:
                raise Refused(
                    f"is of a buffer with {name}={saved[name]}, but this one has {name}={own}; build it with "
                    "the same options, or use save and ReplayBuffer.load, which carry them"
                )

    def restore(self, core: ReplayCore) -> None:
        """Replace a buffer's contents. If anything fails, it keeps those it had."""
        with self.staged(core) as adopt:
            adopt()

    @contextlib.contextmanager
    def staged(self, core: ReplayCore) -> Iterator[Callable[[], None]]:
        """Read and check everything. The buffer changes only if the block calls what it is given."""
        state, store = self._state, core.new_store()
        try:
            sampler = self._fill(core, store)
            draws = Draws(state["recent"])
            draws.sampled, draws.stale_updates = self._count("sampled"), self._count("stale_updates")
            names = () if core.gate is None else core.gate.counts()
            counts = {name: integer(name, state["limiter"][name], 0) for name in names}
            seeds = Seeds.loaded(state, _num_envs(store.rows))
            codec.fill_bounds(core.config)

            def adopt() -> None:
                with core.lock, deferred():
                    core.adopt(store, sampler, draws, counts)
                    core.seeds = seeds

            yield adopt
        finally:
            if core.store is not store:
                store.close()

    def _fill(self, core: ReplayCore, store: Store) -> Sampler:
        state, rows = self._state, store.rows
        sampler = core.new_sampler(store, np.random.Generator(np.random.PCG64()))
        priorities = sampler.priorities if isinstance(sampler, TreeSampler) and sampler.annealing else None
        self._contents.fill(store, priorities)
        sampler.rng.bit_generator.state = state["rng"]
        rows.version = integer("version", state["version"], -(2**62), 2**62)
        rows.ordered, rows.any_drawn = _ordered(rows), True
        rows.evicted_uses, rows.evicted_used = self._count("evicted_uses"), self._count("evicted_used")
        sampler.staleness.set_version(rows.version)
        if isinstance(sampler, TreeSampler) and sampler.annealing is not None:
            saved = dict(state["priorities"])
            for _, slots in rows.chunks(rows.oldest, rows.end):
                core.priorities("its priorities", sampler.priorities[slots], len(slots))
            sampler.largest, sampler.prioritized_to = number("largest", saved.pop("largest"), 1, 1e300), rows.end
            sampler.annealing.restore(**saved)
        return sampler

    def _count(self, name: str) -> int:
        return integer(name, self._state[name], 0)
