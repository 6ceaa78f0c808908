"""Loading a run so that a refusal changes nothing.

All that can be checked is checked first, and the buffers are filled aside. A model can refuse a state only as it takes
it, so the models come next and are put back on a failure. Then come the values, buffers, runners and collectors.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv.buffers import ReplayBuffer
from vecenv.buffers.base import Buffer
from vecenv.buffers.checkpoint import rollouts
from vecenv.buffers.checkpoint import state as checkpoint
from vecenv.collection.base import Collecting
from vecenv.data.tensors import is_tensor
from vecenv.runner import VectorEnv
from vecenv.runs.archive import Archive
from vecenv.runs.parts import VALUE, accessors, kind_of
from vecenv.system.interrupts import deferred

Change = Callable[[], Any]


def load(archive: Archive, given: Mapping[str, Any]) -> dict[str, Any]:
    parts = {name: part for name, part in given.items() if part is not None}
    _require_same_parts(archive, given)
    filler, results, models = _Filler(), {}, {}
    runners: dict[str, Change] = {}
    collectors: list[Change] = []
    for name, kind in archive.kinds.items():
        part = parts.get(name)
        if isinstance(part, Buffer) or (part is None and kind != VALUE):
            continue
        state = archive.state(name)
        try:
            if kind == VALUE:
                results[name] = filler.part(part, state)
            elif isinstance(part, Collecting):
                collectors.append(part.loader(state, archive.allow_pickle))
            elif isinstance(part, VectorEnv):
                part.state_loader(state, archive.allow_pickle)
                runners[name] = functools.partial(part.load_state_dict, state, allow_pickle=archive.allow_pickle)
            else:
                models[name] = part, state
        except ValueError as error:
            raise _refusal(archive, name, error) from error
    buffers = [_staged(archive, name, part) for name, part in parts.items() if isinstance(part, Buffer)]
    with deferred():
        _load_models(archive, models)
        for change in (*filler.changes, *buffers):
            change()
    results |= {name: change() for name, change in runners.items()}
    for change in collectors:
        change()
    return results


def _require_same_parts(archive: Archive, given: Mapping[str, Any]) -> None:
    kinds = archive.kinds
    for name, part in given.items():
        if part is not None and name not in kinds:
            raise ValueError(f"{archive.path!r} has no part {name!r}, only {list(kinds)}. Nothing was loaded")
        if part is not None and (kind := kind_of(name, part)) != kinds[name]:
            raise _refusal(archive, name, f"it was saved as {kinds[name]}, and this is {kind}")
    if missing := [name for name, kind in kinds.items() if kind != VALUE and name not in given]:
        raise ValueError(
            f"{archive.path!r} also has the parts {missing}. Give each, or skip it as in {missing[0]}=None. "
            "Nothing was loaded"
        )


def _staged(archive: Archive, name: str, buffer: Any) -> Change:
    buffer.core.require_open()
    try:
        with archive.reading():
            if not isinstance(buffer, ReplayBuffer):
                return rollouts.staged(buffer.core, archive.buffer(name), archive.allow_pickle)
            saved = checkpoint.Saved(archive.buffer(name), archive.allow_pickle)
            saved.require_options_of(buffer.core.config)
            return archive.stack.enter_context(saved.staged(buffer.core))
    except ValueError as error:
        raise _refusal(archive, name, error) from error


def _load_models(archive: Archive, models: Mapping[str, Any]) -> None:
    with contextlib.ExitStack() as undo:
        for name, (part, state) in models.items():
            get_state, set_state = accessors(part)  # type: ignore[misc]
            undo.callback(set_state, _copied(get_state()))
            try:
                set_state(state)
            except Exception as error:
                raise _refusal(archive, name, f"{type(error).__name__}: {error}") from error
        undo.pop_all()


def _copied(state: Any) -> Any:
    """A state shares its tensors with its model. The copies lie on the CPU, as a device may have no room for them."""
    if is_tensor(state):
        return state.detach().to("cpu", copy=True)
    if type(state) in (list, tuple):
        return type(state)(map(_copied, state))
    if isinstance(state, dict):
        same_kind = copy.copy(state)
        for key, value in state.items():
            same_kind[key] = _copied(value)
        return same_kind
    return copy.deepcopy(state)


def _refusal(archive: Archive, name: str, why: Any) -> ValueError:
    why = str(why).removesuffix(". Nothing was loaded").rstrip(". \n")
    return ValueError(f"{name} cannot be loaded from {archive.path!r}: {why}. Nothing was loaded")


class _Filler:
    """Plans how the plain values that were given take the saved ones in place, where they can be changed."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._taken: set[int] = set()  # one object may be given in two places that were saved apart

    def part(self, given: Any, saved: Any) -> Any:
        """The value to return: `given`, if that will have been filled."""
        if _changeable(given) and not _alike(given, saved):
            raise ValueError(f"it was saved as a {type(saved).__name__}, and this is a {type(given).__name__}")
        return self._filled(given, saved)

    def _filled(self, given: Any, saved: Any) -> Any:
        if type(given) is type(saved) is tuple:
            return tuple(self._items(given, saved))
        if not (_changeable(given) and _alike(given, saved)) or id(given) in self._taken:
            return saved
        self._taken.add(id(given))
        if isinstance(given, np.random.Generator):
            _require_same(type(given.bit_generator).__name__, type(saved.bit_generator).__name__)
            self.changes.append(lambda: setattr(given.bit_generator, "state", saved.bit_generator.state))
        elif isinstance(given, dict):
            items = {key: self._filled(given.get(key), value) for key, value in saved.items()}
            self.changes += [given.clear, functools.partial(given.update, items)]
        elif isinstance(given, set):
            self.changes += [given.clear, functools.partial(given.update, saved)]
        elif isinstance(given, (list, deque)):
            self.changes += [given.clear, functools.partial(given.extend, self._items(given, saved))]
        else:
            _require_same(f"{given.dtype} {tuple(given.shape)}", f"{saved.dtype} {tuple(saved.shape)}")
            copy_in = given.detach().copy_ if is_tensor(given) else functools.partial(np.copyto, given)
            self.changes.append(functools.partial(copy_in, saved))
        return given

    def _items(self, given: Any, saved: Any) -> list[Any]:
        if len(given) != len(saved):
            return list(saved)
        return [self._filled(own, theirs) for own, theirs in zip(given, saved, strict=True)]


def _changeable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.flags.writeable)
    return is_tensor(value) or isinstance(value, (dict, list, set, deque, np.random.Generator))


def _alike(given: Any, saved: Any) -> bool:
    return type(given) is type(saved) or (is_tensor(given) and is_tensor(saved))


def _require_same(given: str, saved: str) -> None:
    if given != saved:
        raise ValueError(f"it holds a {given} where a {saved} was saved. To take that, leave it out and use the result")
