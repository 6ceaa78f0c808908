"""Time runners on 2 MB nested observations. `vecenv bench --workloads camera8` does the same, with every peer."""

import statistics
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import vecenv


class Robot(gym.Env):
    """Costs next to nothing, so that what is timed is the moving of its observations."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        camera=spaces.Dict(rgb=spaces.Box(0, 255, (480, 640, 3), np.uint8), depth=spaces.Box(0, 10, (480, 640))),
        joints=spaces.Box(-1, 1, (12,)),
    )

    def reset(self, *, seed=None, options=None):
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, False, False, {}


def steps_per_second(envs, steps=30):
    start = time.perf_counter()
    for _ in range(steps):
        result = envs.step(np.zeros(envs.num_envs, int))  # held until the next, as in a training loop
    return steps * len(result[1]) / (time.perf_counter() - start)


runners = {
    "Gymnasium SyncVectorEnv": gym.vector.SyncVectorEnv([Robot] * 8),
    "vecenv SubprocVectorEnv": vecenv.SubprocVectorEnv([Robot] * 8),
    "vecenv ShmemVectorEnv": vecenv.ShmemVectorEnv([Robot] * 8),
}
for envs in runners.values():
    envs.reset(seed=0)
rounds = [[steps_per_second(envs) for envs in runners.values()] for _ in range(5)]  # taking turns
medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
for (name, envs), median in zip(runners.items(), medians, strict=True):
    print(f"{name:24} {median:8,.0f} steps a second {median / medians[0]:6.2f}x")
    envs.close()
