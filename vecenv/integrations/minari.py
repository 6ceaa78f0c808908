"""Minari: the whole episodes of a buffer or a `vecenv.Dataset` to a Minari dataset, and back."""

from __future__ import annotations

import itertools
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np
from gymnasium import spaces

from vecenv import arguments
from vecenv.buffers import Batch, ReplayBuffer
from vecenv.buffers.config import Path
from vecenv.buffers.dataset import Dataset
from vecenv.buffers.dataset.dataset import imported
from vecenv.data import infos
from vecenv.data.layout import Layout, object_array, path_name
from vecenv.system.interrupts import allowing, deferred

__all__ = ["from_dataset", "to_dataset"]

_EXTRAS = "vecenv_extras"  # the info key that holds a policy's extras, which have no field in Minari
_KEYS = "vecenv_keys"  # in the metadata: stored name -> key, for the keys that HDF5 cannot take
_OUTLINES = "vecenv_outlines"  # in the metadata: what Minari 0.5 loses of both spaces
_ENV_ID = "vecenv_env_id"  # in an episode's metadata
_STORABLE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)


def check_new_id(dataset_id: str) -> None:
    """Raise unless a dataset can be written under this id."""
    path = _path(dataset_id)
    if path.exists():
        raise ValueError(
            f"the Minari dataset {dataset_id!r} already exists, at {path}. Use a new version, or remove it with "
            f"`minari delete {dataset_id}`"
        )


def check_spaces(
    observation_space: spaces.Space[Any], action_space: spaces.Space[Any], reward_space: spaces.Box | None = None
) -> None:
    """Raise unless a dataset can hold these spaces."""
    _require_scalar(reward_space)
    _Writer(observation_space, action_space)


def to_dataset(buffer: ReplayBuffer | Dataset, dataset_id: str, **metadata: Any) -> Any:
    """Write the buffer's whole episodes, oldest first and with lossless images, and return the `MinariDataset`.

    `metadata` goes to `minari.create_dataset_from_buffers`: `env`, `author`, `description`, `data_format` and so on.

    Notes:
    - An id that exists is refused, and a write that fails leaves it free. Rewards must be single numbers, and leaves
      Box, Discrete, MultiDiscrete, MultiBinary or Text.
    - Infos have an entry for each observation, with a `_key` mask where some lack the key. Values other than numbers
      and text are left out, with a warning. Extras lie under `infos["vecenv_extras"]`.
    - HDF5 takes only text with no slash, so Minari shows the key "a/b" as "a%2Fb", and 1 as "%#1". `from_dataset`
      restores them, also after `combine_datasets`.
    """
    if not isinstance(buffer, (ReplayBuffer, Dataset)):
        raise TypeError(f"buffer must be a vecenv.ReplayBuffer or a vecenv.Dataset, got {buffer!r}")
    _require_scalar(buffer.reward_space)
    check_new_id(dataset_id)
    writer = _Writer(buffer.observation_space, buffer.action_space, metadata.get("data_format") in ("arrow", "parquet"))
    if isinstance(buffer, Dataset):
        episodes = (writer.episode(buffer.get(each.ids), each.seed) for each in buffer.records())
    else:
        episodes = (writer.episode(batch) for batch in buffer.core.whole_episodes())
    first = next(episodes, None)
    if first is None:
        raise ValueError(
            f"none of the buffer's {len(buffer)} steps belongs to a whole episode, so {dataset_id!r} was not written. "
            "Use collect(episodes=...), with a capacity that holds them"
        )
    try:
        with deferred() as allow, warnings.catch_warnings():  # h5py would swallow Ctrl-C
            warnings.filterwarnings("ignore", r"(`\w+` is set to|env_spec is) None")  # one for each optional field
            dataset = _minari().create_dataset_from_buffers(
                dataset_id,
                allowing(allow, itertools.chain([first], episodes)),  # one in memory at a time
                observation_space=writer.observation_space,
                action_space=writer.action_space,
                jpeg_encoding=False,
                **metadata,
            )
            dataset.storage.update_episode_metadata({_ENV_ID: env_id} for env_id in writer.env_ids)
            keys = {name: key for name, key in writer.keys.items() if name != key}
            outlines = [_outline(writer.observation_space), _outline(writer.action_space)]
            dataset.storage.update_metadata({_KEYS: keys, _OUTLINES: outlines})
    except BaseException:
        shutil.rmtree(_path(dataset_id), ignore_errors=True)  # half a dataset would take up the id
        raise
    if writer.left_out:
        warnings.warn(f"Minari holds only numbers and text, so these were left out: {writer.left_out}", stacklevel=2)
    return dataset


def from_dataset(dataset_id: str, path: Path | None = None, **buffer_options: Any) -> Any:
    """A local dataset's episodes in a new `ReplayBuffer`, or with `path` in a new `Dataset` there, one at a time.

    The options go to the one that is made. `capacity` is the dataset's size and `info_keys` is "all", unless given.

    Notes:
    - Nothing is downloaded. Infos with one entry for each step become the steps' `next_info`.
    - `combine_datasets` may sort a Dict's keys, as it does under Gymnasium 1.2.
    """
    if not _path(dataset_id).exists():
        raise FileNotFoundError(
            f"there is no Minari dataset {dataset_id!r} at {_path(dataset_id)}. Set MINARI_DATASETS_PATH, or get it "
            f"with `minari download {dataset_id}`"
        )
    dataset = _minari().load_dataset(dataset_id)
    key_of = _key_of(dataset.storage.metadata)
    observation_outline, action_outline = dataset.storage.metadata.get(_OUTLINES, (None, None))
    observations = Layout(_restored(dataset.observation_space, key_of, observation_outline))
    actions = Layout(_restored(dataset.action_space, key_of, action_outline))
    options: dict[str, Any] = {"observation_space": observations.space, "action_space": actions.space}
    options |= {"info_keys": "all", **buffer_options}
    episodes = _episodes(dataset, observations, actions, key_of)
    if path is not None:
        return imported(path, episodes, **options)
    buffer = ReplayBuffer(options.pop("capacity", max(dataset.total_steps, 1)), **options)
    with deferred() as allow:
        for episode in episodes:
            allow(buffer.extend, _batch(episode, observations))
    return buffer


class _Writer:
    """Turns episodes into Minari's form, and notes what the dataset's metadata must say about them."""

    def __init__(
        self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], arrow: bool = False
    ) -> None:
        self._arrow = arrow
        self.keys: dict[str, Any] = {}
        self.env_ids: list[int] = []
        self.left_out: list[str] = []
        self._observations, self._actions = Layout(observation_space), Layout(action_space)
        _require_storable("observation", self._observations)
        _require_storable("action", self._actions)
        self.observation_space = self._observations.rebuilt(rename=self._name)
        self.action_space = self._actions.rebuilt(rename=self._name)

    def episode(self, batch: Batch, seed: int | None = None) -> Any:
        self.env_ids.append(int(batch.env_id[0]))
        parts = zip(self._observations.flatten(batch.obs), self._observations.flatten(batch.next_obs), strict=True)
        # Minari wants text as a list, since it takes a tuple for a Tuple space.
        observations = [np.concatenate([a[:1], b]) if isinstance(a, np.ndarray) else [a[0], *b] for a, b in parts]
        actions = [a if isinstance(a, np.ndarray) else list(a) for a in self._actions.flatten(batch.action)]
        return _minari().data_collector.EpisodeBuffer(
            seed=seed,
            observations=_renamed(self._observations.unflatten(observations), self._name),
            actions=_renamed(self._actions.unflatten(actions), self._name),
            rewards=batch.reward,
            terminations=batch.terminated,
            truncations=batch.truncated,
            infos=_renamed(self._storable(_infos(batch), ()), self._name),
        )

    def _storable(self, info: dict[Any, Any], path: tuple[Any, ...]) -> dict[Any, Any]:
        """Columns of numbers or text. A `_key` mask stays only where some step lacks the key."""
        kept: dict[Any, Any] = {}
        masks: dict[Any, Any] = {}
        for key, column, mask in infos.columns(info):
            if isinstance(column, dict):
                if (inner := self._storable(column, (*path, key))) or not self._arrow:  # it has no empty group
                    kept[key] = inner
            elif column.dtype.kind in "biufc" and column.size:
                kept[key] = column
            elif column.ndim == 1 and all(isinstance(item, str) for item in column[mask]):
                kept[key] = [item or "" for item in column]
            elif (name := f"info[{path_name((*path, key))!r}]") not in self.left_out:
                self.left_out.append(name)
            if key in kept:
                masks[key] = mask
        for key, mask in masks.items():
            if not mask.all() or f"_{key}" in masks:  # or that key would be taken for its mask
                kept[infos.mask_name(key, masks)] = mask
        if self._arrow:  # Minari writes a one-dimensional array in a form that it cannot read
            return {key: list(one) if getattr(one, "ndim", 0) == 1 else one for key, one in kept.items()}
        return kept

    def _name(self, key: Any) -> str:
        if not isinstance(key, (str, int)) or isinstance(key, bool):
            raise ValueError(f"a Minari dataset's keys are text or integers, got {key!r}; rename it")
        self.keys[name := _escaped(key)] = key
        return name


def _escaped(key: str | int) -> str:
    """HDF5 names are text, in which a slash nests and a dot is the group itself. `_unescaped` needs only the name."""
    if isinstance(key, int):
        return f"%#{key}"
    return {"": "%", ".": "%2E", "%": "%25"}.get(key) or re.sub("%(?=2[5EF]|#)", "%25", key).replace("/", "%2F")


def _unescaped(name: str) -> str | int:
    if re.fullmatch(r"%#-?\d+", name):
        return int(name[2:])
    return "" if name == "%" else re.sub("%2[5EF]", lambda found: unquote(found[0]), name)


def _key_of(metadata: dict[str, Any]) -> Callable[[str], Any]:
    """From stored names to keys. `combine_datasets` drops our table of them, so its sources are asked, if they last."""
    sources = [metadata]
    if (names := metadata.get("combined_datasets")) is not None:
        sources = [_minari().load_dataset(name).storage.metadata for name in names if _path(name).exists()]
        if len(sources) < len(names) or any("combined_datasets" in source for source in sources):
            return _unescaped
    keys = {name: key for source in sources for name, key in source.get(_KEYS, {}).items()}
    return lambda name: keys.get(name, name)


def _infos(batch: Batch) -> dict[Any, Any]:
    """One row for each of the episode's observations, so one more than it has steps."""
    if not (batch.info or batch.next_info or batch.extras):
        return {}
    rows: list[dict[Any, Any]] = [{}]
    for t in range(len(batch)):
        rows[t] |= infos.row(batch.info, t) | ({_EXTRAS: infos.row(batch.extras, t)} if batch.extras else {})
        rows.append(infos.row(batch.next_info, t))
    return infos.from_rows(enumerate(rows), len(rows))


def _episodes(
    dataset: Any, observations: Layout, actions: Layout, key_of: Callable[[str], Any]
) -> Iterator[dict[str, Any]]:
    """As the arguments of `Dataset.add_episode`. One that has a flag set before its last step is parted there."""
    stream = 0
    details = list(dataset.storage.get_episode_metadata(dataset.episode_indices))
    for episode, detail in zip(dataset.iterate_episodes(), details, strict=True):
        steps = len(episode.rewards)
        if not steps:
            continue
        obs, action = _renamed(episode.observations, key_of), _renamed(episode.actions, key_of)
        info = _readable(_renamed(episode.infos or {}, key_of), steps)
        extras, _ = info.pop(_EXTRAS, {}), info.pop(f"_{_EXTRAS}", None)
        done = np.logical_or(episode.terminations, episode.truncations)
        for low, high in itertools.pairwise([0, *(done[:-1].nonzero()[0] + 1).tolist(), steps]):
            yield {
                "obs": observations.take(obs, slice(low, high + 1)),
                "action": actions.take(action, slice(low, high)),
                "reward": episode.rewards[low:high],
                "terminated": bool(episode.terminations[high - 1]),
                "truncated": bool(episode.truncations[high - 1]),
                "info": infos.take(info, np.arange(low, high + 1)),
                "extras": infos.take(extras, np.arange(low, high)),
                "env_id": int(detail.get(_ENV_ID, stream)),
                "seed": int(detail["seed"]) if not low and str(detail.get("seed")).isdigit() else None,
            }
        stream += not done[-1]  # else an episode that began on its last observation would be taken to go on from it


def _batch(episode: dict[str, Any], layout: Layout) -> Batch:
    times = np.arange(len(episode["reward"]))
    return Batch(
        obs=layout.take(episode["obs"], slice(-1)),
        action=episode["action"],
        reward=episode["reward"],
        next_obs=layout.take(episode["obs"], slice(1, None)),
        terminated=(times == times[-1]) & episode["terminated"],
        truncated=(times == times[-1]) & episode["truncated"],
        env_id=np.full(len(times), episode["env_id"]),
        info=infos.take(episode["info"], times),
        next_info=infos.take(episode["info"], times + 1),
        extras=episode["extras"],
    )


def _readable(info: dict[str, Any], steps: int) -> dict[str, Any]:
    """Columns with a row for each observation. One with a row for each step lacks the reset's."""
    kept: dict[str, Any] = {}
    masks: dict[str, Any] = {}
    for key, column, mask in infos.columns(info):
        if isinstance(column, dict):
            kept[key] = _readable(column, steps)
            from_reset = not kept[key] or bool(infos.row(kept[key], 0))
        elif np.shape(column)[:1] in ((steps,), (steps + 1,)):
            from_reset = len(column) > steps
            if (column := np.asarray(column)).dtype.kind in "OSU" and column.ndim == 1:
                column = object_array([item.decode() if isinstance(item, bytes) else item for item in column.tolist()])
            kept[key] = column if from_reset else np.concatenate([column[:1], column])
        else:
            problem = "has neither one entry for each observation nor one for each step, so it is left out"
            warnings.warn(f"info[{key!r}] {problem}", stacklevel=2)
            continue
        masks[key] = np.append(from_reset, np.ones(steps, bool))
        if mask is not None:
            masks[key][-len(mask) :] &= mask
    return kept | {infos.mask_name(key, kept): mask for key, mask in masks.items()}


def _require_scalar(reward_space: spaces.Box | None) -> None:
    if reward_space is not None and reward_space.shape:
        raise ValueError(
            f"a Minari dataset has one reward a step, but reward_space has shape {reward_space.shape}. Reduce the "
            "reward to a number in a wrapper, or keep the steps with buffer.save"
        )


def _require_storable(what: str, layout: Layout) -> None:
    for leaf in layout.leaves:
        if not isinstance(leaf.space, _STORABLE):
            where = f"the {what} space at {leaf.name!r}" if leaf.path else f"the {what} space"
            kinds = ", ".join(kind.__name__ for kind in _STORABLE)
            raise ValueError(f"Minari cannot store {where}, {leaf.space}. Convert it in a wrapper to one of {kinds}")


def _renamed(tree: Any, rename: Callable[[Any], Any]) -> Any:
    """Observations, actions or infos with other keys."""
    if isinstance(tree, dict):
        return {rename(key): _renamed(part, rename) for key, part in tree.items()}
    return tuple(_renamed(part, rename) for part in tree) if type(tree) is tuple else tree


def _outline(space: spaces.Space[Any]) -> Any:
    """The order of its keys, which flattening an observation follows, and each leaf's dtype."""
    layout = Layout(space)
    return layout.unflatten([str(leaf.dtype) for leaf in layout.leaves])


def _restored(space: spaces.Space[Any], key_of: Callable[[str], Any], outline: Any) -> spaces.Space[Any]:
    layout = Layout(space)
    leaves: list[Any] = [leaf.space for leaf in layout.leaves]
    for i, dtype in enumerate(() if outline is None else layout.flatten(outline)):
        if isinstance(leaves[i], spaces.Discrete) and dtype not in (None, str(leaves[i].dtype)):
            leaves[i] = spaces.Discrete(leaves[i].n, start=leaves[i].start, dtype=dtype)
    return layout.rebuilt(leaves, rename=key_of, order=outline)


def _path(dataset_id: str) -> Any:
    minari = _minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (TypeError, ValueError):  # a missing version is a TypeError there
        raise ValueError(
            "a Minari dataset id looks like 'name-v0' or 'namespace/name-v0': both parts are of letters, digits, '-' "
            f"and '_', and a namespace has at least two characters and may nest with '/'. Got {dataset_id!r}"
        ) from None
    return minari.storage.get_dataset_path(dataset_id)


def _minari() -> Any:
    for module in ("h5py", "PIL"):  # Minari asks for these only once it has made the dataset's folder
        arguments.require(module, "minari", "a Minari dataset")
    return arguments.require("minari", "minari", "a Minari dataset")
