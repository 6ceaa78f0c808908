"""The sum tree, against a plain array."""

import importlib.util

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.buffers.support import assert_same
from vecenv.buffers.sampling.sumtree.tree import NUMPY_KERNELS, SumTree, best_kernels


@settings(max_examples=50)
@given(st.sampled_from([1, 7, 8, 9, 64, 65, 513, 5000]), st.integers(0, 2**32))
def test_both_kernels_agree_with_each_other_and_with_an_array(size, seed):
    assert (best_kernels() is NUMPY_KERNELS) == (importlib.util.find_spec("numba") is None)
    rng, masses = np.random.default_rng(seed), np.zeros(size)
    trees = SumTree(size, NUMPY_KERNELS), SumTree(size)
    for count in (size, 3, 50, 0, 50):
        slots, values = (
            rng.integers(size, size=count),
            10.0 ** rng.uniform(-20, 20, count) * rng.integers(2, size=count),
        )
        masses[slots] = values
        for tree in trees:
            tree.assign(slots, values)
            assert tree.count == np.count_nonzero(masses) and tree.total == pytest.approx(masses.sum())
            assert tree.lowest == min(masses[masses > 0], default=0)
        low, high = np.sort(rng.integers(size + 1, size=2)).tolist()
        for start, stop, cover in ((0, size, None), (low, high, trees[0].cover([(low, high)]))):
            inside = start + np.flatnonzero(masses[start:stop])
            assert sorted(trees[0].occupied(size, cover)) == inside.tolist()
            if len(inside):
                fractions = np.append(rng.random(50), [0, 1 - 2**-53, 1])
                found = trees[0].find(fractions, cover)
                assert_same(trees[1].find(fractions, cover), found)
                assert np.isin(found, inside).all()
                shares = masses[inside].cumsum() / masses[inside].sum()
                assert found[:50].tolist() == inside[shares.searchsorted(fractions[:50], "right")].tolist()
