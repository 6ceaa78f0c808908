"""Which leaves share a pool of frames, and how a stacked leaf is taken apart into frames and put together again."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecenv.arguments import integer
from vecenv.buffers.columns.memory import pieces
from vecenv.data.layout import Layout, Leaf


@dataclass(frozen=True)
class LeafGroup:
    """The leaves that share a pool, by their place in the layout.

    A pool holds a stack as `[k, *frame]`. A leaf of another form has an `axis`, which is k equal parts. A frame is one
    of those parts with that axis moved to the front, so that whole planes of pixels are copied and compared.
    """

    places: tuple[int, ...]
    stack: tuple[int, ...]  # (k,) for a stacked leaf, or ()
    axis: int | None = None

    def frame_shape(self, leaf: Leaf) -> tuple[int, ...]:
        if self.axis is None:
            return leaf.shape[len(self.stack) :]
        return (leaf.shape[self.axis] // self.stack[0], *leaf.shape[: self.axis], *leaf.shape[self.axis + 1 :])

    def frame_bytes(self, layout: Layout) -> list[int]:
        """The size of one frame of each leaf."""
        return [layout.leaves[place].nbytes // math.prod(self.stack) for place in self.places]

    def split(self, column: np.ndarray, leaf: Leaf) -> np.ndarray:
        """A view of some observations as `[rows, k, *frame]`."""
        return np.moveaxis(column, 1 + (self.axis or 0), 1).reshape(len(column), *self.stack, *self.frame_shape(leaf))

    def joined(self, stacks: np.ndarray, leaf: Leaf) -> np.ndarray:
        """The reverse, for any leading axes, as a contiguous array."""
        leading = stacks.shape[: -1 - len(leaf.shape)]
        if not self.axis:
            return stacks.reshape(*leading, *leaf.shape)
        count, before, after = math.prod(leading), math.prod(leaf.shape[: self.axis]), leaf.shape[self.axis + 1 :]
        planes = stacks.reshape(count, leaf.shape[self.axis], before, math.prod(after))
        result = np.empty((count, before, leaf.shape[self.axis], math.prod(after)), stacks.dtype)
        for part in pieces(count, planes):  # one transposing copy would run NumPy's inner loop over a few bytes
            for plane in range(planes.shape[1]):
                result[part, :, plane] = planes[part, plane]
        return result.reshape(*leading, *leaf.shape)


def groups_of(layout: Layout, frame_stack: Any, stack_axis: Any = None) -> list[LeafGroup]:
    depths = _by_name(layout, "frame_stack", frame_stack)
    axes = _by_name(layout, "stack_axis", stack_axis)
    names_others = isinstance(stack_axis, Mapping) and not axes.keys() <= depths.keys()
    if names_others or (stack_axis and not depths):
        raise ValueError(f"stack_axis={stack_axis!r} needs a frame_stack for the same leaves, got {frame_stack!r}")
    named = [
        _stacked(place, leaf, integer("frame_stack", depths[leaf.name]), axes.get(leaf.name))
        for place, leaf in enumerate(layout.leaves)
        if leaf.name in depths
    ]
    stacked = [group for group in named if group.stack != (1,)]
    plain = LeafGroup(tuple(sorted(set(range(len(layout.leaves))) - {group.places[0] for group in stacked})), ())
    return [plain, *stacked] if plain.places or not stacked else stacked


def _by_name(layout: Layout, option: str, given: Any) -> Mapping[Any, Any]:
    names = [leaf.name for leaf in layout.leaves]
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(names, given)
    for name in given:
        if name not in names:
            raise ValueError(f"{option} names {name!r}, but the observation space's leaves are {names}")
    return given


def _stacked(place: int, leaf: Leaf, depth: int, given: Any) -> LeafGroup:
    shape = leaf.shape
    axis = 0 if given is None or not shape else integer("stack_axis", given, -len(shape), len(shape) - 1) % len(shape)
    # The 84 rows of an (84, 84, 4) image are also 4 equal parts, so there axis 0 must be asked for.
    # A leaf that ends in a square, as (12, 8, 8) does, has its channels first.
    last = len(shape) > 1 and shape[-1] % depth == 0
    doubtful = given is None and last and depth != shape[0] > shape[-1] != shape[-2]
    if not shape or shape[axis] % depth or doubtful:
        what = f"the leaf {leaf.name!r}" if leaf.path else "the observation"
        advice = "; say which axis holds them: stack_axis=-1 for the last" if last and given is None else ""
        advice += ", or 0 for the first" if doubtful and not shape[0] % depth else ""
        advice += f"; to stack only some leaves, name them: frame_stack={{name: {depth}}}" if leaf.path else ""
        raise ValueError(
            f"frame_stack={depth} needs {depth} frames on axis {axis}, but {what} has shape {shape}{advice}"
        )
    return LeafGroup((place,), (depth,), None if axis == 0 and shape[0] == depth else axis)
