"""Start, watch and stop one child process."""

from __future__ import annotations

import contextlib
import multiprocessing
import secrets
import socket
import time
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from vecenv import system
from vecenv.errors import EnvTimeout, WorkerDied, name_envs
from vecenv.failures import Phase, read_mark
from vecenv.system import interrupts
from vecenv.workers.pool import Host, PoolOptions
from vecenv.workers.process import child
from vecenv.workers.process.channel import Channel
from vecenv.workers.process.origin import Origin
from vecenv.workers.process.status import BEGUN, DOING, StatusFile

# Seconds that a process which has been killed gets to be gone.
_EXIT_GRACE = 0.5


class Child:
    """It has its channel and its status from the start, and its process from `launch` or from another's `clone`."""

    pid = 0

    def __init__(self, ids: range, timeout: float | None) -> None:
        self.ids, self._timeout = ids, timeout
        self.tag = f"VECENV_WORKER_{secrets.token_hex(8)}"
        self._seen: tuple[Any, Any] = (None, None)  # the last status read, and a countdown from when it was first read
        self._process: Any = None
        with contextlib.ExitStack() as undo:
            self.status = StatusFile.create()
            undo.callback(self.status.close)
            ours, self.far_end = map(undo.enter_context, system.socket_pair())
            self.channel = Channel(ours, self.status.to_worker, self.status.to_parent)
            system.close_on_fork(self.channel)
            self._parts = undo.pop_all()
        self._parts.callback(self.channel.unmap)
        self._parts.callback(self.channel.close)

    def launch(self, options: PoolOptions, origin: Origin, inherited: Host | None, cloning: bool = False) -> None:
        """`inherited` is the host under fork, which needs no pickle of it. With `cloning`, `clone` must follow."""
        # Clones would show the first one's tag to the system for good.
        origin, files = origin.for_worker({child.CLONING if cloning else self.tag: "1"}), [self.status.fd]
        if options.context is None:
            where = origin.environment, origin.path, origin.folder
            self.adopt(system.launch(child.__name__, self.far_end, files, *where))
            return
        context: Any = multiprocessing.get_context(options.context)
        args = (system.inheritable(self.far_end, files), origin, options.threads, inherited)
        # Not a daemon, since those may not start processes of their own.
        process = context.Process(target=child.main_in_context, args=args, daemon=False)
        process.start()
        system.drop_sentinels(process)
        self.adopt(process)

    def clone(self, others: list[Child]) -> None:
        """Once its channel can be read: give each of the others a fork of it."""
        try:
            clones = system.order_clones(self.channel.socket, [(one.far_end.fileno(), one.status.fd) for one in others])
        except EOFError:
            raise self.death() from None
        for other, process in zip(others, clones, strict=True):
            other.adopt(process)

    def adopt(self, process: Any) -> None:
        self.far_end.close()
        self._process, self.pid, self._identity = process, process.pid, psutil.Process(process.pid)

    def exit_code(self) -> int | None:
        if (process := self._process) is None:
            return 0
        with interrupts.deferred():  # either would lose the code for good, if cut short
            code: int | None = process.exitcode if isinstance(process, BaseProcess) else process.poll()
        return code

    def wait(self, countdown: system.Countdown) -> bool:
        # Polled: an env's own child may hold open whatever descriptor would signal the exit.
        while self.exit_code() is None:
            if countdown.over():
                return False
            time.sleep(0.002)
        return True

    def doing(self) -> tuple[list[int], str]:
        """The env that the worker is in and the phase; all of its envs when it is in none, or in the policy."""
        mark, begun = self.status.words[DOING], self.status.words[BEGUN]
        env_id, phase = read_mark(mark)
        ids = [env_id] if mark > 0 and phase.label != "policy" else list(self.ids)
        return ids, phase.label if mark or begun else "construct"

    def _dump(self) -> str:
        text = self.status.dumps()
        return f"\n\nThe worker's Python stack:\n{text}" if text else ""

    def death(self) -> WorkerDied:
        """The error for a worker that has exited, or whose channel has closed."""
        self.wait(system.Countdown(_EXIT_GRACE))
        code = self.exit_code()
        how = "closed its channel" if code is None else system.describe_exit(code)
        ids, phase = self.doing()
        lost = f" It held {name_envs(self.ids)}." if len(ids) < len(self.ids) else ""
        when = "while idle" if phase == "idle" else f"in {phase}"
        return WorkerDied(f"{name_envs(ids)}, {when}: worker process {self.pid} {how}.{lost}{self._dump()}", ids, phase)

    def check_progress(self, rebuild_grace: float) -> None:
        """Raise `EnvTimeout` if the status has not changed for `env_timeout`. That costs the worker no clock reads.

        Constructing an env or a policy gets `rebuild_grace` seconds more.
        """
        if self._timeout is None:
            return
        status = self.status.words.tolist()
        if status != self._seen[0]:
            self._seen = (status, system.Countdown(self._timeout))
        if not self._seen[1].over():
            return
        ids, phase = self.doing()
        building = phase == "construct" or read_mark(status[DOING])[1] is Phase.MAKE_POLICY
        if phase == "idle" or (building and not self._seen[1].over(rebuild_grace)):
            if self._identity.status() != psutil.STATUS_STOPPED:
                return
            raise EnvTimeout(f"{name_envs(ids)}, {phase}: worker process {self.pid} is stopped by a signal", ids, phase)
        if self.status.words.tolist() == status:
            more = f" and {rebuild_grace:.0f} s for a rebuild" if building else ""
            text = f"{name_envs(ids)}, in {phase}: no answer within env_timeout={self._timeout:g} s{more}."
            raise EnvTimeout(text + self._stack(), ids, phase)

    def _stack(self) -> str:
        system.ask_for_stack(self.pid)
        deadline, text = time.monotonic() + 0.3, ""
        while time.monotonic() < deadline:
            time.sleep(0.02)
            before, text = text, self._dump()
            if text and text == before:
                break
        return system.asked_stack(text)

    def hang_up(self) -> None:
        """Ask the worker to close its envs and exit. It is the same sign that the parent's death gives."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        """Free what the parent holds of a worker that the guard has ended."""
        if self.wait(system.Countdown(_EXIT_GRACE)) and isinstance(self._process, BaseProcess):
            self._process.close()
        self._process = None
        self._parts.close()
