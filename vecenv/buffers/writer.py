"""The way into a buffer for a caller that knows where its episodes start."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vecenv.errors import name_envs

if TYPE_CHECKING:
    from vecenv.buffers.base import Buffer
    from vecenv.buffers.batch import Batch


class Writer:
    """Streams of steps into a buffer, one for each env id, apart from every other writer's. Get one from `writer()`.

    It trusts that each `append` goes on from the env's last observation, so it copies each observation once.
    Arguments have one row per id in `env_ids`; without `env_ids`, the rows are envs 0, 1, 2 and so on.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._intake = buffer, buffer._intake
        self._streams = buffer._store.new_streams()
        self._direct = buffer._store.lane is not None and buffer._gate is None and buffer._on_evict is None

    def start(self, obs: Any, *, env_ids: Any = None, info: Any = None, mid_episode: Any = None) -> None:
        """Give the first observation of an episode or segment. An env that is in mid-episode is cut first.

        `mid_episode` is a mask of the rows that no reset gave. Their segments never count as whole episodes.
        """
        buffer, intake = self._buffer, self._intake
        envs = intake.envs(env_ids, intake.count_observations("obs", obs) if env_ids is None else 0)
        if not envs[1]:
            intake.nothing("obs", obs)
            return
        columns = intake.columns("obs", intake.observations, obs, envs[1])
        flat = intake.info("info", info, len(envs[1]))
        headless = None if mid_episode is None else intake.flags("mid_episode", mid_episode, envs[1])
        with buffer._lock:
            buffer._require_open()
            buffer._store.start(self._streams, envs, columns, flat, headless)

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
    ) -> np.ndarray:
        """Store one step of each env, and return the rows' ids.

        Where an episode ends, `next_obs` is its final observation, and that env needs `start` before its next step.
        """
        buffer, intake, streams = self._buffer, self._intake, self._streams
        envs = intake.envs(env_ids, intake.count("reward", reward) if env_ids is None else 0)
        if not envs[1]:
            return intake.nothing("next_obs", next_obs)
        if self._direct and extras is None and (next_info is None or not intake.keeps_info):
            with buffer._lock:
                if (lane := buffer._store.lane) is not None and not buffer._closed:
                    stored = lane.append(streams, envs, action, reward, next_obs, terminated, truncated)
                    if stored is not None:
                        return stored
        steps = intake.steps(envs, action, reward, next_obs, terminated, truncated, next_info, extras)
        evicted: list[Batch] | None = None if buffer._on_evict is None else []
        with buffer._lock:
            gate = buffer._gate
            if gate is not None and streams.open.issuperset(envs[1]):
                gate.wait_to_add(steps.count, buffer)
            if buffer._closed or not streams.open.issuperset(envs[1]):
                self._refuse(envs[1])
            ids = buffer._store.append(streams, steps, evicted)
            if gate is not None:
                gate.added(steps.count)
        buffer._report(evicted)
        return ids

    def cut(self, env_ids: Any = None) -> None:
        """End these envs' segments (default: all) without ending an episode. No window or sequence crosses a cut."""
        listed = None if env_ids is None else self._intake.envs(env_ids)[1]
        with self._buffer._lock:
            self._streams.cut(listed)

    def _refuse(self, listed: Sequence[int]) -> None:
        self._buffer._require_open()
        idle = [env_id for env_id in listed if env_id not in self._streams.open]
        raise RuntimeError(
            f"append has no observation to go on from for {name_envs(idle)}: call writer.start(obs, env_ids=...) "
            "at first, after an episode ends, and after a cut or load_state_dict"
        )
