"""Messages over one non-blocking socket, and the waiting for them.

A frame is two lengths, a body and a tail. The body is a pickle. The tail is raw rows of arrays, from a worker that
shares no memory. The usual reply to a step is a frame with neither.
"""

from __future__ import annotations

import os
import select
import socket
import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

_HEADER = struct.Struct("<QQ")
_CHUNK = 1 << 16

Frame = tuple[Any, Any]  # body and tail, as buffers

EMPTY = _HEADER.pack(0, 0)
_ONE_EMPTY: Sequence[Frame] = ((b"", None),)


def frame(body: bytes, tail_size: int = 0) -> bytes:
    return _HEADER.pack(len(body), tail_size) + body


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.socket, self.fd = sock, sock.fileno()
        self.torn = False  # a frame was left half sent, so nothing more can be
        self._rest = b""
        self._large: tuple[memoryview, int, int] | None = None  # a frame being read: buffer, body size, bytes so far

    def send(self, data: Any, blocked: Callable[[], None]) -> None:
        """Send all of `data`, calling `blocked` whenever the socket is full. It should wait a little, or raise."""
        if len(data) <= 2048:  # goes whole or not at all
            try:
                sent = os.write(self.fd, data)
            except BlockingIOError:
                sent = 0
            if sent == len(data):
                return
            data = data[sent:]
        view = memoryview(data)
        self.torn = True
        while view:
            try:
                view = view[os.write(self.fd, view) :]
            except BlockingIOError:
                blocked()
        self.torn = False

    def receive(self) -> Sequence[Frame]:
        """The frames that can be completed now. Raises `EOFError` once the peer is gone."""
        try:
            if self._large:
                return self._continue_large(*self._large)
            data = os.read(self.fd, _CHUNK)
        except BlockingIOError:
            return ()
        except ConnectionError:
            raise EOFError from None
        if data == EMPTY and not self._rest:
            return _ONE_EMPTY
        if not data:
            raise EOFError
        return self._split(self._rest + data)

    def _split(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        at = 0
        while len(data) - at >= _HEADER.size:
            body, tail = _HEADER.unpack_from(data, at)
            start = at + _HEADER.size
            at = start + body + tail
            if at > len(data):
                buffer = np.empty(body + tail, np.uint8).data
                buffer[: len(data) - start] = data[start:]
                self._large = (buffer, body, len(data) - start)
                break
            frames.append((data[start : start + body], data[start + body : at] or None))
        self._rest = data[at:]
        return frames

    def _continue_large(self, buffer: memoryview, body: int, filled: int) -> Sequence[Frame]:
        count = self.socket.recv_into(buffer[filled:])
        if not count:
            raise EOFError
        if filled + count < len(buffer):
            self._large = (buffer, body, filled + count)
            return ()
        self._large = None
        return ((buffer[:body], buffer[body:] or None),)

    def skip_to(self, token: bytes) -> bool:
        """Discard what has come, and say whether it ended with `token`.

        This needs no framing, which an interrupt in `receive` may have lost.
        """
        self._large = None
        try:
            while data := os.read(self.fd, _CHUNK):
                self._rest = (self._rest + data)[-len(token) :]
                if self._rest == token:
                    self._rest = b""
                    return True
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        raise EOFError

    def wait_writable(self, seconds: float | None, or_readable: bool = False) -> None:
        poller = select.poll()
        poller.register(self.fd, select.POLLOUT | (select.POLLIN if or_readable else 0))
        poller.poll(None if seconds is None else seconds * 1000)

    def close(self) -> None:
        self.socket.close()
        self.fd = -1  # the number may now be given to another file


class Waiter:
    """Waits for descriptors to become readable, spinning first while waits have lately been short.

    Waking a sleeping core costs tens of microseconds, as much as a small batch of steps. The spin yields, so a process
    with work takes the core; and it stops after one long wait, so it takes nothing from a policy's inference.
    """

    def __init__(self, spin: float) -> None:
        self._poller = select.poll()
        self.register, self.unregister = self._poller.register, self._poller.unregister
        self._spin = spin
        self._spinning = False

    def wait(self, timeout: float | None) -> list[tuple[int, int]]:
        poll, start = self._poller.poll, perf_counter()
        if self._spinning and timeout != 0:
            end = start + self._spin
            while True:
                os.sched_yield()
                if events := poll(0):
                    return events
                if perf_counter() > end:
                    break
        events = poll(None if timeout is None else timeout * 1000)
        if timeout != 0:
            self._spinning = perf_counter() - start < self._spin
        return events
