"""Our runners and their peers, each set up to be timed in the same way.

A contender is a context manager that gives `turn(seconds)`, which runs for that long and returns real env steps a
second. Autoresets' filler steps are not counted. Each result is held until the next arrives, as a training loop does.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from vecenv.bench.workloads import BareLoop, Factory, action_table, bare_loop
from vecenv.buffers import ReplayBuffer
from vecenv.collection.collector import Collector
from vecenv.layout import Layout
from vecenv.machine import usable_cores
from vecenv.runner.backends import BACKENDS

Turn = Callable[[float], float]

# Observations from this size on cost more to copy than a near-free env does to step.
_COPY_BOUND = 1 << 20
_WAIT_NUM = 2  # of 8: at any moment about half of the stragglers are in a long step
# Peers start a process for each env. Forked, those share the libraries that are loaded already; they step no slower.
_FORK = "fork" if "fork" in multiprocessing.get_all_start_methods() else None


@dataclass(frozen=True)
class Task:
    factory: Factory
    num_envs: int
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    think: Callable[[], object] | None = None  # stands in for the policy, between steps

    @classmethod
    def of(cls, factory: Factory, num_envs: int, think: Callable[[], object] | None = None) -> Task:
        with contextlib.closing(factory()) as env:
            return cls(factory, num_envs, env.observation_space, env.action_space, think)

    @property
    def factories(self) -> list[Factory]:
        return [self.factory] * self.num_envs

    @property
    def observation_bytes(self) -> int:
        return Layout(self.observation_space).nbytes

    @property
    def buffer_steps(self) -> int:
        return max(4 * self.num_envs, min(1_000_000, 400_000_000 // max(self.observation_bytes, 1)))

    def actions(self) -> list[Any]:
        return action_table(batch_space(self.action_space, self.num_envs))

    def turn(self, step: Callable[[Any], Any], real: Callable[[Any], int], actions: list[Any] | None = None) -> Turn:
        """`step(actions)` returns a small record, from which `real` tells the real steps once the clock has stopped."""
        cycle, think = itertools.cycle(actions or self.actions()), self.think

        def turn(seconds: float) -> float:
            records: list[Any] = []
            start = time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds or len(records) < 2:
                if think:
                    think()
                records.append(step(next(cycle)))
            return sum(map(real, records)) / elapsed

        return turn


@dataclass(frozen=True)
class Contender:
    name: str
    role: str  # "ours", "peer" at its defaults, "tuned" for a peer's fastest setting, or "reference"
    start: Callable[[Task], contextlib.AbstractContextManager[Turn]]
    needs: str | None = None  # a module


@contextlib.contextmanager
def _bare(task: Task) -> Iterator[Turn]:
    with contextlib.closing(BareLoop(task.factory, task.num_envs, task.observation_bytes >= _COPY_BOUND)) as loop:
        yield loop.free_run


@contextlib.contextmanager
def _limit(task: Task) -> Iterator[Turn]:
    cores = min(usable_cores(), task.num_envs)
    loop = bare_loop(task.factory, -(-task.num_envs // cores), task.observation_bytes >= _COPY_BOUND)
    with BACKENDS["subproc"]([loop] * cores) as loops:
        yield lambda seconds: sum(loops.call("free_run", seconds))


@contextlib.contextmanager
def _vector(runner: Callable[..., Any], options: dict[str, Any], task: Task) -> Iterator[Turn]:
    with contextlib.closing(runner(task.factories, **options)) as envs:
        held = envs.reset(seed=0)

        def step(actions: Any) -> Any:
            nonlocal held
            held = envs.step(actions)
            return held[2:4]

        # Each episode's end is followed by one filler step.
        yield task.turn(step, lambda flags: task.num_envs - int(np.count_nonzero(flags[0] | flags[1])))


@contextlib.contextmanager
def _first_ready(task: Task) -> Iterator[Turn]:
    with BACKENDS["shmem"](task.factories, num_workers=task.num_envs) as envs:
        envs.reset(seed=0)
        ids = np.arange(task.num_envs)

        def step(actions: Any) -> int:
            nonlocal ids
            envs.send(actions[: len(ids)], ids)
            _, _, terminated, truncated, info = envs.recv(_WAIT_NUM)
            ids = info["env_id"]
            return len(ids) - int(np.count_nonzero(terminated | truncated))

        yield task.turn(step, int)


@contextlib.contextmanager
def _sb3(name: str, task: Task) -> Iterator[Turn]:
    from stable_baselines3.common import vec_env

    factory = task.factory
    if any(len(leaf.path) > 1 for leaf in Layout(task.observation_space).leaves):
        factory = functools.partial(_OneLevel, factory)
    options = {"start_method": _FORK} if name == "SubprocVecEnv" else {}
    with contextlib.closing(getattr(vec_env, name)([factory] * task.num_envs, **options)) as envs:
        envs.seed(0)
        held = envs.reset()

        def step(actions: Any) -> int:
            nonlocal held
            held = envs.step(actions)
            return task.num_envs

        yield task.turn(step, int)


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
        held = envs.reset()
        ids: Any = np.arange(task.num_envs)

        def step(actions: Any) -> int:
            nonlocal held, ids
            held = envs.step(actions[: len(ids)], ids)
            if held[0].dtype == object:
                # Its runners give Dict observations as the envs' own dicts. This is how its collector batches them.
                held = (Batch(held[0]), *held[1:])
            if envs.is_async:
                ids = np.array([info["env_id"] for info in held[4]])
            if len(done := ids[held[2] | held[3]]):
                envs.reset(done)
            return len(held[1])

        yield task.turn(step, int)


@contextlib.contextmanager
def _torchrl(task: Task) -> Iterator[Turn]:
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    factory, threads = task.factory, torch.get_num_threads()
    envs = ParallelEnv(
        task.num_envs, lambda: GymWrapper(factory(), categorical_action_encoding=True), mp_start_method=_FORK
    )
    try:
        held = envs.reset()
        torch.set_num_threads(threads)  # it lowers them for the whole process, and so for the others' policy

        def step(actions: Any) -> int:
            nonlocal held
            held["action"] = actions
            held = envs.step_and_maybe_reset(held)[1]
            return task.num_envs

        yield task.turn(step, int, [torch.as_tensor(actions) for actions in task.actions()])
    finally:
        envs.close(raise_if_closed=False)
        torch.set_num_threads(threads)


def _collecting(task: Task, collect: Callable[[int], int]) -> Turn:
    """Turns of `collect(steps)`, each as long as the last one's speed suggests, into a buffer that is already full."""
    start = time.perf_counter()
    rate = collect(min(task.buffer_steps, 100 * task.num_envs)) / (time.perf_counter() - start)

    def turn(seconds: float) -> float:
        nonlocal rate
        start = time.perf_counter()
        rate = collect(max(2, round(rate * seconds / task.num_envs)) * task.num_envs) / (time.perf_counter() - start)
        return rate

    return turn


@contextlib.contextmanager
def _our_collector(backend: str, task: Task) -> Iterator[Turn]:
    actions = itertools.cycle(task.actions())
    with BACKENDS[backend](task.factories) as envs:
        buffer = ReplayBuffer(task.buffer_steps, task.observation_space, task.action_space)
        policy = lambda obs, context: next(actions)[: len(context.env_ids)]  # noqa: E731
        collector = Collector(envs, policy, buffer, seed=0, pass_context=True)
        yield _collecting(task, lambda steps: collector.collect(steps=steps).steps)


@contextlib.contextmanager
def _tianshou_collector(name: str, task: Task) -> Iterator[Turn]:
    import tianshou.env
    from tianshou import data
    from tianshou.algorithm.algorithm_base import Policy

    actions = itertools.cycle(task.actions())

    class Table(Policy):
        def forward(self, batch: Any, state: Any = None) -> Any:
            return data.Batch(act=next(actions)[: len(batch.obs)])

    with contextlib.closing(getattr(tianshou.env, name)(task.factories)) as envs:
        buffer = data.VectorReplayBuffer(task.buffer_steps, task.num_envs)
        collector = data.Collector(Table(action_space=task.action_space), envs, buffer)
        collector.reset()
        yield _collecting(task, lambda steps: collector.collect(n_step=steps).n_collected_steps)


def ours(backend: str, **options: Any) -> Contender:
    name = " ".join(["vecenv", backend, *(f"{key}={value}" for key, value in options.items())])
    return Contender(name, "ours", functools.partial(_vector, BACKENDS[backend], options))


def _gymnasium(name: str, **options: Any) -> Contender:
    label = " ".join([f"Gymnasium {name}", *(f"{key}={value}" for key, value in options.items())])
    start = functools.partial(
        _vector, getattr(gym.vector, name), options | ({"context": _FORK} if "Async" in name else {})
    )
    return Contender(label, "tuned" if options else "peer", start)


def _tianshou_runner(name: str, **options: Any) -> Contender:
    label = " ".join([f"Tianshou {name}", *(f"{key}={value}" for key, value in options.items())])
    return Contender(label, "peer", functools.partial(_tianshou, name, options), "tianshou")


def _at_size(contender: Contender, num_envs: int) -> Contender:
    name = f"{contender.name}, {num_envs} envs"
    return Contender(name, contender.role, lambda task: contender.start(Task.of(task.factory, num_envs)))


_TIANSHOU = ("DummyVectorEnv", "SubprocVectorEnv", "ShmemVectorEnv")
REFERENCES = [Contender("bare loop", "reference", _bare), Contender("limit", "reference", _limit)]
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
    Contender("TorchRL ParallelEnv", "peer", _torchrl, "torchrl"),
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
            Contender(f"Tianshou {name}", "peer", functools.partial(_tianshou_collector, name), "tianshou")
            for name in _TIANSHOU
        ),
    ],
    "scale": [_at_size(one, count) for count in (640, 64) for one in (ours("shmem"), REFERENCES[1])],
    "ray": [
        Contender("vecenv ray", "ours", ours("ray").start, "ray"),
        ours("shmem"),
        _tianshou_runner("RayVectorEnv"),
    ],
}
