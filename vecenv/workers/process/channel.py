"""Messages between the parent and one worker.

A frame is two lengths, a body and a tail. The body is a pickle. The tail is raw rows of arrays, from a worker that
shares no memory. The usual reply to a step is a frame with neither.

Frames go over a non-blocking socket. When the receiver is spinning and has read all earlier ones, a small frame goes
through a mailbox in shared memory instead, which saves three system calls. Each direction has one:

    LATEST    sender     number of the last frame sent, by either way; written after the frame
    BOXED     sender     number of the frame in the mailbox, which is older than any unread frame in the socket
    LENGTH    sender     of that frame, whose bytes follow
    EDITION   sender     counts the changes of those bytes: steps mostly repeat them, and then neither side copies any
    READ      receiver   number of the last frame read
    WATCHING  receiver   1 while it will look at LATEST before it sleeps

The receiver may stop watching just as a frame is boxed. So each side writes its word, fences, and reads the other's:
the receiver sees the frame, or the sender sees that it must wake the receiver through the socket.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv import system

_HEADER = struct.Struct("<QQ")
_CHUNK = 1 << 16

MAILBOX_SIZE = 8192
READ, WATCHING, LATEST, _BOXED, _LENGTH, _EDITION = 0, 1, 8, 9, 10, 11  # int64s; a cache line for each writer
_BYTES_AT = 96
_CAPACITY = MAILBOX_SIZE - _BYTES_AT

Frame = tuple[Any, Any]  # body and tail, as buffers

EMPTY = _HEADER.pack(0, 0)
_EMPTY_SIZE = len(EMPTY)
_WAKE_UP = _HEADER.pack(0, 2**64 - 1)
ONE_EMPTY: Sequence[Frame] = ((b"", None),)


def frame(body: bytes, tail_size: int = 0) -> bytes:
    return _HEADER.pack(len(body), tail_size) + body


class Channel:
    def __init__(self, sock: socket.socket, outbox: memoryview, inbox: memoryview) -> None:
        sock.setblocking(False)
        self.socket, self.fd = sock, sock.fileno()
        self.outbox, self._out_bytes = outbox.cast("q"), outbox[_BYTES_AT:]
        self.inbox, self._in_bytes = inbox.cast("q"), inbox[_BYTES_AT:]
        poller = system.Poller()
        poller.add(self.fd)
        self.readable = poller.poll  # readable(milliseconds) sleeps until the socket is
        self.fence = threading.Lock()
        self.torn = False  # a frame was left half sent, so nothing more can be
        self.boxed: bytes | None = None  # what the outbox holds
        self._unboxed: tuple[int, Sequence[Frame]] = (0, ())  # an edition of the inbox, and its frame
        self._rest = b""
        self._large: tuple[memoryview, int, int] | None = None  # a frame being read: buffer, body size, bytes so far

    def send(self, data: bytes, blocked: Callable[[], None], tail: Sequence[Any] = ()) -> None:
        """Send a frame, calling `blocked` whenever the socket is full. That should wait a little, or raise."""
        out = self.outbox
        number = out[LATEST] + 1
        if out[WATCHING] and out[READ] + 1 == number and len(data) <= _CAPACITY and not tail:
            if data is not self.boxed:
                self.boxed = None  # an interrupt may come before the last of these lines
                self._out_bytes[: len(data)] = data
                out[_LENGTH] = len(data)
                out[_EDITION] += 1
                self.boxed = data
            out[_BOXED] = out[LATEST] = number
            with self.fence:
                watching = out[WATCHING]
            if not watching:
                self.write(_WAKE_UP, blocked)
        else:
            self.write(data, blocked, tail)
            out[LATEST] = number

    def send_all(self, frames: Sequence[bytes], blocked: Callable[[], None]) -> None:
        """Several frames for the price of one."""
        if len(frames) == 1:
            self.send(frames[0], blocked)
        elif frames:
            self.write(b"".join(frames), blocked)
            self.outbox[LATEST] += len(frames)

    def write(self, data: bytes, blocked: Callable[[], None], tail: Sequence[Any] = ()) -> None:
        """Put bytes in the socket."""
        if len(data) <= 2048 and not tail:  # goes whole or not at all
            try:
                if not (data := data[self.socket.send(data) :]):
                    return
            except BlockingIOError:
                pass
        self.torn = True
        for part in (data, *tail):
            view = memoryview(part)
            while view:
                try:
                    view = view[self.socket.send(view) :]
                except BlockingIOError:
                    blocked()
        self.torn = False

    def receive(self) -> Sequence[Frame]:
        """The frames that can be completed now. Raises `EOFError` once the peer is gone."""
        inbox = self.inbox
        number = inbox[READ] + 1
        if inbox[_BOXED] == number:
            edition, frames = self._unboxed
            if edition != inbox[_EDITION]:
                frames = self._unbox()
        else:
            frames = self._read()
            if inbox[_BOXED] == number:  # boxed since the first look; that read may have taken its wake-up
                frames = [*self._unbox(), *frames]
        inbox[READ] = number - 1 + len(frames)
        return frames

    def _unbox(self) -> Sequence[Frame]:
        data = self._in_bytes[: self.inbox[_LENGTH]].tobytes()
        end = _HEADER.size + _HEADER.unpack_from(data)[0]
        frames = ONE_EMPTY if data == EMPTY else ((data[_HEADER.size : end], data[end:] or None),)
        self._unboxed = (self.inbox[_EDITION], frames)
        return frames

    def _read(self) -> Sequence[Frame]:
        try:
            if self._large:
                return self._continue_large(*self._large)
            data = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return ()
        except ConnectionError:
            raise EOFError from None
        if data == EMPTY and not self._rest:
            return ONE_EMPTY
        if not data:
            raise EOFError
        return self._split(self._rest + data)

    def _split(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        at = 0
        while len(data) - at >= _HEADER.size:
            start = at + _HEADER.size
            if data.startswith(_WAKE_UP, at):
                at = start
                continue
            body, tail = _HEADER.unpack_from(data, at)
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
        """Discard what has come, and say whether it ended with `token`, after which the peer must be idle.

        This needs neither the framing nor the counts, which an interrupt may have broken, and it mends both.
        """
        self._large, self.fence = None, threading.Lock()
        try:
            while data := self.socket.recv(_CHUNK):
                self._rest = (self._rest + data)[-len(token) :]
                if self._rest == token:
                    self._rest = b""
                    self.inbox[READ], self.outbox[LATEST] = self.inbox[LATEST], self.outbox[READ]
                    return True
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        raise EOFError

    def wait(self, seconds: float | None, *, read: bool = False, write: bool = False) -> None:
        system.wait_for_socket(self.fd, seconds, read=read, write=write)

    def close(self) -> None:
        self.socket.close()
        self.fd = -1  # the number may now be given to another file

    def unmap(self) -> None:
        for view in (self.outbox, self._out_bytes, self.inbox, self._in_bytes):
            view.release()


def send_again(channels: Sequence[Channel], data: bytes) -> bool:
    """`send` to all, if each mailbox is watched and holds `data` already. Otherwise nothing is sent."""
    for channel in channels:
        out = channel.outbox
        if channel.boxed is not data or not out[WATCHING] or out[READ] != out[LATEST]:
            return False
    for channel in channels:
        out = channel.outbox
        out[_BOXED] = out[LATEST] = out[LATEST] + 1
    with channels[0].fence:
        for channel in channels:
            if not channel.outbox[WATCHING]:
                with contextlib.suppress(ConnectionError):  # a death, which the next read reports
                    channel.socket.send(_WAKE_UP)
    return True


def take_if_all_empty(channels: Sequence[Channel]) -> bool:
    """Receive an empty frame from each mailbox if each has one, and else nothing."""
    for channel in channels:
        inbox = channel.inbox
        if inbox[_BOXED] <= inbox[READ] or inbox[_LENGTH] != _EMPTY_SIZE:
            return False
    for channel in channels:
        channel.inbox[READ] += 1
    return True
