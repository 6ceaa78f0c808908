"""What `Collector` and `Actors` both offer: collecting a given amount, and collecting in the background."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from vecenv import arguments
from vecenv.buffers.limits.feeders import Feeder
from vecenv.collection import resuming
from vecenv.collection.jobs import Jobs
from vecenv.collection.stats import CollectStats, Goal, Totals
from vecenv.data import states
from vecenv.data.episodes import Episode, Job
from vecenv.errors import RateLimited
from vecenv.system.interrupts import new_lock

_Self = TypeVar("_Self", bound="Collecting")
# At exit, the background gets this many seconds to end before its envs are closed.
_EXIT_GRACE = 2.0


class Source(Protocol):
    """What does the collecting. It does not refer back to its owner, so that one is freed while it runs."""

    buffer: Any

    def run(self, goal: Goal, totals: Totals) -> None:
        """Collect until the goal is reached and every step is stored."""

    def goes_on(self) -> bool:
        """Whether the next `run` of steps continues the episodes that are under way."""

    def end_jobs(self) -> None:
        """Give the jobs under way back, and leave nothing in flight."""


class Collecting:
    _KIND: str  # what its state is called

    def __init__(self, source: Source, seed: int | None = None, max_restarts: int = 0) -> None:
        self._source, self._job_seed, self._job_restarts = source, seed, max_restarts
        self._runs = 0  # calls of `run`: each gives other seeds to the jobs that have none
        self._jobs: Jobs | None = None  # those that are under way
        self._unpolled = Totals(bounded=True)
        self._carried: Totals | None = None  # of a call that a limiter cut short; the next reports its episodes
        self._background: _Background | None = None
        self._changing = new_lock()  # held by a `collect`, and by every change that must not meet one
        self._collecting = False  # a signal handler, the policy or another thread may find it so
        self._torch_mode = _TorchMode()  # of the last `start`

    def collect(self, steps: int | None = None, episodes: int | None = None, progress: bool = False) -> CollectStats:
        """Collect at least `steps` transitions, going on from the last call; or exactly `episodes` fresh episodes."""
        if (steps is None) == (episodes is None):
            raise ValueError(f"give either steps or episodes, got steps={steps!r} and episodes={episodes!r}")
        steps = None if steps is None else arguments.integer("steps", steps)
        episodes = None if episodes is None else arguments.integer("episodes", episodes)
        with self._alone("collect"):
            self._require_stopped("collect")
            totals = Totals()
            self._hand_on(totals if steps else self._unpolled)
            try:
                self._collecting = True
                with totals.timing(), totals.progress(progress, steps, episodes):
                    self._source.run(Goal(steps, episodes, older=None if steps else self._unpolled), totals)
            except BaseException as error:
                if isinstance(error, RateLimited) and self._source.goes_on():
                    self._carried = totals
                else:
                    self._unpolled.adopt(totals)
                raise
            finally:
                self.__dict__["_collecting"] = False  # past any `__setattr__`, in which an interrupt could land
        return totals.take()

    def run(self, jobs: Iterable[Job | int], keep: bool = False, observer: Any = None) -> Iterator[Episode]:
        """Play each job, or seed, as one whole episode, and yield the episodes as they finish.

        `jobs` is read only as envs come free. With `keep`, each episode has its steps as `batch`.

        Notes:
        - A job with no seed gets one from the collector's, if that has any. Jobs may share a seed.
        - A job's `env` gets the runner's `wrappers`, and an id its `env_kwargs` too. It is built only where it differs
          from the last job's, and the next ordinary reset brings the runner's own env back.
        - A malformed job is raised once the jobs under way have finished, and an env's failure after the episodes that
          have. Both name the job's index.
        - If the loop's body collects, resets or saves, the jobs under way are played anew.
        - `observer` is private: it is how `evaluate` records videos.
        """
        entropy = None if self._job_seed is None else (self._job_seed, self._runs)
        checked = Jobs(jobs, keep, observer, entropy, self._job_restarts)
        self._require_jobs()
        self._require_stopped("run jobs")
        self._runs += 1
        return self._play(checked)

    def _play(self, jobs: Jobs) -> Iterator[Episode]:
        try:
            while episodes := self._next_episodes(jobs):
                yield from episodes
        finally:
            if self._jobs is jobs:
                self._end_jobs()
            if jobs.observer is not None:
                jobs.observer.close()
        if jobs.failure is not None:
            raise jobs.failure

    def _next_episodes(self, jobs: Jobs) -> list[Episode]:
        """Those that finish next. There are none once no job is left."""
        if jobs.abandoned:
            return []
        with self._alone("run jobs"):
            if self._jobs is not jobs:
                self._require_stopped("run jobs")
                self._hand_on(self._unpolled)
                self._jobs = jobs
            try:
                self._collecting = True
                self._source.run(Goal(jobs=jobs, older=self._unpolled), jobs.totals)
            except Exception as error:  # the episodes that have finished come first
                jobs.failure, jobs.abandoned = error, True
            finally:
                self.__dict__["_collecting"] = False
        return jobs.finished()

    def _require_jobs(self) -> None:
        """Refuse envs that cannot play jobs."""

    def _end_jobs(self) -> None:
        """If their loop goes on after all, the jobs under way are played anew."""
        if self._jobs is not None and not self._collecting:
            self._jobs = None
            self._source.end_jobs()

    def start(self) -> None:
        """Collect in a background thread, going on from the last call, until `stop`. It keeps torch's grad mode.

        Notes:
        - `collect` is refused meanwhile. `reset` and assigning `buffer` stop and start again. Neither they nor `stop`
          can be done from `on_evict` or a `Collector`'s policy, which run in the background's own thread.
        - Between two polls, the newest million episodes are kept, and the newest 32 MB of their `final_infos`.
        """
        with self._alone("start"):
            self._require_stopped("start")
            self._torch_mode = _TorchMode()
            self._start()

    def _start(self, stopping: bool = False) -> None:
        self._hand_on(self._unpolled)
        self._background = _Background(self, self._source, self._unpolled, self._torch_mode, stopping)
        self._background.start()

    def stop(self) -> None:
        """End the background's work, store the steps in hand, and raise its failure if it had one."""
        if (background := self._background) is not None:
            background.require_other_thread()
            background.stop()
            self._background = None
            background.raise_failure()

    @contextlib.contextmanager
    def running(self: _Self) -> Iterator[_Self]:
        """`start` and `stop` around a block."""
        self.start()
        try:
            yield self
        except BaseException as error:
            try:
                self.stop()
            except Exception as failure:
                if failure is not error:  # else `poll` or `sample` has raised it already
                    raise
            raise
        self.stop()

    def poll(self) -> CollectStats:
        """What the background, and any `collect` that raised, collected since the last poll. Raises its failure."""
        if self._background is not None:
            self._background.raise_failure()
            self._require_alive()
        return self._unpolled.take()

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which a new process goes on, with the envs' state in it. Save the buffer beside it."""
        self._require_stopped("take a state that fits the buffer")
        if self._collecting:
            warnings.warn(
                "collect() is under way, so a run that loads this state starts fresh episodes. To go on exactly, have "
                "the signal handler set a flag, and save between two calls",
                stacklevel=2,
            )
        content, envs = self._save()
        unreported = {"unpolled": self._unpolled.saved(), "carried": self._carried and self._carried.saved()}
        return states.sealed(self._KIND, content | unreported | {"runs": self._runs}, envs=envs)

    def load_state_dict(self, state: dict[str, Any], *, allow_pickle: bool = False) -> None:
        """Go on from a state of the same envs, on any backend and number of workers. Load the buffer first."""
        self.loader(state, allow_pickle)()

    def loader(self, state: dict[str, Any], allow_pickle: bool) -> Callable[[], None]:
        """Check a state, changing nothing, and return a function that loads it."""
        with self._alone("load a state"):
            self._require_stopped("load a state")
            content = states.opened(self._KIND, state, allow_pickle, "envs")
            load_source = self._loader(content, allow_pickle)

        def load() -> None:
            with self._alone("load a state"):
                notes = load_source()
                self._runs = content.get("runs", 0)
                self._unpolled = Totals(bounded=True).load(content["unpolled"])
                self._carried = content["carried"] and Totals().load(content["carried"])
            for note in notes:
                warnings.warn(note, stacklevel=3)

        return load

    def _require_alive(self) -> None:
        """Raise a failure of the workers that the background cannot notice while a limiter holds it."""

    def _save(self) -> tuple[dict[str, Any], states.State | None]:
        raise NotImplementedError

    def _loader(self, content: Mapping[str, Any], allow_pickle: bool) -> resuming.Loader:
        raise NotImplementedError

    def _store_steps_in_hand(self) -> None:
        """Past the limiter, as `stop` does, into the buffer that they were collected for. `poll` counts them."""
        with contextlib.suppress(RateLimited):  # that buffer has been closed
            self._start(stopping=True)
            self.stop()

    def _hand_on(self, totals: Totals) -> None:
        """Have `totals` report the episodes of a call that a limiter cut short."""
        carried, self._carried = self._carried, None
        if carried:
            totals.adopt(carried, steps=totals is self._unpolled)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a change that needs nothing to be in flight."""
        self._require_idle("make this change")
        self._end_jobs()
        was_running = self._background is not None and not self._background.stopping
        self.stop()
        try:
            yield
        finally:
            if was_running and self._background is None:
                self._start()

    def _alone(self, verb: str) -> contextlib.AbstractContextManager[Any]:
        """For `with`. Of two threads that pass the check at once, the second waits."""
        self._require_idle(verb)
        return self._changing

    def _require_idle(self, verb: str) -> None:
        if self._collecting:
            raise RuntimeError(
                f"cannot {verb}: this {type(self).__name__} is already in collect(). Wait for that call to end. To "
                "collect in several threads, give each a collector and envs of its own"
            )

    def _abandon_background(self, seconds: float) -> None:
        """`stop` for `close`: it waits only so long, and a failure that nobody has seen is a warning."""
        if (background := self._background) is not None:
            background.stop(seconds)
            self._background = None
            background.warn_of_failure()

    def _require_stopped(self, verb: str) -> None:
        self._end_jobs()
        if self._background is not None and self._background.stopping:  # an interrupt cut its `stop` short
            self.stop()
        if self._background is not None:
            raise RuntimeError(f"cannot {verb}: this {type(self).__name__} runs in the background. Call stop() first")


def checked_reset_seed(seed: int | None, options: Any) -> int | None:
    """It also refuses options that would reset only some of the envs."""
    if isinstance(options, dict) and "reset_mask" in options:
        raise ValueError("options['reset_mask'] cannot be used here: a collector resets all of its envs")
    return None if seed is None else arguments.integer("seed", seed, 0)


class _TorchMode:
    """Whether torch records gradients in this thread. A new thread starts with them on."""

    def __init__(self) -> None:
        self._torch = torch = sys.modules.get("torch")
        self._modes = torch and (torch.is_inference_mode_enabled(), torch.is_grad_enabled())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._torch and self._modes:
                stack.enter_context(self._torch.inference_mode(self._modes[0]))
                stack.enter_context(self._torch.set_grad_enabled(self._modes[1]))
            yield


class _Background:
    def __init__(
        self, owner: Collecting, source: Source, totals: Totals, torch_mode: _TorchMode, stopping: bool
    ) -> None:
        self._feeder, self._torch_mode = Feeder(source.buffer), torch_mode
        self._feeder.stopping = stopping
        self._ended = threading.Event()  # not `join`, after which an interrupt leaves a live thread marked as ended
        self._thread = threading.Thread(target=self._run, args=(source, totals), name="vecenv-collector", daemon=True)
        # When the owner is dropped, and at exit ahead of the finalizers that close the envs.
        self._at_exit = multiprocessing.util.Finalize(owner, self.stop, (_EXIT_GRACE,), exitpriority=11)

    @property
    def stopping(self) -> bool:
        return self._feeder.stopping

    def start(self) -> None:
        self._thread.start()

    def _run(self, source: Source, totals: Totals) -> None:
        self._feeder.take_over_thread()
        try:
            with totals.timing(), self._torch_mode.applied():
                source.run(Goal(halted=lambda: self._feeder.stopping), totals)
        except BaseException as error:
            self._feeder.fail(error)
        finally:
            self._at_exit.cancel()
            self._ended.set()

    def require_other_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "the background cannot be stopped, reset or given a buffer by its own policy or on_evict, since it "
                "would wait for itself. Set a flag there, and act on it in the thread that called start()"
            )

    def stop(self, seconds: float = float("inf")) -> None:
        self._feeder.stop()
        deadline = time.monotonic() + seconds
        # In a forked child the thread is not alive, and never sets the event.
        while self._thread.is_alive() and not self._ended.wait(0.05) and time.monotonic() < deadline:
            pass
        self._feeder.leave()

    def raise_failure(self) -> None:
        if self._feeder.failure is not None:
            raise self._feeder.take_failure()

    def warn_of_failure(self) -> None:
        if self._feeder.failure is not None and not self._feeder.reported:
            warnings.warn(f"the background had failed: {self._feeder.failure!r}", RuntimeWarning, stacklevel=4)
