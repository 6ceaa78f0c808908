"""Every way to read, with its arguments checked once for buffers, datasets and shards.

A reader has a `core` that holds its rows. One whose rows are elsewhere overrides the few methods that use it.
"""

from __future__ import annotations

import functools
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer, number
from vecenv.buffers.batch import Batch, Timesteps, narrowed
from vecenv.buffers.columns.fields import SEQUENCES, TIMESTEPS, TRANSITIONS, Fields, merged, parsed
from vecenv.buffers.columns.values import id_array
from vecenv.buffers.config import Config, require_readable
from vecenv.buffers.sampling import hindsight as goals
from vecenv.buffers.sampling.hindsight import Hindsight, Outcomes, Plan
from vecenv.buffers.sampling.prefetch import Batches
from vecenv.buffers.store import reading
from vecenv.buffers.store.reading import GAMMA
from vecenv.buffers.store.runs import Kind, Window
from vecenv.errors import NotEnoughData

Names = Iterable[str] | None

_PIECE = 2048  # rows; a read of small fields takes whole records, and so only this many at a time


class NeverEnoughData(NotEnoughData, ValueError):
    """No amount of collecting would make this draw possible."""


@dataclass(slots=True)
class Read:
    """A read's checked arguments."""

    count: int
    fields: Fields
    n_step: int = 1
    gamma: float = GAMMA
    within: slice | None = None
    plan: Plan | None = None
    length: int = 0  # of sequences and timesteps
    burn_in: int = 0
    padding: str | None = None  # of sequences
    cross: bool = False
    window: Window | None = None  # what each row that is drawn needs around it

    @property
    def steps(self) -> int:
        """As a limiter counts them."""
        return self.count * (self.length or 1)


class Readable:
    """Rows that can be read by id."""

    core: Any

    @property
    def observation_space(self) -> spaces.Space[Any]:
        """The space of one row's `obs` and `next_obs`."""
        return self._config.observation_space

    @property
    def action_space(self) -> spaces.Space[Any]:
        """The space of one row's `action`."""
        return self._config.action_space

    @property
    def reward_space(self) -> spaces.Box:
        """Only its shape counts: rewards are stored as float32, whatever its dtype and bounds."""
        return cast(spaces.Box, self._config.reward_space)

    @property
    def info_keys(self) -> str | tuple[Any, ...]:
        """The top-level info keys that are kept, or "all" for every one."""
        return cast("str | tuple[Any, ...]", self._config.info_keys)

    def __len__(self) -> int:
        return len(self.core)

    def ids(self) -> np.ndarray:
        """The ids of all stored rows, oldest first."""
        with self.core.lock:
            return np.arange(self.core.store.rows.oldest, self.core.store.rows.end, dtype=np.int64)

    def get(self, ids: Any, *, n_step: int = 1, gamma: float = GAMMA, fields: Names = None) -> Batch:
        """The transitions that start at these rows. This is not a draw: no limit applies, and nothing is counted.

        `fields` names all that is wanted, such as `["reward", "obs/state", "priority", "version"]`. The rest is None.
        """
        ids, wanted = id_array(ids, copy=False), self._fields(fields, TRANSITIONS)
        read = Read(len(ids), wanted, integer("n_step", n_step), number("gamma", gamma, 0, 1))
        require_readable(self._config, len(ids), wanted)
        batch = self._get(ids, read)
        batch.origins = self._origins
        return batch

    @property
    def _config(self) -> Config:
        config: Config = self.core.config
        return config

    @functools.cached_property
    def _origins(self) -> frozenset[int]:
        return frozenset([secrets.randbits(64)])

    def _fields(self, names: Names, usual: Fields, *others: str) -> Fields:
        if names is None:
            return usual
        config = self._config
        known = [*usual, "first", "version", *others, *["priority"] * (config.sampler is not None)]
        return parsed(names, known, config.observations, config.actions, config.info_keys)

    def _get(self, ids: np.ndarray, read: Read) -> Batch:
        return get_from(self.core, ids, read)


class Replay(Readable, Batches):
    """Rows that can also be drawn."""

    @property
    def spends_rows(self) -> bool:
        return self._config.max_uses is not None

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = GAMMA,
        sample_range: slice | None = None,
        hindsight: Hindsight | None = None,
        fields: Names = None,
    ) -> Batch:
        """Draw n-step transitions, with replacement. `sample_range` is a slice of `ids()`: `slice(-1000, None)`.

        A window shortens at an episode's end, a cut and the newest row; `batch.steps` gives its length. With
        `hindsight`, the rows in `batch.relabelled` have another goal, and the rewards for that.
        """
        if not (type(batch_size) is type(n_step) is int and batch_size > 0 < n_step):
            batch_size, n_step = integer("batch_size", batch_size), integer("n_step", n_step)
        if not (type(gamma) is float and 0 <= gamma <= 1):
            gamma = number("gamma", gamma, 0, 1)
        wanted = TRANSITIONS if fields is None else self._fields(fields, TRANSITIONS, *["relabelled"] * bool(hindsight))
        read = Read(batch_size, wanted, n_step, gamma, sample_range)
        if hindsight is not None:
            read.plan = goals.plan_of(hindsight, self._config.observations, n_step)
            read.fields = merged(wanted, goals.FIELDS)
        if sample_range is not None or batch_size > self._config.unchecked_steps:
            self._require_possible(read)
        batch: Batch
        batch, outcomes = self._draw(read)
        if hindsight is not None and outcomes is not None:
            goals.relabel(batch, outcomes, hindsight, gamma)
        batch.origins = self._origins
        return batch if fields is None else narrowed(batch, wanted)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        n_step: int = 1,
        cross_episodes: bool = False,
        gamma: float = GAMMA,
        padding: str = "zero",
        sample_range: slice | None = None,
        fields: Names = None,
    ) -> Batch:
        """Draw sequences shaped `[batch_size, burn_in + length, ...]`, with an n-step transition at every time.

        The row drawn, whose `id` and `weight` the sequence has, is at time `burn_in`, and lies in `sample_range`.
        Where its stream has no row, `padding` is "zero", or "edge" for the nearest real step; with "none", only full
        sequences are drawn. With `cross_episodes` they go on into the same env's next or previous episode.

        Notes:
        - In "edge" padding, `steps` and `discount` are 0. An n-step transition may reach past the sequence's end.
        """
        read = _sequences(batch_size, length, burn_in, padding, cross_episodes)
        read.n_step, read.gamma = integer("n_step", n_step), number("gamma", gamma, 0, 1)
        return cast(Batch, self._sample(read, sample_range, fields))

    def sample_timesteps(
        self, batch_size: int, length: int, *, sample_range: slice | None = None, fields: Names = None
    ) -> Timesteps:
        """Draw runs of observations shaped `[batch_size, length, ...]`, final ones included, as a world model needs.

        Each starts at the `obs` of the row drawn, and goes on across episodes. None is padded, or crosses a cut.

        Notes:
        - A run starts at any row that has `length` entries from its `obs` on, and whose incoming reward is still
          stored. Here and with `padding="none"`, rows keep their relative chances, but draws are not stratified.
        """
        return cast(Timesteps, self._sample(_timesteps(batch_size, length), sample_range, fields))

    def episodes(self) -> list[np.ndarray]:
        """The ids of each whole episode, oldest first, for `get`. This is not a draw, and no limit applies."""
        with self.core.lock:
            return cast(list[np.ndarray], self.core.episode_ids())

    def sample_episodes(self, count: int, *, gamma: float = GAMMA, fields: Names = None) -> list[Batch]:
        """Draw whole episodes, uniformly and with replacement. Each of their rows counts as drawn."""
        read = Read(integer("count", count), self._fields(fields, TRANSITIONS), 1, number("gamma", gamma, 0, 1))
        with self.core.lock:
            episodes = self.core.draw_episodes(read.count)
            require_readable(self._config, sum(map(len, episodes)), read.fields)
            return [self._get(ids, read) for ids in episodes]

    def can_sample(
        self,
        batch_size: int = 1,
        *,
        length: int | None = None,
        padding: str | None = None,
        burn_in: int = 0,
        cross_episodes: bool = False,
        sample_range: slice | None = None,
    ) -> bool:
        """Whether `sample(batch_size)` would return now, without waiting or raising.

        With `length` it asks about `sample_timesteps`, and with `padding` as well about `sample_sequences`. If whatever
        fills the buffer in the background has failed, that failure is raised in place of False.
        """
        if length is not None and padding is not None:
            read = _sequences(batch_size, length, burn_in, padding, cross_episodes)
        elif padding is not None or integer("burn_in", burn_in, 0) or cross_episodes:
            raise ValueError(
                "to ask about sample_sequences, give can_sample both its length and its padding, such as "
                "padding='zero'; length alone asks about sample_timesteps"
            )
        else:
            read = Read(integer("batch_size", batch_size), {}) if length is None else _timesteps(batch_size, length)
        read.within, read.fields = sample_range, {}
        self._require_possible(read)
        return self._can_draw(read)

    def _sample(self, read: Read, sample_range: slice | None, fields: Names) -> Any:
        read.within, read.fields = sample_range, self._fields(fields, read.fields)
        self._require_possible(read)
        batch, _ = self._draw(read)
        batch.origins = self._origins
        return batch if fields is None else narrowed(batch, read.fields)

    def _require_possible(self, read: Read) -> None:
        """Refuse a draw that no amount of waiting would help."""
        if read.within is not None:
            _require_slice(read.within)
        if (window := read.window) is not None:
            capacity = self._longest_run()
            most = 2 * capacity if window.kind is Kind.TIMESTEPS else capacity  # each row may end an episode
            if window.burn_in + window.length > most:
                raise NeverEnoughData(
                    f"length={window.length} and burn_in={window.burn_in} are more than capacity={capacity} can ever "
                    "hold in a row; ask for a shorter length"
                )
        require_readable(self._config, read.count * (read.burn_in + read.length or 1), read.fields)

    def _longest_run(self) -> int:
        return self._config.capacity

    def _draw(self, read: Read) -> tuple[Any, Outcomes | None]:
        return draw_from(self.core, read)

    def _can_draw(self, read: Read) -> bool:
        with self.core.lock:
            return bool(self.core.can_draw(read.count, read.steps, read.within, read.window))


def get_from(core: Any, ids: np.ndarray, read: Read) -> Batch:
    def piece(some: np.ndarray) -> Batch:
        batch = reading.transitions(core.store, some.copy(), read.n_step, read.gamma, read.fields)
        if "priority" in read.fields:
            batch.priority = core.priorities_of(some)
        return batch if read.fields == TRANSITIONS else narrowed(batch, read.fields)

    with core.lock:
        core.require_stored(ids)
        if len(ids) <= _PIECE or "obs" in read.fields or "next_obs" in read.fields:
            return piece(ids)
        return Batch.concatenate(piece(ids[low : low + _PIECE]) for low in range(0, len(ids), _PIECE))


def draw_from(core: Any, read: Read) -> tuple[Any, Outcomes | None]:
    """A batch that still has all its small fields, and what hindsight needs to relabel it."""
    batch: Any
    with core.lock:
        ids, slots, records, weight = core.draw(read.count, read.steps, read.within, read.window)
        store, fields = core.store, read.fields
        if not read.length:
            batch = reading.windows(store, ids, slots, records, read.n_step, read.gamma, fields)
        elif read.padding is None:
            batch = reading.timesteps(store, core.runs(Kind.TIMESTEPS), ids, read.length, fields)
        else:
            step_id = reading.around(store, ids, read.length, read.burn_in, read.cross)
            edge = read.padding == "edge"
            batch = reading.sequences(store, step_id, read.burn_in, read.n_step, read.gamma, fields, edge)
        if weight is None:
            weight = np.empty(len(ids), np.float32)
            weight.fill(1)  # quicker than `ones`
        batch.weight = weight
        if "priority" in fields:
            batch.priority = core.priorities_of(batch.step_id if read.length else ids)
        if read.plan is None:
            return batch, None
        return batch, goals.draw_goals(store, core.runs(Kind.SEGMENTS), core.rng, batch, read.plan, fields["next_obs"])


def _sequences(batch_size: int, length: int, burn_in: int, padding: str, cross: bool) -> Read:
    read = Read(integer("batch_size", batch_size), SEQUENCES, padding=padding, cross=bool(cross))
    read.length, read.burn_in = integer("length", length), integer("burn_in", burn_in, 0)
    if padding not in ("zero", "edge", "none"):
        raise ValueError(f"padding must be 'zero', 'edge' or 'none' (only full sequences), got {padding!r}")
    if padding == "none":
        read.window = Window(Kind.STREAMS if cross else Kind.SEGMENTS, read.length, read.burn_in)
    return read


def _timesteps(batch_size: int, length: int) -> Read:
    batch_size, length = integer("batch_size", batch_size), integer("length", length)
    return Read(batch_size, TIMESTEPS, length=length, window=Window(Kind.TIMESTEPS, length))


def _require_slice(sample_range: Any) -> None:
    try:
        sample_range.indices(0)
    except (AttributeError, TypeError):
        raise TypeError(
            f"sample_range must be a slice of ids(), such as slice(-1000, None) for the newest, got {sample_range!r}"
        ) from None
