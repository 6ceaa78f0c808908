"""One env with its wrappers, tracked since it was made: what it has been told, and putting its snapshots back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym

from vecenv.data import codec
from vecenv.data.packing import copy_data, unpack
from vecenv.resume import kinds, layers
from vecenv.resume.journal import RecordedCall
from vecenv.resume.outside import Outside
from vecenv.resume.snapshots import SCALARS, Found, Snapshot, saves_itself

_CALL_BYTES = 100_000  # of the calls of earlier episodes that are kept
_DOUBTED = ("function", "asked")


class TrackedEnv:
    def __init__(self, env: Any, resumable: bool) -> None:
        """Without `resumable`, the env beneath the wrappers is left out unless it saves itself: it may be large."""
        self.env, self.inner, self._layers = env, env.unwrapped, layers.of(env)
        self._whole = resumable or saves_itself(self.inner)
        self.tracker = layers.tracker(self._layers if self._whole else layers.wrappers(env), outside=[self.inner])
        self.assignments: dict[str, RecordedCall] = {}  # the newest of each name, and calls to a simulator
        self.was_reset = False
        self.takes_seeds = False  # a reset has been seen to give it a new generator
        self.steps_to_watch = 16
        self._call_bytes = 0
        self._unsaved = {kinds.package_of(type(one)) for one in self.tracker.made_with(kinds.OPAQUE)}

    @functools.cached_property
    def outside(self) -> Outside:
        """From its first reset on, since making other envs may change a class attribute."""
        return Outside(self._layers.values(), self.tracker.made_with("object", "function"))

    @property
    def hidden_simulator(self) -> bool:
        return self.outside.simulator and not saves_itself(self.inner)

    def note_call(self, call: RecordedCall) -> None:
        """No snapshot shows whether it changed a simulator for good, unless that is MuJoCo."""
        if self._call_bytes < _CALL_BYTES and self._has_simulator:
            self._call_bytes += 50 + call.size()
            if self._call_bytes < _CALL_BYTES and codec.is_plain(opened(call.value)):
                self.assignments[f"{call.name}() {self._call_bytes}"] = call._replace(effects=())

    @property
    def _has_simulator(self) -> bool:
        return bool(self._unsaved - {"mujoco"}) or (not self._unsaved and self.hidden_simulator)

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
            return
        self.note_call(call)
        if call.kind == "call":
            args, kwargs = opened(call.value)
            self.env.get_wrapper_attr(call.name)(*args, **kwargs)
        for layer, name, value in call.effects:
            self._layers[layer].__dict__[name] = value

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
            try:
                self.repeat(call)
            except Exception:
                if call.kind != "call":  # which may need an episode under way
                    raise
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
            return bool(snapshot["unsaved"]) or saves_itself(self.inner) or self.hidden_simulator
        others = [one for one in layers.wrappers(self.env).values() if kinds.package_of(type(one)) != "gymnasium"]
        return any(type(one).reset is not gym.Wrapper.reset for one in others)

    def lasting(self, unsaved: Sequence[Found]) -> list[str]:
        """After a reset: which of the things that a snapshot before it did not cover are still there, and may matter.

        One that the env itself holds is its simulator, which a seeded reset must clear, unless it is an iterator or a
        function.
        """
        self._unsaved |= {kinds.package_of(type(one.value)) for one in unsaved}
        inner = (f"{list(self._layers)[-1]}.", f"{list(self._layers)[-1]}[")
        doubted = [
            one
            for one in unsaved
            if not one.path.startswith(inner) or isinstance(one.value, Iterator) or one.node.kind in _DOUBTED
        ]
        still = {id(one.value) for one in self.tracker.take_with_unsaved()[1]} if doubted else set()
        return [one.path for one in doubted if id(one.value) in still]

    def watch_next_step(self, alone: bool) -> None:
        watching, step = contextlib.ExitStack(), self.env.step

        def watched(action: Any) -> Any:
            watching.close()
            with self.outside.observing(reset=False, alone=alone):
                return step(action)

        self.steps_to_watch -= 1
        if "step" not in vars(self.env):
            watching.enter_context(layers.standing_in(self.env, "step", watched))


def opened(packed: Any) -> Any:
    """A copy for one env to keep."""
    return None if packed is None else copy_data(unpack(packed))
