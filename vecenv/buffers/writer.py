"""The way into a buffer for a caller that knows where its episodes start."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv.buffers.columns.flat import nest
from vecenv.buffers.core import Core
from vecenv.buffers.store import reading, rounds
from vecenv.buffers.store.steps import Envs
from vecenv.buffers.store.store import Leaving
from vecenv.errors import name_envs


class NotStarted(RuntimeError):
    """An `append` for an env with no open segment. It has stored nothing."""


class Writer:
    """Streams of steps into a buffer, one for each env id, apart from every other writer's. Get one from `writer()`.

    It trusts that each `append` goes on from the env's last observation, so it copies each observation once.
    Arguments have one row per id in `env_ids`; without `env_ids`, the rows are envs 0, 1, 2 and so on.
    """

    def __init__(self, core: Core) -> None:
        with core.lock:
            core.require_open()
            self._core, self._streams = core, core.store.new_streams()

    def start(self, obs: Any, *, env_ids: Any = None, info: Any = None, mid_episode: Any = None) -> None:
        """Give the first observation of an episode or segment. An env that is in mid-episode is cut first.

        `mid_episode` is a mask of the rows that no reset gave. Their segments never count as whole episodes.
        """
        core, check = self._core, self._core.validator
        envs = check.envs(env_ids, check.count_observations("obs", obs) if env_ids is None else 0)
        if not envs[1]:
            check.nothing("obs", obs)
            return
        columns = check.columns("obs", check.observations, obs, envs[1])
        flat = check.info("info", info, len(envs[1]))
        mid_episode = None if mid_episode is None else check.flags("mid_episode", mid_episode, envs[1])
        with core.lock:
            core.require_open()
            core.store.start(self._streams, envs, columns, flat, mid_episode)

    def append(
        self,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        env_ids: Any = None,
        next_info: Any = None,
        extras: Any = None,
        priority: Any = None,
    ) -> np.ndarray:
        """Store one step of each env, and return the rows' ids.

        Where an episode ends, `next_obs` is its final observation, and that env needs `start` before its next step.
        """
        core, check, streams = self._core, self._core.validator, self._streams
        envs = check.everyone
        if env_ids is not None or type(reward) is not np.ndarray or not reward.ndim or len(reward) != len(envs[1]):
            envs = check.envs(env_ids, check.count("reward", reward) if env_ids is None else 0)
        if not envs[1]:
            return check.nothing("next_obs", next_obs)
        if core.direct and extras is None and priority is None and (next_info is None or not check.keeps_info):
            with core.lock:
                if (fast := core.store.fast_append) is not None and not core.closed:
                    stored = fast.append(streams, envs, action, reward, next_obs, terminated, truncated)
                    if stored is not None:
                        return stored
        steps = check.steps(envs, action, reward, next_obs, terminated, truncated, next_info, extras)
        priorities = None if priority is None else core.priorities("priority", priority, steps.count)
        if not core.direct:
            self._require_started(envs)  # at once, and not only after the wait

        def write(leaving: Leaving) -> np.ndarray:
            self._require_started(envs)
            return core.store.append(streams, steps, leaving)

        return core.write(steps.count, write, priorities)

    def started(self) -> frozenset[int]:
        """The envs that `append` can go on from."""
        with self._core.lock:
            return frozenset(self._streams.open_ids())

    def cut(self, env_ids: Any = None) -> None:
        """End these envs' segments (default: all) without ending an episode. No window or sequence crosses a cut."""
        listed = None if env_ids is None else self._core.validator.envs(env_ids)[1]
        with self._core.lock:
            self._streams.cut(listed)

    def flush(self) -> None:
        """Offer `on_evict` the rows that it has failed on or refused. Steps need no flush: `append` has stored them."""
        self._core.report()

    def _require_started(self, envs: Envs) -> None:
        if not self._streams.all_open(*envs):
            self._core.require_open()
            idle = sorted(set(envs[1]) - self.started())
            raise NotStarted(
                f"append has no observation to go on from for {name_envs(idle)}: call writer.start(obs, env_ids=...) "
                "at first, after an episode ends, and after a cut or load_state_dict"
            )


def takes_rounds(writer: Writer) -> bool:
    """Whether `append_rounds` can be used: nothing holds up a write, and a row has only plain arrays and no info."""
    core = writer._core
    plain = core.store.fast_append is not None and not core.store.split and not core.config.reward_shape
    return core.direct and plain and not core.validator.keeps_info


def append_rounds(writer: Writer, steps: rounds.Rounds, version: int) -> np.ndarray:
    """Store several steps of envs 0, 1, 2 and so on. Returns each env's newest row at each round."""
    core, check, count = writer._core, writer._core.validator, steps.real.shape[1]
    for name, layout in (("next_obs", check.observations), ("action", check.actions)):
        leaf, column = layout.leaves[0], getattr(steps, name)
        if (column.dtype, column.shape[2:]) != (leaf.dtype, leaf.shape):
            conformed = [check.columns(name, layout, one, range(count))[0] for one in column]
            steps = steps._replace(**{name: np.stack(conformed)})
    if np.abs(steps.reward).max() < 1e38:
        steps = steps._replace(reward=steps.reward.astype(np.float32))
    else:
        steps = steps._replace(reward=np.stack([check.rewards(one, range(count)) for one in steps.reward]))
    with core.lock:
        core.require_open()
        writer._streams.enrol([count - 1])
        writer._require_started(check.envs(np.flatnonzero(steps.real[0])))
        return rounds.append(core.store, writer._streams, steps, version)


def saved_streams(writer: Writer, num_envs: int, with_obs: bool) -> dict[str, Any]:
    """Where the envs 0 to `num_envs - 1` have got to. `with_obs` adds what the open ones go on from."""
    core, streams = writer._core, writer._streams
    with core.lock:
        ids = np.array(streams.open_ids(), np.int64)
        previous, places = streams.links(range(num_envs)), streams.reach(ids.tolist())
        saved = {"previous": previous, "open": ids, "first": streams.field["first"][places]}
        if with_obs and len(ids):
            saved["obs"] = reading.drafted(core.store, streams.drafts[places])
            saved["info"] = nest(streams.info.read(places))
        return saved


def link_streams(writer: Writer, previous: np.ndarray, midway: np.ndarray) -> None:
    """Have each env's next row go on from the row `previous`. The envs `midway` were started, but not by a reset."""
    with writer._core.lock:
        streams = writer._streams
        places = streams.reach(range(len(previous)))
        streams.field["previous"][places] = previous
        streams.field["first"][places[midway]] = False
