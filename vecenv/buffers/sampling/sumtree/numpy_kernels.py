"""The sum tree's kernels in NumPy. Their numba twins do the same arithmetic in the same order, for the same draws."""

from __future__ import annotations

import functools

import numpy as np

FAN_OUT = 8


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
