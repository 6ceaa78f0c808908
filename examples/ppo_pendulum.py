"""PPO with a RolloutBuffer on Pendulum. It stops once the mean return of 100 training episodes reaches -300.

pip install ".[torch,plot]"
python examples/ppo_pendulum.py --seed 0 --out ppo_pendulum.png
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from gymnasium.wrappers import ClipAction
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import vecenv

GOAL = -300
WINDOW = 100  # episodes in the mean
NUM_ENVS = 16
STEPS_PER_ROUND = NUM_ENVS * 200  # a round collects this many steps, then learns from them
EPOCHS, MINIBATCHES = 10, 16
GAMMA, GAE_LAMBDA, CLIP = 0.9, 0.95, 0.2
VALUE_SCALE = 20  # returns are in the tens, and a fresh network's outputs are near 1

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=400_000, help="the most env steps to train for")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("ppo_pendulum.png"), help="where to save the learning curve")
args = parser.parse_args()
if args.steps < 1 or not args.out.parent.is_dir():
    parser.error(f"--steps must be at least 1 and --out in a folder that exists, got {args.steps} and {args.out}")

torch.manual_seed(args.seed)
torch.set_num_threads(1)  # more only slow a network this small

# The env clips, so the buffer keeps the very action whose probability was recorded.
envs = vecenv.make("Pendulum-v1", NUM_ENVS, wrappers=[ClipAction])


def network():
    return nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))


actor, critic, log_std = network(), network(), nn.Parameter(torch.zeros(1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std], lr=1e-3, fused=True)


def distribution(obs):
    return torch.distributions.Normal(actor(torch.as_tensor(obs)), log_std.exp(), validate_args=False)


def value(obs):
    return VALUE_SCALE * critic(torch.as_tensor(obs))[:, 0]


@torch.no_grad()
def policy(obs):
    actions = distribution(obs)
    action = actions.sample()
    return vecenv.Decision(action, {"log_prob": actions.log_prob(action).sum(dim=1), "value": value(obs)})


def update(batch):
    ratio = (distribution(batch.obs).log_prob(batch.action).sum(dim=1) - batch.extras["log_prob"]).exp()
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
    value_loss = ((value(batch.obs) - batch.value_target) / VALUE_SCALE).square().mean()
    optimizer.zero_grad()
    (policy_loss + value_loss).backward()
    optimizer.step()


rollout = vecenv.RolloutBuffer(envs.single_observation_space, envs.single_action_space, seed=args.seed)
collector = vecenv.Collector(envs, policy, rollout, seed=args.seed)

started, steps, returns, curve = time.perf_counter(), 0, [], {}
with envs, tqdm(total=args.steps, unit="step") as bar:
    while steps < args.steps and max(curve.values(), default=-np.inf) < GOAL:
        stats = collector.collect(steps=STEPS_PER_ROUND)
        # Pendulum only ever ends by its time limit, so every episode's last step bootstraps from its final observation.
        rollout.compute_advantages(lambda batch: value(batch.next_obs), GAMMA, GAE_LAMBDA)
        for _ in range(EPOCHS):
            for batch in rollout.minibatches(MINIBATCHES):
                update(batch.to_torch())
        rollout.clear()

        steps += stats.steps
        returns.extend(stats.episode_returns)
        curve[steps] = np.mean(returns[-WINDOW:])
        bar.update(min(steps, args.steps) - bar.n)
        bar.set_postfix(mean_return=f"{curve[steps]:.0f}")

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
axes.plot(list(curve), list(curve.values()), marker=".")
axes.axhline(GOAL, color="gray", linestyle="--")
axes.set(title="PPO on Pendulum-v1", xlabel="env steps", ylabel=f"mean return of the last {WINDOW} episodes")
figure.savefig(args.out)
print(f"mean return {curve[steps]:.1f} after {steps} steps and {time.perf_counter() - started:.0f} s; saved {args.out}")
