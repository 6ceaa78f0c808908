"""IMPALA: actors collect in the background with weights that lag, and V-trace corrects for that.

Each step is learned from once. It stops when the mean return of the last 32 episodes reaches --goal.

pip install ".[torch]"
python examples/impala_cartpole.py --seed 0
"""

import argparse
from collections import deque

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from tqdm import tqdm

import vecenv

COUNT, LENGTH = 16, 20  # the unrolls of a batch, and the steps of each

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--goal", type=float, default=400, help="the mean return to stop at")
parser.add_argument("--updates", type=int, default=1_500, help="the most to train for")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)
torch.set_num_threads(1)  # more only slow a network this small


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = mlp(2)

    def forward(self, obs):
        choices = Categorical(logits=self.logits(torch.from_numpy(obs)))
        action = choices.sample()
        return vecenv.Decision(action, extras={"log_prob": choices.log_prob(action)})


@torch.no_grad()
def v_trace(unrolls, ratio, value, next_value):
    """The critic's targets and the policy's advantages. Each step has its own `next_obs`, so time limits bootstrap."""
    ratio = ratio.clamp(max=1)
    error = unrolls.reward + unrolls.discount * next_value - value
    goes_on = unrolls.discount[:, :-1] * ~unrolls.first[:, 1:]  # a trace stops before a new episode
    for t in reversed(range(error.shape[1] - 1)):
        error[:, t] += goes_on[:, t] * ratio[:, t + 1] * error[:, t + 1]
    return value + ratio * error, ratio * error


def update(unrolls):
    choices, value = Categorical(logits=policy.logits(unrolls.obs)), critic(unrolls.obs)[..., 0]
    log_prob = choices.log_prob(unrolls.action)
    ratio = (log_prob - unrolls.extras["log_prob"]).exp()
    target, advantage = v_trace(unrolls, ratio, value, critic(unrolls.next_obs)[..., 0])
    advantage = advantage / (advantage.std() + 1e-8)
    optimizer.zero_grad()
    (0.5 * (value - target).square() - advantage * log_prob - 0.01 * choices.entropy()).mean().backward()
    optimizer.step()


policy, critic = Policy(), mlp(1)
optimizer = torch.optim.Adam([{"params": policy.parameters()}, {"params": critic.parameters(), "lr": 5e-3}], lr=1e-3)
returns, lags = deque(maxlen=32), []

with vecenv.Actors("CartPole-v1", 16, lambda actor: Policy(), seed=args.seed) as actors:
    actors.buffer = rollout = vecenv.RolloutBuffer(actors.single_observation_space, actors.single_action_space)
    actors.set_weights(policy.state_dict())
    with actors.running():
        for _ in tqdm(range(args.updates), unit="update"):
            unrolls = rollout.take(COUNT, LENGTH, gamma=0.99)  # waits for the actors, which wait if they get ahead
            lags.append(rollout.version - unrolls.version.mean())
            update(unrolls.to_torch())
            rollout.version += 1
            actors.set_weights(policy.state_dict())
            returns.extend(actors.poll().episode_returns)
            if len(returns) == returns.maxlen and np.mean(returns) >= args.goal:
                break

steps = len(lags) * COUNT * LENGTH
print(f"mean return {np.mean(returns):.1f} after {steps} steps, which lagged by {np.mean(lags):.1f} updates")
