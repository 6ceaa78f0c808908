"""Collect while workers are killed at random moments, and check every stored row. Too long for the tests."""

import argparse
import contextlib
import os
import random
import threading
import time
import warnings

import gymnasium as gym
import numpy as np
import psutil

import vecenv


class Marked(gym.Env):
    """Observes [its life, episode, step, the action that led here]. A rebuilt env has a new life."""

    observation_space = gym.spaces.Box(0, 2**62, (4,), np.int64)
    action_space = gym.spaces.Discrete(1000)

    def __init__(self):
        self.life, self.episode, self.t = random.SystemRandom().getrandbits(60), 0, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.life, self.episode, 0, 0]), {}

    def step(self, action):
        self.t += 1
        over, odd = self.t == length(self.episode), self.episode % 2 == 1
        return np.array([self.life, self.episode, self.t, action]), self.t, over and odd, over and not odd, {}


def length(episode):
    return 1 + episode * 7 % 40


def wrong_rows(buffer, ids):
    one, three = buffer.get(ids), buffer.get(ids, n_step=3)
    over, odd = one.next_obs[:, 2] == length(one.obs[:, 1]), one.obs[:, 1] % 2 == 1
    right = (one.next_obs[:, 3] == one.action) & (one.reward == one.next_obs[:, 2])
    right &= (one.terminated == over & odd) & (one.truncated == over & ~odd)
    for rows in (one, three):
        right &= (rows.next_obs[:, :3] - rows.obs[:, :3] == np.outer(rows.steps, [0, 0, 1])).all(axis=1)
    return int((~right).sum())


def kill_a_worker(kills):
    workers = [p for p in psutil.Process().children() if "vecenv.workers.process.child" in " ".join(p.cmdline())]
    with contextlib.suppress(psutil.Error, IndexError):
        random.choice(workers).kill()
        kills.append(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=250)
    parser.add_argument("--backend", default="shmem", choices=["shmem", "subproc"])
    parser.add_argument("--autoreset-mode", default="NextStep")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "restarting")
    chunk, me, started = args.steps // args.kills, psutil.Process(os.getpid()), time.monotonic()
    kills, usage, steps, wrong, restarts, fastest = [], [], 0, 0, 0, 0.05
    with vecenv.make(Marked, 16, backend=args.backend, autoreset_mode=args.autoreset_mode, max_restarts=5) as envs:
        buffer = vecenv.ReplayBuffer(3 * chunk, envs.single_observation_space, envs.single_action_space)
        collector = vecenv.Collector(envs, buffer=buffer, seed=0)
        while steps < args.steps or len(kills) < args.kills:
            killer = threading.Timer(random.uniform(0, fastest), kill_a_worker, [kills])
            killer.start()
            stats = collector.collect(steps=chunk)
            killer.join()
            # With the rows before them, whose windows now reach into these.
            wrong += wrong_rows(buffer, buffer.ids()[-stats.steps - 64 :])
            steps, restarts, fastest = steps + stats.steps, restarts + stats.restarts, min(fastest, stats.seconds)
            usage.append((me.memory_info().rss / 1e6, me.num_fds()))
    early, late = usage[len(usage) // 10], usage[-1]
    print(f"{steps:,} steps in {time.monotonic() - started:.0f} s, {len(kills)} kills, {restarts} envs rebuilt")
    print(f"wrong rows: {wrong}; processes left: {len(me.children(recursive=True))}")
    print(f"after a tenth and at the end: {early[0]:.1f} and {late[0]:.1f} MB, {early[1]} and {late[1]} descriptors")
    return int(bool(wrong or late[1] > early[1] or late[0] > early[0] + 10 or me.children(recursive=True)))


if __name__ == "__main__":
    raise SystemExit(main())
