"""Our runners and their peers, each stepped, and given a policy, in the way that its own users would."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.bench.task import Contender, Task, Turn
from vecenv.bench.workloads import Factory, action_table
from vecenv.buffers import ReplayBuffer
from vecenv.collection.collector import Collector
from vecenv.layout import Layout
from vecenv.machine import usable_cores
from vecenv.runner.backends import BACKENDS

# Observations from this size on cost more to copy than a near-free env does to step.
_COPY_BOUND = 1 << 20
_WAIT_NUM = 2  # of 8: at any moment about half of the stragglers are in a long step
# Peers start a process for each env. Forked, those share the libraries that are loaded already; they step no slower.
FORK = "fork" if "fork" in multiprocessing.get_all_start_methods() else None


@contextlib.contextmanager
def bare_loop(task: Task) -> Iterator[Turn]:
    """No batching, but for one copy of each observation where it is large or a policy needs it."""
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(contextlib.closing(factory())) for factory in task.factories]
        layout, large = Layout(task.observation_space), task.observation_bytes >= _COPY_BOUND
        columns = layout.empty(len(envs))
        write, table = layout.writer(columns), itertools.cycle(action_table(task.action_space))
        for row, env in enumerate(envs):
            write(row, env.reset(seed=row)[0])

        def turn(seconds: float) -> float:
            steps, policy, start = 0, task.policy, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds or not steps:
                for row, (env, action) in enumerate(zip(envs, policy.act(columns) if policy else table, strict=False)):
                    obs, _, terminated, truncated, _ = env.step(action)
                    if terminated or truncated:
                        obs, _ = env.reset()
                    if large or policy:
                        write(row, obs)
                steps += len(envs)
            return steps / elapsed

        yield turn


@contextlib.contextmanager
def _vector(runner: Callable[..., Any], options: dict[str, Any], task: Task) -> Iterator[Turn]:
    with contextlib.closing(runner(task.factories, **options)) as envs:
        held = envs.reset(seed=0)

        def step(actions: Any) -> Any:
            nonlocal held
            held = envs.step(actions)
            return held[2:4]

        # Each episode's end is followed by one filler step.
        real = lambda flags: task.num_envs - int(np.count_nonzero(flags[0] | flags[1]))  # noqa: E731
        yield task.turn(step, lambda policy: policy(held[0]), real)


@contextlib.contextmanager
def _first_ready(task: Task) -> Iterator[Turn]:
    with BACKENDS["shmem"](task.factories, num_workers=task.num_envs) as envs:
        obs, ids = envs.reset(seed=0)[0], np.arange(task.num_envs)

        def step(actions: Any) -> int:
            nonlocal obs, ids
            envs.send(actions[: len(ids)], ids)
            obs, _, terminated, truncated, info = envs.recv(_WAIT_NUM)
            ids = info["env_id"]
            return len(ids) - int(np.count_nonzero(terminated | truncated))

        yield task.turn(step, lambda policy: policy(obs))


@contextlib.contextmanager
def _sb3(name: str, task: Task) -> Iterator[Turn]:
    from stable_baselines3.common import vec_env

    factory, leaves = task.find_factory(), Layout(task.observation_space).leaves
    if flattened := any(len(leaf.path) > 1 for leaf in leaves):
        factory = functools.partial(_OneLevel, factory)
    options = {"start_method": FORK} if name == "SubprocVecEnv" else {}
    with contextlib.closing(getattr(vec_env, name)([factory] * task.num_envs, **options)) as envs:
        envs.seed(0)
        held, names = (envs.reset(),), [leaf.name for leaf in leaves]

        def step(actions: Any) -> int:
            nonlocal held
            held = envs.step(actions)
            return task.num_envs

        def decide(policy: Any) -> Any:
            return policy.act([held[0][name] for name in names]) if flattened else policy(held[0])

        yield task.turn(step, decide)


class _OneLevel(gym.ObservationWrapper[Any, Any, Any]):
    """The same arrays in a Dict of one level, the deepest that SB3 takes."""

    def __init__(self, factory: Factory) -> None:
        super().__init__(factory())
        self._layout = Layout(self.env.observation_space)
        self._names = [leaf.name for leaf in self._layout.leaves]
        self.observation_space = gym.spaces.Dict({leaf.name: leaf.space for leaf in self._layout.leaves})

    def observation(self, observation: Any) -> dict[str, Any]:
        return dict(zip(self._names, self._layout.flatten(observation), strict=True))


@contextlib.contextmanager
def _tianshou(name: str, options: dict[str, Any], task: Task) -> Iterator[Turn]:
    import tianshou.env
    from tianshou.data import Batch

    with contextlib.closing(getattr(tianshou.env, name)(task.factories, **options)) as envs:
        ids: Any = np.arange(task.num_envs)

        def batched(obs: np.ndarray) -> Any:
            # Its runners give Dict observations as the envs' own dicts. This is how its collector batches them.
            return Batch(obs) if obs.dtype == object else obs

        held: tuple[Any, ...] = (batched(envs.reset()[0]),)

        def step(actions: Any) -> int:
            nonlocal held, ids
            obs, reward, terminated, truncated, infos = envs.step(actions[: len(ids)], ids)
            if envs.is_async:
                ids = np.array([info["env_id"] for info in infos])
            if len(done := (terminated | truncated).nonzero()[0]):
                obs[done] = envs.reset(ids[done])[0]
            held = (batched(obs), reward, infos)
            return len(reward)

        yield task.turn(step, lambda policy: policy(held[0]))


@contextlib.contextmanager
def _torchrl(task: Task) -> Iterator[Turn]:
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    factory, threads = task.find_factory(), torch.get_num_threads()
    envs = ParallelEnv(
        task.num_envs, lambda: GymWrapper(factory(), categorical_action_encoding=True), mp_start_method=FORK
    )
    try:
        held = envs.reset()
        torch.set_num_threads(threads)  # it lowers them, and every contender's policy gets as many

        def step(actions: Any) -> int:
            nonlocal held
            held["action"] = actions
            held = envs.step_and_maybe_reset(held)[1]
            return task.num_envs

        def decide(policy: Any) -> Any:
            return torch.as_tensor(policy(held if key is None else held[key]))

        key = next((key for key in ("observation", "pixels") if key in held.keys()), None)  # noqa: SIM118
        yield task.turn(step, decide, actions=[torch.as_tensor(actions) for actions in task.actions()])
    finally:
        envs.close(raise_if_closed=False)


@contextlib.contextmanager
def _our_collector(backend: str, task: Task) -> Iterator[Turn]:
    actions = itertools.cycle(task.actions())
    with BACKENDS[backend](task.factories) as envs:
        buffer = ReplayBuffer(task.buffer_steps, task.observation_space, task.action_space)

        def policy(obs: Any, context: Any) -> Any:
            return task.policy(obs) if task.policy else next(actions)[: len(context.env_ids)]

        collector = Collector(envs, policy, buffer, seed=0, pass_context=True)
        yield task.collecting(lambda steps: collector.collect(steps=steps).steps)


@contextlib.contextmanager
def _tianshou_collector(name: str, task: Task) -> Iterator[Turn]:
    import tianshou.env
    from tianshou import data
    from tianshou.algorithm.algorithm_base import Policy

    actions = itertools.cycle(task.actions())

    class Adapted(Policy):
        def forward(self, batch: Any, state: Any = None) -> Any:
            return data.Batch(act=task.policy(batch.obs) if task.policy else next(actions)[: len(batch.obs)])

    with contextlib.closing(getattr(tianshou.env, name)(task.factories)) as envs:
        buffer = data.VectorReplayBuffer(task.buffer_steps, task.num_envs)
        collector = data.Collector(Adapted(action_space=task.action_space), envs, buffer)
        collector.reset()
        yield task.collecting(lambda steps: collector.collect(n_step=steps).n_collected_steps)


def ours(backend: str, **options: Any) -> Contender:
    name = " ".join(["vecenv", backend, *(f"{key}={value}" for key, value in options.items())])
    return Contender(name, "ours", functools.partial(_vector, BACKENDS[backend], options))


def _gymnasium(name: str, **options: Any) -> Contender:
    label = " ".join([f"Gymnasium {name}", *(f"{key}={value}" for key, value in options.items())])
    start = functools.partial(
        _vector, getattr(gym.vector, name), options | ({"context": FORK} if "Async" in name else {})
    )
    return Contender(label, "tuned" if options else "peer", start)


def _tianshou_runner(name: str, **options: Any) -> Contender:
    label = " ".join([f"Tianshou {name}", *(f"{key}={value}" for key, value in options.items())])
    return Contender(label, "peer", functools.partial(_tianshou, name, options), "tianshou.env")


def _at_size(contender: Contender, num_envs: int) -> Contender:
    return dataclasses.replace(contender, name=f"{contender.name}, {num_envs} envs", num_envs=num_envs)


_TIANSHOU = ("DummyVectorEnv", "SubprocVectorEnv", "ShmemVectorEnv")
LIMIT = Contender("limit", "reference", bare_loop, copies=usable_cores(), splits=True)
REFERENCES = [Contender("bare loop", "reference", bare_loop), LIMIT]
GYMNASIUM = [_gymnasium("SyncVectorEnv"), _gymnasium("AsyncVectorEnv")]
PEERS = [
    *GYMNASIUM,
    _gymnasium("SyncVectorEnv", copy=False),
    _gymnasium("AsyncVectorEnv", copy=False),
    *(
        Contender(f"SB3 {name}", "peer", functools.partial(_sb3, name), "stable_baselines3")
        for name in ("DummyVecEnv", "SubprocVecEnv")
    ),
    *map(_tianshou_runner, _TIANSHOU),
    Contender("TorchRL ParallelEnv", "peer", _torchrl, "torchrl.envs"),
]

# In each race, the first of ours is the one that the summary is about.
RACES = {
    "step": [ours("shmem"), ours("shmem", caller_steps=True), ours("subproc"), ours("dummy"), *PEERS, *REFERENCES],
    "first-ready": [
        Contender(f"vecenv shmem wait_num={_WAIT_NUM}", "ours", _first_ready),
        ours("shmem", num_workers=8),
        _tianshou_runner("SubprocVectorEnv", wait_num=_WAIT_NUM),
    ],
    "collect": [
        *(Contender(f"vecenv {name}", "ours", functools.partial(_our_collector, name)) for name in ("shmem", "dummy")),
        *(
            Contender(f"Tianshou {name}", "peer", functools.partial(_tianshou_collector, name), "tianshou.env")
            for name in _TIANSHOU
        ),
    ],
    "scale": [_at_size(one, count) for count in (640, 64) for one in (ours("shmem"), LIMIT)],
    "two": [dataclasses.replace(one, copies=2) for one in (ours("shmem"), GYMNASIUM[0], REFERENCES[0])],
    "ray": [
        Contender("vecenv ray", "ours", ours("ray").start, "ray"),
        ours("shmem"),
        _tianshou_runner("RayVectorEnv"),
    ],
}
