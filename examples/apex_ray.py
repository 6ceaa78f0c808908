"""DQN in the shape of Ape-X, on Ray: actors collect, shards store, and one learner trains.

    actors (each with its own envs and epsilon) --chunks--> shards --batches--> learner
       ^                                                      ^---priorities------|
       '---------------------------weights----------------------------------------'

It needs the `ray` and `torch` extras. It joins the cluster that RAY_ADDRESS names, or starts a local one.
"""

from __future__ import annotations

import argparse
import copy
from collections import deque

import gymnasium as gym
import numpy as np
import torch

import vecenv
from vecenv.integrations.ray import ShardedReplay


class EpsilonGreedy:
    """One actor's policy. It acts with a NumPy copy of the network, so its node needs no torch."""

    def __init__(self, epsilon: float, seed: int) -> None:
        self.epsilon, self.rng = epsilon, np.random.default_rng(seed)

    def load_state_dict(self, weights: list[np.ndarray]) -> None:
        self.layers = list(zip(weights[::2], weights[1::2], strict=True))

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        values = obs
        for layer, (matrix, bias) in enumerate(self.layers):
            values = (np.maximum(values, 0) if layer else values) @ matrix.T + bias
        explore = self.rng.random(len(obs)) < self.epsilon
        return np.where(explore, self.rng.integers(values.shape[1], size=len(obs)), values.argmax(axis=1))


class Learner:
    def __init__(self, inputs: int, actions: int, args: argparse.Namespace) -> None:
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.online = torch.nn.Sequential(linear(inputs, 128), relu(), linear(128, 128), relu(), linear(128, actions))
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), args.learning_rate)

    def weights(self) -> list[np.ndarray]:
        return [parameter.detach().numpy() for parameter in self.online.parameters()]

    def update(self, batch: vecenv.Batch) -> torch.Tensor:
        """One step of double Q-learning. Returns the size of each row's error, which is its new priority."""
        with torch.no_grad():
            best = self.online(batch.next_obs).argmax(1, keepdim=True)
            # `discount` is gamma ** steps, or 0 after termination: right for short windows and time limits too.
            target = batch.reward + batch.discount * self.target(batch.next_obs).gather(1, best)[:, 0]
        value = self.online(batch.obs).gather(1, batch.action[:, None])[:, 0]
        losses = torch.nn.functional.huber_loss(value, target, reduction="none")
        self.optimizer.zero_grad()
        (batch.weight * losses).mean().backward()
        self.optimizer.step()
        return (value - target).abs()


def train(replay: ShardedReplay, args: argparse.Namespace) -> None:
    learner = Learner(replay.observation_space.shape[0], int(replay.action_space.n), args)
    epsilons = 0.4 ** np.linspace(1, 4, args.actors)  # from much exploring to hardly any
    actors = vecenv.Actors(
        args.env,
        args.actors * args.envs_per_actor,
        lambda actor: EpsilonGreedy(epsilons[actor.index], actor.seed),
        replay,
        seed=args.seed,
        num_workers=args.actors,
        backend="ray",
        actor_options={"num_cpus": args.cpus_per_actor},
        max_restarts=3,  # an actor that is lost, with its node perhaps, is started again
    )
    returns: deque[float] = deque([0.0], maxlen=20)
    with actors:
        actors.set_weights(learner.weights())
        with actors.running():
            for update in range(1, args.updates + 1):
                batch = replay.sample(args.batch_size, n_step=3, gamma=0.99)  # the first waits for --warmup steps
                replay.update_priorities(batch.id, learner.update(batch.to_torch()))
                if update % args.target_every == 0:
                    learner.target.load_state_dict(learner.online.state_dict())
                if update % args.publish_every == 0:
                    actors.set_weights(learner.weights())
                    returns.extend(actors.poll().episode_returns)
                if update % 500 == 0 or update == args.updates:
                    stats, mean = replay.stats(), np.mean(returns)
                    print(f"update {update}: return {mean:.0f}, added {stats.added}, sampled {stats.sampled}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="CartPole-v1", help="one with vector observations and discrete actions")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cpus-per-actor", type=float, default=0, help="that Ray reserves; set it on a shared cluster")
    parser.add_argument("--envs-per-actor", type=int, default=8)
    parser.add_argument("--samples-per-insert", type=float, default=8, help="which a limiter keeps the two sides to")
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--capacity", type=int, default=200_000)
    parser.add_argument("--warmup", type=int, default=2000, help="steps stored before learning starts")
    parser.add_argument("--updates", type=int, default=4000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--target-every", type=int, default=100, help="updates between copies to the target network")
    parser.add_argument("--publish-every", type=int, default=20, help="updates between new weights for the actors")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.warmup > args.capacity // 2:
        parser.error(f"--warmup {args.warmup} must be at most half of --capacity {args.capacity}")

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    with gym.make(args.env) as env:
        spaces = env.observation_space, env.action_space
    sampler = vecenv.Prioritized(alpha=0.6, beta=0.4, anneal_steps=args.updates, normalize="batch")
    slack = args.samples_per_insert * 1024 + args.batch_size  # the actors may be about 1024 steps ahead or behind
    limiter = vecenv.RateLimiter(args.samples_per_insert, min_size=args.warmup, tolerance=slack)
    with ShardedReplay(args.shards, args.capacity, *spaces, sampler=sampler, limiter=limiter, seed=args.seed) as replay:
        train(replay, args)


if __name__ == "__main__":
    main()
