"""What is drawn, how often, and with which weights."""

import numpy as np
import pytest

from tests.buffers.support import assert_same, filled, step
from vecenv import NotEnoughData, Prioritized


@pytest.mark.parametrize("within", [None, slice(10, 90), slice(None, None, 3)])
@pytest.mark.parametrize("options", [{}, {"max_uses": 10**9}, {"sampler": Prioritized(alpha=0.5, eps=1)}])
def test_frequencies(options, within):
    buffer = filled(250, capacity=100, **options)
    masses = np.ones(100)
    if "sampler" in options:
        buffer.update_priorities(buffer.ids(), np.arange(100) % 25)
        masses = np.sqrt(np.arange(100) % 25 + 1)
    ids = np.concatenate([buffer.sample(40, sample_range=within).id for _ in range(500)])
    counts, masses = np.bincount(ids - 150, minlength=100)[within or slice(None)], masses[within or slice(None)]
    assert counts.sum() == len(ids)
    expected, freedom = masses / masses.sum() * len(ids), len(counts) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 4 * np.sqrt(
        2 * freedom
    )  # chi-square, p about 0.0005


def test_draws_are_stratified():
    assert filled(64, sampler=Prioritized()).sample(64).id.tolist() == list(range(64))


def test_huge_priorities_leave_no_trace_and_zero_is_never_drawn():
    buffer = filled(20, capacity=1000, sampler=Prioritized(alpha=1, eps=0))
    buffer.update_priorities(buffer.ids(), np.full(20, 1e200))
    buffer.update_priorities([3, 4], [1e-30, 1e-30])
    assert set(buffer.sample(50, sample_range=slice(3, 5)).id) == {3, 4}
    buffer.update_priorities(buffer.ids(), np.where(buffer.ids() == 7, 1e-200, 0))
    assert set(buffer.sample(500).id) == {7} and buffer.core.sampler.mass() == (1e-200, 1e-200, 1e200)
    buffer.update_priorities([7], [0])
    with pytest.raises(NotEnoughData, match="0 are eligible"):
        buffer.sample(1)


def test_a_late_update_misses_the_row_that_took_the_slot():
    buffer = filled(2, sampler=Prioritized())
    buffer.add(*step(2))
    buffer.update_priorities([0], [1000])
    buffer.add(*step(3))
    assert buffer.sample(8).weight.tolist() == [1] * 8
    assert (buffer.stats().stale_updates, buffer.stats().priority_max) == (1, 1)


@pytest.mark.parametrize(
    ("ids", "priorities", "error"),
    [
        *(([0, 1], [5, bad], ValueError) for bad in (np.nan, np.inf, -1, 1e308)),
        ([0, 1], [5], ValueError),
        ([0, 1], ["a", "b"], TypeError),
        ([0, 4], [5, 5], IndexError),
        ([0, -1], [5, 5], IndexError),
    ],
)
def test_a_refused_update_changes_nothing(ids, priorities, error):
    buffer = filled(4, sampler=Prioritized())
    before = buffer.state_dict()
    with pytest.raises(error):
        buffer.update_priorities(ids, priorities)
    assert_same(buffer.state_dict(), before)


def test_beta_anneals_and_can_be_set():
    sampler = Prioritized(alpha=1, beta=0.2, anneal_steps=4, eps=0)
    buffer, twin = filled(2, sampler=sampler), filled(2, sampler=sampler)
    buffer.update_priorities([0, 1], [1, 2])

    def used():
        return -np.log2(buffer.sample(30).weight.min())

    assert [used(), used(), sampler.beta, twin.stats().beta] == pytest.approx([0.2, 0.4, 0.6, 0.2])
    buffer.sampler.beta = 0.5
    assert [used(), used(), used(), used()] == pytest.approx([0.5, 0.75, 1, 1])
    sampler.beta = 0.1
    assert [used(), used(), buffer.stats().beta] == pytest.approx([0.1, 0.1, 0.1], abs=1e-6)


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"beta": 2}, {"eps": np.nan}, {"anneal_steps": 0}, {"normalize": 1}]
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Prioritized(**options)
