"""The part of `vecenv bench --replay` on what agents ask of replay: goals, timesteps and stacks of colour frames."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vecenv.bench.measure import Timings, aligned
from vecenv.buffers import Batch, Hindsight, ReplayBuffer

ENVS, BATCH, EPISODE = 16, 256, 50
SEQUENCES, LENGTH, IMAGE = 16, 64, (64, 64, 3)
STACKS = {"(9, 84, 84)": ((3, 84, 84), 0), "(84, 84, 9)": ((84, 84, 3), -1)}

Call = Callable[[], object]
Race = Callable[[str, dict[Any, Call]], Timings]


class _Fetch(gymnasium.Env[Any, Any]):
    """FetchPickAndPlace's spaces and reward."""

    def __init__(self) -> None:
        sizes = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
        self.observation_space = spaces.Dict({key: spaces.Box(-9, 9, (n,), np.float64) for key, n in sizes.items()})
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.05).astype(np.float32)


def run(race: Race, rows: int, image_rows: int, with_sb3: bool) -> dict[str, Any]:
    """Times are in microseconds."""
    hindsight = {"vecenv": _hindsight(rows)} | ({"SB3": _her(rows)} if with_sb3 else {})
    times = {
        "hindsight": race("hindsight", {name: sample for name, (_, sample) in hindsight.items()}),
        "step + hindsight": race("step + hindsight", {name: _both(*calls) for name, calls in hindsight.items()}),
        "timesteps": race("timesteps", _timesteps(image_rows)),
    }
    return times | {
        "rows": rows,
        "image_rows": image_rows,
        "speed_ups": {key: each.speed_ups() for key, each in times.items()},
        "bytes_per_step": {name: _stack_bytes(frame, axis, image_rows) for name, (frame, axis) in STACKS.items()},
    }


def render(result: dict[str, Any]) -> list[str]:
    titles = {
        "hindsight": f"hindsight, {BATCH} of {result['rows']:,} Fetch rows",
        "step + hindsight": f"the same after each step of {ENVS} envs",
        "timesteps": f"{SEQUENCES} x {LENGTH} timesteps of 64x64x3",
    }
    table = [["us a call", "vecenv", "beside", "", "speed-up"]]
    for key, title in titles.items():
        (_, ours), *others = result[key].items()
        beside = [[name, f"{us:.0f}", result["speed_ups"][key][name]] for name, us in others] or [["-"] * 3]
        table.append([title, f"{ours:.0f}", *beside[0]])
    sizes = [[name, f"{size:,.0f}", f"{size / (3 * 84 * 84):.3f}"] for name, size in result["bytes_per_step"].items()]
    return [*aligned(table), "", *aligned([["3 stacked frames", "bytes a step", "RGB frames"], *sizes])]


def _both(add: Call, sample: Call) -> Call:
    return lambda: (add(), sample())


def _stepper(add: Callable[..., object], rows: int) -> Call:
    """Fill a buffer through `add(obs, next_obs, action, reward, done)`, and return a call that takes one more step."""
    rng, time = np.random.default_rng(0), 0
    leaves: Any = _Fetch().observation_space
    episode = [{key: rng.random((ENVS, *leaf.shape)) for key, leaf in leaves.items()} for _ in range(EPISODE + 1)]
    action, reward = rng.random((ENVS, 4), np.float32), np.full(ENVS, -1.0)

    def step() -> None:
        nonlocal time
        add(episode[time], episode[time + 1], action, reward, np.full(ENVS, time == EPISODE - 1))
        time = (time + 1) % EPISODE

    for _ in range(rows // ENVS):
        step()
    return step


def _hindsight(rows: int) -> tuple[Call, Call]:
    env, never = _Fetch(), np.zeros(ENVS, bool)
    buffer, her = ReplayBuffer(rows, env.observation_space, env.action_space, seed=0), Hindsight(env.compute_reward)
    step = _stepper(lambda obs, after, action, reward, done: buffer.add(obs, action, reward, after, never, done), rows)
    return step, lambda: buffer.sample(BATCH, hindsight=her)


def _her(rows: int) -> tuple[Call, Call]:
    """At its defaults, which also relabel four rows in five with a future goal."""
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.vec_env import DummyVecEnv

    envs: Any = DummyVecEnv([_Fetch] * ENVS)
    buffer = HerReplayBuffer(rows, envs.observation_space, envs.action_space, envs, "cpu", ENVS)
    return _stepper(functools.partial(buffer.add, infos=[{}] * ENVS), rows), lambda: buffer.sample(BATCH)


def _steps(obs: np.ndarray) -> Batch:
    """One env's, in episodes of 500."""
    count = len(obs) - 1
    never = np.zeros(count, bool)
    return Batch(obs[:-1], np.zeros(count, int), np.zeros(count), obs[1:], never, np.arange(count) % 500 == 499)


def _timesteps(rows: int) -> dict[str, Call]:
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (rows + 1, *IMAGE), np.uint8)
    buffer = ReplayBuffer(rows, spaces.Box(0, 255, IMAGE, np.uint8), spaces.Discrete(6), seed=0)
    buffer.extend(_steps(frames))
    return {
        "vecenv": lambda: buffer.sample_timesteps(SEQUENCES, LENGTH),
        "NumPy's take": lambda: frames.take(rng.integers(rows - LENGTH, size=(SEQUENCES, 1)) + np.arange(LENGTH), 0),
    }


def _stack_bytes(frame: tuple[int, ...], axis: int, rows: int) -> float:
    """Of a buffer that has gone round twice."""
    rows = min(rows, 1000)
    frames = np.random.default_rng(0).integers(0, 256, (rows + 3, *frame), np.uint8)
    stacks = np.concatenate([frames[t : t + rows + 1] for t in range(3)], axis + (axis >= 0))
    space = spaces.Box(0, 255, stacks.shape[1:], np.uint8)
    buffer = ReplayBuffer(rows, space, spaces.Discrete(6), frame_stack=3, stack_axis=axis)
    for _ in range(2):
        buffer.extend(_steps(stacks))
    return buffer.nbytes / rows
