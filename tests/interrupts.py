"""A real SIGINT at the k-th call in vecenv's code, for every k.

    for ctrl_c in each_interrupt():
        buffer = filled(3)
        with ctrl_c:
            buffer.clear()
        check(buffer)

The points are those at which CPython runs a signal's handler: the start of a Python function, and the end of a built-in
one. They count if that function, or its caller, is ours. The signal goes to the main thread alone, through whatever
handler or mask is in force, so code that defers it is tested as users meet it.
"""

import gc
import inspect
import itertools
import os
import signal
import sys
import traceback

import vecenv

_PACKAGE = os.path.dirname(vecenv.__file__) + os.sep


def each_interrupt(*, every=1, start=1, within=_PACKAGE):
    """One `Interrupt` for each point, and a last one that the operation outruns. Each is for one `with` block.

    `every` and `start` thin out the points of a costly operation. `within` is a part of the paths of the files that
    count. The last run has `fired` False; an operation that waits by polling may have other points in each run.
    """
    for point in itertools.count(start, every):
        interrupt = Interrupt(point, within)
        yield interrupt
        if not interrupt.fired:
            assert point > start, "the operation made no call that counts"
            return


class Interrupt:
    """It takes the block's KeyboardInterrupt, and fails if the signal was sent and anything else came of it."""

    def __init__(self, point, within=_PACKAGE):
        self.point, self.fired, self.where = point, False, ""
        self._left, self._within, self._pid = point, within.replace("/", os.sep), os.getpid()

    def __enter__(self):
        self._profile, self._collecting = sys.getprofile(), gc.isenabled()
        gc.disable()  # Python swallows an interrupt in the finalizer of some other test's garbage
        sys.setprofile(self._count)
        return self

    def __exit__(self, kind, error, _):
        sys.setprofile(self._profile)
        if self._collecting:
            gc.enable()
        if not self.fired:
            return False
        # A failed test shows what it printed, so the last of these is where the check that follows went wrong.
        print(f"SIGINT at point {self.point}: {self.where}")
        if kind is None or not issubclass(kind, KeyboardInterrupt):
            fate = "was swallowed" if kind is None else f"became {error!r}"
            raise AssertionError(f"Ctrl-C at point {self.point} {fate}: {self.where}") from error
        return True

    def _count(self, frame, event, function):
        if event not in ("call", "c_return") or frame.f_code.co_filename == __file__:
            return
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # closing one looks the same, and no handler runs there
        if frame.f_code.co_filename.endswith("numba_kernels.py"):
            return  # numba reports a compiled function's call, in which no handler runs either
        if frame.f_globals.get("__name__") in ("weakref", "_weakrefset") and frame.f_code.co_name.endswith("remove"):
            return  # a weak container's callback, where Python itself prints and drops any exception
        caller = frame.f_back if event == "call" else None
        if self._within in frame.f_code.co_filename or (caller and self._within in caller.f_code.co_filename):
            self._left -= 1
            if not self._left and os.getpid() == self._pid:  # a forked worker inherits this function
                sys.setprofile(self._profile)
                stack = itertools.islice(traceback.walk_stack(frame), 4)
                names = [f"{os.path.basename(each.f_code.co_filename)}:{line}" for each, line in stack]
                self.fired = True
                self.where = ("entering " if event == "call" else f"after {function.__name__} in ") + " < ".join(names)
                signal.raise_signal(signal.SIGINT)
