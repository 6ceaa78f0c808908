"""Double DQN with prioritized n-step replay on CartPole. It stops once the greedy policy's mean return reaches 400.

pip install ".[torch,plot]"
python examples/dqn_cartpole.py --seed 0 --out dqn_cartpole.png

With --checkpoint FILE it saves and exits on Ctrl-C or SIGTERM, and the same command goes on as if it had not stopped.
"""

import argparse
import copy
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import vecenv

GOAL = 400
NUM_ENVS = 8
STEPS_PER_ROUND = 128  # a round collects this many steps, then learns
UPDATES_PER_ROUND = 32
ROUNDS_PER_TEST = 16
TEST_SEEDS = range(1_000, 1_020)
WARM_UP = 1_000  # steps before the first update
EXPLORATION_STEPS = 10_000  # over which epsilon falls from 1 to 0.05

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=150_000, help="the most env steps to train for")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("dqn_cartpole.png"), help="where to save the learning curve")
parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to go on from if it exists")
args = parser.parse_args()
if args.steps < 1 or not args.out.parent.is_dir():
    parser.error(f"--steps must be at least 1 and --out in a folder that exists, got {args.steps} and {args.out}")

torch.manual_seed(args.seed)
torch.set_num_threads(1)  # more only slow a network this small
rng = np.random.default_rng(args.seed)

# CartPole steps in microseconds, so here workers would only add a round trip. For a real env, leave `backend` out.
envs = vecenv.make("CartPole-v1", NUM_ENVS, backend="dummy", resumable=True)
test_envs = vecenv.make("CartPole-v1", 20, backend="dummy")
num_actions = int(envs.single_action_space.n)

q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, num_actions))
target_q = copy.deepcopy(q)
optimizer = torch.optim.Adam(q.parameters(), lr=1e-3, fused=True)


@torch.no_grad()
def greedy(obs):
    return q(torch.from_numpy(obs)).argmax(dim=1).numpy()


def exploring(obs):
    epsilon = max(0.05, 1 - steps / EXPLORATION_STEPS)
    return np.where(rng.random(len(obs)) < epsilon, rng.integers(num_actions, size=len(obs)), greedy(obs))


def update():
    batch = buffer.sample(128, n_step=5, gamma=0.99).to_torch()
    with torch.no_grad():
        best = q(batch.next_obs).argmax(dim=1, keepdim=True)
        # `discount` is gamma ** steps taken, and 0 only after termination, so a time limit still bootstraps.
        target = batch.reward + batch.discount * target_q(batch.next_obs).gather(1, best)[:, 0]
    value = q(batch.obs).gather(1, batch.action[:, None])[:, 0]
    loss = (batch.weight * nn.functional.smooth_l1_loss(value, target, reduction="none")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    buffer.update_priorities(batch.id, (value - target).abs())


sampler = vecenv.Prioritized(anneal_steps=10_000, normalize="batch")
buffer = vecenv.ReplayBuffer(
    100_000, envs.single_observation_space, envs.single_action_space, sampler=sampler, seed=args.seed
)
collector = vecenv.Collector(envs, exploring, buffer, seed=args.seed)

parts = {"q": q, "target_q": target_q, "optimizer": optimizer, "rng": rng, "buffer": buffer, "collector": collector}

started, rounds, steps, curve, caught = time.perf_counter(), 0, 0, {}, []
if args.checkpoint:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: caught.append(number))  # the loop stops between two rounds
    if args.checkpoint.exists():
        rounds, steps, curve = vecenv.load_run(args.checkpoint, **parts)["loop"]
    print(f"starting at step {steps}", flush=True)

with envs, test_envs, tqdm(total=args.steps, initial=min(steps, args.steps), unit="step") as bar:
    while rounds % ROUNDS_PER_TEST or (steps < args.steps and max(curve.values(), default=0) < GOAL):
        steps += collector.collect(steps=STEPS_PER_ROUND).steps
        for _ in range(UPDATES_PER_ROUND if steps >= WARM_UP else 0):
            update()
        target_q.load_state_dict(q.state_dict())
        rounds += 1
        if rounds % ROUNDS_PER_TEST == 0:
            curve[steps] = float(vecenv.evaluate(test_envs, greedy, TEST_SEEDS, progress=False).returns.mean())
            bar.update(min(steps, args.steps) - bar.n)
            bar.set_postfix(mean_return=f"{curve[steps]:.0f}")
        stopping = caught[:1]  # read once, so that no signal can come between the saving and the leaving
        if args.checkpoint and (stopping or rounds % ROUNDS_PER_TEST == 0):
            vecenv.save_run(args.checkpoint, **parts, loop=(rounds, steps, curve))
        if stopping:
            sys.exit(128 + stopping[0])

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
axes.plot(list(curve), list(curve.values()), marker=".")
axes.axhline(GOAL, color="gray", linestyle="--")
axes.set(title="DQN on CartPole-v1", xlabel="env steps", ylabel="mean return of 20 greedy episodes")
figure.savefig(args.out)
print(f"mean return {curve[steps]:.1f} after {steps} steps and {time.perf_counter() - started:.0f} s; saved {args.out}")
