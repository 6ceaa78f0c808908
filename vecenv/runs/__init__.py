"""A whole run in one file: its models, optimisers, collectors, buffers and counters."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from vecenv.buffers.config import Path
from vecenv.runs import archive, loading

__all__ = ["load_run", "save_run"]


def save_run(path: Path, **parts: Any) -> None:
    """Write the named parts to one file, atomically: HDF5 if the name ends in .h5 or .hdf5.

    A part is a buffer, anything with `state_dict` and `load_state_dict`, a random generator or a plain value. Their
    order does not matter. Buffers and tensors are streamed, and a collector's background pauses meanwhile.
    """
    archive.write(os.fsdecode(path), parts)


def load_run(path: Path, *, allow_pickle: bool = False, **parts: Any) -> dict[str, Any]:
    """Load what `save_run` wrote into the parts of the same names, and return the plain values by name.

    Every part with a state must be given, or be skipped as `name=None`. A runner's `(obs, info)` is among the results.
    A wrong or missing part is a `ValueError`, and leaves all as they were. No code in the file runs unless
    `allow_pickle`.

    Notes:
    - A plain value that is passed is also filled in place, if it can be changed. Arrays and tensors keep their dtype,
      and a torch tensor that is returned lies on the CPU. A background must be stopped first.
    - A run with one replay buffer is also that buffer's checkpoint, for `ReplayBuffer.load`.
    """
    with contextlib.ExitStack() as stack:
        return loading.load(archive.Archive(os.fsdecode(path), allow_pickle, stack), parts)
