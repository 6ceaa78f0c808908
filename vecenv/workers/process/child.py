"""The life of a worker process, from its own side.

It inherits a socket and a status file. See `status.py`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import pickle
import signal
import socket
import sys
import traceback
from concurrent.futures import Future
from typing import Any

import numpy as np
import threadpoolctl

from vecenv import system
from vecenv.data.packing import unpack
from vecenv.workers.hosting import Hosted
from vecenv.workers.messages import ECHO, Setup, encode_reply
from vecenv.workers.pool import Host
from vecenv.workers.process.channel import EMPTY, Channel, frame
from vecenv.workers.process.origin import Origin
from vecenv.workers.process.placement import Seat
from vecenv.workers.process.status import BEGUN, DOING, StatusFile
from vecenv.workers.process.waiting import Waiter

CLONING = "_VECENV_CLONING"  # in the environment of a worker from which others are to be forked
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


def main(channel_fd: int, status_fd: int) -> None:
    """The entry of a fresh interpreter, whose environment and process group are set already."""
    if os.environ.pop(CLONING, None):
        gc.freeze()  # or each clone's collector would copy the pages that they share
        channel_fd, status_fd = system.make_clones((channel_fd, status_fd))
        np.random.seed()
    _run(channel_fd, status_fd, None)


def main_in_context(fds: list[Any], origin: Origin, threads: int | None, host: Host | None) -> None:
    """The entry of a `multiprocessing` child, which has loaded NumPy and may have a copy of the parent's state."""
    gc.freeze()  # a fork's copy of the parent's garbage is not ours to finalize: Ray's, for one, would crash
    system.leave_parent()
    origin.adopt()
    if threads is not None:
        _limit_loaded_libraries(threads)
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    channel_fd, status_fd = map(int, fds)
    _run(channel_fd, status_fd, host)


def _limit_loaded_libraries(threads: int) -> None:
    """Those that were imported before `THREAD_VARIABLES` were set."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    if numba := sys.modules.get("numba"):
        # It reads its variable again whenever it compiles, and raises if that has changed since its threads started.
        os.environ["NUMBA_NUM_THREADS"] = str(most := numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(min(threads, most))
    threadpoolctl.threadpool_limits(threads)  # last, since numba may only now have loaded its OpenMP


def _run(channel_fd: int, status_fd: int, inherited: Host | None) -> None:
    system.become_worker((channel_fd, status_fd), status_fd)
    server = _Server(socket.socket(fileno=channel_fd), StatusFile(status_fd), inherited)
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
    def __init__(self, sock: socket.socket, status: StatusFile, inherited: Host | None) -> None:
        self._status, self._inherited = status, inherited
        self._channel = Channel(sock, status.to_parent, status.to_worker)
        system.close_on_fork(self._channel)
        self._waiter = Waiter()
        self._waiter.add(self._channel, self)
        self._seat = Seat(status.orders, self._waiter)
        self._blocked = functools.partial(self._channel.wait, None, write=True)
        self._hosted: Any = None
        self._futures: list[Future[Any]] = []  # of the unanswered requests, oldest first
        self._gathered: list[bytes] | None = None

    def serve(self) -> None:
        """Answer requests until the parent closes the channel or dies."""
        status, wait, receive = self._status.words, self._seat.wait, self._channel.receive
        # Step requests repeat. Nothing changes a request, so one object can serve again.
        cached = functools.lru_cache(64)(pickle.loads)
        background = None  # looked up after each reply but the usual one, which must cost as little as it can
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                if not background:
                    wait()
                else:
                    self._drive(background)
                for body, _ in receive():
                    request = cached(body) if len(body) < 80 and type(body) is bytes else pickle.loads(body)
                    status[BEGUN] += 1
                    if self._hosted is None:
                        self._set_up(request)
                    elif request[0] == ECHO:
                        self._echo(*request[1])
                    elif (value := self._hosted.run(request)) is None and not self._futures:
                        self._channel.send(EMPTY, self._blocked)
                        continue
                    elif isinstance(value, Future):
                        self._futures.append(value)
                        value.add_done_callback(self._answer_late)
                    else:
                        self._send(len(self._futures), value)
                    background = self._hosted.background()

    def _drive(self, background: Any) -> None:
        """Until a request comes. The replies that come of one wait go together."""
        timeout = 0.0  # first, since a stream of requests must not keep it from running
        while not timeout or not self._waiter.wait(0):
            frames: list[bytes] = []
            self._gathered = frames
            background.wait(timeout, self._channel.fd)
            self._gathered, timeout = None, math.inf
            self._channel.send_all(frames, self._blocked)

    def _set_up(self, setup: Setup) -> None:
        sys.argv, os.environ[setup.tag] = setup.argv, "1"
        host: Any = self._inherited if setup.host is None else unpack(setup.host)
        self._hosted = Hosted(host, setup.ids, self._status.words, remote=True)

    def _echo(self, token: bytes) -> None:
        if background := self._hosted.background():
            background.settle()
        self._futures.clear()
        self._channel.write(token, self._blocked)

    def _answer_late(self, done: Future[Any]) -> None:
        if done not in self._futures:  # an echo has dropped it
            return
        place = self._futures.index(done)
        del self._futures[place]
        with contextlib.suppress(ConnectionError):
            self._send(place, done.result())

    def _send(self, place: int, value: Any) -> None:
        try:
            body, tail = encode_reply(place, value)
        except Exception as error:
            body, tail = encode_reply(place, self._hosted.failure(error))
        size = sum(map(len, tail))
        if self._gathered is not None:
            self._gathered.append(b"".join([frame(body, size), *tail]))
        elif size < 1 << 16:
            self._channel.send(b"".join([frame(body, size), *tail]), self._blocked)
        else:
            self._channel.send(frame(body, size), self._blocked, tail)

    def close(self) -> None:
        def give_up(number: int, stack: Any) -> None:  # the parent's wish: see `closing.py`
            if self._status.words[DOING]:
                raise TimeoutError("the env's close() was interrupted")

        signal.signal(signal.SIGINT, give_up)
        self._status.write_report(self._hosted.object.close() if self._hosted else [])
