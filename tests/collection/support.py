"""What the collector's tests share: a policy and a check of rows, both for `Counter` envs."""

import gymnasium as gym
import numpy as np
import pytest

import vecenv
from tests.support import MODES

NEXT, SAME, DISABLED = MODES


class Copying(gym.Wrapper):
    """Gymnasium's runners need an env that does not reuse its array and dict."""

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return obs.copy(), {"t": info["t"]}

    def step(self, action):
        obs, *outcome, info = self.env.step(action)
        return obs.copy(), *outcome, {"t": info["t"]}


def buffer_for(envs, **options):
    return vecenv.ReplayBuffer(10_000, envs.single_observation_space, envs.single_action_space, **options)


class Vandal:
    """Acts on what it sees, then overwrites `obs`; and reuses its output arrays."""

    def __init__(self):
        self.action, self.seen, self.batches = np.zeros(9, np.int64), np.zeros((9, 3), np.int64), []

    def __call__(self, obs, context):
        n = len(obs)
        assert (context.env_ids == obs[:, 0]).all() and (context.first == (obs[:, 2] == 0)).all()
        assert (context.info["t"] == obs[:, 2]).all() and "final_obs" not in context.info
        self.batches.append(n)
        self.action[:n], self.seen[:n] = obs[:, 0] * 10 + obs[:, 2], obs
        obs[:] = -1
        return vecenv.Decision(self.action[:n], {"seen": self.seen[:n]})


def assert_true_rows(buffer, lengths):
    """Every row is a step that its env took, and no step is missing between an env's rows."""
    rows = buffer.get(buffer.ids())
    env, t = rows.obs[:, 0], rows.obs[:, 2]
    assert (rows.env_id == env).all() and (rows.next_obs == rows.obs + np.array([0, 0, 1])).all()
    assert (rows.action == env * 10 + t).all() and np.allclose(rows.reward, t + 1 + rows.action / 100)
    last = t + 1 == np.array(lengths)[env]
    assert (rows.terminated == last & (env % 2 == 0)).all() and (rows.truncated == last & (env % 2 == 1)).all()
    assert (rows.extras["seen"] == rows.obs).all()
    assert (rows.info["t"] == t).all() and (rows.next_info["t"] == t + 1).all()
    for i, length in enumerate(lengths):
        assert (t[env == i] == np.arange((env == i).sum()) % length).all()
    return rows


def array_library(name):
    return pytest.importorskip(name, reason="JAX is too large for the test extra" if "jax" in name else None)


def rows_by_env(buffer):
    rows = buffer.get(buffer.ids())
    order = np.argsort(rows.env_id, kind="stable")
    return [part[order] for part in (rows.env_id, rows.obs, rows.action, rows.reward, rows.next_obs, rows.terminated)]
