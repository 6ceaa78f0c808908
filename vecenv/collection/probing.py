"""What the collector has to find out about a vector env that may not be ours."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv.buffers import RolloutBuffer
from vecenv.collection.random_actions import Draw, sampled, sampled_by_env
from vecenv.collection.watching import SharedWatch, Watch
from vecenv.envs.libraries import declared_mode, fixed_seed, summary_keys, wrappers
from vecenv.runner import VectorEnv


class Traits(NamedTuple):
    mode: AutoresetMode
    bare: bool  # our own, with no vector wrapper: it changes and keeps no action, and takes `env_ids`
    ours: bool  # its results are the caller's own
    kinds: Callable[[np.ndarray], np.ndarray] | None  # ids -> the `Kind` of their last results, where envs may be lost
    first_env: int = 0  # what policies and errors call its env 0, where it is one actor's slice of the envs
    draw: Draw | None = None  # samples the envs' own action spaces, where those can be reached
    reward_shape: tuple[int, ...] = ()  # as far as it is declared
    unscaled: Callable[[np.ndarray], np.ndarray | None] | None = None  # ids -> rewards beneath each NormalizeReward
    summary_keys: tuple[str, ...] = ()  # under which vector wrappers tell of an episode that has ended
    watch: Watch = Watch()
    batched: bool = False  # of native batches, which step only as a whole. It comes with `kinds`


def traits_of(envs: gym.vector.VectorEnv, autoreset_mode: AutoresetMode | str | None) -> Traits:
    _require_single_spaces(envs)
    base, mode = envs.unwrapped, _mode(envs, autoreset_mode)
    runner = base if isinstance(base, VectorEnv) else None
    normalised = runner is not None and runner.stepper.unscaled_rewards(np.arange(1)) is not None
    batched, reward_space = getattr(runner, "batched", False), getattr(base, "single_reward_space", None)
    return Traits(
        mode,
        bare=envs is runner,
        ours=runner is not None,
        kinds=runner.stepper.kinds if runner is not None and (runner.max_restarts or batched) else None,
        draw=_draw(envs),
        reward_shape=getattr(reward_space, "shape", None) or (),
        unscaled=runner.stepper.unscaled_rewards if runner is not None and normalised else None,
        summary_keys=summary_keys(envs),
        watch=SharedWatch(envs),
        batched=batched,
    )


def require_seedable(envs: gym.vector.VectorEnv, seed: int | None) -> None:
    if seed is not None and (own := fixed_seed(envs)) not in (None, seed):
        raise ValueError(
            f"seed={seed} cannot reach this EnvPool, which keeps the seed that it was made with, {own}. Make it with "
            f"seed={seed}, or host it with vecenv.Batched, which any seed reaches"
        )


def _require_single_spaces(envs: gym.vector.VectorEnv) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(envs, f"single_{name}", None), gym.Space):
            raise TypeError(
                f"{envs} has no single_{name}, which Gymnasium's vector API calls for. Set "
                "`envs.single_observation_space` and `envs.single_action_space` to the spaces of one env. SuperSuit "
                "keeps those in `envs.observation_space` and `envs.action_space`, and also needs "
                "Collector(..., autoreset_mode='SameStep')"
            )


def _mode(envs: gym.vector.VectorEnv, stated: AutoresetMode | str | None) -> AutoresetMode:
    declared = declared_mode(envs)
    if stated is None:
        if declared is None:
            raise ValueError(
                f"{envs} declares no metadata['autoreset_mode'] of its own, and a wrong guess would store false rows. "
                "Pass autoreset_mode='NextStep' if the step after an episode's last resets the env, 'SameStep' if the "
                "last step itself does, or 'Disabled' if nothing does"
            )
        return declared
    if stated not in (*AutoresetMode, *(mode.value for mode in AutoresetMode)):
        raise ValueError(f"autoreset_mode must be 'NextStep', 'SameStep', 'Disabled' or None, got {stated!r}")
    if declared not in (None, AutoresetMode(stated)):
        raise ValueError(f"autoreset_mode={stated!r}, but {envs} declares {declared}. Leave the argument out")
    return AutoresetMode(stated)


def _draw(envs: gym.vector.VectorEnv) -> Draw | None:
    base = envs.unwrapped
    if envs.single_action_space is not getattr(base, "single_action_space", None):
        return None  # a vector wrapper takes other actions than the envs do
    if isinstance(base, VectorEnv):
        return functools.partial(_draw_in_workers, base)
    if isinstance(base, (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)):
        return functools.partial(_draw_from_attribute, base)
    return None


def _draw_in_workers(runner: VectorEnv, ids: list[int], seeds: list[int]) -> Sequence[Any]:
    return runner.calls.apply_each("action_space.sample", sampled_by_env, dict(zip(ids, seeds, strict=True)))


def _draw_from_attribute(runner: Any, ids: list[int], seeds: list[int]) -> Sequence[Any]:
    spaces = runner.get_attr("action_space")  # from another process, copies of them as they are now
    return [sampled(spaces[i], seed) for i, seed in zip(ids, seeds, strict=True)]


def warn_of_old_scales(envs: Any, buffer: Any) -> bool:
    """Says whether it warned. `envs` is a vector env or `Actors`, here and below."""
    if buffer is None or isinstance(buffer, RolloutBuffer) or not _has_running_normalisation(envs):
        return False
    warnings.warn(
        "a wrapper normalises with running statistics, so old rows of the replay buffer will keep old scales. Store "
        "raw values and apply a vecenv.Normalizer to each sampled batch, or set the wrapper's "
        "update_running_mean=False",
        stacklevel=4,
    )
    return True


def _has_running_normalisation(envs: Any) -> bool:
    """Whether a wrapper, of the vector or of its envs, scales by statistics that are still changing."""
    if any(getattr(layer, "update_running_mean", False) for layer in wrappers(envs)):
        return True
    base = getattr(envs, "unwrapped", envs)
    present = _envs_with(base, "update_running_mean")
    return any(present) and (not all(present) or any(base.call("update_running_mean")))


def _envs_with(base: Any, name: str) -> Sequence[bool]:
    """Asked before the attribute is read, since a missing one ends the workers of Gymnasium's AsyncVectorEnv."""
    # It is only for a warning, and the runner may have no such `call`, or be waiting for a reset.
    with contextlib.suppress(Exception):
        return list(base.call("has_wrapper_attr", name))
    return ()
