"""Resets and steps: from the caller's arguments to requests, and from the result block to the caller's results."""

from __future__ import annotations

import operator
from contextvars import ContextVar
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from vecenv.errors import VecEnvError, name_envs
from vecenv.layout import Layout
from vecenv.packing import Unsendable
from vecenv.runner import inputs
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job, Posts, Values
from vecenv.workers.failures import Failure
from vecenv.workers.protocol import Request, ResetArgs, Verb
from vecenv.workers.results import SPARE, BlockPlan

Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]

# Set by `driving.as_autoreset`. An argument would not get through a vector wrapper's `reset`.
AS_AUTORESET = ContextVar("as_autoreset", default=False)
_FIRST = operator.itemgetter(0)


class EpisodeOver(ResetNeeded, VecEnvError, AssertionError):
    """An `AssertionError` too, since that is what `SyncVectorEnv` raises."""


class Stepper:
    """In every method, `ids` of None means all the envs."""

    def __init__(
        self, dispatcher: Dispatcher, observations: Layout, actions: Layout, reward_shape: tuple[int, ...] = ()
    ) -> None:
        self._dispatcher, self._backend, self._actions = dispatcher, dispatcher.backend, actions
        options, shared, self._all = self._backend.options, self._backend.shares_memory, range(dispatcher.num_envs)
        self._format_infos, self._manual_resets = options.info_format, options.autoreset_mode is AutoresetMode.DISABLED
        # Beside the block: the copy handed to the caller, the restart log's, and those of a transport.
        copies = 1 + (options.max_restarts > 0) + 2 * (not shared)
        plan = BlockPlan.fit(observations, actions, len(self._all), copies, reward_shape)
        self._block: Any = self._backend.allocate(plan)
        dispatcher.attach(self._block)
        # The usual step is of all envs, with one array of actions. For each slot and dtype that it has come with:
        # where its actions go, and its request.
        self._usual: dict[tuple[int, Any], tuple[np.ndarray, Request]] = {}
        one_array = shared and not actions.nested and actions.fixed
        self.normalised: list[int] = []  # the envs whose rewards are
        self.moves = 0  # resets, steps and loads that have begun
        self._usual_shape = (len(self._all), *actions.leaves[0].shape) if one_array else None

    def release(self) -> None:
        """Let the block go, at close."""
        self._block, self._usual = None, {}

    def start_reset(self, seed: Any, options: Any, ids: list[int] | None, deferred: bool = False) -> Job:
        """`deferred` is for `reset_async`, which like Gymnasium's does not take the place of a pending call."""
        dispatcher, pack = self._dispatcher, self._backend.pack_argument
        each = inputs.options_by_env(options, self._all if ids is None else ids)
        packed_each = {i: inputs.packed(pack, "options", one) for i, one in (each or {}).items()}
        options = options if each is None else None
        doubt = inputs.check_options(options)
        mask, options = inputs.split_reset_mask(options, len(self._all))
        if mask is not None and ids is not None:
            raise ValueError(f"give either env_ids={ids} or options['reset_mask'], not both")
        seeds = inputs.seeds_by_env(seed, self._all if ids is None else ids)
        packed = inputs.packed(pack, "options", options)
        if mask is not None:
            seeds = {i: seeds[i] for i in np.flatnonzero(mask).tolist()}
        if len(seeds) == len(self._all) and not (deferred and dispatcher.awaited()):
            dispatcher.settle()
        else:
            dispatcher.require_idle("reset", ids)
        self.moves += 1
        dispatcher.log.note_seeds(seeds)
        slot = self._block.free_slot() if ids is None else SPARE
        if packed_each:  # a request has one set of options, so each env gets its own request
            job = Job(ids, slot)
            for i, options in packed_each.items():
                request = Request(Verb.RESET, ResetArgs({i: seeds[i]}, options), [i], slot)
                dispatcher.submit(job, [(dispatcher.worker_of[i], request)])
            return job
        args = ResetArgs(seeds, packed, doubt, AS_AUTORESET.get() and not doubt and not options)
        posts = [(worker, Request(Verb.RESET, args, own, slot)) for worker, own, _ in dispatcher.divide(ids)]
        return dispatcher.submit(Job(ids, slot), posts)

    def reset_result(self, job: Job) -> tuple[Any, dict[str, Any]]:
        rows = None if job.ids is None else np.array(job.ids, np.intp)
        return self._block.observations(job.slot, rows), self._info(job.values, job.ids, "reset")

    def step(self, actions: Any, ids: list[int] | None) -> Step:
        request = self._prepare(actions, ids)
        if request is not None:
            return self.step_result(None, self._dispatcher.step_all(request), request.slot)
        job = self._dispatcher.wait(self._submit(actions, ids))
        return self.step_result(ids, job.values, job.slot)

    def start_step(self, actions: Any) -> Job:
        request = self._prepare(actions, None)
        if request is None:
            return self._submit(actions, None)
        return self._dispatcher.submit(Job(None, request.slot), [(one, request) for one in self._dispatcher.workers])

    def send(self, actions: Any, ids: list[int]) -> None:
        self._require_steppable(ids)
        self._dispatcher.send(self.timed_requests(actions, ids, together=False))

    def timed_requests(self, actions: Any, ids: list[int], together: bool) -> Posts:
        """A request for each worker if `together`. Else one for each env, so that each is reported as it finishes."""
        self.moves += 1
        self._backend.before_step(len(ids))
        worker_of = self._dispatcher.worker_of
        shares = self._dispatcher.divide(ids) if together else [(worker_of[i], [i], [row]) for row, i in enumerate(ids)]
        return self._requests(Verb.TIMED_STEP, SPARE, actions, ids, shares)

    def step_result(self, ids: list[int] | None, values: Values, slot: int = SPARE) -> Step:
        block = self._block
        info = self._info(values, ids, "step") if values else {}
        if ids is None:
            return block.observations(slot), block.reward.copy(), block.terminated.copy(), block.truncated.copy(), info
        rows = np.array(ids, np.intp)
        return block.observations(slot, rows), block.reward[rows], block.terminated[rows], block.truncated[rows], info

    def unscaled_rewards(self) -> np.ndarray | None:
        return self._block.unscaled_rewards(self.normalised)  # type: ignore[no-any-return]

    def _require_steppable(self, ids: list[int] | None) -> None:
        self._dispatcher.require_idle("step", ids)
        if self._manual_resets:
            ended = np.flatnonzero(self._block.terminated | self._block.truncated).tolist()
            if ended := [i for i in ended if ids is None or i in ids]:
                advice = f"with autoreset disabled, call reset(env_ids={ended}) first. Nothing was stepped"
                raise EpisodeOver(f"the episode of {name_envs(ended)} is over: {advice}", ended, "step")

    def _prepare(self, actions: Any, ids: list[int] | None) -> Request | None:
        """Get ready for a step. The usual one needs no checks: its actions are written, and its request returned."""
        self._require_steppable(ids)
        self.moves += 1
        self._backend.before_step(len(self._all if ids is None else ids))
        if ids is None and type(actions) is np.ndarray and actions.shape == self._usual_shape:
            key = (self._block.free_slot(), actions.dtype)
            if usual := self._usual.get(key) or self._learn(*key):
                usual[0][...] = actions
                return usual[1]
        return None

    def _learn(self, slot: int, dtype: Any) -> tuple[np.ndarray, Request] | None:
        if name := inputs.SHAREABLE.get(dtype):
            self._usual[slot, dtype] = (self._block.actions(0, name), Request(Verb.STEP, (name,), None, slot))
        return self._usual.get((slot, dtype))

    def _submit(self, actions: Any, ids: list[int] | None) -> Job:
        slot = self._block.free_slot() if ids is None else SPARE
        posts = self._requests(Verb.STEP, slot, actions, ids, self._dispatcher.divide(ids))
        return self._dispatcher.submit(Job(ids, slot), posts)

    def _requests(self, verb: Verb, slot: int, actions: Any, ids: list[int] | None, shares: Any) -> Posts:
        """Check the actions, put the arrays among them in the block, and make a request for each share."""
        shared, pack = self._backend.shares_memory, self._backend.pack_actions
        columns = inputs.check_actions(self._actions, actions, self._all if ids is None else ids)
        posts = [
            (worker, Request(verb, inputs.action_parts(columns, rows, shared, pack), own, slot))
            for worker, own, rows in shares
        ]
        for index, column in enumerate(columns if shared else ()):
            if isinstance(column, np.ndarray):
                self._block.actions(index, inputs.SHAREABLE[column.dtype])[... if ids is None else ids] = column
        return posts

    def _info(self, values: Values, ids: list[int] | None, phase: str) -> dict[Any, Any]:
        values.sort(key=_FIRST)
        row_of = None if ids is None else {i: row for row, i in enumerate(ids)}
        try:
            return self._format_infos([packed for _, packed in values], len(self._all if ids is None else ids), row_of)
        except Unsendable as error:
            self._dispatcher.fail(Failure.unsendable(error, phase))
