"""A buffer for actors, and a check of the rows that `Indexed` envs leave in it."""

import numpy as np

import vecenv
from tests.collection.policies import pictured
from tests.support import assert_same


def fill(actors, capacity=100_000, **options):
    pair = actors.single_observation_space, actors.single_action_space
    actors.buffer = vecenv.ReplayBuffer(capacity, *pair, **options)
    return actors.buffer


def true_rows(buffer, gaps=False):
    """All the rows, each checked to be a step that its env took. Unless `gaps`, none is missing between an env's."""
    rows = buffer.get(buffer.ids())
    obs, next_obs = rows.obs, rows.next_obs
    if isinstance(obs, dict):
        for batch in (obs, next_obs):
            for row in range(len(rows)):
                assert_same({key: part[row] for key, part in batch.items()}, pictured(batch["small"][row]))
        obs, next_obs = obs["small"], next_obs["small"]
    env, t = obs[:, 0], obs[:, 2]
    assert (rows.env_id == env).all() and (next_obs == obs + np.array([0, 0, 1])).all()
    assert (rows.action == env * 10 + t).all() and np.allclose(rows.reward, t + 1 + rows.action / 100)
    last = t + 1 == env + 3
    assert (rows.terminated == last & (env % 2 == 0)).all() and (rows.truncated == last & (env % 2 == 1)).all()
    for i in () if gaps else set(env.tolist()):
        assert (np.diff(obs[env == i, 1] * (i + 3) + t[env == i]) == 1).all()
    steps = buffer.get(buffer.ids(), n_step=2).steps
    following = buffer.get(buffer.ids(), n_step=2).next_obs
    following = following["small"] if isinstance(following, dict) else following
    assert (following[:, :2] == obs[:, :2]).all() and (following[:, 2] == t + steps).all()
    return rows
