"""Measure what Ray costs: a runner's call to an actor, and a ShardedReplay's bytes and times per step and per sample.

Run it from the repository's root with `python -m scripts.measure_ray`. It starts a cluster on loopback, with
the sender on one node and the shards on another. Steps are recorded from real envs first, so envs are not in the times.
"""

from __future__ import annotations

import pickle
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import vecenv
from tests.ray_cluster import add_node, running_cluster

SHARDS, REPEATS = 2, 5

Calls = list[tuple[str, tuple[Any, ...], dict[str, Any]]]


class Recorder:
    """Stands where a buffer would, and keeps the collector's calls to its writer."""

    info_keys = ()

    def __init__(self) -> None:
        self.calls: Calls = []

    def writer(self) -> Recorder:
        return self

    def note(self, name: str, *args: Any, **kwargs: Any) -> None:
        self.calls.append(pickle.loads(pickle.dumps((name, args, kwargs))))

    start = property(lambda self: partial(self.note, "start"))
    append = property(lambda self: partial(self.note, "append"))
    cut = property(lambda self: partial(self.note, "cut"))


def pong() -> gym.Env[Any, Any]:
    env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def spread(values: np.ndarray) -> str:
    """The median, and the range that holds 90% of the values."""
    return "{:.1f} ({:.1f}-{:.1f})".format(*np.percentile(values, [50, 5, 95]))


def cpu(replay: Any) -> np.ndarray:
    """CPU seconds so far of this process, the shards, and Ray's node daemons, which move large objects."""
    daemons = [each for each in psutil.Process().children(recursive=True) if each.name() == "raylet"]
    shards = sum(replay.map_shards(lambda _: time.process_time()).values())
    return np.array([time.process_time(), shards, sum(sum(each.cpu_times()[:2]) for each in daemons)])


def measure(name: str, make: Callable[[], Any], num_envs: int, steps: int, laps: int, **options: Any) -> None:
    from vecenv.integrations.ray import ShardedReplay

    with vecenv.DummyVectorEnv([make] * num_envs) as envs:
        spaces, recorder = (envs.single_observation_space, envs.single_action_space), Recorder()
        steps = laps * vecenv.Collector(envs, None, recorder, seed=0).collect(steps=steps).steps
    options |= {"sampler": vecenv.Prioritized(), "actor_options": {"resources": {"far": 1}}}
    with ShardedReplay(SHARDS, steps, *spaces, **options) as replay:
        writer = replay.writer()

        def send() -> None:
            for method, args, kwargs in recorder.calls * laps:
                getattr(writer, method)(*args, **kwargs)
            writer.flush()

        # The first pass fills the shards' memory, and weighs each chunk as it leaves.
        sizes, call = [], replay._fleet.call
        replay._fleet.call = lambda *args: (sizes.append(len(pickle.dumps(args, 5))), call(*args))[1]
        send()
        del replay._fleet.call
        rounds = []
        for _ in range(REPEATS):
            before, started = cpu(replay), time.perf_counter()
            send()
            rounds.append([time.perf_counter() - started, *(cpu(replay) - before)])
        wall, sender, shard, daemons = np.transpose(rounds) / steps * 1e6
        print(f"{name}: {sum(sizes) / steps:.1f} bytes per step, in chunks of {statistics.median(sizes):.0f} bytes")
        print(f"  us per step: {spread(wall)}")
        print(f"    CPU: sender {spread(sender)}, shards and raylets {spread(shard + daemons)}")
        for _ in range(30):  # the first calls load numba and link the rows
            replay.update_priorities(replay.sample(32, n_step=3).id, 1)
        for size in (32, 256):
            times, before = [], cpu(replay)
            for _ in range(60):
                started = time.perf_counter()
                batch = replay.sample(size, n_step=3)
                sampled = time.perf_counter()
                replay.update_priorities(batch.id, batch.reward**2 + 1)
                times.append([sampled - started, time.perf_counter() - sampled])
            sample, update = map(spread, np.transpose(times) * 1e3)
            caller, shard, daemons = (cpu(replay) - before) / len(times) * 1e3
            weight = len(pickle.dumps(batch, 5))
            print(f"  ms per call of {size}: sample {sample} of {weight} bytes, update_priorities {update}")
            print(f"    CPU for the two: caller {caller:.1f}, shards {shard:.1f}, raylets {daemons:.1f}")


def measure_runner(actors: int = 4, steps: int = 500) -> None:
    """One CartPole env in each actor, so that nearly all is the cost of the calls."""
    with vecenv.make("CartPole-v1", actors, backend="ray", num_workers=actors) as envs:
        envs.reset(seed=0)
        rounds = []
        for _ in range(REPEATS):
            before = time.process_time()
            for _ in range(steps):
                envs.step(np.zeros(actors, int))
            rounds.append((time.process_time() - before) / steps / actors * 1e6)
    print(f"RayVectorEnv: {spread(np.array(rounds))} us of the driver's CPU for each call to an actor")


def main() -> None:
    with running_cluster() as cluster:
        add_node(cluster, resources={"far": SHARDS})
        measure_runner()
        measure("CartPole, 64 envs", partial(gym.make, "CartPole-v1"), 64, 20_000, 10)
        measure("Pong 4x84x84, 16 envs", pong, 16, 3200, 4, frame_stack=4)


if __name__ == "__main__":
    main()
