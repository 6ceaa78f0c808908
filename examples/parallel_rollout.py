"""Step 16 envs in parallel with a hand-written controller, as with any Gymnasium vector env."""

import numpy as np

import vecenv

with vecenv.make("CartPole-v1", num_envs=16) as envs:
    obs, info = envs.reset(seed=0)
    running, returns = np.zeros(envs.num_envs), []
    for _ in range(1100):
        angle, angular_velocity = obs[:, 2], obs[:, 3]
        obs, reward, terminated, truncated, info = envs.step((angle + 0.5 * angular_velocity > 0).astype(int))
        running += reward
        done = terminated | truncated
        returns += running[done].tolist()
        running[done] = 0

print(f"{len(returns)} episodes, mean return {np.mean(returns):.1f}")
