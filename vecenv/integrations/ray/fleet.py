"""The shards' actors: placing them, waiting for them, and knowing which are lost. No call is ever repeated."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from vecenv.errors import ShardLost
from vecenv.integrations.ray.shard import Shard
from vecenv.system.interrupts import new_lock
from vecenv.workers.ray import placement

LOST = object()  # in place of the answer of a shard that is lost
_CLOSE_SECONDS = 2
_PROCESS_BYTES = 32 << 20  # less than any of Ray's workers takes


class Fleet:
    """One handle's view of the shards. Each copy of a handle finds and reports a loss for itself."""

    def __init__(self, actors: list[Any], timeout: float | None) -> None:
        self.actors, self.timeout = actors, timeout
        self.names = [f"shard {index}" for index in range(len(actors))]
        self.lost: dict[int, str] = {}  # index -> what happened
        self.closed_here, self._connection = False, placement.connection()
        self._missed: dict[int, dict[Any, Any]] = {}  # index -> the changes that a lost shard must make if it returns
        self._probes: dict[int, Any] = {}  # calls to lost shards that may only have been out of reach
        self._lock = new_lock()

    @classmethod
    def start(cls, count: int, actor_options: Any, timeout: float | None) -> Fleet:
        options = _each_shards(actor_options, count)
        placement.connect()
        if count > (most := int(ray.cluster_resources()["memory"]) // _PROCESS_BYTES):
            raise MemoryError(
                f"num_shards={count} needs as many processes, but the cluster has memory for under {most}"
            )
        for index in range(count):
            _require_node(index, options(index))
        fleet, remote = cls([], timeout), ray.remote(Shard)

        def place(index: int) -> Any:
            nodes = sorted(node for node, room in placement.room_for({"CPU": 1e-4}).items() if room)  # with any CPU
            defaults = {"num_cpus": 0} | placement.spread(index, options(index), nodes, weightless=True)
            return remote.options(**defaults | options(index) | placement.FIXED_OPTIONS).remote(index, count)

        try:
            fleet.actors.extend(map(place, range(count)))
            for index in range(count):
                fleet.names.append(f"shard {index} (on {fleet._host(index, place, options(index))})")
        except BaseException:
            fleet.close()
            raise
        return fleet

    def _host(self, index: int, place: Callable[[int], Any], options: dict[str, Any], attempts: int = 3) -> str:
        """Where a new shard runs, once it does."""
        try:
            return str(ray.get(self.call(index, "host"), timeout=self.timeout))
        except ray.exceptions.RayError as error:
            # For some seconds after a node dies, Ray still sends actors there. Such a one has run nothing.
            if attempts > 1 and isinstance(error, ray.exceptions.RayActorError):
                ray.kill(self.actors[index])
                self.actors[index] = place(index)
                return self._host(index, place, options, attempts - 1)
            late = (
                f"it had no place after timeout={self.timeout} seconds, with {ray.available_resources()} free. Ask for "
                "less, add nodes, or wait longer"
            )
            cause = late if isinstance(error, TimeoutError) else error
            raise RuntimeError(f"Ray did not start shard {index} with actor_options={options}: {cause}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Fleet, (self.actors, self.timeout), {"names": self.names, "closed_here": self.closed}

    @property
    def closed(self) -> bool:
        return self.closed_here or placement.connection() != self._connection

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError(f"the buffer is closed{'' if self.closed_here else ', since Ray was shut down'}")

    def live(self) -> list[int]:
        """The shards not known to be lost. There is at least one."""
        self.require_open()
        with self._lock:
            for index, call in list(self._probes.items()):
                if ray.wait([call], timeout=0)[0]:
                    self._conclude(index)
        if len(self.lost) == len(self.actors):
            raise ShardLost(f"no shard is left, or another handle closed the buffer: {'; '.join(self.lost.values())}")
        return [index for index in range(len(self.actors)) if index not in self.lost]

    def call(self, index: int, method: str, *args: Any) -> Any:
        return getattr(self.actors[index], method).remote(*args)

    def result(self, index: int, call: Any, *, patient: bool = False) -> Any:
        """What a call returned. It raises `ShardLost`, a `TimeoutError`, or what the shard raised."""
        if (answer := self.answer(index, call, patient=patient)) is LOST:
            raise ShardLost(self.lost.get(index, self.names[index]))
        return answer

    def answer(self, index: int, call: Any, *, patient: bool = False) -> Any:
        try:
            return ray.get(call, timeout=None if patient else self.timeout)
        except ray.exceptions.RayTaskError as error:
            raise _own(error, self.names[index]) from error
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"{self.names[index]} has not answered in timeout={self.timeout} seconds: it is busy or stuck, and may "
                "yet run the call. Use more shards or a longer timeout"
            ) from None
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError) as error:
            self._lose(index, error)
            return LOST

    def ask(self, method: str, arguments: Mapping[int, Sequence[Any]], *, patient: bool = False) -> dict[int, Any]:
        """Call some shards at once, each with its own arguments. Those that are lost meanwhile are left out."""
        calls = {index: self.call(index, method, *args) for index, args in arguments.items()}
        answers = {index: self.answer(index, call, patient=patient) for index, call in calls.items()}
        results = {index: answer for index, answer in answers.items() if answer is not LOST}
        if len(results) < len(arguments):
            self.live()
        return results

    def ask_all(self, method: str, *args: Any, patient: bool = False) -> dict[int, Any]:
        return self.ask(method, dict.fromkeys(self.live(), args), patient=patient)

    def run_all(self, function: Callable[..., Any], *args: Any, patient: bool = False) -> dict[int, Any]:
        """`function(buffer, *args)` on each shard that is left."""
        return self.ask_all("run", function, args, {}, patient=patient)

    def tell_all(self, method: str, *args: Any) -> None:
        """Nobody waits for this: a loss shows in the next call."""
        for index in range(len(self.actors)):
            self.call(index, method, *args)

    def change_all(self, function: Callable[..., Any], *args: Any, patient: bool = False) -> None:
        """Run `function(buffer, *args)` on every shard: on one that is out of reach, when it answers again."""
        try:
            self.run_all(function, *args, patient=patient)
        finally:
            with self._lock:
                for index in self.lost:
                    self._missed.setdefault(index, {})[function] = args

    def close(self) -> None:
        if not self.closed:
            with contextlib.suppress(ray.exceptions.RayError):
                calls = [self.call(index, "close") for index in range(len(self.names)) if index not in self.lost]
                ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
            for actor in self.actors:
                ray.kill(actor)
        self.closed_here = True

    def _lose(self, index: int, error: Exception) -> None:
        with self._lock:
            if index in self.lost:
                return
            cause = f"{self.names[index]} is lost ({type(error).__name__}: {' '.join(str(error).split())})"
            self.lost[index] = cause
            fate = "Its rows, and any on their way to it, are gone"
            if not isinstance(error, ray.exceptions.ActorDiedError):
                self._probes[index] = self.call(index, "host")
                fate += " unless it answers again"
        left = f"{len(self.actors) - len(self.lost)} of {len(self.actors)} shards go on"
        warnings.warn(ShardLost(f"{cause}. {fate}; {left}"), None, 4)

    def _conclude(self, index: int) -> None:
        try:
            ray.get(self._probes.pop(index))
        except ray.exceptions.ActorDiedError:
            return
        except ray.exceptions.RayError:
            self._probes[index] = self.call(index, "host")
        else:
            for function, args in self._missed.pop(index, {}).items():
                self.call(index, "run", function, args, {})
            del self.lost[index]


def _own(error: Any, name: str) -> BaseException:
    """What an actor raised, as its own type; Ray's error, chained to it, has the traceback."""
    cause: BaseException = error.cause
    if len(cause.args) == 1 and isinstance(cause.args[0], str):
        cause.args = (f"{name}: {cause.args[0]}",)
    elif hasattr(cause, "add_note"):
        cause.add_note(f"raised in {name}")
    return cause


def _each_shards(actor_options: Any, count: int) -> Callable[[int], dict[str, Any]]:
    """A function from a shard's index to its options."""
    shared = actor_options is None or isinstance(actor_options, Mapping)
    each = [actor_options or {}] if shared else actor_options
    listed = isinstance(each, (list, tuple)) and all(isinstance(own, Mapping) for own in each)
    if not (listed and (shared or len(each) == count)):
        raise ValueError(
            f"actor_options must be a dict of Ray's actor options, or a list of {count} of them, got {actor_options!r}"
        )
    for own in each:
        if name := placement.forbidden_option(own):
            raise ValueError(
                f"actor_options cannot set {name}={own[name]!r}: a shard must be a new actor that runs each call "
                "once, in order, and it cannot be rebuilt with its rows. Leave it out"
            )
    return lambda index: dict(each[0 if shared else index])


def _require_node(index: int, options: dict[str, Any]) -> None:
    wanted = placement.needs_of(options)
    if wanted and not any(placement.room_for(wanted).values()):
        raise ValueError(
            f"actor_options asks {wanted} for shard {index}, but no node of the cluster has that much. Ask for less, "
            "or add such a node first"
        )
