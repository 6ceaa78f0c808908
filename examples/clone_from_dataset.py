"""Record demonstrations with a camera, keep those that succeed, and clone them with action chunks.

pip install ".[torch]" "gymnasium[classic-control]"
python examples/clone_from_dataset.py
vecenv show demonstrations --video first.mp4          # needs ".[video]"
"""

import argparse
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from tqdm import tqdm

import vecenv

CHUNK = 4

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--episodes", type=int, default=60, help="to record, unless the folder has them")
parser.add_argument("--updates", type=int, default=1500)
parser.add_argument("--trials", type=int, default=20, help="episodes of the evaluation")
parser.add_argument("--folder", type=Path, default=Path("demonstrations"))
args = parser.parse_args()


class SwingUp(gymnasium.Wrapper):
    """A pendulum seen by a camera. It ends in a success once it is upright and slow."""

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=50))
        self.unwrapped.screen_dim = 48
        camera = spaces.Box(0, 255, (48, 48, 3), np.uint8)
        self.observation_space = spaces.Dict(camera=camera, state=self.env.observation_space)

    def reset(self, *, seed=None, options=None):
        state, info = super().reset(seed=seed, options=options)
        return {"camera": self.render(), "state": state}, info

    def step(self, action):
        state, reward, _, truncated, _ = super().step(action)
        success = bool(state[0] > 0.95 and abs(state[2]) < 2)
        return {"camera": self.render(), "state": state}, reward, success, truncated, {"is_success": success}


def expert(obs):
    """It knows the angle, which the clone must read from the camera."""
    cos, sin, speed = obs["state"].T
    missing_energy = 15 * (1 - cos) - speed**2 / 2
    return np.where(cos > 0.9, -10 * sin - 2 * speed, missing_energy * np.sign(speed)).clip(-2, 2)[:, None]


class Clone(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes = nn.Sequential(nn.AvgPool2d(3), nn.Flatten(), nn.Linear(3 * 16 * 16, 32), nn.Tanh())
        self.head = nn.Sequential(nn.Linear(33, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, CHUNK))

    def forward(self, camera, state):
        seen = self.eyes(1 - camera.permute(0, 3, 1, 2) / 255)
        return self.head(torch.cat([seen, state[:, 2:] / 2], dim=1)).unsqueeze(-1)


@torch.no_grad()
def policy(obs):
    return clone(torch.from_numpy(obs["camera"]), torch.from_numpy(obs["state"])).clamp(-2, 2)


with vecenv.make(SwingUp, 4) as envs:
    env_spaces = envs.single_observation_space, envs.single_action_space
    with vecenv.Dataset.create(args.folder, *env_spaces, exist_ok=True) as data:
        if (missing := args.episodes - len(data.episodes())) > 0:
            vecenv.Collector(envs, expert, data, seed=0).collect(episodes=missing, progress=True)
    good = data.filter(lambda episode: episode.final_info["is_success"])
    print(f"{len(good.episodes())} of {len(data.episodes())} demonstrations succeeded: {len(good)} steps")

    torch.manual_seed(0)
    clone, windows = Clone(), good.windows(obs=1, action=CHUNK)
    optimizer = torch.optim.Adam(clone.parameters(), 2e-3)
    draws = torch.utils.data.RandomSampler(windows, num_samples=64 * args.updates)
    losses = []
    for batch in tqdm(torch.utils.data.DataLoader(windows, batch_size=64, sampler=draws)):
        error = clone(batch["obs"]["camera"][:, -1], batch["obs"]["state"][:, -1]) - batch["action"]
        loss = error[batch["action_mask"]].abs().mean()  # a chunk may run past its episode's end
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    report = vecenv.evaluate(envs, policy, range(1000, 1000 + args.trials), chunk=CHUNK)
print(report)
