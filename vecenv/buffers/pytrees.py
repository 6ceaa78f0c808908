"""Making dataclasses known to JAX's and torch's pytree utilities, without importing either.

A library that is not imported yet is told when it is. wrapt has such a hook too, but every worker process imports this
module, and would pay tens of milliseconds for that library.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@functools.cache
def register(*classes: type) -> None:
    """Each class takes its fields by name, and has an `as_dict`. One that a library knows already is left as it is."""
    for name, tell in (("jax", _tell_jax), ("torch", _tell_torch)):
        if (module := sys.modules.get(name)) is not None:
            tell(module, classes)
        else:
            sys.meta_path.insert(0, _AfterImport(name, tell, classes))


def _tell_jax(jax: ModuleType, classes: tuple[type, ...]) -> None:
    if not hasattr(jax.tree_util, "register_dataclass"):  # an old release, whose import must not fail for this
        return
    for kind in classes:
        with contextlib.suppress(ValueError):
            jax.tree_util.register_dataclass(kind, [each.name for each in dataclasses.fields(kind)], [])


def _tell_torch(torch: ModuleType, classes: tuple[type, ...]) -> None:
    """To torch None is a leaf, which a mapped function would be given, so those fields are left out."""
    pytree = importlib.import_module("torch.utils._pytree")
    if not hasattr(pytree, "GetAttrKey"):  # an old release, whose import must not fail for this
        return
    for kind in (kind for kind in classes if kind not in pytree.SUPPORTED_NODES):
        pytree.register_pytree_node(
            kind,
            lambda batch: (list(batch.as_dict().values()), list(batch.as_dict())),
            lambda values, names, kind=kind: kind(**dict(zip(names, values, strict=True))),
            serialized_type_name=f"{kind.__module__}.{kind.__name__}",
            flatten_with_keys_fn=lambda batch: (
                [(pytree.GetAttrKey(name), value) for name, value in batch.as_dict().items()],
                list(batch.as_dict()),
            ),
        )


class _AfterImport(importlib.abc.MetaPathFinder):
    """Finds one module as it would be found anyway, and calls `tell` once that has run."""

    def __init__(self, name: str, tell: Callable[..., None], classes: tuple[type, ...]) -> None:
        self._name, self._tell, self._classes = name, tell, classes
        self._idle = False  # while the other finders are asked, and for good once the module is told

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._idle:
            return None
        self._idle = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._idle = False
        if spec is not None and spec.origin is not None:  # a mere folder of that name has none
            spec.loader = _Loader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, module: ModuleType) -> None:
        self._idle = True  # not removed: another thread may be going through `sys.meta_path`
        self._tell(module, self._classes)


class _Loader:
    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)
