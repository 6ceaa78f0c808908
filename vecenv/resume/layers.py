"""The layers of an env or a vector env: each wrapper, and the env beneath them all."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym

from vecenv.resume.snapshots import Tracker

Layers = dict[str, Any]  # by name, outermost first

# How it was made, methods that stand in for its own, and clock readings that mean nothing in another process.
_SKIPPED = frozenset(
    {"env", "_saved_kwargs", "_cached_spec", "spec", "metadata", "_metadata", "render_mode", "step", "reset"}
    | {"episode_start_time", "episode_start_times"}
)
# Wrappers that write files or draw on the screen, and change no observation or reward.
_RECORDERS = {("gymnasium", "RecordVideo"), ("gymnasium", "HumanRendering"), ("stable_baselines3", "Monitor")}


def of(env: Any) -> Layers:
    """The last is the env itself."""
    layers, seen = {}, Counter[str]()
    while True:
        seen[name := type(env).__name__] += 1
        layers[name if seen[name] == 1 else f"{name}#{seen[name]}"] = env
        if not isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper)):
            return layers
        env = env.env


def wrappers(env: Any) -> Layers:
    return dict(list(of(env).items())[:-1])


def name_of(env: Any) -> str:
    inner = env.unwrapped
    return str(getattr(inner.spec, "id", None) or type(inner).__name__)


def tracker(layers: Layers, outside: Iterable[Any] = ()) -> Tracker:
    """From the inside out, so that what a wrapper borrows from the env counts as the env's."""
    outside = [one for one in outside if not any(one is layer for layer in layers.values())]
    return Tracker(dict(reversed(layers.items())), outside=outside, skip=_SKIPPED)


def restart_clocks(layers: Layers) -> None:
    for layer in layers.values():
        if isinstance(layer, gym.wrappers.RecordEpisodeStatistics):
            layer.episode_start_time = time.perf_counter()


@contextlib.contextmanager
def standing_in(layer: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, `method` is called in place of the layer's own."""
    own = vars(layer).get(name)
    try:
        vars(layer)[name] = method
        yield
    finally:
        vars(layer).pop(name, None)
        if own is not None:
            vars(layer)[name] = own


@contextlib.contextmanager
def without_recorders(env: Any) -> Iterator[None]:
    """Meanwhile, steps and resets pass by the wrappers that would record them a second time."""
    with contextlib.ExitStack() as stack:
        for layer in reversed(wrappers(env).values()):
            if any((base.__module__.partition(".")[0], base.__name__) in _RECORDERS for base in type(layer).__mro__):
                stack.enter_context(standing_in(layer, "step", layer.env.step))
                stack.enter_context(standing_in(layer, "reset", layer.env.reset))
        yield
