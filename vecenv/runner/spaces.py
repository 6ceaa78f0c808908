"""From the spaces that the envs report to the spaces of the runner."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces

from vecenv.data.layout import Layout, Leaf
from vecenv.envs.arguments import Description
from vecenv.errors import SpaceMismatch


@dataclass(frozen=True)
class Agreement:
    single_observation_space: Space[Any]
    observation_space: Space[Any] | None  # None where it is the single space, batched
    single_action_space: Space[Any]
    single_reward_space: Box
    metadata: dict[str, Any]
    render_mode: str | None
    normalised: list[int]  # the envs whose rewards are
    batch_mode: AutoresetMode | None  # that of native batches' results; None for envs of their own

    @property
    def batched(self) -> bool:
        return self.batch_mode is not None


def agree(runner: str, reports: Sequence[Description], observation_mode: Any) -> Agreement:
    """Check each env's description against the first."""
    single, action_space, reward_space, metadata, render_mode, _, batch = reports[0]
    batched = None
    if isinstance(observation_mode, tuple):
        batched, single = observation_mode
    checked = set()  # envs whose spaces are equal share one report
    for i, report in enumerate(reports):
        if id(report) in checked:
            continue
        checked.add(id(report))
        observations, actions, rewards = report[:3]
        # Programs match the first two messages, so they are worded as Gymnasium's.
        if observation_mode == "same" and not _alike(observations, single, exactly=True):
            problem = (
                f"{runner}(..., observation_mode='same') however the sub-environments observation spaces are not "
                f"equivalent. Env 0 has {single} and env {i} has {observations}. If this is intentional, use "
                "`observation_mode='different'` instead."
            )
        elif not _alike(observations, single, exactly=False):
            problem = (
                f"{runner}(..., observation_mode='different' or custom space) however the sub-environments observation "
                f"spaces do not share a common shape and dtype. Expected {single}, and env {i} has {observations}."
            )
        elif not _alike(actions, action_space, exactly=True):
            problem = f"all envs must have one action space, but env 0 has {action_space} and env {i} has {actions}."
        elif rewards.shape != reward_space.shape:
            problem = f"all rewards must have one shape, but env 0 has {reward_space} and env {i} has {rewards}."
        else:
            continue
        raise SpaceMismatch(f"env {i}, in construct: {problem}", [i], "construct")
    if observation_mode == "different":
        batched = batch_differing_spaces([report.observation_space for report in reports])
    normalised = [i for i, report in enumerate(reports) if report.normalised]
    mode = batch and _batch_mode(reports)
    reward_space = copy.deepcopy(reward_space)
    return Agreement(single, batched, action_space, reward_space, metadata, render_mode, normalised, mode)


def _batch_mode(reports: Sequence[Any]) -> AutoresetMode:
    """The one mode of all the batches, which must not be copies of each other."""
    batches = [report.batch for report in {id(report): report for report in reports}.values()]
    seeds = [batch.first_seed for batch in batches if batch.first_seed is not None]
    if len(set(seeds)) < len(seeds):
        raise ValueError(
            f"the workers' batches were made with the seeds {seeds}, so they would play the same episodes. Give each "
            "its own in the factory: `Batched(lambda ids: envpool.make_gymnasium(..., seed=ids.start))`"
        )
    if len(modes := {batch.autoreset_mode for batch in batches}) > 1:
        raise ValueError(f"all batches must have one autoreset mode, got {sorted(mode.value for mode in modes)}")
    return modes.pop()  # type: ignore[no-any-return]


def stores(buffers: Space[Any], envs: Space[Any]) -> bool:
    """Whether a buffer of one space takes the values of the other. It may round floats, and have other bounds."""
    return _leaf_by_leaf(buffers, envs, _leaf_stores)


def _alike(one: Space[Any], other: Space[Any], exactly: bool) -> bool:
    return one is other or _leaf_by_leaf(one, other, lambda a, b: _leaves_alike(a, b, exactly))


def _leaf_by_leaf(one: Space[Any], other: Space[Any], match: Callable[[Leaf, Leaf], bool]) -> bool:
    ours, theirs = ({leaf.path: leaf for leaf in Layout(space).leaves} for space in (one, other))
    return ours.keys() == theirs.keys() and all(match(ours[path], theirs[path]) for path in ours)


def _leaf_stores(one: Leaf, other: Leaf) -> bool:
    if isinstance(one.space, Box) and isinstance(other.space, Box):
        return one.shape == other.shape and (one.dtype == other.dtype or one.dtype.kind == other.dtype.kind == "f")
    return one.space == other.space if one.fixed else type(one.space) is type(other.space)


def _leaves_alike(one: Leaf, other: Leaf, exactly: bool) -> bool:
    a, b = one.space, other.space
    if type(a).__eq__ is object.__eq__:
        return type(a) is type(b)  # copies of a custom space with no equality, from different processes
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return bool(a == b) or (not exactly and (type(a) is type(b) if one.fixed else is_space_dtype_shape_equiv(a, b)))
