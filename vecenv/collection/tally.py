"""The episodes under way, and how far a goal is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv.buffers.store.rounds import Rounds
from vecenv.collection.finished import Ending, Finished
from vecenv.collection.stats import Goal, Totals


class Tally:
    def __init__(self, num_envs: int, first_env: int, reward_shape: tuple[int, ...]) -> None:
        self.everyone = np.arange(num_envs, dtype=np.int64)  # as `ids`, this very array is the quickest
        self._first_env = first_env
        self._returns = np.zeros((num_envs, *reward_shape))
        self._lengths = np.zeros(num_envs, np.int64)
        self.origins = np.empty(num_envs, object)  # see `Finished.origin`
        self.aim(Goal(), Totals())

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return self._returns.shape[1:]

    def aim(self, goal: Goal, totals: Totals) -> None:
        self.goal, self.totals = goal, totals
        self.target = math.inf if goal.steps is None else totals.steps + goal.steps
        self.episodic = goal.episodes is not None
        self.owed = goal.shares(len(self._lengths))  # episodes
        self.steps_left = None if goal.each is None else np.full_like(self._lengths, goal.each)
        totals.reward_shape = self.reward_shape or totals.reward_shape

    def reached(self, in_flight: int = 0) -> bool:
        if (self.episodic and not self.owed.any()) or (self.steps_left is not None and not self.steps_left.any()):
            return True
        return self.totals.steps + in_flight >= self.target or self.goal.halted()

    def wanted(self, ids: np.ndarray) -> np.ndarray | None:
        """The rows of `ids` whose steps still count, or None where all do."""
        if not self.episodic or (owed := self.owed[ids]).all():
            return None
        return owed.nonzero()[0]

    def first(self, ids: np.ndarray) -> np.ndarray:
        """Which of these envs have yet to take a step in their episode."""
        return self._lengths[ids] == 0  # type: ignore[no-any-return]

    def add_steps(self, ids: np.ndarray, rewards: np.ndarray, idle: np.ndarray | None) -> None:
        """One step of each of these envs, but for the mask of the `idle`, which are between two episodes."""
        if rewards.ndim != self._returns.ndim:  # envs of other libraries need not declare the shape
            self._returns = np.zeros((len(self._lengths), *rewards.shape[1:]))
            self.totals.reward_shape = rewards.shape[1:]
        if ids is self.everyone:
            self._returns += rewards
            self._lengths += 1
        else:
            self._returns[ids] += rewards
            self._lengths[ids] += 1
        if idle is not None:
            between = ids[idle]
            self._returns[between] = self._lengths[between] = 0

    def finish(self, ids: np.ndarray, terminated: np.ndarray, last_info: Any) -> Finished:
        """These envs' episodes have ended, and count. `clear` must follow."""
        if self.episodic:
            self.owed[ids] -= 1
        env_ids = ids + self._first_env if self._first_env else ids
        columns = env_ids, self._lengths[ids], self._returns[ids], terminated, self.origins[ids]
        return Finished(*columns, ids, [Ending(len(ids), last_info)])

    def add_rounds(self, rounds: Rounds, ends: np.ndarray, endings: list[Ending]) -> Finished:
        """Count several steps of every env. `ends` are the flat places of those that end an episode."""
        count, steps = len(self.everyone), rounds.real.ravel()
        # An episode's number is its env's id, plus `count` for each earlier one in these rounds.
        numbers = np.empty((len(rounds.real) + 2, count), np.intp)
        numbers[:2], numbers[2:] = self.everyone, (rounds.terminated | rounds.truncated) * count
        for before, after in itertools.pairwise(numbers[1:]):
            after += before
        labels, open_ones, ended = numbers[:-1].ravel(), numbers[-1], numbers[1:].ravel()[ends]
        rewards, size = np.where(steps, rounds.reward.ravel(), 0), open_ones.max() + 1
        returns = np.bincount(labels, np.concatenate([self._returns, rewards]), size)  # it adds in order
        lengths = np.bincount(labels, np.concatenate([self._lengths, steps]), size).astype(np.int64)
        self._returns, self._lengths, ids = returns[open_ones], lengths[open_ones], ended % count
        origins = self.origins[ids]
        origins[ended >= count] = None
        self.origins[ids] = None
        terminated = rounds.terminated.ravel()[ends]
        return Finished(ids + self._first_env, lengths[ended], returns[ended], terminated, origins, ids, endings)

    def clear(self, ids: np.ndarray) -> None:
        self._returns[ids] = self._lengths[ids] = 0
        self.origins[ids] = None

    def saved(self, i: int) -> dict[str, Any]:
        return {"return": self._returns[i].tolist(), "length": int(self._lengths[i])}

    def load(self, saved: Sequence[dict[str, Any]]) -> None:
        """Under `Actors`, an env may come from an actor that had yet to learn the rewards' shape."""
        self._returns = np.array(np.broadcast_arrays(*(one["return"] for one in saved)), np.float64)
        self._lengths[:] = [one["length"] for one in saved]
        self.origins[:] = [one.get("origin") for one in saved]
