"""One env with its wrappers, tracked since it was made: taking its snapshots, putting them back, and trying it out."""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv.data import codec
from vecenv.data.packing import copy_data, unpack
from vecenv.resume import layers
from vecenv.resume.journal import RecordedCall
from vecenv.resume.snapshots import SCALARS, Found, Snapshot, saves_itself

_TRIAL_STEPS = 8  # before a reset, and again after it
_DOUBTED = ("function", "asked")


class TrackedEnv:
    def __init__(self, env: Any, resumable: bool) -> None:
        """Without `resumable`, the env beneath the wrappers is left out unless it saves itself: it may be large."""
        self.env, self.inner, self._layers = env, env.unwrapped, layers.of(env)
        self._whole = resumable or saves_itself(self.inner)
        self.tracker = layers.tracker(self._layers if self._whole else layers.wrappers(env), outside=[self.inner])
        self.assignments: dict[str, RecordedCall] = {}  # the newest of each name
        self.was_reset = False
        self.takes_seeds = False  # a reset has been seen to give it a new generator
        self.draws_globally = False  # it has been seen to draw from a generator of the whole process

    def note_assignment(self, call: RecordedCall) -> None:
        """The value travels with a state, so a snapshot may refer to it whatever it is."""
        self.assignments.pop(call.name, None)
        self.assignments[call.name] = call
        with contextlib.suppress(Exception):  # a property that cannot be read yet
            self.tracker.adopt({f"set_attr({call.name!r})": self.env.get_wrapper_attr(call.name)})

    def repeat(self, call: RecordedCall) -> None:
        """Anything but a reset."""
        if call.kind == "set":
            call.assign(self.env, opened(call.value), call.name)
            self.note_assignment(call)
        elif call.kind == "call":
            args, kwargs = opened(call.value)
            self.env.get_wrapper_attr(call.name)(*args, **kwargs)
        else:
            for layer, name, value in call.effects:
                vars(self._layers[layer])[name] = value

    def scalars(self) -> dict[tuple[str, str], Any]:
        """The layers' own, which are quick to take around every call."""
        return {
            (layer, name): value
            for layer, one in self._layers.items()
            for name, value in vars(one).items()
            if type(value) in SCALARS
        }

    def reset(self, layer: Any, seed: int | None, options: Any = None) -> tuple[Any, bool]:
        """The result, and whether the seed reached the env beneath the wrappers."""
        generator = self.inner.np_random
        result = layer.reset(seed=seed, options=opened(options))
        seeded = self.inner.np_random is not generator
        self.was_reset, self.takes_seeds = True, self.takes_seeds or seeded
        return result, seeded

    def restore(
        self, snapshot: Snapshot, assignments: Iterable[RecordedCall], seed: int | None, **how: bool
    ) -> list[str]:
        """`seed` is None if the env was yet to be reset. Returns the paths of what failed to come back."""
        for call in assignments:
            self.repeat(call)
        if seed is not None and self._needs_reset(snapshot):
            with contextlib.suppress(Exception):  # it may need options, which only its wrappers know
                self.reset(self.inner, seed)
        self.was_reset |= seed is not None
        missed = self.tracker.restore(snapshot, **how)
        layers.restart_clocks(self._layers)
        return [] if snapshot["unsaved"] else missed

    def _needs_reset(self, snapshot: Snapshot) -> bool:
        """To make what a snapshot leaves out. A wrapper in mid-game may not pass its own next reset on."""
        if self._whole:
            return bool(snapshot["unsaved"]) or saves_itself(self.inner)
        return any(type(one).reset is not gym.Wrapper.reset and not _is_gymnasiums(one) for one in self._wrappers())

    def _wrappers(self) -> list[Any]:
        return list(self._layers.values())[:-1]

    def lasting(self, unsaved: Sequence[Found]) -> list[str]:
        """After a reset: which of the things that a snapshot before it did not cover are still there, and may matter.

        One that the env itself holds is its simulator, which a seeded reset must clear, unless it is an iterator or a
        function.
        """
        inner = (f"{list(self._layers)[-1]}.", f"{list(self._layers)[-1]}[")
        doubted = [
            one
            for one in unsaved
            if not one.path.startswith(inner) or isinstance(one.value, Iterator) or one.node.kind in _DOUBTED
        ]
        still = {id(one.value) for one in self.tracker.take_with_unsaved()[1]} if doubted else set()
        return [one.path for one in doubted if id(one.value) in still]

    def is_repeatable(self, ended: bool) -> bool:
        """Whether the env beneath the wrappers does the same twice from where it is. It is left there."""
        if saves_itself(self.inner):
            return True
        snapshot, trials = self.tracker.take(whole=True), []
        for _ in range(2):
            trials.append(self._trial(ended))
            self.tracker.restore(snapshot)
        return trials[0] == trials[1]

    def _trial(self, ended: bool) -> list[Any]:
        results, space = [], copy.deepcopy(self.inner.action_space)
        space.seed(0)
        for seed in (0,) if ended else (None, 0):
            with contextlib.suppress(Exception):  # it may refuse random actions, and will do so both times
                if seed is not None:
                    results.append(codec.encode(self.inner.reset(seed=seed)[0]))
                for _ in range(_TRIAL_STEPS):
                    *result, _info = self.inner.step(space.sample())
                    results.append(codec.encode(result))
                    if result[2] or result[3]:
                        break
        return [repr(result) for result in results]

    def watch_next_step(self) -> None:
        """See whether it draws from a generator that is not its own, and so is in no snapshot."""
        watching, step = contextlib.ExitStack(), self.env.step

        def watched(action: Any) -> Any:
            watching.close()
            before = _global_streams()
            result = step(action)
            self.draws_globally |= _global_streams() != before
            return result

        if "step" not in vars(self.env):
            watching.enter_context(layers.standing_in(self.env, "step", watched))


def opened(packed: Any) -> Any:
    """A copy for one env to keep."""
    return None if packed is None else copy_data(unpack(packed))


def _is_gymnasiums(layer: Any) -> bool:
    return type(layer).__module__.startswith("gymnasium.")


def _global_streams() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    return random.getstate(), pickle.dumps(np.random.get_state()), torch and torch.get_rng_state().numpy().tobytes()
