"""What the replay and rollout buffers share: adding rows and reading them by id, under one lock."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.arguments import integer, number
from vecenv.buffers import reading
from vecenv.buffers.batch import Batch
from vecenv.buffers.intake import Intake, Steps
from vecenv.buffers.limits import Gate
from vecenv.buffers.store import Store
from vecenv.buffers.values import id_array
from vecenv.buffers.writer import Writer
from vecenv.errors import RateLimited
from vecenv.tensors import to_numpy


class Buffer:
    """Nothing below a buffer refers back to it, so dropping it frees its memory without the garbage collector."""

    def __init__(self, intake: Intake, store: Store) -> None:
        self._intake, self._store = intake, store
        self._streams = store.new_streams()  # those of `add` and `extend`
        self._lock = threading.RLock()
        self._closed = False
        self._gate: Gate | None = None
        self._on_evict: Callable[[Batch], object] | None = None

    @property
    def observation_space(self) -> spaces.Space[Any]:
        return self._intake.observations.space

    @property
    def action_space(self) -> spaces.Space[Any]:
        return self._intake.actions.space

    @property
    def info_keys(self) -> str | tuple[Any, ...]:
        """The top-level info keys that are kept, or "all" for every one."""
        keys = self._intake.info_keys
        return "all" if keys is None else tuple(sorted(keys, key=repr))

    @property
    def nbytes(self) -> int:
        """Bytes of memory set aside for rows and frames. Python objects in them count as one pointer each."""
        with self._lock:
            return self._store.nbytes

    def __len__(self) -> int:
        with self._lock:
            return len(self._store.rows)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        env_ids: Any = None,
        info: Any = None,
        next_info: Any = None,
        extras: Any = None,
        priority: Any = None,
    ) -> np.ndarray:
        """Store one transition of each env, and return the rows' ids.

        Where an episode ends, `next_obs` is its final observation. Where `obs` is not that env's last `next_obs`,
        byte for byte, a new segment starts.
        """
        intake = self._intake
        envs = intake.envs(env_ids, intake.count("reward", reward) if env_ids is None else 0)
        if not envs[1]:
            return intake.nothing("next_obs", next_obs)
        steps = intake.steps(envs, action, reward, next_obs, terminated, truncated, next_info, extras)
        return self._add(steps, obs, info, priority, repeats=False)

    def extend(self, batch: Batch, priority: Any = None) -> np.ndarray:
        """Store many one-step transitions in time order, as `add` would one by one, and return their ids.

        `batch.env_id` says whose each is; without it they are all env 0's.
        """
        if not isinstance(batch, Batch):
            raise TypeError(f"batch must be a vecenv.Batch, got {type(batch).__name__}")
        if batch.mask is not None or (batch.steps is not None and np.any(np.asarray(to_numpy(batch.steps)) != 1)):
            raise ValueError(
                "batch holds sequences or n-step transitions; extend takes single steps, as get(ids) gives"
            )
        intake = self._intake
        envs = intake.repeating_envs(batch.env_id, intake.count("reward", batch.reward))
        if not envs[1]:
            return intake.nothing("next_obs", batch.next_obs)
        ends = batch.terminated, batch.truncated
        steps = intake.steps(envs, batch.action, batch.reward, batch.next_obs, *ends, batch.next_info, batch.extras)
        return self._add(steps, batch.obs, batch.info, priority, repeats=True)

    def writer(self) -> Writer:
        """A new set of streams into this buffer."""
        with self._lock:
            self._require_open()
            return Writer(self)

    def ids(self) -> np.ndarray:
        """The ids of all stored rows, oldest first."""
        with self._lock:
            return np.arange(self._store.rows.oldest, self._store.rows.end)

    def get(self, ids: Any, *, n_step: int = 1, gamma: float = reading.GAMMA) -> Batch:
        """The transitions that start at these rows. This is not a draw: no limit applies, and nothing is counted."""
        ids, n_step, gamma = id_array(ids), integer("n_step", n_step), number("gamma", gamma, 0, 1)
        with self._lock:
            self._require_stored(ids)
            return reading.transitions(self._store, ids, n_step, gamma)

    def _add(self, steps: Steps, obs: Any, info: Any, priority: Any, repeats: bool) -> np.ndarray:
        columns = self._intake.columns("obs", self._intake.observations, obs, steps.listed)
        flat = self._intake.info("info", info, steps.count)
        priorities = None if priority is None else self._check_priorities("priority", priority, steps.count)
        evicted: list[Batch] | None = None if self._on_evict is None else []
        write = Store.extend if repeats else Store.add
        try:
            with self._lock:
                if self._gate is not None:
                    self._gate.wait_to_add(steps.count, self)
                self._require_open()
                rows, start = self._store.rows, self._store.rows.end
                try:
                    ids = write(self._store, self._streams, steps, columns, flat, evicted)
                finally:  # a full disk may stop a long `extend` after its first pieces
                    if priorities is not None and rows.end > start:
                        self._prioritize_new(np.arange(start, rows.end), priorities[: rows.end - start])
                    if self._gate is not None:
                        self._gate.added(rows.end - start)
        except OSError:
            self._report(evicted)
            raise
        self._report(evicted)
        return ids

    def _check_priorities(self, name: str, priorities: Any, count: int) -> np.ndarray:
        raise ValueError(f"{name} was given, but only a ReplayBuffer with sampler=vecenv.Prioritized() has priorities")

    def _prioritize_new(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        raise NotImplementedError

    def _report(self, evicted: list[Batch] | None) -> None:
        """Called after the write and outside the lock, so the callback may use any buffer, this one included."""
        if evicted and self._on_evict is not None:
            self._on_evict(evicted[0] if len(evicted) == 1 else Batch.concatenate(evicted))

    def _require_open(self) -> None:
        if self._closed:
            # A thread that close() catches between two waits sees the same error as one caught waiting.
            raise (RuntimeError if self._gate is None else RateLimited)("the buffer is closed")

    def _require_stored(self, ids: np.ndarray) -> None:
        rows = self._store.rows
        require_held(ids, range(rows.oldest, rows.end), "the buffer")


def require_held(ids: np.ndarray, held: range, holder: str) -> None:
    """Raise an IndexError for the first id that is beyond either end of `held`."""
    if len(ids) and (ids.min() < held.start or ids.max() >= held.stop):
        bad = ids[(ids < held.start) | (ids >= held.stop)][0]
        fate = "was evicted" if 0 <= bad < held.start else "was never given to a row"
        rows = f"ids {held[0]} to {held[-1]}" if held else "no rows"
        raise IndexError(f"id {bad} {fate}; {holder} holds {rows}")


def make_rng(seed: Any) -> np.random.Generator:
    if seed is not None and not isinstance(seed, np.random.SeedSequence):
        seed = integer("seed", seed, 0)
    return np.random.Generator(np.random.PCG64(seed))
