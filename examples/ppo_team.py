"""Three agents with one shared policy learn to spread over three switches, by PPO on a PettingZoo env.

The team is paid for each switch that is covered, so an agent must leave a near switch to the one who needs it more.

pip install ".[torch,plot,pettingzoo]"
python examples/ppo_team.py --seed 0 --out ppo_team.png
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from matplotlib.figure import Figure
from pettingzoo import ParallelEnv
from torch import nn
from tqdm import tqdm

import vecenv
from vecenv.integrations.pettingzoo import Team

AGENTS, CELLS, LENGTH = 3, 9, 10
NUM_ENVS = 64
STEPS_PER_ROUND = NUM_ENVS * LENGTH * 2  # a round collects this many steps, then learns from them
EPOCHS, MINIBATCHES = 4, 4
GAMMA, GAE_LAMBDA, CLIP, ENTROPY = 0.8, 0.5, 0.3, 0.01


class Switches(ParallelEnv):
    """A corridor. An agent sees how far it is from each switch and each other agent. It moves one cell, or stays."""

    def __init__(self):
        self.metadata = {"name": "switches"}
        self.possible_agents = [f"agent_{i}" for i in range(AGENTS)]
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-CELLS, CELLS, (2 * AGENTS - 1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self):
        observations = {}
        for i, (agent, place) in enumerate(zip(self.possible_agents, self.places, strict=True)):
            others = sorted(self.places[:i] + self.places[i + 1 :])
            observations[agent] = np.array([cell - place for cell in self.switches + others], np.float32)
        return observations

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.switches = sorted(self.rng.permutation(CELLS)[:AGENTS].tolist())
        self.places = self.rng.permutation(CELLS)[:AGENTS].tolist()
        self.agents, self.t = self.possible_agents, 0
        return self.observe(), {}

    def step(self, actions):
        agents, self.t = self.agents, self.t + 1
        moves = zip(self.places, agents, strict=True)
        self.places = [min(max(place + int(actions[agent]) - 1, 0), CELLS - 1) for place, agent in moves]
        covered, over = len(set(self.places) & set(self.switches)) / AGENTS, self.t == LENGTH
        self.agents = [] if over else agents
        rewards, terminations, truncations = (dict.fromkeys(agents, value) for value in (covered, False, over))
        return self.observe(), rewards, terminations, truncations, {}


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=50_000, help="team steps to train for")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("ppo_team.png"), help="where to save the learning curve")
args = parser.parse_args()
if args.steps < 1 or not args.out.parent.is_dir():
    parser.error(f"--steps must be at least 1 and --out in a folder that exists, got {args.steps} and {args.out}")

torch.manual_seed(args.seed)
torch.set_num_threads(1)  # more only slow a network this small

envs = vecenv.make(lambda: Team(Switches()), NUM_ENVS, autoreset_mode="SameStep")


def network(outputs):
    return nn.Sequential(nn.Linear(2 * AGENTS - 1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


actor, critic = network(3), network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=3e-3, fused=True)


# obs["obs"] is [env, agent, feature]. The networks act on the last axis, so every agent uses the same weights.
def distribution(obs):
    return torch.distributions.Categorical(logits=actor(torch.as_tensor(obs["obs"])), validate_args=False)


def value(obs):
    return critic(torch.as_tensor(obs["obs"]))[..., 0]


@torch.no_grad()
def policy(obs):
    actions = distribution(obs)
    action = actions.sample()
    return vecenv.Decision(action, {"log_prob": actions.log_prob(action), "value": value(obs)})


def update(batch):
    """Rewards, values and advantages are [row, agent]. Where agents can leave, weight the losses by obs["alive"]."""
    actions = distribution(batch.obs)
    ratio = (actions.log_prob(batch.action) - batch.extras["log_prob"]).exp()
    advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
    policy_loss = -torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
    value_loss = (value(batch.obs) - batch.value_target).square().mean()
    optimizer.zero_grad()
    (policy_loss + value_loss - ENTROPY * actions.entropy().mean()).backward()
    optimizer.step()


rollout = vecenv.RolloutBuffer(
    envs.single_observation_space, envs.single_action_space, reward_space=envs.single_reward_space, seed=args.seed
)
started, steps, curve = time.perf_counter(), 0, {}
with envs, tqdm(total=args.steps, unit="step") as bar:
    at_random = vecenv.evaluate(envs, None, range(256), progress=False).returns.mean()
    collector = vecenv.Collector(envs, policy, rollout, seed=args.seed)
    while steps < args.steps:
        stats = collector.collect(steps=STEPS_PER_ROUND)
        rollout.compute_advantages(lambda batch: value(batch.next_obs), GAMMA, GAE_LAMBDA)
        for _ in range(EPOCHS):
            for batch in rollout.minibatches(MINIBATCHES):
                update(batch.to_torch())
        rollout.clear()

        steps += stats.steps
        curve[steps] = stats.episode_returns.mean()  # [episode, agent]
        bar.update(min(steps, args.steps) - bar.n)
        bar.set_postfix(mean_return=f"{curve[steps]:.1f}")

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
axes.plot(list(curve), list(curve.values()), marker=".")
axes.axhline(at_random, color="gray", linestyle="--")
axes.set(title="PPO with a shared policy", xlabel="team steps", ylabel=f"mean return, of at most {LENGTH}")
figure.savefig(args.out)
seconds = time.perf_counter() - started
print(f"mean return {curve[steps]:.1f} after {steps} steps and {seconds:.0f} s; at random {at_random:.1f}")
print(f"saved {args.out}")
