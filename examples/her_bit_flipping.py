"""DQN with hindsight on bit flipping: turn 14 random bits into 14 others, with no reward until all of them match.

pip install ".[torch,plot]"
python examples/her_bit_flipping.py                  # solves it
python examples/her_bit_flipping.py --no-hindsight   # does not, with the same steps and updates
"""

import argparse
import copy
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import vecenv

BITS = 14
STEPS_PER_ROUND = 448  # a round collects this many steps, then learns
UPDATES_PER_ROUND = 40
ROUNDS_PER_TEST = 10
TEST_SEEDS = range(1_000, 1_128)
GAMMA = 0.9

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=17_920, help="env steps to train for")
parser.add_argument("--hindsight", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("her_bit_flipping.png"), help="where to save the learning curve")
args = parser.parse_args()
if args.steps < 1 or not args.out.parent.is_dir():
    parser.error(f"--steps must be at least 1 and --out in a folder that exists, got {args.steps} and {args.out}")


# Both take one pair of goals from the env, or a batch of them from the buffer.
def compute_terminated(achieved_goal, desired_goal, info):
    return (achieved_goal == desired_goal).all(axis=-1)


def compute_reward(achieved_goal, desired_goal, info):
    return compute_terminated(achieved_goal, desired_goal, info) - 1.0


class BitFlipping(gymnasium.Env):
    def __init__(self):
        bits = gymnasium.spaces.MultiBinary(BITS)
        self.observation_space = gymnasium.spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space = gymnasium.spaces.Discrete(BITS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, BITS), dtype=np.int8)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.time += 1
        goals = self.bits, self.goal, {}
        solved = bool(compute_terminated(*goals))
        return self.observe(), compute_reward(*goals), solved, self.time == BITS, {"is_success": solved}

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}


torch.manual_seed(args.seed)
torch.set_num_threads(1)  # more only slow a network this small
rng = np.random.default_rng(args.seed)
network = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
target_network = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters(), lr=3e-3, fused=True)


def values(model, obs):
    return model(torch.cat([torch.as_tensor(obs[key]) for key in ("achieved_goal", "desired_goal")], dim=1) * 2.0 - 1)


@torch.no_grad()
def greedy(obs):
    return values(network, obs).argmax(dim=1).numpy()


def exploring(obs):
    best = greedy(obs)
    return np.where(rng.random(len(best)) < 0.2, rng.integers(BITS, size=len(best)), best)


def update():
    batch = buffer.sample(128, gamma=GAMMA, hindsight=hindsight).to_torch()
    with torch.no_grad():
        target = batch.reward + batch.discount * values(target_network, batch.next_obs).max(dim=1).values.clamp(max=0)
    loss = nn.functional.mse_loss(values(network, batch.obs).gather(1, batch.action[:, None])[:, 0], target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# This env steps in microseconds, so here workers would only add a round trip. For a real env, leave `backend` out.
envs, test_envs = (vecenv.make(BitFlipping, 32, backend="dummy", autoreset_mode="SameStep") for _ in range(2))
buffer = vecenv.ReplayBuffer(100_000, envs.single_observation_space, envs.single_action_space, seed=args.seed)
hindsight = vecenv.Hindsight(compute_reward, compute_terminated) if args.hindsight else None
collector = vecenv.Collector(envs, exploring, buffer, seed=args.seed)

started, steps, curve = time.perf_counter(), 0, {}
with envs, test_envs, tqdm(total=args.steps, unit="step") as bar:
    while steps < args.steps:
        for _ in range(ROUNDS_PER_TEST):
            steps += collector.collect(steps=STEPS_PER_ROUND).steps
            for _ in range(UPDATES_PER_ROUND):
                update()
            target_network.load_state_dict(network.state_dict())
        curve[steps] = vecenv.evaluate(test_envs, greedy, TEST_SEEDS, progress=False).successes.mean()
        bar.update(min(steps, args.steps) - bar.n)
        bar.set_postfix(solved=f"{curve[steps]:.2f}")

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
axes.plot(list(curve), list(curve.values()), marker=".")
title = f"DQN on {BITS} bits, {'with' if args.hindsight else 'without'} hindsight"
axes.set(title=title, xlabel="env steps", ylabel="share of 128 greedy episodes solved", ylim=(-0.05, 1.05))
figure.savefig(args.out)
print(f"solved {curve[steps]:.2f} after {steps} steps and {time.perf_counter() - started:.0f} s; saved {args.out}")
