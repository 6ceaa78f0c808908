"""Cutting a rollout's unread rows into sequences. A row that `take` has handed over has a count of `uses`."""

from __future__ import annotations

import numpy as np

from vecenv.buffers.store.lineage import climb
from vecenv.buffers.store.rows import Rows, action_fields, opaque
from vecenv.buffers.store.store import Store
from vecenv.buffers.store.streams import Streams


def unread(rows: Rows) -> np.ndarray:
    ids = np.arange(rows.oldest, rows.end, dtype=np.int64)
    return ids[rows.uses[ids % rows.capacity] == 0] if rows.any_drawn else ids


def unrolls(store: Store, length: int, cross: bool) -> np.ndarray:
    """The ids of all unread rows, shaped `[sequences, length]` and oldest first. Each run's last ends in -1s.

    If no run has `length` rows, it is only as wide as the longest.
    """
    ids = unread(store.rows)
    records, places = store.rows.record.take(ids % store.rows.capacity), np.arange(len(ids))
    parents = ids.searchsorted(records["previous"])
    parents = np.where((ids[parents] == records["previous"]) & (cross | ~records["first"]), parents, places)
    if cross:
        _join_at_cuts(store, ids, records, parents)
    tops, depths = climb(parents)
    order = np.lexsort((depths, tops))
    ids, times = ids[order], depths[order] % length
    step_id = np.full((np.count_nonzero(times == 0), times.max(initial=0) + 1), -1, np.int64)
    step_id[(times == 0).cumsum() - 1, times] = ids
    return step_id[step_id[:, 0].argsort()]


def _join_at_cuts(store: Store, ids: np.ndarray, records: np.ndarray, parents: np.ndarray) -> None:
    """Where no stream will go on from a row, the next segment of its env does."""
    live = np.concatenate([records["previous"], *_links(store)])
    heads, tails = (records["previous"] < 0).nonzero()[0], np.isin(ids, live, invert=True).nonzero()[0]
    places, is_tail = np.concatenate([heads, tails]), np.arange(len(heads) + len(tails)) >= len(heads)
    order = np.lexsort((is_tail, places, records["env_id"][places]))
    places, is_tail, env_ids = places[order], is_tail[order], records["env_id"][places[order]]
    joined = is_tail[:-1] & ~is_tail[1:] & (env_ids[:-1] == env_ids[1:])
    parents[places[1:][joined]] = places[:-1][joined]


def _links(store: Store) -> list[np.ndarray]:
    """Views of the ids that streams will go on from."""
    return [source.field["previous"] for source in store.sources if isinstance(source, Streams)]


def remove(store: Store, ids: np.ndarray, most_held: int) -> None:
    """Hand rows over. Their memory is freed once no older row is unread, or more than `most_held` wait for that."""
    rows = store.rows
    rows.any_drawn, rows.uses[ids % rows.capacity] = True, 1
    left = unread(rows)
    if len(left) and rows.end - left[0] - len(left) > max(most_held, len(left)):
        left = _renewed(store, left)
    rows.evict(int(left[0]) if len(left) else rows.end)


def _renewed(store: Store, ids: np.ndarray) -> np.ndarray:
    """Move rows to the ring's new end, so that the last steps of an env that has stopped hold no others back."""
    rows, slots, end = store.rows, ids % store.rows.capacity, store.rows.end
    records = rows.record.take(slots)
    for previous in (records["previous"], *_links(store)):
        moved = np.isin(previous, ids)
        previous[moved] = end + ids.searchsorted(previous[moved])
    actions = {name: rows.field[name][slots] for name in action_fields(store.actions)}
    store.commit(opaque(records), actions, [table.view(slots) for table in rows.sparse], None)
    return np.arange(end, rows.end, dtype=np.int64)
