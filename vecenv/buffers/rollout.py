"""The on-policy buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer, number
from vecenv.buffers.base import Buffer
from vecenv.buffers.batch import Batch
from vecenv.buffers.checkpoint import rollouts
from vecenv.buffers.columns.fields import SEQUENCES
from vecenv.buffers.columns.values import per_row, spread
from vecenv.buffers.config import Config, require_readable
from vecenv.buffers.core import Estimates, RolloutCore
from vecenv.buffers.reader import Read
from vecenv.buffers.store import reading
from vecenv.buffers.store.lineage import climb
from vecenv.errors import NotEnoughData


class RolloutBuffer(Buffer[RolloutCore]):
    """Steps for on-policy learning, with generalised advantage estimates. It grows until `clear()`.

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
        super().__init__(RolloutCore(config, grows=True))

    @property
    def capacity(self) -> None:
        """None: nothing is evicted."""
        return None

    def __repr__(self) -> str:
        return f"<RolloutBuffer of {len(self)} rows>"

    def _get(self, ids: np.ndarray, read: Read) -> Batch:
        with self.core.lock:
            batch = super()._get(ids, read)
            return batch if batch.id is None else self._estimated(batch)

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
            store, ids = self.core.store, self._some_ids()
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

    def minibatches(self, count: int, length: int | None = None) -> Iterator[Batch]:
        """One shuffled pass over all rows, in `count` near-equal parts.

        With `length`, each segment is cut into consecutive sequences of that length, the last zero-padded, and the
        parts are of sequences. Either way each row appears once.
        """
        count, length = integer("count", count), None if length is None else integer("length", length)
        with self.core.lock:
            rows, ids = self.core.store.rows, self._some_ids()
            if self.core.estimates is not None and self.core.estimates.stop != rows.end:
                raise RuntimeError("rows were added after compute_advantages; call it again, or clear() before adding")
            if length is not None:
                require_readable(self.core.config, length, SEQUENCES)
                previous = rows.walk(ids, 1, backward=True)[1]
                _, positions = climb(np.where(previous < 0, ids, previous) - rows.oldest)
                ids = ids[positions % length == 0]
            if len(ids) < count:
                self.feeders.require_fed()
                units = "rows" if length is None else f"sequences of length {length}"
                raise NotEnoughData(f"count={count} minibatches need as many {units}, but the buffer has {len(ids)}")
            require_readable(self.core.config, -(-len(ids) // count) * (length or 1), SEQUENCES)
            parts = np.array_split(self.core.rng.permutation(ids), count)
        return (self._minibatch(part.copy(), length) for part in parts)

    def clear(self) -> None:
        """Drop every row. Ids go on counting, and open episodes go on."""
        with self.core.lock:
            self.core.estimates = None
            self.core.store.clear()

    def state_dict(self) -> dict[str, Any]:
        """The rows, their advantages and the random state, as plain data."""
        return rollouts.to_state(self.core)

    def load_state_dict(self, state: dict[str, Any], *, allow_pickle: bool = False) -> None:
        """Replace the contents with those of a buffer of the same options, and cut every segment."""
        rollouts.restore(self.core, state, allow_pickle)

    def _some_ids(self) -> np.ndarray:
        if not len(self):
            self.feeders.require_fed()
            raise NotEnoughData("the buffer is empty; collect steps first")
        return self.ids()

    def _values(self, ids: np.ndarray, slots: np.ndarray) -> np.ndarray:
        extras, key = self.core.store.rows.sparse.extras, (("value",), False)
        values, present = extras.read_column(key, slots) if key in extras.columns else (ids, ids < 0)
        if not present.all():
            raise ValueError(
                f"compute_advantages needs extras['value'] in every row, but id {ids[~present][0]} has none; "
                "have the policy return vecenv.Decision(action, {'value': value})"
            )
        return per_row("extras['value']", values, len(ids), self.core.config.reward_shape)

    def _minibatch(self, ids: np.ndarray, length: int | None) -> Batch:
        with self.core.lock:
            self.core.require_stored(ids)
            gamma = reading.GAMMA if self.core.estimates is None else self.core.estimates.gamma
            if length is None:
                return self._estimated(reading.transitions(self.core.store, ids, 1, gamma))
            step_id = reading.around(self.core.store, ids, length, 0, False)
            return self._estimated(reading.sequences(self.core.store, step_id, 0, 1, gamma, SEQUENCES))

    def _estimated(self, batch: Batch) -> Batch:
        estimates, ids = self.core.estimates, batch.id if batch.step_id is None else batch.step_id
        if estimates is not None and ids.max(initial=-1) < estimates.stop:
            places, zero = np.maximum(ids - estimates.start, 0), np.float32(0)
            real = spread(ids >= 0, batch.reward)
            batch.advantage = np.where(real, estimates.advantage[places], zero)
            batch.value_target = np.where(real, estimates.value_target[places], zero)
        return batch


def _discounted_sums(terms: np.ndarray, following: np.ndarray, goes_on: np.ndarray, factor: float) -> np.ndarray:
    """sums[i] = terms[i] + factor * sums[following[i]], without the second part where `goes_on` is False."""
    while goes_on.any():  # each pass doubles the number of terms summed
        terms = terms + factor * np.where(goes_on, terms[following], 0)
        following, goes_on, factor = following[following], goes_on & goes_on[following], factor * factor
    return terms
