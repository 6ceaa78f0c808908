"""Stable-Baselines3 end to end: PPO's training speed on each vector env, and the memory of Atari replay."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import time
from typing import Any

import numpy as np

from vecenv import arguments
from vecenv.bench.measure import take_turns
from vecenv.machine import usable_cores
from vecenv.runner.backends import env_factory

_NUM_ENVS = 8
_ATARI = "ALE/Pong-v5"
_ROLLOUT = 128  # steps of each env between updates; an eighth of it on Atari, whose updates take long on a CPU
_WORKLOADS = ("CartPole-v1", "HalfCheetah-v5", "Humanoid-v5", _ATARI)
_PEERS = ("SubprocVecEnv", "DummyVecEnv")
_REPLAY_STEPS = 4096


def run(seconds: float, rounds: int) -> dict[str, Any]:
    """Each contender trains for at least `seconds` and one whole update, in turn, `rounds` times."""
    seconds, rounds = arguments.number("seconds", seconds), arguments.integer("rounds", rounds)
    sb3 = arguments.require("stable_baselines3", "sb3", "vecenv bench --sb3")
    for module in ("mujoco", "ale_py", "cv2"):
        arguments.require(module, "envs", "vecenv bench --sb3")
    arguments.require("lz4", "compress", "vecenv bench --sb3")
    import torch

    return {
        "stable_baselines3": sb3.__version__,
        "cores": usable_cores(),
        "torch_threads": torch.get_num_threads(),
        "num_envs": _NUM_ENVS,
        "training": [_training(env, seconds, rounds) for env in _WORKLOADS],
        "replay": _replay(),
    }


def render(result: dict[str, Any]) -> str:
    lines = [
        "PPO with {num_envs} envs, in steps per second of training (SB3 {stable_baselines3}, {cores} cores, "
        "{torch_threads} torch threads)".format(**result),
        f"{'env':<16}{'vecenv':>9}" + "".join(f"{peer:>15}{'ratio':>7}" for peer in _PEERS),
    ]
    for row in result["training"]:
        speeds = row["steps_per_second"]
        peers = "".join(f"{speeds[peer]:>15,.0f}{row['ratios'][peer]:>6.2f}x" for peer in _PEERS)
        lines.append(f"{row['env']:<16}{speeds['vecenv']:>9,.0f}{peers}")
    replay = result["replay"]
    lines += [
        "",
        "Replay of {steps:,} steps of {env}, 4 stacked frames: bytes per step, and SB3's over that".format(**replay),
    ]
    for name, size in replay["bytes_per_step"].items():
        lines.append(f"{name:<36}{size:>9,.0f}{replay['ratios'][name]:>7.1f}x")
    return "\n".join(lines)


def _make(env: str, vec_env_cls: Any, **options: Any) -> Any:
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

    atari = env == _ATARI
    factory = env_factory(env, env_kwargs={"frameskip": 1} if atari else None)
    envs = make_vec_env(
        factory,
        _NUM_ENVS,
        seed=0,
        wrapper_class=AtariWrapper if atari else None,
        vec_env_cls=vec_env_cls,
        vec_env_kwargs=options,
    )
    return VecTransposeImage(VecFrameStack(envs, 4)) if atari else envs


def _training(env: str, seconds: float, rounds: int) -> dict[str, Any]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    from vecenv.integrations.sb3 import VecEnv

    # Start-up is not timed. Forked, SB3's eight workers need not each import torch.
    fork = {"start_method": "fork"} if "fork" in multiprocessing.get_all_start_methods() else {}
    contenders = {"SubprocVecEnv": (SubprocVecEnv, fork), "DummyVecEnv": (DummyVecEnv, {}), "vecenv": (VecEnv, {})}
    policy, rollout = ("CnnPolicy", _ROLLOUT // 8) if env == _ATARI else ("MlpPolicy", _ROLLOUT)
    with contextlib.ExitStack() as stack:
        models = {}
        for name, (kind, options) in contenders.items():
            envs = stack.enter_context(contextlib.closing(_make(env, kind, **options)))
            # Four epochs of four minibatches, PPO's usual shape on parallel envs.
            shape = {"n_steps": rollout, "batch_size": rollout * _NUM_ENVS // 4, "n_epochs": 4}
            models[name] = PPO(policy, envs, **shape, seed=0, device="cpu")
        speeds = take_turns({name: functools.partial(_train, model) for name, model in models.items()}, seconds, rounds)
    ratios = {peer: speeds["vecenv"] / speeds[peer] for peer in _PEERS}
    return {"env": env, "steps_per_second": speeds, "ratios": ratios}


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

    with contextlib.closing(_make(_ATARI, sb3.VecEnv)) as envs:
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
