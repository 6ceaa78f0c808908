"""Soft actor-critic, with actors that collect in the background while this process learns.

A rate limiter keeps the two in step. It stops once the mean return of the last 16 episodes reaches --goal.

pip install ".[torch]"
python examples/sac_actors.py --seed 0              # add --lockstep to collect and learn by turns instead
"""

import argparse
import contextlib
import copy
import time
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import vecenv

NUM_ENVS = 8
BATCH_SIZE = 128
STEPS_PER_ROUND = 128  # a round learns from this many new steps, then sends the actors its weights
UPDATES_PER_ROUND = 16
WARM_UP = 1_024  # steps before the first update

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--env", default="Pendulum-v1", help="one with vector observations and actions")
parser.add_argument("--goal", type=float, default=-200, help="the mean return to stop at")
parser.add_argument("--steps", type=int, default=100_000, help="the most env steps to train for")
parser.add_argument("--lockstep", action="store_true", help="use a Collector in place of Actors")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
torch.set_num_threads(1)  # more only slow a network this small
with gym.make(args.env) as env:
    observations, actions = env.observation_space, env.action_space
obs_size, action_size = observations.shape[0], actions.shape[0]
middle, reach = (actions.high + actions.low) / 2, (actions.high - actions.low) / 2


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class Policy(nn.Module):
    """Called with a batch of observations, as a collector does, it gives the envs' actions."""

    def __init__(self):
        super().__init__()
        self.net = mlp(obs_size, 2 * action_size)

    def draw(self, obs):
        """Actions in [-1, 1], and their log-probabilities."""
        mean, log_std = self.net(obs.float()).chunk(2, dim=1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        action = torch.tanh(mean + log_std.exp() * noise)
        log_density = -0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi) - torch.log(1 - action**2 + 1e-6)
        return action, log_density.sum(dim=1)

    @torch.no_grad()
    def forward(self, obs):
        return middle + reach * self.draw(torch.from_numpy(obs))[0].numpy()


policy, critics = Policy(), nn.ModuleList(mlp(obs_size + action_size, 1) for _ in range(2))
targets, log_alpha = copy.deepcopy(critics).requires_grad_(False), torch.zeros((), requires_grad=True)
policy_optimizer = torch.optim.Adam([*policy.parameters(), log_alpha], lr=2e-3, fused=True)
critic_optimizer = torch.optim.Adam(critics.parameters(), lr=2e-3, fused=True)


def values(networks, obs, action):
    inputs = torch.cat([obs.float(), action], dim=1)
    return torch.cat([network(inputs) for network in networks], dim=1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def update():
    batch = buffer.sample(BATCH_SIZE, n_step=3, gamma=0.98)  # in the background, this waits for the actors if it must
    batch.action = (batch.action - middle) / reach
    batch, alpha = batch.to_torch(), log_alpha.exp().detach()
    with torch.no_grad():
        action, log_prob = policy.draw(batch.next_obs)
        target = batch.reward + batch.discount * (values(targets, batch.next_obs, action).amin(1) - alpha * log_prob)
    descend(critic_optimizer, (values(critics, batch.obs, batch.action) - target[:, None]).square().mean())
    action, log_prob = policy.draw(batch.obs)
    alpha_loss = -log_alpha * (log_prob.detach() - action_size)
    descend(policy_optimizer, (alpha * log_prob - values(critics, batch.obs, action).amin(1) + alpha_loss).mean())
    with torch.no_grad():
        for slow, quick in zip(targets.parameters(), critics.parameters(), strict=True):
            slow.lerp_(quick, 0.02)


limiter = vecenv.RateLimiter(samples_per_insert=UPDATES_PER_ROUND * BATCH_SIZE / STEPS_PER_ROUND, min_size=WARM_UP)
buffer = vecenv.ReplayBuffer(200_000, observations, actions, limiter=None if args.lockstep else limiter, seed=args.seed)
returns, mean_return = deque(maxlen=16), -np.inf

with contextlib.ExitStack() as stack:
    if args.lockstep:
        envs = stack.enter_context(vecenv.make(args.env, NUM_ENVS))
        collector = vecenv.Collector(envs, policy, buffer, seed=args.seed)
        started = time.perf_counter()
        steps = collector.collect(steps=WARM_UP).steps
    else:
        actors = stack.enter_context(vecenv.Actors(args.env, NUM_ENVS, lambda actor: Policy(), buffer, seed=args.seed))
        started, steps = time.perf_counter(), 0
        actors.set_weights(policy.state_dict())
        stack.enter_context(actors.running())
    bar = stack.enter_context(tqdm(total=args.steps, unit="step"))
    while steps < args.steps and not (len(returns) == returns.maxlen and mean_return >= args.goal):
        for _ in range(UPDATES_PER_ROUND):
            update()
        if args.lockstep:
            stats = collector.collect(steps=STEPS_PER_ROUND)
        else:
            actors.set_weights(policy.state_dict())
            stats = actors.poll()
        steps += stats.steps
        returns.extend(stats.episode_returns)
        mean_return = np.mean(returns) if returns else -np.inf
        bar.update(min(steps, args.steps) - bar.n)
        bar.set_postfix(mean_return=f"{mean_return:.0f}", refresh=False)
    seconds = time.perf_counter() - started

print(f"mean return {mean_return:.1f} after {steps} steps and {seconds:.1f} s")
