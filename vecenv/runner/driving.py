"""What a collector needs of a runner beyond its public API."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job
from vecenv.runner.stepper import AS_AUTORESET, Step, Stepper


def as_autoreset(reset: Callable[..., Any], **arguments: Any) -> Any:
    """Call `reset`, of a runner or of any wrappers on it. If no options reach it, `set_reset_options` gives them."""
    context = contextvars.copy_context()
    context.run(AS_AUTORESET.set, True)
    return context.run(reset, **arguments)


class Sender:
    """Steps that stay in flight. An env whose episode is over is reset in place of its step, even under DISABLED."""

    def __init__(self, dispatcher: Dispatcher, stepper: Stepper) -> None:
        self._dispatcher, self._stepper = dispatcher, stepper

    @property
    def moves(self) -> int:
        """How many calls have begun to reset, step or load envs: one for each, whoever made it."""
        return self._stepper.moves

    def turn(self) -> AbstractContextManager[Any]:
        """For `with`: no other thread reaches the envs meanwhile."""
        return self._dispatcher.turns.take()

    def unscaled_rewards(self, ids: np.ndarray) -> np.ndarray | None:
        """These envs' last rewards, from beneath their NormalizeReward. None if no env has one."""
        rewards = self._stepper.unscaled_rewards()
        return None if rewards is None else rewards[ids]

    def receive(self, count: int | None) -> tuple[list[int], Step]:
        """As the runner's `recv`, with the ids beside the info."""
        with self._dispatcher.turns.take():
            return self._dispatcher.receive(count, None, self._stepper.step_result)

    def send(self, actions: Any, ids: list[int]) -> None:
        """For `receive`."""
        with self._dispatcher.turns.take():
            self._dispatcher.require_idle("step", ids)
            self._dispatcher.send(self._stepper.timed_requests(actions, ids, together=False))

    def send_together(self, actions: Any, ids: list[int]) -> Job:
        """With one request for each worker, for `receive_together`."""
        with self._dispatcher.turns.take():
            self._dispatcher.require_idle("step", ids)
            return self._dispatcher.send_together(ids, self._stepper.timed_requests(actions, ids, together=True))

    def receive_together(self, job: Job) -> Step:
        with self._dispatcher.turns.take():
            return self._dispatcher.receive_together(job, self._stepper.step_result)
