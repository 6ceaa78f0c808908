"""Where a worker is when it fails, and an env's exception carried from there to the caller as its own type."""

from __future__ import annotations

import contextlib
import sys
import traceback
from enum import IntEnum
from typing import Any

from vecenv.data.packing import Unsendable, pack_for_parent, unpack
from vecenv.errors import EnvError, VecEnvError, name_envs


class Phase(IntEnum):
    """What a worker is doing. It writes a `mark` before each call of an env, which outlives a crash or a hang."""

    IDLE = 0
    CONSTRUCT = 1
    RESET = 2
    STEP = 3
    AUTORESET = 4
    CALL = 5
    RENDER = 6
    CLOSE = 7
    POLICY = 8
    MAKE_POLICY = 9

    def mark(self, env_id: int) -> int:
        return env_id * _PHASES + self

    @property
    def label(self) -> str:
        """As in an error's `phase`."""
        return self.name.lower().removeprefix("make_")


_PHASES = len(Phase)
SEVERAL = -1  # in a mark, in place of an env's id: any of the worker's envs, which run side by side


def read_mark(mark: int) -> tuple[int, Phase]:
    return mark // _PHASES, Phase(mark % _PHASES)


class WorkerTraceback(Exception):
    """The cause of an env's exception. It carries the text that Python would have printed in the worker."""


class Failure:
    """An exception, with the envs and the phase it belongs to. It always pickles, whatever the exception holds."""

    topic = ""  # of one that many envs may report, and that the user is to hear of once
    mild = False  # from `close`: it is only ever a warning

    def __init__(self, error: BaseException, env_ids: list[int], phase: str, doing: str = "", ours: bool = False):
        self.env_ids, self.phase = env_ids, phase
        self.ours = ours  # vecenv raised it about the env's results: it names the env already, and no restart helps
        self.where = f"{name_envs(env_ids)}, in {phase}{doing and f' of {doing!r}'}"
        self.summary = "".join(traceback.format_exception_only(type(error), error)).strip()
        self._error: BaseException | None = error
        self._traceback = ""
        self._forms: list[bytes] = []

    @classmethod
    def named(cls, problem: str, env_ids: list[int], phase: str, cause: BaseException | None = None) -> Failure:
        """One of our own, as an `EnvError`."""
        error = EnvError(f"{name_envs(env_ids)}, in {phase}: {problem}", env_ids, phase)
        error.__cause__ = cause
        return cls(error, env_ids, phase, ours=True)

    @classmethod
    def unsendable(cls, error: Unsendable, phase: str) -> Failure:
        return cls.named(str(error), [error.env_id], phase, error.__cause__)

    def __str__(self) -> str:
        return f"{self.where}: {self.summary}"

    def __getstate__(self) -> dict[str, Any]:
        state = dict(self.__dict__)
        if self._error is not None:
            text = "".join(traceback.format_exception(self._error))
            state.update(_error=None, _traceback=text, _forms=_forms(self._error))
        return state

    def exception(self) -> BaseException:
        """The exception to raise. Call it once: the reference is dropped, since its traceback holds the runner."""
        error, self._error = self._error, None
        if error is None:
            error = self._rebuild()
            error.__cause__ = WorkerTraceback(f"{self.where}:\n{self._traceback.rstrip()}")
        elif sys.version_info < (3, 11) and not self.ours:  # which prints no notes
            origin = WorkerTraceback(self.where)
            origin.__cause__ = error.__cause__ or error.__context__
            error.__cause__ = origin
        if not self.ours:
            noted(error, f"raised by {self.where}")
            if isinstance(error, VecEnvError) or not {"env_ids", "phase"} & set(dir(error)):
                error.__dict__.update(env_ids=self.env_ids, phase=self.phase)
        return error

    def _rebuild(self) -> BaseException:
        for form in self._forms:
            with contextlib.suppress(Exception):
                return _restore(form)
        return EnvError(str(self), self.env_ids, self.phase)


def noted(error: BaseException, note: str) -> BaseException:
    error.__dict__["__notes__"] = [*getattr(error, "__notes__", ()), note]
    return error


def _forms(error: BaseException) -> list[bytes]:
    """Pickles that give back the exception with its own type and text, the most faithful first."""
    args = tuple(arg if _survives(arg) else _Text(repr(arg)) for arg in error.args)
    state = {name: value for name, value in vars(error).items() if _survives(value)}
    stand_ins = {name: _Text(repr(value)) for name, value in vars(error).items() if name not in state}
    forms = []
    for form in (error, (type(error), args, state | stand_ins)):
        with contextlib.suppress(Exception):
            packed = pack_for_parent(form)
            restored = _restore(packed)
            if type(restored) is type(error) and str(restored) == str(error):
                forms.append(packed)
    return forms


def _restore(form: bytes) -> BaseException:
    restored = unpack(form)
    if isinstance(restored, BaseException):
        return restored
    kind, args, state = restored
    # Skips the class's own __init__, whose arguments are unknown. The built-in base's sets fields such as errno.
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: BaseException = builtin.__new__(kind, *args)
    builtin.__init__(error, *args)
    error.__dict__.update(state)
    return error


def _survives(value: Any) -> bool:
    try:
        unpack(pack_for_parent(value))
    except Exception:
        return False
    return True


class _Text(str):
    """Prints as the object that it stands in for."""

    def __repr__(self) -> str:
        return str(self)
