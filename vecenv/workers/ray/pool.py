"""A pool on Ray actors. Ray places them and carries their messages; see `relay.py` for what an actor does."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import math
from collections import deque
from collections.abc import Iterable
from typing import Any

import ray

from vecenv import system
from vecenv.data.packing import pack_for_worker
from vecenv.errors import EnvTimeout, VecEnvError, WorkerDied, name_envs
from vecenv.workers.messages import Reply, Request, decode_reply
from vecenv.workers.pool import RESYNC_GRACE, Host, Pool, PoolOptions, Report, Worker
from vecenv.workers.process.origin import import_path
from vecenv.workers.ray import placement
from vecenv.workers.ray.relay import Relay

_PLACEMENT_TIMEOUT = 30.0
# Added to an actor's own deadline, for Ray's transport.
_SLACK = 2.0
# An actor answers each call within a second, whatever its envs do. Silent for `env_timeout` and this, it is frozen.
_FROZEN = 5.0
# When an actor ends, Ray would kill its children, the guard among them, and so leave the envs' own children running.
_SPARE_CHILDREN = {"RAY_kill_child_processes_on_worker_exit": "0"}


class RayWorker(Worker):
    def __init__(self, ids: range, host: bytes, env_timeout: float | None) -> None:
        super().__init__(ids)
        self.host, self._timeout = host, env_timeout
        self._awaited: tuple[Any, Any] = (None, None)  # the oldest call at the last check, and its countdown
        self.actor: Any = None
        self._connection = placement.connection()
        self.calls: deque[Any] = deque()  # of `exchange`, whose results are still to be read

    def connected(self) -> bool:
        return placement.connection() == self._connection

    def require_ray(self) -> None:
        if not self.connected():
            cause = "Ray was shut down, and their actor with it. Close the runner, and make a new one"
            raise VecEnvError(f"{name_envs(self.ids)}: {cause}", self.ids, "idle")

    def post(self, request: Request) -> None:
        self.post_all([request])

    def post_all(self, requests: Iterable[Request]) -> None:
        self.require_ray()
        self.calls.append(self.actor.exchange.remote([request.encode() for request in requests]))

    def take(self) -> Iterable[Reply]:
        try:
            frames = ray.get(self.calls.popleft())
        except ray.exceptions.RayError as error:
            self.kill()
            raise self.death(error, "idle") from None
        if isinstance(frames, VecEnvError):
            raise frames
        return [decode_reply(body, tail) for body, tail in frames]

    def check(self) -> None:
        if self._timeout is None or not self.calls:
            return
        call = self.calls[0]
        if call is not self._awaited[0]:
            self._awaited = (call, system.Countdown(self._timeout + _FROZEN))
        if self._awaited[1].over() and not ray.wait([call], timeout=0)[0]:
            self.kill()
            cause = f"their Ray actor gave no answer within env_timeout={self._timeout:g} s and {_FROZEN:g} s more"
            raise EnvTimeout(f"{name_envs(self.ids)}: {cause}. Its node may be frozen or cut off", self.ids, "idle")

    def death(self, error: Exception, phase: str) -> WorkerDied:
        cause = f"their Ray actor was lost, perhaps with its node ({type(error).__name__}).\n{error}"
        return WorkerDied(f"{name_envs(self.ids)}: {cause}", self.ids, phase)

    def kill(self) -> None:
        actor, self.actor = self.actor, None
        self.calls.clear()
        if actor is not None:
            ray.kill(actor)


class RayPool(Pool):
    one_clock = False

    def __init__(self, options: PoolOptions, actor_options: dict[str, Any], placement_timeout: float | None) -> None:
        super().__init__(options)
        self._construction_grace = math.inf
        if options.context is not None:
            raise ValueError(f"context={options.context!r} cannot be used on Ray, which starts the processes. Omit it")
        if name := placement.forbidden_option(actor_options):
            raise ValueError(
                f"actor_options[{name!r}]={actor_options[name]} would let Ray repeat a step, or run it out of turn "
                "or on another env, unnoticed. Leave it out; for restarts, use the runner's own max_restarts"
            )
        runtime = dict(actor_options.get("runtime_env") or {})
        runtime["env_vars"] = _SPARE_CHILDREN | (runtime.get("env_vars") or {})
        self._actor_options = actor_options | placement.FIXED_OPTIONS | {"runtime_env": runtime}
        self._needs, self._placement_timeout = placement.needs_of(actor_options), placement_timeout
        self._reports: dict[RayWorker, Report] = {}  # kept, since at exit `stop` runs before anyone can be told
        if self._needs and actor_options.get("num_cpus") is None:
            self._actor_options["num_cpus"] = 0  # Ray would add a CPU to any other need

    def _default_size(self) -> int:
        placement.connect()
        return max(1, len(placement.places(self._needs)))

    def _start(self, hosts: dict[range, Host]) -> None:
        packed = {ids: pack_for_worker(host) for ids, host in hosts.items()}
        placement.connect()
        self._class, self._path = ray.remote(Relay), import_path()
        self.workers = [RayWorker(ids, host, self.options.timeout) for ids, host in packed.items()]
        atexit.register(self.stop, None)  # after Ray's own hook, so that it runs while Ray is still up
        self._place(self.workers)

    def _place(self, workers: list[RayWorker]) -> None:
        if self._placement_timeout is None and self._needs:
            room = sum(placement.room_for(self._needs).values())
            if room < len(self.workers):
                raise self._unplaced(workers, f"the cluster has room for {room}")
        nodes = placement.places(self._needs)
        for worker in workers:
            options = dict(self._actor_options)
            if "CPU" not in self._needs:
                options |= placement.spread(self.workers.index(worker), options, nodes)
            worker.actor = self._class.options(**options).remote()
        timeout = self._placement_timeout or _PLACEMENT_TIMEOUT
        placed = {worker.actor.placed.remote(): worker for worker in workers}
        _, late = ray.wait(list(placed), num_returns=len(placed), timeout=timeout)
        if late:
            for call in late:
                placed[call].kill()
            raise self._unplaced([placed[call] for call in late], f"{len(late)} had no place after {timeout:g} s")
        opened = [w.actor.open.remote(w.ids, w.host, self._options_of(w), self._path) for w in workers]
        self.limit_construction(self._construction_grace)
        for worker, call in zip(workers, opened, strict=True):
            try:
                ray.get(call)
            except ray.exceptions.RayError as error:
                raise worker.death(error, "construct") from None

    def _options_of(self, worker: RayWorker) -> PoolOptions:
        """For its actor, where it is the only worker."""
        own = self.options.variables(self.workers.index(worker)) if self.options.variables else {}
        return dataclasses.replace(self.options, variables=lambda number: own)

    def limit_construction(self, seconds: float) -> None:
        self._construction_grace = seconds
        for worker in self.workers:
            if worker.actor is not None:
                worker.actor.limit_construction.remote(seconds)

    def _unplaced(self, workers: list[RayWorker], why: str) -> VecEnvError:
        ids = [i for worker in workers for i in worker.ids]
        return VecEnvError(
            f"{name_envs(ids)}, in construct: Ray cannot place {len(self.workers)} actors that each need "
            f"{self._needs or 'a node with a CPU'}: {why}. Free now: {ray.available_resources()}. Lower num_workers or "
            "actor_options, or give the cluster time to grow with placement_timeout",
            ids,
            "construct",
        )

    def _ready(self, timeout: float) -> Iterable[Worker]:
        self.workers[0].require_ray()
        for worker in self.workers:
            if worker.unanswered and not worker.calls:
                worker.calls.append(worker.actor.exchange.remote([]))
        oldest = {worker.calls[0]: worker for worker in self.workers if worker.calls}
        ready, _ = ray.wait(list(oldest), num_returns=len(oldest) if timeout == 0 else 1, timeout=timeout)
        return [oldest[call] for call in ready]

    def _replace(self, worker: RayWorker) -> None:
        worker.calls.clear()
        if worker.actor is not None:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(worker.actor.replace.remote(), timeout=_PLACEMENT_TIMEOUT)
                return
        # Ray takes seconds to declare a node dead, and meanwhile places new actors on it.
        for attempts_left in (2, 1, 0):
            worker.kill()
            try:
                return self._place([worker])
            except WorkerDied:
                if not attempts_left:
                    raise

    def _resync(self) -> list[Worker]:
        self.workers[0].require_ray()
        for worker in self.workers:
            worker.calls.clear()
        answers = _ask(self.workers, "resync", (), RESYNC_GRACE + _SLACK)
        return [worker for worker in self.workers if not answers.get(worker)]

    def stop(self, grace: float | None) -> Report:
        atexit.unregister(self.stop)
        closing = [worker for worker in self.workers if worker.connected()]
        try:
            while answers := _ask(closing, "stop", (grace,), _FROZEN):
                self._reports |= {worker: report for worker, report in answers.items() if report is not None}
                closing = [worker for worker, report in answers.items() if report is None]
        finally:
            for worker in self.workers:
                if worker.connected():
                    worker.kill()
        reports = self._reports.values()
        return [one for report in reports for one in report[0]], [one for report in reports for one in report[1]]


def _ask(workers: list[RayWorker], method: str, args: tuple[Any, ...], seconds: float) -> dict[RayWorker, Any]:
    """The answers of the actors that give one in time."""
    calls = {getattr(w.actor, method).remote(*args): w for w in workers if w.actor is not None}
    answers = {}
    for call in ray.wait(list(calls), num_returns=len(calls), timeout=seconds)[0] if calls else ():
        with contextlib.suppress(ray.exceptions.RayError):
            answers[calls[call]] = ray.get(call)
    return answers
