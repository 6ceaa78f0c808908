"""The on-policy buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer, number
from vecenv.buffers.base import Buffer
from vecenv.buffers.batch import Batch, narrowed
from vecenv.buffers.checkpoint import rollouts
from vecenv.buffers.columns.fields import SEQUENCES, TRANSITIONS, Fields
from vecenv.buffers.columns.values import per_row, spread
from vecenv.buffers.config import Config, require_readable
from vecenv.buffers.core import LOOK_EVERY, Estimates, RolloutCore
from vecenv.buffers.reader import Names, Read
from vecenv.buffers.store import reading, unrolls
from vecenv.errors import NotEnoughData
from vecenv.system.interrupts import deferred

_ESTIMATES = ("advantage", "value_target")
_UNROLLS: Fields = SEQUENCES | {"version": None}


class RolloutBuffer(Buffer[RolloutCore]):
    """Steps for on-policy learning, with generalised advantage estimates. It grows until `clear` or `take`.

    The spaces are one env's. `info_keys` are the top-level info keys to keep, or "all". It is thread-safe.
    Values, advantages and targets have the shape of `reward_space`, which is a single number by default.
    `frame_stack` and `stack_axis` store each frame of a stack once, as in `ReplayBuffer`.
    """

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        reward_space: spaces.Box | None = None,
        frame_stack: int | dict[str, int] | None = None,
        stack_axis: int | dict[str, int] | None = None,
        seed: int | np.random.SeedSequence | None = None,
        info_keys: Any = (),
    ) -> None:
        config = Config(
            16, observation_space, action_space, reward_space=reward_space, frame_stack=frame_stack,
            stack_axis=stack_axis, info_keys=info_keys, seed=seed,
        )  # fmt: skip
        super().__init__(RolloutCore(config))

    @property
    def capacity(self) -> None:
        """None: nothing is evicted."""
        return None

    def __repr__(self) -> str:
        return f"<RolloutBuffer of {len(self)} rows>"

    def ids(self) -> np.ndarray:
        """The ids of all stored rows, oldest first."""
        with self.core.lock:
            return unrolls.unread(self.core.store.rows)

    def take(self, count: int, length: int, *, gamma: float = reading.GAMMA, fields: Names = None) -> Batch:
        """Remove and return the oldest unrolls, shaped `[count, length, ...]`, with their `version`s and no padding.

        Each is one env's next steps, across episodes. `first` is set after an episode's end or a cut, and every step
        has its own `next_obs` and `discount`. While a background fills the buffer this waits for it, and from the
        first call on that background waits whenever it is two such batches ahead.

        Notes:
        - With too few steps and no background it raises `NotEnoughData`. Steps that fill no unroll stay for the next
          call; those of an env that has paused may get new ids.
        """
        count, length, gamma = integer("count", count), integer("length", length), number("gamma", gamma, 0, 1)
        core, wanted = self.core, self._fields(fields, _UNROLLS)
        require_readable(core.config, count * length, wanted)
        with core.lock:
            core.direct, core.unread_limit = False, core.unread_limit or 2 * count * length
            step_id, streams = self._wait_for_unrolls(count, length)
            batch = self._sequences(step_id, gamma, wanted)
            with deferred():
                core.unread_limit = (2 * count + streams) * length  # each stream may be just short of an unroll
                unrolls.remove(core.store, step_id.ravel(), 4 * core.unread_limit)
                core.changed.notify_all()
            return batch

    def compute_advantages(
        self, value_fn: Callable[[Batch], Any], gamma: float = reading.GAMMA, gae_lambda: float = 0.95
    ) -> None:
        """Give every row `advantage` and `value_target`, from `extras["value"]`, the value of its `obs`.

        advantage[t] = reward[t] + gamma * V[t + 1] - V[t] + gamma * gae_lambda * advantage[t + 1], where the last
        term stops at a segment's end. There V[t + 1] is 0 after termination. For the rows that end otherwise (by
        truncation, at a cut, or as an env's newest), `value_fn(batch)` is called once and returns V(batch.next_obs).
        The sum of a `Team`'s agent also stops where that agent leaves, and is 0 while it is absent.
        """
        if not callable(value_fn):
            raise TypeError(f"value_fn must be a function that returns the values of batch.next_obs, got {value_fn!r}")
        gamma, gae_lambda = number("gamma", gamma, 0, 1), number("gae_lambda", gae_lambda, 0, 1)
        with self.core.lock:
            self._require_rows()
            store, ids = self.core.store, super().ids()
            rows, slots = store.rows, ids % store.rows.capacity
            values, following = self._values(ids, slots), rows.walk(ids, 1)[1]
            ends = following < 0
            following = np.where(ends, ids, following) - rows.oldest
            goes_on = spread(~ends, values)
            next_values = np.where(goes_on, values[following], 0)
            unfinished = ends & ~rows.field["terminated"][slots]
            if unfinished.any():
                batch = reading.transitions(store, ids[unfinished], 1, gamma)
                shape = self.core.config.reward_shape
                next_values[unfinished] = per_row("the result of value_fn", value_fn(batch), len(batch), shape)
            present = np.ones(len(ids), bool)
            if store.team:
                records = rows.record.take(slots)
                present = reading.observations(store, records, "obs", "alive")
                next_values[reading.observations(store, records, "next_obs", "terminated")] = 0
                goes_on = goes_on & spread(present & reading.observations(store, records, "next_obs", "alive"), values)
            errors = np.where(spread(present, values), rows.field["reward"][slots] + gamma * next_values - values, 0)
            sums = _discounted_sums(errors, following, goes_on, gamma * gae_lambda)
            advantage, target = sums.astype(np.float32), (sums + values).astype(np.float32)
            self.core.estimates = Estimates(rows.oldest, rows.end, gamma, advantage, target)

    def minibatches(
        self, count: int, length: int | None = None, *, cross_episodes: bool = False, fields: Names = None
    ) -> Iterator[Batch]:
        """One shuffled pass over all rows, in `count` near-equal parts. Each row appears once.

        With `length`, the parts are of sequences: each segment is cut into those, and its last is zero-padded. With
        `cross_episodes` each env's steps are cut instead, so nothing is padded if they are a multiple of `length`.
        """
        count, length = integer("count", count), None if length is None else integer("length", length)
        if cross_episodes and length is None:
            raise ValueError("cross_episodes=True is for sequences, so it needs a length")
        wanted = self._fields(fields, TRANSITIONS if length is None else SEQUENCES)
        require_readable(self.core.config, length or 1, wanted)
        with self.core.lock:
            self._require_rows()
            store, estimates = self.core.store, self.core.estimates
            if estimates is not None and estimates.stop != store.rows.end:
                raise RuntimeError("rows were added after compute_advantages; call it again, or clear() before adding")
            ids = self.ids() if length is None else unrolls.unrolls(store, length, bool(cross_episodes))
            if len(ids) < count:
                self.feeders.require_fed()
                units = "rows" if length is None else f"sequences of length {length}"
                raise NotEnoughData(f"count={count} minibatches need as many {units}, but the buffer has {len(ids)}")
            require_readable(self.core.config, -(-len(ids) // count) * (length or 1), wanted)
            parts = np.array_split(self.core.rng.permutation(len(ids)), count)
        return (self._minibatch(ids[part], length, wanted) for part in parts)

    def clear(self) -> None:
        """Drop every row. Ids go on counting, and open episodes go on."""
        with self.core.lock:
            self.core.estimates = None
            self.core.store.clear()
            self.core.changed.notify_all()

    def state_dict(self) -> dict[str, Any]:
        """The rows, their advantages and the random state, as plain data."""
        return rollouts.to_state(self.core)

    def load_state_dict(self, state: dict[str, Any], *, allow_pickle: bool = False) -> None:
        """Replace the contents with those of a buffer of the same options, and cut every segment."""
        rollouts.restore(self.core, state, allow_pickle)

    def _require_rows(self) -> None:
        if not len(self):
            self.feeders.require_fed()
            raise NotEnoughData("the buffer is empty; collect steps first")

    def _wait_for_unrolls(self, count: int, length: int) -> tuple[np.ndarray, int]:
        """Their ids, and how many more are still incomplete."""
        core = self.core
        while True:
            fed = self.feeders.alive()  # asked first: one that stops or fails may just have added its last rows
            if len(core) >= count * length or not fed:
                step_id = unrolls.unrolls(core.store, length, True)
                if len(full := step_id[(step_id >= 0).sum(axis=1) == length]) >= count:
                    return full[:count], len(step_id) - len(full)
                if not fed:
                    self.feeders.require_fed()
                    raise NotEnoughData(
                        f"take needs count={count} unrolls of length={length} steps of one env, but the buffer's "
                        f"{len(core)} rows make {len(full)}; collect more, or start() a background"
                    )
            core.takers += 1
            try:
                core.changed.notify_all()
                core.changed.wait(LOOK_EVERY)
            finally:
                core.takers -= 1

    def _values(self, ids: np.ndarray, slots: np.ndarray) -> np.ndarray:
        extras, key = self.core.store.rows.sparse.extras, (("value",), False)
        values, present = extras.read_column(key, slots) if key in extras.columns else (ids, ids < 0)
        if not present.all():
            raise ValueError(
                f"compute_advantages needs extras['value'] in every row, but id {ids[~present][0]} has none; "
                "have the policy return vecenv.Decision(action, {'value': value})"
            )
        return per_row("extras['value']", values, len(ids), self.core.config.reward_shape)

    def _fields(self, names: Names, usual: Fields, *others: str) -> Fields:
        return super()._fields(names, usual, *others, *_ESTIMATES)

    def _minibatch(self, ids: np.ndarray, length: int | None, fields: Fields) -> Batch:
        with self.core.lock:
            gamma = reading.GAMMA if self.core.estimates is None else self.core.estimates.gamma
            if length is None:
                return self._get(ids, Read(len(ids), fields, 1, gamma))
            self.core.require_stored(ids[ids >= 0])
            return self._sequences(np.pad(ids, ((0, 0), (0, length - ids.shape[1])), constant_values=-1), gamma, fields)

    def _get(self, ids: np.ndarray, read: Read) -> Batch:
        with self.core.lock:
            return self._estimated(super()._get(ids, read), ids, read.fields)

    def _sequences(self, step_id: np.ndarray, gamma: float, fields: Fields) -> Batch:
        batch = reading.sequences(self.core.store, step_id, 0, 1, gamma, fields)
        return self._estimated(narrowed(batch, fields), step_id, fields)

    def _estimated(self, batch: Batch, ids: np.ndarray, fields: Fields) -> Batch:
        """Unless `fields` were named, a batch has its advantages wherever they are known."""
        estimates, usual = self.core.estimates, any(fields is each for each in (TRANSITIONS, SEQUENCES, _UNROLLS))
        for name in _ESTIMATES:
            if estimates is None or ids.max(initial=-1) >= estimates.stop:
                if name in fields:
                    raise RuntimeError(f"fields names {name!r}, which these rows lack; call compute_advantages first")
            elif usual or name in fields:
                values = getattr(estimates, name)[np.maximum(ids - estimates.start, 0)]
                setattr(batch, name, np.where(spread(ids >= 0, values), values, np.float32(0)))
        return batch


def _discounted_sums(terms: np.ndarray, following: np.ndarray, goes_on: np.ndarray, factor: float) -> np.ndarray:
    """sums[i] = terms[i] + factor * sums[following[i]], without the second part where `goes_on` is False."""
    while goes_on.any():  # each pass doubles the number of terms summed
        terms = terms + factor * np.where(goes_on, terms[following], 0)
        following, goes_on, factor = following[following], goes_on & goes_on[following], factor * factor
    return terms
