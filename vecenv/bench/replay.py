"""`vecenv bench --replay`: our replay buffer beside its peers', taking turns in one run."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer
from vecenv.bench import agents
from vecenv.bench.measure import Plan, Timings, aligned, in_turns, led_in, progress
from vecenv.buffers import Batch, Prioritized, ReplayBuffer
from vecenv.machine import available_memory

BATCH, ATARI_BATCH, ENVS = 256, 32, 16
VECTOR, ACTION = spaces.Box(-np.inf, np.inf, (17,), np.float32), spaces.Box(-1, 1, (6,), np.float32)
STACK, JOYSTICK = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6)
PEERS = {"SB3": "stable_baselines3", "Tianshou": "tianshou", "cpprb": "cpprb"}

Call = Callable[[], object]


@dataclass
class Contender:
    """A full buffer, and what can be timed on it."""

    sample: Call  # with priorities: sample, then update
    nbytes: int = 0
    add: Call | None = None


def run(plan: Plan, *, rows: int = 1_000_000, atari_rows: int = 10_000) -> dict[str, Any]:
    """Time each operation of each contender in turns. Times are medians, in microseconds."""
    rows, atari_rows = integer("rows", rows, 100 * ENVS), integer("atari_rows", atari_rows, 100)
    peers = [name for name, module in PEERS.items() if importlib.util.find_spec(module)]
    skipped = [f"{name} (not installed)" for name in PEERS if name not in peers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the peers', and the buffers' own on their size
        result = {
            "rows": rows,
            "kernels": "numba" if importlib.util.find_spec("numba") else "NumPy",
            "operations": _operations(rows, peers, plan),
            "atari": _atari(atari_rows, peers, plan, skipped),
            "scaling": _scaling(rows, plan, skipped),
            "agents": agents.run(
                functools.partial(_race, plan=plan), max(rows // 10, 100 * ENVS), atari_rows, "SB3" in peers
            ),
        }
    return result | {"skipped": skipped}


def render(result: dict[str, Any]) -> str:
    lines = [f"{result['rows']:,} rows of 17 floats, batches of {BATCH}, {result['kernels']} sum tree; us a call"]
    names = ["vecenv", *PEERS]
    table = [["operation", *names, "speed-up on the best peer"]]
    for name, row in result["operations"].items():
        ratio = "-" if row["ratio"] is None else f"{row['speed_up']} {row['best_peer']}"
        table.append([name, *(f"{row['us'][each]:.1f}" if each in row["us"] else "-" for each in names), ratio])
    lines += [*aligned(table), ""]
    atari = result["atari"]
    lines.append(f"{atari['rows']:,} steps of 4x84x84 stacks ({atari['frames']}), batches of {ATARI_BATCH}")
    table = [["buffer", "us a sample", "bytes a step", "our speed-up"]]
    for name, us in atari["us"].items():
        table.append([name, f"{us:.0f}", f"{atari['bytes_per_step'][name]:,.0f}", atari["speed_ups"].get(name, "")])
    lines += [*aligned(table), "", "vecenv by size; us a call"]
    table = [["rows", *result["operations"]]]
    table += [[f"{each['rows']:,}", *(f"{us:.1f}" for us in each["us"].values())] for each in result["scaling"]]
    lines += [*aligned(table), "", *agents.render(result["agents"])]
    if result["skipped"]:
        lines += ["", f"skipped: {', '.join(result['skipped'])}"]
    return "\n".join(lines)


def _race(title: str, calls: dict[Any, Call], plan: Plan) -> Timings:
    turns = {name: functools.partial(led_in, functools.partial(_microseconds, call)) for name, call in calls.items()}
    return Timings(in_turns(title, turns, plan.seconds, plan.rounds))


def _filled(names: Sequence[Any], fill: Callable[[Any], Contender]) -> dict[Any, Contender]:
    buffers = {}
    with progress("filling buffers", len(names)) as bar:
        for name in names:
            buffers[name] = fill(name)
            bar.update()
    return buffers


def _microseconds(call: Call, seconds: float) -> float:
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        for _ in range(10):
            call()
        count += 10
    return 1e6 * elapsed / count


def _races(uniform: dict[Any, Contender], prioritized: dict[Any, Contender], plan: Plan) -> dict[str, Timings]:
    calls = {
        "uniform sample": {name: each.sample for name, each in uniform.items()},
        "prioritized sample + update": {name: each.sample for name, each in prioritized.items()},
        f"append, {ENVS} envs": {name: each.add for name, each in uniform.items() if each.add},
    }
    return {name: _race(name, each, plan) for name, each in calls.items()}


def _operations(rows: int, peers: list[str], plan: Plan) -> dict[str, Any]:
    data = _vector_steps(rows)
    uniform = _filled(["vecenv", *peers], lambda name: _BUILDERS[name](data, False))
    prioritized = _filled([name for name in uniform if name != "SB3"], lambda name: _BUILDERS[name](data, True))
    operations = {}
    for name, times in _races(uniform, prioritized, plan).items():
        best = min((each for each in times if each != "vecenv"), key=times.__getitem__, default=None)
        operations[name] = {"us": times, "best_peer": best, "ratio": best and times[best] / times["vecenv"]}
        operations[name]["speed_up"] = times.speed_ups().get(best)
    return operations


def _scaling(rows: int, plan: Plan, skipped: list[str]) -> list[dict[str, Any]]:
    sizes = [size for size in (rows // 10, rows, rows * 10) if 1000 * size < available_memory()]
    if len(sizes) < 3:
        skipped.append(f"{rows * 10:,} rows (not enough memory)")
    data = _vector_steps(rows // 10)
    uniform, prioritized = (_filled(sizes, functools.partial(_vecenv, data, kind)) for kind in (False, True))
    races = _races(uniform, prioritized, plan)
    return [{"rows": size, "us": {name: times[size] for name, times in races.items()}} for size in sizes]


def _atari(rows: int, peers: list[str], plan: Plan, skipped: list[str]) -> dict[str, Any]:
    real = all(map(importlib.util.find_spec, ("ale_py", "cv2")))
    data = _atari_steps(rows, real)
    contenders = {"vecenv": _vecenv(data, False)}
    if importlib.util.find_spec("lz4"):
        contenders["vecenv, compressed"] = _vecenv(data, False, compress=True)
    else:
        skipped.append("compression (lz4 is not installed)")
    contenders |= _filled(peers, lambda name: _BUILDERS[name](data, False))
    times = _race("Atari sample", {name: each.sample for name, each in contenders.items()}, plan)
    return {
        "rows": rows,
        "frames": "Pong, at random" if real else "noise, as ale-py or OpenCV is not installed",
        "us": times,
        "speed_ups": times.speed_ups(),
        "bytes_per_step": {name: each.nbytes / rows for name, each in contenders.items()},
    }


def _vector_steps(rows: int) -> Batch:
    """One env's steps, in episodes of 1000."""
    rng, rows = np.random.default_rng(0), rows // ENVS * ENVS
    obs, action = rng.random((rows + 1, 17), np.float32), rng.random((rows, 6), np.float32)
    return Batch(obs[:-1], action, rng.random(rows), obs[1:], np.zeros(rows, bool), np.arange(rows) % 1000 == 999)


def _atari_steps(rows: int, real: bool) -> Batch:
    rng = np.random.default_rng(0)
    frames = np.stack(list(itertools.islice(_pong(), rows + 4))) if real else rng.integers(0, 256, (rows + 4, 84, 84))
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames.astype(np.uint8), 4, axis=0), -1, 1)
    ends = np.arange(rows) % 1000 == 999
    return Batch(stacks[:-1], rng.integers(6, size=rows), rng.random(rows), stacks[1:], ends, np.zeros(rows, bool))


def _pong() -> Iterator[np.ndarray]:
    gymnasium.register_envs(importlib.import_module("ale_py"))
    with gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1)) as env:
        env.action_space.seed(0)
        yield env.reset(seed=0)[0]
        while True:
            frame, _, terminated, truncated, _ = env.step(env.action_space.sample())
            yield env.reset()[0] if terminated or truncated else frame


def _setting(data: Batch) -> tuple[Any, Any, int]:
    """The spaces and the batch size that go with the data."""
    return (VECTOR, ACTION, BATCH) if data.obs.ndim == 2 else (STACK, JOYSTICK, ATARI_BATCH)


def _one_step(data: Batch) -> list[np.ndarray]:
    return [each[:ENVS].copy() for each in (data.obs, data.action, data.reward, data.next_obs, data.terminated)]


def _priorities() -> Iterator[np.ndarray]:
    return itertools.cycle(np.random.default_rng(0).random((64, BATCH)) + 0.01)


def _held_bytes(value: Any) -> int:
    """Of the arrays that a peer's buffer holds."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    return sum(map(_held_bytes, value.values())) if hasattr(value, "values") else 0


def _vecenv(data: Batch, prioritized: bool, rows: int | None = None, compress: bool = False) -> Contender:
    observations, actions, batch = _setting(data)
    options: dict[str, Any] = {"frame_stack": 4, "compress": compress} if observations is STACK else {}
    sampler, priorities = Prioritized() if prioritized else None, _priorities()
    buffer = ReplayBuffer(rows or len(data), observations, actions, sampler=sampler, seed=0, **options)
    while len(buffer) < buffer.capacity:
        buffer.extend(data)
    if prioritized:
        return Contender(lambda: buffer.update_priorities(buffer.sample(batch).id, next(priorities)))
    nbytes, writer = buffer.nbytes, buffer.writer()
    obs, action, reward, next_obs, done = _one_step(data)
    writer.start(obs)
    return Contender(lambda: buffer.sample(batch), nbytes, lambda: writer.append(action, reward, next_obs, done, done))


def _sb3(data: Batch, prioritized: bool) -> Contender:
    """At its defaults: its option to store `next_obs` once cannot handle truncation."""
    from stable_baselines3.common.buffers import ReplayBuffer as Peer

    observations, actions, batch = _setting(data)
    envs = ENVS if observations is VECTOR else 1
    buffer = Peer(len(data), observations, actions, device="cpu", n_envs=envs)
    infos: list[dict[str, Any]] = [{} for _ in range(envs)]
    for low in range(0, len(data), envs):
        part = slice(low, low + envs)
        buffer.add(
            data.obs[part], data.next_obs[part], data.action[part], data.reward[part], data.terminated[part], infos
        )
    obs, action, reward, next_obs, done = _one_step(data)
    return Contender(
        lambda: buffer.sample(batch),
        _held_bytes(vars(buffer)),
        lambda: buffer.add(obs, next_obs, action, reward, done, infos),
    )


def _tianshou(data: Batch, prioritized: bool) -> Contender:
    """Stacks use the options of its Atari examples, which store one frame a step."""
    from tianshou import data as peer

    observations, _, batch = _setting(data)
    stacked = observations is STACK
    options = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True} if stacked else {}
    buffer = (
        peer.PrioritizedReplayBuffer(len(data), 0.6, 0.4) if prioritized else peer.ReplayBuffer(len(data), **options)
    )
    columns = {"obs": data.obs[:, -1] if stacked else data.obs, "act": data.action, "rew": data.reward}
    columns |= {"terminated": data.terminated, "truncated": data.truncated, "done": data.terminated | data.truncated}
    # Its `add` takes one step at a time, which would take minutes.
    source = peer.ReplayBuffer(len(data))
    source.set_batch(peer.Batch(columns if stacked else columns | {"obs_next": data.next_obs}))
    source._size, source.last_index[0] = len(data), len(data) - 1  # noqa: SLF001
    buffer.update(source)
    priorities = _priorities()
    if prioritized:
        return Contender(lambda: buffer.update_weight(buffer.sample(batch)[1], next(priorities)))
    return Contender(lambda: buffer.sample(batch), _held_bytes(buffer._meta))  # noqa: SLF001


def _cpprb(data: Batch, prioritized: bool) -> Contender:
    """Stacks use its options to store one frame a step, which need the stack on the last axis."""
    import cpprb

    observations, actions, batch = _setting(data)
    obs, next_obs, options = data.obs, data.next_obs, {}
    if observations is STACK:
        obs, next_obs = np.moveaxis(obs, 1, -1), np.moveaxis(next_obs, 1, -1)
        options = {"next_of": "obs", "stack_compress": "obs"}
    frames = {"shape": obs.shape[1:], "dtype": obs.dtype}
    fields = {"obs": frames, "act": {"shape": actions.shape or 1, "dtype": actions.dtype}, "rew": {}, "done": {}}
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    tracemalloc.start()  # its arrays are private, but are NumPy's, which reports them here
    buffer = kind(len(data), fields if options else fields | {"next_obs": frames}, **options)
    nbytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for low in range(0, len(data), 1000):
        part = slice(low, low + 1000)
        buffer.add(
            obs=obs[part],
            next_obs=next_obs[part],
            act=data.action[part],
            rew=data.reward[part],
            done=data.terminated[part],
        )
        buffer.on_episode_end()
    priorities = _priorities()
    if prioritized:
        return Contender(lambda: buffer.update_priorities(buffer.sample(batch, 0.4)["indexes"], next(priorities)))
    return Contender(lambda: buffer.sample(batch), nbytes)


_BUILDERS: dict[str, Callable[[Batch, bool], Contender]] = {
    "vecenv": _vecenv,
    "SB3": _sb3,
    "Tianshou": _tianshou,
    "cpprb": _cpprb,
}
