"""Checking what is added, before anything changes. Nothing here touches the store, so it needs no lock."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.arguments import env_id_list, info_key_set
from vecenv.buffers.batch import Batch
from vecenv.buffers.columns.flat import Flat, flatten, sliced
from vecenv.buffers.columns.values import detached
from vecenv.buffers.store.groups import LeafGroup
from vecenv.buffers.store.lineage import Links, links_of
from vecenv.buffers.store.rows import action_fields
from vecenv.data.layout import Layout, Leaf, Misfit
from vecenv.data.tensors import to_numpy

_INT64, _BOOL, _FLOAT32, _FLOAT64 = map(np.dtype, (np.int64, bool, np.float32, np.float64))
_FLAG = Leaf((), spaces.Space(), (), _BOOL, True)
_TOP_BYTES = slice(7 if sys.byteorder == "little" else 0, None, 8)  # of float64s: the sign, and most of the exponent
_MODEST = bytes(top for top in range(256) if top & 0x7F < 0x47)  # those of numbers below 2 ** 113
_FEW = 24  # up to this many ids, a list is quicker to check than an array
_NOTHING: Flat = {}
_WHOLE_STEP = ("obs", "action", "reward", "next_obs", "terminated", "truncated")

Envs = tuple[np.ndarray, Sequence[int]]  # env ids as an array, and as a sequence of ints; a range is from 0


@dataclass(slots=True)
class Steps:
    """Checked steps. The arrays may still be the caller's."""

    count: int
    env_ids: np.ndarray
    listed: Sequence[int]
    values: dict[str, np.ndarray]  # by the rows' field names, which the store adds to; without flags that are all False
    next_obs: list[np.ndarray]
    done: np.ndarray | None  # None if no episode ends
    next_info: Flat
    extras: Flat
    obs: Sequence[np.ndarray] = ()  # a writer's steps have neither: they go on from its streams
    info: Flat | None = None
    links: Links | None = None  # of rows that come from a buffer

    def __getitem__(self, part: slice) -> Steps:
        env_ids, values = self.env_ids[part], {name: column[part] for name, column in self.values.items()}
        next_obs, done = [column[part] for column in self.next_obs], None if self.done is None else self.done[part]
        sparse = sliced(self.next_info, part), sliced(self.extras, part)
        before = [column[part] for column in self.obs], sliced(self.info or {}, part)
        links = None if self.links is None else Links(self.links.back[part], self.links.midway[part])
        return Steps(len(env_ids), env_ids, env_ids.tolist(), values, next_obs, done, *sparse, *before, links)


class StepValidator:
    def __init__(
        self,
        observations: Layout,
        actions: Layout,
        reward_shape: tuple[int, ...],
        groups: Sequence[LeafGroup],
        info_keys: Any,
    ) -> None:
        self.observations, self.actions = observations, actions
        self._reward = Leaf((), spaces.Space(), reward_shape, _FLOAT32, True)
        self._split = [group for group in groups if group.axis is not None]
        self.info_keys = info_key_set(info_keys)
        self.keeps_info = self.info_keys is None or bool(self.info_keys)
        self._action_fields = action_fields(self.actions)
        self.everyone: Envs = np.arange(0), range(0)  # what `env_ids=None` last stood for

    def envs(self, env_ids: Any, count: int = 0) -> Envs:
        """Distinct env ids; None stands for the first `count`."""
        if env_ids is None:
            everyone = self.everyone
            if len(everyone[1]) != count:
                everyone = self.everyone = np.arange(count, dtype=np.int64), range(count)
            return everyone
        if type(env_ids) is np.ndarray and env_ids.dtype == _INT64 and env_ids.ndim == 1:
            count = len(env_ids)
            if count > _FEW and env_ids.item(0) >= 0 and np.count_nonzero(env_ids[1:] > env_ids[:-1]) == count - 1:
                return self.envs(None, count) if env_ids.item(-1) == count - 1 else (env_ids, env_ids.data)
            listed = env_ids.tolist()
            if listed and listed[-1] == len(listed) - 1 and listed == list(range(len(listed))):
                return self.envs(None, len(listed))  # the form that the short cuts know
            if listed and min(listed) >= 0 and len(set(listed)) == len(listed):
                return env_ids, listed
        listed = env_id_list(env_ids)
        return np.array(listed, np.int64), listed

    def batch(self, batch: Any) -> Steps | None:
        """A batch's rows, among which envs may recur, or None if it has none."""
        if not isinstance(batch, Batch):
            raise TypeError(f"batch must be a vecenv.Batch, got {type(batch).__name__}")
        if lacking := [name for name in _WHOLE_STEP if getattr(batch, name) is None]:
            raise ValueError(f"batch has no {lacking}; extend takes whole steps, so read them without fields=")
        if batch.mask is not None or (batch.steps is not None and np.any(np.asarray(to_numpy(batch.steps)) != 1)):
            raise ValueError(
                "batch holds sequences or n-step transitions; extend takes single steps, as get(ids) gives"
            )
        count = self.count("reward", batch.reward)
        array = np.zeros(count, np.int64) if batch.env_id is None else np.asarray(to_numpy(batch.env_id))
        if array.shape != (count,) or (count and (array.dtype.kind not in "iu" or array.astype(np.int64).min() < 0)):
            raise ValueError(f"batch.env_id must be None or {count} integers of 0 or more, got {array!r}")
        if not count:
            self.nothing("next_obs", batch.next_obs)
            return None
        envs, ends = (array.astype(np.int64), array.tolist()), (batch.terminated, batch.truncated)
        steps = self.steps(envs, batch.action, batch.reward, batch.next_obs, *ends, batch.next_info, batch.extras)
        lineage = batch.lineage  # it no longer applies if the caller has put other rows in the fields
        if lineage is not None and len(lineage) == count and (batch.id is None or _same(batch.id, lineage[:, 0])):
            steps.links = links_of(lineage, steps.env_ids, np.zeros(count, bool) if steps.done is None else steps.done)
        return self.starting_at(steps, batch.obs, batch.info)

    def starting_at(self, steps: Steps, obs: Any, info: Any) -> Steps:
        steps.obs = self.columns("obs", self.observations, obs, steps.listed)
        steps.info = self.info("info", info, steps.count)
        return steps

    def count(self, name: str, column: Any) -> int:
        try:
            return len(column)
        except TypeError:
            raise Misfit((), "one row per env", f"{column!r}; for a single env, add an axis of length 1").named(
                name, (), "add"
            ) from None

    def count_observations(self, name: str, obs: Any) -> int:
        try:
            parts = self.observations.flatten(obs)
        except Misfit as misfit:
            raise misfit.named(name, (), "add") from None
        return self.count(name, parts[0] if parts else None)

    def nothing(self, name: str, obs: Any) -> np.ndarray:
        """The ids of a call for no envs, which must not have brought any observations."""
        if count := self.count_observations(name, obs):
            raise Misfit((), "no rows, as no env or reward was given", f"{count}").named(name, (), "add")
        return np.empty(0, np.int64)

    def steps(
        self,
        envs: Envs,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        next_info: Any,
        extras: Any,
    ) -> Steps:
        env_ids, listed = envs
        count, ndarray = len(listed), np.ndarray
        shape = (count,)
        # Arrays that need no conversion are recognised inline: on small batches, calls are most of the cost.
        if not (type(reward) is ndarray and reward.shape == shape + self._reward.shape and surely_float32(reward)):
            reward = self.rewards(reward, listed)
        if not (type(terminated) is ndarray and terminated.shape == shape and terminated.dtype is _BOOL):
            terminated = self.flags("terminated", terminated, listed)
        if not (type(truncated) is ndarray and truncated.shape == shape and truncated.dtype is _BOOL):
            truncated = self.flags("truncated", truncated, listed)
        values, done = {"reward": reward}, None
        if terminated.tobytes().strip(b"\0"):
            values["terminated"] = done = terminated
        if truncated.tobytes().strip(b"\0"):
            values["truncated"], done = truncated, terminated | truncated
        actions = self.columns("action", self.actions, action, listed)
        values.update(zip(self._action_fields, map(detached, actions), strict=False))
        next_obs = self.columns("next_obs", self.observations, next_obs, listed)
        next_info = _NOTHING if next_info is None else self.info("next_info", next_info, count)
        extras = _NOTHING if extras is None else flatten("extras", extras, shape)
        return Steps(count, env_ids, listed, values, next_obs, done, next_info, extras)

    def rewards(self, reward: Any, listed: Sequence[int]) -> np.ndarray:
        reward, expected = to_numpy(reward), (len(listed), *self._reward.shape)
        try:
            shape = np.shape(reward)
        except (TypeError, ValueError):  # ragged, which the leaf explains
            shape = expected
        if shape != expected and shape[:1] == expected[:1]:
            found = (
                f"shape {shape}. For such rewards, build the buffer with reward_space=envs.single_reward_space, or "
                f"reward_space=gymnasium.spaces.Box(-np.inf, np.inf, {shape[1:]})"
            )
            raise Misfit((), f"shape {expected}", found).named("reward", dict.fromkeys(listed), "add")
        return _conformed("reward", self._reward, reward, listed)

    def flags(self, name: str, flags: Any, listed: Sequence[int]) -> np.ndarray:
        return _conformed(f"{name} flag", _FLAG, flags, listed)

    def columns(self, name: str, layout: Layout, batch: Any, listed: Sequence[int]) -> list[np.ndarray]:
        """A checked column for each leaf. A stacked leaf's is in its pool's form, `[rows, k, *frame]`."""
        if type(batch) is np.ndarray and layout.fixed and not layout.nested and not self._split:
            leaf = layout.leaves[0]
            if batch.dtype == leaf.dtype and batch.shape == (len(listed), *leaf.shape):
                return [batch]
        try:
            parts = zip(layout.leaves, layout.flatten(batch), strict=True)
            columns = [leaf.column(to_numpy(part) if leaf.fixed else part, len(listed)) for leaf, part in parts]
        except Misfit as misfit:
            raise misfit.named(name, dict.fromkeys(listed), "add") from None
        for group in self._split if layout is self.observations else ():
            (place,) = group.places
            columns[place] = group.split(columns[place], layout.leaves[place])
        return columns

    def info(self, name: str, info: Any, count: int) -> Flat:
        if info is None or not self.keeps_info:
            return _NOTHING
        return flatten(name, info, (count,), self.info_keys)


def surely_float32(reward: np.ndarray) -> bool:
    """Whether these are floats that cannot overflow float32. On a small batch, any NumPy call would cost far more."""
    if reward.dtype is _FLOAT64:
        return not reward.tobytes()[_TOP_BYTES].lstrip(_MODEST)
    return reward.dtype is _FLOAT32


def _same(ids: Any, others: np.ndarray) -> bool:
    return np.array_equal(to_numpy(ids), others)


def _conformed(name: str, leaf: Leaf, value: Any, listed: Sequence[int]) -> np.ndarray:
    try:
        return leaf.conform(to_numpy(value), (len(listed),))
    except Misfit as misfit:
        raise misfit.named(name, dict.fromkeys(listed), "add") from None
