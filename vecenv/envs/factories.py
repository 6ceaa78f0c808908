"""Env factories and the parent's Gymnasium registrations, made ready for a fresh interpreter."""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vecenv.data.packing import WorkerPickler, pack_for_worker, receiving_as
from vecenv.errors import EnvError

_NAME_FIELDS = ("id", "namespace", "name", "version")

Registry = list[tuple[tuple[Any, ...], bytes | str]]


class Factories:
    """Those of all the envs of one runner."""

    def __init__(self, factories: Sequence[Callable[[], Any]]) -> None:
        self.each = factories

    @functools.cached_property
    def registry(self) -> Registry:
        return _ship_registry()


class Slice:
    """The factories of one group. Calling it with k gives the k-th. It is pickled as a `Shipment`."""

    def __init__(self, factories: Factories, ids: range) -> None:
        self._factories, self._ids = factories, ids

    def __call__(self, k: int) -> Callable[[], Any]:
        return self._factories.each[self._ids[k]]

    def __reduce__(self) -> tuple[Any, ...]:
        return Shipment, (_pickled(self._factories.each, self._ids), self._factories.registry, self._ids.start)


def _pickled(factories: Sequence[Callable[[], Any]], ids: range) -> bytes:
    """One stream, so that factories which share an object here share it there, as they would in a loop."""
    stream = io.BytesIO()
    pickler = WorkerPickler(stream)
    for i in ids:
        try:
            pickler.dump(factories[i])
        except Exception as error:
            raise EnvError(
                f"env {i}, in construct: its factory {factories[i]!r} cannot be pickled for a worker process "
                f"({type(error).__name__}: {error}). Create that object inside the factory, or use "
                "context='fork' or the dummy backend",
                [i],
                "construct",
            ) from error
    return stream.getvalue()


def _ship_registry() -> Registry:
    """Each registration's name, and its pickle or the reason that it has none."""
    shipped: Registry = []
    for spec in list(gym.registry.values()):
        data: bytes | str
        try:
            data = pack_for_worker({f.name: getattr(spec, f.name) for f in dataclasses.fields(spec)})
        except Exception as error:  # matters only if a worker makes this id
            data = f"{type(error).__name__}: {error}"
        shipped.append((tuple(getattr(spec, name) for name in _NAME_FIELDS), data))
    return shipped


class Shipment:
    """A `Slice` in a worker. Each factory is unpickled when it is first asked for."""

    def __init__(self, data: bytes, registry: Registry, first_env: int) -> None:
        self._data, self._registry, self._first_env = data, registry, first_env
        self._unpickler: pickle.Unpickler | None = None
        self._factories: list[Callable[[], Any]] = []
        self._specs: dict[str, EnvSpec] = {}

    def __call__(self, k: int) -> Callable[[], Any]:
        if self._unpickler is None:
            # A module that a factory imports registers its ids a second time.
            warnings.filterwarnings("ignore", message=".*Overriding environment .* already in registry")
            self._specs = {names[0]: _LazySpec(names, data) for names, data in self._registry}
            self._unpickler = pickle.Unpickler(io.BytesIO(self._data))
        while len(self._factories) <= k:
            with receiving_as(f"env {self._first_env + len(self._factories)}"):
                self._factories.append(self._unpickler.load())
        # Again for each env, so that the parent's version of an id wins over such a module's.
        gym.registry.update(self._specs)
        return self._factories[k]


class _LazySpec(EnvSpec):
    """A registration that is unpickled when it is used, so that a worker imports only what its own env needs."""

    def __init__(self, names: tuple[Any, ...], data: bytes | str) -> None:
        self.__dict__.update(zip(_NAME_FIELDS, names, strict=True), _data=data)

    def load(self) -> None:
        data = self.__dict__["_data"]
        if isinstance(data, str):
            raise pickle.PicklingError(f"the registration of {self.id!r} cannot be pickled for a worker ({data})")
        fields = pickle.loads(data)
        self.__class__ = EnvSpec  # type: ignore[assignment]
        self.__dict__ = fields


def _lazy_field(name: str) -> property:
    def get(spec: _LazySpec) -> Any:
        spec.load()
        return getattr(spec, name)

    def put(spec: _LazySpec, value: Any) -> None:
        spec.load()
        setattr(spec, name, value)

    return property(get, put)


for _field in dataclasses.fields(EnvSpec):
    if _field.name not in _NAME_FIELDS:
        setattr(_LazySpec, _field.name, _lazy_field(_field.name))
