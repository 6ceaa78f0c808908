"""What happens around a fork. Importing vecenv registers nothing: the first object that needs a hook does."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

_registered: dict[frozenset[Any], object] = {}
_closed_on_fork: weakref.WeakSet[Any] = weakref.WeakSet()


def at_fork(**hooks: Callable[[], Any]) -> None:
    """As `os.register_at_fork`, but the same hooks are registered only once. Windows has no forks."""
    if hasattr(os, "register_at_fork") and _registered.setdefault(frozenset(hooks.items()), hooks) is hooks:
        os.register_at_fork(**hooks)


def close_on_fork(end: Any) -> None:
    """Have forked children close the parent's end of a channel. One that kept it would hide the parent's death."""
    at_fork(after_in_child=_close_ends)
    _closed_on_fork.add(end)


def _close_ends() -> None:
    for end in list(_closed_on_fork):
        end.close()
