"""Plain code that calls `async def` methods, as a task of an event loop.

The plain code runs in a greenlet, which hands each coroutine to its task and goes on with the result. So the code that
steps an env, and Gymnasium's wrappers, serve an async env as they are, and everything stays on one thread.
"""

from __future__ import annotations

import asyncio
import functools
import traceback
import types
from collections.abc import Callable, Generator
from typing import Any

from greenlet import getcurrent, greenlet

from vecenv.workers.lanes import CLOSE, Lane, Life
from vecenv.workers.messages import Request


class _Plain(greenlet):
    pass


def awaited(coroutine: Any) -> Any:
    """Its result, in a task's plain code. Anywhere else, as in another coroutine, the caller is to await it."""
    current: Any = getcurrent()
    return current.parent.switch(coroutine) if isinstance(current, _Plain) else coroutine


def awaiting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def plain(*args: Any, **kwargs: Any) -> Any:
        return awaited(method(*args, **kwargs))

    return plain


class _Status(list[int]):
    """Its mark is also the process's, so that a crash or a blocked loop is laid to the right env."""

    def __init__(self, outer: Any) -> None:
        super().__init__([0, 0])
        self.outer = outer

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self.outer[0] = self[0]


class TaskLife(Life):
    """One task makes all the calls, since a client may have to be closed by the task that opened it."""

    def __init__(self, lane: Lane) -> None:
        self._outer = lane.pool.status
        super().__init__(lane, _Status(self._outer))
        self._requests: asyncio.Queue[Request] = asyncio.Queue()
        self._coroutine: Any = None  # that is being awaited
        self._task = lane.pool.loop.create_task(self._live())

    def put(self, request: Request) -> None:
        self._requests.put_nowait(request)

    def interrupt(self) -> None:
        if self._coroutine is not None:
            self._task.cancel()

    async def _live(self) -> None:
        request = None
        while request is not CLOSE:
            request, plain = await self._requests.get(), _Plain(self.serve)
            self._coroutine = plain.switch(request)
            while not plain.dead:
                try:
                    result = await self._marked(self._coroutine)
                except asyncio.CancelledError as error:  # no `Exception`, so it would pass for a wish to exit
                    failure = RuntimeError("its coroutine was cancelled")
                    failure.__cause__ = error
                    self._coroutine = plain.throw(RuntimeError, failure)
                except BaseException as error:
                    self._coroutine = plain.throw(type(error), error, error.__traceback__)
                else:
                    self._coroutine = plain.switch(result)

    @types.coroutine
    def _marked(self, coroutine: Any) -> Generator[Any, Any, Any]:
        """Await it, showing this env's mark whenever it runs."""
        resume, value = coroutine.send, None
        while True:
            self._outer[0] = self.status[0]
            try:
                future = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = coroutine.send, (yield future)
            except BaseException as error:
                resume, value = coroutine.throw, error

    def stack(self) -> list[traceback.FrameSummary]:
        frames, coroutine = [], self._coroutine
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            coroutine = coroutine.cr_await
        return traceback.StackSummary.extract(frames)
