"""What the collector has to find out about a vector env that may not be ours."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from vecenv.buffers import RolloutBuffer
from vecenv.collection.random_actions import Draw, sampled, sampled_by_env
from vecenv.runner import VectorEnv
from vecenv.runner.vector_env import calls_of

NORMALISED_RETURNS = (
    "NormalizeReward scales the rewards, so episode_returns are sums of normalised rewards, and not the env's returns. "
    "For those, put RecordEpisodeStatistics beneath it, and read ['episode']['r'] in final_infos"
)


class Traits(NamedTuple):
    mode: AutoresetMode
    bare: bool  # our own, with no vector wrapper: it changes and keeps no action, and takes `env_ids`
    ours: bool  # its results are the caller's own
    restarts: bool  # it marks rebuilt envs with info["restarted"]
    first_env: int = 0  # what policies and errors call its env 0, where it is one actor's slice of the envs
    draw: Draw | None = None  # samples the envs' own action spaces, where those can be reached
    declared: bool = True  # else the mode is only assumed


def traits_of(envs: gym.vector.VectorEnv) -> Traits:
    _require_single_spaces(envs)
    base, mode = envs.unwrapped, _declared_mode(envs)
    if mode is None:
        warnings.warn(
            f"{envs} has no metadata['autoreset_mode'], so it is taken to be Gymnasium's default, NEXT_STEP. "
            "If it is not, set that key. The collector stops where it can tell, which with zero rewards it may not",
            stacklevel=3,
        )
    ours = isinstance(base, VectorEnv)
    restarts = isinstance(base, VectorEnv) and base.max_restarts > 0
    assumed = mode or AutoresetMode.NEXT_STEP
    return Traits(assumed, envs is base and ours, ours, restarts, draw=_draw(envs), declared=mode is not None)


def wrappers(envs: gym.vector.VectorEnv) -> Iterator[Any]:
    """Outermost first."""
    while isinstance(envs, gym.vector.VectorWrapper):
        yield envs
        envs = envs.env


def _require_single_spaces(envs: gym.vector.VectorEnv) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(envs, f"single_{name}", None), gym.Space):
            raise TypeError(
                f"{envs} has no single_{name}, which Gymnasium's vector API calls for. Set "
                "`envs.single_observation_space` and `envs.single_action_space` to the spaces of one env. SuperSuit "
                "keeps those in `envs.observation_space` and `envs.action_space`, and also needs "
                "`envs.metadata = {**envs.metadata, 'autoreset_mode': 'SameStep'}`"
            )


def _declared_mode(envs: gym.vector.VectorEnv) -> AutoresetMode | None:
    base = envs.unwrapped
    mode = envs.metadata.get("autoreset_mode")
    # Before Gymnasium 1.4, runners of one env class shared one metadata dict, so the newest overwrote the others'.
    if envs.metadata is base.metadata and isinstance(getattr(base, "autoreset_mode", None), AutoresetMode):
        mode = base.autoreset_mode  # type: ignore[attr-defined]
    return None if mode is None else AutoresetMode(mode)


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
    return calls_of(runner).apply_each("action_space.sample", sampled_by_env, dict(zip(ids, seeds, strict=True)))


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


def normalises_rewards(envs: Any) -> bool:
    """Whether Gymnasium's NormalizeReward, or a wrapper made after it, is on the vector or on its envs."""
    return any(hasattr(layer, "return_rms") for layer in wrappers(envs)) or any(
        _envs_with(getattr(envs, "unwrapped", envs), "return_rms")
    )


def _envs_with(base: Any, name: str) -> Sequence[bool]:
    """Asked before the attribute is read, since a missing one ends the workers of Gymnasium's AsyncVectorEnv."""
    # It is only for a warning, and the runner may have no such `call`, or be waiting for a reset.
    with contextlib.suppress(Exception):
        return list(base.call("has_wrapper_attr", name))
    return ()
