"""Fill a replay buffer from parallel envs, draw a batch, and keep the buffer in a file."""

import tempfile
from pathlib import Path

import numpy as np

import vecenv

rng = np.random.default_rng(0)


def policy(obs):
    """Push along the swing, with noise. The noise is stored with each transition."""
    noise = rng.normal(0, 0.5, (len(obs), 1)).astype(np.float32)
    return vecenv.Decision(np.clip(np.sign(obs[:, 2:]) + noise, -2, 2), extras={"noise": noise})


with vecenv.make("Pendulum-v1", num_envs=8) as envs:
    buffer = vecenv.ReplayBuffer(100_000, envs.single_observation_space, envs.single_action_space, seed=0)
    stats = vecenv.Collector(envs, policy, buffer, seed=0).collect(steps=20_000, progress=True)

print(f"{stats.steps} steps at {stats.steps_per_second:,.0f} a second, mean return {stats.episode_returns.mean():.0f}")

batch = buffer.sample(256, n_step=3, gamma=0.99)
print(f"a batch: obs {batch.obs.shape}, action {batch.action.shape}, noise {batch.extras['noise'].shape}")

with tempfile.TemporaryDirectory() as folder:
    buffer.save(Path(folder, "pendulum.vecenv"))
    print(f"{len(vecenv.ReplayBuffer.load(Path(folder, 'pendulum.vecenv')))} steps saved and loaded")
