"""Pools within one process, for objects that mostly wait: each has a thread of its own, or a task of an event loop.

The loop runs on the thread that waits for the pool, and only while it does. Replies are handed over on that thread too.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import queue
import sys
import threading
import traceback
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from vecenv import system
from vecenv.errors import EnvTimeout, name_envs
from vecenv.failures import SEVERAL, Phase, read_mark
from vecenv.workers.hosting import Hosted
from vecenv.workers.messages import Reply, Request
from vecenv.workers.pool import TICK, Host, Pool, PoolOptions, Report, Worker

CLOSE = Request("close")


class Life:
    """One object, and the thread or task that calls it. A stuck one cannot be ended, so it is only left behind."""

    def __init__(self, lane: Lane, status: list[int]) -> None:
        self.status, self.hosted = status, Hosted(lane.host, lane.ids, status, lane.pool.remote)
        self.values: deque[Any] = deque()  # that have not been taken
        self.posted = self.served = 0
        self.exit: BaseException | None = None  # that a request has raised, and that is for the pool's thread
        self._lane = lane

    def serve(self, request: Request) -> None:
        try:
            value = self.hosted.run(request)
        except BaseException as error:
            self.exit, value = error, None
        self.values.append(value)
        self.served += 1
        self._lane.pool.tell(self._lane)

    @abstractmethod
    def put(self, request: Request) -> None:
        """`CLOSE` is the last."""

    @abstractmethod
    def stack(self) -> list[traceback.FrameSummary]: ...

    def interrupt(self) -> None:
        """End the request that is running, if that can be done."""


class ThreadLife(Life):
    def __init__(self, lane: Lane) -> None:
        super().__init__(lane, [0, 0])
        self._requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._live, name=f"vecenv-env-{lane.ids.start}", daemon=True)
        self._thread.start()

    def put(self, request: Request) -> None:
        self._requests.put(request)

    def _live(self) -> None:
        while (request := self._requests.get()) is not CLOSE:
            self.serve(request)
        self.serve(CLOSE)

    def stack(self) -> list[traceback.FrameSummary]:
        frame = sys._current_frames().get(self._thread.ident or 0)  # noqa: SLF001 (a documented function)
        return traceback.extract_stack(frame) if frame else []


class Lane(Worker):
    def __init__(self, ids: range, host: Host, pool: LanePool) -> None:
        super().__init__(ids)
        self.host, self.pool = host, pool
        self.life = pool.new_life(self)
        self.abandoned = False
        self._seen: tuple[Any, Any] = (None, None)  # the progress last seen, and a countdown from when it first was

    def post(self, request: Request) -> None:
        self.life.posted += 1
        self.life.put(request)

    def working(self) -> bool:
        return self.life.served < self.life.posted and not self.abandoned

    def take(self) -> Iterable[Reply]:
        life = self.life
        if life.exit and not self.abandoned:
            error, life.exit = life.exit, None
            self.pool.status[0] = life.status[0]
            raise error
        return [] if self.abandoned else [(0, life.values.popleft()) for _ in range(len(life.values))]

    def check(self) -> None:
        life, timeout = self.life, self.pool.options.timeout
        if timeout is None:
            return
        if (progress := (life.served, *life.status)) != self._seen[0]:
            self._seen = (progress, system.Countdown(timeout))
        phase = read_mark(progress[1])[1]
        grace = self.pool.construction_grace if phase is Phase.CONSTRUCT else 0.0
        if self._seen[1].over(grace) and phase is not Phase.IDLE:
            text = f"{name_envs(self.ids)}, in {phase.label}: no answer within env_timeout={timeout:g} s."
            stack = "".join(traceback.format_list(life.stack()))
            raise EnvTimeout(f"{text}\n\nIts Python stack:\n{stack}", self.ids, phase.label)


class LanePool(Pool):
    """`status` is that of the process, whose parent may be watching. `new_life` is a subclass of `Life`."""

    in_process = True

    def __init__(self, options: PoolOptions, new_life: Callable[[Lane], Life], status: Any, remote: bool) -> None:
        super().__init__(options)
        self.new_life, self.status, self.remote = new_life, status, remote
        self.construction_grace = math.inf
        self.loop = asyncio.SelectorEventLoop()  # the other kind cannot watch a socket that it does not read
        self._told: deque[Lane] = deque()
        self._thread = 0  # that is running the loop
        self._woken = False

    def _default_size(self) -> int:
        return sys.maxsize

    def _start(self, hosts: dict[range, Host]) -> None:
        for ids, host in hosts.items():
            self.workers.append(Lane(ids, host, self))

    def limit_construction(self, seconds: float) -> None:
        self.construction_grace = seconds

    def tell(self, lane: Lane) -> None:
        """From any thread: it has a reply."""
        self._told.append(lane)
        if threading.get_ident() == self._thread:
            self.loop.stop()
        elif not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # the pool has stopped
                self.loop.call_soon_threadsafe(self.loop.stop)

    def wake_on(self, fd: int, wake: bool) -> None:
        self.loop.add_reader(fd, self.loop.stop) if wake else self.loop.remove_reader(fd)

    def _ready(self, timeout: float) -> Iterable[Worker]:
        # Which thread crashes, or keeps the GIL, cannot be told from outside.
        busy = next((lane.life.status[0] or Phase.STEP for lane in self.workers if lane.unanswered), 0)
        self.status[0] = busy and read_mark(busy)[1].mark(SEVERAL)
        self._run(timeout)
        return [self._told.popleft() for _ in range(len(self._told))]

    def _run(self, timeout: float) -> None:
        self._woken = False
        timer = self.loop.call_later(0 if self._told else timeout, self.loop.stop)
        # A notebook's own loop is running on this thread, and is blocked by our caller. From Python 3.14 on, a thread
        # has one current task for all its loops. These functions are all in asyncio's `__all__`.
        outer, self._thread = asyncio._get_running_loop(), threading.get_ident()  # noqa: SLF001
        if task := outer and asyncio.current_task(outer):
            asyncio._leave_task(outer, task)  # noqa: SLF001
        asyncio._set_running_loop(None)  # noqa: SLF001
        try:
            self.loop.run_forever()
        finally:
            asyncio._set_running_loop(outer)  # noqa: SLF001
            if outer and task:
                asyncio._enter_task(outer, task)  # noqa: SLF001
            self._thread = 0
            timer.cancel()

    def abandon(self, lane: Lane) -> None:
        """Its object is still closed, should it ever come free."""
        if not lane.abandoned:
            lane.abandoned = True
            lane.life.interrupt()
            lane.post(CLOSE)

    def _replace(self, lane: Lane) -> None:
        self.abandon(lane)
        lane.life, lane.abandoned = self.new_life(lane), False

    def _resync(self) -> list[Worker]:
        while any(lane.working() for lane in self.workers):
            self._ready(TICK)
        for lane in self.workers:
            lane.life.values.clear()
            lane.life.exit = None
        return []

    def stop(self, grace: float | None) -> Report:
        """All close side by side. Bounding that is left to the parent, which is shown the first that is still busy."""
        if self.loop.is_closed():
            return [], []
        lanes = [lane for lane in self.workers if not lane.abandoned]
        for lane in lanes:
            lane.post(CLOSE)
        with contextlib.suppress(TimeoutError):  # the parent has given up on it
            while busy := next((lane for lane in lanes if lane.working()), None):
                self.status[0] = busy.life.status[0]
                self._told.clear()
                self._run(TICK)
        self.status[0] = 0
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self._run(0)
        self.loop.close()
        return [one for lane in lanes if not lane.working() for one in lane.life.values[-1] or ()], []
