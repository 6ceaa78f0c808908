"""A buffer as those that fill it from the background or from other processes see it."""

from __future__ import annotations

from vecenv.buffers.base import Buffer, core_of
from vecenv.buffers.feeders import gate_of

gate_of.register(Buffer, lambda buffer: core_of(buffer).gate)
