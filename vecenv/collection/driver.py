"""Policy -> envs -> buffer, storing only real transitions.

Driver      when to start afresh, and what a state holds
schedules   which envs step when, and what is in flight; `jobs` and `bulk` have one more each
deciding    asking the policy, with its `memory`, and the `plans` that are still to be played
transitions results into rows, with the episodes under way (`tally`) and the buffer's segments (`recorder`)
envs        other libraries' vector envs as ours
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.error import ClosedEnvironmentError

from vecenv.collection import bulk, schedules
from vecenv.collection.autoreset import patched
from vecenv.collection.deciding import Decider
from vecenv.collection.envs import adapted
from vecenv.collection.jobs import JobSchedule
from vecenv.collection.memory import Memory, saved_state
from vecenv.collection.probing import Traits
from vecenv.collection.recorder import Recorder
from vecenv.collection.stats import Goal, Totals
from vecenv.collection.transitions import Ready, Transitions
from vecenv.data import infos
from vecenv.errors import RateLimited, VecEnvError


class Driver:
    """The one loop, under `Collector` and inside each actor. Its arguments have been checked, each by itself."""

    def __init__(
        self,
        envs: Any,
        traits: Traits,
        policy: Callable[..., Any] | None,
        *,
        seed: int | None = None,
        wait_num: int | None = None,
        groups: int = 1,
        pass_context: bool = False,
        initial_state: Any = None,
        chunk: int | None = None,
        on_decide: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        self._envs, self.initial_state = adapted(envs, traits), initial_state
        if wait_num is not None or groups > 1:
            self.require_subsets(f"groups={groups}" if groups > 1 else f"wait_num={wait_num}")
        if chunk is not None and not self._envs.actions.fixed:
            raise ValueError(f"chunk={chunk} needs actions of a fixed size, got {envs.single_action_space}")
        self._memory: Memory | None = None  # for the policy's context, if it takes one
        if pass_context or initial_state is not None:
            self._memory = Memory(envs.num_envs, self._envs.actions, traits.reward_shape, initial_state)
        self._transitions = Transitions(self._envs, self._memory, chunk)
        self._decider = Decider(self._envs, self._transitions, self._memory, chunk)
        self._tally, self._parts = self._transitions.tally, (self._envs, self._transitions, self._decider)
        self._wait_num = envs.num_envs // groups if groups > 1 else wait_num
        self._schedule: schedules.Schedule
        if groups > 1:
            self._schedule = schedules.Groups(*self._parts, groups)
        elif wait_num or self._envs.batch_size or (chunk and self._envs.stepper is not None):
            self._schedule = schedules.FirstReady(*self._parts, wait_num)
        elif chunk is None and self._memory is None and bulk.suits(self._envs):
            self._schedule = bulk.Bulk(*self._parts)
        else:
            self._schedule = schedules.Lockstep(*self._parts)
        self._jobs: JobSchedule | None = None  # it takes the schedule's place while jobs are under way
        self._seed = seed  # until the first reset
        self._last_seed: int | None = None
        self._unplayed: tuple[int, Any, Any] | None = None  # the arguments of a reset that no step has followed
        self._decider.seed_actions(seed)
        self._decider.on_decide = on_decide
        # False from the start of every change until its end, so that wherever an error lands, a reset follows.
        self._whole = False
        self._fresh = False  # no step has been taken since the reset
        self.policy = policy

    @property
    def envs(self) -> Any:
        return self._envs.envs

    @property
    def policy(self) -> Callable[..., Any] | None:
        return self._decider.policy

    @policy.setter
    def policy(self, policy: Callable[..., Any] | None) -> None:
        if policy is not None and not callable(policy):
            raise TypeError(f"policy must be a function from observations to actions, or None, got {policy!r}")
        self._decider.policy = policy

    @property
    def buffer(self) -> Any:
        return self._transitions.recorder.buffer

    @buffer.setter
    def buffer(self, buffer: Any) -> None:
        self._transitions.use(buffer)

    @property
    def recorder(self) -> Recorder:
        return self._transitions.recorder

    @property
    def owed(self) -> np.ndarray:
        """Under a goal of episodes, those that each env has still to finish."""
        return self._tally.owed

    def require_subsets(self, what: str) -> None:
        if self._envs.stepper is None or self._envs.batch_size:
            raise ValueError(
                f"{what} needs a vecenv.VectorEnv with no vector wrapper and no native batch, got {self.envs}: those "
                "know only whole steps. Use vecenv.make, and wrap each env with make(..., wrappers=[...])"
            )

    def goes_on(self) -> bool:
        return self._whole and not self._envs.watch.moved()

    def reset(self, seed: int | None = None, options: Any = None, recorded: Sequence[Any] | None = None) -> None:
        """`recorded` are each env's options, for the episodes' records."""
        self.end_jobs()
        self._resume()
        self._reset(seed, options, recorded)
        self._whole = self._fresh = True

    def run(self, goal: Goal, totals: Totals) -> None:
        if goal.older is not None:
            self._tally.aim(Goal(), goal.older)
            self._whole = self._resume()
        self.aim(goal, totals)
        self.advance()

    def aim(self, goal: Goal, totals: Totals, midway: bool = False) -> None:
        """Set what `advance` works towards, and where it counts. `midway`: the episodes under way are this goal's."""
        if self._jobs is not None and self._jobs.jobs is not goal.jobs:
            self.end_jobs()
        self._whole &= self._fresh or midway or goal.episodes is None
        self._tally.aim(goal, totals)

    def advance(self) -> None:
        """Collect until the goal is reached or halted. After a halt, another call goes on."""
        recorder, tally, goes_on = self._transitions.recorder, self._tally, self._resume()
        if tally.goal.jobs is not None:
            if self._envs.watch.moved():
                self.end_jobs()
            self._jobs = self._jobs or JobSchedule(*self._parts, self._wait_num, tally.goal.jobs)
        else:
            if not goes_on or (self._decider.unasked and self.policy is not None):
                if tally.reached():
                    recorder.finish()
                    return
                self._reset(None, None, None)
            self._claim_seed_again()
        self._fresh, self._unplayed = False, None
        try:
            (self._jobs or self._schedule).run()
        except schedules.Refused as refused:
            recorder.keep()
            self._whole = not (tally.episodic or self._jobs)
            raise refused.__cause__ from refused.__cause__.__cause__  # type: ignore[misc,union-attr]
        except BaseException as error:
            recorder.drop()
            self.end_jobs(settle=isinstance(error, Exception))
            raise
        # Envs past their share are in episodes whose start was not stored.
        self._whole = not self._jobs and (not tally.episodic or bool(tally.owed.any()))
        recorder.finish()

    def end_jobs(self, settle: bool = True) -> None:
        """Give the jobs under way back. With `settle`, the envs are left with nothing in flight."""
        jobs, self._jobs = self._jobs, None
        if jobs is not None:
            jobs.give_back()
            if not self.recorder.holds_steps:  # else the next reset cuts, once they are stored
                self._transitions.abandon(self._tally.everyone)
            if settle and not self._envs.watch.moved():
                with contextlib.suppress(VecEnvError, ClosedEnvironmentError):  # the next call of the envs raises it
                    self._envs.stepper.settle()

    def _resume(self) -> bool:
        """Begin a change by storing the steps that a limiter held back. Says whether the episodes can go on."""
        whole, self._whole, recorder = self.goes_on(), False, self._transitions.recorder
        try:
            recorder.resume()
        except RateLimited:
            self._whole = whole
            raise
        except BaseException:
            recorder.drop()
            raise
        return whole

    def _reset(self, seed: int | None, options: Any, recorded: Sequence[Any] | None) -> None:
        envs, everyone, began = self._envs, self._tally.everyone, perf_counter()
        seed = self._seed if seed is None else seed
        if seed is not None:
            seed = claim_seeds(self.buffer, seed, envs.num_envs)
        obs, info = envs.reset(seed, options)
        self._tally.totals.seconds_in["envs"] += perf_counter() - began
        self._transitions.abandon(everyone)
        if seed is not None:
            self._last_seed = seed
            self._decider.seed_actions(seed)
        self._unplayed = None if seed is None else (seed, options, recorded)
        # A native batch has one stream for all its envs, so no episode has a seed of its own.
        first = (
            None if seed is None or envs.traits.batched or envs.traits.draw is None else seed + envs.traits.first_env
        )
        if first is not None or recorded is not None:
            each = enumerate(recorded or [None] * len(everyone))
            self._tally.origins[:] = [{"seed": None if first is None else first + i, "options": one} for i, one in each]
        if not envs.batch_size:
            self._transitions.count_restarts(everyone)
        self._schedule.restart(Ready(everyone, obs, info))
        self._seed, self._decider.unasked = None, False

    def _claim_seed_again(self) -> None:
        """The buffer may have been given or loaded after the reset."""
        if self._unplayed is not None:
            seed, options, recorded = self._unplayed
            if (unseen := claim_seeds(self.buffer, seed, self._envs.num_envs)) != seed:
                self._reset(unseen, options, recorded)

    # Saving and loading, between two runs

    def progress(self) -> list[dict[str, Any]]:
        """Each env's, so that it does not matter how envs are shared among drivers. The observations are left out."""
        whole = self.goes_on()
        common = {"whole": whole, "fresh": self._fresh, "seed": self._seed, "ended": False, "info": None}
        random, plans = self._decider.random, self._transitions.plans
        saved = [
            common
            | self._tally.saved(i)
            | {"random": random.saved(i)}
            | ({"plan": plans.saved(i), "origin": self._tally.origins[i]} if whole else {})
            for i in range(self._envs.num_envs)
        ]
        if self._memory is not None:
            for one, memory in zip(saved, self._memory.saved(with_state=not self._decider.unasked), strict=True):
                one["memory"] = memory
        keys = "all" if self._memory is not None else self.buffer.info_keys if self.recorder.stores_info else ()
        if self.policy is None and keys != "all":
            keys = {*keys, *self._decider.random.info_keys}
        for ready in self._schedule.waiting() if whole else ():
            for row, i in enumerate(ready.ids.tolist()):
                saved[i]["ended"] = ready.ended is not None and bool(ready.ended[row])
                if keys:
                    info = infos.row(ready.info, row)
                    saved[i]["info"] = {key: info[key] for key in info if keys == "all" or key in keys}
        return saved

    def turn(self, with_obs: bool) -> dict[str, Any]:
        """What a `Collector` needs beside the progress. Only lockstep can give its observations."""
        ready = next(iter(self._schedule.waiting()), None) if self.goes_on() else None
        return {
            "first": 0 if ready is None else int(ready.ids[0]),
            "obs": ready.obs if ready is not None and with_obs else None,
            "filler": self._decider.filler,
            "last_seed": self._last_seed,
        }

    def forget(self) -> None:
        """A load begins. Should it fail, a reset follows."""
        self._whole, self._unplayed = False, None

    def reset_unseen(self, last_seed: int | None) -> None:
        """Reset the envs with a seed that follows from the last, and leave the random actions as they are."""
        self._last_seed = int(np.random.SeedSequence(last_seed, spawn_key=(0,)).generate_state(1)[0] >> 2)
        self._envs.reset(self._last_seed, None)

    def reset_lost(self, obs: Any, lost: np.ndarray) -> tuple[Any, list[dict[str, Any]]]:
        """Reset the envs of this mask through the wrappers. Returns `obs` with their rows replaced, and infos."""
        self._envs.watch.claim()
        ids = np.flatnonzero(lost)
        fresh, info = self._envs.reset_some(ids)
        own = {i: infos.row(info, row) for row, i in enumerate(ids.tolist())}
        return patched(self._envs.observations, obs, ids, fresh), [own.get(i, {}) for i in range(len(lost))]

    def go_on(
        self,
        obs: Any,
        progress: Sequence[dict[str, Any]],
        exact: np.ndarray,
        last_infos: Sequence[dict[str, Any]],
        turn: dict[str, Any] | None = None,
    ) -> None:
        """The envs that are `exact` are where `progress` left them. The others have just been reset."""
        everyone, self._seed = self._tally.everyone, progress[0]["seed"]
        for i, one in enumerate(progress):
            self._decider.random.load(i, one["random"])
        self._tally.load(progress)
        self._tally.clear(everyone[~exact])
        self._decider.filler = turn and turn["filler"]
        if not all(one["whole"] for one in progress):
            return
        self._transitions.plans.left[:] = 0
        for i, one in enumerate(progress):
            if exact[i] and one.get("plan") and self._decider.chunk:
                self._transitions.plans.load(i, one["plan"])
        if self._memory is not None:
            self._memory.load([one.get("memory") for one in progress])
        midway = [one for one, same in zip(progress, exact, strict=True) if same and one["length"]]
        self._decider.unasked = self.initial_state is not None and not all(map(saved_state, midway))
        self._envs.watch.claim()
        rows = zip(progress, exact, last_infos, strict=True)
        own = [one["info"] if same and one["info"] is not None else last for one, same, last in rows]
        info, ended = infos.from_rows(enumerate(own), len(own)), exact & [one["ended"] for one in progress]
        self.recorder.reopen(obs, info)
        self._schedule.restart(Ready(everyone, obs, info, ended if ended.any() else None))
        self._schedule.begin_with(turn["first"] if turn else 0)
        self._whole, self._fresh = True, all(one["fresh"] for one in progress)


def claim_seeds(buffer: Any, seed: int, num_envs: int) -> int:
    """`seed`, or the next whose episodes a loaded buffer has not had."""
    if (seeds := getattr(buffer, "seeds", None)) is not None:
        seed = seeds.unseen(seed, num_envs)
        seeds.note(seed, num_envs)
    return seed
