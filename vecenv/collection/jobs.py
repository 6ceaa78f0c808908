"""Episodes as jobs: reading and checking them, and the schedule in which each env takes the next as it comes free."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv import arguments
from vecenv.buffers import RolloutBuffer
from vecenv.collection.deciding import Decider
from vecenv.collection.envs import OwnEnvs
from vecenv.collection.finished import Finished
from vecenv.collection.plans import Decided
from vecenv.collection.policies import take_rows
from vecenv.collection.schedules import FirstReady
from vecenv.collection.stats import Totals
from vecenv.collection.transitions import Ready, Transitions
from vecenv.data import infos
from vecenv.data.episodes import Episode, Job
from vecenv.data.packing import snapshot
from vecenv.envs.results import Kind
from vecenv.errors import VecEnvError
from vecenv.failures import noted
from vecenv.runner.backends import job_env


class Jobs:
    """One call's jobs. After a bad one no more are read, and its `failure` is raised once the others have finished."""

    def __init__(
        self, jobs: Iterable[Any], keep: bool, observer: Any, entropy: tuple[int, int] | None, max_restarts: int
    ) -> None:
        """`entropy` gives a seed to the jobs that have none."""
        if not isinstance(jobs, Iterable) or isinstance(jobs, (str, bytes, Mapping)):
            raise TypeError(f"jobs must be an iterable of vecenv.Job or of seeds, such as range(50), got {jobs!r}")
        if not isinstance(keep, (bool, np.bool_)):
            raise TypeError(f"keep must be True or False, got {keep!r}")
        self.keep, self.observer, self._entropy, self._max_restarts = keep, observer, entropy, max_restarts
        self.totals = Totals()
        self.failure: Exception | None = None
        self.abandoned = False  # the failure is not one job's, and ends them all
        self._unread, self._indexes = iter(jobs), itertools.count()
        self._open: dict[int, Job] = {}  # read, and not finished
        self._again: deque[int] = deque()
        self._crashes: Counter[int] = Counter()

    def take(self, env: int) -> tuple[int, Job] | None:
        """The next job and its index, for an env that is free."""
        if self._again:
            index = self._again.popleft()
            return index, self._open[index]
        index = next(self._indexes)
        try:
            self._open[index] = self._checked(index, next(self._unread))
        except StopIteration:
            self._unread = iter(())
            return None
        except Exception as error:
            self.refuse(index, error)
            return None
        return index, self._open[index]

    def again(self, index: int, blamed: bool) -> None:
        """Have a job played anew. `blamed`: its own env failed."""
        if blamed:
            self._crashes[index] += 1
        if self._crashes[index] <= self._max_restarts:
            self._again.append(index)
        else:
            problem = f"its env failed in each of {self._crashes[index]} tries, and max_restarts={self._max_restarts}"
            advice = "The warnings of those restarts give the causes"
            self.refuse(index, VecEnvError(f"{problem}: {self._open[index]}. {advice}", phase="step"))

    def finished(self) -> list[Episode]:
        """Those in the totals."""
        episodes = self.totals.take().episodes
        for episode in episodes:
            del self._open[episode.index], self._crashes[episode.index]
        return episodes

    def refuse(self, index: int, error: Exception) -> None:
        self.failure, self._unread = self.failure or naming_jobs(error, [index]), iter(())

    def _checked(self, index: int, job: Any) -> Job:
        if isinstance(job, (int, np.integer)):
            job = Job(job)  # type: ignore[arg-type]
        if not isinstance(job, Job):
            raise TypeError(f"expected a vecenv.Job or a seed, got {job!r}")
        if not (job.options is None or isinstance(job.options, Mapping)):
            raise TypeError(f"options must be a dict or None, got {job.options!r}")
        seed = None if job.seed is None else arguments.integer("seed", job.seed, 0)
        if seed is None and self._entropy is not None:
            seed = int(np.random.SeedSequence(self._entropy, spawn_key=(index,)).generate_state(1, np.uint64)[0]) >> 33
        options = None if job.options is None else snapshot(dict(job.options))  # a generator may reuse them
        return Job(seed, options, None if job.env is None else job_env(job.env))


def naming_jobs(error: Exception, indexes: list[int]) -> Exception:
    """The same error, which says whose it is."""
    name = f"job{'s' * (len(indexes) > 1)} {', '.join(map(str, indexes))}"
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{name}: {error}",)
    else:
        noted(error, f"It is the error of {name}")
    return error


class JobSchedule(FirstReady):
    """No env resets by itself. `run` returns whenever a job has finished, and may leave work in flight."""

    def __init__(
        self, envs: OwnEnvs, transitions: Transitions, decider: Decider, wait_num: int | None, jobs: Jobs
    ) -> None:
        super().__init__(envs, transitions, decider, wait_num)
        self.jobs = jobs
        self._index = np.full(envs.num_envs, -1, np.int64)  # of each env's job
        self._kept = _Kept(envs, transitions.recorder.buffer) if jobs.keep else None
        self._stepper.settle()
        envs.watch.claim()
        transitions.abandon(self._tally.everyone)
        transitions.on_finish = None if jobs.observer is None else self._observe_ends

    def run(self) -> None:
        try:
            while not self._tally.totals.episodes:
                self._deal()
                if not self._send_ready() or not self._flying:
                    return
                self._land(self._wait_num)
                self._store()
        except Exception as error:
            rows = [i - self._envs.traits.first_env for i in getattr(error, "env_ids", ())]
            if indexes := [int(index) for row, index in enumerate(self._index) if row in rows and index >= 0]:
                naming_jobs(error, indexes)
            raise

    def give_back(self) -> None:
        """The jobs under way are left unfinished."""
        self._transitions.on_finish = None
        for index in sorted(self._index[self._index >= 0].tolist()):
            self.jobs.again(index, False)

    def _deal(self) -> None:
        for i in np.flatnonzero(self._index < 0).tolist():
            if (taken := self.jobs.take(i)) is None:
                continue
            index, job = taken
            try:
                self._call_envs(self._stepper.send_resets, {i: job})
            except TypeError as error:  # it does not pickle, and nothing was sent
                self.jobs.refuse(index, error)
                continue
            self._index[i], self._flying = index, self._flying + 1
            self._tally.origins[i] = {"index": index, "seed": job.seed, "options": job.options}
            if self._decider.policy is None and job.seed is not None:
                self._decider.random.reseed(i, job.seed)

    def _dispatch(self, actions: Any, ids: list[int]) -> None:
        self._call_envs(self._stepper.send, actions, ids, self._wait_num is None, True)

    def _receive(self, count: int | None) -> Any:
        return self._call_envs(self._stepper.receive_steps) if count is None else super()._receive(count)

    def _absorb(self, ids: np.ndarray, result: tuple[Any, ...], decided: list[Decided], idle: Any) -> Ready:
        kinds = self._envs.kinds(ids)
        lost = np.zeros(len(ids), bool) if kinds is None else kinds == Kind.LOST
        began = np.zeros(len(ids), bool) if idle is None else idle & ~lost
        if self.jobs.observer is not None and not lost.all():
            self._observe(ids, np.flatnonzero(~lost), began, result[0])
        if self._kept is not None:
            self._kept.add(ids, result, decided, began, lost, self._tally.origins)
        ready = self._transitions.absorb(ids, result, decided, idle)
        over = lost if ready.ended is None else lost | ready.ended
        if lost.any():
            at_fault = self._stepper.at_fault(ids[lost])
            for index, blamed in zip(self._index[ids[lost]].tolist(), at_fault, strict=True):
                self.jobs.again(index, blamed)
        self._index[ids[over]] = -1
        return self._some(ready, np.flatnonzero(~over)) if over.any() else ready

    def _observe(self, ids: np.ndarray, rows: np.ndarray, began: np.ndarray, obs: Any) -> None:
        if len(rows) < len(ids):
            ids, began, obs = ids[rows], began[rows], self._envs.observations.take(obs, rows)
        self.jobs.observer.see(self._index[ids], began, obs, lambda some: self._envs.envs.render(env_ids=ids[some]))

    def _observe_ends(self, finished: Finished) -> None:
        for episode in finished.records(finished.final_infos()):
            self.jobs.observer.end(episode)


class _Kept:
    """Each env's episode, in a buffer of its own, so that its steps have the form of any other batch."""

    def __init__(self, envs: OwnEnvs, buffer: Any) -> None:
        self._envs, shape = envs, envs.traits.reward_shape
        options: dict[str, Any] = {
            "reward_space": gym.spaces.Box(-np.inf, np.inf, shape),
            "info_keys": getattr(buffer, "info_keys", ()),
        }
        self._buffers = [
            RolloutBuffer(envs.observations.space, envs.actions.space, **options) for _ in range(envs.num_envs)
        ]
        self._writers = [one.writer() for one in self._buffers]

    def add(
        self,
        ids: np.ndarray,
        result: tuple[Any, ...],
        decided: list[Decided],
        began: np.ndarray,
        lost: np.ndarray,
        origins: np.ndarray,
    ) -> None:
        """An episode that ends is put in its origin."""
        envs, (obs, reward, terminated, truncated, info) = self._envs, result
        env_ids = ids + envs.traits.first_env
        for row in np.flatnonzero(began)[:, None]:
            self._buffers[i := ids[row[0]]].clear()
            self._writers[i].start(envs.observations.take(obs, row), env_ids=env_ids[row], info=infos.take(info, row))
        for rows, decision in decided:
            for place, row in enumerate((np.arange(len(ids)) if rows is None else rows)[:, None]):
                if lost[row[0]]:
                    continue
                i, own = ids[row[0]], take_rows(decision, envs.actions, np.array([place]))
                step = own.action, reward[row], envs.observations.take(obs, row), terminated[row], truncated[row]
                self._writers[i].append(*step, env_ids=env_ids[row], next_info=infos.take(info, row), extras=own.extras)
                if terminated[row[0]] or truncated[row[0]]:
                    batch = self._buffers[i].get(self._buffers[i].ids())
                    origins[i]["batch"] = dataclasses.replace(batch, id=None, lineage=None)
