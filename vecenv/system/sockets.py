"""The two ends of a channel to a worker."""

from __future__ import annotations

import socket


def pair() -> tuple[socket.socket, socket.socket]:
    """Options are set here, while both ends are open: macOS refuses them once the other end has been shut down."""
    one, other = ends = socket.socketpair()
    try:
        if one.family in (socket.AF_INET, socket.AF_INET6):  # Windows makes a connection on loopback
            _require_each_others(one, other)
            for end in ends:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for end in ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    except BaseException:
        one.close()
        other.close()
        raise
    return ends


def _require_each_others(one: socket.socket, other: socket.socket) -> None:
    """Pythons from before mid-2024 accept whoever connects first, and what comes over a channel is unpickled."""
    if (one.getsockname(), one.getpeername()) != (other.getpeername(), other.getsockname()):
        raise ConnectionError("another program connected to the socket that was meant for a worker. Try again")
