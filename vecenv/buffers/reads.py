"""The arguments of each way to sample, checked once for every kind of replay buffer."""

from __future__ import annotations

from typing import Any, NamedTuple

from vecenv.arguments import integer, number
from vecenv.buffers.budget import require_readable
from vecenv.buffers.config import Config
from vecenv.buffers.filters import sequence_window
from vecenv.buffers.ring.runs import Kind, Window


class Read(NamedTuple):
    method: str
    batch_size: int
    options: dict[str, Any]  # the method's other arguments
    steps: int  # as a limiter counts them
    window: Window | None = None  # what each row that is drawn needs around it


def transitions(config: Config, batch_size: int, n_step: int, gamma: float) -> Read:
    batch_size = integer("batch_size", batch_size)
    options = {"n_step": integer("n_step", n_step), "gamma": number("gamma", gamma, 0, 1)}
    require_readable(config, batch_size)
    return Read("sample", batch_size, options, batch_size)


def sequences(
    config: Config, batch_size: int, length: int, burn_in: int, gamma: float, padding: str, cross: bool
) -> Read:
    batch_size, length = integer("batch_size", batch_size), integer("length", length)
    burn_in, gamma = integer("burn_in", burn_in, 0), number("gamma", gamma, 0, 1)
    window = sequence_window(padding, length, burn_in, bool(cross))
    require_readable(config, batch_size * (burn_in + length), window)
    options = {"length": length, "burn_in": burn_in, "gamma": gamma, "padding": padding}
    return Read("sample_sequences", batch_size, options, batch_size * length, window)


def timesteps(config: Config, batch_size: int, length: int) -> Read:
    batch_size, length = integer("batch_size", batch_size), integer("length", length)
    window = Window(Kind.TIMESTEPS, length)
    require_readable(config, batch_size * length, window)
    return Read("sample_timesteps", batch_size, {"length": length}, batch_size * length, window)


def asked(config: Config, batch_size: int, length: int | None, padding: str | None, burn_in: int, cross: bool) -> Read:
    """The one that `can_sample` asks about."""
    if length is not None and padding is not None:
        return sequences(config, batch_size, length, burn_in, 1.0, padding, cross)
    if padding is not None or integer("burn_in", burn_in, 0) or cross:
        raise ValueError(
            "to ask about sample_sequences, give can_sample both its length and its padding, such as padding='zero'; "
            "length alone asks about sample_timesteps"
        )
    if length is not None:
        return timesteps(config, batch_size, length)
    batch_size = integer("batch_size", batch_size)
    return Read("sample", batch_size, {}, batch_size)
