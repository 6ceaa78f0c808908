"""Making dataclasses known to JAX's and torch's pytree utilities, without importing either."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from typing import Any


def register(*classes: type) -> None:
    """Tell the libraries that have been imported since the last call. A program's own registration stands.

    Each class takes its fields by name, and has an `as_dict`.
    """
    for name, last_needed, tell in _LIBRARIES:
        # A module may be old, or half imported by another thread.
        if name in sys.modules and name not in _told and hasattr(sys.modules[name], last_needed):
            for kind in classes:
                tell(sys.modules[name], kind)
            _told.add(name)


def _tell_jax(tree_util: Any, kind: type) -> None:
    with contextlib.suppress(ValueError):
        tree_util.register_dataclass(kind, [each.name for each in dataclasses.fields(kind)], [])


def _tell_torch(pytree: Any, kind: type) -> None:
    """To torch None is a leaf, which a mapped function would be given, so those fields are left out."""
    absent = dict.fromkeys(each.name for each in dataclasses.fields(kind))
    if kind not in pytree.SUPPORTED_NODES:
        pytree.register_pytree_node(
            kind,
            lambda batch: (list(batch.as_dict().values()), list(batch.as_dict())),
            lambda values, names: kind(**absent | dict(zip(names, values, strict=True))),
            serialized_type_name=f"{kind.__module__}.{kind.__name__}",
            flatten_with_keys_fn=lambda batch: (
                [(pytree.GetAttrKey(name), value) for name, value in batch.as_dict().items()],
                list(batch.as_dict()),
            ),
        )


_LIBRARIES = [("jax.tree_util", "register_dataclass", _tell_jax), ("torch.utils._pytree", "keystr", _tell_torch)]
_told: set[str] = set()
