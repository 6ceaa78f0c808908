"""The life of a worker process, from its own side.

It inherits a socket, a status file and, for shared memory, the block's file. See `status.py`.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import threadpoolctl

from vecenv.errors import EnvError, name_envs
from vecenv.packing import pack_for_parent, unpack
from vecenv.workers.env_group import WRITES_ROWS, Group, Request, Rules
from vecenv.workers.failures import Failure
from vecenv.workers.process.block import map_block
from vecenv.workers.process.channel import EMPTY, Channel, frame
from vecenv.workers.process.placement import core_finder, go_home
from vecenv.workers.process.status import BEGUN, StatusFile
from vecenv.workers.process.waiting import Waiter
from vecenv.workers.results import SPARE, Plan, Slots, private_memory

# Simulators and X servers use SIGUSR1 and SIGUSR2 themselves.
DUMP_SIGNAL = getattr(signal, "SIGRTMAX", None) or getattr(signal, "SIGUSR2", 0)
# Seconds between a worker's looks at which core it is on.
_LOOK_EVERY = 400e-6
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


@dataclass(frozen=True)
class Setup:
    """The first message."""

    ids: range
    factories: Callable[[int], Callable[[], Any]] | None  # None where they were inherited by fork
    rules: Rules
    argv: list[str]
    spin: float
    core: int | None


def main(channel_fd: int, status_fd: int, block_fd: int) -> None:
    """The entry of a fresh interpreter, whose environment and process group are set already."""
    _run(channel_fd, status_fd, block_fd, None)


def main_in_context(fds: list[Any], environment: dict[str, str], threads: int | None, factories: Any) -> None:
    """The entry of a `multiprocessing` child, which has loaded NumPy and may have a copy of the parent's state."""
    os.setpgid(0, 0)
    os.environ.update(environment)
    if threads is not None:
        threadpoolctl.threadpool_limits(threads)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(threads)
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    channel_fd, status_fd, block_fd = map(int, fds)
    _run(channel_fd, status_fd, block_fd, factories)


def _run(channel_fd: int, status_fd: int, block_fd: int, inherited: Any) -> None:
    # Ctrl-C is the parent's to handle. A handler, since envs' own children would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda number, stack: None)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # this is a background process group, and envs may print
    for fd in (channel_fd, status_fd, block_fd):
        if fd >= 0:
            os.set_inheritable(fd, False)
    faulthandler.enable(status_fd)
    faulthandler.register(DUMP_SIGNAL, status_fd)
    server = _Server(socket.socket(fileno=channel_fd), StatusFile(status_fd), block_fd, inherited)
    try:
        server.serve()
    except BaseException as error:
        # An env's sys.exit() or the like. Leave at once, so that the status still names that env.
        os.write(status_fd, traceback.format_exc().encode(errors="backslashreplace"))
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        code = error.code if isinstance(error, SystemExit) else 1
        os._exit(code if isinstance(code, int) else int(code is not None))
    server.close()


class _Server:
    def __init__(self, sock: socket.socket, status: StatusFile, block_fd: int, inherited: Any) -> None:
        self._status, self._block_fd, self._inherited = status, block_fd, inherited
        self._channel = Channel(sock, status.to_parent, status.to_worker)
        self._waiter = Waiter(0.0)
        self._waiter.add(self._channel, self)
        self._blocked = functools.partial(self._channel.wait, select.POLLOUT, None)
        self._group: Any = None
        self._home: Any = None
        self._core = core_finder(False)
        self._private: Slots | None = None  # where results go when no memory is shared

    def serve(self) -> None:
        """Answer requests until the parent closes the channel or dies."""
        status, wait, receive = self._status.words, self._waiter.wait_for_all, self._channel.receive
        # Step requests repeat. Nothing changes a request, so one object can serve again.
        cached = functools.lru_cache(64)(pickle.loads)
        next_look = 0.0
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                wait(None)
                if (now := time.perf_counter()) > next_look:
                    next_look = now + _LOOK_EVERY
                    if self._core() != self._home:
                        go_home(self._home)
                for body, _ in receive():
                    request = cached(body) if len(body) < 80 and type(body) is bytes else pickle.loads(body)
                    status[BEGUN] += 1
                    if request[0][0] == "_":
                        getattr(self, request[0])(request[3])
                    elif self._private is not None and request[0] in WRITES_ROWS:
                        self._answer_with_rows(request, self._private)
                    else:
                        reply = self._answer(request)
                        self._channel.send(frame(reply) if reply else EMPTY, self._blocked)

    def _answer(self, request: Request) -> bytes:
        """The pickled reply, or no bytes for None."""
        try:
            reply = self._group.handle(request)
            return b"" if reply is None else pack_for_parent(reply)
        except Exception as error:
            # Outside any one env: an action that does not unpickle, an info key that does not pickle.
            ids, phase = request[2] or list(self._group.ids), "reset" if request[0] == "reset" else "step"
            named = EnvError(
                f"{name_envs(ids)}, in {phase}: an action or an info key cannot be sent ({error!r})", ids, phase
            )
            named.__cause__ = error
            return pack_for_parent((None, None, [Failure(named, ids, phase, ours=True)], 0.0))

    def _answer_with_rows(self, request: Request, slots: Slots) -> None:
        method, _, ids, payload = request
        reply = self._answer((method, SPARE, ids, payload))
        parts = slots.export(None if ids is None else [i - self._group.ids.start for i in ids])
        size = sum(map(len, parts))
        head = frame(reply, size)
        if size < 1 << 16:
            self._channel.send(b"".join([head, *parts]), self._blocked)  # type: ignore[list-item]
        else:
            self._channel.send(head, self._blocked, parts)

    def close(self) -> None:
        self._status.write_report(self._group.close() if self._group else [])

    # Messages for the process itself. They get no reply frame.

    def _setup(self, setup: Setup) -> None:
        sys.argv = setup.argv
        self._waiter.allow_spin(setup.spin)
        self._home, self._core = setup.core, core_finder(setup.core is not None)
        self._group = Group(setup.ids, setup.factories or self._inherited, setup.rules, self._status.words, remote=True)

    def _attach(self, payload: tuple[bytes, int, int, float]) -> None:
        layouts, num_envs, count, _ = payload
        observations, actions = unpack(layouts)
        ids = self._group.ids
        if self._block_fd >= 0:
            plan = Plan(observations, actions, num_envs, count)
            self._group.attach(Slots(plan, map_block(self._block_fd, plan.size)), slice(ids.start, ids.stop))
        else:
            plan = Plan(observations, actions, len(ids), 1)
            self._private = Slots(plan, private_memory(plan.size))
            self._group.attach(self._private, slice(None))

    def _echo(self, token: bytes) -> None:
        self._channel.write(token, self._blocked)
