"""Which row goes on from which: among steps that are being added, and among those that come from another buffer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vecenv.buffers.store.rows import MID_EPISODE

OWN_STREAM, CUT = 0, -1


class Links(NamedTuple):
    """What some rows' old buffer knew of them. A link holds only if the observations still bear it out."""

    back: np.ndarray  # how many rows back the row before is; or `CUT`; or `OWN_STREAM`, for each env's first
    midway: np.ndarray  # no reset gave its obs, so a segment that starts here is not a whole episode


def lineage_of(ids: np.ndarray, records: np.ndarray) -> np.ndarray:
    """What a batch carries to another buffer, shaped [rows, 3]."""
    return np.array([ids, records["previous"], records["first"]]).T


def links_of(lineage: np.ndarray, env_ids: np.ndarray, done: np.ndarray) -> Links:
    """The batch may hold any choice of rows, in any order, from several buffers."""
    (ids, previous, first), places = lineage.T, np.arange(len(lineage))
    parents = _latest_before(ids, previous)
    found = ((parents >= 0) & (env_ids[parents] == env_ids)).nonzero()[0]
    found = found[np.unique(parents[found], return_index=True)[1]]  # a row has one successor
    earlier, _ = order_by_env(env_ids)
    back, midway = np.where(earlier < 0, OWN_STREAM, CUT), (first == 0) | (previous == MID_EPISODE)
    # An episode follows the one before although some between are left out, and another buffer's rows are compared.
    follows = (earlier >= 0) & ~np.isin(earlier, parents[found])
    follows &= (done[earlier] & (previous >= 0)) | (ids <= ids[earlier])
    back[follows] = (places - earlier)[follows]
    back[found] = found - parents[found]
    midway[found] &= ~done[parents[found]]  # the caller has ended an episode there
    return Links(back, midway)


def in_turn(links: Links, env_ids: np.ndarray) -> Links:
    """For a destination that has one stream for each env id: cut the links that pass over a row of the same env."""
    nearest = np.arange(len(env_ids)) - order_by_env(env_ids)[0]
    return Links(np.where((links.back > 0) & (links.back != nearest), CUT, links.back), links.midway)


def order_by_env(env_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the row before it of the same env, or -1; and the last row of each env."""
    order = np.argsort(env_ids, kind="stable")
    same = env_ids[order[1:]] == env_ids[order[:-1]]
    earlier = np.full(len(env_ids), -1)
    earlier[order[1:][same]] = order[:-1][same]
    return earlier, order[np.append(~same, True)]


def climb(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For chains given as each member's parent (itself at the top): each member's top, and its distance from there."""
    distances = (parents != np.arange(len(parents))).astype(np.int64)
    while distances[parents].any():  # each pass doubles the distance covered
        distances, parents = distances + distances[parents], parents[parents]
    return parents, distances


def _latest_before(ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each place, the last one before it whose id is `wanted` there, or -1."""
    order, places = ids.argsort(kind="stable"), np.arange(len(ids))
    ranked = ids[order]
    keys = ranked.searchsorted(ranked) * len(ids) + order  # ascending: by id, then by place
    found = order[keys.searchsorted(ranked.searchsorted(wanted) * len(ids) + places) - 1]
    return np.where((ids[found] == wanted) & (found < places), found, -1)
