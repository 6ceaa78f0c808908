"""Advantages and n-step windows where a team's agents come and go. The oracle is a loop over each agent."""

import numpy as np
import pytest
from gymnasium import spaces

from tests.buffers.support import CHOICE
from vecenv import ReplayBuffer, RolloutBuffer

FLAGS = spaces.Box(0, 1, (4,), bool)
TEAM = spaces.Dict(obs=spaces.Box(0, 99, (4,)), alive=FLAGS, terminated=FLAGS, truncated=FLAGS)
# Each agent's life: the time of its first observation and of its last, and how it leaves.
LIVES = [(0, 2, "terminated"), (0, 3, "truncated"), (1, 5, "terminated"), (0, 7, "truncated")]
GAMMA, LAMBDA = 0.5, 0.75


def seen(t):
    obs = {"obs": [[10.0 + t if first <= t <= last else 0 for first, last, _ in LIVES]]}
    obs["alive"] = [[first <= t < last for first, last, _ in LIVES]]
    return obs | {flag: [[(last, how) == (t, flag) for _, last, how in LIVES]] for flag in ("terminated", "truncated")}


def value(obs, shape):
    """Never zero, not even for an absent agent."""
    return np.multiply.outer(np.asarray(obs["obs"]) + 1, np.ones(shape[1:]))


def played(kind, shape, count, *args, **options):
    buffer = kind(*args, TEAM, CHOICE, reward_space=spaces.Box(0, 1, shape), **options)
    for t in range(count):
        reward = np.multiply.outer(seen(t)["alive"], np.ones(shape[1:]))
        buffer.add(seen(t), [0], reward, seen(t + 1), [False], [t == 6], extras={"value": value(seen(t), shape)})
    return buffer


@pytest.mark.parametrize("shape", [(4,), (4, 2)])
@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_an_agents_advantages_stop_where_it_leaves(shape, count):
    rollout, expected = played(RolloutBuffer, shape, count), np.zeros((count, *shape))
    rollout.compute_advantages(lambda batch: value(batch.next_obs, shape), GAMMA, LAMBDA)
    for agent, (first, last, how) in enumerate(LIVES):
        advantage = 0
        for t in reversed(range(first, min(last, count))):
            following = 0 if (t + 1, how) == (last, "terminated") else 12 + t
            expected[t, agent] = advantage = 1 + GAMMA * following - (11 + t) + GAMMA * LAMBDA * advantage
    np.testing.assert_allclose(rollout.get(rollout.ids()).advantage, expected, rtol=1e-6)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("n_step", [1, 2, 3, 9])
def test_the_one_step_target_holds_for_any_window(tmp_path, n_step, on_disk):
    buffer = played(ReplayBuffer, (4,), 7, 9, directory=tmp_path if on_disk else None)
    batch = buffer.get(buffer.ids(), n_step=n_step, gamma=GAMMA)
    assert batch.steps.tolist() == np.minimum([2, 1, 1, 2, 1, 2, 1], n_step).tolist()
    target = batch.reward + batch.discount[:, None] * ~batch.next_obs["terminated"] * value(batch.next_obs, (4,))
    for t, agent in np.argwhere(batch.obs["alive"]):
        (_, last, how), end = LIVES[agent], t + batch.steps[t]
        rest = 0 if (end, how) == (last, "terminated") else 11 + end
        assert end <= last and target[t, agent] == sum(GAMMA**k for k in range(end - t)) + GAMMA ** (end - t) * rest
