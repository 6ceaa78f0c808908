"""Running means and variances of observations, applied as they are used and never to what is stored."""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecenv.arguments import number
from vecenv.buffers.columns.memory import assign_together
from vecenv.data import states
from vecenv.data.layout import Layout, Leaf, Misfit, path_name
from vecenv.data.tensors import is_tensor, to_numpy

_FULL_SHARES = 64  # in a state; older ones are only counts, as every task of a long run may add one
_EPS = 1e-8  # added to the variance, as in Gymnasium's wrappers


class _Moments(NamedTuple):
    """Never changed, only replaced whole: a policy in another thread sees all of an update or none."""

    seen: float
    means: list[np.ndarray]
    variances: list[np.ndarray]


class Normalizer:
    """`(obs - mean) / sqrt(var + 1e-8)` as float32, clipped to `±clip` (None: not at all).

    It scales every float leaf, or the leaves in `keys`: names such as "robot/joints", or "robot" for all under it.
    Other leaves pass through. Observations may have any leading axes. One thread updates it; any may call it.

    Notes:
    - Tensors stay tensors. An update with NaN is refused whole. Call it outside `jax.jit`, which would freeze it.
    - For `merge`, a state holds the figures of the latest 64 contributors. A merge that needs older ones is refused.
    """

    def __init__(
        self, observation_space: spaces.Space[Any], clip: float | None = 10.0, keys: Iterable[Any] | None = None
    ) -> None:
        self._layout = Layout(observation_space)
        self._clip = math.inf if clip is None else number("clip", clip, 0, above=True)
        self._places = _chosen(self._layout, keys)
        shapes = [leaf.shape for leaf in self._leaves]
        self._moments = _Moments(0.0, list(map(np.zeros, shapes)), list(map(np.ones, shapes)))
        # What each normalizer has counted in by `update`, under a name that no other one adds to. So of two versions
        # of a share the larger holds the smaller, and `merge` can tell what is new.
        self._shares: dict[str, _Moments] = {}
        self._own: tuple[int, str] | None = None  # the pid in which this one adds to a share, and its name

    @property
    def _leaves(self) -> list[Leaf]:
        return [self._layout.leaves[place] for place in self._places]

    def __repr__(self) -> str:
        return f"<Normalizer of {[leaf.name for leaf in self._leaves]}, after {self._moments.seen:.0f} observations>"

    def __call__(self, obs: Any) -> Any:
        """Scaled observations. Tensors stay tensors, on their device and with their gradient."""
        (_, means, variances), parts = self._moments, self._parts(obs, "normalize")
        for place, mean, variance in zip(self._places, means, variances, strict=True):
            parts[place] = _scaled(parts[place], mean, np.sqrt(variance + _EPS), self._clip)
        return self._layout.unflatten(parts)

    def update(self, obs: Any) -> None:
        """Count these observations in."""
        parts = self._parts(obs, "update")
        columns = [np.asarray(to_numpy(parts[place]), np.float64) for place in self._places]
        count = math.prod(_leading(columns[0].shape, self._leaves[0]))
        if not count:
            return
        columns = [column.reshape(count, *leaf.shape) for column, leaf in zip(columns, self._leaves, strict=True)]
        with np.errstate(invalid="ignore", over="ignore"):
            moments = _Moments(count, [each.mean(axis=0) for each in columns], [each.var(axis=0) for each in columns])
        self._checked("obs", moments)
        if self._own is None or self._own[0] != os.getpid():
            self._own = os.getpid(), str(secrets.randbits(52))
        name = self._own[1]
        share = _pooled(self._shares[name], moments) if name in self._shares else moments
        assign_together(self, _moments=_pooled(self._moments, moments), _shares=_with(self._shares, name, share))

    def merge(self, other: Normalizer) -> None:
        """Count in what another has seen and this one has not, however often they have loaded or merged each other."""
        if not isinstance(other, Normalizer):
            raise TypeError(f"other must be a vecenv.Normalizer, got {other!r}")
        self._read("other", other.state_dict())
        ours, theirs = ((own["_moments"], own["_shares"]) for own in (vars(self), vars(other).copy()))
        if (merged := _merged(*ours, theirs[1]) or _merged(*theirs, ours[1])) is None:
            raise ValueError(
                "other and this normalizer were loaded from states too far apart to tell what both have counted; "
                "load this one's state into other, and merge what it sees from then on"
            )
        if self._own is not None and merged[1][self._own[1]] is not self._shares[self._own[1]]:
            self._own = None
        assign_together(self, _moments=merged[0], _shares=merged[1])

    def state_dict(self) -> dict[str, Any]:
        """`count`, and `mean` and `var` by leaf name ("" without nesting): new float64 arrays, in plain dicts.

        `shares` has the same for each normalizer whose updates are counted in them, for `merge`.
        """
        own = vars(self).copy()  # of one moment, while another thread updates
        full = [(name, share) for name, share in own["_shares"].items() if share.means][-_FULL_SHARES:]
        shares = {name: self._written(share) for name, share in full}
        if older := [(int(name), share.seen) for name, share in own["_shares"].items() if name not in shares]:
            shares["older"] = {"counts": np.array(older, np.float64)}
        return self._written(own["_moments"]) | {"shares": shares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a copy of the figures of a normalizer of the same leaves, as arrays or tensors."""
        (total, shares), own = self._read_state("state", state), self._own
        if own is not None and (own[1] not in shares or shares[own[1]].seen != self._shares[own[1]].seen):
            own = None  # the longer version of its share may yet be merged somewhere
        if own is not None:
            shares[own[1]] = self._shares[own[1]]
        assign_together(self, _moments=total, _shares=shares, _own=own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _own=None)
        if "_shares" not in state:
            self._shares = _one_share(self._moments)

    def _written(self, moments: _Moments) -> dict[str, Any]:
        names = [leaf.name for leaf in self._leaves]
        return {
            "count": np.array(moments.seen, np.float64),
            "mean": dict(zip(names, map(np.array, moments.means), strict=True)),
            "var": dict(zip(names, map(np.array, moments.variances), strict=True)),
        }

    def _read_state(self, name: str, state: Any) -> tuple[_Moments, dict[str, _Moments]]:
        total = self._read(name, state)
        if "shares" not in state:
            return total, _one_share(total)
        if not isinstance(state["shares"], Mapping):
            raise ValueError(f"{name}['shares'] must be a dict, as state_dict() gives, got {state['shares']!r}")
        full = dict(state["shares"])
        counts = to_numpy(full.pop("older")["counts"]).tolist() if "older" in full else []
        older = {str(int(key)): _Moments(seen, [], []) for key, seen in counts}
        return total, older | {key: self._read(f"{name}['shares']", share) for key, share in full.items()}

    def _parts(self, obs: Any, phase: str) -> list[Any]:
        """One part for each leaf. Those to scale are checked, and have the same leading axes."""
        try:
            parts, leading = self._layout.flatten(obs), None
            for place, leaf in zip(self._places, self._leaves, strict=True):
                if not hasattr(parts[place], "shape"):
                    parts[place] = np.asarray(to_numpy(parts[place]))
                shape = tuple(parts[place].shape)
                leading = _leading(shape, leaf) if leading is None else leading
                if shape != leading + leaf.shape:
                    raise Misfit(
                        leaf.path, f"shape {leaf.shape}, after the same leading axes in every leaf", f"{shape}"
                    )
        except Misfit as misfit:
            raise misfit.named("obs", (), phase) from None
        return parts

    def _read(self, name: str, state: Any) -> _Moments:
        if not isinstance(state, Mapping) or state.keys() - {"shares"} != {"count", "mean", "var"}:
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"{name} must be a Normalizer's state_dict(), with count, mean and var, got {found}")
        shapes, figures = {leaf.name: leaf.shape for leaf in self._leaves}, []
        for kind in ("mean", "var"):
            if not isinstance(state[kind], Mapping):
                raise ValueError(f"{name}[{kind!r}] must be a dict of arrays by leaf name, with the shapes {shapes}")
            arrays = {key: np.array(to_numpy(value), np.float64) for key, value in state[kind].items()}
            if (theirs := {key: array.shape for key, array in arrays.items()}) != shapes:
                raise ValueError(f"{name} has a {kind} for the leaves {theirs}, but this normalizer's are {shapes}")
            figures.append([arrays[key] for key in shapes])
        return self._checked(name, _Moments(number("count", float(state["count"]), 0, 1e300), *figures))

    def _checked(self, name: str, moments: _Moments) -> _Moments:
        for leaf, mean, variance in zip(self._leaves, moments.means, moments.variances, strict=True):
            if not (np.isfinite(mean).all() and np.isfinite(variance).all() and (variance >= 0).all()):
                where = f" at {leaf.name!r}" if leaf.path else ""
                raise ValueError(f"{name}{where} has no finite mean and variance: look for NaN. Nothing was changed")
        return moments


def _pooled(old: _Moments, new: _Moments) -> _Moments:
    """A negative `new.seen` takes those observations out again."""
    if not new.seen:
        return old
    total = old.seen + new.seen
    before, after = old.seen / total, new.seen / total
    gaps = [theirs - ours for ours, theirs in zip(old.means, new.means, strict=True)]
    means = [mean + after * gap for mean, gap in zip(old.means, gaps, strict=True)]
    variances = [
        np.maximum(before * ours + after * theirs + before * after * gap * gap, 0)
        for ours, theirs, gap in zip(old.variances, new.variances, gaps, strict=True)
    ]
    return _Moments(total, means, variances)


def _merged(
    total: _Moments, shares: dict[str, _Moments], others: dict[str, _Moments]
) -> tuple[_Moments, dict[str, _Moments]] | None:
    """With what is new in `others`, or None if that takes a share of which only the count is left."""
    for name, theirs in others.items():
        ours = shares.get(name)
        if ours is None or theirs.seen > ours.seen:
            if not theirs.means or (ours is not None and not ours.means):
                return None
            total, shares = _pooled(total, theirs), _with(shares, name, theirs)
            if ours is not None:
                total = _pooled(total, ours._replace(seen=-ours.seen))
    return total, shares


def _with(shares: dict[str, _Moments], name: str, share: _Moments) -> dict[str, _Moments]:
    """A copy that has this share as its newest."""
    shares = shares.copy()
    shares.pop(name, None)
    return shares | {name: share}


def _one_share(total: _Moments) -> dict[str, _Moments]:
    """For figures that come without shares. All who load them give it the same name."""
    return {str(int(total.seen) % 2**20 << 32 | states.checksum(list(total))): total} if total.seen else {}


def _chosen(layout: Layout, keys: Any) -> list[int]:
    """The places of the leaves to scale."""
    leaves, names = layout.leaves, [leaf.name for leaf in layout.leaves]
    if keys is None:
        places = {place for place, leaf in enumerate(leaves) if leaf.dtype.kind == "f"}
    elif isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be None or a list of leaves' names, such as {names[:1]}, got {keys!r}")
    else:
        places = set()
        above = [{path_name(leaf.path[:depth]) for depth in range(len(leaf.path) + 1)} for leaf in leaves]
        for key in keys:
            under = [place for place, own in enumerate(above) if str(key) in own]
            if not under or not all(leaves[place].fixed for place in under):
                raise ValueError(f"keys names {key!r}, which is not numbers of a fixed shape; the leaves are {names}")
            places.update(under)
    if not places:
        raise ValueError(
            f"there is no float leaf to normalize, and keys={keys!r} names no other; the leaves are {names}"
        )
    if len({names[place] for place in places}) < len(places):
        raise ValueError(f"two of the leaves {names} have one name, so a state could not tell them apart; rename one")
    return sorted(places)


def _leading(shape: tuple[int, ...], leaf: Leaf) -> tuple[int, ...]:
    return shape[: max(len(shape) - len(leaf.shape), 0)]


def _scaled(value: Any, mean: np.ndarray, deviation: np.ndarray, clip: float) -> Any:
    """In float64 where the library has it, since a mean may be far larger than the deviation."""
    if is_tensor(value):
        value = value.float() if value.device.type == "mps" else value.double()
        return ((value - value.new_tensor(mean)) / value.new_tensor(deviation)).clamp(-clip, clip).float()
    return ((value - mean) / deviation).clip(-clip, clip).astype(np.float32)
