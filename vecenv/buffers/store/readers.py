"""The forked children that are alive. Each reads a buffer's file of frames as it was at its fork."""

from __future__ import annotations

import math
import os
import threading
from dataclasses import dataclass

from vecenv import system
from vecenv.system.interrupts import new_lock


@dataclass(eq=False)
class Reader:
    pipe: tuple[int, int]  # only the child keeps the end for writing, so that ends with it
    generation: float = math.inf  # it sees what was written up to this one
    alive: bool = True


generation = 0
readers: list[Reader] = []
_forking = threading.local()
_lock = new_lock()


def watch() -> None:
    system.at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


def drop_ended() -> None:
    with _lock:
        for reader in list(readers):
            try:
                os.read(reader.pipe[0], 1)
            except BlockingIOError:
                continue
            readers.remove(reader)
            reader.alive = False
            os.close(reader.pipe[0])


def _before() -> None:
    drop_ended()
    _forking.reader = reader = Reader(os.pipe())
    os.set_blocking(reader.pipe[0], False)
    readers.append(reader)


def _in_parent() -> None:
    global generation
    generation += 1
    _forking.reader.generation = generation - 1
    os.close(_forking.reader.pipe[1])


def _in_child() -> None:
    global _lock
    _lock = new_lock()
    while readers:
        os.close(readers.pop().pipe[0])
