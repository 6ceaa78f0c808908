"""`vecenv bench --replay`: our replay buffer beside its peers'. Each is filled, and then one call is timed."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecenv import Batch, Hindsight, Prioritized, ReplayBuffer
from vecenv.cli.bench.envs import PONG, Fetch, Synthetic
from vecenv.cli.bench.task import Contender, Plan, Race, Suite, Task, Turn, installed, timing
from vecenv.system.machine import available_memory

_ROWS, _IMAGE_ROWS = 1_000_000, 10_000
_BATCH, _IMAGE_BATCH, _ENVS = 256, 32, 16
_SEQUENCES, _LENGTH = 16, 64  # of timesteps too
_EPISODE = 50  # Fetch's steps
_NEEDS = {"SB3": "stable_baselines3", "Tianshou": "tianshou", "cpprb": "cpprb", "vecenv, compressed": "lz4"}


class _Filled(NamedTuple):
    sample: Callable[[], object]  # with priorities: sample, then update
    append: Any = None
    bytes_per_step: float = 0.0


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    vectors = Task(partial(Synthetic, spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,))), _ENVS)
    goals, goal_rows = Task(Fetch, _ENVS), max(_ROWS // 10, 100 * _ENVS)
    peers: dict[str, Any] = {"vecenv": _ours, "SB3": _sb3, "Tianshou": _tianshou, "cpprb": _cpprb}
    sizes = [rows for rows in (_ROWS // 10, _ROWS, _ROWS * 10) if 1000 * rows < available_memory()]
    by_size = {f"vecenv, {rows:,} rows": partial(_ours, capacity=rows) for rows in sizes}
    races = {}
    for which, fills, rows in [(f"{_ROWS:,} rows", peers, _ROWS), ("by size", by_size, _ROWS // 10)]:
        steps = partial(_vector_steps, rows)
        ranked = {name: partial(fill, prioritized=True) for name, fill in fills.items() if name != "SB3"}
        appending = {name: fill for name, fill in fills.items() if name not in ("Tianshou", "cpprb")}
        races[f"uniform sample, {which}"] = _race(vectors, fills, steps)
        races[f"prioritized sample + update, {which}"] = _race(vectors, ranked, steps)
        races[f"append, {which}"] = _race(vectors, appending, steps, "append")

    real = installed("ale_py") and installed("cv2")
    frames = np.stack(list(itertools.islice(_pong(), _IMAGE_ROWS + 4))) if real else _noise(_IMAGE_ROWS + 4, 84, 84)
    stacked = partial(_ours, frame_stack=4)
    stacking = peers | {"vecenv": stacked, "vecenv, compressed": partial(stacked, compress=True)}
    title = "stacks of Pong" if real else "stacks of noise"
    races[title] = _race(_images(4, 84, 84), stacking, partial(_stacked_steps, frames))
    for shape, axis in [((9, 84, 84), 0), ((84, 84, 9), -1)]:
        fill = partial(_ours, frame_stack=3, stack_axis=axis, laps=2)
        races[f"3 RGB frames as {shape}"] = _race(_images(*shape), {"vecenv": fill}, partial(_rgb_steps, axis))

    relabelling = {"vecenv": _hindsight, "SB3": _her}
    races["hindsight"] = _race(goals, relabelling, lambda: goal_rows)
    races["step + hindsight"] = _race(goals, relabelling, lambda: goal_rows, "append")
    timesteps = {"vecenv": _timesteps, "NumPy's take": _take}
    races["timesteps"] = _race(_images(64, 64, 3), timesteps, partial(_noise, _IMAGE_ROWS + 1, 64, 64, 3))
    races |= _for_learners(partial(_stacked_steps, frames))

    kernels = "numba" if installed("numba") else "NumPy"
    note = f"Priorities use the {kernels} sum tree."
    if len(sizes) < 3:
        note += f" {_ROWS * 10:,} rows were skipped, for lack of memory."
    return Suite(races, lambda results: ({"kernels": kernels}, note))


def _for_learners(stacks: Callable[[], Batch]) -> dict[str, Race]:
    fields = ["obs", "action", "reward", "discount", "mask"]
    task = _images(4, 84, 84)
    draws = timeit.repeat(partial(_stacks(task, stacks()).sample, 2 * _BATCH), number=1, repeat=50)
    learner = partial(_learner, seconds=float(np.median(draws)))  # timed once, so that both have the same learner
    reads: dict[str, dict[str, Any]] = {
        f"rewards of {10 * _IMAGE_ROWS:,} stacks": {"vecenv": _rewards},
        "sequences of stacks": {"vecenv, no next_obs": partial(_sequences, fields=fields), "all fields": _sequences},
        "a learner that sleeps": {"vecenv batches": partial(learner, ahead=True), "plain draws": learner},
    }
    return {title: _race(task, fills, stacks) for title, fills in reads.items()}


def _images(*shape: int) -> Task:
    return Task(partial(Synthetic, spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(6)), 1)


def _race(task: Task, fills: dict[str, Any], data: Callable[[], Any], operation: str = "sample") -> Race:
    """Each of `fills` is called with the task and with what `data` gives, in its own process."""
    contenders = []
    for name, fill in fills.items():
        start = partial(_calling, fill, data, operation)
        role: Any = "ours" if name.startswith("vecenv") else "peer" if name in _NEEDS else "baseline"
        contenders.append(Contender(name, role, start, _NEEDS.get(name)))
    return Race(task, contenders)


@contextlib.contextmanager
def _calling(fill: Callable[..., _Filled], data: Callable[[], Any], operation: str, task: Task) -> Iterator[Turn]:
    buffer = fill(task, data())
    size = {"bytes_per_step": buffer.bytes_per_step} if buffer.bytes_per_step and operation == "sample" else {}
    yield timing(getattr(buffer, operation), 10, **size)


# The data: one env's steps


def _steps(obs: np.ndarray, action: np.ndarray | None = None, episode: int = 1000) -> Batch:
    rng, rows = np.random.default_rng(0), len(obs) - 1
    action = rng.integers(6, size=rows) if action is None else action
    ends = np.arange(rows) % episode == episode - 1
    return Batch(obs[:-1], action, rng.random(rows), obs[1:], np.zeros(rows, bool), ends)


def _vector_steps(rows: int) -> Batch:
    rng, rows = np.random.default_rng(0), rows // _ENVS * _ENVS
    return _steps(rng.random((rows + 1, 17), np.float32), rng.random((rows, 6), np.float32))


def _stacked_steps(frames: np.ndarray) -> Batch:
    return _steps(np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1))


def _rgb_steps(axis: int, rows: int = 1000) -> Batch:
    frames = _noise(rows + 3, 3, 84, 84) if axis == 0 else _noise(rows + 3, 84, 84, 3)
    return _steps(np.concatenate([frames[t : t + rows + 1] for t in range(3)], 1 if axis == 0 else -1), episode=500)


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def _pong() -> Iterator[np.ndarray]:
    with gym.wrappers.AtariPreprocessing(PONG(frameskip=1)) as env:
        env.action_space.seed(0)
        yield env.reset(seed=0)[0]
        while True:
            frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
            yield env.reset()[0] if terminated or truncated else frame


def _one_step(data: Batch) -> list[np.ndarray]:
    return [each[:_ENVS].copy() for each in (data.obs, data.action, data.reward, data.next_obs, data.terminated)]


def _priorities() -> Iterator[np.ndarray]:
    return itertools.cycle(np.random.default_rng(0).random((64, _BATCH)) + 0.01)


def _batch_size(data: Batch) -> int:
    return _BATCH if data.obs.ndim == 2 else _IMAGE_BATCH


def held_bytes(value: Any) -> int:
    """Of the arrays that a peer's buffer holds."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    return sum(map(held_bytes, value.values())) if hasattr(value, "values") else 0


# The buffers


def _ours(
    task: Task, data: Batch, prioritized: bool = False, capacity: int = 0, laps: int = 1, **options: Any
) -> _Filled:
    batch, priorities, capacity = _batch_size(data), _priorities(), capacity or len(data)
    buffer = ReplayBuffer(capacity, *task.spaces, sampler=Prioritized() if prioritized else None, seed=0, **options)
    for _ in range(0, laps * capacity, len(data)):
        buffer.extend(data)
    if prioritized:
        return _Filled(lambda: buffer.update_priorities(buffer.sample(batch).id, next(priorities)))
    size, writer = buffer.nbytes / capacity, buffer.writer()
    obs, action, reward, next_obs, done = _one_step(data)
    writer.start(obs)
    return _Filled(lambda: buffer.sample(batch), lambda: writer.append(action, reward, next_obs, done, done), size)


def _sb3(task: Task, data: Batch) -> _Filled:
    """At its defaults: its option to store `next_obs` once cannot handle truncation."""
    from stable_baselines3.common import buffers

    buffer = buffers.ReplayBuffer(len(data), *task.spaces, device="cpu", n_envs=task.num_envs)
    infos: list[dict[str, Any]] = [{} for _ in range(task.num_envs)]
    columns = (data.obs, data.next_obs, data.action, data.reward, data.terminated)
    for low in range(0, len(data), task.num_envs):
        buffer.add(*(column[low : low + task.num_envs] for column in columns), infos)
    obs, action, reward, next_obs, done = _one_step(data)
    append = partial(buffer.add, obs, next_obs, action, reward, done, infos)
    return _Filled(partial(buffer.sample, _batch_size(data)), append, held_bytes(vars(buffer)) / len(data))


def _tianshou(task: Task, data: Batch, prioritized: bool = False) -> _Filled:
    """Stacks use the options of its Atari examples, which store one frame a step."""
    from tianshou import data as peer

    rows, batch, priorities, stacked = len(data), _batch_size(data), _priorities(), data.obs.ndim > 2
    options = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True} if stacked else {}
    buffer = peer.PrioritizedReplayBuffer(rows, 0.6, 0.4) if prioritized else peer.ReplayBuffer(rows, **options)
    columns = {"obs": data.obs[:, -1] if stacked else data.obs, "act": data.action, "rew": data.reward}
    columns |= {"terminated": data.terminated, "truncated": data.truncated, "done": data.terminated | data.truncated}
    # Its `add` takes one step at a time, which would take minutes.
    source = peer.ReplayBuffer(rows)
    source.set_batch(peer.Batch(columns if stacked else columns | {"obs_next": data.next_obs}))
    source._size, source.last_index[0] = rows, rows - 1  # noqa: SLF001
    buffer.update(source)
    if prioritized:
        return _Filled(lambda: buffer.update_weight(buffer.sample(batch)[1], next(priorities)))
    return _Filled(lambda: buffer.sample(batch), None, held_bytes(buffer._meta) / rows)  # noqa: SLF001


def _cpprb(task: Task, data: Batch, prioritized: bool = False) -> _Filled:
    """Stacks use its options to store one frame a step, which need the stack on the last axis."""
    import cpprb

    actions, batch, priorities = task.spaces[1], _batch_size(data), _priorities()
    obs, next_obs, options = data.obs, data.next_obs, {}
    if obs.ndim > 2:
        obs, next_obs = np.moveaxis(obs, 1, -1), np.moveaxis(next_obs, 1, -1)
        options = {"next_of": "obs", "stack_compress": "obs"}
    frames = {"shape": obs.shape[1:], "dtype": obs.dtype}
    fields = {"obs": frames, "act": {"shape": actions.shape or 1, "dtype": actions.dtype}, "rew": {}, "done": {}}
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    tracemalloc.start()  # its arrays are private, but are NumPy's, which reports them here
    buffer = kind(len(data), fields if options else fields | {"next_obs": frames}, **options)
    size = tracemalloc.get_traced_memory()[0] / len(data)
    tracemalloc.stop()
    columns = {"obs": obs, "next_obs": next_obs, "act": data.action, "rew": data.reward, "done": data.terminated}
    for low in range(0, len(data), 1000):
        buffer.add(**{name: column[low : low + 1000] for name, column in columns.items()})
        buffer.on_episode_end()
    if prioritized:
        return _Filled(lambda: buffer.update_priorities(buffer.sample(batch, 0.4)["indexes"], next(priorities)))
    return _Filled(lambda: buffer.sample(batch), None, size)


def _hindsight(task: Task, rows: int) -> _Filled:
    buffer, her = ReplayBuffer(rows, *task.spaces, seed=0), Hindsight(Fetch().compute_reward)
    never = np.zeros(_ENVS, bool)

    def add(obs: Any, next_obs: Any, action: Any, reward: Any, done: Any) -> None:
        buffer.add(obs, action, reward, next_obs, never, done)

    return _with_goals(task, rows, add, lambda: buffer.sample(_BATCH, hindsight=her))


def _her(task: Task, rows: int) -> _Filled:
    """At its defaults, which also relabel four rows in five with a future goal."""
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    buffer = HerReplayBuffer(rows, *task.spaces, DummyVecEnv(task.factories), "cpu", _ENVS)
    return _with_goals(task, rows, partial(buffer.add, infos=[{}] * _ENVS), lambda: buffer.sample(_BATCH))


def _with_goals(task: Task, rows: int, add: Callable[..., object], sample: Callable[[], object]) -> _Filled:
    """Filled through `add`. Its `append` also samples, since a new step changes which goals there are."""
    rng, times = np.random.default_rng(0), itertools.cycle(range(_EPISODE))
    leaves = task.spaces[0].items()
    episode = [{key: rng.random((_ENVS, *leaf.shape)) for key, leaf in leaves} for _ in range(_EPISODE + 1)]
    action, reward = rng.random((_ENVS, 4), np.float32), np.full(_ENVS, -1.0)

    def step() -> None:
        t = next(times)
        add(episode[t], episode[t + 1], action, reward, np.full(_ENVS, t == _EPISODE - 1))

    def step_and_sample() -> None:
        step()
        sample()

    for _ in range(rows // _ENVS):
        step()
    return _Filled(sample, step_and_sample)


def _timesteps(task: Task, frames: np.ndarray) -> _Filled:
    buffer = ReplayBuffer(len(frames) - 1, *task.spaces, seed=0)
    buffer.extend(_steps(frames, episode=500))
    return _Filled(lambda: buffer.sample_timesteps(_SEQUENCES, _LENGTH))


def _take(task: Task, frames: np.ndarray) -> _Filled:
    rng, last = np.random.default_rng(0), len(frames) - _LENGTH
    return _Filled(lambda: frames.take(rng.integers(last, size=(_SEQUENCES, 1)) + np.arange(_LENGTH), 0))


def _stacks(task: Task, data: Batch, copies: int = 1) -> ReplayBuffer:
    buffer = ReplayBuffer(copies * len(data), *task.spaces, frame_stack=4, seed=0)
    for _ in range(copies):
        buffer.extend(data)
    return buffer


def _rewards(task: Task, data: Batch) -> _Filled:
    """Its bytes are the most that the read holds at once. A reward has four."""
    buffer = _stacks(task, data, 10)
    read = partial(buffer.get, buffer.ids(), fields=["reward"])
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return _Filled(read, None, peak / len(buffer))


def _sequences(task: Task, data: Batch, **options: Any) -> _Filled:
    return _Filled(partial(_stacks(task, data).sample_sequences, _SEQUENCES, _LENGTH, **options))


def _learner(task: Task, data: Batch, seconds: float, ahead: bool = False) -> _Filled:
    """It sleeps for as long as a draw takes, as if a GPU were at work."""
    buffer = _stacks(task, data)
    fetch = partial(next, buffer.batches(2 * _BATCH)) if ahead else partial(buffer.sample, 2 * _BATCH)

    def update() -> None:
        fetch()
        time.sleep(seconds)

    return _Filled(update)
