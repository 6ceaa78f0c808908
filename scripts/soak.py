"""Collect under random kills of workers, Ctrl-Cs and stops of the whole job, and check every stored row.

With --actors, they collect in the background while their weights keep changing.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import warnings

import gymnasium as gym
import numpy as np
import psutil

import vecenv

ENV_TIMEOUT = 1.0
REPEATS = 128


class Marked(gym.Env):
    """Observes [its life, episode, step, the action that led here]. A rebuilt env has a new life."""

    observation_space = gym.spaces.Box(0, 2**62, (4,), np.int64)
    action_space = gym.spaces.Discrete(1000)
    level = 0  # what set_attr sets

    def __init__(self):
        self.life, self.episode, self.t = random.SystemRandom().getrandbits(60), 0, 0

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.life, self.episode, 0, 0]), {}

    def step(self, action):
        self.t += 1
        over, odd = self.t == length(self.episode), self.episode % 2 == 1
        return np.array([self.life, self.episode, self.t, action]), self.t, over and odd, over and not odd, {}


class Padded(gym.ObservationWrapper):
    """Repeats the observation until it is large enough for actors to write it straight into the buffer."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 2**62, (4 * REPEATS,), np.int64)

    def observation(self, obs):
        return np.tile(obs, REPEATS)


class Versioned:
    """Acts at random, and notes the least and the greatest of its weights, which all say their version."""

    def __init__(self, actor):
        self.rng = np.random.default_rng(actor.seed)

    def load_state_dict(self, weights):
        self.seen = [min(map(np.min, weights)), max(map(np.max, weights))]

    def __call__(self, obs):
        return vecenv.Decision(self.rng.integers(1000, size=len(obs)), {"seen": np.tile(self.seen, (len(obs), 1))})


def length(episode):
    return 1 + episode * 7 % 40


def wrong_rows(buffer, ids):
    one, three = buffer.get(ids), buffer.get(ids, n_step=3)
    over, odd = one.next_obs[:, 2] == length(one.obs[:, 1]), one.obs[:, 1] % 2 == 1
    right = (one.next_obs[:, 3] == one.action) & (one.reward == one.next_obs[:, 2])
    right &= (one.terminated == over & odd) & (one.truncated == over & ~odd)
    for rows in (one, three):
        right &= (rows.next_obs[:, :3] - rows.obs[:, :3] == np.outer(rows.steps, [0, 0, 1])).all(axis=1)
    for obs in (one.obs, one.next_obs):
        right &= (obs.reshape(len(ids), -1, 4) == obs[:, None, :4]).all(axis=(1, 2))
    if "seen" in one.extras:
        versions = buffer.core.store.rows.field["version"][ids % buffer.capacity]
        right &= (one.extras["seen"] == versions[:, None]).all(axis=1)
    return int((~right).sum())


@contextlib.contextmanager
def collector_of(capacity, options):
    """What holds the envs, the buffer, and a function that collects some steps."""
    with vecenv.make(Marked, 16, **options) as envs:
        buffer = vecenv.ReplayBuffer(capacity, envs.single_observation_space, envs.single_action_space)
        yield envs, buffer, vecenv.Collector(envs, buffer=buffer, seed=0).collect


@contextlib.contextmanager
def actors_of(capacity, options):
    def publish():
        buffer.version += 1
        actors.set_weights([np.full(50_000, buffer.version)] * 2)

    def collect(steps):
        enough = buffer.stats().added + steps
        with actors.running():
            while buffer.stats().added < enough:
                publish()
                time.sleep(0.005)
        return actors.poll()

    with vecenv.Actors(Marked, 16, Versioned, seed=0, wrappers=[Padded], **options) as actors:
        actors.buffer = buffer = vecenv.ReplayBuffer(capacity, actors.single_observation_space, Marked.action_space)
        publish()
        yield actors, buffer, collect


def kill_a_worker():
    workers = [p for p in psutil.Process().children() if is_worker(p)]
    with contextlib.suppress(psutil.Error, IndexError):
        random.choice(workers).kill()
        return True
    return False


def is_worker(process):
    with contextlib.suppress(psutil.Error):
        return "vecenv.workers.process.child" in " ".join(process.cmdline())


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
    return True


def stop_and_continue():
    """As a scheduler does: every process of the job, for longer than `env_timeout`."""
    pids = " ".join(str(p.pid) for p in (psutil.Process(), *psutil.Process().children(recursive=True)))
    subprocess.run(f"kill -STOP {pids}; sleep {1.5 * ENV_TIMEOUT}; kill -CONT {pids}", shell=True, capture_output=True)
    return True


class Faults:
    """Deals out each fault a given number of times, evenly over the run."""

    def __init__(self, wanted, rounds):
        self.wanted, self.dealt = wanted, dict.fromkeys(wanted, 0)
        self._rounds, self._round = rounds, 0

    def owed(self):
        return any(self.dealt[fault] < count for fault, count in self.wanted.items())

    def during(self, work, seconds):
        """`work()`, while the faults that are due strike within `seconds`. None if Ctrl-C cut it short."""
        self._round += 1
        share, result = min(1, self._round / self._rounds), None
        due = [fault for fault, count in self.wanted.items() if self.dealt[fault] < int(count * share)]
        ready, done = threading.Event(), []
        striker = threading.Thread(target=self._strike, args=(due, seconds, ready, done))
        striker.start()
        try:
            ready.set()
            result = work()
            while not done:
                time.sleep(0.001)
        except KeyboardInterrupt:
            if press_ctrl_c not in due:  # the user's own
                raise
        striker.join()
        return result

    def _strike(self, due, seconds, ready, done):
        ready.wait()
        for fault in random.sample(due, len(due)):
            time.sleep(random.uniform(0, seconds / len(due)))
            self.dealt[fault] += fault()
        time.sleep(0.001)  # for a Ctrl-C to arrive
        done.append(True)


def soak(args):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    timeouts = []
    warnings.showwarning = lambda text, *_: timeouts.extend(re.findall("env_timeout|stopped by a signal", str(text)))
    rounds = max(args.kills, args.interrupts, args.stops, 1)
    faults = Faults({kill_a_worker: args.kills, press_ctrl_c: args.interrupts, stop_and_continue: args.stops}, rounds)
    chunk, me, started = max(args.steps // rounds, 100), psutil.Process(), time.monotonic()
    usage, steps, wrong, restarts, fastest = [], 0, 0, 0, 0.05
    options = {"backend": args.backend, "autoreset_mode": args.autoreset_mode, "env_timeout": ENV_TIMEOUT}
    checked = 0
    source = actors_of if args.actors else collector_of
    with source(3 * chunk, options | {"max_restarts": 5}) as (envs, buffer, collect):
        envs.set_attr("level", 7)
        while steps < args.steps or faults.owed():
            if stats := faults.during(lambda: collect(steps=chunk), fastest):
                steps, restarts, fastest = steps + stats.steps, restarts + stats.restarts, min(fastest, stats.seconds)
            if args.actors:
                envs.stop()
            if len(ids := buffer.ids()):  # with the rows before the new ones, whose windows now reach into these
                wrong, checked = wrong + wrong_rows(buffer, ids[ids >= checked - 80]), ids[-1]
            if stats:  # a restart that Ctrl-C cut short is short of descriptors
                memory = me.memory_info()  # less the shared frames, which count as this process comes to read them
                usage.append(((memory.rss - memory.shared) / 1e6, me.num_fds()))
        collect(steps=1)  # the last may have been interrupted
        reverted = sum(level != 7 for level in envs.get_attr("level"))
    early, late, left = usage[len(usage) // 10], usage[-1], len(me.children(recursive=True))
    kills, presses, stops = faults.dealt.values()
    print(f"{steps:,} steps in {time.monotonic() - started:.0f} s, {kills} kills, {restarts} envs rebuilt")
    print(f"{presses} Ctrl-Cs, {stops} stops; false timeouts: {len(timeouts)}; settings reverted: {reverted}")
    print(f"wrong rows: {wrong}; processes left: {left}")
    print(f"after a tenth and at the end: {early[0]:.1f} and {late[0]:.1f} MB, {early[1]} and {late[1]} descriptors")
    sys.exit(bool(wrong or timeouts or reverted or left or late[1] > early[1] or late[0] > early[0] + 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=250)
    parser.add_argument("--interrupts", type=int, default=100)
    parser.add_argument("--stops", type=int, default=10)
    parser.add_argument("--actors", action="store_true")
    parser.add_argument("--backend", default="shmem", choices=["shmem", "subproc"])
    parser.add_argument("--autoreset-mode", default="NextStep")
    # In a child, since a shell would take back its terminal from a command that stops.
    job = multiprocessing.get_context("fork").Process(target=soak, args=(parser.parse_args(),))
    job.start()
    job.join()
    return job.exitcode


if __name__ == "__main__":
    raise SystemExit(main())
