"""DQN in the shape of Ape-X, on Ray: actors collect, shards store, and one learner trains.

    actors (a local runner each, each with its own epsilon) --chunks--> shards --batches--> learner
       ^                                                                   ^---priorities------|
       '--------------------------------weights------------------------------------------------'

It needs the `ray` and `torch` extras. It joins the cluster that RAY_ADDRESS names, or starts a local one.
"""

from __future__ import annotations

import argparse
import copy
from collections import deque

import gymnasium as gym
import numpy as np
import ray
import torch

import vecenv
from vecenv.integrations.ray import ShardedReplay

Weights = list[np.ndarray]


class Actor:
    """Acts with a NumPy copy of the network, so its node needs no torch."""

    def __init__(self, replay: ShardedReplay, args: argparse.Namespace, epsilon: float, seed: int) -> None:
        self.epsilon, self.rng, self.weights = epsilon, np.random.default_rng(seed), []
        self.envs = vecenv.make(args.env, args.envs_per_actor, backend=args.backend, num_workers=1)
        self.collector = vecenv.Collector(self.envs, self.act, replay, seed=seed)

    def act(self, obs: np.ndarray) -> np.ndarray:
        values = obs
        for layer, (matrix, bias) in enumerate(zip(self.weights[::2], self.weights[1::2], strict=True)):
            values = (np.maximum(values, 0) if layer else values) @ matrix.T + bias
        explore = self.rng.random(len(obs)) < self.epsilon
        return np.where(explore, self.rng.integers(values.shape[1], size=len(obs)), values.argmax(axis=1))

    def collect(self, weights: Weights, steps: int) -> list[float]:
        self.weights = weights
        return list(self.collector.collect(steps=steps).episode_returns)

    def close(self) -> None:
        self.envs.close()


class Learner:
    def __init__(self, inputs: int, actions: int, args: argparse.Namespace) -> None:
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.online = torch.nn.Sequential(linear(inputs, 128), relu(), linear(128, 128), relu(), linear(128, actions))
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), args.learning_rate)

    def weights(self) -> Weights:
        return [parameter.detach().numpy().copy() for parameter in self.online.parameters()]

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
    remote = ray.remote(num_cpus=args.cpus_per_actor, scheduling_strategy="SPREAD")(Actor)
    actors = [remote.remote(replay, args, e, args.seed + i * args.envs_per_actor) for i, e in enumerate(epsilons)]
    weights = ray.put(learner.weights())
    busy = {actor.collect.remote(weights, args.steps_per_round): actor for actor in actors}
    returns: deque[float] = deque([0.0], maxlen=20)  # of the actor that explores least

    def relaunch(timeout: float) -> None:
        """Give each actor that has finished its round the newest weights."""
        for call in ray.wait(list(busy), num_returns=len(busy), timeout=timeout)[0]:
            actor = busy.pop(call)
            try:
                finished = ray.get(call)
            except ray.exceptions.RayActorError as error:
                print(f"actor {actors.index(actor)} is lost, and {len(busy)} go on: {error}")
                if not busy:
                    raise
                continue
            if actor is actors[-1]:
                returns.extend(finished)
            busy[actor.collect.remote(weights, args.steps_per_round)] = actor

    while len(replay) < args.warmup:
        relaunch(timeout=0.1)
    for update in range(1, args.updates + 1):
        batch = replay.sample(args.batch_size, n_step=3, gamma=0.99)
        replay.update_priorities(batch.id, learner.update(batch.to_torch()))
        if update % args.target_every == 0:
            learner.target.load_state_dict(learner.online.state_dict())
        if update % args.publish_every == 0:
            weights = ray.put(learner.weights())
            relaunch(timeout=0)
        if update % 500 == 0 or update == args.updates:
            stats = replay.stats()
            print(f"update {update}: return {np.mean(returns):.0f}, added {stats.added}, sampled {stats.sampled}")
    ray.get([actor.close.remote() for actor in busy.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="CartPole-v1", help="one with vector observations and discrete actions")
    parser.add_argument("--backend", default="shmem", help="of each actor's runner")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cpus-per-actor", type=float, default=0, help="that Ray reserves; set it on a shared cluster")
    parser.add_argument("--envs-per-actor", type=int, default=8)
    parser.add_argument("--steps-per-round", type=int, default=256, help="that an actor takes with one set of weights")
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
    with ShardedReplay(args.shards, args.capacity, *spaces, sampler=sampler, seed=args.seed) as replay:
        train(replay, args)


if __name__ == "__main__":
    main()
