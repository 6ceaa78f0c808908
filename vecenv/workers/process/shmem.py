"""Groups in child processes that share the parent's slots, so that the socket carries little more than a doorbell."""

from __future__ import annotations

import os

from vecenv.workers.env_group import Request
from vecenv.workers.failures import Failure
from vecenv.workers.process import block
from vecenv.workers.process.backend import SubprocCrew
from vecenv.workers.process.channel import send_again, take_if_all_empty
from vecenv.workers.results import Plan, Slots


class ShmemCrew(SubprocCrew):
    shares_memory = True

    def start(self) -> None:
        # Workers inherit the file while it is empty. It gets its size once they have reported their spaces.
        self._block_fd = block.anonymous_file()
        super().start()

    def allocate(self, plan: Plan) -> Slots:
        block.reserve(self._block_fd, plan.size)
        return Slots(plan, block.map_block(self._block_fd, plan.size), shared=True)

    def broadcast(self, request: Request, timeout: float) -> bool:
        if not self._ring(request):
            return False
        self._waiter.wait_for_all(timeout)
        return take_if_all_empty(self._waiter.channels)

    def _ring(self, request: Request) -> bool:
        """Post to every process. False means that there is news already, which only `wait` will find."""
        last, data = self._encoder.last
        if request is last and send_again(self._waiter.channels, data):
            return True
        for worker in SubprocCrew.order(self):
            worker.post(request)
        return not self._backlog

    def stop(self, grace: float) -> tuple[list[Failure], list[str]]:
        try:
            return super().stop(grace)
        finally:
            if self._block_fd >= 0:
                os.close(self._block_fd)
