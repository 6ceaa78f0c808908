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

from vecenv.collection.actors import randomness
from vecenv.collection.actors.messages import ActorInfo
from vecenv.collection.actors.weights import Shipped
from vecenv.data.packing import Packed, unpack
from vecenv.resume.snapshots import Node, Snapshot, Tracker, saves_itself

_GENERATORS = frozenset({"generator", "random_state", "random", "torch_generator"})  # kinds of a snapshot's nodes


class HostedPolicy:
    """With `watched`, it finds out whether acting changes the policy, as distinct from new weights."""

    def __init__(self, make_policy: Packed, info: ActorInfo, own_process: bool, watched: bool) -> None:
        make = unpack(make_policy)
        if own_process:
            randomness.seed_globals(info.seed)
        self.function = make(info)
        if not callable(self.function):
            raise TypeError(f"make_policy must return a function from observations to actions, got {self.function!r}")
        self.weights = 0  # the number of the set that it has
        self._globals = _Globals(self.function)
        self._tracker = Tracker({"policy": self.function, "globals": self._globals.read()}, ask=False)
        # What is not watched for is taken to have happened.
        self._remembers = self._drew = not watched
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
            "drew": self._drew,
        }

    def load(self, saved: Mapping[str, Any]) -> bool:
        """Says whether this is the policy that was saved, or else one to which that makes no difference."""
        if saved["own"] is not None and self._has_own_state_dict():
            with _no_gradients():
                self.function.load_state_dict(saved["own"])
        self._globals.read()
        missed = self._tracker.restore(saved["snapshot"], settings=False)
        self._globals.write()
        self._remembers, self._drew = saved["remembers"], saved["drew"]
        self._checksums = _checksums(self._take())
        expected = bool(saved["snapshot"]["unsaved"])  # what holds those parts is missed with them
        return expected or not (missed and (self._remembers or self._drew))

    def load_generators(self, saved: Mapping[str, Any]) -> bool:
        """From a state of release 0.2, which holds nothing else of a policy. Says whether it has them all."""
        self._drew |= bool(saved)
        return randomness.load_by_path(self.function, saved)

    def _take(self) -> Snapshot:
        self._globals.read()
        return self._tracker.take()

    def _look(self, snapshot: Snapshot) -> None:
        generators, rest = _checksums(snapshot)
        self._drew |= generators != self._checksums[0]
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
