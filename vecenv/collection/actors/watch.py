"""Hearing from the actors while a limiter keeps the background from listening to them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from vecenv.buffers.limits.feeders import Feeder
from vecenv.runner.dispatcher import Dispatcher
from vecenv.runner.jobs import Job
from vecenv.workers.messages import Request
from vecenv.workers.pool import Worker

_SECONDS = 0.1  # between two looks
_PING = Request("ping")


@contextlib.contextmanager
def watching(dispatcher: Dispatcher, feeder: Feeder, held: Callable[[], bool]) -> Iterator[None]:
    """A failure that comes while the feeder is `held` lets it through the limiter, and is raised as the block ends."""
    ended, failures = threading.Event(), []

    def watch() -> None:
        pings: dict[Worker, Job] = {}
        try:
            while not ended.wait(_SECONDS):
                if held():
                    _listen(dispatcher, pings)
        except Exception as error:
            failures.append(error)
            feeder.stop()

    thread = threading.Thread(target=watch, name="vecenv-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        if failures:
            raise failures[0] from failures[0].__cause__  # the feeder itself has only heard that something failed


def _listen(dispatcher: Dispatcher, pings: dict[Worker, Job]) -> None:
    with dispatcher.turns.take():
        if dispatcher.closed or dispatcher.interrupted():
            return
        for worker in dispatcher.workers:
            if worker not in pings or not pings[worker].waiting:
                pings[worker] = dispatcher.submit(Job([(worker, _PING)]))
        dispatcher.listen()
