"""Evaluate a policy that plans 8 actions at a time on three tasks: swinging a pendulum up under three gravities.

pip install ".[video]" "gymnasium[classic-control]"
python examples/evaluate_chunks.py                    # prints a table, and films the failures
python examples/evaluate_chunks.py --num-envs 16      # the same table
"""

import argparse
import functools
import json
from pathlib import Path

import gymnasium
import numpy as np

import vecenv

GRAVITY = {"mars": 3.7, "earth": 9.8, "neptune": 11.2}
CHUNK = 8

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--seeds", type=int, default=8, help="episodes of each task")
parser.add_argument("--num-envs", type=int, default=4)
parser.add_argument("--out", type=Path, default=Path("evaluation"), help="a folder for the videos and the results")
args = parser.parse_args()


class SwingUp(gymnasium.Wrapper):
    """Ends in a success once the pendulum is upright and slow."""

    def __init__(self, gravity=GRAVITY["earth"]):
        super().__init__(gymnasium.make("Pendulum-v1", g=gravity, render_mode="rgb_array", max_episode_steps=100))

    def step(self, action):
        obs, reward, _, truncated, _ = super().step(action)
        success = bool(obs[0] > 0.98 and abs(obs[2]) < 1)
        return obs, reward, success, truncated, {"is_success": success}


def policy(obs):
    """Plays a controller forward in a model of Earth, and returns its torques as (envs, CHUNK, 1)."""
    angle, speed = np.arctan2(obs[:, 1], obs[:, 0]), obs[:, 2]
    pull, plan = 1.5 * GRAVITY["earth"], []
    for _ in range(CHUNK):
        missing_energy = pull * (1 - np.cos(angle)) - speed**2 / 2
        swing, hold = missing_energy * np.sign(speed), -10 * np.sin(angle) - 2 * speed
        plan.append(np.where(np.cos(angle) > 0.9, hold, swing).clip(-2, 2))
        speed = speed + 0.05 * (pull * np.sin(angle) + 3 * plan[-1])
        angle = angle + 0.05 * speed
    return np.stack(plan, axis=1)[:, :, None]


# Each task is an env of its own, which a worker swaps in when it gets a job of that task.
tasks = {planet: functools.partial(SwingUp, gravity) for planet, gravity in GRAVITY.items()}
jobs = [vecenv.Job(seed, {"planet": planet}, env) for planet, env in tasks.items() for seed in range(args.seeds)]

with vecenv.make(SwingUp, args.num_envs) as envs:
    report = vecenv.evaluate(envs, policy, jobs, chunk=CHUNK, video=args.out, video_episodes="failed")

(args.out / "results.json").write_text(json.dumps(report.to_dict()))
print(report.by("planet"))
print(f"results and {np.count_nonzero(~report.successes)} videos of failures are in {args.out}")
