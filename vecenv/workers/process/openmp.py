"""Frees the cores that a torch policy's idle threads would keep from the workers.

After each parallel operation, GNU OpenMP's threads spin for several milliseconds in case another follows. Workers then
get half of each core, and are no faster than one process. `omp_pause_resource_all` is OpenMP's own way to give the
cores back. It touches only the calling thread's pool, which its next parallel operation starts again.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import threadpoolctl

_SOFT_PAUSE = 1


def worth_it_from(cores: int) -> float:
    """Seconds that a step must take to repay starting the threads again."""
    return max(2e-3, 0.3e-3 * cores)


def release_threads() -> None:
    if "torch" in sys.modules:
        for pause in _pauses():
            pause(_SOFT_PAUSE)


@functools.cache
def _pauses() -> list[Any]:
    libraries = threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers
    return [one.dynlib.omp_pause_resource_all for one in libraries if hasattr(one.dynlib, "omp_pause_resource_all")]
