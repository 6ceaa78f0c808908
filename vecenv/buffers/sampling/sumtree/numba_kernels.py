"""The sum tree's kernels in numba. Each goes level by level across the batch, so that its cache misses overlap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from vecenv.buffers.sampling.sumtree.numpy_kernels import FAN_OUT


def _compiled(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def compile_now(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(signature, cache=True)(function)
        except RuntimeError:  # there is no writable folder for the cache
            return numba.njit(signature)(function)

    return compile_now


@_compiled("i8(f8[::1], f8[::1], i8[::1], i8[::1], f8[::1])")
def assign(sums: np.ndarray, lows: np.ndarray, starts: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> int:
    gained = 0
    for i in range(len(slots)):
        gained += int(masses[i] > 0) - int(sums[slots[i]] > 0)
        sums[slots[i]] = masses[i]
    nodes, count, leaves = slots.copy(), len(slots), starts[1]
    for level in range(1, len(starts)):
        kept = 0
        for i in range(count):  # neighbours in a sorted batch share a parent, which is recomputed once
            parent = nodes[i] // FAN_OUT
            repeated = kept > 0 and nodes[kept - 1] == parent
            nodes[kept] = parent
            kept += int(not repeated)
        count = kept
        below, own = sums[starts[level - 1] :], sums[starts[level] :]
        lows_below = below if level == 1 else lows[starts[level - 1] - leaves :]
        own_lows = lows[starts[level] - leaves :]
        for i in range(count):
            node = np.uint64(nodes[i])  # unsigned, so that numba adds no check for negative indices
            total, lowest = 0.0, np.inf
            for child in range(FAN_OUT):
                place = node * np.uint64(FAN_OUT) + np.uint64(child)
                total += below[place]
                lowest = min(lowest, lows_below[place] if lows_below[place] > 0 else np.inf)
            own[node] = total
            own_lows[node] = lowest if lowest < np.inf else 0.0
    return gained


@_compiled("void(f8[::1], i8[::1], i8, i8[::1], f8[::1])")
def descend(sums: np.ndarray, starts: np.ndarray, top: int, nodes: np.ndarray, targets: np.ndarray) -> None:
    passed, eldest = np.zeros(FAN_OUT + 1), np.empty(len(nodes))
    for level in range(top - 1, -1, -1):
        own = sums[starts[level] :]
        for i in range(len(nodes)):  # a loop this short keeps many loads in flight, and the next finds them cached
            eldest[i] = own[np.uint64(nodes[i] * FAN_OUT)]
        for i in range(len(nodes)):
            base, target = nodes[i] * FAN_OUT, targets[i]
            passed[1] = total = eldest[i]
            pick = int(total <= target)
            for child in range(1, FAN_OUT):  # counts and does not branch, as no branch here could be predicted
                total += own[np.uint64(base + child)]
                passed[child + 1] = total
                pick += int(total <= target)
            if pick == FAN_OUT:
                pick -= 1
                while pick > 0 and own[base + pick] == 0:
                    pick -= 1
            nodes[i], targets[i] = base + pick, target - passed[pick]
