"""`vecenv bench --sb3`: PPO's training speed on each vector env, and the memory of Atari replay."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from vecenv.cli.bench.envs import CARTPOLE, CHEETAH, HUMANOID, PONG
from vecenv.cli.bench.hosts import FORK
from vecenv.cli.bench.replay import held_bytes
from vecenv.cli.bench.task import Contender, Plan, Race, Suite, Task, Turn, repeating
from vecenv.evaluation.report import aligned

_ATARI = "ALE/Pong-v5"
TASKS = {
    "CartPole-v1": Task(CARTPOLE, 8),
    "HalfCheetah-v5": Task(CHEETAH, 8),
    "Humanoid-v5": Task(HUMANOID, 8),
    _ATARI: Task(partial(PONG, frameskip=1), 8),
}
_ROLLOUT = 128  # steps of each env between updates; an eighth of it on Atari, whose updates take long on a CPU
_REPLAY_STEPS = 4096


def suite(args: argparse.Namespace, plan: Plan) -> Suite:
    """Where envs are named, only the training on those is measured."""
    races = {}
    for env in args.sb3 or TASKS:
        start = partial(_ppo, atari=env == _ATARI)
        contenders = [
            Contender("vecenv", "ours", partial(start, kind="vecenv"), "stable_baselines3"),
            Contender("SubprocVecEnv", "peer", partial(start, kind="SubprocVecEnv"), "stable_baselines3"),
            Contender("DummyVecEnv", "peer", partial(start, kind="DummyVecEnv"), "stable_baselines3"),
        ]
        races[env] = Race(TASKS[env], contenders)
    return Suite(races) if args.sb3 else Suite(races, lambda results: _replay(TASKS[_ATARI]))


def _make(task: Task, kind: str, atari: bool) -> Any:
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.env_util import make_vec_env

    from vecenv.integrations.sb3 import VecEnv

    envs = make_vec_env(
        task.factory,
        task.num_envs,
        seed=0,
        wrapper_class=AtariWrapper if atari else None,
        vec_env_cls=VecEnv if kind == "vecenv" else getattr(vec_env, kind),
        vec_env_kwargs={"start_method": FORK} if kind == "SubprocVecEnv" else {},
    )
    return vec_env.VecTransposeImage(vec_env.VecFrameStack(envs, 4)) if atari else envs


@contextlib.contextmanager
def _ppo(task: Task, kind: str, atari: bool) -> Iterator[Turn]:
    """A turn is at least one whole rollout and its update."""
    from stable_baselines3 import PPO

    rollout = _ROLLOUT // 8 if atari else _ROLLOUT
    with contextlib.closing(_make(task, kind, atari)) as envs:
        # Four epochs of four minibatches, PPO's usual shape on parallel envs.
        shape = {"n_steps": rollout, "batch_size": rollout * task.num_envs // 4, "n_epochs": 4}
        model = PPO("CnnPolicy" if atari else "MlpPolicy", envs, **shape, seed=0, device="cpu")

        def train() -> int:
            before = model.num_timesteps
            return model.learn(1, reset_num_timesteps=False).num_timesteps - before

        yield repeating(train, least=1)


def _replay(task: Task) -> tuple[dict[str, Any], str]:
    """The memory that each buffer holds when full of the same transitions."""
    from stable_baselines3.common.buffers import ReplayBuffer

    from vecenv.integrations import sb3

    with contextlib.closing(_make(task, "DummyVecEnv", atari=True)) as envs:
        shared = (_REPLAY_STEPS, envs.observation_space, envs.action_space, "cpu", task.num_envs)
        buffers = {
            "SB3": ReplayBuffer(*shared),
            "SB3, optimize_memory_usage": ReplayBuffer(*shared, True, handle_timeout_termination=False),
            "vecenv": sb3.ReplayBuffer(*shared),
            "vecenv, frame_stack=4": sb3.ReplayBuffer(*shared, frame_stack=4),
            "vecenv, frame_stack=4, compress": sb3.ReplayBuffer(*shared, frame_stack=4, compress=True),
        }
        obs, rng = envs.reset(), np.random.default_rng(0)
        for _ in range(_REPLAY_STEPS // task.num_envs):
            action = rng.integers(envs.action_space.n, size=task.num_envs)
            following, reward, done, infos = envs.step(action)
            pairs = zip(following, infos, strict=True)
            next_obs = np.stack([info.get("terminal_observation", row) for row, info in pairs])
            for buffer in buffers.values():
                buffer.add(obs, next_obs, action, reward, done, infos)
            obs = following
    totals = {name: one.nbytes if name.startswith("vecenv") else held_bytes(vars(one)) for name, one in buffers.items()}
    sizes = {name: total / _REPLAY_STEPS for name, total in totals.items()}
    table = [[f"replay of {_ATARI}, 4 stacked frames", "bytes a step", "SB3's over that"]]
    table += [[f"  {name}", f"{size:,.0f}", f"{sizes['SB3'] / size:.1f}"] for name, size in sizes.items()]
    return {"replay": {"env": _ATARI, "steps": _REPLAY_STEPS, "bytes_per_step": sizes}}, aligned(table)
