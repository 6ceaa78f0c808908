"""The group of envs that wait. Each is an `EnvList` of its own, in a pool of threads, tasks or forked processes.

An env writes to a block of its own, and its row is copied from there when it has answered. So one that was given up
for stuck can spoil nothing when it wakes.
"""

from __future__ import annotations

import ctypes
import functools
import math
import time
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, cast

import numpy as np

from vecenv.data import infos
from vecenv.data.packing import Packed, unpack
from vecenv.envs import bindings
from vecenv.envs.arguments import ActionPart, Call, Ids, RebuildSpec, ResetArgs, Result, Rules
from vecenv.envs.common_state import CommonState
from vecenv.envs.copies import Copies
from vecenv.envs.env_list import EnvList
from vecenv.envs.group import Group, seed_global_streams
from vecenv.envs.results import SPARE, BlockPlan, Kind, ResultBlock
from vecenv.errors import VecEnvError
from vecenv.failures import SEVERAL, Failure, Phase
from vecenv.resume.recorder import Resumption
from vecenv.workers.lanes import LanePool, ThreadLife
from vecenv.workers.messages import Request
from vecenv.workers.pool import TICK, Pool, PoolOptions, Worker
from vecenv.workers.process.pool import ProcessPool

_MOVES = ("reset", "step")
# Beyond `env_timeout`, rebuilding an env may take these seconds, and this many times the group's first start-up.
_REBUILD_SECONDS, _REBUILD_FACTOR = 60.0, 10
_IDLE = 3600.0  # seconds

ListOf = Callable[[range, Any], EnvList]  # from ids and a status


def in_process(ids: range, list_of: ListOf, rules: Rules, status: Any, remote: bool) -> WaitingGroup:
    """Each env on a thread of its own, or else as a task of this thread's event loop."""
    life: Any = ThreadLife
    if not rules.threaded:
        from vecenv.workers.tasks import TaskLife as life
    pool = LanePool(PoolOptions(timeout=rules.timeout), life, status, remote)

    def seat(one: range, status: Any, remote: bool) -> Seat:
        envs = list_of(one, status)
        envs.seeds_streams = False  # that would come in the midst of the others' calls, so the group does it
        return Seat(envs)

    return WaitingGroup(ids, pool, seat, rules, status, remote)


def forked(envs: EnvList, bound: bindings.Bindings, list_of: ListOf, rules: Rules, status: Any) -> WaitingGroup:
    """Each env of the list goes on in a fork of this process, with its own files."""
    files, common = bound.files, cast(CommonState, bound.common)
    every, stream = set().union(*files), zlib.crc32(np.random.get_state()[1].tobytes())  # type: ignore[index, union-attr]
    moving = True

    def seat(ids: range, status: Any, remote: bool) -> Seat:
        if not moving:  # in place of one that was lost
            return _ForkedSeat(list_of(ids, status), 0, Copies(common, ids.start, len(files)))
        row = ids.start - envs.ids.start
        bindings.let_go(every - files[row])
        seed_global_streams(stream + row)
        envs.keep(row, status)
        return _ForkedSeat(envs, row, Copies(common, ids.start, len(files)))

    pool = ProcessPool(PoolOptions(len(envs.ids), rules.timeout, None, "fork", nested=True))
    try:
        group = WaitingGroup(envs.ids, pool, seat, rules, status, True)
    except OSError:
        for worker in pool.workers:
            pool.abandon(worker)  # before it can close its copy of an env
        pool.stop(0)
        raise
    moving = False
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(envs))  # stale copies now, whose `__del__` must not run even at exit
    bindings.let_go(every)
    return group


class Seat:
    """What the pool hosts: a list of envs, of which it calls only the one in `row`."""

    def __init__(self, group: EnvList, row: int = 0) -> None:
        self.group, self._row = group, row

    def attach(self, plan: BlockPlan, last: bytes | None = None) -> None:
        """`last` is the row of an env that has moved here."""
        block = ResultBlock(plan.for_own_rows(len(self.group.ids)))
        self.group.attach(block, slice(None))
        self._fields = _fields(block, SPARE, self._row)
        if last is not None:
            _fill(self._fields, last)

    def ask(self, method: str, *args: Any) -> tuple[Any, bytes | None, Any, bool]:
        """The method's value, the env's row, the journal's new entries, and whether its rewards are normalised."""
        group = self.group
        value = getattr(group, method)(*args)
        row = b"".join(self._fields) if method in _MOVES else None
        return value, row, group.new_journal_entries(), bool(group.normalised)

    def close(self) -> list[Failure]:
        return self.group.close()


class _ForkedSeat(Seat):
    """It looks for changes to what the env had in common with the others, and reports them with a reset or a step."""

    def __init__(self, group: EnvList, row: int, copies: Copies) -> None:
        super().__init__(group, row)
        self._copies, self._make = copies, group.make
        group.make = self._make_excused

    def _make_excused(self, env_id: int, factory: Any) -> Any:
        self._copies.excuse()
        return self._make(env_id, factory)

    def ask(self, method: str, *args: Any) -> tuple[Any, bytes | None, Any, bool]:
        copies = self._copies
        if method == "reset":
            copies.note_draws()
        elif method != "step":
            copies.look_if_due(urgent=True)
            copies.excuse()
        value, row, entries, normalised = super().ask(method, *args)
        copies.look_if_due(urgent=method != "step")
        if method in _MOVES and (failures := copies.failures(method)):
            value = (value or Result())._replace(failures=tuple(failures))  # an env's own may be a consequence
        elif method in _MOVES and (advice := copies.take_advice()):
            value = (value or Result())._replace(advice=advice)
        return value, row, entries, normalised

    def close(self) -> list[Failure]:
        self._copies.look()
        env, failures = self.group.envs[self._row], self._copies.failures("close") + super().close()
        if env is not None:
            bindings.flush_files(env)
        for topic, text in self._copies.take_advice().items():
            failures.append(warning := Failure(RuntimeWarning(text), [self.group.ids[self._row]], "close"))
            warning.topic, warning.mild = topic, True
        return failures


class _Asked:
    """One call of the group's, whose envs answer one by one."""

    def __init__(self, method: str, ids: Sequence[int], slot: int, then: Callable[[Any], Any] | None) -> None:
        self.method, self.ids, self.slot, self.then = method, ids, slot, then
        self.values: dict[int, Any] = {}
        self.future: Future[Any] = Future()


class WaitingGroup(Group):
    """The methods of a group wait for all their envs. `start` does not."""

    concurrent = True

    def __init__(
        self, ids: range, pool: Pool, seat: Callable[..., Seat], rules: Rules, status: Any, remote: bool
    ) -> None:
        """`seat(ids, status, remote)` is called where an env is to live."""
        super().__init__(ids, rules, status, remote)
        self._pool = pool
        self._fd: int | None = None  # that ends a wait
        self._lost: dict[int, VecEnvError] = {}  # until they are rebuilt
        self._entries: list[Any] = []
        self._normalised: set[int] = set()
        pool.start(len(ids), lambda one: functools.partial(seat, one), ids.start)
        pool.limit_construction(_REBUILD_SECONDS)

    @property
    def envs(self) -> list[Any]:
        return [lane.life.hosted.object.group.envs[0] for lane in self._pool.workers]

    @property
    def normalised(self) -> list[int]:
        return sorted(self._normalised)

    def build(self) -> Result:
        self._pool.limit_construction(math.inf)
        started, result = time.monotonic(), self._finish("build")
        self._pool.limit_construction(_REBUILD_SECONDS + _REBUILD_FACTOR * (time.monotonic() - started))
        first = result.values.get(self.ids.start)
        for i, packed in result.values.items():
            if i != self.ids.start and isinstance(packed, bytes) and packed == first:
                result.values[i] = self._pack_value(None)
        return result  # type: ignore[no-any-return]

    def attach(self, block: ResultBlock, rows: slice, moved: bool = False) -> None:
        """`moved` says that the envs have written to these rows before."""
        super().attach(block, rows)
        self._first_row = (rows.start or 0) - self.ids.start  # plus an env's id
        self._fields = functools.cache(functools.partial(_fields, block))
        for worker in self._pool.workers:
            last = b"".join(self._fields(SPARE, self._first_row + worker.ids.start)) if moved else None
            self._pool.submit(worker, Request("attach", (block.plan, last)), None)

    def reset(self, ids: Ids, slot: int, args: ResetArgs) -> Result:
        return self._finish("reset", ids, slot, args)  # type: ignore[no-any-return]

    def step(
        self, ids: Ids, slot: int, parts: Sequence[ActionPart] | None, timed: bool = False, hold: bool = False
    ) -> Result | None:
        return self._finish("step", ids, slot, parts, timed, hold)  # type: ignore[no-any-return]

    def apply(self, ids: Ids, call: Call) -> Result:
        return self._finish("apply", ids, call)  # type: ignore[no-any-return]

    def set_reset_options(self, options: Mapping[int, Packed | None]) -> Result:
        return self._finish("set_reset_options", options)  # type: ignore[no-any-return]

    def rebuild(self, specs: Mapping[int, RebuildSpec]) -> None:
        self._finish("rebuild", specs)

    def capture(self, reason: str | None) -> Result:
        return self._finish("capture", reason)  # type: ignore[no-any-return]

    def restore(self, envs: Mapping[int, Resumption]) -> Result:
        return self._finish("restore", envs)  # type: ignore[no-any-return]

    def new_journal_entries(self) -> Any:
        entries, self._entries = self._entries, []
        return entries

    def annotate(self, actor_states: Sequence[Any]) -> None:
        self._finish("annotate", actor_states)

    def played_back(self, env_id: int) -> bool:
        return self._finish("played_back", env_id) is True

    def close(self) -> list[Failure]:
        self._wake_on(None)
        self._status[0] = Phase.CLOSE.mark(SEVERAL)
        failures, complaints = self._pool.stop(None)
        self._status[0] = 0
        for text in complaints:
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        return failures

    # Without waiting

    def start(self, method: str, *args: Any, then: Callable[[Any], Any] | None = None) -> Future[Any]:
        """A future of the method's value, or of `then(value)`. It finishes within a `wait`."""
        shares = self._shares(method, args)
        whole_reset = method == "reset" and len(shares) == len(self.ids) and self._remote and self._pool.in_process
        if whole_reset and (seed := args[2].seeds.get(self.ids.start)) is not None:
            seed_global_streams(seed)
        asked = _Asked(method, [*shares], args[1] if method in _MOVES else SPARE, then)
        for i, own in shares.items():
            worker = self._pool.workers[i - self.ids.start]
            if method == "rebuild" and i in self._lost:
                del self._lost[i]
                self._pool.replace(worker)
                self._pool.submit(worker, Request("attach", (self._block.plan,)), None)
            if i in self._lost:
                self._fail(asked, i)
            else:
                self._pool.submit(worker, Request("ask", (method, *own)), asked)
        if not shares:
            self._conclude(asked)
        return asked.future

    def wait(self, timeout: float = math.inf, fd: int | None = None) -> None:
        """Until an env has answered or the socket `fd` can be read. It may return sooner."""
        self._status[1] += 1  # each env has its own `env_timeout`, so the parent need only see that this thread runs
        self._wake_on(fd)
        self._pool.wait(min(timeout, _IDLE if fd and self._pool.idle() else TICK), self._answered, self._lose)

    def _wake_on(self, fd: int | None) -> None:
        if fd != self._fd:
            self._pool.wake_on(fd or self._fd or 0, fd is not None)
            self._fd = fd

    def settle(self) -> None:
        """After an interrupt: wait out all that the envs are doing, and drop it."""
        self._wake_on(None)
        for worker in self._pool.resync():
            self._lose(worker, VecEnvError("its process did not answer after an interrupt", worker.ids, "idle"))

    def _finish(self, method: str, *args: Any) -> Any:
        future = self.start(method, *args)
        while not future.done():
            self.wait()
        return future.result()

    # From a call to each env's part in it

    def _shares(self, method: str, args: tuple[Any, ...]) -> dict[int, tuple[Any, ...]]:
        if method in ("build", "capture"):
            return dict.fromkeys(self.ids, args)
        if method == "played_back":
            return {args[0]: args}
        if method == "annotate":
            return {i: ([state],) for i, state in zip(self.ids, args[0], strict=True)}
        if method not in ("apply", *_MOVES):  # the one argument is by env id
            return {i: ({i: own},) for i, own in args[0].items()}
        ids = self.ids if args[0] is None else args[0]
        if method == "apply":
            return {i: ([i], _own(args[1], i)) for i in ids}
        if method == "reset":
            return {i: ([i], SPARE, _own(args[2], i)) for i in ids}
        return {i: ([i], SPARE, own, *args[3:]) for i, own in zip(ids, self._actions(ids, args[2]), strict=True)}

    def _actions(self, ids: Sequence[int], parts: Sequence[ActionPart] | None) -> list[Any]:
        """Each env's parts."""
        if parts is None:
            return [None] * len(ids)
        columns: list[list[Any]] = []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                shared = self._block.actions(index, part)
                columns.append([(part, shared[self._first_row + i].tobytes()) for i in ids])
            elif part[0] is None:
                columns.append([(None, self._pack([item])) for item in unpack(part[1])])
            else:
                size = len(part[1]) // max(len(ids), 1)
                columns.append([(part[0], part[1][k * size : (k + 1) * size]) for k in range(len(ids))])
        return [[column[k] for column in columns] for k in range(len(ids))]

    # From each env's answer to the call's

    def _answered(self, worker: Worker, asked: _Asked | None, request: Request, reply: Any) -> None:
        i = worker.ids.start
        if asked is None:
            if reply is not None:
                raise reply.exception()
        elif isinstance(reply, Failure):
            self._note(asked, i, Result(failures=(reply,)))
        else:
            value, row, entries, normalised = reply
            if row is not None:
                _fill(self._fields(asked.slot, at := self._first_row + i), row)
                if value and value.objects and self._rules.hosted_policy:
                    self._block.absorb_objects(asked.slot, [at], value.objects)
                if value and value.advice:
                    self.advice.update(value.advice)
            self._entries += entries or ()
            if normalised:
                self._normalised.add(i - self.ids.start)
            self._note(asked, i, value)

    def _lose(self, worker: Worker, error: VecEnvError) -> None:
        self._lost[worker.ids.start] = error
        self._pool.abandon(worker)
        unanswered, worker.unanswered = worker.unanswered, []
        for asked, _ in unanswered:
            if asked is not None:
                self._fail(asked, worker.ids.start)

    def _fail(self, asked: _Asked, i: int) -> None:
        error = self._lost[i]
        if asked.method in _MOVES:
            block, at = self._block, self._first_row + i
            block.kind[at], block.reward[at], block.terminated[at], block.truncated[at] = Kind.LOST, 0, False, False
        self._note(asked, i, Result(failures=(Failure(type(error)(str(error), [i], error.phase), [i], error.phase),)))

    def _note(self, asked: _Asked, i: int, value: Any) -> None:
        asked.values[i] = value
        if len(asked.values) == len(asked.ids):
            self._conclude(asked)

    def _conclude(self, asked: _Asked) -> None:
        values = [asked.values[i] for i in asked.ids]
        lone = len(values) == 1 and asked.ids[0] not in self._lost
        value = values[0] if lone else self._joined(asked, [one or Result() for one in values])
        asked.future.set_result(asked.then(value) if asked.then else value)

    def _joined(self, asked: _Asked, results: list[Result]) -> Result:
        failures = tuple(failure for result in results for failure in result.failures)
        packs = [result.values for result in results if result.values]
        if asked.method not in _MOVES:
            return Result({i: value for pack in packs for i, value in pack.items()}, None, failures)
        each = infos.split(packs, len(results), {i: k for k, i in enumerate(asked.ids)})["each"]
        objects = {
            index: [result.objects[index][0] if result.objects else self._pack(None) for result in results]
            for index, leaf in enumerate(self.observations.leaves)
            if not leaf.fixed
        }
        return Result(infos.pack(zip(asked.ids, each, strict=True), self._pack), objects, failures, time.perf_counter())


def _fields(block: ResultBlock, slot: int, row: int) -> list[memoryview]:
    """The bytes of one env's result, but for observations of no fixed size."""
    columns = [column for column in block.columns[slot] if column.dtype != object]
    arrays = block.reward, block.terminated, block.truncated, block.kind, block.unscaled, *columns
    return [array[row : row + 1].reshape(-1).view(np.uint8).data for array in arrays]


def _fill(fields: list[memoryview], data: bytes) -> None:
    end = 0
    for field in fields:
        start, end = end, end + len(field)
        field[:] = data[start:end]


def _own(arguments: Any, i: int) -> Any:
    """A `Call` or `ResetArgs`, with only this env's part of whatever is by env id."""
    by_env = {name: value for name, value in arguments._asdict().items() if isinstance(value, Mapping)}
    return arguments._replace(**{name: {i: value[i]} if i in value else {} for name, value in by_env.items()})
