"""Which core a worker is on.

With exactly one worker for each core, the parent shares a core with one of them, and the scheduler sees nothing wrong
with two workers on one core and the parent alone on another, which halves the speed. No env's code ever runs pinned,
since its threads and children would inherit that: a worker is moved and set free, or confined only while it sleeps.
"""

from __future__ import annotations

from vecenv import system
from vecenv.workers.process.status import CORE, SPINS
from vecenv.workers.process.waiting import Waiter

# Seconds for which a worker sleeps on its own core. A runner that is idle for longer has no worker confined.
_CONFINED = 0.05
# Seconds between looks at which core a thread is on. A look on every cheap step would show in its cost.
LOOK_EVERY = 1e-3


def home_cores(workers: int) -> list[int] | None:
    """A core for each worker, or None where the scheduler is better left alone."""
    allowed = system.allowed_cores()
    return allowed if len(allowed) == workers > 1 else None


def give_orders(orders: memoryview, spin: bool, core: int | None) -> None:
    """Tell a worker how and where to wait. Zeros mean asleep and anywhere."""
    orders[SPINS], orders[CORE] = spin, 0 if core is None else core + 1


class Seat:
    """A worker's side: it waits for requests as its orders say."""

    def __init__(self, orders: memoryview, waiter: Waiter) -> None:
        self._orders, self._waiter, self._core = orders, waiter, system.core_finder()
        self._told, self._next_look = 0, 0.0

    def wait(self) -> None:
        orders, waiter = self._orders, self._waiter
        waiter.spins = spins = orders[SPINS] != 0
        # The scheduler picks a sleeper's core as it wakes it, and a move afterwards would come too late.
        if spins or not orders[CORE] or not system.on_core(orders[CORE] - 1, waiter.wait, _CONFINED):
            waiter.wait_for_all(None)
        if (told := orders[CORE]) != self._told or waiter.returned > self._next_look:
            self._told, self._next_look = told, waiter.returned + LOOK_EVERY
            if told and told - 1 != self._core():
                system.move_to_core(told - 1)
