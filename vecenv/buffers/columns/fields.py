"""Which fields a read is asked for. Each has None for all of it, or the paths of the keys that are wanted in it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from vecenv.buffers.columns.flat import SPARSE
from vecenv.data.layout import Layout, path_name

Paths = frozenset[tuple[Any, ...]] | None
Fields = dict[str, Paths]

# What each kind of read gives unless it is told otherwise.
_EVERY_READ = ("obs", "action", "reward", "weight", "id", "env_id", "info", "extras")
TRANSITIONS: Fields = dict.fromkeys(
    (*_EVERY_READ, "next_obs", "next_info", "terminated", "truncated", "discount", "steps")
)
SEQUENCES: Fields = TRANSITIONS | dict.fromkeys(("step_id", "mask", "learn_mask", "first"))
TIMESTEPS: Fields = dict.fromkeys((*_EVERY_READ, "step_id", "first", "last", "terminal"))


def parsed(given: Any, known: Iterable[str], observations: Layout, actions: Layout, info_keys: Any) -> Fields:
    """A list of names, such as `["reward", "obs/cameras/left", "extras/value"]`, among the fields `known`."""
    names = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"fields must be a list of one or more names, such as ['reward', 'obs/state'], got {given!r}")
    choices: dict[str, tuple[str, Paths]] = {name: (name, None) for name in known}
    if not choices.keys() >= set(names):
        for field, layout in (("obs", observations), ("next_obs", observations), ("action", actions)):
            for path in _keys(layout.unflatten([None] * len(layout.leaves))) if field in choices else ():
                choices[path_name((field, *path))] = field, frozenset([path])
    fields: Fields = {}
    for name in names:
        field, _, key = name.partition("/")
        if field in SPARSE and field in choices and key:
            if field != "extras" and info_keys != "all" and key not in info_keys:
                raise ValueError(f"fields names {name!r}, but only the keys in info_keys={info_keys} are stored")
            choices[name] = field, frozenset([(key,), (f"_{key}",), (f"_{key} (mask)",)])
        if name not in choices:
            raise ValueError(f"fields names {name!r}, but this read has only {list(choices)}")
        fields = merged(fields, dict([choices[name]]))
    return fields


def _keys(tree: Any, path: tuple[Any, ...] = ()) -> Iterable[tuple[Any, ...]]:
    for key, branch in tree.items() if isinstance(tree, dict) else ():
        yield (*path, key)
        yield from _keys(branch, (*path, key))


def merged(fields: Fields, more: Fields) -> Fields:
    both = fields | more
    for name in fields.keys() & more.keys():
        one, other = fields[name], more[name]
        both[name] = None if one is None or other is None else one | other
    return both


def covers(paths: Paths, path: tuple[Any, ...]) -> bool:
    return paths is None or (bool(paths) and any(path[: len(each)] == each for each in paths))


def pruned(tree: Any, paths: Paths) -> Any:
    """Nested dicts, with only the keys on these paths."""
    if paths is None or () in paths or not isinstance(tree, Mapping):
        return tree
    rests = {key: frozenset(path[1:] for path in paths if path[0] == key) for key in tree}
    return {key: pruned(tree[key], rest) for key, rest in rests.items() if rest}
