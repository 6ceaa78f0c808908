"""Envs of old gym and dm_env. Neither library is in the test extra: gym would make SB3 print its notice everywhere."""

import numpy as np
import pytest

import vecenv

REASON = "not in the test extra"


def old_env(version):
    gym = pytest.importorskip("gym", reason=REASON)

    class V26(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(9)

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return int(action), 1.0, False, False, {}

    class V21(V26):
        def seed(self, seed=None):
            pass

        def reset(self):
            return 0

        def step(self, action):
            return int(action), 1.0, False, {}

    return {"V21": V21, "V26": V26}[version]


@pytest.mark.parametrize("version", ["V21", "V26"])
def test_old_gym_is_named_and_sb3s_adapter_converts_it(version):
    factory = old_env(version)
    with pytest.raises(TypeError, match=rf"old `gym`.*shimmy.Gym{version}CompatibilityV0\(env=env\)"):
        vecenv.make(factory, backend="dummy")
    from vecenv.integrations.sb3 import VecEnv

    envs = VecEnv([factory] * 2, backend="dummy")
    assert envs.reset().tolist() == [0, 0] and envs.step(np.array([3, 5]))[0].tolist() == [3, 5]


def test_dm_env_is_named():
    dm_env = pytest.importorskip("dm_env", reason=REASON)
    methods = dict.fromkeys(["reset", "step", "observation_spec", "action_spec"])
    with pytest.raises(TypeError, match="dm_env.*shimmy.DmControlCompatibilityV0"):
        vecenv.make(type("Walker", (dm_env.Environment,), methods), backend="dummy")
