"""Hindsight: drawn windows get a goal that their own segment achieved, and the rewards that go with it.

It has two halves. `draw_goals` reads the store, under the buffer's lock or in a shard, and runs no code of the user's.
`relabel` then calls the user's functions, once for the whole batch and in the caller's process.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from vecenv.arguments import number
from vecenv.buffers.batch import Batch, Columns, Items, map_nest
from vecenv.buffers.columns.fields import Fields, Paths
from vecenv.buffers.columns.flat import flatten, joined, nest, sliced
from vecenv.buffers.columns.values import detached, per_row, spread
from vecenv.buffers.store import reading
from vecenv.buffers.store.runs import Runs, stretches
from vecenv.buffers.store.store import Store
from vecenv.data.layout import Layout, object_array
from vecenv.data.tensors import to_numpy

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
FIELDS: Fields = dict.fromkeys(("obs", "next_obs"), frozenset([(DESIRED,)]))  # what `relabel` needs of the large ones
_STRATEGIES = ("future", "final", "episode")

GoalFunction = Callable[[Any, Any, dict[Any, Any]], Any]


@dataclass(frozen=True)
class Hindsight:
    """How `sample(..., hindsight=)` replaces goals, in observations with the keys `achieved_goal` and `desired_goal`.

    A row is relabelled with chance `ratio`. Its goal is one that its segment achieved: at this step or a later one
    ("future"), at the last so far ("final"), or at any ("episode").

    Both functions take a batch, as `(achieved_goal, desired_goal, info)`. `info` is the steps' `next_info`. Without
    `terminated_fn`, episodes end where they did. With it, it alone says which relabelled steps are terminal.

    Notes:
    - The goal is replaced in `obs` and `next_obs` alike, and a window ends at its first terminal step. Stored rows
      never change, and infos are not recomputed. `info` has the keys of the buffer's `info_keys`.
    - Each function is called once a batch, in the caller's process and outside the buffer's lock. A `terminated_fn`
      that returns a single False, as Fetch's does, is accepted if it also says so of a goal that is reached.
    """

    reward_fn: GoalFunction
    terminated_fn: GoalFunction | None = None
    strategy: str = "future"
    ratio: float = 0.8

    def __post_init__(self) -> None:
        for name, function in (("reward_fn", self.reward_fn), ("terminated_fn", self.terminated_fn)):
            if not callable(function) and (function is not None or name == "reward_fn"):
                raise TypeError(
                    f"{name} must be a function of (achieved_goal, desired_goal, info), such as "
                    f"env.unwrapped.compute_{name[:-3]}, got {function!r}"
                )
        if self.strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, got {self.strategy!r}")
        number("ratio", self.ratio, 0, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        """SB3 saves its buffer with plain pickle, which refuses a lambda."""
        return _unpickled, (cloudpickle.dumps(vars(self)),)


def _unpickled(fields: bytes) -> Hindsight:
    return Hindsight(**cloudpickle.loads(fields))


class Plan(NamedTuple):
    """What `draw_goals` needs to know of a `Hindsight`."""

    strategy: str
    ratio: float
    may_shorten: bool


@dataclass(eq=False)
class Outcomes(Columns):
    """A row for each step of each relabelled window, window by window."""

    achieved: Any
    desired: Any
    truncated: Any
    next_info: dict[Any, Any]
    next_obs: Any  # only where a window may end early: by the time that is known, its rows may have left


def plan_of(hindsight: Any, layout: Layout, n_step: int) -> Plan:
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight must be None or a vecenv.Hindsight(reward_fn), got {hindsight!r}")
    achieved, desired = ([leaf for leaf in layout.leaves if leaf.path[:1] == (key,)] for key in (ACHIEVED, DESIRED))
    if not achieved or not desired:
        raise ValueError(
            f"hindsight needs a Dict observation with the keys {ACHIEVED!r} and {DESIRED!r}, but the buffer's leaves "
            f"are {[leaf.name for leaf in layout.leaves]}"
        )
    dtypes = {(leaf.path[1:], leaf.shape): leaf.dtype for leaf in desired}
    if dtypes.keys() != {(leaf.path[1:], leaf.shape) for leaf in achieved} or not all(
        _holds(dtypes[leaf.path[1:], leaf.shape], leaf.dtype) for leaf in achieved
    ):
        leaves = {leaf.name: (leaf.shape, str(leaf.dtype)) for leaf in achieved + desired}
        raise ValueError(f"hindsight needs a {DESIRED!r} that can hold an {ACHIEVED!r}, but they are {leaves}")
    return Plan(hindsight.strategy, float(hindsight.ratio), n_step > 1 and hindsight.terminated_fn is not None)


def _holds(target: np.dtype[Any], source: np.dtype[Any]) -> bool:
    return target == source or target.kind == source.kind == "f" or np.can_cast(source, target)


def draw_goals(
    store: Store, segments: Runs, rng: np.random.Generator, batch: Batch, plan: Plan, paths: Paths
) -> Outcomes:
    """Choose which rows of a fresh batch to relabel, and read what `relabel` needs. `paths` are `next_obs`'s."""
    rows = store.rows
    batch.relabelled = rng.random(len(batch)) < plan.ratio
    (start, cell, stop), steps = segments.locate(batch.id[batch.relabelled]), batch.steps[batch.relabelled]
    if plan.strategy == "final":
        chosen = stop - 1
    else:
        low = cell if plan.strategy == "future" else segments.first_stored(start, cell)
        chosen = low + (rng.random(len(low)) * (stop - low)).astype(np.int64)
    goals = rows.record.take(segments.cells[chosen.repeat(steps)] % rows.capacity)
    slots = segments.cells[stretches(cell, steps)] % rows.capacity
    records = rows.record.take(slots)
    return Outcomes(
        reading.observations(store, records, "next_obs", ACHIEVED),
        reading.observations(store, goals, "next_obs", ACHIEVED),
        records["truncated"].copy(),
        nest(rows.sparse.next_info.read(slots)),
        reading.some_observations(store, records, "next_obs", paths) if plan.may_shorten else None,
    )


def relabel(batch: Batch, outcomes: Outcomes, hindsight: Hindsight, gamma: float) -> Batch:
    """Finish a batch in place."""
    rows = batch.relabelled.nonzero()[0]
    if not len(rows):
        return batch
    lengths = steps = batch.steps[rows]
    starts = steps.cumsum() - steps
    time = np.arange(len(outcomes)) - starts.repeat(lengths)
    outcomes.desired = map_nest(_cast, batch.obs[DESIRED], outcomes.desired)
    batch.obs[DESIRED] = _put(batch.obs[DESIRED], rows, outcomes.desired, starts)
    rewards = _rewards(hindsight, outcomes, batch.reward.shape[1:])
    if hindsight.terminated_fn is not None:
        ended = _terminated(hindsight.terminated_fn, outcomes)
        steps = np.minimum(lengths, np.minimum.reduceat(np.where(ended, time, len(time)), starts) + 1)
        last, shortened = starts + steps - 1, steps < lengths
        batch.steps[rows], batch.terminated[rows], batch.truncated[rows] = steps, ended[last], outcomes.truncated[last]
        batch.discount[rows] = np.where(ended[last], 0, gamma**steps)
        if shortened.any():
            _end_at(batch, rows[shortened], outcomes, last[shortened])
            rewards = np.where(spread(time < steps.repeat(lengths), rewards), rewards, 0)
    batch.next_obs[DESIRED] = _put(batch.next_obs[DESIRED], rows, batch.obs[DESIRED], rows)
    if len(time) > len(rows):
        rewards = np.add.reduceat(rewards.astype(np.float32) * spread(gamma**time, rewards), starts)
    batch.reward[rows] = rewards
    return batch


def _rewards(hindsight: Hindsight, outcomes: Outcomes, shape: tuple[int, ...]) -> np.ndarray:
    goals = outcomes.achieved, outcomes.desired
    if hindsight.terminated_fn is not None:  # it is asked next, and `achieved -= desired` must not reach it
        goals = copy.deepcopy(goals)
    rewards = np.asarray(to_numpy(hindsight.reward_fn(*goals, outcomes.next_info)))
    rewards = rewards.astype(np.float64) if rewards.dtype == bool else rewards
    return per_row("the result of reward_fn", rewards, len(outcomes), shape)


def _terminated(function: GoalFunction, outcomes: Outcomes) -> np.ndarray:
    count = len(outcomes)
    ended = np.asarray(to_numpy(function(outcomes.achieved, outcomes.desired, outcomes.next_info)))
    if ended.shape == () and count > 1 and not ended:
        # Fetch's is always False. A maze's is one verdict on the whole batch, and so tells itself apart on one goal.
        one = outcomes[:1]
        if not np.any(to_numpy(function(one.desired, one.desired, one.next_info))):
            return np.zeros(count, bool)
    if ended.size != count or ended.shape[:1] not in ((count,), ()) or not ((ended == 0) | (ended == 1)).all():
        raise ValueError(
            f"terminated_fn must return one True or False for each of the {count} rows that it is given, got "
            f"{ended.dtype} of shape {ended.shape}; compare along the last axis, as in np.linalg.norm(a - b, axis=-1)"
        )
    return ended.reshape(count).astype(bool)


def _end_at(batch: Batch, rows: np.ndarray, outcomes: Outcomes, last: np.ndarray) -> None:
    """Give some windows the `next_obs` and `next_info` of an earlier step."""
    batch.next_obs = _put(batch.next_obs, rows, outcomes.next_obs, last)
    shapes, picks = [(len(batch),), (len(outcomes),)], np.arange(len(batch))
    picks[rows] = len(batch) + last
    flats = [flatten("next_info", each.next_info, (len(each),)) for each in (batch, outcomes)]
    batch.next_info = nest(sliced(joined(flats, shapes), picks))


def _put(target: Any, rows: np.ndarray, source: Any, picks: np.ndarray) -> Any:
    """`target[rows] = source[picks]` in every leaf."""

    def put(leaf: Any, other: Any) -> Any:
        if not isinstance(leaf, Items):
            leaf[rows] = other[picks]
            return leaf
        items = object_array(leaf)
        items[rows] = detached(object_array(other)[picks])
        return Items(items)

    return map_nest(put, target, source)


def _cast(like: Any, goal: Any) -> Any:
    """To the dtype of the desired goal, so that a reward is that of the goal which the learner sees."""
    return goal.astype(like.dtype, copy=False) if isinstance(like, np.ndarray) else goal
