"""Resets and steps: from the caller's arguments to jobs, and from the result block to the caller's results."""

from __future__ import annotations

import contextvars
import itertools
import math
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecenv.data.layout import Layout
from vecenv.data.packing import Unsendable
from vecenv.envs.arguments import ResetArgs
from vecenv.envs.results import SPARE, BlockPlan, ResultBlock
from vecenv.errors import VecEnvError, name_envs
from vecenv.failures import Failure
from vecenv.runner import inputs
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job, Posts, Values
from vecenv.runner.moves import Move, Resetting, Stepping
from vecenv.runner.spaces import Agreement
from vecenv.system.machine import available_memory, describe_bytes
from vecenv.system.shared_array import SharedArray
from vecenv.workers.messages import Request

Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]

# An argument would not get through a vector wrapper's `reset`.
_AS_AUTORESET = contextvars.ContextVar("as_autoreset", default=False)
_FIRST = operator.itemgetter(0)
# A caller that sends the next steps in less than this share of a step's time may as well be asked for each worker.
_QUICK_CALLER = 0.2


class EpisodeOver(ResetNeeded, VecEnvError, AssertionError):
    """An `AssertionError` too, since that is what `SyncVectorEnv` raises."""


def as_autoreset(reset: Callable[..., Any], **arguments: Any) -> Any:
    """Call `reset`, of a runner or of any wrappers on it. If no options reach it, `set_reset_options` gives them."""
    context = contextvars.copy_context()
    context.run(_AS_AUTORESET.set, True)
    return context.run(reset, **arguments)


class Stepper:
    """In every method, `ids` of None means all the envs. The caller of those that make or read a job holds the turn."""

    def __init__(self, dispatcher: Dispatcher, agreed: Agreement, shared: bool) -> None:
        """With `shared`, the groups write to this process's block. Otherwise their rows come with their replies."""
        self._dispatcher, self._pool, self._shared = dispatcher, dispatcher.pool, shared
        self._actions, self._normalised = Layout(agreed.single_action_space), agreed.normalised
        self._all, options = range(dispatcher.num_envs), dispatcher.options
        self._format_infos, self._manual_resets = options.info_format, options.autoreset_mode is AutoresetMode.DISABLED
        self._batched = agreed.batched
        self._way = "ask" if shared else "move"  # the method of `GroupHost`
        # Of `receive_steps`: when it returned, the seconds that those steps took, and the caller's usual time away.
        self._returned = self._round = self._away = 0.0
        self.moves = 0  # calls that have begun to reset, step or load envs: one for each, whoever made it
        # Beside the block: the copy handed to the caller, the one kept for restarts, and those of a transport.
        copies = 1 + (options.max_restarts > 0) + 2 * (not shared)
        observations = Layout(agreed.single_observation_space)
        plan = BlockPlan.fit(observations, self._actions, len(self._all), copies, agreed.single_reward_space.shape)
        self._array = _shared_array(plan) if shared and not self._pool.in_process else None
        self._block: Any = ResultBlock(plan, self._array and self._array.memory, shared=bool(self._array))
        memory = self._array or (self._block.memory if shared else None)
        dispatcher.attach(Request("attach", (plan, memory)), self._block)
        # The usual step is of all envs, with one array of actions. For each slot and dtype that it has come with:
        # where its actions go, and its job.
        self._usual: dict[tuple[int, Any], tuple[np.ndarray, Move]] = {}
        one_array = shared and not self._actions.nested and self._actions.fixed
        self._usual_shape = (len(self._all), *self._actions.leaves[0].shape) if one_array else None

    def release(self) -> None:
        """Let the block go, at close."""
        if self._array:
            self._array.close()
        self._block, self._usual = None, {}

    def turn(self) -> Any:
        """For `with`: no other thread reaches the envs meanwhile."""
        return self._dispatcher.turns.take()

    def settle(self) -> None:
        """What a full reset does first, for an adapter that goes on to reset every env by itself."""
        with self._dispatcher.turns.take():
            self._dispatcher.settle(reset_owed=False)

    # Resetting

    def reset_job(self, seed: Any, options: Any, ids: list[int] | None, deferred: bool = False) -> Move:
        """`deferred` is for `reset_async`, which like Gymnasium's does not take the place of a pending call."""
        dispatcher, listed = self._dispatcher, self._all if ids is None else ids
        each = inputs.options_by_env(options, listed)
        doubt = None if each is not None else inputs.check_options(options)
        mask, options = inputs.split_reset_mask(options, len(self._all))
        if mask is not None and ids is not None:
            raise ValueError(f"give either env_ids={ids} or options['reset_mask'], not both")
        seeds = inputs.seeds_by_env(seed, listed)
        if mask is not None:
            seeds = {i: seeds[i] for i in np.flatnonzero(mask).tolist()}
        if self._batched and (ids is not None or len(seeds) < len(self._all) or each is not None):
            raise _of_a_subset("reset with env_ids, a reset_mask or a list of options")
        if each is None:
            packed = dict.fromkeys(seeds, inputs.packed(self._pool.pack, "options", options))
        else:
            packed = {i: inputs.packed(self._pool.pack, "options", one) for i, one in each.items()}
        if len(seeds) == len(self._all) and not (deferred and dispatcher.awaited()):
            dispatcher.settle()
        else:
            dispatcher.require_idle("reset", ids)
        self.moves += 1
        dispatcher.restarts.note_seeds(seeds)
        args = ResetArgs(seeds, packed, _AS_AUTORESET.get() and not doubt and not options)
        return self._resetting(ids, self._block.free_slot() if ids is None else SPARE, args, doubt)

    def _resetting(self, ids: list[int] | None, slot: int, args: ResetArgs, doubt: str | None = None) -> Move:
        shares = self._dispatcher.divide(ids)
        posts = [(one, Request(self._way, ("reset", own, slot, args))) for one, own, _ in shares]
        return Resetting(self._dispatcher, posts, ids, slot, doubt)

    def reset_result(self, job: Move) -> tuple[Any, dict[str, Any]]:
        rows = None if job.ids is None else np.array(job.ids, np.intp)
        return self._block.observations(job.slot, rows), self._info(job.values, job.ids, "reset")

    def loaded(self) -> Any:
        """The envs have been loaded. Returns their observations, which a reset of none brings to the block."""
        self._dispatcher.run(job := self._resetting(None, SPARE, ResetArgs({}, {})))
        self._dispatcher.restarts.note_loaded()
        return self.reset_result(job)[0]

    # Stepping

    def step(self, actions: Any, ids: list[int] | None) -> Step:
        with self._dispatcher.turns.take():
            if (job := self._prepare(actions, ids)) is None:
                self._dispatcher.run(job := self._general_job(actions, ids))
            elif self._dispatcher.broadcast(job, job.posts[0][1]):
                if self._dispatcher.restarts.on:
                    self._dispatcher.restarts.note_results(self._all, job.slot)
                return self.step_result(None, [], job.slot)
            return self.step_result(ids, job.values, job.slot)

    def step_job(self, actions: Any) -> Move:
        if (usual := self._prepare(actions, None)) is None:
            return self._general_job(actions, None)
        return Stepping(self._dispatcher, usual.posts, None, usual.slot)

    def send(self, actions: Any, ids: list[int], together: bool = False, hold: bool = False) -> list[Move]:
        """Leave steps in flight: as one job if `together`, and else so that each env is reported as it finishes.

        An env whose episode is over is reset in place of its step, even under DISABLED. With `hold`, one whose episode
        ends is not reset, even under SAME_STEP, and `together` makes a job for each worker.
        """
        if self._batched:
            raise _of_a_subset("send")
        dispatcher = self._dispatcher
        with dispatcher.turns.take():
            dispatcher.require_idle("step", ids)
            self.moves += 1
            self._pool.before_work(len(ids))
            if together:
                shares = dispatcher.divide(ids)
            else:
                shares = [(dispatcher.worker_of[i], [i], [row]) for row, i in enumerate(ids)]
            posts = self._posts(actions, ids, shares, SPARE, True, hold)
            parts = [(posts, ids)] if together and not hold else [([post], post[1].args[1]) for post in posts]
            jobs: list[Move] = [Stepping(dispatcher, some, own, SPARE) for some, own in parts]
            dispatcher.send(jobs)
            return jobs

    def send_resets(self, jobs: Mapping[int, Any]) -> None:
        """Leave resets in flight, each with just the `seed`, `options` and `env` of its job. They come back as steps.

        A job's `env` is what `backends.job_env` gives.
        """
        if self._batched:
            raise _of_a_subset("a job")
        dispatcher, pack, moves = self._dispatcher, self._pool.pack, []
        with dispatcher.turns.take():
            dispatcher.require_idle("reset", [*jobs])
            for i, job in jobs.items():
                env = {} if job.env is None else {i: inputs.packed(pack, "the job's env", job.env)}
                args = ResetArgs({i: job.seed}, {i: inputs.packed(pack, "options", job.options)}, envs=env)
                moves.append(self._resetting([i], SPARE, args))
            self.moves += 1
            dispatcher.restarts.note_seeds({i: job.seed for i, job in jobs.items()})
            dispatcher.send(moves)

    def receive(self, count: int | None, deadline: float = math.inf, only: Job | None = None) -> tuple[list[int], Step]:
        """The ids and results of steps that were sent: the first `count` to finish, or `only` that job's."""
        with self._dispatcher.turns.take():
            return self._received(self._dispatcher.receive(count, deadline, only))

    def receive_steps(self) -> tuple[list[int], Step]:
        """All that has finished once the steps have that are behind no reset, or with none of those, once any has.

        For a quick caller, a worker that has run out of work does not wait for the others.
        """
        with self._dispatcher.turns.take():
            steps: list[Job] = []
            for worker in self._dispatcher.workers:
                steps += itertools.takewhile(lambda job: job.phase == "step", (job for job, _ in worker.unanswered))
            self._away += (min(time.perf_counter() - self._returned, self._round) - self._away) / 8
            jobs = self._dispatcher.receive_after(steps, or_idle=self._away < _QUICK_CALLER * self._round)
            self._returned = time.perf_counter()
            self._round += (max((self._returned - job.sent for job in jobs), default=0.0) - self._round) / 8
            return self._received(jobs)

    def _received(self, jobs: list[Job]) -> tuple[list[int], Step]:
        ids = [i for job in jobs for i in job.ids or ()]
        return ids, self.step_result(ids, [value for job in jobs for value in job.values])

    def step_result(self, ids: Sequence[int] | None, values: Values, slot: int = SPARE) -> Step:
        block = self._block
        info = self._info(values, ids, "step") if values else {}
        if ids is None:
            return block.observations(slot), block.reward.copy(), block.terminated.copy(), block.truncated.copy(), info
        rows = np.array(ids, np.intp)
        return block.observations(slot, rows), block.reward[rows], block.terminated[rows], block.truncated[rows], info

    def kinds(self, ids: np.ndarray) -> np.ndarray:
        """The `Kind` of these envs' last results."""
        return self._block.kind[ids]  # type: ignore[no-any-return]

    def at_fault(self, ids: np.ndarray) -> np.ndarray:
        """The mask of those that have failed by their own doing since their last real step."""
        return self._dispatcher.restarts.own_failures[ids] > 0  # type: ignore[no-any-return]

    def unscaled_rewards(self, ids: np.ndarray) -> np.ndarray | None:
        """These envs' last rewards, from beneath their NormalizeReward. None if no env has one."""
        rewards = self._block.unscaled_rewards(self._normalised)
        return None if rewards is None else rewards[ids]

    def require_steppable(self, ids: list[int] | None) -> None:
        self._dispatcher.require_idle("step", ids)
        if ids is not None and self._batched:
            raise _of_a_subset("env_ids")
        if self._manual_resets:
            ended = np.flatnonzero(self._block.terminated | self._block.truncated).tolist()
            if ended := [i for i in ended if ids is None or i in ids]:
                advice = f"with autoreset disabled, call reset(env_ids={ended}) first. Nothing was stepped"
                raise EpisodeOver(f"the episode of {name_envs(ended)} is over: {advice}", ended, "step")

    def _prepare(self, actions: Any, ids: list[int] | None) -> Move | None:
        """Get ready for a step. The usual one needs no checks: its actions are written, and its job returned."""
        self.require_steppable(ids)
        self.moves += 1
        self._pool.before_work(len(self._all if ids is None else ids))
        if ids is None and type(actions) is np.ndarray and actions.shape == self._usual_shape:
            key = (self._block.free_slot(), actions.dtype)
            if usual := self._usual.get(key) or self._learn(*key):
                usual[0][...] = actions
                return usual[1]
        return None

    def _learn(self, slot: int, dtype: Any) -> tuple[np.ndarray, Move] | None:
        if name := inputs.SHAREABLE.get(dtype):
            request = Request(self._way, ("step", None, slot, (name,), False))
            posts = [(worker, request) for worker in self._dispatcher.workers]
            job = Stepping(self._dispatcher, posts, None, slot)
            self._usual[slot, dtype] = (self._block.actions(0, name), job)
        return self._usual.get((slot, dtype))

    def _general_job(self, actions: Any, ids: list[int] | None) -> Move:
        slot = self._block.free_slot() if ids is None else SPARE
        posts = self._posts(actions, ids, self._dispatcher.divide(ids), slot, False)
        return Stepping(self._dispatcher, posts, ids, slot)

    def _posts(self, actions: Any, ids: list[int] | None, shares: Any, slot: int, *flags: bool) -> Posts:
        """Check the actions, put the arrays among them in the block, and make a request for each share and `flags`."""
        shared, pack = self._shared, self._pool.pack_copy
        columns = inputs.check_actions(self._actions, actions, self._all if ids is None else ids)
        posts = [
            (worker, Request(self._way, ("step", own, slot, inputs.action_parts(columns, rows, shared, pack), *flags)))
            for worker, own, rows in shares
        ]
        for index, column in enumerate(columns if shared else ()):
            if isinstance(column, np.ndarray):
                self._block.actions(index, inputs.SHAREABLE[column.dtype])[... if ids is None else ids] = column
        return posts

    def _info(self, values: Values, ids: Sequence[int] | None, phase: str) -> dict[Any, Any]:
        values.sort(key=_FIRST)
        row_of = None if ids is None else {i: row for row, i in enumerate(ids)}
        try:
            return self._format_infos([packed for _, packed in values], len(self._all if ids is None else ids), row_of)
        except Unsendable as error:
            self._dispatcher.fail(Failure.unsendable(error, phase))


def _of_a_subset(what: str) -> ValueError:
    return ValueError(
        f"{what} cannot be used with Batched: a native batch resets and steps no subset of its envs. Use step or "
        "step_async on all of them, or make envs of their own"
    )


def _shared_array(plan: BlockPlan) -> SharedArray:
    try:
        return SharedArray(plan.size)
    except OSError as error:
        raise MemoryError(
            f"the envs need {describe_bytes(plan.size)} of shared memory, which could not be reserved ({error}); "
            f"{describe_bytes(available_memory())} of memory is available. Use fewer envs, or backend='subproc'"
        ) from error
