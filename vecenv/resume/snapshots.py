"""Exact snapshots of objects' attributes, at any depth, as plain data that is put back in place.

A `Tracker` is made with its objects, and notes where each thing in them lies then: that path is the thing's *origin*.
Another process makes the same objects, so a thing with an origin is found there and written to in place, and one
without is made anew. Nothing is imported and no constructor runs. What can be neither is named in `unsaved`.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vecenv.data import codec, packing
from vecenv.resume import kinds
from vecenv.resume.leaves import LEAVES

# {"nodes": a `Node` as a list for each thing, "roots": name -> node, "own": name -> state_dict(), "unsaved": paths}
Snapshot = dict[str, Any]

_NUMPY_SCALARS = {np.dtype(code).type for code in "?bhilqBHILQefdFDSUmM"}
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, *_NUMPY_SCALARS})
_LARGE = 1 << 20  # bytes of an array
_BOUNDS = ("low", "high", "bounded_below", "bounded_above")
_MISSING = object()


class Node(NamedTuple):
    """One thing. Each of its parts is a scalar, a tuple of scalars, or `[index]` of another node."""

    kind: str
    cls: str
    origin: str | None
    detail: Any
    items: list[Any]
    attributes: dict[str, Any]
    settings: list[Any]  # the places of the scalars that are as they were made
    deleted: list[str]  # attributes that it was made with


class Found(NamedTuple):
    path: str
    value: Any
    node: Node


def saves_itself(value: Any) -> bool:
    """Looked up statically, since a wrapper may pass unknown names on."""
    return all(inspect.getattr_static(value, name, None) is not None for name in ("state_dict", "load_state_dict"))


class Tracker:
    """Takes and restores snapshots of `roots`, by name. Make it when they are new.

    It does not enter the objects in `outside`, nor the roots' attributes in `skip`. With `ask`, a root that has
    `state_dict` and `load_state_dict` methods is asked, and of its attributes only scalars and generators are taken.
    """

    def __init__(
        self, roots: Mapping[str, Any], *, outside: Iterable[Any] = (), skip: Collection[str] = (), ask: bool = True
    ) -> None:
        self.roots, self._skip = dict(roots), skip
        self._outside = {id(value): value for value in outside}
        self._asked = {name: root for name, root in roots.items() if ask and saves_itself(root)}
        self._root_ids = {id(root): name for name, root in roots.items()}
        self._made: dict[str, Found] = {}  # by origin. Holding the things keeps their ids unique
        self._origins: dict[int, str] = {}
        self._packages: set[str] = set()  # whose classes a snapshot may name
        for module in {base.__module__ for root in roots.values() for base in type(root).__mro__}:
            for one in getattr(sys.modules.get(module), "__dict__", {}).values():
                if issubclass(type(one), (type, types.ModuleType)):
                    name = one.__module__ if isinstance(one, type) else one.__name__
                    self._packages.add(str(name).partition(".")[0])
        self.adopt(self.roots)

    def adopt(self, values: Mapping[str, Any]) -> None:
        """Give origins to more things, which whoever restores will have adopted under the same names."""
        fresh = {name: value for name, value in values.items() if not _is_scalar(value)}
        for path, value, node in self._walk(fresh, known=False):
            if path in self._made:
                self._origins.pop(id(self._made[path].value), None)
            detail = _checksum(node.detail) if _is_large(node) else None
            self._made[path], self._origins[id(value)] = Found(path, value, node._replace(detail=detail)), path
            self._packages.add(kinds.package_of(type(value)))

    def made_with(self, *which: str) -> list[Any]:
        """The things of these kinds that have origins."""
        return [one.value for one in self._made.values() if one.node.kind in which]

    def _walk(self, roots: Mapping[str, Any], known: bool = True) -> list[Found]:
        """Each root is gone through before the next, so what several hold has its path in the first."""
        places: dict[int, int] = {}
        found: list[Any] = []
        waiting: list[int] = []

        def refer(value: Any, path: str, step: str) -> list[int]:
            if id(value) not in places:
                places[id(value)] = len(found)
                waiting.append(len(found))
                found.append((_joined(path, step), value))
            return [places[id(value)]]

        for name, root in roots.items():
            refer(root, name, "")
        for first in range(len(found)):
            waiting[:] = [first]
            for place in waiting:  # which grows
                path, value = found[place]
                kind, detail, items, attributes = self._read(value, known)
                for i, item in enumerate(items):
                    if not _is_scalar(item):
                        items[i] = refer(item, path, _item_step(kind, items, i))
                for name, item in attributes.items():
                    if not _is_scalar(item):
                        attributes[name] = refer(item, path, f".{name}")
                origin, cls = self._origins.get(id(value)), kinds.name_of(type(value))
                found[place] = Found(path, value, Node(kind, cls, origin, detail, items, attributes, [], []))
        return found if known else [one for one in found if one.node.origin is None]

    def _read(self, value: Any, known: bool = True) -> tuple[str, Any, list[Any], dict[str, Any]]:
        if id(value) in self._outside or (not known and id(value) in self._origins):
            return kinds.FIXTURE, None, [], {}
        name = self._root_ids.get(id(value))
        try:
            kind = kinds.kind_of(value)
            detail, attributes = kinds.detail_of(kind, value), kinds.attributes_of(kind, value)
        except Exception:  # a sparse tensor, say, or a proxy that answers for something else
            return kinds.OPAQUE, None, [], {}
        if name is not None:
            attributes = {key: one for key, one in attributes.items() if key not in self._skip}
        if name in self._asked:
            plain = (*SCALARS, np.random.Generator)
            return "asked", None, [], {key: one for key, one in attributes.items() if type(one) in plain}
        if isinstance(value, gym.spaces.Box) and (not known or id(value) in self._origins):
            attributes = {key: one for key, one in attributes.items() if key not in _BOUNDS}  # as large as four frames
        return kind, detail, kinds.items_of(kind, value), attributes

    # Taking

    def take(self) -> Snapshot:
        """Plain data that shares nothing with the objects. Its `unsaved` lists the paths of what it does not cover.

        Of a large array that is as it was made, it has only a checksum.
        """
        return self.take_with_unsaved()[0]

    def take_with_unsaved(self) -> tuple[Snapshot, list[Found]]:
        """`take`, and the things that it does not cover."""
        found = self._walk(self.roots)
        places = {id(one.value): place for place, one in enumerate(found)}
        unsaved = [one for one in found if not self._covers(one, places)]
        own = {}
        for name, root in self._asked.items():
            try:
                own[name] = packing.snapshot(root.state_dict())
            except Exception as error:
                unsaved.append(found[places[id(root)]]._replace(path=f"{name}.state_dict(), which raised {error!r}"))
        snapshot = {
            "nodes": [list(self._copied(one, places)) for one in found],
            "roots": {name: places[id(root)] for name, root in self.roots.items()},
            "own": own,
            "unsaved": [one.path for one in unsaved],
        }
        return snapshot, unsaved

    def _covers(self, one: Found, places: Mapping[int, int]) -> bool:
        node, cls = one.node, type(one.value)
        if node.origin is not None or node.kind == kinds.DISPLAY:
            return node.kind != kinds.OPAQUE
        if node.kind == "tensor" and id(one.value._base) in places:  # a copy would part it from its base
            return False
        if node.kind in kinds.NEEDS_CLASS and node.cls not in kinds.BUILT_IN and not self._may_name(cls.__module__):
            return False
        return kinds.can_make(node.kind, cls, node.detail)

    def _may_name(self, module: str) -> bool:
        package = module.partition(".")[0]
        return package in self._packages and package not in sys.stdlib_module_names

    def _copied(self, one: Found, places: Mapping[int, int]) -> Node:
        node, value = one.node, one.value
        if node.origin is None:
            base = value.base if node.kind == "array" else None
            if id(base) in places and type(base) is np.ndarray and base.flags.forc and value.size:
                layout = [value.shape, value.dtype.str, value.ctypes.data - base.ctypes.data, value.strides]
                return node._replace(kind="view", detail=layout, items=[[places[id(base)]]])
            return node._replace(detail=packing.copy_data(node.detail))
        made = self._made[node.origin].node
        if _is_large(node) and _checksum(node.detail) == made.detail:
            return node._replace(kind="unchanged", detail=made.detail)
        first = _scalars(made)
        settings = [place for place, now in _scalars(node).items() if _same(first.get(place, _MISSING), now)]
        deleted = [name for name in made.attributes if name not in node.attributes and node.kind != "asked"]
        return node._replace(detail=packing.copy_data(node.detail), settings=settings, deleted=deleted)

    # Restoring

    def restore(self, snapshot: Snapshot, *, settings: bool = True, reuse: bool = False) -> list[str]:
        """Put a snapshot back. Returns the paths of what could not be, which is left as it is.

        Text that never changed, such as a path, stays the receiver's own; without `settings`, so do such numbers.
        With `reuse`, the objects are about as in the snapshot already, and what is in its place is not made anew.
        """
        nodes = [Node(*node) for node in snapshot["nodes"]]
        paths, targets, missed = _paths(snapshot), self._targets(nodes, reuse), []
        # Mappings and sets come last, since their keys must be whole before they are hashed.
        for place in sorted(range(len(nodes)), key=lambda place: (nodes[place].kind in ("dict", "set"), -place)):
            node, target = nodes[place], targets[place]
            if target is _MISSING:
                missed += [paths[place]] if node.kind != kinds.DISPLAY else []
            elif not self._write(node, target, targets, settings):
                missed.append(paths[place])
        for name, root in self._asked.items():
            if name in snapshot["own"]:
                root.load_state_dict(packing.snapshot(snapshot["own"][name]))
        return missed + [name for name in self.roots if name not in snapshot["roots"]]

    def _targets(self, nodes: list[Node], reuse: bool) -> list[Any]:
        """For each node, the object that it is written to."""
        targets = [self._made[node.origin].value if node.origin in self._made else _MISSING for node in nodes]
        targets = [one if _fits(node, one) else _MISSING for node, one in zip(nodes, targets, strict=True)]
        taken, in_place = {id(one) for one in targets}, dict[int, Any]()
        classes = {name: self._class(name) for name in {node.cls for node in nodes if node.kind in kinds.NEEDS_CLASS}}
        for place, node in enumerate(nodes):  # a holder comes before what it holds
            present = in_place.get(place, _MISSING)
            usable = id(present) not in taken and _fits(node, present)
            if targets[place] is _MISSING and not (usable and reuse):
                targets[place] = _blank(node, classes.get(node.cls))
            if targets[place] is _MISSING and usable and (reuse or node.kind not in ("tuple", "view")):
                targets[place] = present
                taken.add(id(present))
            if (holder := present if targets[place] is _MISSING or not node.origin else targets[place]) is not _MISSING:
                _, _, items, attributes = self._read(holder)
                pairs = [(part, attributes.get(name, _MISSING)) for name, part in node.attributes.items()]
                for part, held in [*pairs, *zip(node.items, items, strict=False)]:
                    if type(part) is list:
                        in_place.setdefault(part[0], held)
        _complete(nodes, targets, classes)
        return targets

    def _class(self, name: str) -> type | None:
        module, _, qualified = name.partition(":")
        if name in kinds.BUILT_IN or not self._may_name(module):
            return kinds.BUILT_IN.get(name)
        found = getattr(sys.modules.get(module), "__dict__", {}).get(qualified)
        if isinstance(found, type) and kinds.name_of(found) == name:
            return found
        return next((cls for cls in _all_classes() if kinds.name_of(cls) == name), None)  # local, or sent by value

    def _write(self, node: Node, target: Any, targets: list[Any], settings: bool) -> bool:
        if node.kind == "unchanged":
            return bool(_checksum(self._read(target)[1]) == node.detail)
        if node.kind in (kinds.FIXTURE, kinds.DISPLAY, kinds.OPAQUE, "view"):
            return True
        kind, _, _, now = self._read(target)
        if kind != node.kind:
            return False
        first = _scalars(self._made[node.origin].node) if node.origin in self._made else {}
        own = {at: first[at] for at in node.settings if at in first and (not settings or type(first[at]) is str)}

        def resolved(place: Any, part: Any) -> Any:
            return targets[part[0]] if type(part) is list else own.get(place, part)

        items = [resolved(_item_place(node, i), part) for i, part in enumerate(node.items)]
        try:
            if not any(item is _MISSING for item in items):
                kinds.write(node.kind, target, node.detail, items)
        except (TypeError, ValueError, RuntimeError):  # it was made with another shape
            return False
        as_made = self._made[node.origin].node.attributes if node.origin in self._made else {}
        for name in now.keys() - node.attributes.keys():
            if name in node.deleted or (name not in as_made and node.kind != "asked"):
                kinds.delete_attribute(target, name)
        for name, part in node.attributes.items():
            value, old = resolved(name, part), now.get(name, _MISSING)
            if value is not _MISSING and not _same(value, old):
                kinds.set_attribute(node.kind, target, name, value)
        return True


def _blank(node: Node, cls: type | None) -> Any:
    if node.kind == "tuple" or (node.kind in kinds.NEEDS_CLASS and not (cls and kinds.kind_of_class(cls) == node.kind)):
        return _MISSING
    with contextlib.suppress(LookupError):  # its library is not loaded
        if kinds.can_make(node.kind, cls or object, node.detail):
            return kinds.make(node.kind, cls, node.detail)
    return _MISSING


def _complete(nodes: list[Node], targets: list[Any], classes: Mapping[str, Any]) -> None:
    """Make what needs its items first, and give up each new container that would lack one."""
    changed = True
    while changed:
        changed = False
        for place, node in reversed(list(enumerate(nodes))):
            items = [targets[part[0]] if type(part) is list else part for part in node.items]
            late = node.kind in ("tuple", "view")
            if targets[place] is not _MISSING or not late or any(one is _MISSING for one in items):
                continue
            if node.kind == "view":
                shape, dtype, offset, strides = node.detail
                targets[place] = np.ndarray(shape, codec.plain_dtype(dtype), items[0], offset, strides)
            elif (cls := classes[node.cls]) is not None and kinds.kind_of_class(cls) == "tuple":
                with contextlib.suppress(AttributeError):  # a frozenset of objects that are yet to be written to
                    targets[place] = kinds.native_base(cls).__new__(cls, items)
            changed |= targets[place] is not _MISSING
    changed = True
    while changed:
        changed = False
        for place, node in reversed(list(enumerate(nodes))):
            parts = [targets[part[0]] for _, part in _parts(node) if type(part) is list]
            if node.origin is None and targets[place] is not _MISSING and any(one is _MISSING for one in parts):
                targets[place], changed = _MISSING, True


def _fits(node: Node, value: Any) -> bool:
    if value is _MISSING or kinds.name_of(type(value)) != node.cls:
        return False
    if node.kind in ("enum", "tuple") or (node.kind in LEAVES and not LEAVES[node.kind].write):  # immutable
        return node.origin is not None and (node.kind != "jax" or np.array_equal(value, node.detail))
    if node.kind == "generator" and node.detail[1] and node.detail[1]["n_children_spawned"]:
        return bool(kinds.detail_of(node.kind, value)[1] == node.detail[1])  # which cannot be set
    if node.kind == "array":
        return bool(value.shape == node.detail.shape and value.dtype == node.detail.dtype)
    return node.kind in ("asked", "unchanged", "view", kinds.FIXTURE) or kinds.kind_of(value) == node.kind


def _all_classes() -> Iterator[type]:
    """The newest first, of those with the same bases."""
    waiting, seen = [object], set[int]()
    while waiting:
        yield (cls := waiting.pop())
        waiting += [one for one in type.__subclasses__(cls) if id(one) not in seen]
        seen.update(map(id, type.__subclasses__(cls)))


def _is_scalar(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) is tuple and SCALARS.issuperset(map(type, value)))


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and _is_scalar(first) and repr(first) == repr(second))


def _item_place(node: Node, i: int) -> Any:
    """Unlike any attribute's name. A mapping's value goes by its key."""
    if node.kind != "dict":
        return i if node.kind == "list" else None
    return (node.items[i - 1],) if i % 2 and type(node.items[i - 1]) is not list else None


def _scalars(node: Node) -> dict[Any, Any]:
    parts = {_item_place(node, i): item for i, item in enumerate(node.items)} | node.attributes
    return {place: part for place, part in parts.items() if place is not None and type(part) is not list}


def _item_step(kind: str, items: list[Any], i: int) -> str:
    if kind != "dict":
        return f"[{i}]"
    if i % 2 == 0:
        return f".keys()[{i // 2}]"
    return f".values()[{i // 2}]" if type(items[i - 1]) is list else f"[{items[i - 1]!r}]"


def _parts(node: Node) -> Iterator[tuple[str, Any]]:
    yield from ((_item_step(node.kind, node.items, i), item) for i, item in enumerate(node.items))
    yield from ((f".{name}", part) for name, part in node.attributes.items())


def _paths(snapshot: Snapshot) -> dict[int, str]:
    paths = {place: name for name, place in snapshot["roots"].items()}
    for place, node in enumerate(snapshot["nodes"]):
        for step, part in _parts(Node(*node)):
            if type(part) is list:
                paths.setdefault(part[0], _joined(paths[place], step))
    return paths


def _joined(path: str, step: str) -> str:
    """Of bounded length, at any depth."""
    whole = path + step
    return whole if len(whole) < 300 else f"{whole[:100]}<{zlib.crc32(whole.encode()):x}>{whole[-100:]}"


def _is_large(node: Node) -> bool:
    return node.kind == "mujoco" or (node.kind in ("array", "tensor") and _array(node.detail).nbytes >= _LARGE)


def _array(detail: Any) -> np.ndarray:
    return detail[0] if type(detail) is list else detail  # type: ignore[no-any-return]


def _checksum(detail: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(_array(detail)).reshape(-1).view(np.uint8).data)
