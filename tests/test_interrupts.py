"""Deferring Ctrl-C, and the harness that the other tests of interrupts rest on."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

from tests.interrupts import each_interrupt
from vecenv.data.layout import Layout
from vecenv.system.interrupts import deferred, new_lock


def two_writes(cells):
    cells.append(1)
    cells.append(2)


def states(operation):
    seen = set()
    for ctrl_c in each_interrupt(within=__file__):
        cells = []
        with ctrl_c:
            operation(cells)
        seen.add(tuple(cells))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return seen


def test_the_harness_reaches_every_state():
    assert states(two_writes) == {(), (1,), (1, 2)}


def test_the_harness_notices_a_swallowed_interrupt():
    def careless(cells):
        with contextlib.suppress(KeyboardInterrupt):
            two_writes(cells)

    with pytest.raises(AssertionError, match="was swallowed"):
        states(careless)


def test_a_deferred_block_is_whole_and_the_interrupt_still_comes():
    def guarded(cells):
        with deferred(), deferred():
            two_writes(cells)

    assert states(guarded) == {(), (1, 2)}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(guarded, cells := []).result()
    assert cells == [1, 2]


def test_a_long_block_says_where_it_can_stop():
    cells = []
    with pytest.raises(KeyboardInterrupt), deferred() as deliver:
        signal.raise_signal(signal.SIGINT)
        two_writes(cells)
        deliver()
        two_writes(cells)
    assert cells == [1, 2]


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="its error mode is the thread's")
def test_narrowing_floats_leaves_numpys_error_mode_alone():
    leaf, before = Layout(spaces.Box(0, 1, (2,))).leaves[0], np.geterr()
    for ctrl_c in each_interrupt(within=""):
        with ctrl_c:
            leaf.conform(np.zeros(2))
        assert np.geterr() == before


def is_free(lock):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()


def test_a_lock_is_released_wherever_ctrl_c_lands_and_only_once():
    def twice(lock):
        with lock, lock:
            len(())

    for ctrl_c in each_interrupt(within="interrupts.py"):
        lock = new_lock()
        with lock:
            with ctrl_c:
                twice(lock)
            assert not is_free(lock)
        assert is_free(lock)
