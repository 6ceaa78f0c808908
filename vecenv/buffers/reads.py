"""The arguments of each way to sample, checked once for every kind of replay buffer."""

from __future__ import annotations

from typing import Any, NamedTuple

from vecenv.arguments import integer, number
from vecenv.buffers.config import Config
from vecenv.buffers.store.runs import Kind, Window
from vecenv.system.machine import available_memory, describe_bytes

_STEP_OVERHEAD = 160  # bytes for each step that is read: its record, ids, flags and the like
_UNCHECKED_BYTES = 256 << 20  # a smaller read is not worth measuring the free memory for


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
    if padding not in ("zero", "edge", "none"):
        raise ValueError(f"padding must be 'zero', 'edge' or 'none' (only full sequences), got {padding!r}")
    window = Window(Kind.STREAMS if cross else Kind.SEGMENTS, length, burn_in) if padding == "none" else None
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
    return transitions(config, batch_size, 1, 1.0)


def require_readable(config: Config, steps: int, window: Window | None = None) -> None:
    """Refuse a read that no amount of waiting would make possible."""
    if window is not None:
        most = 2 * config.capacity if window.kind is Kind.TIMESTEPS else config.capacity  # each row may end an episode
        if window.burn_in + window.length > most:
            raise ValueError(
                f"length={window.length} and burn_in={window.burn_in} are more than a buffer of capacity="
                f"{config.capacity} can ever hold in a row; ask for a shorter length"
            )
    size = steps * (2 * config.observations.nbytes + config.actions.nbytes + _STEP_OVERHEAD)
    if size > _UNCHECKED_BYTES and size > (available := available_memory()):
        raise MemoryError(
            f"a read of {steps} steps needs about {describe_bytes(min(size, 2**100))}, but "
            f"{describe_bytes(available)} is available; ask for a smaller batch_size, count, length or burn_in"
        )
