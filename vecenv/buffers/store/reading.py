"""Turning stored rows into batches. Of the large fields, only those in `fields` are built."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from vecenv.buffers.batch import Batch, Timesteps, nested
from vecenv.buffers.columns.fields import TRANSITIONS, Fields, Paths, covers, pruned
from vecenv.buffers.columns.flat import Flat, either, nest, with_keys_of
from vecenv.buffers.columns.values import blank, detached, spread
from vecenv.buffers.store.lineage import lineage_of
from vecenv.buffers.store.runs import Runs
from vecenv.buffers.store.sparse import SparseColumns
from vecenv.buffers.store.store import Store

GAMMA = 0.99
_NONE: Paths = frozenset()


def transitions(
    store: Store, ids: np.ndarray, n_step: int = 1, gamma: float = GAMMA, fields: Fields = TRANSITIONS
) -> Batch:
    slots = ids % store.rows.capacity
    records = store.rows.record.take(slots)
    batch = windows(store, ids, slots, records, n_step, gamma, fields)
    batch.weight = np.ones(len(ids), np.float32)
    if "obs" in fields and "next_obs" in fields:
        batch.lineage = lineage_of(ids, records)  # type: ignore[misc]
    return batch


def windows(
    store: Store,
    ids: np.ndarray,
    slots: np.ndarray,
    records: np.ndarray,
    n_step: int,
    gamma: float,
    fields: Fields,
    valid: np.ndarray | None = None,
) -> Batch:
    """The n-step transitions that start at `ids`, of any shape. Those that are not `valid` are zeros.

    With m <= n_step steps taken, reward = r[0] + gamma * r[1] + ... + gamma ** (m - 1) * r[m - 1].
    """
    if n_step == 1:
        last, ends, reward, steps = slots, records, records["reward"].copy(), np.empty(ids.shape, np.int64)
        steps.fill(1)
        terminated = records["terminated"].copy()
        discount = _discounts(gamma).take(terminated)
    else:
        last, reward, steps, powers = _looking_ahead(store, ids, n_step, gamma)
        ends = store.rows.record.take(last)
        terminated = ends["terminated"].copy()
        discount = np.where(terminated, 0, powers[steps]).astype(np.float32)
    obs, next_obs = _observation_pair(store, records, ends, fields, valid)
    action = _actions(store, slots, fields["action"], valid) if "action" in fields else None
    truncated, env_id = ends["truncated"].copy(), records["env_id"].copy()
    batch = Batch(obs, action, reward, next_obs, terminated, truncated, discount, steps, None, ids, env_id)
    if "version" in fields:
        batch.version = records["version"].copy()
    if "first" in fields:
        batch.first = records["first"].copy()
    if valid is not None:
        _blank_outside(valid, [reward, terminated, truncated, env_id, batch.version])
    infos, next_infos, extras = store.rows.sparse
    if infos.columns or next_infos.columns:
        info = _sparse(infos, slots, valid, fields.get("info", _NONE))
        next_info = _sparse(next_infos, last, valid, fields.get("next_info", _NONE))
        batch.info = nest(with_keys_of(info, next_info, slots.shape))
        batch.next_info = nest(with_keys_of(next_info, info, slots.shape))
    if extras.columns and "extras" in fields:
        batch.extras = nest(_sparse(extras, slots, valid, fields["extras"]))
    return batch


@functools.lru_cache(8)
def _discounts(gamma: float) -> np.ndarray:
    return np.array((gamma, 0), np.float32)


def _looking_ahead(store: Store, ids: np.ndarray, n_step: int, gamma: float) -> tuple[np.ndarray, ...]:
    """Each window's last slot, its reward and its steps; and the powers of gamma."""
    rows, shape = store.rows, ids.shape
    path = rows.walk(ids.ravel(), n_step - 1)
    if store.team:
        _end_where_an_agent_leaves(store, path)
    taken, slots = path >= 0, path % rows.capacity
    steps = taken.sum(axis=0, dtype=np.int64)
    last, powers = slots[steps - 1, np.arange(ids.size)], gamma ** np.arange(len(path) + 1.0)
    rewards = rows.field["reward"][slots]
    reward = (np.where(spread(taken, rewards), rewards, 0) * spread(powers[:-1], rewards)).sum(axis=0)
    if len(shape) > 1:
        last, reward, steps = last.reshape(shape), reward.reshape(shape + reward.shape[1:]), steps.reshape(shape)
    return last, reward.astype(np.float32), steps, powers


def _end_where_an_agent_leaves(store: Store, path: np.ndarray) -> None:
    """So that `next_obs` has that agent's flag and last observation, which later ones lack."""
    records = store.rows.record.take(np.where(path < 0, path[0], path)[:-1] % store.rows.capacity)
    terminated, truncated = (observations(store, records, "next_obs", key) for key in ("terminated", "truncated"))
    path[1:][np.logical_or.accumulate((terminated | truncated).any(axis=-1), axis=0)] = -1


def around(store: Store, ids: np.ndarray, length: int, burn_in: int, cross: bool) -> np.ndarray:
    """The ids of the sequences that have `ids` at time `burn_in`, with -1 where a stream has no row."""
    rows, step_id = store.rows, np.full((len(ids), burn_in + length), -1, np.int64)
    ahead, behind = rows.walk(ids, length - 1, cross=cross), rows.walk(ids, burn_in, backward=True, cross=cross)
    step_id[:, burn_in : burn_in + len(ahead)] = ahead.T
    step_id[:, burn_in + 1 - len(behind) : burn_in + 1] = behind[::-1].T
    return step_id


def sequences(
    store: Store, step_id: np.ndarray, burn_in: int, n_step: int, gamma: float, fields: Fields, edge: bool = False
) -> Batch:
    """The sequences of these rows. Padding is zeros, or with `edge` the nearest real step."""
    mask, learned = step_id >= 0, np.arange(step_id.shape[1]) >= burn_in
    padding = step_id[:, burn_in, None]  # any row will do where it is blanked
    if edge:
        padding = np.where(learned, step_id.max(1, keepdims=True), np.where(mask, step_id, padding).min(1)[:, None])
    ids = np.where(mask, step_id, padding)
    slots, valid = ids % store.rows.capacity, None if edge or mask.all() else mask
    records = store.rows.record.take(slots)
    batch = windows(store, ids, slots, records, n_step, gamma, fields, valid)
    batch.discount *= mask
    batch.steps *= mask
    batch.id, batch.weight = step_id[:, burn_in].copy(), np.ones(len(mask), np.float32)
    batch.step_id, batch.mask, batch.learn_mask, batch.first = step_id, mask, mask & learned, records["first"] & mask
    return batch


def timesteps(store: Store, runs: Runs, ids: np.ndarray, length: int, fields: Fields) -> Timesteps:
    """The timesteps that start at the `obs` of `ids`, which have room for them."""
    rows, (_, cell, _) = store.rows, runs.locate(ids)
    cells = runs.cells[cell[:, None] + np.arange(length)]
    last = cells < 0
    stepped = ~last
    row_ids = np.where(last, ~cells, cells)  # a last entry is the `next_obs` of the row before it
    slots = row_ids % rows.capacity
    records = rows.record.take(slots)
    for pool in store.pools:
        records[pool.obs_field][last] = records[pool.next_field][last]
    first = records["first"] & stepped
    reward = rows.field["reward"][np.where(last, row_ids, records["previous"]) % rows.capacity]
    blank(reward, first)
    (infos, next_infos, extras), keys = rows.sparse, fields.get("info", _NONE)
    return Timesteps(
        obs=some_observations(store, records, "obs", fields["obs"]) if "obs" in fields else None,
        action=_actions(store, slots, fields["action"], stepped) if "action" in fields else None,
        reward=reward,
        first=first,
        last=last,
        terminal=last & records["terminated"],
        step_id=np.where(last, -1, cells),
        env_id=records["env_id"].copy(),
        id=ids,
        weight=None,
        info=nest(either(_sparse(infos, slots, stepped, keys), _sparse(next_infos, slots, last, keys), slots.shape)),
        extras=nest(_sparse(extras, slots, stepped, fields.get("extras", _NONE))),
        version=records["version"].copy() if "version" in fields else None,
    )


def observations(store: Store, records: np.ndarray, side: str, key: Any) -> Any:
    """What some rows' "obs" or "next_obs" has under one top-level key."""
    return some_observations(store, records, side, frozenset([(key,)]))[key]


def drafted(store: Store, drafts: np.ndarray) -> Any:
    """The observations that some streams' next rows will start from."""
    layout = store.observations
    return layout.batch(layout.columns(some_observations(store, drafts, "obs", None), len(drafts)))


def some_observations(store: Store, records: np.ndarray, side: str, paths: Paths) -> Any:
    return _observation_pair(store, records, records, {side: paths}, None)[side != "obs"]


def _observation_pair(
    store: Store, records: np.ndarray, ends: np.ndarray, fields: Fields, valid: np.ndarray | None
) -> tuple[Any, Any]:
    """The `obs` of `records` and the `next_obs` of `ends`, each None unless it is in `fields`."""
    layout, paths, next_paths = store.observations, fields.get("obs", _NONE), fields.get("next_obs", _NONE)
    obs: list[Any] = [None] * len(layout.leaves)
    next_obs, whole = obs.copy(), paths is None and next_paths is None
    for pool in store.pools:
        before, after = records[pool.obs_field], ends[pool.next_field]
        for place, storage in pool.members:
            wanted = whole or covers(paths, layout.leaves[place].path)
            if whole or covers(next_paths, layout.leaves[place].path):
                obs[place], next_obs[place] = (
                    storage.take_pair(before, after) if wanted else (None, storage.take(after))
                )
            elif wanted:
                obs[place] = storage.take(before)
    if valid is not None:
        _blank_outside(valid, obs + next_obs)
    for group in store.split:
        for columns in (obs, next_obs):
            if columns[place := group.places[0]] is not None:
                columns[place] = group.joined(columns[place], layout.leaves[place])
    if whole:
        return nested(layout, obs), nested(layout, next_obs)
    return (
        pruned(nested(layout, obs), paths) if "obs" in fields else None,
        pruned(nested(layout, next_obs), next_paths) if "next_obs" in fields else None,
    )


def _actions(store: Store, slots: np.ndarray, paths: Paths, valid: np.ndarray | None) -> Any:
    columns = [detached(column.take(slots, 0)) for column in store.rows.actions]
    if valid is not None:
        _blank_outside(valid, columns)
    return nested(store.actions, columns) if paths is None else pruned(nested(store.actions, columns), paths)


def _sparse(table: SparseColumns, slots: np.ndarray, valid: np.ndarray | None, paths: Paths) -> Flat:
    return {key: table.read_column(key, slots, valid) for key in table.columns if covers(paths, key[0])}


def _blank_outside(valid: np.ndarray, columns: list[Any]) -> None:
    outside = ~valid if len(columns) == 1 else (~valid).nonzero()  # indices are quicker to use again
    for column in columns:
        if column is not None:
            blank(column, outside)
