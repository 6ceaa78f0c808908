"""Our runners and their peers, each stepped, and given a policy, in the way that its own users would.

Each function gives a contender's turn. Autoresets' filler steps are not counted, and each result is held until the
next arrives, as in training.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

import vecenv
from vecenv.cli.bench import envs as bench_envs
from vecenv.cli.bench.hosts import FORK
from vecenv.cli.bench.task import Task, Turn, action_table, repeating
from vecenv.data.layout import Layout
from vecenv.system.machine import process_tree_memory

# Observations from this size on cost more to copy than a near-free env does to step.
_COPY_BOUND = 1 << 20


@contextlib.contextmanager
def bare_loop(task: Task) -> Iterator[Turn]:
    """No batching, but for one copy of each observation where it is large or a policy needs it."""
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(contextlib.closing(factory())) for factory in task.factories]
        columns, large = task.layout.empty(len(envs)), task.layout.nbytes >= _COPY_BOUND
        write, table = task.layout.writer(columns), itertools.cycle(action_table(task.spaces[1]))
        for row, env in enumerate(envs):
            write(row, env.reset(seed=row)[0])

        def step() -> int:
            policy = task.policy
            for row, (env, action) in enumerate(zip(envs, policy.act(columns) if policy else table, strict=False)):
                obs, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    obs, _ = env.reset()
                if large or policy:
                    write(row, obs)
            return len(envs)

        yield repeating(step)


def lockstep(envs: Any, task: Task, fillers: bool = True, actions: list[Any] | None = None) -> Turn:
    """For anything with Gymnasium's vector API. With `fillers`, each episode's end is followed by one."""
    held = envs.reset(seed=0)

    def step(actions: Any) -> Any:
        nonlocal held
        held = envs.step(actions)
        return held[2:4]

    count = task.real_steps if fillers else lambda flags: task.num_envs
    return task.stepping(step, lambda policy: policy(held[0]), count, actions)


def make(task: Task, source: Any = None, **options: Any) -> vecenv.VectorEnv:
    return vecenv.make(source or task.factory, task.num_envs, **options)


def gymnasium(task: Task, kind: str, **options: Any) -> Any:
    if kind == "AsyncVectorEnv":
        options["context"] = FORK
    return getattr(gym.vector, kind)(task.factories, **options)


@contextlib.contextmanager
def vector(task: Task, make: Callable[..., Any] = make, **options: Any) -> Iterator[Turn]:
    with contextlib.closing(make(task, **options)) as envs:
        yield lockstep(envs, task, fillers=options.get("autoreset_mode") != "SameStep")


@contextlib.contextmanager
def weighed(start: Callable[[Task], Any], task: Task) -> Iterator[Turn]:
    """A contender, with the memory that it adds."""
    task.actions()  # it makes an env, whose libraries are not the runner's cost
    before = process_tree_memory(psutil.Process())
    with start(task) as turn:
        turn(0.0)
        memory = max(0, process_tree_memory(psutil.Process()) - before)
        yield lambda seconds: turn(seconds) | {"memory_mb": memory / 1e6}


@contextlib.contextmanager
def first_ready(task: Task, wait_num: int, **options: Any) -> Iterator[Turn]:
    with make(task, **options) as envs:
        obs, ids = envs.reset(seed=0)[0], np.arange(task.num_envs)

        def step(actions: Any) -> int:
            nonlocal obs, ids
            envs.send(actions[: len(ids)], ids)
            obs, _, terminated, truncated, info = envs.recv(min(wait_num, task.num_envs))
            ids = info["env_id"]
            return len(ids) - int(np.count_nonzero(terminated | truncated))

        yield task.stepping(step, lambda policy: policy(obs))


@contextlib.contextmanager
def collector(
    task: Task, make: Any = make, store: bool = True, wait: float = 0.0, groups: int = 1, **buffer_options: Any
) -> Iterator[Turn]:
    """Each call of the policy sleeps for `wait` seconds, as if on a GPU."""
    actions, flatten = itertools.cycle(task.actions()), task.layout.flatten

    def policy(obs: Any) -> Any:
        if wait:
            time.sleep(wait)
        return task.policy(obs) if task.policy else next(actions)[: len(flatten(obs)[0])]

    with contextlib.closing(make(task)) as envs:
        spaces = envs.single_observation_space, envs.single_action_space
        buffer = vecenv.ReplayBuffer(task.buffer_steps, *spaces, **buffer_options) if store else None
        collecting = vecenv.Collector(envs, policy, buffer, seed=0, groups=groups)
        yield task.collecting(lambda steps: collecting.collect(steps=steps).steps)


@contextlib.contextmanager
def sb3(task: Task, kind: str) -> Iterator[Turn]:
    from stable_baselines3.common import vec_env

    names, nested = [leaf.name for leaf in task.layout.leaves], any(len(leaf.path) > 1 for leaf in task.layout.leaves)
    factory = functools.partial(_OneLevel, task.factory) if nested else task.factory
    options = {"start_method": FORK} if kind == "SubprocVecEnv" else {}
    with contextlib.closing(getattr(vec_env, kind)([factory] * task.num_envs, **options)) as envs:
        envs.seed(0)
        held = (envs.reset(),)

        def step(actions: Any) -> int:
            nonlocal held
            held = envs.step(actions)
            return task.num_envs

        def decide(policy: Any) -> Any:
            return policy.act([held[0][name] for name in names]) if nested else policy(held[0])

        yield task.stepping(step, decide)


class _OneLevel(gym.ObservationWrapper[Any, Any, Any]):
    """The same arrays in a Dict of one level, the deepest that SB3 takes."""

    def __init__(self, factory: bench_envs.Factory) -> None:
        super().__init__(factory())
        self._layout = Layout(self.env.observation_space)
        self._names = [leaf.name for leaf in self._layout.leaves]
        self.observation_space = gym.spaces.Dict({leaf.name: leaf.space for leaf in self._layout.leaves})

    def observation(self, observation: Any) -> dict[str, Any]:
        return dict(zip(self._names, self._layout.flatten(observation), strict=True))


@contextlib.contextmanager
def tianshou(task: Task, kind: str, **options: Any) -> Iterator[Turn]:
    from tianshou import env
    from tianshou.data import Batch

    def batched(obs: np.ndarray) -> Any:
        # Its runners give Dict observations as the envs' own dicts. This is how its collector batches them.
        return Batch(obs) if obs.dtype == object else obs

    with contextlib.closing(getattr(env, kind)(task.factories, **options)) as envs:
        ids: Any = np.arange(task.num_envs)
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

        yield task.stepping(step, lambda policy: policy(held[0]))


@contextlib.contextmanager
def tianshou_collector(task: Task, kind: str) -> Iterator[Turn]:
    from tianshou import data, env
    from tianshou.algorithm.algorithm_base import Policy

    actions = itertools.cycle(task.actions())

    class Adapted(Policy):
        def forward(self, batch: Any, state: Any = None) -> Any:
            return data.Batch(act=task.policy(batch.obs) if task.policy else next(actions)[: len(batch.obs)])

    with contextlib.closing(getattr(env, kind)(task.factories)) as envs:
        buffer = data.VectorReplayBuffer(task.buffer_steps, task.num_envs)
        collecting = data.Collector(Adapted(action_space=task.spaces[1]), envs, buffer)
        collecting.reset()
        yield task.collecting(lambda steps: collecting.collect(n_step=steps).n_collected_steps)


@contextlib.contextmanager
def torchrl(task: Task) -> Iterator[Turn]:
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv

    factory, threads = task.factory, torch.get_num_threads()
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
        yield task.stepping(step, decide, actions=[torch.as_tensor(actions) for actions in task.actions()])
    finally:
        envs.close(raise_if_closed=False)


@contextlib.contextmanager
def supersuit(task: Task, num_cpus: int) -> Iterator[Turn]:
    """It has a row for each agent, and resets in the same step."""
    from supersuit import concat_vec_envs_v1, pettingzoo_env_to_vec_env_v1

    one = pettingzoo_env_to_vec_env_v1(bench_envs.spread())
    with contextlib.closing(concat_vec_envs_v1(one, task.num_envs, num_cpus, "gymnasium")) as envs:
        yield lockstep(envs, task, fillers=False, actions=[batch.reshape(-1) for batch in task.actions()])
