"""The arguments of a runner's calls, checked before anything is sent: factories, actions, seeds and masks."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from vecenv import arguments
from vecenv.data.layout import Layout, Leaf, Misfit
from vecenv.data.packing import Packed, Packer
from vecenv.data.tensors import to_numpy
from vecenv.envs.arguments import ActionPart
from vecenv.envs.results import ACTION_ITEMSIZE

EnvIds = Sequence[int] | np.ndarray | None

_MOST_ENVS = 2**20

# dtype -> its name, for those that fit the block
SHAREABLE = {np.dtype(c): np.dtype(c).str for c in "?bhilqBHILQefd" if np.dtype(c).itemsize <= ACTION_ITEMSIZE}


def check_actions(layout: Layout, actions: Any, ids: Sequence[int]) -> list[np.ndarray | list[Any]]:
    """For each leaf, a numeric array or a list, with one row for each id. The caller's dtypes are kept."""
    if layout.nested and not isinstance(actions, Iterable):
        raise TypeError(f"actions must be a batch with one row for each of {len(ids)} envs, got {actions!r}")
    try:
        return [_check(leaf, part, len(ids)) for leaf, part in zip(layout.leaves, layout.flatten(actions), strict=True)]
    except Misfit as misfit:
        raise misfit.named("action", ids, "step") from None


def _check(leaf: Leaf, part: Any, rows: int) -> np.ndarray | list[Any]:
    if leaf.fixed and hasattr(part, "__array__"):
        part = np.asarray(to_numpy(part))
    name = f"actions[{leaf.name!r}]" if leaf.path else "actions"
    if not isinstance(part, Iterable) or isinstance(part, (str, bytes, Mapping)) or getattr(part, "ndim", 1) == 0:
        raise TypeError(f"{name} must be a batch with one row for each of {rows} envs, got {part!r}")
    if not (leaf.fixed and isinstance(part, np.ndarray) and part.dtype in SHAREABLE):
        part = list(part)
    if len(part) != rows:
        raise ValueError(f"{name} has {len(part)} rows for {rows} envs. Give one for each, or name them with env_ids")
    if isinstance(part, np.ndarray):
        if part.shape[1:] != leaf.shape and rows:
            raise Misfit(leaf.path, f"shape {leaf.shape} for each env", f"shape {part.shape[1:]}")
    elif leaf.fixed:
        for row, item in enumerate(part):
            if leaf.shape or not isinstance(item, (int, float)):
                part[row] = _check_item(leaf, to_numpy(item), row)
    return list(part) if not rows else part  # type: ignore[no-any-return]


def _check_item(leaf: Leaf, item: Any, row: int) -> Any:
    try:
        array = np.asarray(item)
    except ValueError:  # its parts differ in length
        raise Misfit(leaf.path, f"shape {leaf.shape}", repr(item), row) from None
    if array.dtype.kind not in "biuf" and not all(isinstance(one, numbers.Number | np.bool_) for one in array.flat):
        raise Misfit(leaf.path, "numbers", repr(item), row)
    if array.shape != leaf.shape:
        raise Misfit(leaf.path, f"shape {leaf.shape}", f"shape {array.shape}", row)
    return item


def action_parts(columns: list[Any], rows: slice | list[int], shared: bool, pack: Packer) -> tuple[ActionPart, ...]:
    """What one group receives for these rows of the columns."""
    parts: list[Any] = []
    for column in columns:
        if isinstance(column, np.ndarray):
            dtype = SHAREABLE[column.dtype]
            parts.append(dtype if shared else (dtype, column[rows].tobytes()))
            continue
        try:
            parts.append((None, pack(column[rows] if isinstance(rows, slice) else [column[row] for row in rows])))
        except Exception as error:
            raise TypeError(f"the actions cannot be pickled for the workers ({error}); nothing was stepped") from error
    return tuple(parts)


def seeds_by_env(seed: Any, ids: Sequence[int]) -> dict[int, int | None]:
    if seed is None:
        return dict.fromkeys(ids)
    if isinstance(seed, np.random.SeedSequence):
        # Env i gets the i-th child, as from spawn(), which would change the caller's object.
        children = (
            np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, i), pool_size=seed.pool_size) for i in ids
        )
        return {i: int(child.generate_state(1)[0]) for i, child in zip(ids, children, strict=True)}
    if isinstance(seed, (str, bytes)) or not (isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0):
        base = arguments.integer("seed", seed, 0)
        return {i: base + i for i in ids}
    if len(seed) != len(ids):
        # Programs match this message, so it is worded as Gymnasium's.
        raise ValueError(
            f"If seeds are passed as a list the length must match num_envs={len(ids)} but got length={len(seed)}."
        )
    return {i: None if one is None else arguments.integer("seed", one, 0) for i, one in zip(ids, seed, strict=True)}


def check_options(options: Any) -> str | None:
    """Refuse a number, as Gymnasium does. Of any other object that is no dict, returns what to say if an env fails."""
    if options is None or isinstance(options, Mapping):
        return None
    problem = f"options must be None or a dict, got {options!r}"
    if isinstance(options, numbers.Number):
        raise TypeError(f"{problem}. For a seed, write reset(seed=...)")
    return problem


def options_by_env(options: Any, ids: Sequence[int]) -> dict[int, Any] | None:
    """Each env's own options, where they come as a list of dicts and Nones."""
    options = options.tolist() if isinstance(options, np.ndarray) else options
    if not isinstance(options, (list, tuple)) or not all(isinstance(one, Mapping | None) for one in options):
        return None
    if any(one and "reset_mask" in one for one in options):
        raise ValueError("'reset_mask' cannot be among one env's own options. Name the envs with env_ids")
    return spread("options", options, list(ids), broadcast=False)


def split_reset_mask(options: Any, num_envs: int) -> tuple[np.ndarray | None, Any]:
    """`options["reset_mask"]`, checked, and the other options. The caller's dict is left as it is."""
    if not isinstance(options, dict) or "reset_mask" not in options:
        return None, options
    mask, name = options["reset_mask"], "`options['reset_mask']`"
    # Programs match these messages, so they are worded as Gymnasium's.
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape `({num_envs},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}")
    return mask, {key: value for key, value in options.items() if key != "reset_mask"}


def check_num_envs(num_envs: Any) -> int:
    count = arguments.integer("num_envs", num_envs)
    if count > _MOST_ENVS:
        raise ValueError(
            f"num_envs must be at most {_MOST_ENVS}, got {count}. Each env is an object of its own, and building so "
            "many would take minutes and gigabytes. Use fewer envs, and more steps of each"
        )
    return count


def check_factories(env_fns: Any) -> list[Callable[[], Any]]:
    if not isinstance(env_fns, Iterable) or isinstance(env_fns, str):
        raise TypeError(f"env_fns must be a list of functions that each make an env, got {env_fns!r}; see vecenv.make")
    factories = list(itertools.islice(env_fns, _MOST_ENVS + 1))  # an iterator may be endless
    if not factories:
        raise ValueError("env_fns is empty. Give at least one function that makes an env")
    check_num_envs(len(env_fns) if isinstance(env_fns, Sized) else len(factories))
    for i, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(f"env_fns[{i}] must be a function such as `lambda: gym.make(...)`, got {factory!r}")
    return factories


def spread(what: str, values: Any, ids: list[int], broadcast: bool) -> dict[int, Any]:
    """Each env's value: its item of a list or tuple, or else the whole."""
    if broadcast or not isinstance(values, (list, tuple)):
        return dict.fromkeys(ids, values)
    if len(values) != len(ids):
        hint = " To give every env all of it, pass broadcast=True" if what == "values" else ""
        raise ValueError(
            f"{what} is a list or tuple, so it needs one item for each of {len(ids)} envs, but it has "
            f"{len(values)}.{hint}"
        )
    return dict(zip(ids, values, strict=True))


def packed(pack: Packer, what: str, value: Any) -> Packed:
    try:
        return pack(value)
    except Exception as error:
        raise TypeError(f"{what} cannot be pickled for the workers ({type(error).__name__}: {error})") from error
