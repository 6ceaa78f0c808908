"""A tree over the ring's slots, with the sum and the smallest positive mass under each node.

Each node has 8 children, one cache line of float64. A parent is always recomputed from its children, left to right,
so sums cannot drift, and the tree depends on its leaves alone and not on the order of past updates.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from vecenv.buffers.columns.memory import zeros
from vecenv.buffers.sampling.sumtree.numpy_kernels import FAN_OUT, assign, descend

Cover = list[tuple[int, np.ndarray]]  # disjoint subtrees, as (level, nodes); level 0 is the leaves


class Kernels(NamedTuple):
    assign: Callable[..., int]
    descend: Callable[..., None]


NUMPY_KERNELS = Kernels(assign, descend)


@functools.cache
def best_kernels() -> Kernels:
    try:
        from vecenv.buffers.sampling.sumtree import numba_kernels
    except ImportError:
        return NUMPY_KERNELS
    return Kernels(numba_kernels.assign, numba_kernels.descend)


class SumTree:
    def __init__(self, size: int, kernels: Kernels | None = None) -> None:
        self._chosen = kernels
        widths = [-(-size // FAN_OUT) * FAN_OUT]
        while len(widths) == 1 or widths[-2] > FAN_OUT:
            widths.append(-(-widths[-1] // FAN_OUT**2) * FAN_OUT)
        self._starts = np.cumsum([0, *widths[:-1]], dtype=np.int64)  # of each level; the last holds only the root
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

    def total_of(self, cover: Cover) -> float:
        return float(sum(self.sums[self._starts[level] + nodes].sum() for level, nodes in cover))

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
                cover.append((level, np.arange(low, inner_low * FAN_OUT, dtype=np.int64)))
                after.append((level, np.arange(inner_high * FAN_OUT, high, dtype=np.int64)))
                level, low, high = level + 1, inner_low, inner_high
            cover += [(level, np.arange(low, high, dtype=np.int64)), *reversed(after)]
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
