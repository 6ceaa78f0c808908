"""An episode that is given whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer
from vecenv.buffers.columns.flat import Flat, flatten, joined, nest, sliced
from vecenv.buffers.columns.memory import spans
from vecenv.buffers.dataset.recording import Recording
from vecenv.buffers.store.steps import StepValidator
from vecenv.data import infos
from vecenv.data.layout import Layout, Misfit

_NO_OBS = Layout(spaces.Tuple(()))
_UNKNOWN: Flat = {(("obs_unknown",), False): (np.ones(1, bool), np.ones(1, bool))}


class Stream(NamedTuple):
    """Observations that need not be in memory. `take(low, high)` gives their leaves, each row once and in order."""

    known: int  # T + 1, or T where the last only repeats the one before
    take: Callable[[int, int], list[np.ndarray]]


def add_episode(
    recording: Recording,
    env_id: int,
    obs: Any,
    action: Any,
    reward: Any,
    ending: tuple[Any, Any],
    info: Any,
    extras: Any,
    record: dict[str, Any],
) -> None:
    """Everything is checked before any of it is written, and it is copied a piece at a time."""
    writer, config = recording.writer(recording.last_added), recording.header.config
    check = writer.check
    if not all(isinstance(flag, (bool, np.bool_)) for flag in ending):
        raise TypeError(f"terminated and truncated are of the last step, so each is True or False, got {ending}")
    for name in ("options", "final_info"):
        if not isinstance(record[name], (Mapping, type(None))):
            raise TypeError(f"{name} must be a dict or None, got {record[name]!r}")
    if record["seed"] is not None:
        record["seed"] = integer("seed", record["seed"], 0, 2**128)
    if not isinstance(obs, Stream):
        count = check.count_observations("obs", obs)
        columns = check.columns("obs", check.observations, obs, [env_id] * count)
        obs = Stream(count, lambda low, high: [c[np.arange(low, high).clip(max=count - 1)] for c in columns])
    length, seen = _count_actions(check.actions, action), obs.known
    if not length or seen not in (length, length + 1):
        raise ValueError(f"an episode has T > 0 actions and T + 1 or T observations, got {length} and {seen}")
    flat = {} if info is None else flatten("info", info, (seen,))
    if record["final_info"] is None and flat:
        record["final_info"] = infos.row(nest(sliced(flat, slice(-1, None))), 0)
    if config.info_keys and check.info_keys is not None:  # infos that are given by hand are not dropped by default
        flat = {key: column for key, column in flat.items() if key[0][0] in check.info_keys}
    if seen == length:
        flat = joined([flat, _UNKNOWN], [(seen,), (1,)])
    terminated, truncated = [(np.arange(length) == length - 1) & flag for flag in ending]
    reward = np.zeros((length, *config.reward_shape), np.float32) if reward is None else reward
    envs = np.full(length, env_id, np.int64), [env_id] * length
    rest = StepValidator(_NO_OBS, config.actions, config.reward_shape, (), ())  # each piece gets its `next_obs` below
    steps = rest.steps(envs, action, reward, (), terminated, truncated, None, extras)
    steps.next_info = sliced(flat, slice(1, None))
    writer.describe(env_id, **record)
    (key,) = writer.begin([env_id], obs.take(0, 1), sliced(flat, slice(1)), np.zeros(1, bool))
    try:
        for low, high in spans(0, length, config.observations.nbytes + config.actions.nbytes + 64):
            some = steps[low:high]
            some.next_obs = obs.take(low + 1, high + 1)
            writer.advance(some)
    except BaseException:
        recording.forget(key)
        raise
    if not any(ending):
        writer.cut([env_id])
    writer.flush()


def _count_actions(layout: Layout, action: Any) -> int:
    try:
        return len(layout.flatten(action)[0])
    except Misfit as misfit:
        raise misfit.named("action", (), "add") from None
    except TypeError:
        raise TypeError(f"action must have a row for each step, got {action!r}") from None
