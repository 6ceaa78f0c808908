"""An actor's policy, in its worker: making it, giving it weights, calling it, and saving what it has come to hold."""

from __future__ import annotations

import contextlib
import inspect
import io
import pickle
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vecenv.collection.actors import randomness
from vecenv.collection.actors.messages import ActorInfo, Blueprint, LoadActor, SavedActor
from vecenv.collection.actors.weights import Shipped
from vecenv.data.packing import Packed, receiving_as, unpack
from vecenv.failures import Phase, noted
from vecenv.resume.snapshots import Node, Snapshot, Tracker, saves_itself

_GENERATORS = frozenset({"generator", "random_state", "random", "torch_generator"})  # kinds of a snapshot's nodes


class ActorPolicy:
    """The policy that an actor has just now, if any, and the streams of its process. One is made when it is needed."""

    def __init__(self, blueprint: Blueprint, ids: range, status: Any, own_process: bool, watched: bool) -> None:
        self._make, self._ids, self._status = blueprint.make_policy, ids, status
        self._own_process, self._watched, self._mark = own_process, watched, Phase.POLICY.mark(ids.start)
        self.seed = blueprint.seed  # the run's; after a restart, the first env's new one
        self.hosted: Any = None
        self.streams = randomness.GlobalStreams(own_process)

    def __call__(self, *arguments: Any) -> Any:
        self._status[0] = self._mark  # until the group marks its first env
        return self.hosted(*arguments)

    def renew(self, seed: int | None) -> None:
        self.seed, self.hosted = seed, None

    def has(self, number: int) -> bool:
        """That set of weights."""
        return self.hosted is not None and self.hosted.weights == number

    def ready(self, index: int, weights: Shipped | None) -> None:
        if self._make is None:
            return
        if self.hosted is None:
            self._status[0] = Phase.MAKE_POLICY.mark(self._ids.start)
            info = ActorInfo(index, randomness.derived(self.seed, index, 0), np.array(self._ids, np.int64))
            self.hosted = HostedPolicy(self._make, info, self._own_process, self._watched)
            self.streams = randomness.GlobalStreams(self._own_process)
        if weights is not None and not self.has(weights.number):
            self._status[0] = self._mark
            self.hosted.load_weights(weights)
        self._status[0] = 0

    def saved(self, newest_weights: int) -> SavedActor:
        streams, drew = self.streams.saved(), self.streams.drew()
        if self.hosted is None:
            return SavedActor(streams, drew)
        own = self.hosted.saved() | {"drew_globals": drew}
        unsaved = tuple(own.pop("unsaved"))
        return SavedActor(streams, drew or own["drew"], own, own["remembers"], unsaved, self.has(newest_weights))

    def load(self, index: int, request: LoadActor) -> bool:
        """Says whether it goes on as the saved one would. If not, it is made from an unused seed."""
        saved, progress = request.saved, request.progress
        seed = progress[0].get("policy_seed", self.seed) if progress else self.seed
        if seed != self.seed or not (request.own and saved.policy):  # `make_policy` may build anything from its seed
            self.renew(seed)
        same = self._load(index, saved, request.weights) if request.own else not (saved.drew or saved.remembers)
        if not same:
            self.renew(request.seed)
            self.ready(index, request.weights)
        return same

    def _load(self, index: int, saved: SavedActor, weights: Shipped | None) -> bool:
        self.ready(index, weights)
        streams, same = {name: saved.streams[name] for name in randomness.NAMES & saved.streams.keys()}, True
        if self.hosted is not None and saved.policy is not None:
            same = self.hosted.load(saved.policy)
            self.hosted.weights = weights.number if weights and saved.has_weights else 0
        elif self.hosted is not None:  # version 1 has only its generators
            generators = {path: one for path, one in saved.streams.items() if path not in streams}
            self.hosted.drew |= bool(generators)
            same = randomness.load_by_path(self.hosted.function, generators)
        drew = saved.policy["drew_globals"] if saved.policy else saved.drew and bool(streams)
        return self.streams.load(streams, drew) and same


class HostedPolicy:
    """With `watched`, it finds out whether acting changes the policy, as distinct from new weights."""

    def __init__(self, make_policy: Packed, info: ActorInfo, own_process: bool, watched: bool) -> None:
        with receiving_as(f"actor {info.index}"):
            make = unpack(make_policy)
        if own_process:
            randomness.seed_globals(info.seed)
        try:
            self.function = make(info)
        except (TypeError, AttributeError) as error:
            if "'ActorInfo'" in str(error):
                noted(error, "make_policy is given the actor, and returns its policy: pass `lambda actor: policy`")
            raise
        if not callable(self.function):
            raise TypeError(f"make_policy must return a function from observations to actions, got {self.function!r}")
        self.weights = 0  # the number of the set that it has
        self._globals = _Globals(self.function)
        self._tracker = Tracker({"policy": self.function, "globals": self._globals.read()}, ask=False)
        # What is not watched for is taken to have happened.
        self._remembers = self.drew = not watched
        self._checksums = _checksums(self._take()) if watched else (0, 0)

    def __call__(self, *arguments: Any) -> Any:
        with _no_gradients():
            return self.function(*arguments)

    def load_weights(self, weights: Shipped) -> None:
        looks = not self.remembers()
        with _no_gradients():
            self.function.load_state_dict(weights.load())
        self.weights = weights.number
        if looks:
            self._checksums = _checksums(self._take())

    def remembers(self) -> bool:
        """Whether it may hold something of the episodes under way, which a new policy would lack."""
        if not self._remembers:
            self._look(self._take())
        return self._remembers

    def saved(self) -> dict[str, Any]:
        self._look(snapshot := self._take())
        asked = bool(snapshot["unsaved"]) and self._has_own_state_dict()
        return {
            "snapshot": snapshot,
            "own": self.function.state_dict() if asked else None,
            "unsaved": [] if asked else snapshot["unsaved"],
            "remembers": self._remembers,
            "drew": self.drew,
        }

    def load(self, saved: Mapping[str, Any]) -> bool:
        """Says whether this is the policy that was saved, or else one to which that makes no difference."""
        if saved["own"] is not None and self._has_own_state_dict():
            with _no_gradients():
                self.function.load_state_dict(saved["own"])
        self._globals.read()
        missed = self._tracker.restore(saved["snapshot"], settings=False)
        self._globals.write()
        self._remembers, self.drew = saved["remembers"], saved["drew"]
        self._checksums = _checksums(self._take())
        expected = bool(saved["snapshot"]["unsaved"])  # what holds those parts is missed with them
        return expected or not (missed and (self._remembers or self.drew))

    def _take(self) -> Snapshot:
        self._globals.read()
        return self._tracker.take()

    def _look(self, snapshot: Snapshot) -> None:
        generators, rest = _checksums(snapshot)
        self.drew |= generators != self._checksums[0]
        self._remembers |= rest != self._checksums[1] or bool(snapshot["unsaved"])

    def _has_own_state_dict(self) -> bool:
        """That of a torch Module leaves out its plain attributes, such as a hidden state."""
        module = getattr(getattr(self.function, "state_dict", None), "__module__", None)
        return saves_itself(self.function) and not str(module).startswith("torch.")


class _Globals:
    """The global variables that a policy's code names, as the attributes of an object that a tracker can hold."""

    def __init__(self, policy: Any) -> None:
        function = inspect.unwrap(getattr(policy, "func", policy))  # of a partial, and beneath decorators
        owner = getattr(function, "__self__", function)
        members = [one for base in type(owner).__mro__ for one in vars(base).values()]
        methods = [inspect.unwrap(one) for one in members if inspect.isfunction(one)]
        waiting = [function] if inspect.isfunction(function) else methods
        self._space = waiting[0].__globals__ if waiting else {}
        self._names: dict[str, None] = {}
        for one in waiting:  # which grows by the functions of the same module that they call
            for name in _names_in(one.__code__) if one.__globals__ is self._space else ():
                if name not in self._names and not name.startswith("__"):
                    self._names[name] = None
                    waiting += [self._space[name]] if inspect.isfunction(self._space.get(name)) else []
        self._values = types.SimpleNamespace()

    def read(self) -> Any:
        vars(self._values).update({name: self._space[name] for name in self._names if name in self._space})
        return self._values

    def write(self) -> None:
        self._space.update({name: value for name, value in vars(self._values).items() if name in self._names})


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _checksums(snapshot: Snapshot) -> tuple[int, int]:
    """Of its generators, and of all else."""
    nodes = [Node(*node) for node in snapshot["nodes"]]
    generators = [node.detail for node in nodes if node.kind in _GENERATORS]
    return _checksum(generators), _checksum([tuple(node) for node in nodes if node.kind not in _GENERATORS])


def _checksum(data: Any) -> int:
    pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # so that the bytes do not depend on which equal objects are one and the same
    pickler.dump(data)
    return zlib.crc32(stream.getbuffer())


def _no_gradients() -> contextlib.AbstractContextManager[Any]:
    """A policy that keeps a tensor from step to step would otherwise keep the graph of every step."""
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else contextlib.nullcontext()
