"""Advantages against the textbook loop, and minibatches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.buffers.support import CHOICE, POINT, assert_same, points, step
from vecenv import NotEnoughData, RolloutBuffer


def value_of(obs):
    return np.sin(obs[:, 0] + 3.0 * obs[:, 1].astype(np.float64))


def collect(writer, rng, clocks, count):
    """Step random subsets of envs. Returns the segments, as lists of (id, env, t, terminated)."""
    segments, current = [], {}
    for _ in range(count):
        env = int(rng.integers(len(clocks)))
        t, (terminated, truncated, cut) = clocks[env], rng.random(3) < 0.06
        obs, *rest = step(t, [env], terminated, truncated)
        (row,) = writer.append(*rest, env_ids=[env], extras={"value": value_of(obs)})
        if env not in current:
            segments.append(current.setdefault(env, []))
        current[env].append((row, env, t, terminated))
        clocks[env] += 1
        if terminated or truncated or cut:
            del current[env]
            clocks[env] += 10
            writer.start(points(clocks[env], [env]), env_ids=[env])
    return segments


def expected_advantages(segments, gamma, gae_lambda):
    advantages = {}
    for segment in segments:
        running = 0
        for row, env, t, terminated in reversed(segment):
            value, next_value = value_of(np.array([[env, t], [env, t + 1]]))
            running = t + gamma * next_value * (not terminated) - value + gamma * gae_lambda * running
            advantages[row] = running
    return np.array([advantages[row] for row in sorted(advantages)])


@settings(max_examples=50)
@given(st.integers(0, 2**32), st.integers(1, 3), st.sampled_from([0, 0.9, 1]), st.sampled_from([0, 0.8, 1]))
@pytest.mark.slow
def test_advantages_and_minibatches_over_several_rollouts(seed, envs, gamma, gae_lambda):
    rng, buffer, clocks = np.random.default_rng(seed), RolloutBuffer(POINT, CHOICE, seed=0), [0] * envs
    writer, calls = buffer.writer(), []
    writer.start(points(0, range(envs)))
    for count in (13, 70):
        segments, ids = collect(writer, rng, clocks, count), buffer.ids()
        buffer.compute_advantages(lambda b: (calls.append(b.id.tolist()), value_of(b.next_obs))[1], gamma, gae_lambda)
        unfinished = sorted(segment[-1][0] for segment in segments if not segment[-1][3])
        assert calls == ([unfinished] if unfinished else [])
        whole = buffer.get(ids, gamma=gamma)
        np.testing.assert_allclose(whole.advantage, expected_advantages(segments, gamma, gae_lambda), 1e-6, 1e-6)
        np.testing.assert_allclose(whole.value_target, whole.advantage + value_of(whole.obs), 1e-6, 1e-6)

        parts = list(buffer.minibatches(4))
        assert [len(part) for part in parts] == [len(part) for part in np.array_split(ids, 4)]
        assert sorted(np.concatenate([part.id for part in parts])) == ids.tolist()
        assert_same(parts[0], buffer.get(parts[0].id, gamma=gamma))

        parts = list(buffer.minibatches(2, length=5))
        runs = [[row[0] for row in segment[low : low + 5]] for segment in segments for low in range(0, len(segment), 5)]
        assert sorted(row for part in parts for row in part.step_id.tolist()) == sorted(
            (r + [-1] * 5)[:5] for r in runs
        )
        for part in parts:
            assert_same(part.advantage[part.mask], whole.advantage[part.step_id[part.mask] - ids[0]])
            assert not part.advantage[~part.mask].any() and not part.value_target[~part.mask].any()
        buffer.clear()
        calls.clear()


def test_each_pass_is_shuffled_from_the_seed():
    orders = []
    for buffer in (RolloutBuffer(POINT, CHOICE, seed=1), RolloutBuffer(POINT, CHOICE, seed=1)):
        buffer.add(*step(0, range(50)))
        orders += [next(buffer.minibatches(1)).id.tolist() for _ in range(2)]
    assert orders[0] == orders[2] != orders[1] == orders[3]


def test_misuse():
    buffer = RolloutBuffer(POINT, CHOICE)
    with pytest.raises(NotEnoughData, match="empty"):
        buffer.compute_advantages(len)
    buffer.add(*step(0, (0, 1)), extras={"value": np.zeros((2, 1))})
    with pytest.raises(ValueError, match="the result of value_fn must have one number for each of the 2 rows"):
        buffer.compute_advantages(lambda batch: np.zeros(3))
    buffer.compute_advantages(lambda batch: np.zeros((2, 1)))
    with pytest.raises(NotEnoughData, match="count=3"):
        buffer.minibatches(3)
    buffer.add(*step(1))
    assert buffer.get([2]).advantage is None
    with pytest.raises(RuntimeError, match="added after compute_advantages"):
        buffer.minibatches(1)
    with pytest.raises(ValueError, match=r"extras\['value'\] in every row, but id 2 has none"):
        buffer.compute_advantages(len)
