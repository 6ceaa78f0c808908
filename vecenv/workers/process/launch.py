"""Start, watch and stop one child process."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import weakref
from multiprocessing import reduction
from typing import Any

import psutil

from vecenv.errors import EnvTimeout, WorkerDied, name_envs
from vecenv.workers.env_group import PHASES
from vecenv.workers.options import Options
from vecenv.workers.process import child, reaper
from vecenv.workers.process.block import past_stdio
from vecenv.workers.process.channel import Channel
from vecenv.workers.process.status import BEGUN, DOING, StatusFile

# A process group of its own keeps Ctrl-C away and gathers the envs' children. A session would too, but Linux schedules
# sessions as separate groups, between which a yield does nothing.
_BOOT = (
    "import os, sys; os.setpgid(0, 0); fds = map(int, sys.argv[1:4]); sys.path[:] = sys.argv[4:]; "
    "from vecenv.workers.process.child import main; main(*fds)"
)
_HINTS = {
    signal.SIGSEGV: ", a crash in native code",
    getattr(signal, "SIGKILL", None): ", often the kernel's answer to running out of memory (see dmesg)",
}

# The parent's ends of channels and of the guards' pipes. A forked child that kept them would hide the parent's death.
_parent_ends: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_parent_ends() -> None:
    for end in list(_parent_ends):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_parent_ends)


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


class Guard:
    """The process that ends a runner's workers if the parent dies. See `reaper.py`."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", reaper.__file__, str(os.getpid()), *import_path()]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )
        _parent_ends.add(self._process.stdin)

    def tell(self, sign: str, process: Child) -> None:
        with contextlib.suppress(BrokenPipeError):  # someone killed the guard; the runner works without it
            self._process.stdin.write(f"{sign}{process.pid} {process.tag}\n".encode())

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()


class Child:
    def __init__(self, ids: range, options: Options, block_fd: int, inherited: Any) -> None:
        """`inherited` is the group's factories under fork, which needs no pickle of them."""
        self.ids, self._timeout = ids, options.env_timeout
        self.tag = f"VECENV_WORKER_{secrets.token_hex(8)}"
        self._seen: tuple[Any, float] = (None, 0.0)  # the last status read, and when it was first read
        with contextlib.ExitStack() as undo:
            self.status = StatusFile.create()
            undo.callback(self.status.close)
            ours, theirs = (socket.socket(fileno=past_stdio(end.detach())) for end in socket.socketpair())
            with theirs:
                self.channel = Channel(undo.enter_context(ours), self.status.to_worker, self.status.to_parent)
                undo.callback(self.channel.unmap)
                _parent_ends.add(self.channel)
                self._launch([theirs.fileno(), self.status.fd, block_fd], options, inherited)
            undo.pop_all()
        self.pid: int = self._process.pid
        self._identity = psutil.Process(self.pid)
        self._swept = self._released = False

    def _launch(self, fds: list[int], options: Options, inherited: Any) -> None:
        threads = options.worker_threads
        environment = {self.tag: "1"} | ({} if threads is None else dict.fromkeys(child.THREAD_VARIABLES, str(threads)))
        self._process: Any
        if options.context is None:
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, *map(str, fds), *import_path()],
                stdin=subprocess.DEVNULL,
                pass_fds=[fd for fd in fds if fd >= 0],
                env=os.environ | environment,
            )
            return
        context: Any = multiprocessing.get_context(options.context)
        args = ([_Inherited(fd) if fd >= 0 else fd for fd in fds], environment, threads, inherited)
        # Not a daemon, since those may not start processes of their own.
        self._process = context.Process(target=child.main_in_context, args=args, daemon=False)
        self._process.start()

    def exit_code(self) -> int | None:
        if self._released:
            return 0
        process = self._process
        code: int | None = process.poll() if isinstance(process, subprocess.Popen) else process.exitcode
        return code

    def wait(self, deadline: float) -> bool:
        # Polled: an env's own child may hold open whatever descriptor would signal the exit.
        while self.exit_code() is None:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.002)
        return True

    def doing(self) -> tuple[list[int], str]:
        """The env that the group is in and the phase; all of its envs when it is in none."""
        mark, begun = self.status.words[DOING], self.status.words[BEGUN]
        env_id, phase = divmod(mark, len(PHASES))
        return ([env_id], PHASES[phase]) if mark else (list(self.ids), "idle" if begun else "construct")

    def _dump(self) -> str:
        text = self.status.dumps()
        return f"\n\nThe worker's Python stack:\n{text}" if text else ""

    def death(self) -> WorkerDied:
        """The error for a worker that has exited, or whose channel has closed."""
        self.wait(time.monotonic() + 0.5)
        code = self.exit_code()
        if code is None:
            how = "closed its channel"
        elif code >= 0:
            how = f"exited with exit code {code}"
        else:
            name = {number.value: number.name for number in signal.Signals}.get(-code, f"signal {-code}")
            how = f"was killed by {name}{_HINTS.get(-code, '')}"  # type: ignore[call-overload]
        ids, phase = self.doing()
        lost = f" It held {name_envs(self.ids)}." if len(ids) < len(self.ids) else ""
        when = "while idle" if phase == "idle" else f"in {phase}"
        return WorkerDied(f"{name_envs(ids)}, {when}: worker process {self.pid} {how}.{lost}{self._dump()}", ids, phase)

    def check_progress(self, rebuild_grace: float) -> None:
        """Raise `EnvTimeout` if the status has not changed for `env_timeout`. That costs the worker no clock reads.

        Constructing an env gets `rebuild_grace` seconds more.
        """
        if self._timeout is None:
            return
        status, now = self.status.words.tolist(), time.monotonic()
        if status != self._seen[0]:
            self._seen = (status, now)
        if now - self._seen[1] <= self._timeout:
            return
        ids, phase = self.doing()
        if phase == "idle" or (phase == "construct" and now - self._seen[1] <= self._timeout + rebuild_grace):
            if self._identity.status() != psutil.STATUS_STOPPED:
                return
            raise EnvTimeout(f"{name_envs(ids)}, {phase}: worker process {self.pid} is stopped by a signal", ids, phase)
        if self.status.words.tolist() == status:
            more = f" and {rebuild_grace:.0f} s for a rebuild" if phase == "construct" else ""
            text = f"{name_envs(ids)}, in {phase}: no answer within env_timeout={self._timeout:g} s{more}."
            raise EnvTimeout(text + self.stack(), ids, phase)

    def stack(self) -> str:
        """Have the worker write its stack. Its signal handler does that without the GIL."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, child.DUMP_SIGNAL)
        deadline, text = time.monotonic() + 0.3, ""
        while time.monotonic() < deadline:
            time.sleep(0.02)
            before, text = text, self._dump()
            if text and text == before:
                break
        return text

    def hang_up(self) -> None:
        """Ask the worker to close its envs and exit. It is the same sign that the parent's death gives."""
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        """Free what the parent holds of a worker that has been swept."""
        if self._released:
            return
        exited, self._released = self.wait(time.monotonic() + reaper.SIGNAL_GRACE), True
        if exited and not isinstance(self._process, subprocess.Popen):
            self._process.close()
        self.channel.close()
        self.channel.unmap()
        self.status.close()


def sweep(children: list[Child], guard: Guard) -> None:
    """End these workers and all that they started, now."""
    children = [one for one in children if not one._swept]
    # The pid of a worker that has been reaped may be another process's by now. Its tag is then all that is matched.
    reused = {one for one in children if not one._identity.is_running() and psutil.pid_exists(one.pid)}
    reaper.sweep({-one.pid if one in reused else one.pid: one.tag for one in children})
    for one in children:
        one._swept = True
        guard.tell("-", one)


class _Inherited(int):
    """A descriptor among a `multiprocessing.Process`'s arguments."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(int(self)),)


def _detach(duplicate: Any) -> int:
    return int(duplicate.detach())
