"""`VectorEnv`: the one API, over any kind of worker."""

from __future__ import annotations

import math
import time
import warnings
from typing import Any

import numpy as np
from gymnasium.error import NoAsyncCallError

from vecenv import arguments
from vecenv.runner.calls import Calls
from vecenv.runner.dispatcher import Job
from vecenv.runner.inputs import SHAREABLE, check_actions, parts_for
from vecenv.runner.lifecycle import EnvIds
from vecenv.runner.resets import seeds_by_env, split_reset_mask
from vecenv.workers.process import openmp
from vecenv.workers.results import SPARE

Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class VectorEnv(Calls):
    """Many envs behind Gymnasium's vector API. Use `make` or one of the four backends to get one.

    Results are writable, and the caller's own for as long as it holds them. One thread drives a runner.
    """

    def _connect(self) -> None:
        super()._connect()
        leaves = self._action_layout.leaves
        simple = self._pool.crew.shares_memory and not self._action_layout.nested and leaves[0].fixed
        self._plain_shape = (self.num_envs, *leaves[0].shape) if simple else None

    # Resetting

    def reset(self, *, seed: Any = None, options: Any = None, env_ids: EnvIds = None) -> tuple[Any, dict[str, Any]]:
        """Start new episodes in all envs, in `env_ids`, or in those of `options["reset_mask"]`.

        An int seeds env i with `seed + i`, a list gives each its own, and a `SeedSequence` spawns them. A full reset
        first waits out envs in flight, and makes the runner usable after Ctrl-C.
        """
        job = self._start_reset(seed, options, env_ids)
        self._pool.wait(job)
        return self._reset_result(job)

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        self._defer("reset", self._start_reset(seed, options, None))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        return self._reset_result(self._wait("reset", timeout))

    def _start_reset(self, seed: Any, options: Any, env_ids: EnvIds) -> Job:
        pool, ids = self._pool, self._ids(env_ids)
        mask, options = split_reset_mask(options, self.num_envs)
        if mask is not None and ids is not None:
            raise ValueError(f"give either env_ids={ids} or options['reset_mask'], not both")
        seeds = seeds_by_env(seed, self._all if ids is None else ids)
        sealed = self._seal("options", options)
        if mask is not None:
            seeds = {i: seeds[i] for i in np.flatnonzero(mask).tolist()}
        if ids is None and len(seeds) == self.num_envs and not (self.closed or pool.stopped or pool.failure):
            self._settle()
        self._require_idle("reset", ids)
        pool.ledger.note_seeds(seeds)
        slot = pool.slots.free_slot() if ids is None else SPARE
        posts = [(worker, ("reset", slot, own, (seeds, sealed))) for worker, own, _ in pool.divide(ids)]
        return pool.submit(Job(slot, ids), posts)

    def _settle(self) -> None:
        """Clear the way for a full reset. An `*_async` call stands until it has been waited for."""
        if self._pool.busy:
            self._pool.recover()
        elif self._pending and not self._timed_out:
            return
        self._pool.drain()
        self._pending, self._timed_out = None, False
        self._in_flight.clear()

    def _reset_result(self, job: Job) -> tuple[Any, dict[str, Any]]:
        rows = None if job.ids is None else np.array(job.ids, np.intp)
        return self._pool.slots.observations(job.slot, rows), self._pool.info(job.values, job.ids, "reset")

    def set_reset_options(self, options: Any, env_ids: EnvIds = None) -> None:
        """Have every later autoreset of these envs pass `options`: one dict or None for all, or a list, one each."""
        pool, ids = self._pool, self._ids(env_ids)
        each = self._spread("options", options, ids, broadcast=False)
        for one in each.values():
            if one is not None and (not isinstance(one, dict) or "reset_mask" in one):
                raise TypeError(f"options must be None or a dict without 'reset_mask', got {one!r}")
        sealed = {i: None if one is None else self._seal("options", one) for i, one in each.items()}
        self._require_idle("call", ids)
        for i, parcel in sealed.items():
            pool.ledger.reset_options[i] = parcel
        pool.wait(pool.submit(Job(), [(w, ("set_reset_options", 0, own, sealed)) for w, own, _ in pool.divide(ids)]))

    # Stepping

    def step(self, actions: Any, env_ids: EnvIds = None) -> Step:
        """Step all envs, or those of `env_ids`; arguments and results have one row for each, in that order.

        What follows an episode's last step depends on `autoreset_mode`. NEXT_STEP: that step returns the final
        observation, and the next ignores its action and returns the reset one with reward 0. SAME_STEP: it returns
        the reset observation, and the final one is in `info["final_obs"]`. DISABLED: the env must be reset first.
        """
        pool = self._pool
        # The usual step has a way of its own: on a few cheap envs, each call that it saves is worth a percent or two.
        if env_ids is None and type(actions) is np.ndarray and actions.shape == self._plain_shape:
            unusable = self.closed or pool.stopped or pool.failure or pool.busy
            if unusable or self._pending or self._in_flight or self._check_ended:
                self._require_idle("step", None)
            slots = pool.slots
            slot = slots.free_slot() if slots.lends else SPARE
            if known := slots.plain_steps.get((slot, actions.dtype)):
                if pool.slow_waits > 3:
                    openmp.release_threads()
                known[0][...] = actions
                values = pool.step_all(known[1])
                obs = slots.observations(slot) if slots.whole is None else slots.whole.copy()
                info = pool.info(values, None, "step") if values else {}
                return obs, slots.reward.copy(), slots.terminated.copy(), slots.truncated.copy(), info
        job = self._start_step(actions, env_ids)
        pool.wait(job)
        return self._step_result(job.slot, job.ids, job.values)

    def step_async(self, actions: Any) -> None:
        self._defer("step", self._start_step(actions, None))

    def step_wait(self, timeout: float | None = None) -> Step:
        job = self._wait("step", timeout)
        return self._step_result(job.slot, job.ids, job.values)

    def _start_step(self, actions: Any, env_ids: EnvIds) -> Job:
        pool, ids = self._pool, self._ids(env_ids)
        self._require_idle("step", ids)
        if pool.slow_waits > 3:
            openmp.release_threads()
        slot = pool.slots.free_slot() if ids is None else SPARE
        plain = ids is None and type(actions) is np.ndarray and actions.shape == self._plain_shape
        if plain and (known := pool.slots.plain_steps.get((slot, actions.dtype))):
            known[0][...] = actions
            return pool.submit(Job(slot), [(worker, known[1]) for worker in pool.workers])
        posts = self._step_requests("step", slot, actions, ids, pool.divide(ids))
        if plain and actions.dtype in SHAREABLE:
            pool.slots.plain_steps[slot, actions.dtype] = (pool.slots.actions(0, SHAREABLE[actions.dtype]), posts[0][1])
        return pool.submit(Job(slot, ids), posts)

    def _step_requests(self, method: str, slot: int, actions: Any, ids: list[int] | None, shares: Any) -> list[Any]:
        """Check the actions, put the arrays among them in the slots, and make a request for each share."""
        pool, crew = self._pool, self._pool.crew
        columns = check_actions(self._action_layout, actions, self._all if ids is None else ids)
        posts = [
            (worker, (method, slot, own, parts_for(columns, rows, crew.shares_memory, crew.seal)))
            for worker, own, rows in shares
        ]
        for index, column in enumerate(columns if crew.shares_memory else ()):
            if isinstance(column, np.ndarray):
                pool.slots.actions(index, SHAREABLE[column.dtype])[... if ids is None else ids] = column
        return posts

    def _step_result(self, slot: int, ids: list[int] | None, values: list[Any]) -> Step:
        slots = self._pool.slots
        info = self._pool.info(values, ids, "step") if values else {}
        if ids is None:
            return slots.observations(slot), slots.reward.copy(), slots.terminated.copy(), slots.truncated.copy(), info
        rows = np.array(ids, np.intp)
        return slots.observations(slot, rows), slots.reward[rows], slots.terminated[rows], slots.truncated[rows], info

    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step in these envs and return at once. `recv` gives the results."""
        pool, given = self._pool, self._ids(env_ids)
        ids = list(self._all) if given is None else given
        self._require_idle("step", ids)
        # A request for each env, so that each is reported as it finishes.
        shares = [(pool.worker_of[i], [i], [row]) for row, i in enumerate(ids)]
        posts = self._step_requests("step_timed", SPARE, actions, ids, shares)
        for post in posts:
            pool.submit(Job(SPARE, post[1][2]), (post,))
        self._in_flight.update(ids)
        pool.busy = False

    def recv(self, wait_num: int | None = None, timeout: float | None = None) -> Step:
        """The results of the `wait_num` envs that finished first (default: all in flight), named in `info["env_id"]`.

        After `timeout` seconds it returns what is ready, which may be no rows. The rest wait for the next `recv`.
        """
        pool, flying = self._pool, len(self._in_flight)
        self._require_idle("step", [])
        if not flying and timeout is None:
            raise NoAsyncCallError("Calling `recv` with no env in flight. Call `send` first.", "step")
        wanted = flying if wait_num is None else min(arguments.integer("wait_num", wait_num, 1, self.num_envs), flying)
        deadline = math.inf if timeout is None else time.monotonic() + arguments.number("timeout", timeout)
        if len(pool.arrived) < flying and self.num_workers > 1:
            pool.poll(0.0)  # an env that finished earlier may not have been heard yet
        while len(pool.arrived) < wanted and pool.poll(deadline):
            pass
        pool.busy = True
        pool.arrived.sort(key=lambda job: job.finished)
        jobs, pool.arrived = pool.arrived[:wanted], pool.arrived[wanted:]
        if wanted == flying:
            jobs.sort(key=lambda job: job.ids or [])  # the order says nothing here, so make it repeatable
        ids = [i for job in jobs for i in job.ids or ()]
        self._in_flight.difference_update(ids)
        result = self._step_result(SPARE, ids, [value for job in jobs for value in job.values])
        pool.busy = False
        if "env_id" in result[4]:
            warnings.warn("recv() replaces the info['env_id'] that the envs report; rename that key", stacklevel=2)
        result[4].update(env_id=np.array(ids, np.int64), _env_id=np.ones(len(ids), bool))
        return result
