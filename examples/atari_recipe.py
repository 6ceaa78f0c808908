"""The papers' Atari recipe, with compressed replay, checkpoint and resume.

Training sees clipped rewards, and a lost life as the end. The games go on, and the log has their true scores.
The learner is a plain DQN, which needs millions of steps and a GPU to play well. Run the command again to resume.

pip install ".[torch,plot,envs,compress]"
python examples/atari_recipe.py --steps 20000 --checkpoint atari.run --out atari_recipe.png   # add --batched for speed
"""

import argparse
import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import vecenv

STACK = 4
STEPS_PER_UPDATE = 8
UPDATES_PER_TARGET = 1_000
STEPS_PER_CHECKPOINT = 50_000
EXPLORATION_STEPS = 250_000  # over which epsilon falls from 1 to 0.05

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--game", default="ALE/SpaceInvaders-v5")
parser.add_argument("--batched", action="store_true", help="use ALE's own batches; a resumed run starts new games")
parser.add_argument("--steps", type=int, default=20_000, help="env steps in all, those of earlier runs included")
parser.add_argument("--warm-up", type=int, default=5_000, help="steps before the first update")
parser.add_argument("--capacity", type=int, default=100_000, help="of the replay buffer")
parser.add_argument("--num-envs", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint", type=Path, default=Path("atari.run"), help="a file to save to and resume")
parser.add_argument("--out", type=Path, default=Path("atari_recipe.png"), help="where to save the learning curve")
args = parser.parse_args()
if args.steps < 1 or not (args.out.parent.is_dir() and args.checkpoint.parent.is_dir()):
    parser.error("--steps must be at least 1, and --out and --checkpoint in folders that exist")


def preprocess(env):
    env = wrappers.AtariPreprocessing(env, frame_skip=4)  # 84x84 gray frames
    env = wrappers.RecordEpisodeStatistics(env)  # inside the clipping, so info["episode"] has the true score
    env = wrappers.ClipReward(env, -1, 1)
    return wrappers.FrameStackObservation(env, STACK)


def batch_of_games(ids):
    """ALE does the same preprocessing itself. Its clipping would hide the score."""
    games = gym.make_vec(f"ale_py:{args.game}", len(ids), reward_clipping=False, use_fire_reset=False, num_threads=1)
    return wrappers.vector.ClipReward(wrappers.vector.RecordEpisodeStatistics(games), -1, 1)


info_keys = ["episode", "lives"]  # the others are dropped in the workers
if args.batched:
    envs = vecenv.make(vecenv.Batched(batch_of_games), args.num_envs, info_keys=info_keys)
else:
    # AtariPreprocessing does the frame skipping. With `resumable`, a resumed run goes on in the middle of its games.
    options = {"env_kwargs": {"frameskip": 1}, "info_keys": info_keys, "resumable": True}
    envs = vecenv.make(args.game, args.num_envs, wrappers=[preprocess], **options)
num_actions = int(envs.single_action_space.n)

torch.manual_seed(args.seed)
device = "cuda" if torch.cuda.is_available() else "cpu"
q = nn.Sequential(
    *(nn.Conv2d(STACK, 32, 8, stride=4), nn.ReLU()),
    *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
    *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
    *(nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, num_actions)),
).to(device)
target_q = copy.deepcopy(q)
optimizer = torch.optim.Adam(q.parameters(), lr=1e-4, eps=1.5e-4)

# A step adds one new frame to its stack, and only that one is stored, compressed.
spaces = envs.single_observation_space, envs.single_action_space
buffer = vecenv.ReplayBuffer(
    args.capacity, *spaces, frame_stack=STACK, compress=True, info_keys=["lives"], seed=args.seed
)


@torch.no_grad()
def policy(obs):
    greedy = q(torch.from_numpy(obs).to(device) / 255).argmax(dim=1).cpu().numpy()
    epsilon = max(0.05, 1 - steps / EXPLORATION_STEPS)
    return np.where(rng.random(len(obs)) < epsilon, rng.integers(num_actions, size=len(obs)), greedy)


@torch.no_grad()
def targets(batch):
    survived = batch.next_info["lives"] >= batch.info["lives"]
    return batch.reward + batch.discount * survived * target_q(batch.next_obs / 255).amax(dim=1)


def update():
    batch = buffer.sample(32, gamma=0.99).to_torch(device)  # frames travel as uint8
    loss = nn.functional.smooth_l1_loss(q(batch.obs / 255).gather(1, batch.action[:, None])[:, 0], targets(batch))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


rng = np.random.default_rng(args.seed)
collector = vecenv.Collector(envs, policy, buffer, seed=args.seed)
parts = {"q": q, "target_q": target_q, "optimizer": optimizer, "rng": rng, "buffer": buffer, "collector": collector}
steps, updates, scores = 0, 0, []
if args.checkpoint.exists():
    steps, updates, scores = vecenv.load_run(args.checkpoint, **parts)["loop"]  # it refuses a run of another game
    print(f"resumed at step {steps} with {len(buffer)} steps of replay")

saved_at = steps
with envs, tqdm(total=args.steps, initial=min(steps, args.steps), unit="step") as bar:
    while steps < args.steps:
        stats = collector.collect(steps=STEPS_PER_UPDATE)
        steps += stats.steps
        # `stats.episode_returns` would be sums of clipped rewards.
        scores += [(steps, float(info["episode"]["r"])) for info in stats.final_infos]
        while updates < (steps - args.warm_up) // STEPS_PER_UPDATE:
            update()
            updates += 1
            if updates % UPDATES_PER_TARGET == 0:
                target_q.load_state_dict(q.state_dict())
        if steps >= min(saved_at + STEPS_PER_CHECKPOINT, args.steps):
            vecenv.save_run(args.checkpoint, **parts, loop=(steps, updates, scores))
            saved_at = steps
        bar.update(min(steps, args.steps) - bar.n)
        if stats.final_infos:
            bar.set_postfix(score=scores[-1][1])

figure = Figure(figsize=(6, 4), layout="constrained")
axes = figure.subplots()
axes.plot([step for step, _ in scores], [score for _, score in scores], ".")
axes.set(title=f"DQN on {args.game}", xlabel="env steps", ylabel="game score")
figure.savefig(args.out)
recent = f"mean score {np.mean([score for _, score in scores[-20:]]):.1f}" if scores else "no game finished"
print(
    f"{recent} after {steps} steps and {updates} updates; replay takes {buffer.nbytes / 1e6:.0f} MB; saved {args.out}"
)
