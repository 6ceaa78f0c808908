"""Turning stored rows into batches."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.buffers.batch import Batch, Timesteps, nested
from vecenv.buffers.columns.flat import either, nest, with_keys_of
from vecenv.buffers.columns.values import blank, detached, spread
from vecenv.buffers.store.lineage import lineage_of
from vecenv.buffers.store.runs import Runs
from vecenv.buffers.store.store import Store

GAMMA = 0.99


def transitions(store: Store, ids: np.ndarray, n_step: int = 1, gamma: float = GAMMA) -> Batch:
    slots = ids % store.rows.capacity
    records = store.rows.record.take(slots)
    batch = windows(store, ids, slots, records, None, n_step, gamma)
    batch.lineage = lineage_of(ids, records)  # type: ignore[misc]
    return batch


def windows(
    store: Store,
    ids: np.ndarray,
    slots: np.ndarray,
    records: np.ndarray,
    weight: np.ndarray | None,
    n_step: int,
    gamma: float,
) -> Batch:
    """The n-step transitions that start at `ids`, whose slots and records the caller has at hand.

    With m <= n_step steps taken, reward = r[0] + gamma * r[1] + ... + gamma ** (m - 1) * r[m - 1].
    """
    rows, count = store.rows, len(ids)
    if weight is None:
        weight = np.empty(count, np.float32)
        weight.fill(1)
    if n_step == 1:
        steps = np.empty(count, np.int64)
        steps.fill(1)
        batch = _gather(store, slots, records, slots, records, None)
        batch.discount = np.array((gamma, 0), np.float32).take(batch.terminated.view(np.uint8))
    else:
        path = rows.walk(ids, n_step - 1)
        if store.team:
            _end_where_an_agent_leaves(store, path)
        taken, path_slots = path >= 0, path % rows.capacity
        steps = taken.sum(axis=0, dtype=np.int64)
        last = path_slots[steps - 1, np.arange(count)]
        batch = _gather(store, slots, records, last, rows.record.take(last), None)
        powers = gamma ** np.arange(len(path) + 1.0)
        rewards = rows.field["reward"][path_slots]
        rewards = np.where(spread(taken, rewards), rewards, 0) * spread(powers[:-1], rewards)
        batch.reward = rewards.sum(axis=0).astype(np.float32)
        batch.discount = np.where(batch.terminated, 0, powers[steps]).astype(np.float32)
    batch.id, batch.steps, batch.weight = ids, steps, weight
    return batch


def _end_where_an_agent_leaves(store: Store, path: np.ndarray) -> None:
    """So that `next_obs` has that agent's flag and last observation, which later ones lack."""
    records = store.rows.record.take(np.where(path < 0, path[0], path)[:-1] % store.rows.capacity)
    left = observations(store, records, "next_obs", "terminated") | observations(
        store, records, "next_obs", "truncated"
    )
    path[1:][np.logical_or.accumulate(left.any(axis=-1), axis=0)] = -1


def sequences(
    store: Store,
    ids: np.ndarray,
    weight: np.ndarray | None,
    length: int,
    burn_in: int,
    cross: bool,
    gamma: float,
    padding: str = "zero",
) -> Batch:
    """The sequences whose first learned steps are `ids`. Padding is zeros, or with "edge" the nearest real step."""
    rows = store.rows
    step_id = np.full((len(ids), burn_in + length), -1)
    ahead, behind = rows.walk(ids, length - 1, cross=cross), rows.walk(ids, burn_in, backward=True, cross=cross)
    step_id[:, burn_in : burn_in + len(ahead)] = ahead.T
    step_id[:, burn_in + 1 - len(behind) : burn_in + 1] = behind[::-1].T
    mask = step_id >= 0
    earliest, latest = np.where(behind < 0, ids, behind).min(axis=0), ahead.max(axis=0)
    nearest = np.where(np.arange(burn_in + length) < burn_in, earliest[:, None], latest[:, None])
    slots = np.where(mask, step_id, nearest) % rows.capacity
    records = rows.record.take(slots)
    batch = _gather(store, slots, records, slots, records, None if padding == "edge" else mask)
    batch.discount = np.where(mask & ~batch.terminated, gamma, 0).astype(np.float32)
    batch.id, batch.steps = ids, mask.astype(np.int64)
    batch.weight = np.ones(len(ids), np.float32) if weight is None else weight
    batch.step_id, batch.mask, batch.first = step_id, mask, records["first"] & mask
    batch.learn_mask = mask & (np.arange(burn_in + length) >= burn_in)
    return batch


def timesteps(store: Store, runs: Runs, ids: np.ndarray, weight: np.ndarray | None, length: int) -> Timesteps:
    """The timesteps that start at the `obs` of `ids`, which have room for them."""
    rows, (_, cell, _) = store.rows, runs.locate(ids)
    cells = runs.cells[cell[:, None] + np.arange(length)]
    last = cells < 0
    row_ids = np.where(last, ~cells, cells)  # a last entry is the `next_obs` of the row before it
    slots = row_ids % rows.capacity
    records = rows.record.take(slots)
    for pool in store.pools:
        records[pool.obs_field][last] = records[pool.next_field][last]
    first, actions = records["first"] & ~last, [detached(column.take(slots, 0)) for column in rows.actions]
    reward = rows.field["reward"][np.where(last, row_ids, records["previous"]) % rows.capacity]
    blank(reward, first)
    for column in actions:
        blank(column, last)
    infos, next_infos, extras = rows.sparse
    return Timesteps(
        obs=observations(store, records, "obs"),
        action=nested(store.actions, actions),
        reward=reward,
        first=first,
        last=last,
        terminal=last & records["terminated"],
        step_id=np.where(last, -1, cells),
        env_id=records["env_id"].copy(),
        id=ids,
        weight=np.ones(len(ids), np.float32) if weight is None else weight,
        info=nest(either(infos.read(slots, ~last), next_infos.read(slots, last), slots.shape)),
        extras=nest(extras.read(slots, ~last)),
    )


def observations(store: Store, records: np.ndarray, side: str, key: Any = None) -> Any:
    """Some rows' "obs" or "next_obs", or only what that has under one top-level key."""
    leaves = store.observations.leaves
    columns: list[Any] = [None] * len(leaves)
    for pool in store.pools:
        indices = records[pool.obs_field if side == "obs" else pool.next_field]
        for place, storage in pool.members:
            if key is None or leaves[place].path[0] == key:
                columns[place] = storage.take(indices)
    obs = _nested_observations(store, columns)
    return obs if key is None else obs[key]


def _nested_observations(store: Store, columns: list[Any]) -> Any:
    """Columns as the pools gave them, in their space's shapes and nesting. One that was not read is None."""
    for group in store.split:
        if columns[place := group.places[0]] is not None:
            columns[place] = group.joined(columns[place], store.observations.leaves[place])
    return nested(store.observations, columns)


def drafted(store: Store, drafts: np.ndarray) -> Any:
    """The observations that some streams' next rows will start from."""
    layout = store.observations
    return layout.batch(layout.columns(observations(store, drafts, "obs"), len(drafts)))


def _gather(
    store: Store, slots: np.ndarray, records: np.ndarray, last: np.ndarray, ends: np.ndarray, valid: np.ndarray | None
) -> Batch:
    """What comes straight from the first row of each window (`slots`, `records`) and its last (`last`, `ends`)."""
    rows = store.rows
    obs: list[Any] = [None] * len(store.observations.leaves)
    next_obs = obs.copy()
    for pool in store.pools:
        before, after = records[pool.obs_field], ends[pool.next_field]
        for place, storage in pool.members:
            obs[place], next_obs[place] = storage.take_pair(before, after)
    actions = [detached(column.take(slots, 0)) for column in rows.actions]
    reward, env_id = records["reward"].copy(), records["env_id"].copy()
    terminated, truncated = ends["terminated"].copy(), ends["truncated"].copy()
    if valid is not None and not valid.all():
        for column in (*obs, *next_obs, *actions, reward, env_id, terminated, truncated):
            blank(column, ~valid)
    batch = Batch(
        _nested_observations(store, obs),
        nested(store.actions, actions),
        reward,
        _nested_observations(store, next_obs),
        terminated,
        truncated,
    )
    batch.env_id = env_id
    infos, next_infos, extras = rows.sparse
    if infos.columns or next_infos.columns:
        info, next_info = infos.read(slots, valid), next_infos.read(last, valid)
        batch.info = nest(with_keys_of(info, next_info, slots.shape))
        batch.next_info = nest(with_keys_of(next_info, info, slots.shape))
    if extras.columns:
        batch.extras = nest(extras.read(slots, valid))
    return batch
