"""Stable-Baselines3 end to end: PPO's training speed on each vector env, and the memory of Atari replay."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vecenv import arguments
from vecenv.bench import race
from vecenv.bench.contenders import FORK
from vecenv.bench.measure import Plan, aligned
from vecenv.bench.task import Contender, Task, Turn
from vecenv.machine import usable_cores
from vecenv.runner.backends import env_factory

_NUM_ENVS = 8
_ATARI = "ALE/Pong-v5"
_ROLLOUT = 128  # steps of each env between updates; an eighth of it on Atari, whose updates take long on a CPU
ENVS = ("CartPole-v1", "HalfCheetah-v5", "Humanoid-v5", _ATARI)
_PEERS = ("SubprocVecEnv", "DummyVecEnv")
_REPLAY_STEPS = 4096


def run(plan: Plan, envs: Sequence[str] | None = None) -> dict[str, Any]:
    """A turn is at least one whole rollout and its update. With `envs`, only the training on those is measured."""
    race.check_names(_contenders(_ATARI), plan.only)
    sb3 = arguments.require("stable_baselines3", "sb3", "vecenv bench --sb3")
    for module in ("mujoco", "ale_py", "cv2"):
        arguments.require(module, "envs", "vecenv bench --sb3")
    arguments.require("lz4", "compress", "vecenv bench --sb3")
    import torch

    return {
        "stable_baselines3": sb3.__version__,
        "cores": usable_cores(),
        "torch_threads": plan.conditions[0].threads or torch.get_num_threads(),
        "num_envs": _NUM_ENVS,
        "training": [_training(env, plan) for env in envs or ENVS],
        "replay": None if envs else _replay(),
    }


def render(result: dict[str, Any]) -> str:
    lines = [
        "PPO with {num_envs} envs, in steps per second of training (SB3 {stable_baselines3}, {cores} cores, "
        "{torch_threads} torch threads)".format(**result),
    ]
    table = [["env", "vecenv", *(title for peer in _PEERS for title in (peer, "ratio (90% interval)"))]]
    for one in result["training"]:
        ours, *peers = (race.row_of(one, name) for name in ("vecenv", *_PEERS))
        table.append([one["env"], f"{ours['steps_per_second']:,.0f}" if ours else "-"])
        for peer in peers:
            table[-1] += [
                f"{peer['steps_per_second']:,.0f}" if peer else "-",
                race.ratio(ours, peer) if ours and peer else "-",
            ]
    lines += aligned(table) + [f"{one['env']}:{line[1:]}" for one in result["training"] for line in race.remarks(one)]
    if not (replay := result["replay"]):
        return "\n".join(lines)
    lines += [
        "",
        "Replay of {steps:,} steps of {env}, 4 stacked frames: bytes per step, and SB3's over that".format(**replay),
    ]
    for name, size in replay["bytes_per_step"].items():
        lines.append(f"{name:<36}{size:>9,.0f}{replay['ratios'][name]:>7.1f}x")
    return "\n".join(lines)


def _factory(env: str) -> Any:
    return env_factory(env, env_kwargs={"frameskip": 1} if env == _ATARI else None)


def _make(env: str, num_envs: int, vec_env_cls: Any, **options: Any) -> Any:
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

    atari = env == _ATARI
    envs = make_vec_env(
        _factory(env),
        num_envs,
        seed=0,
        wrapper_class=AtariWrapper if atari else None,
        vec_env_cls=vec_env_cls,
        vec_env_kwargs=options,
    )
    return VecTransposeImage(VecFrameStack(envs, 4)) if atari else envs


def _training(env: str, plan: Plan) -> dict[str, Any]:
    result = race.race(env, Task.of(functools.partial(_factory, env), _NUM_ENVS), _contenders(env), plan)
    speeds = {row["name"]: row["steps_per_second"] for row in result["runners"]}
    ratios = {peer: speeds["vecenv"] / speeds[peer] for peer in _PEERS if {peer, "vecenv"} <= set(speeds)}
    return result | {"env": env, "steps_per_second": speeds, "ratios": ratios}


def _contenders(env: str) -> list[Contender]:
    rollout = _ROLLOUT // 8 if env == _ATARI else _ROLLOUT
    roles = {"vecenv": "ours"} | dict.fromkeys(_PEERS, "peer")
    return [
        Contender(name, role, functools.partial(_ppo, name, env, rollout), "stable_baselines3")
        for name, role in roles.items()
    ]


@contextlib.contextmanager
def _ppo(name: str, env: str, rollout: int, task: Task) -> Iterator[Turn]:
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env

    from vecenv.integrations.sb3 import VecEnv

    options = {"start_method": FORK} if name == "SubprocVecEnv" else {}
    kind = VecEnv if name == "vecenv" else getattr(vec_env, name)
    with contextlib.closing(_make(env, task.num_envs, kind, **options)) as envs:
        # Four epochs of four minibatches, PPO's usual shape on parallel envs.
        shape = {"n_steps": rollout, "batch_size": rollout * task.num_envs // 4, "n_epochs": 4}
        model = PPO("CnnPolicy" if env == _ATARI else "MlpPolicy", envs, **shape, seed=0, device="cpu")
        yield functools.partial(_train, model)


def _train(model: Any, seconds: float) -> float:
    """Steps per second, over whole rollouts and their updates."""
    before, started = model.num_timesteps, time.perf_counter()
    while True:
        model.learn(1, reset_num_timesteps=False)
        if (elapsed := time.perf_counter() - started) >= seconds:
            return float((model.num_timesteps - before) / elapsed)


def _replay() -> dict[str, Any]:
    """The memory that each buffer holds when full of the same transitions."""
    from stable_baselines3.common import buffers

    from vecenv.integrations import sb3

    with contextlib.closing(_make(_ATARI, _NUM_ENVS, sb3.VecEnv)) as envs:
        shared = (_REPLAY_STEPS, envs.observation_space, envs.action_space, "cpu", _NUM_ENVS)
        ours = functools.partial(sb3.ReplayBuffer, *shared, seed=0)
        contenders = {
            "SB3": buffers.ReplayBuffer(*shared),
            "SB3, optimize_memory_usage": buffers.ReplayBuffer(*shared, True, handle_timeout_termination=False),
            "vecenv": ours(),
            "vecenv, frame_stack=4": ours(frame_stack=4),
            "vecenv, frame_stack=4, compress": ours(frame_stack=4, compress=True),
        }
        obs, rng = envs.reset(), np.random.default_rng(0)
        for _ in range(_REPLAY_STEPS // _NUM_ENVS):
            action = rng.integers(envs.action_space.n, size=_NUM_ENVS)
            following, reward, done, infos = envs.step(action)
            pairs = zip(following, infos, strict=True)
            next_obs = np.stack([info.get("terminal_observation", row) for row, info in pairs])
            for buffer in contenders.values():
                buffer.add(obs, next_obs, action, reward, done, infos)
            obs = following
    sizes = {name: _nbytes(buffer) / _REPLAY_STEPS for name, buffer in contenders.items()}
    ratios = {name: sizes["SB3"] / size for name, size in sizes.items()}
    return {"env": _ATARI, "steps": _REPLAY_STEPS, "bytes_per_step": sizes, "ratios": ratios}


def _nbytes(buffer: Any) -> int:
    arrays = [value for value in vars(buffer).values() if isinstance(value, np.ndarray)]
    return int(getattr(buffer, "nbytes", sum(array.nbytes for array in arrays)))
