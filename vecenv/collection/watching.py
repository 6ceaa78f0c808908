"""Noticing that a collector's envs were reset, stepped or loaded by anything else."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from vecenv.runner import VectorEnv

# Gymnasium's methods that move envs, and those of ALE and EnvPool.
_MOVING = ("reset", "step", "reset_async", "step_async", "send", "async_reset", "load_state_dict")


class Watch:
    """This one is for an actor's envs, which nothing else can reach."""

    def moved(self) -> bool:
        """Whether anything else has moved the envs since the collector last did."""
        return False

    def claim(self) -> None:
        """The collector knows where the envs are, or is about to reset them."""

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call that goes on from where the collector left the envs."""
        return call(*arguments)


class SharedWatch(Watch):
    """It counts at the innermost vector env, which every wrapper and every other collector has to go through."""

    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        base = envs.unwrapped
        self._counter = base.stepper if isinstance(base, VectorEnv) else _Counter.of(base)
        self.claim()

    def moved(self) -> bool:
        return self._counter.moves != self._seen

    def claim(self) -> None:
        self._seen = self._counter.moves

    def run(self, call: Callable[..., Any], *arguments: Any) -> Any:
        counter = self._counter
        with counter.turn():
            if counter.moves != self._seen:
                raise RuntimeError(
                    "the envs were reset or stepped by something else while the collector was collecting. No false "
                    "row was stored. Use them between two calls of collect or after stop(), or evaluate on other envs"
                )
            result = call(*arguments)
            self._seen = counter.moves
        return result


class _Counter:
    """Another library's vector env keeps no count, so its methods are made to."""

    turn = contextlib.nullcontext

    def __init__(self) -> None:
        self.moves = 0

    @classmethod
    def of(cls, base: Any) -> _Counter:
        own = vars(base)
        if "_vecenv_counter" not in own:
            counter = cls()
            own.update({name: _Counted(counter, getattr(base, name)) for name in _MOVING if hasattr(base, name)})
            own["_vecenv_counter"] = counter
        return own["_vecenv_counter"]  # type: ignore[no-any-return]


class _Counted:
    """Not a closure, so that the env can still be copied and pickled."""

    def __init__(self, counter: _Counter, method: Callable[..., Any]) -> None:
        self._counter, self.__wrapped__ = counter, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._counter.moves += 1
        return self.__wrapped__(*args, **kwargs)
