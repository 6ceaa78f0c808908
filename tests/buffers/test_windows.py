"""Full sequences and timesteps: their chances, long runs and refusals. Values are checked in test_model."""

import numpy as np
import pytest
from scipy import stats

from tests.buffers.support import CHOICE, POINT, filled, step
from vecenv import NotEnoughData, Prioritized, RateLimiter, ReplayBuffer, RolloutBuffer


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("length", "count"), [(8, 5), (8, 200), (10, 5)])  # by a few tries, by a pass, and by both
def test_full_sequences_keep_their_chances_among_themselves(prioritized, length, count):
    buffer = filled(205, 200, episode=10, sampler=Prioritized(alpha=1, beta=1, eps=0) if prioritized else None)
    masses = 1.0 + prioritized * (np.arange(205) // 10 % 3)
    if prioritized:
        buffer.update_priorities(buffer.ids(), masses[5:])
    batches = [buffer.sample_sequences(count, length, padding="none") for _ in range(1000 // count)]
    ids, counts = np.unique(np.concatenate([batch.id for batch in batches]), return_counts=True)
    assert ids.tolist() == [i for i in range(10, 200) if i % 10 <= 10 - length]
    assert stats.chisquare(counts, 1000 * masses[ids] / masses[ids].sum()).pvalue > 0.001
    np.testing.assert_allclose(batches[0].weight, 1 / masses[batches[0].id], rtol=1e-6)


def test_a_queue_gives_each_full_sequence_once():
    buffer = filled(400, episode=10, max_uses=1)
    drawn = np.concatenate([buffer.sample_sequences(8, 9, padding="none").id for _ in range(10)])
    assert sorted(drawn) == [i for i in range(400) if i % 10 < 2]
    with pytest.raises(NotEnoughData, match="a full sequence of 9 steps of one segment, as padding='none' asks"):
        buffer.sample_sequences(1, 9, padding="none")


def test_timesteps_over_many_laps_in_bounded_memory():
    buffer, sizes = ReplayBuffer(600, POINT, CHOICE, seed=0), []
    for t in range(1500):
        buffer.add(*step(t, (0, 1, 2), truncated=t % 7 == 6))
        if t % 10 == 9:
            steps = buffer.sample_timesteps(4, 10)
            assert (steps.obs[..., 0] == steps.env_id).all() and (steps.first[:, 1:] == steps.last[:, :-1]).all()
            assert (np.diff(steps.obs[..., 1]) == ~steps.first[:, 1:]).all() and not steps.terminal.any()
            assert (steps.reward == (steps.obs[..., 1] - 1) * ~steps.first).all()
            sizes.append(buffer.nbytes)
    assert max(sizes[100:]) <= 1.2 * max(sizes[:50])


def test_too_few_timesteps_let_a_waiting_add_pass():
    buffer = ReplayBuffer(99, POINT, CHOICE, limiter=RateLimiter(1, tolerance=6, timeout=0))
    for t in range(7):
        buffer.add(*step(t))
    with pytest.raises(NotEnoughData, match="8 timesteps of one env with no cut"):
        buffer.sample_timesteps(1, 8)
    buffer.add(*step(7))
    assert buffer.sample_timesteps(1, 8).step_id.tolist() == [list(range(8))]


@pytest.mark.parametrize("kind", [lambda *spaces: ReplayBuffer(9, *spaces), RolloutBuffer])
def test_update_extras_refuses_whole_and_changes_a_keys_kind(kind):
    buffer = kind(POINT, CHOICE)
    buffer.add(*step(0, (0, 1)), extras={"h": np.zeros((2, 3)), "k": {"x": [1, 2]}})
    for ids, extras, error, message in [
        ([0, 2], {"h": np.ones((2, 3))}, IndexError, "id 2 was never given"),
        ([0, -2], {"h": np.ones((2, 3))}, IndexError, "id -2 was never given"),
        ([0], {"new": [1], "h": np.ones((1, 4))}, ValueError, r"extras\['h'\] has shape \(4,\)"),
        ([[0, 1]], {"h": np.ones((2, 3))}, ValueError, "each of the 1 x 2 rows"),
        ([0.0], {}, TypeError, "ids must be integers"),
    ]:
        with pytest.raises(error, match=message):
            buffer.update_extras(ids, extras)
    assert not buffer.get([0, 1]).extras["h"].any() and "new" not in buffer.get([0]).extras
    buffer.update_extras([1], {"k": [5]})
    assert buffer.get([0, 1]).extras["k"].tolist() == [{"x": 1}, 5]


def test_an_unknown_padding():
    with pytest.raises(ValueError, match="padding must be 'zero', 'edge' or 'none'"):
        filled(3).sample_sequences(1, 2, padding=None)
