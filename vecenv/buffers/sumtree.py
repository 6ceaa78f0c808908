"""A tree over the ring's slots, with the sum and the smallest positive mass under each node.

Each node has 8 children, one cache line of float64. A parent is always recomputed from its children, left to right,
so sums cannot drift, and the tree depends on its leaves alone and not on the order of past updates. The kernels here
and their numba twins do the same arithmetic in the same order, and so give the same draws.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from vecenv.buffers.memory import zeros

FAN_OUT = 8

Cover = list[tuple[int, np.ndarray]]  # disjoint subtrees, as (level, nodes); level 0 is the leaves


class Kernels(NamedTuple):
    assign: Callable[..., int]
    descend: Callable[..., None]


def assign(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> int:
    """Set leaves, the last value winning where a slot repeats. Returns the change in the number of positive ones."""
    distinct = np.unique(slots)
    gained = -np.count_nonzero(sums[distinct])
    sums[slots] = masses
    gained += np.count_nonzero(sums[distinct])
    nodes, leaves = distinct, starts[1]
    for level in range(1, len(starts)):
        nodes = nodes // FAN_OUT
        if starts[level] - starts[level - 1] <= FAN_OUT * len(nodes):
            nodes = np.arange((starts[level] - starts[level - 1]) // FAN_OUT)
        children = _children(sums, starts[level - 1], nodes)
        sums[starts[level] + nodes] = functools.reduce(np.add, children)
        if level > 1:
            children = _children(lows, starts[level - 1] - leaves, nodes)
        lowest = np.where(children > 0, children, np.inf).min(axis=0)
        lows[starts[level] - leaves + nodes] = np.where(lowest < np.inf, lowest, 0)
    return int(gained)


def descend(sums: np.ndarray, starts: np.ndarray, top: int, nodes: np.ndarray, targets: np.ndarray) -> None:
    """Move `nodes`, of level `top`, down to the leaves where `targets` of their mass fall. Both arrays are changed."""
    each = np.arange(len(nodes))
    passed = np.zeros((FAN_OUT + 1, len(nodes)))
    for level in range(top - 1, -1, -1):
        children = _children(sums, starts[level], nodes)
        for child in range(FAN_OUT):
            np.add(passed[child], children[child], out=passed[child + 1])
        picks = _choose(passed[1:] <= targets, children)
        targets -= passed[picks, each]
        nodes *= FAN_OUT
        nodes += picks


def _choose(passed: np.ndarray, children: np.ndarray) -> np.ndarray:
    picks: np.ndarray = passed.sum(axis=0)
    if passed[-1].any():  # rounding carried a target past the total: take the last child that has any mass
        picks = np.minimum(picks, FAN_OUT - 1 - (children[::-1] > 0).argmax(axis=0))
    return picks


def _children(values: np.ndarray, start: int, nodes: np.ndarray) -> np.ndarray:
    """Shaped [child, node], as NumPy is slow along a short last axis."""
    return np.ascontiguousarray(values.reshape(-1, FAN_OUT).take(start // FAN_OUT + nodes, 0).T)


NUMPY_KERNELS = Kernels(assign, descend)


@functools.cache
def best_kernels() -> Kernels:
    try:
        from vecenv.buffers import sumtree_numba
    except ImportError:
        return NUMPY_KERNELS
    return Kernels(sumtree_numba.assign, sumtree_numba.descend)


class SumTree:
    def __init__(self, size: int, kernels: Kernels | None = None) -> None:
        self._chosen = kernels
        widths = [-(-size // FAN_OUT) * FAN_OUT]
        while len(widths) == 1 or widths[-2] > FAN_OUT:
            widths.append(-(-widths[-1] // FAN_OUT**2) * FAN_OUT)
        self._starts = np.cumsum([0, *widths[:-1]])  # of each level; the last holds only the root
        self._top, self._root = len(widths) - 1, sum(widths[:-1])
        self.sums = zeros(sum(widths), (), np.float64)  # the leaves come first, so `sums[slot]` is that slot's mass
        self._lows = zeros(sum(widths[1:]), (), np.float64)  # 0 where a subtree has no mass
        self.count = 0  # of leaves with any mass

    @functools.cached_property
    def _kernels(self) -> Kernels:
        """Found on first use, so that a tree which stays empty never imports numba."""
        return self._chosen or best_kernels()

    @property
    def nbytes(self) -> int:
        return self.sums.nbytes + self._lows.nbytes

    @property
    def total(self) -> float:
        return float(self.sums.item(self._root))

    @property
    def lowest(self) -> float:
        return float(self._lows.item(-FAN_OUT))

    def assign(self, slots: np.ndarray, masses: np.ndarray) -> None:
        self.count += self._kernels.assign(self.sums, self._lows, self._starts, slots, masses)

    def find(self, fractions: np.ndarray, cover: Cover | None = None) -> np.ndarray:
        """The slots at these fractions of the mass of the whole tree, or of `cover`, which must have some."""
        if cover is None:
            slots = np.zeros(len(fractions), np.int64)
            self._kernels.descend(self.sums, self._starts, self._top, slots, fractions * self.total)
            return slots
        # Starting from the cover's own nodes, no mass outside it enters the arithmetic, however large.
        levels = np.concatenate([np.full(len(nodes), level) for level, nodes in cover])
        nodes = np.concatenate([nodes for _, nodes in cover])
        masses = self.sums[self._starts[levels] + nodes]
        levels, nodes, masses = levels[masses > 0], nodes[masses > 0], masses[masses > 0]
        passed = np.concatenate([[0], masses.cumsum()])
        targets = fractions * passed[-1]
        picks = np.minimum(passed.searchsorted(targets, "right") - 1, len(nodes) - 1)
        slots, levels, targets = nodes[picks], levels[picks], targets - passed[picks]
        for level in np.unique(levels).tolist():
            here = levels == level
            found = slots[here]
            self._kernels.descend(self.sums, self._starts, level, found, targets[here])
            slots[here] = found
        return slots

    def cover(self, ranges: Iterable[tuple[int, int]]) -> Cover:
        """A few subtrees that make up these ranges of slots."""
        cover: Cover = []
        for low, high in ranges:
            level, after = 0, []
            while high - low >= 2 * FAN_OUT:
                inner_low, inner_high = -(-low // FAN_OUT), high // FAN_OUT
                cover.append((level, np.arange(low, inner_low * FAN_OUT)))
                after.append((level, np.arange(inner_high * FAN_OUT, high)))
                level, low, high = level + 1, inner_low, inner_high
            cover += [(level, np.arange(low, high)), *reversed(after)]
        return cover

    def occupied(self, limit: int, cover: Cover | None = None) -> np.ndarray:
        """The slots that have mass, or `limit` of them if there are more."""
        found = []
        for top, nodes in [(self._top, np.zeros(1, np.int64))] if cover is None else cover:
            for level in range(top, -1, -1):
                nodes = nodes[self.sums[self._starts[level] + nodes] > 0][:limit]
                if level:
                    nodes = (nodes[:, None] * FAN_OUT + np.arange(FAN_OUT)).ravel()
            found.append(nodes)
        return np.concatenate(found)[:limit]
