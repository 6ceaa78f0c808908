"""The life of a worker process, from its own side.

It inherits a socket, a status file and, for shared memory, the block's file. See `status.py`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import socket
import sys
import traceback
from typing import Any

import numpy as np
import threadpoolctl

from vecenv import system
from vecenv.packing import unpack
from vecenv.workers.env_group import make_group
from vecenv.workers.failures import Failure
from vecenv.workers.process.channel import EMPTY, Channel, frame
from vecenv.workers.process.origin import Origin
from vecenv.workers.process.placement import Seat
from vecenv.workers.process.status import BEGUN, DOING, StatusFile
from vecenv.workers.process.waiting import Waiter
from vecenv.workers.protocol import CONTROL, WRITES_ROWS, Reply, Request, Setup, Verb
from vecenv.workers.results import SPARE, BlockPlan, ResultBlock

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "PJRT_NPROC",  # JAX
)


def main(channel_fd: int, status_fd: int, block_fd: int) -> None:
    """The entry of a fresh interpreter, whose environment and process group are set already."""
    _run(channel_fd, status_fd, block_fd, None)


def main_in_context(fds: list[Any], origin: Origin, threads: int | None, factories: Any) -> None:
    """The entry of a `multiprocessing` child, which has loaded NumPy and may have a copy of the parent's state."""
    gc.freeze()  # a fork's copy of the parent's garbage is not ours to finalize: Ray's, for one, would crash
    system.leave_parent()
    origin.adopt()
    if threads is not None:
        _limit_loaded_libraries(threads)
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    channel_fd, status_fd, block_fd = map(int, fds)
    _run(channel_fd, status_fd, block_fd, factories)


def _limit_loaded_libraries(threads: int) -> None:
    """Those that were imported before `THREAD_VARIABLES` were set."""
    threadpoolctl.threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    if numba := sys.modules.get("numba"):
        # It reads its variable again whenever it compiles, and raises if that has changed since its threads started.
        os.environ["NUMBA_NUM_THREADS"] = str(most := numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(min(threads, most))


def _run(channel_fd: int, status_fd: int, block_fd: int, inherited: Any) -> None:
    system.become_worker((channel_fd, status_fd, block_fd), status_fd)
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
        waiter = Waiter()
        waiter.add(self._channel, self)
        self._seat = Seat(status.orders, waiter)
        self._blocked = functools.partial(self._channel.wait, None, write=True)
        self._group: Any = None
        self._private: ResultBlock | None = None  # where results go when no memory is shared

    def serve(self) -> None:
        """Answer requests until the parent closes the channel or dies."""
        status, wait, receive = self._status.words, self._seat.wait, self._channel.receive
        # Step requests repeat. Nothing changes a request, so one object can serve again.
        cached = functools.lru_cache(64)(Request.decode)
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                wait()
                for body, _ in receive():
                    request = cached(body) if len(body) < 80 and type(body) is bytes else Request.decode(body)
                    status[BEGUN] += 1
                    if request.verb in CONTROL:
                        self._control(request)
                    elif self._private is not None and request.verb in WRITES_ROWS:
                        self._answer_with_rows(request, self._private)
                    else:
                        reply = self._answer(request)
                        self._channel.send(frame(reply) if reply else EMPTY, self._blocked)

    def _answer(self, request: Request) -> bytes:
        """The pickled reply, or no bytes for None."""
        try:
            reply = self._group.handle(request)
            return b"" if reply is None else reply.encode()
        except Exception as error:
            # Outside any one env: an action that does not unpickle, an info key that does not pickle.
            ids, phase = request.ids or list(self._group.ids), "reset" if request.verb is Verb.RESET else "step"
            failure = Failure.named(f"an action or an info key cannot be sent ({error!r})", ids, phase, error)
            return Reply(failures=(failure,)).encode()

    def _answer_with_rows(self, request: Request, block: ResultBlock) -> None:
        reply, ids = self._answer(Request(request.verb, request.payload, request.ids, SPARE)), request.ids
        parts = block.export(None if ids is None else [i - self._group.ids.start for i in ids])
        size = sum(map(len, parts))
        head = frame(reply, size)
        if size < 1 << 16:
            self._channel.send(b"".join([head, *parts]), self._blocked)  # type: ignore[list-item]
        else:
            self._channel.send(head, self._blocked, parts)

    def close(self) -> None:
        def give_up(number: int, stack: Any) -> None:  # the parent's wish: see `closing.py`
            if self._status.words[DOING]:
                raise TimeoutError("the env's close() was interrupted")

        signal.signal(signal.SIGINT, give_up)
        self._status.write_report(self._group.close() if self._group else [])

    def _control(self, request: Request) -> None:
        if request.verb is Verb.SETUP:
            self._set_up(request.payload)
        elif request.verb is Verb.ATTACH:
            self._attach(unpack(request.payload.plan))
        else:
            self._channel.write(request.payload, self._blocked)

    def _set_up(self, setup: Setup) -> None:
        sys.argv = setup.argv
        factories = setup.factories or self._inherited
        self._group = make_group(setup.ids, factories, setup.rules, self._status.words, remote=True)

    def _attach(self, plan: BlockPlan) -> None:
        ids = self._group.ids
        if self._block_fd >= 0:
            block = ResultBlock(plan, system.map_shared(self._block_fd, plan.size))
            self._group.attach(block, slice(ids.start, ids.stop))
        else:
            self._private = ResultBlock(plan.for_own_rows(len(ids)))
            self._group.attach(self._private, slice(None))
