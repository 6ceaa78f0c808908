"""The settings of prioritized replay, and what follows from them: masses, weights and beta's schedule."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from vecenv.arguments import integer, number
from vecenv.buffers.columns.values import extremes, per_row
from vecenv.data.tensors import to_numpy


class Prioritized:
    """Prioritized replay: a row is drawn with probability P proportional to `(priority + eps) ** alpha`.

    Its weight is `P ** -beta`, divided by the largest such weight in the "buffer" or in the "batch" (`normalize`).
    With `anneal_steps`, `beta` rises in a line and reaches 1 after that many sample calls. `beta` can be set at any
    time; the line then starts from there. New rows get the largest priority so far, which starts at 1.
    """

    def __init__(
        self,
        alpha: float = 0.6,
        beta: float = 0.4,
        anneal_steps: int | None = None,
        eps: float = 1e-6,
        normalize: str = "buffer",
    ) -> None:
        if normalize not in ("buffer", "batch"):
            raise ValueError(f"normalize must be 'buffer' or 'batch', got {normalize!r}")
        self._alpha = number("alpha", alpha, 0, sys.float_info.max)
        self._anneal_steps = None if anneal_steps is None else integer("anneal_steps", anneal_steps)
        self._eps = number("eps", eps, 0, sys.float_info.max)
        self._normalize = normalize
        self.beta = beta

    alpha = property(lambda self: self._alpha)
    anneal_steps = property(lambda self: self._anneal_steps)
    eps = property(lambda self: self._eps)
    normalize = property(lambda self: self._normalize)

    @property
    def beta(self) -> float:
        """The exponent that the next sample will use."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = number("beta", value, 0, 1)
        self._chosen = [self._beta]  # a new list each time: every buffer that uses this object sees that it was set

    def __repr__(self) -> str:
        return f"Prioritized({', '.join(f'{name}={value!r}' for name, value in settings_of(self).items())})"


def settings_of(sampler: Prioritized) -> dict[str, Any]:
    return {name: getattr(sampler, name) for name in ("alpha", "beta", "anneal_steps", "eps", "normalize")}


def checked_priorities(name: str, given: Any, count: int, settings: Prioritized | None, capacity: int) -> np.ndarray:
    """One priority for each of `count` rows, or one for all, as a new array."""
    if settings is None:
        raise ValueError(f"{name} was given, but only a ReplayBuffer with sampler=vecenv.Prioritized() has priorities")
    priorities = np.asarray(to_numpy(given))
    values = per_row(name, priorities if priorities.ndim else np.full(count, priorities), count).copy()
    # Up to this, a full buffer's masses have a finite sum.
    ceiling = (1e300 / capacity) ** (1 / max(settings._alpha, 1))
    lowest, highest = extremes(values) if count else (0, 0)
    if not 0 <= lowest <= highest <= ceiling:
        row = int(np.flatnonzero(~((values >= 0) & (values <= ceiling)))[0])
        raise ValueError(
            f"{name} must be finite, not negative, and at most {ceiling:.3g}, but row {row} is {values[row]}; "
            "nothing was changed"
        )
    return values


def masses_of(priorities: np.ndarray, settings: Prioritized) -> np.ndarray:
    """What the chances of rows with these priorities are proportional to."""
    return np.power(priorities + settings._eps, settings._alpha)


class Annealing:
    """One buffer's progress along its `Prioritized`'s schedule for beta."""

    def __init__(self, settings: Prioritized) -> None:
        self._settings, self._chosen = settings, settings._chosen
        self.calls, self.from_call, self.from_beta = 0, 0, self._chosen[0]

    def beta(self) -> float:
        settings = self._settings
        if settings._chosen is not self._chosen:
            self._chosen = settings._chosen
            self.from_call, self.from_beta = self.calls, self._chosen[0]
        steps = settings._anneal_steps
        if steps is None or self.from_call >= steps:
            return self.from_beta
        if self.calls >= steps:
            return 1.0
        return self.from_beta + (1 - self.from_beta) * (self.calls - self.from_call) / (steps - self.from_call)

    def weigh(self, masses: np.ndarray, lowest: float) -> np.ndarray:
        """One batch's weights, which takes a step along the schedule. `lowest` is the buffer's; `masses` is used up."""
        np.divide(lowest if self._settings._normalize == "buffer" else masses.min(), masses, out=masses)
        weights = np.power(masses, self.beta(), out=masses).astype(np.float32)
        self.calls += 1
        self._settings._beta = self.beta()
        return weights

    def state(self) -> dict[str, Any]:
        self.beta()
        return {"calls": self.calls, "from_call": self.from_call, "from_beta": self.from_beta}

    def restore(self, calls: int, from_call: int, from_beta: float) -> None:
        self.calls, self.from_call = integer("calls", calls, 0), integer("from_call", from_call, 0, calls)
        self.from_beta = number("from_beta", from_beta, 0, 1)
        self._settings._beta = self.beta()
